"""Stores a slice together with those before and after it, as the channels of one image."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from scanshard.formats.dicom_frames import Frame, read_frames, resized
from scanshard.formats.faults import rejecting
from scanshard.formats.stacks import order_stacks
from scanshard.sources.base import Item, Probe
from scanshard.sources.dicom_records import open_dicom, open_header, place_of
from scanshard.sources.items import Items, each_item, items_of
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, SkippedInput
from scanshard.support.storage.files import Files


def read_place(path: str) -> dict[str, Any]:
    dataset = open_header(path)
    with rejecting("its header cannot be read"):
        return place_of(dataset)


def with_neighbor_files(items: Items, files: Files, probe: Probe, count: int) -> Items:
    """Notes each item's neighbours in its details. At the end of a stack the last slice stands in."""
    own, found = files.take(files.rows_of(items.paths)), list(each_item(items))
    # A file that has no place is left alone here, and reading rejects it by name.
    placed = ((row, place) for row, (_, place) in enumerate(probe.each(read_place, own)) if isinstance(place, dict))
    for _, series in itertools.groupby(placed, lambda each: storage.parent(own.paths[each[0]])):
        rows, places = zip(*series, strict=True)
        for stack in order_stacks(places):
            # With their versions, so that a changed neighbour changes this item's task too.
            members = [own[rows[each]] for each in stack]
            padded = [members[0]] * count + members + [members[-1]] * count
            for position, item in enumerate(found[rows[each]] for each in stack):
                item.details = {**item.details, "neighbors": padded[position : position + 2 * count + 1]}
    return items_of(found)


def with_neighbors(centre: Frame, item: Item, root: str, count: int, size: int | None) -> Frame:
    """Adds the neighbours as channels. The slice itself stands in for one that is unreadable or of another size."""
    centre = resized(centre, size) if size else centre
    planes = []
    for path, *_ in item.details.get("neighbors", [(item.path,)] * (2 * count + 1)):
        try:
            frame = centre if path == item.path else next(read_frames(open_dicom(storage.join(root, path))))
        except (RejectedInput, SkippedInput):
            frame = centre
        pixels = (resized(frame, size) if size else frame).pixels
        planes.append(pixels if pixels.shape == centre.pixels.shape else centre.pixels)
    return dataclasses.replace(centre, pixels=np.concatenate(planes, axis=2), rescaled=None)
