"""Texts, as tokens."""

import unicodedata
from collections.abc import Iterator, Mapping

from scanshard.fields.schema import AnyTarget, Schema
from scanshard.fields.tokens import TOKENIZER, Tokens
from scanshard.sources.base import BY_DIGEST, Catalog, Item, Probe, Record, Starter
from scanshard.sources.rows import Case, Cases, label_unit, units_in
from scanshard.sources.tokenizer import MULTILINGUAL, encoder_of, fit_tokenizer, load_tokenizer
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import content_digest, seeded_order
from scanshard.support.storage.files import Files

_TEXTS_TO_FIT = 200_000


class TextSource:
    """A record for each row of each table."""

    starter = Starter(
        ["tokenizer: fit  # remove this to download the multilingual vocabulary"], ["model: bilstm-small", "epochs: 3"]
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options
        self._tokens = Tokens(length=options.max_tokens)

    def catalog(self, cases: Cases, target: AnyTarget, files: Files, probe: Probe) -> Catalog:
        items = cases.map(_item)
        subgroups = ["language"] if any("language" in case.header for case in cases.values) else []
        schema = Schema(
            input=self._tokens, target=target, label_unit=label_unit(items), units=units_in(items), subgroups=subgroups
        )
        return Catalog(schema=schema, columns=items)

    def settle(self, catalog: Catalog) -> None:
        if self._options.tokenizer == "fit":
            training = [item for item in catalog.columns.values if item.split not in ("validation", "test")]
            if not training:
                raise ScanshardError(
                    f"{self._root} has no labelled text to fit a tokenizer on. "
                    f"Give the model's with --tokenizer MODEL_DIR/{TOKENIZER}."
                )
            training.sort(key=lambda item: seeded_order(self._options.seed, item.details["id"]))
            content = fit_tokenizer(
                (item.units.get("patient"), str(item.details["text"])) for item in training[:_TEXTS_TO_FIT]
            )
        else:
            content = load_tokenizer(self._options.tokenizer or MULTILINGUAL)
        catalog.attachments[TOKENIZER] = content
        catalog.facts["vocabulary"] = encoder_of(content).vocabulary

    def use(self, attachments: Mapping[str, bytes]) -> None:
        self._encoder = encoder_of(attachments[TOKENIZER])

    def read(self, item: Item) -> Iterator[Record]:
        details, text = item.details, str(item.details["text"])
        features, columns = self._tokens.encode(text, self._encoder.encode(text))
        language = {"language": details["language"]} if "language" in details else {}
        columns["plain_digest"] = plain_digest(text)
        yield Record(details["id"], features | language, columns | language)


def _item(case: Case) -> Item:
    header = case.header
    details = {name: header[name] for name in ("text", "language") if name in header}
    if not header["has_id"]:
        details[BY_DIGEST] = content_digest(bytes(header["text"]))
    return case.item(weight=header["length"] + 150, details=details, has_patient=False)


def plain_digest(text: str) -> str:
    return content_digest(unicodedata.normalize("NFC", " ".join(text.split())).encode())
