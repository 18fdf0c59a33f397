"""Any folder of DICOM images."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.formats.dicom_codecs import require_decoders
from scanshard.formats.dicom_header import text
from scanshard.sources.base import PACKED, Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.dicom_headers import Headers, read_header
from scanshard.sources.dicom_records import dicom_records, open_dicom
from scanshard.sources.dicom_sampling import sampled_headers
from scanshard.sources.dicom_series import count_series, describe_choice, nothing_fits
from scanshard.sources.items import Items
from scanshard.sources.labelling.class_folders import are_class_folders, takes_as_classes
from scanshard.sources.labelling.files import label_files, read_folders
from scanshard.sources.labelling.labelling import UNITS, Labelling, label_unit
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.labelling.table import require_table
from scanshard.sources.masks.pictures import add_mask, label_by_masks, mask_pictures, without_masks
from scanshard.sources.masks.suggestions import suggest_masks
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_SERIES_REMEMBERED = 4096


class DicomSource:
    """A record for each frame of each DICOM image."""

    starter = Starter(
        [PACKED, "# where: Modality=MR,SeriesDescription~t2  # keeps only these series"],
        ["model: cnn", "size: 128  # side of the input", "epochs: 40", "# window: lung,soft-tissue  # for CT"],
    )

    def __init__(self, root: str, options: ConvertOptions) -> None:
        require_decoders()
        self._root, self._options = root, options

    @staticmethod
    def suggest(root: str, files: Sequence[FileInfo]) -> Suggestion:
        if masked := suggest_masks(root, [file.path for file in files]):
            return masked
        headers = sampled_headers(root, files, read_header)
        has_classes = are_class_folders(read_folders(headers)[1], headers)
        found = suggest_for_files(root, {file.path: headers.get(file.path, {}) for file in files}, has_classes)
        if "labels" not in found.convert and not has_classes:
            log.warning("%s holds no table of labels. Training needs one: name it under `labels`.", root)
            found.convert["labels"] = None
        return found

    @staticmethod
    def lacks_labels(root: str, files: Sequence[FileInfo]) -> bool:
        """Whether the folder has neither masks nor class folders, so that only a table could label it."""
        if mask_pictures([file.path for file in files], ConvertOptions(), root):
            return False
        headers = sampled_headers(root, files, read_header)
        return not are_class_folders(read_folders(headers)[1], headers)

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        found, rejects = Headers(), []
        pairing = mask_pictures(Files.of(files).paths, options, self._root)
        for path, outcome in probe.each(read_header, without_masks(files, pairing), where=options.where):
            if isinstance(outcome, Reject):
                rejects.append(outcome)
            else:
                found.add(path, outcome)
        headers, series = found.chosen(), count_series(found.common)
        if options.encoding == "jpeg" and headers and all(each["pixel_bytes"] not in (1, 3) for each in headers.common):
            raise ScanshardError(
                f"JPEG holds only 8 bits, and the images in {self._root} have more. Use --encoding packed."
            )
        if found and not headers:
            raise nothing_fits(self._root, options.where, series)
        has_patients = _tell_patients_apart(headers)
        masked = label_by_masks(options, self._root, found, headers, pairing, files, probe, has_patients=has_patients)
        rejects += masked.rejects if masked else []
        labels = masked.labels if masked else self._label_files(found, headers, rejects)
        left_out = [
            Reject(path, "skipped", "it does not fit --where")
            for path, header in zip(found.paths, found.common, strict=True)
            if not header["chosen"]
        ]
        shared, not_slices = _shared_instances(headers), _not_slices(headers)
        planned = self._items(headers, labels, shared)
        items = Items.of(masked.with_details(planned) if masked else planned)
        reading = {"Groups": _describe_groups(headers, labels, options)}
        reading |= describe_choice(options.where, series)
        return Catalog(
            rejects=[*labels.with_rejects(rejects), *left_out],
            facts={
                **labels.facts,
                "files_sharing_a_uid": len(shared),
                "ct_not_in_hounsfield": not_slices,
                "series": series,
            },
            schema=Schema(
                input=Image(flips="none"),
                target=labels.target,
                label_unit="record" if masked else label_unit(items, UNITS),
                units={unit: unit for unit in UNITS},
            ),
            reading=reading | labels.reading,
            predicts_all=True,
            columns=items,
        )

    def _label_files(self, found: Headers, headers: Headers, rejects: Sequence[Reject]) -> Labelling:
        return label_files(
            self._options,
            self._root,
            found,
            rejects,
            wanted=headers,
            are_classes=lambda folders: takes_as_classes(self._options, folders, headers),
            has_patients=_tell_patients_apart(headers),
        )

    def _items(self, headers: Headers, labels: Labelling, shared: set[str]) -> Iterator[Item]:
        options, split_of = self._options, labels.split_keeper(self._options)
        trust_headers = _tell_patients_apart(headers)
        by_study = _goes_by_study(headers, labels, options)

        @lru_cache(_SERIES_REMEMBERED)
        def described(series: int, *from_labels: str | None) -> Item:
            """Returns an item with all that a series' files share. Files with the same group and patient reuse it."""
            header, (file, named, folder, patient, person) = by_identity[series], from_labels
            own_group = (
                (None if by_study else header.get("patient")) or header.get("study") or pseudonym("file", file or "")
            )
            group = named or (None if trust_headers else folder) or own_group
            links = [own_group] if group != own_group and trust_headers and not options.group_column else []
            links += [folder] if folder and folder != group else []
            # A --group-column may name sites, each of which has many patients.
            within_group = pseudonym("patient", f"{group} {header.get('patient')}") if options.group_column else group
            pixels = options.size**2 if options.size else header["pixels"]
            return Item(
                "",
                group,
                weight=header["frames"] * (pixels * header["pixel_bytes"] + 600),  # the rest of an Example
                records=header["frames"],
                links=tuple(links),
                details={
                    "study": header.get("study"),
                    "series": header.get("series"),
                    "patient": patient or within_group,
                    "person": person or (header["person"] if trust_headers else None),
                },
            )

        by_identity, patients = {id(header): header for header in headers.common}, labels.units["patient"]
        for path, header in zip(headers.paths, headers.common, strict=True):
            is_alone = not (header.get("study") or (header.get("patient") and not by_study))
            said = labels.group.get(path), labels.folder.get(path), patients.get(path), labels.person.get(path)
            like = described(id(header), path if is_alone else None, *said)
            item = Item(
                path,
                like.group,
                labels.label.get(path),
                split_of(path),
                "",
                like.weight,
                like.records,
                like.links,
                like.details,
            )
            if path in shared:  # then its UID does not tell it from other images
                item.links, item.details = (headers[path]["instance"], *item.links), {**item.details, "origin": None}
            yield item

    def read(self, item: Item) -> Iterator[Record]:
        dataset = open_dicom(storage.join(self._root, item.path))
        instance = text(dataset, "SOPInstanceUID")
        columns = {"origin": pseudonym("instance", instance) if instance else None, **item.details}
        for record in dicom_records(dataset, item.path, self._options.size):
            record.columns |= columns
            add_mask(record, self._root, (dataset.Rows, dataset.Columns))
            yield record


def _tell_patients_apart(headers: Headers) -> bool:
    return len({header.get("patient") for header in headers.common}) > 1


def _goes_by_study(headers: Headers, labels: Labelling, options: ConvertOptions) -> bool:
    """An anonymiser that calls everybody the same must not undo the user's own splits."""
    return not _tell_patients_apart(headers) and len(set(map(labels.split_keeper(options), labels.label))) > 1


def _describe_groups(headers: Headers, labels: Labelling, options: ConvertOptions) -> str:
    """Says what the groups are unless a table names them, and warns where they may not be patients."""
    if labels.group or (labels.folder and not _tell_patients_apart(headers)):
        return "folders"
    nameless = [path for path, each in zip(headers.paths, headers.common, strict=True) if not each.get("patient")]
    remedy = "so only studies can be kept to one split. Name the real patients with --group-column."
    if at_risk := [path for path in nameless if path in labels.label]:
        log.warning("There is no PatientID in %s (%s), %s", counted(len(at_risk), "file"), some_of(at_risk, 3), remedy)
    if nameless:
        return "studies" if len(nameless) == len(headers.paths) else "patients, and studies where none is named"
    if _goes_by_study(headers, labels, options):
        log.warning("Every file has the same PatientID, %s", remedy)
        return "studies"
    return "patients, by their PatientID"


def _not_slices(headers: Headers) -> int:
    pairs = zip(headers.paths, headers.common, strict=True)
    paths = [path for path, header in pairs if header["modality"] == "CT" and not header["hounsfield"]]
    if paths:
        log.warning(
            "Not in Hounsfield units, such as a localiser or a dose screen: %s of CT (%s). They keep their own window, "
            "and any label. To leave them out, add a rule such as --where 'ImageType=AXIAL'.",
            *(counted(len(paths), "file"), some_of(paths, 3)),
        )
    return len(paths)


def _shared_instances(headers: Headers) -> set[str]:
    shared = headers.sharing_an_instance()
    if shared:
        log.warning(
            "%s share a SOPInstanceUID with another: %s. They may be copies, so all are kept and "
            "those that share one go to the same split.",
            counted(len(shared), "file"),
            some_of(shared),
        )
    return set(shared)
