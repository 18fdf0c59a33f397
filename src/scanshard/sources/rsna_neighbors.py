"""A slice with those before and after it, as the channels of one image."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from scanshard import storage
from scanshard.imaging.dicom_frames import Frame, read_frames, resized
from scanshard.imaging.faults import rejecting
from scanshard.imaging.stacks import order_stacks
from scanshard.sources.base import Item, Probe
from scanshard.sources.dicom_records import open_dicom, open_header, place_of
from scanshard.storage import FileInfo
from scanshard.support.errors import RejectedInput, SkippedInput


def read_place(path: str) -> dict[str, Any]:
    dataset = open_header(path)
    with rejecting("its header cannot be read"):
        return place_of(dataset)


def link_neighbors(items: Sequence[Item], files: Sequence[FileInfo], probe: Probe, count: int) -> None:
    """Note each item's neighbours in its details. At the end of a stack the last slice stands in."""
    by_path = {file.path: file for file in files}
    places, _ = probe(read_place, [by_path[item.path] for item in items])  # reading rejects the rest by name
    series = defaultdict(list)
    for item in sorted(items, key=lambda item: item.path):
        if item.path in places:
            series[storage.parent(item.path)].append(item)
    for members in series.values():
        for stack in order_stacks([places[item.path] for item in members]):
            for position, row in enumerate(stack):
                around = np.clip(np.arange(position - count, position + count + 1), 0, len(stack) - 1)
                # With their versions, so that a changed neighbour changes this item's task too.
                neighbors = [by_path[members[stack[each]].path] for each in around]
                members[row].details = {**members[row].details, "neighbors": neighbors}


def with_neighbors(centre: Frame, item: Item, root: str, count: int, size: int | None) -> Frame:
    """A neighbour that cannot be read, or is of another size, is replaced by the slice itself."""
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
