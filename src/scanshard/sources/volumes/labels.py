"""Gives the cases their labels, groups and splits, and makes an item of each."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scanshard.formats.tables import TABLE_NAME
from scanshard.formats.volumes.files import VOLUME_SUFFIX
from scanshard.sources.base import COMPANIONS, Item
from scanshard.sources.labelling.class_folders import takes_as_classes
from scanshard.sources.labelling.files import group_files, label_files, read_folders
from scanshard.sources.labelling.finders import loose
from scanshard.sources.labelling.groups import patient_in, person
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.labelling.table import LabelTable, file_finders
from scanshard.sources.masks.classes import Classes, choose_classes
from scanshard.sources.masks.pairing import Pairing, pair
from scanshard.sources.masks.unpaired import warn_of_unmasked
from scanshard.sources.volumes.cases import Case
from scanshard.sources.volumes.finding import FoundCases
from scanshard.sources.volumes.layouts import case_name, given_splits
from scanshard.sources.volumes.recognition import dicom_drawings
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.spool import Spool
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files

_VISIT = re.compile(
    r"(?<=\d) ((visit|ses|session|timepoint|time|tp|month|week|day) ?\d+|baseline|follow ?up|pre|post)\b"
)


@dataclass(frozen=True)
class CaseLabels:
    """The cases' labels, and for each case the patient that its header or its path names."""

    labels: Labelling
    classes: Classes | None
    patients: Mapping[str, str]
    persons: Mapping[str, str | None]  # only where a header or a path names the patient
    reading: dict[str, str]


def suggest_labels(root: str, files: Sequence[FileInfo]) -> Suggestion:
    paths = [file.path for file in files]
    if pair(paths, root, None, suffix=VOLUME_SUFFIX).masks or dicom_drawings(root, files):
        return Suggestion({"task": "mask"})
    headers = {path: {"patient": pseudonym("patient", case_name(path))} for path in paths}
    folders = Counter(read_folders(list(filter(VOLUME_SUFFIX.search, paths)))[1].values())
    has_classes = 1 < len(folders) < folders.total() / 5 and not any(map(TABLE_NAME.search, paths))
    found = suggest_for_files(root, headers, has_classes)
    found.predict.pop("by", None)  # a volume is one example already
    if not found.convert:
        log.warning("%s holds no masks and no table of labels. Training needs them: set `masks` or `labels`.", root)
        found.convert["labels"] = None
    return found


def label_cases(found: FoundCases, options: ConvertOptions, root: str, *, is_required: bool) -> CaseLabels:
    cases = found.cases
    patients, persons, how = _patients(cases, found.pairing)
    headers = {case.id: _header(case) for case in cases}
    if cases and any(case.drawings for case in cases):
        classes = choose_classes([case.structures for case in cases if case.drawings], options, root)
        labels = _by_masks(cases, classes)
        table = LabelTable(options, root, headers, file_finders(root, headers), others=[]) if options.labels else None
        group_files(labels, table, headers, options, has_patients=True)
        labels.split |= given_splits(headers, () if options.folds or options.split_column else labels.label)
        warn_of_unmasked([id for id in headers if id not in labels.label], labels)
    elif cases and is_required:
        raise ScanshardError(
            f"No mask was found for any scan in {root}, such as {cases[0].id}. Give each mask its scan's name, "
            "and name their folder with --masks."
        )
    else:

        def are_classes(folders: Mapping[str, str]) -> bool:
            known = {id: {**headers[id], "patient": patients[id]} for id in headers}
            return takes_as_classes(options, folders, known)

        classes, unusable = None, [each for each in found.rejects if each.status == "rejected"]
        labels = label_files(options, root, headers, unusable, are_classes=are_classes, has_patients=True)
    return CaseLabels(labels, classes, patients, persons, {"Groups": how} | labels.reading)


def _header(case: Case) -> dict[str, Any]:
    """Returns the ids that a table's cells are matched with."""
    name = pseudonym("patient", case_name(case.id))
    return dict(case.scans[0].header) or {"patient": name, "modality": "", "description": ""}


def _patients(cases: Sequence[Case], pairing: Pairing) -> tuple[dict[str, str], dict[str, str | None], str]:
    """Returns what stands for each case's patient, the `person` where one is named, and where they were found."""
    headers = [case.scans[0].header for case in cases]
    has_ids = len({header.get("patient") for header in headers if header}) > 1
    names = {case.id: pairing.names[case.id] for case in cases}
    in_folder, stems = Counter(name.folder for name in names.values()), Counter(name.stem for name in names.values())
    patients, persons, ways = {}, {}, Counter[str]()
    for case, header in zip(cases, headers, strict=True):
        name, named = names[case.id], patient_in(case.id)
        if has_ids and header.get("patient"):
            way, patients[case.id] = "patients", header["patient"]
            persons[case.id] = header.get("person")
        elif named:
            way, patients[case.id] = "patients named in the paths", person(named)
            persons[case.id] = person(named)
        elif header:
            way, patients[case.id] = "studies", header["study"] or header["series"]
        elif len(in_folder) > 2 and (stems[name.stem] > len(in_folder) / 2 or not name.stem):
            way, patients[case.id] = "folders", pseudonym("folder", _VISIT.sub("", " ".join(name.folder)))
        else:
            way, patients[case.id] = "single scans", pseudonym("case", loose(posixpath.normpath(case.id)))
        ways[way] += 1
    is_unsure = bool(ways.keys() & {"single scans", "folders"})
    advice = "; if a patient has several, name them with --labels and --group-column" * is_unsure
    return patients, persons, " and ".join(ways) + advice


def _by_masks(cases: Sequence[Case], classes: Classes) -> Labelling:
    labels, names = Labelling(classes.target), classes.target.names
    lacking, doubled, forms = dict[str, str](), [], Counter[str]()
    for case in cases:
        listed = [{classes.index_of.get(each, 0) for _, each, _ in own.structures} - {0} for own in case.drawings]
        # A label image says of every class whether it is there. A structure set says nothing of what it does not list.
        if case.drawings and all(own.form != "label image" for own in case.drawings):
            if not any(listed):
                case.drawings = []
            elif absent := set(range(1, len(names))).difference(*listed):
                lacking[case.id] = names[min(absent)]
        repeats = Counter(each for own in case.drawings for each in {each for _, each, _ in own.structures})
        doubled += [case.id] * any(count > 1 and each in classes.index_of for each, count in repeats.items())
        if case.drawings:
            labels.label[case.id] = classes.label_of(case.structures)
            forms.update(own.form for own in case.drawings)
    if lacking:
        log.warning(
            "A structure that was not drawn is learnt as background, and one is missing in %s: %s. "
            "If it has other names there, merge them, as in --classes 'tumour=GTV*'.",
            *(counted(len(lacking), "case"), some_of([f"{id} has no {name}" for id, name in lacking.items()], 3)),
        )
    if doubled:
        log.warning("Several files outline one structure of %s, and are merged. Keep one to choose.", some_of(doubled))
    listed_forms = " and ".join(
        counted(count, f"{form} file" if form.isupper() else form) for form, count in forms.items()
    )
    labels.reading["Masks"] = listed_forms + classes.describe()
    labels.facts |= classes.facts
    return labels


def case_items(cases: Sequence[Case], labelled: CaseLabels, files: Files, options: ConvertOptions) -> Iterator[Item]:
    labels, index_of = labelled.labels, labelled.classes.index_of if labelled.classes else {}
    split_of, spool = labels.split_keeper(options), Spool()
    for case in cases:
        header, patient, origin = case.scans[0].header, labelled.patients[case.id], case.scans[0].origin
        named, label = labels.group.get(case.id) or labels.folder.get(case.id), labels.label.get(case.id)
        links = [patient] if named and not options.group_column else []
        links += [origin] if label is not None else []  # copies of one scan stay together
        units = {unit: header[unit] for unit in ("study", "series") if header.get(unit)}
        units |= {"patient": patient} | labels.units_of(case.id)
        drawings = [
            {
                "file": files[files.row_of(own.path)],
                "form": own.form,
                "by_index": own.by_index,
                "structures": [[key, index_of[each], size] for key, each, size in own.structures if each in index_of],
            }
            for own in case.drawings
        ]
        known = {"person": labels.person.get(case.id) or labelled.persons.get(case.id)}
        read = [file for scan in case.scans for file in json.loads(str(scan.recipe))["files"] if file[0] != case.id]
        details = {
            COMPANIONS: spool.put(json.dumps([*read, *(own["file"] for own in drawings)])),
            **units,
            "grid": case.grid.as_plain(),
            "channels": len(case.channels),
            "scans": [scan.recipe for scan in case.scans],
            "classes": labelled.classes.target.names if labelled.classes else [],
            "drawings": drawings,
            "columns": {**known, **units, "origin": origin, "modality": header.get("modality")},
        }
        yield Item(case.id, named or patient, label, split_of(case.id), links=tuple(links), details=details)
