"""Text: one table, or a folder of them such as the Jigsaw multilingual competition's."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from scanshard.fields.cells import Column
from scanshard.fields.schema import Schema
from scanshard.fields.tokens import TOKENIZER, Tokens
from scanshard.formats.tables import TABLE_NAME, cleaned_rows, read_table
from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.labelling.finders import ExactFinder
from scanshard.sources.labelling.labelling import UNITS, Labelling, label_unit, units_in
from scanshard.sources.labelling.splits import read_splits, split_called, split_in
from scanshard.sources.labelling.suggestions import Suggestion, suggest_columns
from scanshard.sources.labelling.table import LabelTable
from scanshard.sources.labelling.targets import read_labels
from scanshard.sources.text_tables import LABEL_COLUMNS, TEXT_COLUMNS, TextTable, read_texts
from scanshard.sources.tokenizer import MULTILINGUAL, Encoder, fit_tokenizer, load_tokenizer
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import content_digest, pseudonym, seeded_order
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool
from scanshard.support.storage import FileInfo

_NOT_TEXT = re.compile(r"sample_submission|test_labels|-processed-")  # the competition's other tables
_TEXTS_TO_FIT = 200_000


class TextSource:
    """A record for each row of each table."""

    starter = Starter(
        ["tokenizer: fit  # remove this to download the multilingual vocabulary"], ["model: bilstm-small", "epochs: 3"]
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options
        self._tokens = Tokens(length=options.max_tokens)

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        paths = [file.path for file in files if TABLE_NAME.search(file.path) and not _NOT_TEXT.search(file.path)]
        path = min(paths or [files[0].path], key=lambda path: split_in(path) != "train")
        table = read_table(storage.join(root, path), ("id", *TEXT_COLUMNS, *LABEL_COLUMNS))
        rows, text_at = cleaned_rows(table), table.find(*TEXT_COLUMNS)
        longest = max(range(len(table.columns)), key=lambda at: sum(len(cells[at]) for _, cells in rows))
        found = suggest_columns(table, rows, [longest if text_at is None else text_at, table.find("id")], LABEL_COLUMNS)
        if found.convert["label_column"] == "toxic":  # its fractions are shares of raters
            found.convert.pop("task", None)
        found.convert |= {"text_column": table.columns[longest]} if text_at is None else {}
        return found

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        paths = [file.path for file in files if len(files) == 1 or self._holds_texts(file.path)]
        given = _splits_by_name(paths)
        spool = Spool()
        tables = {path: read_texts(self._root, path, options, spool, is_test=given[path] == "test") for path in paths}
        items = [item for table in tables.values() for item in table.items]
        labels = self._from_other_table(items) if options.labels and items else self._from_own_columns(tables)
        _make_ids_unique(sorted(tables.items(), key=lambda pair: given[pair[0]] != "test"))
        named = {item.path: split for path, table in tables.items() for item in table.items if (split := given[path])}
        if named and not options.split_column:
            labels.reading["Splits"] = "the names of the tables"
        labels.split = named | labels.split

        split_of = labels.split_keeper(options)
        for item in items:
            item.label, item.split = labels.label.get(item.path), split_of(item.path)
            if item.label is None:
                item.group = pseudonym("row", item.path)  # it is predicted even if its text is known
        _link_near_copies([item for item in items if item.label is not None])
        gaps = sum(item.label is None and labels.split.get(item.path) != "test" for item in items)
        if gaps and labels.label:
            log.warning("%s had no label, and went to the test split.", counted(gaps, "row"))

        units, has_language = units_in(items), any("language" in item.details for item in items)
        schema = Schema(input=self._tokens, target=labels.target, label_unit=label_unit(items, units))
        return Catalog(
            items,
            [
                *(Reject(file.path, "skipped", "not a table of texts") for file in files if file.path not in tables),
                *(reject for table in tables.values() for reject in table.rejects),
            ],
            schema=schema.replace(units=units, subgroups=["language"] * has_language),
            reading={"Groups": "identical texts"} | labels.reading,
        )

    def _holds_texts(self, path: str) -> bool:
        is_labels = storage.join(self._root, path) == self._options.labels
        return bool(TABLE_NAME.search(path)) and not _NOT_TEXT.search(path) and not is_labels

    def _from_own_columns(self, tables: Mapping[str, TextTable]) -> Labelling:
        options, found = self._options, Labelling()
        if group := next((table.group_name for table in tables.values() if table.group_name), None):
            found.reading["Groups"] = f"column '{group}'"
        labelled = [table for table in tables.values() if table.label_rows]
        if not labelled:
            return found
        names, hints = labelled[0].label_names, options.hints
        for path, table in tables.items():
            if table.label_rows and len(names + table.label_names) > 2 and table.label_names != names:
                raise ScanshardError(
                    f"{storage.join(self._root, path)} has the label columns {some_of(table.label_names)}, and another "
                    f"table has {some_of(names)}. Name them one by one with --label-column."
                )
        read = read_labels(
            names,
            [row for table in labelled for row in table.label_rows],
            options.task or (hints and hints.task) or None,
            expected=hints.names if hints and hints.task == "multilabel" else (),
            shares=True,
        )
        if read.labels:
            found.target, found.label = read.target, read.labels
            found.reading["Labels"] = read.describe(names)
        cells = [row for table in labelled for row in table.split_cells.values() if row.key in read.labels]
        if options.split_column:
            splits = read_splits(
                Column(options.split_column, {row.cells[0]: row.place for row in reversed(cells)}), options
            )
            found.split = {row.key: splits[row.cells[0]] for row in cells}
            found.reading["Splits"] = f"column '{options.split_column}'"
        return found

    def _from_other_table(self, items: Sequence[Item]) -> Labelling:
        by_id = {item.details["id"]: item for item in items}
        if len(by_id) < len(items):
            raise ScanshardError(
                f"The tables of {self._root} repeat their ids, so --labels cannot tell the texts apart. Give one table."
            )
        found = LabelTable(self._options, self._root, by_id, [ExactFinder(by_id)]).labelling(by_id, shares=True)
        for id, item in by_id.items():
            item.group, item.details = found.group.get(id, item.group), {**item.details, **found.units_of(id)}
        found.label = {by_id[id].path: label for id, label in found.label.items()}
        found.split = {by_id[id].path: split for id, split in found.split.items()}
        return found

    def settle(self, catalog: Catalog) -> None:
        if self._options.tokenizer == "fit":
            pairs = zip(catalog.columns.details, catalog.columns.split, strict=True)
            training = [details for details, split in pairs if split not in ("validation", "test")]
            if not training:
                raise ScanshardError(
                    f"{self._root} has no labelled text to fit a tokenizer on. "
                    f"Give the model's with --tokenizer MODEL_DIR/{TOKENIZER}."
                )
            training.sort(key=lambda details: seeded_order(self._options.seed, details["id"]))
            content = fit_tokenizer(str(details["text"]) for details in itertools.islice(training, _TEXTS_TO_FIT))
        else:
            content = load_tokenizer(self._options.tokenizer or MULTILINGUAL)
        catalog.attachments[TOKENIZER] = content
        catalog.facts["vocabulary"] = Encoder(content).vocabulary

    def use(self, attachments: Mapping[str, bytes]) -> None:
        self._encoder = Encoder(attachments[TOKENIZER])

    def read(self, item: Item) -> Iterator[Record]:
        details, text = item.details, str(item.details["text"])
        features, columns = self._tokens.encode(text, self._encoder.encode(text))
        language = {"language": details["language"]} if "language" in details else {}
        units = {unit: details[unit] for unit in (*UNITS, "person") if unit in details}
        columns["plain_digest"] = _plain_digest(text)
        yield Record(details["id"], features | language, columns | language | units)


def _plain_digest(text: str) -> str:
    return content_digest(" ".join(text.split()).encode())


def _link_near_copies(items: Sequence[Item]) -> None:
    """Texts that differ only in their spaces and line ends stay in one split, unless a column gives their groups."""
    first: dict[str, Item] = {}
    for item in items:
        if "person" not in item.details:
            earlier = first.setdefault(_plain_digest(str(item.details["text"])), item)
            item.links = (earlier.group,) if earlier.group != item.group else ()


def _splits_by_name(paths: Sequence[str]) -> dict[str, str | None]:
    """Takes each table's split from its name.

    A word inside a longer name, as in blood_test_notes.csv, counts only if there is also a training table.
    """
    named = {path: split_in(path) if len(paths) > 1 else None for path in paths}
    if "train" in named.values():
        return named
    return {path: split if any(map(split_called, re.split(r"[/.]", path))) else None for path, split in named.items()}


def _make_ids_unique(tables: Sequence[tuple[str, TextTable]]) -> None:
    """Prefixes the ids of any table that repeats an earlier table's. Jigsaw's tables each count from 0."""
    taken: set[str] = set()
    for path, table in tables:
        items = table.items
        if any(item.details["id"] in taken for item in items):
            log.info("%s repeats ids of another table, so its records are called %s:ID.", path, path)
            for item in items:
                item.details = {**item.details, "id": f"{path}:{item.details['id']}"}
        taken.update(item.details["id"] for item in items)
