"""Any folder of DICOM images."""

from collections.abc import Iterator

from scanshard.fields.image import Image
from scanshard.fields.schema import AnyTarget, Schema
from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.dicom_header import text
from scanshard.sources.base import PACKED, Catalog, Item, Probe, Record, Starter
from scanshard.sources.dicom_headers import read_headers
from scanshard.sources.dicom_records import dicom_records, open_dicom
from scanshard.sources.dicom_series import count_series, describe_choice
from scanshard.sources.masks.pictures import add_mask, read_masks
from scanshard.sources.rows import UNITS, Case, Cases, Probed, label_unit
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.storage.files import Files

_BYTES_BESIDE_PIXELS = 600  # in an Example


class DicomSource:
    """A record for each frame of each DICOM image."""

    starter = Starter(
        [PACKED, "# where: Modality=MR,SeriesDescription~t2  # keeps only these series"],
        ["model: cnn", "size: 128  # side of the input", "epochs: 40", "# window: lung,soft-tissue  # for CT"],
    )

    id_of = staticmethod(str)

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        self._root, self._options = root, options

    def probe(self, files: Files, probe: Probe) -> Probed:
        found = read_headers(files, probe, self._options.where)
        counts = zip(found.headers.values, found.headers.counts(), strict=True)
        self._series = count_series(counts, self._root, self._options.where)
        return found

    def catalog(self, cases: Cases, target: AnyTarget, files: Files, probe: Probe) -> Catalog:
        options = self._options
        if options.encoding == "jpeg" and all(case.header["pixel_bytes"] not in (1, 3) for case in cases.values):
            raise ScanshardError(
                f"JPEG holds only 8 bits, and the images in {self._root} have more. Use --encoding packed."
            )
        catalog = read_masks(cases, target, self._item, files, probe, options, self._root)
        shared = cases.where(lambda case: "instance" in case.header)
        catalog.facts |= {"files_sharing_a_uid": len(shared), "ct_not_in_hounsfield": _not_slices(cases)}
        catalog.facts["series"] = self._series
        catalog.reading |= describe_choice(options.where, self._series)
        catalog.schema = Schema(
            input=Image(flips="none"),
            target=catalog.target,
            label_unit=label_unit(catalog.columns) if catalog.target is target else "record",
            units={unit: unit for unit in UNITS},
        )
        catalog.predicts_all = True
        return catalog

    def _item(self, case: Case) -> Item:
        header, size = case.header, self._options.size
        weight = (size**2 if size else header["pixels"]) * header["pixel_bytes"] + _BYTES_BESIDE_PIXELS
        # A UID that several files share does not tell them apart.
        details = {"has_own_uid": "instance" not in header}
        return case.item(weight=header["frames"] * weight, records=header["frames"], details=details)

    def read(self, item: Item) -> Iterator[Record]:
        dataset = open_dicom(storage.join(self._root, item.path))
        instance = item.details["has_own_uid"] and text(dataset, "SOPInstanceUID")
        columns = {"origin": pseudonym("instance", instance) if instance else None} | dict.fromkeys((*UNITS, "person"))
        for record in dicom_records(dataset, item.details.get("id", item.path), self._options.size):
            record.columns |= columns
            add_mask(record, item, self._root, (dataset.Rows, dataset.Columns))
            yield record


def _not_slices(cases: Cases) -> int:
    paths = cases.where(lambda case: case.header["modality"] == "CT" and not case.header["hounsfield"]).paths
    if paths:
        log.warning(
            "Not in Hounsfield units, such as a localiser or a dose screen: %s of CT (%s). They keep their own window, "
            "and any label. To leave them out, add a rule such as --where 'ImageType=AXIAL'.",
            *(counted(len(paths), "file"), some_of(paths, 3)),
        )
    return len(paths)
