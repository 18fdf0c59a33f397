"""The kinds of data. Each is one module behind the `Source` protocol."""

import dataclasses
from typing import Any

from scanshard.support import plugins
from scanshard.support.config.options import ConvertOptions, declaration_of
from scanshard.support.config.validation import flag, given, sides_in
from scanshard.support.errors import ScanshardError, did_you_mean

KINDS = {
    "dicom": "scanshard.sources.dicom:DicomSource",
    "rsna": "scanshard.sources.rsna:RsnaSource",
    "hubmap": "scanshard.sources.hubmap:HubmapSource",
    "slides": "scanshard.sources.slides.source:SlidesSource",
    "images": "scanshard.sources.images:ImagesSource",
    "volumes": "scanshard.sources.volumes.source:VolumesSource",
    "text": "scanshard.sources.text:TextSource",
    "tfrecords": "scanshard.sources.tfrecords:TFRecordsSource",
}
_LATER_OPTIONS = {"cases", "test", "table_encoding", "runner"}  # a kind may have been written before these


def is_custom_kind(kind: str) -> bool:
    return ":" in kind


def modules_of(kind: str) -> list[str]:
    """What a worker may import before its first task. A user's kind is left for that, which reports its faults."""
    return [KINDS[kind].partition(":")[0]] if kind in KINDS else []


def has_case_table(kind: str) -> bool:
    return kind in KINDS and "cases" not in options_of_other_kinds(kind)


def check_kind(kind: str, options: ConvertOptions) -> None:
    """Refuses an unknown kind, and an option that the kind would ignore or cannot read."""
    if "quality" in given(options) and options.encoding != "jpeg":
        raise ScanshardError("--quality is for JPEG. Add --encoding jpeg, or leave it out.")
    if is_custom_kind(kind):
        return
    if kind not in KINDS:
        raise ScanshardError(f"Unknown kind of data '{kind}'. {did_you_mean(kind, KINDS)}")
    used = given(options)
    for name, kinds in options_of_other_kinds(kind).items():
        if name in used:
            raise ScanshardError(f"{flag(name)} is for {' and '.join(kinds)} data, not {kind}. Leave it out.")
    if options.spacing not in (None, "native"):
        sides_in(str(options.spacing), "spacing")
    if options.where:
        from scanshard.formats.dicom_rules import parse_rule

        parse_rule(options.where)


def options_of_other_kinds(kind: str) -> dict[str, tuple[str, ...]]:
    """The options that a built-in kind ignores, each with the kinds that use it."""
    users = {field.name: declaration_of(field).kinds for field in dataclasses.fields(ConvertOptions)}
    return {name: kinds for name, kinds in users.items() if kinds and kind in KINDS and kind not in kinds}


def source_class(kind: str) -> Any:
    return plugins.resolve(KINDS.get(kind, kind))


def open_source(kind: str, root: str, options: ConvertOptions) -> Any:
    """A `CaseSource`, or a `Source` that catalogues its inputs by itself."""
    source = source_class(kind)(root, options)
    return plugins.resolve("scanshard.sources.custom:CustomSource")(source, options) if is_custom_kind(kind) else source


def common_options(options: ConvertOptions) -> ConvertOptions:
    """The options as Scanshard reads them. Where a user's kind has its own of the same name, ours is not set."""
    own = {name for each in type(options).__mro__[:-2] for name in vars(each).get("__annotations__", ())}
    common = {field.name for field in dataclasses.fields(ConvertOptions)} - (own & _LATER_OPTIONS)
    return ConvertOptions(**{name: getattr(options, name) for name in common})
