"""The kinds of data. Each is one module behind the `Source` protocol."""

import dataclasses

from scanshard.config.options import ConvertOptions
from scanshard.config.validation import flag, given
from scanshard.sources.base import Source
from scanshard.support import plugins
from scanshard.support.errors import ScanshardError, did_you_mean

KINDS = {
    "dicom": "scanshard.sources.dicom:DicomSource",
    "rsna": "scanshard.sources.rsna:RsnaSource",
    "hubmap": "scanshard.sources.hubmap:HubmapSource",
    "images": "scanshard.sources.images:ImagesSource",
    "text": "scanshard.sources.text:TextSource",
    "tfrecords": "scanshard.sources.tfrecords:TFRecordsSource",
}


def check_kind(kind: str, options: ConvertOptions) -> None:
    """Refuse an unknown kind, and an option that the kind would ignore."""
    if ":" in kind:
        return
    if kind not in KINDS:
        raise ScanshardError(f"Unknown kind of data '{kind}'. {did_you_mean(kind, KINDS)}")
    used = given(options)
    for name, kinds in options_of_other_kinds(kind).items():
        if name in used:
            raise ScanshardError(f"{flag(name)} is for {' and '.join(kinds)} data, not {kind}. Leave it out.")


def options_of_other_kinds(kind: str) -> dict[str, tuple[str, ...]]:
    """The options that a built-in kind ignores, each with the kinds that use it."""
    users = {field.name: field.metadata.get("kinds", ()) for field in dataclasses.fields(ConvertOptions)}
    return {name: kinds for name, kinds in users.items() if kinds and kind in KINDS and kind not in kinds}


def open_source(kind: str, root: str, options: ConvertOptions) -> Source:
    return plugins.resolve(KINDS.get(kind, kind))(root, options)
