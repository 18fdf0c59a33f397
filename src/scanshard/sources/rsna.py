"""The RSNA-STR pulmonary embolism folder, as downloaded: `train.csv`, `test.csv`, `train/` and `test/`."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import methodcaller

from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.dicom_frames import read_frames
from scanshard.formats.dicom_header import frame_count
from scanshard.sources.base import PACKED, Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.dicom_records import describe, frame_record, open_dicom
from scanshard.sources.rsna_join import TableJoin
from scanshard.sources.rsna_neighbors import link_neighbors, with_neighbors
from scanshard.sources.rsna_tables import EXAM_LABELS, rsna_schema
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput, some_of
from scanshard.support.hashing import seeded_order
from scanshard.support.messages import counted, log
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files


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
        files = Files.of(files)
        tables = self._tables(files)
        join = TableJoin(files, tables)
        catalog = Catalog(schema=rsna_schema(self._options.neighbors), reading={"Groups": "exams"})
        catalog.columns, catalog.rejects = join.items, join.rejects
        if join.repeated:
            count = counted(len(join.repeated), "row")
            log.warning("%s repeated an image id, written once: %s.", count, some_of(join.repeated))
        if strays := [path for path in join.unclaimed if path.startswith(("train/", "test/"))]:
            log.warning("%s had no row in the tables: %s.", counted(len(strays), "file"), some_of(strays))
        catalog.rejects += [Reject(path, "skipped", "no row of the tables names it") for path in strays]
        if self._options.neighbors:
            link_neighbors(catalog.columns, files, probe, self._options.neighbors)
        return catalog

    def settle(self, catalog: Catalog) -> None:
        """Thins the training split's negatives. They still serve as neighbours."""
        ratio, items = self._options.negatives_per_positive, catalog.columns
        if ratio is None or "train" not in items.split:
            return
        rows = zip(items.path, items.split, items.label, strict=True)
        negatives = [path for path, split, label in rows if split == "train" and not label]
        negatives.sort(key=partial(seeded_order, ~self._options.seed))
        positives = items.split.count("train") - len(negatives)
        thinned = set(negatives[round(ratio * positives) :] if positives else ())
        catalog.facts["class_counts_before_thinning"] = [len(negatives), positives]
        items.drop(thinned)
        catalog.rejects += [Reject(path, "skipped", "left out by --negatives-per-positive") for path in thinned]

    def _tables(self, files: Files) -> dict[str, str]:
        rows = {name: files.row_of(f"{name}.csv") for name in ("train", "test")}
        present = [name for name, row in rows.items() if row >= 0 and files.sizes[row] != storage.UNREADABLE]
        tables = {name: storage.join(self._root, f"{name}.csv") for name in present}
        if self._options.labels:
            tables["train"] = self._options.labels
        if not tables:
            raise ScanshardError(
                f"{self._root} holds neither train.csv nor test.csv. Give the competition's folder as "
                "downloaded, or use `convert dicom` for other scans."
            )
        folders = {name for name in tables if any(map(methodcaller("startswith", f"{name}/"), files.paths))}
        for name in sorted(tables.keys() - folders) if folders else ():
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
