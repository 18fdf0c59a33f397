"""Completes a dataset's schema from its index, where a user's kind did not declare it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.fields.classes import Class
from scanshard.fields.image import Image
from scanshard.fields.mask import Mask
from scanshard.fields.schema import Opaque, Schema
from scanshard.fields.tokens import TOKENIZER, Tokens

Holds = Literal["text", "masks", "pixels", "nothing"]
TELLING_COLUMNS = ("height", "mask_pixels", "hounsfield")


def completed_schema(
    declared: Schema | None,
    classes: Sequence[str],
    options: Mapping[str, Any],
    facts: Mapping[str, Any],
    attachments: Collection[str],
    index: pa.Table | None,
) -> Schema:
    """Returns the declared schema, with whatever it lacks inferred.

    Without an index, the records have not been read yet, and are taken to be images.
    """
    if declared and not isinstance(declared.input, Opaque):
        return declared
    columns = ["height"] if index is None else index.column_names
    holds: Holds = "pixels" if "height" in columns else "nothing"
    if TOKENIZER in attachments or "mask_pixels" in columns:
        holds = "text" if TOKENIZER in attachments else "masks"
    has_ct = (
        index is not None and "hounsfield" in columns and bool(pc.any(index["hounsfield"].cast(pa.bool_())).as_py())
    )
    inferred = inferred_schema(classes, options, holds, has_ct=has_ct, tiled="test_slides" in facts)
    return declared.replace(input=inferred.input) if declared else inferred


def inferred_schema(
    classes: Sequence[str], options: Mapping[str, Any], holds: Holds, *, has_ct: bool, tiled: bool
) -> Schema:
    target = Class(names=list(classes))
    if holds == "text":
        return Schema(input=Tokens(length=options["max_tokens"]), target=target, subgroups=["language"])
    if holds == "masks":
        return Schema(input=Image(flips="any", tiled=tiled), target=Mask(names=list(classes)))
    return Schema(input=Image(flips="none" if has_ct else "mirror") if holds == "pixels" else Opaque(), target=target)
