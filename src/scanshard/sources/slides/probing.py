"""What planning reads of each file."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from scanshard.formats.dicom_header import parse_dicom, text
from scanshard.formats.faults import rejecting
from scanshard.formats.polygons import Outline, outlines_in
from scanshard.formats.slides.dicom_pyramid import require_tissue
from scanshard.formats.slides.formats import is_dicom, open_pyramid
from scanshard.formats.slides.mask_layers import read_layers
from scanshard.formats.slides.tissue import survey_tissue
from scanshard.formats.slides.xml_outlines import read_xml_outlines
from scanshard.sources.dicom_identifiers import identifiers_in
from scanshard.sources.slide_files import origin_of
from scanshard.support import limits, storage
from scanshard.support.errors import RejectedInput, SkippedInput

OUTLINES_SUFFIX = re.compile(r"\.(xml|(geo)?json)$", re.IGNORECASE)


def probe_dicom_level(path: str) -> dict[str, Any]:
    """Reads the ids and the size of one file of a DICOM slide. Returns nothing for a file that is not DICOM."""
    if not is_dicom(path):
        return {}
    with storage.open_read(path) as file:
        header = parse_dicom(file, path, pixels=False)
    with rejecting("its header cannot be read"):
        require_tissue(header)
    return {
        **identifiers_in(header),
        "container": text(header, "ContainerIdentifier"),
        "pixels": header.TotalPixelMatrixRows * header.TotalPixelMatrixColumns,
    }


def probe_slide(path: str, others: Mapping[str, Sequence[str]] | None = None) -> dict[str, Any]:
    """Reads a slide's layout and finds its tissue.

    `others` names the other files of each DICOM slide, by the path of its largest.
    """
    folder = storage.parent(path)
    pyramid = open_pyramid([path, *(storage.join(folder, name) for name in (others or {}).get(path, ()))])
    if pyramid.dtype.kind == "b":
        raise SkippedInput("a picture of one bit, not a slide")
    lighting, tissue = survey_tissue(pyramid)
    return {
        "width": pyramid.width,
        "height": pyramid.height,
        "levels": [(level.factor, level.segment) for level in pyramid.levels],
        "channels": pyramid.channels,
        "dtype": pyramid.dtype.name,
        "lighting": dataclasses.astuple(lighting),
        "tissue": tissue and tissue.as_plain(),
        "origin": origin_of(path),
        **{name: getattr(pyramid, name) for name in ("mpp", "is_lossy", "channel_names", "guess", "offset")},
    }


def probe_outlines(path: str) -> dict[str, Any]:
    content, is_xml = storage.read_bytes(path, 0, limits.MAX_OUTLINE_BYTES + 1), path.lower().endswith(".xml")
    if len(content) > limits.MAX_OUTLINE_BYTES:
        raise RejectedInput(f"it is over the limit of {limits.MAX_OUTLINE_BYTES:,} bytes; export fewer objects")
    try:
        found = read_xml_outlines(content) if is_xml else _from_json(content)
    except (ValueError, RecursionError) as error:
        raise RejectedInput(f"it cannot be read as outlines ({error}); export it again") from error
    if found is None:
        raise SkippedInput("not outlines from QuPath, ASAP or ImageScope")
    outlines = [[each.name, *([ring.tolist() for ring in own] for own in (each.rings, each.cuts))] for each in found[0]]
    return {"outlines": outlines, "mpp": found[1], "is_xml": is_xml}


def _from_json(content: bytes) -> tuple[list[Outline], None] | None:
    document = json.loads(content)
    first = document[0] if isinstance(document, list) and document else document
    is_geojson = document == [] or (isinstance(first, dict) and first.keys() & {"features", "geometry", "coordinates"})
    return (outlines_in(document), None) if is_geojson else None


def probe_mask_picture(path: str) -> dict[str, Any]:
    layers, size, is_blurred = read_layers(path)
    texts = [layer.runs.text() for layer in layers.values()]
    return {"codes": list(layers), "runs": texts, "size": size, "blurred": is_blurred}
