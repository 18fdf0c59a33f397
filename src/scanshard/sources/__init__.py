"""The kinds of data. Each is one module behind the `Source` protocol."""

import dataclasses

from scanshard import plugins
from scanshard.config.options import ConvertOptions
from scanshard.config.validation import flag, given
from scanshard.errors import ScanshardError, did_you_mean
from scanshard.sources.base import Source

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
    for field in dataclasses.fields(options):
        kinds = field.metadata.get("kinds")
        if field.name in used and kinds and kind not in kinds:
            raise ScanshardError(f"{flag(field.name)} is for {' and '.join(kinds)} data, not {kind}. Leave it out.")


def open_source(kind: str, root: str, options: ConvertOptions) -> Source:
    return plugins.resolve(KINDS.get(kind, kind))(root, options)
