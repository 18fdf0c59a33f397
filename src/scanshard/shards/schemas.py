"""Completes a dataset's schema from its index, where the source or the manifest did not declare it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.fields.schema import Opaque, Schema
from scanshard.fields.tokens import TOKENIZER
from scanshard.sources.version1 import Holds, inferred_schema

TELLING_COLUMNS = ("height", "mask_pixels", "hounsfield")


def completed_schema(
    declared: Schema | None,
    kind: str,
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
    holds: Holds = "images" if "height" in columns else "nothing"
    if TOKENIZER in attachments or "mask_pixels" in columns:
        holds = "text" if TOKENIZER in attachments else "masks"
    has_ct = (
        index is not None and "hounsfield" in columns and bool(pc.any(index["hounsfield"].cast(pa.bool_())).as_py())
    )
    inferred = inferred_schema(kind, classes, options, holds, has_ct=has_ct, tiled="test_slides" in facts)
    return declared.replace(input=inferred.input) if declared else inferred
