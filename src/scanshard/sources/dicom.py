"""Any folder of DICOM images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.imaging.dicom_codecs import require_decoders
from scanshard.imaging.dicom_header import frame_count, is_hounsfield, numbers, text
from scanshard.imaging.dicom_rules import parse_rule
from scanshard.imaging.faults import rejecting
from scanshard.sources.base import PACKED, Catalog, Item, Probe, Record, Reject, Starter
from scanshard.sources.dicom_folders import are_class_folders
from scanshard.sources.dicom_records import dicom_records, open_dicom, open_header
from scanshard.sources.dicom_sampling import sampled_headers
from scanshard.sources.dicom_series import count_series, describe_choice, description_of
from scanshard.sources.labelling.files import label_files, read_folders
from scanshard.sources.labelling.groups import person
from scanshard.sources.labelling.labelling import UNITS, Labelling, label_unit
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.labelling.table import require_table
from scanshard.storage import FileInfo
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym

Headers = Mapping[str, Mapping[str, Any]]  # what `read_header` returned for each file

_IDENTIFIERS = {
    "patient": "PatientID",
    "study": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instance": "SOPInstanceUID",
}


def read_header(path: str, where: str | None = None) -> dict[str, Any]:
    """What planning needs. Identifiers are hashed here, so that not even a work file holds them."""
    dataset = open_header(path)
    identifiers = {key: text(dataset, keyword) for key, keyword in _IDENTIFIERS.items()}
    bits = max(numbers(dataset, "BitsAllocated"), default=16) * max(numbers(dataset, "SamplesPerPixel"), default=1)
    with rejecting("its header cannot be read"):
        is_chosen = not where or all(condition.holds(dataset) for condition in parse_rule(where))
    return {
        "chosen": is_chosen,
        "hounsfield": is_hounsfield(dataset),
        "modality": text(dataset, "Modality"),
        "description": description_of(dataset),
        **{key: pseudonym(key, value) for key, value in identifiers.items() if value},
        "person": person(identifiers["patient"]) if identifiers["patient"] else None,
        "frames": frame_count(dataset),
        "pixels": int(dataset.Rows) * int(dataset.Columns),
        "pixel_bytes": max(bits / 8, 1),
    }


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
        headers = sampled_headers(root, files, read_header)
        has_classes = are_class_folders(read_folders(headers)[1], headers)
        found = suggest_for_files(root, {file.path: headers.get(file.path, {}) for file in files}, has_classes)
        if "labels" not in found.convert and not has_classes:
            log.warning("%s holds no table of labels. Training needs one: name it under `labels`.", root)
            found.convert["labels"] = None
        return found

    @staticmethod
    def lacks_labels(root: str, files: Sequence[FileInfo]) -> bool:
        """Whether nothing would have a label without a table."""
        headers = sampled_headers(root, files, read_header)
        return not are_class_folders(read_folders(headers)[1], headers)

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        options = self._options
        require_table(options)
        found, rejects = probe(read_header, files, where=options.where)
        headers, series = {path: header for path, header in found.items() if header["chosen"]}, count_series(found)
        if found and not headers:
            listed = some_of([f"{row['modality']} '{row['description']}'" for row in series], 8)
            raise ScanshardError(
                f"No file in {self._root} fits --where '{options.where}'. It holds {listed}. Change the rule."
            )
        labels = label_files(
            options,
            self._root,
            found,
            rejects,
            wanted=headers.keys(),
            are_classes=lambda folders: self._are_classes(folders, headers),
            has_patients=_tell_patients_apart(headers),
        )
        left_out = [Reject(path, "skipped", "it does not fit --where") for path in found if path not in headers]
        shared, not_slices = _shared_instances(headers), _not_slices(headers)
        items = list(self._items(headers, labels, shared))
        reading = {
            "Groups": "folders" if labels.folder and not _tell_patients_apart(headers) else "patients, or else studies"
        }
        reading |= describe_choice(options.where, series)
        return Catalog(
            items,
            [*labels.with_rejects(rejects), *left_out],
            facts={
                **labels.facts,
                "files_sharing_a_uid": len(shared),
                "ct_not_in_hounsfield": not_slices,
                "series": series,
            },
            schema=Schema(
                input=Image(flips="none"),
                target=labels.target,
                label_unit=label_unit(items, UNITS),
                units={unit: unit for unit in UNITS},
            ),
            reading=reading | labels.reading,
            predicts_all=True,
        )

    def _are_classes(self, folders: Mapping[str, str], headers: Headers) -> bool:
        if hints := self._options.hints:  # a model is being scored, and it knows its classes
            return {name.casefold() for name in folders.values()} <= {name.casefold() for name in hints.names}
        return self._options.task == "class" or are_class_folders(folders, headers)

    def _items(self, headers: Headers, labels: Labelling, shared: set[str]) -> Iterator[Item]:
        options, splits = self._options, labels.kept_splits(headers, self._options)
        # An anonymiser that calls everybody the same must not undo the table's groups, or the user's own splits.
        trust_headers = _tell_patients_apart(headers)
        by_study = not trust_headers and len({splits[path] for path in labels.label}) > 1
        if by_study and not labels.group and not labels.folder and any("patient" in each for each in headers.values()):
            log.warning(
                "Every file has the same PatientID, so only studies can be kept to one split. "
                "Name the real patients with --group-column."
            )
        for path, header in headers.items():
            own_group = (None if by_study else header.get("patient")) or header.get("study") or pseudonym("file", path)
            folder = labels.folder.get(path)
            group = labels.group.get(path) or (None if trust_headers else folder) or own_group
            links = [header["instance"]] if path in shared else []
            links += [own_group] if group != own_group and trust_headers and not options.group_column else []
            links += [folder] if folder and folder != group else []
            # A --group-column may name sites, each of which has many patients.
            within_group = pseudonym("patient", f"{group} {header.get('patient')}") if options.group_column else group
            patient = labels.units["patient"].get(path) or within_group
            pixels = options.size**2 if options.size else header["pixels"]
            yield Item(
                path,
                group,
                label=labels.label.get(path),
                split=splits[path],
                weight=header["frames"] * (pixels * header["pixel_bytes"] + 600),  # the rest of an Example
                records=header["frames"],
                links=tuple(links),
                details={
                    "study": header.get("study"),
                    "series": header.get("series"),
                    "patient": patient,
                    "person": labels.person.get(path) or (header["person"] if trust_headers else None),
                    "origin": None if path in shared else header.get("instance"),
                },
            )

    def read(self, item: Item) -> Iterator[Record]:
        dataset = open_dicom(storage.join(self._root, item.path))
        for record in dicom_records(dataset, item.path, self._options.size):
            record.columns |= item.details
            yield record


def _tell_patients_apart(headers: Headers) -> bool:
    return len({header.get("patient") for header in headers.values()}) > 1


def _not_slices(headers: Headers) -> int:
    paths = [path for path, header in headers.items() if header["modality"] == "CT" and not header["hounsfield"]]
    if paths:
        log.warning(
            "Not in Hounsfield units, such as a localiser or a dose screen: %s of CT (%s). They keep their own window "
            "and their label. To leave them out, add a rule such as --where 'ImageType=AXIAL'.",
            *(counted(len(paths), "file"), some_of(paths, 3)),
        )
    return len(paths)


def _shared_instances(headers: Headers) -> set[str]:
    """The files whose SOPInstanceUID is not theirs alone."""
    paths = defaultdict(list)
    for path, header in headers.items():
        if "instance" in header:
            paths[header["instance"]].append(path)
    shared = [path for sharers in paths.values() if len(sharers) > 1 for path in sharers]
    if shared:
        log.warning(
            "%s share a SOPInstanceUID with another: %s. They may be copies, so all are kept and "
            "those that share one go to the same split.",
            counted(len(shared), "file"),
            some_of(shared),
        )
    return set(shared)
