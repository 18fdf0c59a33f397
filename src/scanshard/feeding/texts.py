"""The adapter of texts. A model that has another tokenizer than the dataset tokenises the stored text again."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, Self, cast

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.preprocessing import Choice, Preprocessing, Spread
from scanshard.feeding.stored import Stored
from scanshard.fields.base import Parsed
from scanshard.fields.schema import Schema
from scanshard.fields.tokens import TOKENIZER, Tokens
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import Row, StoredCase
from scanshard.sources.tokenizer import encoder_of
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError

_EXCERPT = 240  # letters


class TextPreprocessing(Preprocessing):
    """The tokens that a text model takes."""

    input: Literal["text"] = "text"
    max_tokens: int
    vocabulary: int
    tokenizer_crc32c: int

    examples_are: ClassVar[str] = "texts"
    is_augmented: ClassVar[bool] = False
    shown_as: ClassVar[Literal["table"]] = "table"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.max_tokens,)

    @classmethod
    def choose(cls, dataset: Dataset, splits: Sequence[str], choice: Choice) -> Self:
        choice.refuse_volume_options(dataset.folder)
        if choice.size or choice.window:
            raise ScanshardError(
                f"--size and --window are for images, and {dataset.folder} holds text. Leave them out."
            )
        return cls(
            max_tokens=cast(Tokens, dataset.schema.input).length,
            vocabulary=dataset.manifest.facts["vocabulary"],
            tokenizer_crc32c=dataset.manifest.attachments[TOKENIZER].crc32c,
        )

    @classmethod
    def for_anything(cls, schema: Schema, side: int, window: str | None) -> Self:
        return cls(max_tokens=cast(Tokens, schema.input).length, vocabulary=0, tokenizer_crc32c=0)

    def tensors(self, record: Any, stored: Stored) -> dict[str, Any]:
        from scanshard.feeding.decoding import text_tensors

        return text_tensors(record, self, stored)

    def arrays(self, case: StoredCase, stored: Stored) -> dict[str, NDArray[Any]]:
        return self.example(case.record(case.rows[0]), stored)

    def example(self, record: Parsed, stored: Stored) -> dict[str, NDArray[Any]]:
        if stored.tokenizer:
            return {"tokens": self.tokenised(record["text"][0], stored.tokenizer)}
        return {"tokens": self._padded(record["tokens"])}

    def tokenised(self, text: bytes, tokenizer: bytes) -> NDArray[np.int32]:
        return self._padded(encoder_of(tokenizer).encode(text.decode()))

    def synthetic(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        return {
            "tokens": self._padded(random.integers(1, self.vocabulary, random.integers(self.max_tokens) + 1).tolist())
        }

    def _padded(self, tokens: list[int]) -> NDArray[np.int32]:
        padding = getattr(self, "padding", 0)
        return np.array(tokens[: self.max_tokens] + [padding] * (self.max_tokens - len(tokens)), np.int32)

    def read_tokenizer(self, folder: str) -> bytes:
        path = storage.join(folder, TOKENIZER)
        content = storage.read_bytes(path) if storage.exists(path) else b""
        if google_crc32c.value(content) != self.tokenizer_crc32c:
            raise ScanshardError(f"{path} is missing, or is not the file that `train` wrote. Copy it again.")
        return content

    def stored_for(self, folder: str, stored: Stored, attachment: Callable[[str], bytes]) -> Stored:
        if google_crc32c.value(attachment(TOKENIZER)) == self.tokenizer_crc32c:
            return stored
        return dataclasses.replace(stored, tokenizer=self.read_tokenizer(folder))

    def spec_values(self, accelerator: str) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary}

    def facts(self, schema: Schema) -> dict[str, str]:
        return {"Cut to": f"the first {self.max_tokens:,} tokens, from a vocabulary of {self.vocabulary:,}"}

    def views(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[str]:
        for row in rows:
            text = " ".join(dataset.record(row)["text"][0].decode().split())
            yield text if len(text) <= _EXCERPT else text[:_EXCERPT] + "..."

    def spreads(self, dataset: Dataset, rows: Sequence[Row]) -> Iterator[Spread]:
        lengths = dataset.index(["token_count"])["token_count"].to_numpy()
        yield Spread("Length of the texts", "tokens kept", "records", lengths)


class TransformerText(TextPreprocessing):
    """A pretrained transformer's tokens. A text that is cut short keeps its closing token."""

    padding: int  # is negative, since 0 is a real token in some vocabularies

    def tokenised(self, text: bytes, tokenizer: bytes) -> NDArray[np.int32]:
        return self._padded(encoder_of(tokenizer).encode(text.decode(), self.max_tokens))

    def stored_for(self, folder: str, stored: Stored, attachment: Callable[[str], bytes]) -> Stored:
        return dataclasses.replace(stored, tokenizer=self.read_tokenizer(folder))

    def check_training(self, options: TrainOptions, *, is_remote: bool) -> None:
        super().check_training(options, is_remote=is_remote)
        if is_remote:
            raise ScanshardError(
                "A transformer's tokenizer works on the TPU's own host. Run the command on the TPU VM, without --tpu."
            )
