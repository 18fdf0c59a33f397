"""Text: one table, or a folder of them such as the Jigsaw multilingual competition's."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject
from scanshard.sources.classes import BINARY_CLASSES, classes_of, number_in
from scanshard.sources.given_splits import split_in, split_to_keep
from scanshard.sources.tokenizer import MULTILINGUAL, TOKENIZER, Encoder, fit_tokenizer, load_tokenizer
from scanshard.storage import FileInfo
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import pseudonym, seeded_order
from scanshard.tables import TABLE_NAME, clean, read_table

_TEXT_COLUMNS = ("comment_text", "content", "text", "comment")
_LABEL_COLUMNS = ("toxic", "label", "class", "target")
_NOT_TEXT = re.compile(r"sample_submission|test_labels|-processed-")  # the competition's other tables
_TEXTS_TO_FIT = 200_000


class TextSource:
    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        tables = [
            file.path
            for file in files
            if len(files) == 1 or (TABLE_NAME.search(file.path) and not _NOT_TEXT.search(file.path))
        ]
        catalog = Catalog(
            rejects=[Reject(file.path, "skipped", "not a table of texts") for file in files if file.path not in tables]
        )
        given = {path: split_in(path) if len(tables) > 1 else None for path in tables}
        rows = {path: self._rows(path, catalog, is_test=given[path] == "test") for path in tables}
        _make_ids_unique(sorted(rows.items(), key=lambda pair: given[pair[0]] != "test"))
        # Validation comes last, so that it claims any text that it shares with the training tables.
        for path in sorted(tables, key=lambda path: given[path] == "validation"):
            split = split_to_keep(given[path], given.values(), self._options)
            for item in rows[path]:
                item.split = split
            catalog.items += rows[path]
        self._label(catalog)
        return catalog

    def _rows(self, path: str, catalog: Catalog, is_test: bool) -> list[Item]:
        options = self._options
        named = [name for name in (options.text_column, options.label_column, options.id_column) if name]
        table = read_table(storage.join(self._root, path), [*named, "id", *_TEXT_COLUMNS, *_LABEL_COLUMNS])
        text_at = table.require(options.text_column) if options.text_column else table.find(*_TEXT_COLUMNS)
        if text_at is None:
            raise ScanshardError(
                f"Cannot tell which column of {table.path} is the text. Name one with --text-column: "
                f"{', '.join(table.columns)}."
            )
        id_at = table.require(options.id_column) if options.id_column else table.find("id")
        label_at = group_at = None
        if not is_test:
            label_at = table.require(options.label_column) if options.label_column else table.find(*_LABEL_COLUMNS)
            group_at = table.require(options.group_column) if options.group_column else None
        language_at = table.find("lang", "language")

        items: dict[str, Item] = {}
        for line, cells in table.rows():
            id, text, place = str(line) if id_at is None else clean(cells[id_at]), cells[text_at], f"{path}:{line}"
            if id.casefold().rstrip(":s") in ("total", "sum", "grand total") and not text.strip():
                raise ScanshardError(f"{table.path}, line {line}: this is a row of totals, not a text. Remove it.")
            details = {"id": id, "text": text, "label": "" if label_at is None else clean(cells[label_at])}
            details |= {} if language_at is None else {"language": clean(cells[language_at])}
            group = "" if group_at is None else clean(cells[group_at])
            item = Item(
                place,
                pseudonym("group", group) if group else pseudonym("text", text),
                weight=len(text) + 150,
                details=details,
            )
            first = items.setdefault(id, item)
            if not id or first.details != details:
                raise ScanshardError(
                    f"{table.path}, line {line}: the id '{id}' is blank, or was given to another row. "
                    "Make the ids unique."
                )
            if first is not item:
                catalog.rejects.append(Reject(place, "skipped", f"it repeats the row of id {id}"))
        return list(items.values())

    def _label(self, catalog: Catalog) -> None:
        places = {item.details["label"]: item.path for item in reversed(catalog.items)}
        shares = {cell: number_in(cell) for cell in places if cell}
        if shares and all(share is not None and 0 <= share <= 1 for share in shares.values()):
            # The share of raters who agreed; the competition counts a half as yes.
            catalog.classes = BINARY_CLASSES
            class_of = {cell: int(share >= 0.5) for cell, share in shares.items() if share is not None}
        elif shares:
            column = self._options.label_column or "label"
            lines = {cell: _line(self._root, place) for cell, place in places.items()}
            catalog.classes, class_of = classes_of(lines, column)
        else:
            class_of = {}
        gaps = 0
        for item in catalog.items:
            item.label = class_of.get(item.details["label"])
            if item.label is None:
                gaps += bool(class_of) and item.split != "test"
                item.split, item.group = "test", pseudonym("row", item.path)  # predicted even if its text is known
        if gaps:
            log.warning("%s had no label, and went to the test split.", counted(gaps, "row"))

    def settle(self, catalog: Catalog) -> None:
        if self._options.tokenizer == "fit":
            training = [item for item in catalog.items if item.split not in ("validation", "test")]
            if not training:
                raise ScanshardError(
                    f"{self._root} has no labelled text to fit a tokenizer on. "
                    f"Give the model's with --tokenizer MODEL_DIR/{TOKENIZER}."
                )
            training.sort(key=lambda item: seeded_order(self._options.seed, item.details["id"]))
            content = fit_tokenizer(item.details["text"] for item in itertools.islice(training, _TEXTS_TO_FIT))
        else:
            content = load_tokenizer(self._options.tokenizer or MULTILINGUAL)
        catalog.attachments[TOKENIZER] = content
        catalog.facts["vocabulary"] = Encoder(content).vocabulary

    def use(self, attachments: Mapping[str, bytes]) -> None:
        self._encoder = Encoder(attachments[TOKENIZER])

    def read(self, item: Item) -> Iterator[Record]:
        details = item.details
        tokens = np.array(self._encoder.encode(details["text"])[: self._options.max_tokens], np.int64)
        language = {"language": details["language"]} if "language" in details else {}
        yield Record(
            details["id"],
            {"text": details["text"], "tokens": tokens, **language},
            {"token_count": len(tokens), **language},
        )


def _line(root: str, place: str) -> str:
    path, _, line = place.rpartition(":")
    return f"{storage.join(root, path)}, line {line}"


def _make_ids_unique(tables: Sequence[tuple[str, list[Item]]]) -> None:
    """The competition's tables each count from 0. The first keeps its ids, and any that clashes gets a prefix."""
    taken: set[str] = set()
    for path, items in tables:
        if any(item.details["id"] in taken for item in items):
            log.info("%s repeats ids of another table, so its records are called %s:ID.", path, path)
            for item in items:
                item.details = {**item.details, "id": f"{path}:{item.details['id']}"}
        taken.update(item.details["id"] for item in items)
