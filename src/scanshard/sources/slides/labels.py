"""Gives each slide its annotations or its label, and its patient."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from scanshard.sources.base import Probe, Reject
from scanshard.sources.labelling.class_folders import takes_as_classes
from scanshard.sources.labelling.files import group_files, label_files
from scanshard.sources.labelling.groups import patient_in, person
from scanshard.sources.labelling.labelling import Labelling
from scanshard.sources.labelling.table import LabelTable, file_finders
from scanshard.sources.masks.classes import Classes, Structure, choose_classes
from scanshard.sources.masks.rle import open_rle_table
from scanshard.sources.masks.wanted import looks_for_masks, wants_masks
from scanshard.sources.slides.annotations import UNCLASSIFIED, Annotations, annotations_from_runs, read_annotations
from scanshard.sources.slides.finding import FoundSlide, FoundSlides
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.storage.files import Files

_BARCODE = re.compile(r"(?P<patient>TCGA-\w\w-\w{4})(?![a-z0-9])(-\d\d)?", re.IGNORECASE)
_NORMAL_SAMPLE = re.compile(r"(^|/)TCGA-\w\w-\w{4}-1\d[^/]*$", re.IGNORECASE)
_HEALTHY_FOLDER = re.compile(r"(^|/)(normal|negative|healthy)/", re.IGNORECASE)


@dataclass
class SlideLabels:
    """What is to be learnt from the slides."""

    labels: Labelling
    annotations: Annotations = field(default_factory=Annotations)
    classes: Classes | None = None


def header_of(stem: str, dicom: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the ids that a table's cells are matched with.

    A TCGA name begins with the barcodes of its patient and its sample.
    """
    found = {"slide": pseudonym("slide", stem), "modality": "", "description": "", **dicom}
    if barcode := _BARCODE.match(stem):
        patient = barcode["patient"].upper()
        found |= {"slide": pseudonym("slide", stem.partition(".")[0]), "sample": pseudonym("sample", barcode[0])}
        found |= {"patient": pseudonym("patient", patient), "person": person(patient)}
    return found


def label_slides(found: FoundSlides, files: Files, probe: Probe, options: ConvertOptions, root: str) -> SlideLabels:
    wanted = wants_masks(options)
    has_runs = bool(options.labels and wanted is not False and open_rle_table(options.labels, options))
    annotations = Annotations()
    if has_runs:
        annotations = annotations_from_runs(found, str(options.labels))
    elif looks_for_masks(options):
        annotations = read_annotations(found, files, probe)
        annotations.of |= {path: [] for path in _healthy(found, annotations)}
    elif not options.region:
        found.rejects += [
            Reject(path, "skipped", "it is a mask, and the task is another") for path in found.pairing.masks
        ]
    headers = {path: header_of(slide.stem, slide.header) for path, slide in found.slides.items()}
    structures = {path: _without_region(annotations.structures(path), options) for path in annotations.of}
    if structures and (wanted or any(structures.values()) or not options.region):
        classes = choose_classes(list(structures.values()), options, root)
        labels = _by_masks(found, annotations, classes, structures, options)
        table = LabelTable(options, root, headers, file_finders(root, headers), others=[]) if options.labels else None
        group_files(labels, table, headers, options, has_patients=_have_patients(headers))
        return SlideLabels(labels, annotations, classes)
    if wanted and not options.hints and found.slides:
        raise ScanshardError(
            f"No annotations were found for any slide in {root}, such as {min(found.slides)}. "
            "Give each file its slide's name, and name their folder with --masks."
        )

    def are_classes(folders: Mapping[str, str]) -> bool:
        known = {path: {**headers[path], "patient": patient_of(found.slides[path], True)[0]} for path in folders}
        return takes_as_classes(options, folders, known)

    unusable = [each for each in found.rejects if each.status == "rejected"]
    has_patients = _have_patients(headers)
    labels = label_files(options, root, headers, unusable, are_classes=are_classes, has_patients=has_patients)
    _warn_of_normal_samples(labels, headers)
    if has_patients and not options.group_column and len(set(labels.group.values())) == len(labels.group):
        labels.group, labels.person = {}, {}  # CAMELYON17's column `patient` names each slide
        labels.reading.pop("Groups", None)
    return SlideLabels(labels)


def _healthy(found: FoundSlides, annotations: Annotations) -> list[str]:
    """The slides in a folder such as CAMELYON's `normal`, which have no file since there is nothing to draw."""
    paths = list(filter(_HEALTHY_FOLDER.search, found.slides))
    return paths if annotations.of and not any(path in annotations.of for path in paths) else []


def _warn_of_normal_samples(labels: Labelling, headers: Mapping[str, Mapping[str, Any]]) -> None:
    """Warns of TCGA slides of normal tissue that have the label of their patient's tumour."""
    is_normal = {path: bool(_NORMAL_SAMPLE.search(path)) for path in labels.label}
    of_tumours = {(headers[path].get("patient"), str(labels.label[path])) for path in is_normal if not is_normal[path]}
    alike = [path for path in is_normal if (headers[path].get("patient"), str(labels.label[path])) in of_tumours]
    if normal := list(filter(is_normal.get, alike)):
        log.warning(
            "These slides are of normal tissue, by their barcodes, and have the label of their patient's tumour: %s. "
            "If that is not meant, move them out of the folder.",
            some_of(normal, 3),
        )


def _have_patients(headers: Mapping[str, Mapping[str, Any]]) -> bool:
    return all("patient" in header or patient_in(path) for path, header in headers.items())


def _without_region(structures: set[Structure], options: ConvertOptions) -> set[Structure]:
    return {each for each in structures if each.name.casefold() != (options.region or "").casefold()}


def _by_masks(
    found: FoundSlides,
    annotations: Annotations,
    classes: Classes,
    structures: Mapping[str, set[Structure]],
    options: ConvertOptions,
) -> Labelling:
    labels = Labelling(classes.target, {path: classes.label_of(own) for path, own in structures.items()})
    paths = sorted({own.path for each in annotations.of.values() for own in each})
    unknown = "; what is not annotated is left out of the loss" * (options.unannotated == "ignore")
    labels.reading["Masks"] = f"{counted(len(paths), 'file')}, such as {paths[0]}{classes.describe()}{unknown}"
    if healthy := [path for path, own in annotations.of.items() if not own]:
        labels.reading["Masks"] += f"; empty for {counted(len(healthy), 'slide')} such as {healthy[0]}, by their folder"
    labels.facts |= classes.facts
    if UNCLASSIFIED in classes.target.names and classes.target.names[2:] and not (options.classes or options.hints):
        log.warning("Shapes without a class become the class '%s'. To leave them out, give --classes.", UNCLASSIFIED)
    if (bare := sorted(found.slides.keys() - structures.keys())) and not options.hints:
        log.warning(
            "No annotations were found for %s, so those can only be predicted: %s. "
            "To learn that a slide has none, give it a .geojson file that holds [].",
            *(counted(len(bare), "slide"), some_of(bare)),
        )
    has_background = any(classes.index_of.get(each, 0) == 0 for own in structures.values() for each in own)
    if options.unannotated == "ignore" and not (options.hints or has_background or classes.target.names[2:]):
        raise ScanshardError(
            f"Only {classes.target.names[1]} is annotated, so with --unannotated ignore a model would see nothing "
            "else and mark everything. Outline some background too, or leave the option out."
        )
    return labels


def patient_of(slide: FoundSlide, trusts_header: bool) -> tuple[str, str | None, str]:
    """Returns the slide's group, its pseudonym from `person`, and a phrase that says where the patient was found."""
    header = header_of(slide.stem, slide.header if trusts_header else {})
    if "patient" in header:
        return header["patient"], header["person"], "TCGA patients" if "sample" in header else "patients"
    if named := patient_in(slide.place):
        return person(named), person(named), "patients named in the paths"
    return pseudonym("slide", slide.layout["origin"]), None, "slides"


def warn_of_patient_folders(found: FoundSlides, persons: Collection[str], labels: Labelling) -> None:
    """Warns if slides of no known patient share numbered folders. `persons` has the slides whose patient is known."""
    members = defaultdict(list)
    for path in sorted(labels.label.keys() & found.slides.keys() - {*persons, *labels.group, *labels.folder}):
        folder = posixpath.dirname(found.slides[path].place)
        if re.search(r"\d", folder) and posixpath.basename(folder) not in labels.target.names:
            members[folder].append(path)
    if len(members) > 2 and (shared := [folder for folder, own in members.items() if own[1:]]):
        log.warning(
            "The slides of a folder such as %s may be split apart. If each folder is one patient's, give --labels a "
            "table with a row for each slide, and name its column of patients with --group-column.",
            shared[0],
        )


def patients_of(found: FoundSlides) -> tuple[dict[str, tuple[str, str | None]], str]:
    """Returns each slide's group and person, and says where they were found.

    DICOM headers are ignored if they all name the same patient, as they do after some anonymisers.
    """
    trusts_headers = len({slide.header.get("patient") for slide in found.slides.values() if slide.header}) > 1
    patients, ways = {}, defaultdict[str, int](int)
    for path, slide in found.slides.items():
        group, known_as, way = patient_of(slide, trusts_headers)
        patients[path], ways[way] = (group, known_as), ways[way] + 1
    advice = "; if a patient has several, name them with --labels and --group-column" if "slides" in ways else ""
    return patients, " and ".join(ways) + advice
