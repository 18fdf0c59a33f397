"""Infers a schema where none was declared: for the first release's datasets and models, and for users' kinds."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from scanshard.fields.classes import Class
from scanshard.fields.image import Flips, Image
from scanshard.fields.mask import Mask
from scanshard.fields.schema import Opaque, Schema
from scanshard.fields.tokens import Tokens
from scanshard.sources.rsna_tables import rsna_schema

Holds = Literal["text", "masks", "images", "nothing"]

_UNITS = {
    "dicom": {"series": "series", "study": "study", "patient": "group"},
    "hubmap": {"slide": "slide", "patient": "group"},
}


def inferred_schema(
    kind: str,
    classes: Sequence[str],
    options: Mapping[str, Any],
    holds: Holds,
    *,
    has_ct: bool = False,
    tiled: bool = False,
) -> Schema:
    if kind == "rsna":
        return rsna_schema(options.get("neighbors", 0))
    target, units = Class(names=list(classes)), _UNITS.get(kind, {})
    if holds == "text":
        return Schema(input=Tokens(length=options["max_tokens"]), target=target, subgroups=["language"])
    if holds == "masks":
        return Schema(input=Image(flips="any", tiled=tiled), target=Mask(names=list(classes)), units=units)
    flips: Flips = "none" if kind == "dicom" or has_ct else "mirror"
    return Schema(input=Image(flips=flips) if holds == "images" else Opaque(), target=target, units=units)


def schema_of_model(card: Mapping[str, Any]) -> Schema:
    """Infers the schema from the content of a first release's `model.json`."""
    form, is_mask = card["preprocessing"], card["task"] == "segment"
    holds: Holds = "text" if form["input"] == "text" else "masks" if is_mask else "images"
    has_ct = bool(form.get("windows"))
    return inferred_schema(card["kind"], card["classes"], card["dataset_options"], holds, has_ct=has_ct, tiled=is_mask)
