"""A text with its tokens."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import Features, InputField, Parsed

TOKENIZER = "tokenizer.json"  # its name among a dataset's attachments, and in a model's folder


class Tokens(InputField):
    """The text as it was given, and its first `length` tokens. Token 0 is padding."""

    type: Literal["text"] = "text"
    length: int

    name: ClassVar[str] = "tokens"

    def encode(self, text: str, tokens: Sequence[int]) -> tuple[Features, dict[str, Any]]:
        """Returns the record's features and its columns in the index."""
        kept = np.array(tokens[: self.length], np.int64)
        return {"text": text, "tokens": kept}, {"token_count": len(kept)}

    def decode(self, record: Parsed) -> NDArray[np.int32]:
        """Returns the tokens, padded to `length`."""
        return np.array([*record["tokens"], *[0] * self.length][: self.length], np.int32)
