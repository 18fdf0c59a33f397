"""Turns a slide's annotations into what its workers paint: its mask, and the region that `--region` keeps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from scanshard.formats.polygons import Outline, ring_area
from scanshard.formats.slides.painting import Drawing
from scanshard.sources.masks.classes import Classes
from scanshard.sources.slides.annotations import OUTLINES_SUFFIX, Shapes, outlines_on, probe_outlines
from scanshard.sources.slides.slides import FoundSlide
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, SkippedInput, some_of
from scanshard.support.messages import log

_TRIED = 200  # outlines of a slide


def mask_drawing(slide: FoundSlide, shapes: Shapes, classes: Classes, options: ConvertOptions) -> Drawing:
    """Returns the shapes to paint for a slide's mask.

    A structure that is left out paints nothing. With `--unannotated ignore` it paints background, since its pixels are
    known not to be a class.
    """
    size = slide.layout["width"], slide.layout["height"]
    kept = [(classes.index_of[own], shape) for own, shape in shapes if own in classes.index_of]
    below = [(0, shape) for own, shape in shapes if own not in classes.index_of and options.unannotated == "ignore"]
    return Drawing([*below, *Drawing.largest_first(kept, *size).shapes], *size)


def left_out_inside(shapes: Shapes, classes: Classes) -> set[tuple[str, str]]:
    """Finds structures that are left out and lie inside a larger one that is kept. Returns the names of each pair."""
    import shapely

    outlines = [
        (own, shape.rings[0]) for own, shape in shapes if isinstance(shape, Outline) and len(shape.rings[0]) > 3
    ]
    left_out = [(own, ring) for own, ring in outlines if own not in classes.index_of]
    kept = [(own, shapely.Polygon(ring)) for own, ring in outlines if left_out and classes.index_of.get(own)]
    if not kept:
        return set()
    tried, tree = left_out[:: len(left_out) // _TRIED + 1], shapely.STRtree([shape for _, shape in kept])
    inner, outer = tree.query(shapely.points([np.mean(ring, axis=0) for _, ring in tried]), "within")
    return {
        (tried[small][0].name, kept[large][0].name)
        for small, large in zip(inner, outer, strict=True)
        if ring_area(tried[small][1]) < kept[large][1].area
    }


def warn_of_hidden(hidden: Mapping[tuple[str, str], str]) -> None:
    """Warns of the pairs that `left_out_inside` found. `hidden` has an example slide for each."""
    if hidden:
        log.warning(
            "Outlines that are left out count as the class around them: %s. If they mark holes, add %s to --classes.",
            some_of([f"{inner} in {outer} (in {path})" for (inner, outer), path in hidden.items()], 3),
            f"'background={next(iter(hidden))[0]}'",
        )


def region_outlines(layout: Mapping[str, Any], paths: Iterable[str], root: str, region: str) -> list[Outline]:
    """Returns the outlines of `--region` in some of a slide's files. Raises `RejectedInput` if it has none."""
    outlines: list[Outline] = []
    for path in filter(OUTLINES_SUFFIX.search, paths):
        try:
            outlines += outlines_on(layout, probe_outlines(storage.join(root, path)))
        except RejectedInput as error:
            raise RejectedInput(f"its regions in {path} cannot be used: {error}") from error
        except SkippedInput:
            continue
    if not (chosen := [own for own in outlines if own.rings and own.name.casefold() == region.casefold()]):
        has = some_of(sorted({own.name for own in outlines})) or "no outlines"
        raise RejectedInput(f"it has no region '{region}' (it has {has}); choose another --region")
    return chosen
