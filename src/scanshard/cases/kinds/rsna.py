"""Matches the rows of RSNA's tables with its files."""

import re
from array import array
from collections.abc import Mapping

import numpy as np

from scanshard.cases.table import CaseTable, Folder
from scanshard.formats.dicom_header import open_header, text
from scanshard.formats.tables import write_table
from scanshard.sources.base import Reject
from scanshard.sources.rows import Case, CaseSource
from scanshard.sources.rsna_tables import EXAM_LABELS, read_slices
from scanshard.support import storage
from scanshard.support.columns import ByPath
from scanshard.support.errors import ScanshardError, SkippedInput, some_of
from scanshard.support.messages import counted, log
from scanshard.support.storage.files import Files


def guess(source: CaseSource, folder: Folder) -> CaseTable:
    files, tables, encoding = folder.files, _tables(folder), folder.options.table_encoding
    # Keeping every image id would take more memory than the cases. So only hashes are kept, and in the rare case
    # that some are equal, the tables are read again and those ids are compared in full.
    join = _Join(files, tables, encoding, suspects=set())
    hashes = np.sort(join.hashes)
    if suspects := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
        join = _Join(files, tables, encoding, suspects)
    if join.repeated:
        log.warning(
            "%s repeated an image id, written once: %s.", counted(len(join.repeated), "row"), some_of(join.repeated)
        )
    unclaimed = files.paths.take(np.array(join.is_unclaimed, bool))
    if strays := [path for path in unclaimed if path.startswith(("train/", "test/"))]:
        log.warning("%s had no row in the tables: %s.", counted(len(strays), "file"), some_of(strays))
    rejects = [*join.rejects, *(Reject(path, "skipped", "no row of the tables names it") for path in strays)]
    cases = ByPath(files.paths.take(join.codes >= 0), join.cases, join.codes[join.codes >= 0])
    return CaseTable(cases, rejects, {"Groups": "exams"}, task="class")


def _tables(folder: Folder) -> dict[str, str]:
    root, files = folder.root, folder.files
    found = {name: files.path_like(f"{name}.csv") for name in ("train", "test")}
    tables = {name: storage.join(root, path) for name, path in found.items() if path}
    if folder.options.labels:
        tables["train"] = folder.options.labels
    if not tables:
        raise ScanshardError(
            f"{root} holds neither train.csv nor test.csv. Give the competition's folder as "
            "downloaded, or use `convert dicom` for other scans."
        )
    absent = [name for name in sorted(tables) if not files.paths.below(name)]
    for name in absent if len(absent) < len(tables) else []:
        log.warning("%s has no %s/ folder, so %s is left out.", root, name, tables.pop(name))
    return tables


class _Join:
    """Makes a case or a reject of each row. `tables` has the path of the table for each of `train` and `test`."""

    def __init__(self, files: Files, tables: Mapping[str, str], encoding: str | None, suspects: set[int]) -> None:
        self.rejects: list[Reject] = []
        self.repeated: list[str] = []
        self.cases: list[Case] = []  # one for all the slices of a series that have the same label
        self.hashes, codes = array("q"), array("i", [-1]) * len(files)
        self.is_unclaimed = bytearray(files.sizes != storage.UNREADABLE)
        seen: dict[str, tuple[int, int | None]] = {}
        known: dict[tuple[str, str, int | None], int] = {}
        for folder, table in tables.items():
            for line, study, series, image, label, exam in read_slices(
                table, labelled=folder == "train", encoding=encoding
            ):
                row = files.row_of(path := f"{folder}/{study}/{series}/{image}.dcm")
                self.hashes.append(hash(image))
                if image in seen:
                    if seen[image][1] != label:
                        raise ScanshardError(
                            f"{table}, line {line}: image {image} was listed on line {seen[image][0]} "
                            "with another label. Keep one of the two rows."
                        )
                    self.repeated.append(image)
                    self.rejects.append(Reject(path, "skipped", f"line {line} repeats image {image}"))
                elif row < 0 or not self.is_unclaimed[row]:
                    self.rejects.append(Reject(path, "rejected", "the file is missing; download it again"))
                else:
                    codes[row] = known.setdefault((study, series, label), len(known))
                    if len(known) > len(self.cases):
                        cells = (
                            dict(zip(("label", *EXAM_LABELS), map(str, (label, *exam)), strict=True)) if exam else {}
                        )
                        self.cases.append(Case({"study": study, "series": series, "is_grouped": True}, cells))
                if row >= 0:
                    self.is_unclaimed[row] = False
                if hash(image) in suspects:
                    seen.setdefault(image, (line, label))
        self.codes = np.array(codes, np.int32)


def arranged(source: str, folder: str, most_bytes: float) -> str:
    """Lays loose slices out in `folder` as the competition's test set, and returns that."""
    is_file, rows = storage.exists(source), []
    if storage.total_bytes(source) > most_bytes:
        raise ScanshardError(f"{source} is too large. Name the folder of one exam.")
    for path in [source] if is_file else [storage.join(source, file.path) for file in storage.list_files(source)]:
        try:
            header = open_header(path)
        except SkippedInput:
            continue
        ids = [text(header, f"{name}InstanceUID") for name in ("Study", "Series", "SOP")]
        if not all(re.fullmatch(r"\w[\w.-]*", own) for own in ids):
            raise ScanshardError(f"{path} lacks the UID of its study, its series or itself. Export it again.")
        storage.write_bytes(storage.join(folder, "test", *ids[:2], f"{ids[2]}.dcm"), storage.read_bytes(path))
        rows.append(ids)
    if not rows:
        raise ScanshardError("This model takes CT slices in DICOM, and none was sent.")
    write_table(storage.join(folder, "test.csv"), ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"), rows)
    return folder
