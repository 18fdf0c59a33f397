"""Tells whether the folders of scans or slides are classes. Far more often they are patients, sites or batches."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from scanshard.sources.labelling.files import read_folders
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import some_of
from scanshard.support.messages import log

_MOST_CLASSES = 50
_NOT_A_CLASS = re.compile(
    r"(?<![a-z])(site|hospital|cent(er|re)|clinic|batch|part|dis[ck]|cd|dvd|export|upload|download|scanner|cohort|"
    r"set|fold|dicom|data|images|scans|series|study|patient|subject)s?(?![a-z])|\d{4}",
    re.IGNORECASE,
)


def takes_as_classes(
    options: ConvertOptions, folders: Mapping[str, str], headers: Mapping[str, Mapping[str, Any]]
) -> bool:
    """Whether a conversion labels files by their folders. A model that is being scored, or `--task`, decides first."""
    if options.hints:
        return set(map(str.casefold, folders.values())) <= set(map(str.casefold, options.hints.names))
    return options.task == "class" or are_class_folders(folders, headers)


def are_class_folders(folders: Mapping[str, str], headers: Mapping[str, Mapping[str, Any]]) -> bool:
    """Judges by the headers whether the folders are classes.

    `folders` gives each file's folder. If they may be classes but the evidence is weak, it warns and returns False.
    """
    splits = read_folders(folders)[0]
    patients, studies, modalities, descriptions, sides = (defaultdict[str, set[Any]](set) for _ in range(5))
    for path, name in folders.items():
        header, folder = headers[path], name.casefold()
        patients[folder].add(header.get("patient") or header.get("study"))
        studies[folder].add(header.get("study") or header.get("patient"))
        modalities[folder].add(header["modality"])
        descriptions[folder].add(header["description"])
        sides[folder].add(splits.get(path))
    if not 2 <= len(patients) <= _MOST_CLASSES:
        return False

    def most_have_several(members: Mapping[str, set[Any]], least: int = 2) -> bool:
        return sum(len(own) >= least for own in members.values()) > len(members) / 2

    are_alike = len(set(map(frozenset, modalities.values()))) == 1 and not any(map(_NOT_A_CLASS.search, patients))
    least = 2 if set.intersection(*descriptions.values()) else 3  # series of the same name are evidence too
    if are_alike and (most_have_several(patients, least) or all(len(own) > 1 for own in sides.values())):
        return True
    is_anonymous = len(set().union(*patients.values())) == 1
    if most_have_several(patients) or (is_anonymous and most_have_several(studies)):
        log.warning(
            "The folders %s are not taken as classes, so nothing has a label. If they are classes, add --task class.",
            some_of(sorted(set(folders.values()))),
        )
    return False
