"""Finds the patients that paths name, in the same way for every kind of data."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from scanshard.cases.given_splits import split_in
from scanshard.support.columns import ByPath, Names

# Words for what holds many patients.
COHORT = re.compile(
    r"(?<![a-z])(site|hospital|institution|cent(er|re)|clinic|batch|part|dis[ck]|cd|dvd|export|upload|download|"
    r"scanner|cohort|set|fold|dicom|data|images|scans)s?(?![a-z])",
    re.IGNORECASE,
)
_MAY_NAME_ONE = r"pat|sub|case|tcga|brats|(^|/)(pid|pt)"
_PATIENT = re.compile(
    r"(?<![a-z])(?:(?:patient|participant|subject|subj?|pat|(?P<case>case))(?:[ _-]?(?!s)[a-z]?|[ _-]s)\d+"
    r"|sub-[a-z]*\d[a-z0-9]*|sub-[a-z]+(?=_)|BraTS-[a-z]+-\d{5}|TCGA-\w\w-\w{4}(?![a-z0-9]))"
    r"|(?<![^/])(?:pid|pt)[ _-]?[a-z]?\d+(?=/)",
    re.IGNORECASE,
)
_VISIT = r"(visit|ses|session|timepoint|time|tp|month|week|day)[ _-]?\d+|baseline|follow[ _-]?up|pre|post"
_NO_PATIENT = re.compile(rf"{_VISIT}|(19|20)\d\d|\d+x|x\d+|t[12][a-z]*", re.IGNORECASE)
_WITH_VISIT = re.compile(rf"(?<=\d)[ _-]+({_VISIT})$", re.IGNORECASE)
_LEAST_FOLDERS = 3


def patient_in(path: str, shared: int = 0) -> str:
    """The name of a patient in a path. Its first `shared` characters are those of every path, and so say less.

    >>> [patient_in(path) for path in ("cases2019/patient003_2019.nii", "case1/sub-04_T1w.nii", "liver_7.nii")]
    ['patient003', 'sub-04', '']
    """
    found = [match for match in _PATIENT.finditer(path) if not (match["case"] and match.end() <= shared)]
    best = min(found, key=lambda match: (match.end() <= shared, bool(match["case"])), default=None)
    return best[0] if best else ""


def named_patients(paths: Names) -> ByPath[str]:
    """The patient that each of the sorted paths names, or an empty text."""
    rows, known = paths.matching(_MAY_NAME_ONE), {("", ""): 0}
    codes, shared = np.zeros(len(paths), np.int32), len(_shared_folder(paths))
    side_of = {parent: split_in(parent) or "" for parent in paths.parents.values} if len(rows) else {}
    for row, path in zip(rows.data, paths.take(rows), strict=True):
        if name := patient_in(path, shared):
            codes[row] = known.setdefault((side_of[path[: path.rfind("/") + 1]], name), len(known))
    is_apart = _each_counts_from_the_start(pair for pair in known if pair[1])
    return ByPath(paths, [f"{side}/{name}" if is_apart and name else name for side, name in known], codes)


def patient_folders(paths: Names, classes: Mapping[str, Collection[str]]) -> dict[str, tuple[str, str]]:
    """For the parents that lie in a patient's folder: that folder, and the name by which it is known elsewhere.

    `classes` gives those that each parent holds. Folders are patients if they are numbered, if each class's folder
    has many, or if they all hold a file of the same name, such as ct.nii.
    """
    shared, labels = _shared_folder(paths), {name.casefold() for own in classes.values() for name in own}
    stems = Counter(posixpath.basename(path).partition(".")[0] for path in paths.parents.examples())
    stem, count = stems.most_common(1)[0]
    are_alike = count > len(paths.parents.values) / 2 and not re.search(r"\d\d|(?<![tT])\d", stem)
    numbered, named = defaultdict[str, list[str]](list), dict[str, str]()
    for parent in paths.parents.values:
        names = parent.removeprefix(shared).split("/")[:-1]
        for depth, name in enumerate(names):
            if not (name.casefold() in labels or split_in(name) or COHORT.search(name) or _NO_PATIENT.fullmatch(name)):
                folder = shared + "/".join(names[: depth + 1])
                numbered[parent] += [folder] if re.search(r"\d", name) else []
                if are_alike or (depth and names[depth - 1].casefold() in labels):
                    named.setdefault(parent, folder)
    levels = [
        {parent: own[level] for parent, own in numbered.items() if own[level:]}
        for level in range(max(map(len, numbered.values()), default=0))
    ]
    is_enough = are_alike or len(set(map(posixpath.basename, named.values()))) > len(labels)
    for found in (*levels, named if is_enough else {}):
        held = {(folder, name) for parent, folder in found.items() for name in classes.get(parent, ())}
        are_classes = len(held) == len({name for _, name in held}) > 1
        if len(set(found.values())) >= _LEAST_FOLDERS and not are_classes:
            pairs = {folder: (split_in(folder) or "", posixpath.basename(folder)) for folder in found.values()}
            is_apart = _each_counts_from_the_start(pairs.values())
            known_as = {
                each: (side if is_apart else "") + _WITH_VISIT.sub("", name) for each, (side, name) in pairs.items()
            }
            return {parent: (_WITH_VISIT.sub("", folder), known_as[folder]) for parent, folder in found.items()}
    return {}


def _shared_folder(paths: Names) -> str:
    start = posixpath.commonprefix([paths[0], paths[-1]]) if paths else ""
    return start[: start.rfind("/") + 1]


def _each_counts_from_the_start(named: Iterable[tuple[str, str]]) -> bool:
    """Whether the split folders each number their own patients, so that one name stands for two people.

    >>> _each_counts_from_the_start([("train", "p1"), ("train", "p2"), ("train", "p3"), ("test", "p1"), ("test", "p2")])
    True
    """
    numbers = defaultdict(set)
    for side, name in named:
        numbers[side].add(int(re.sub(r"\D", "", name)[:18] or -1))
    counts = [len(own) for own in numbers.values() if min(own) in (0, 1) and max(own) - min(own) == len(own) - 1 > 0]
    return len(counts) == len(numbers) and len(set(counts)) > 1
