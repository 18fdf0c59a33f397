"""The RSNA-STR pulmonary embolism folder, as downloaded: `train.csv`, `test.csv`, `train/` and `test/`."""

from collections.abc import Iterator, Sequence
from typing import Any

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.imaging.dicom_codecs import require_decoders
from scanshard.imaging.dicom_frames import read_frames
from scanshard.imaging.dicom_header import frame_count
from scanshard.sources.base import PACKED, Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.dicom_records import describe, frame_record, open_dicom
from scanshard.sources.rsna_neighbors import link_neighbors, with_neighbors
from scanshard.sources.rsna_tables import EXAM_LABELS, SliceRow, read_slices, rsna_schema
from scanshard.storage import FileInfo
from scanshard.support.console import counted, log
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput, some_of
from scanshard.support.hashing import pseudonym, seeded_order


class RsnaSource:
    """A record for each row of the competition's tables."""

    starter = Starter(
        [PACKED, "# neighbors: 1  # adjacent slices as channels"],
        ["model: cnn", "size: 256", "epochs: 5", "balance: true"],
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        if options.encoding == "jpeg":
            raise ScanshardError("JPEG holds only 8 bits, and CT slices have more. Use --encoding packed.")
        self._root, self._options = root, options

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        unclaimed = {file.path for file in files if file.size != storage.UNREADABLE}
        catalog = Catalog(schema=rsna_schema(self._options.neighbors), reading={"Groups": "exams"})
        seen: dict[str, SliceRow] = {}
        repeated = []
        series_details: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
        for folder, table in self._tables(unclaimed).items():
            for row in read_slices(table, labelled=folder == "train"):
                path = f"{folder}/{row.study}/{row.series}/{row.image}.dcm"
                first = seen.setdefault(row.image, row)
                if first is not row:
                    if first.label != row.label:
                        raise ScanshardError(
                            f"{table}, line {row.line}: image {row.image} was listed on line {first.line} "
                            "with another label. Keep one of the two rows."
                        )
                    repeated.append(row.image)
                    catalog.rejects.append(Reject(path, "skipped", f"line {row.line} repeats image {row.image}"))
                elif path not in unclaimed:
                    catalog.rejects.append(Reject(path, "rejected", "the file is missing; download it again"))
                else:
                    if (row.study, row.series) not in series_details:  # one copy for all its slices
                        details = {"study": row.study, "series": row.series, "exam_labels": row.exam_labels}
                        series_details[row.study, row.series] = (pseudonym("study", row.study), details)
                    group, details = series_details[row.study, row.series]
                    split = "test" if folder == "test" else None
                    catalog.items.append(Item(path, group, row.label, split, details=details))
                unclaimed.discard(path)
        if repeated:
            log.warning("%s repeated an image id, written once: %s.", counted(len(repeated), "row"), some_of(repeated))
        strays = sorted(path for path in unclaimed if path.startswith(("train/", "test/")))
        if strays:
            log.warning("%s had no row in the tables: %s.", counted(len(strays), "file"), some_of(strays))
        catalog.rejects += [Reject(path, "skipped", "no row of the tables names it") for path in strays]
        if self._options.neighbors:
            link_neighbors(catalog.items, files, probe, self._options.neighbors)
        return catalog

    def settle(self, catalog: Catalog) -> None:
        """Thins the training split's negatives. They still serve as neighbours."""
        ratio = self._options.negatives_per_positive
        training = [item for item in catalog.items if item.split == "train"]
        if ratio is None or not training:
            return
        negatives = sorted(
            (item.path for item in training if not item.label), key=lambda path: seeded_order(~self._options.seed, path)
        )
        positives = len(training) - len(negatives)
        thinned = set(negatives[round(ratio * positives) :] if positives else ())
        catalog.facts["class_counts_before_thinning"] = [len(negatives), positives]
        catalog.items = [item for item in catalog.items if item.path not in thinned]
        catalog.rejects += [Reject(path, "skipped", "left out by --negatives-per-positive") for path in thinned]

    def _tables(self, paths: set[str]) -> dict[str, str]:
        tables = {name: storage.join(self._root, f"{name}.csv") for name in ("train", "test") if f"{name}.csv" in paths}
        if self._options.labels:
            tables["train"] = self._options.labels
        if not tables:
            raise ScanshardError(
                f"{self._root} holds neither train.csv nor test.csv. Give the competition's folder as "
                "downloaded, or use `convert dicom` for other scans."
            )
        folders = {path.partition("/")[0] for path in paths}
        if folders & tables.keys():
            for name in sorted(tables.keys() - folders):
                log.warning("%s has no %s/ folder, so %s is left out.", self._root, name, tables.pop(name))
        return tables

    def read(self, item: Item) -> Iterator[Record]:
        try:
            dataset = open_dicom(storage.join(self._root, item.path))
        except SkippedInput as error:
            raise RejectedInput(f"it is {error}; download it again") from error
        if frame_count(dataset) != 1:
            raise RejectedInput("it holds several frames, where a slice was expected; download it again")
        details = item.details
        extras = {"study": details["study"], "series": details["series"]}
        extras |= dict(zip(EXAM_LABELS, details["exam_labels"], strict=False))
        (frame,), size = read_frames(dataset), self._options.size
        if self._options.neighbors:
            frame = with_neighbors(frame, item, self._root, self._options.neighbors, size)
        record = frame_record(image_id(item.path), frame, size)
        describe(record, dataset, 0)
        record.features |= extras
        record.columns |= extras
        yield record


def image_id(path: str) -> str:
    return path.rpartition("/")[2].removesuffix(".dcm")
