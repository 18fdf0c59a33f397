"""Sorts a folder's files into slides and the pictures that are their masks, and reads what planning needs of each."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scanshard.formats.runs import Runs
from scanshard.formats.slides.jpegs import is_lossy_colour
from scanshard.formats.slides.tiff_layout import SLIDE_SUFFIX
from scanshard.formats.slides.tiff_reader import Slide
from scanshard.formats.slides.tiling import TileGrid
from scanshard.sources.base import Probe, Reject
from scanshard.sources.hubmap_annotations import masks_from_images
from scanshard.sources.mask_pairs import is_named_like_a_mask, mask_pairs
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, SkippedInput, some_of
from scanshard.support.hashing import content_digest
from scanshard.support.messages import byte_size, log
from scanshard.support.storage import FileInfo

_SIDE_FILES = (".csv", ".json", ".geojson", ".xlsx")
_SAMPLES, _SAMPLE_BYTES = 16, 2**17
_SLIDES_TRIED = 32
_BLOCKS_PER_SHARD = 4
_BYTES_PER_PIXEL = 2  # roughly, of compressed tissue
_SEGMENTS_PER_BLOCK = 8  # pieces on a block's border are decoded by both its neighbours
_WHOLE_DECODE_BYTES = 2**26


@dataclass(frozen=True)
class SlideFiles:
    """The slides of a folder. Each mapping is by the slide's path."""

    layouts: dict[str, dict[str, Any]]
    masks: dict[str, Runs]  # of those that have a picture for a mask
    rejects: list[Reject]
    reading: dict[str, str]


def find_slides(root: str, files: Mapping[str, FileInfo], probe: Probe) -> SlideFiles:
    pairs = mask_pairs(files, has_classes=False)
    mask_files = set(pairs.values())
    others = [path for path in files if path not in mask_files and not path.lower().endswith(_SIDE_FILES)]
    if loose := [path for path in others if path not in pairs and is_named_like_a_mask(path)]:
        log.warning(
            "These are named like masks, but no slide has their name, so none is used as one: %s.", some_of(loose)
        )
    layouts, rejects = probe(read_layout, [files[path] for path in others])
    rejects += [Reject(path, "skipped", "it is the mask of another file") for path in mask_files]
    if guessed := [path for path, layout in layouts.items() if layout["colour_is_guessed"]]:
        log.warning(
            "Three grey pages are taken as red, green and blue in %s. If they are focal planes, export one.",
            some_of(guessed),
        )
    paired = {path: files[pairs[path]] for path in layouts if path in pairs}
    reading = {"Labels": f"mask images, such as {next(iter(paired.values())).path}"} if paired else {}
    return SlideFiles(layouts, masks_from_images(root, paired, layouts, probe), rejects, reading)


def are_lossy(root: str, files: Sequence[FileInfo]) -> bool:
    """Whether the scanner has already compressed the slides with loss, as far as a sample of them shows."""
    paths = [file.path for file in files if SLIDE_SUFFIX.search(file.path) and not is_named_like_a_mask(file.path)]
    found = []
    for path in paths[:: max(len(paths) // _SLIDES_TRIED, 1)]:
        with suppress(RejectedInput, SkippedInput):
            found.append(is_lossy_colour(Slide(storage.join(root, path))))
    return bool(found) and all(found)


def block_shape(
    path: str, grid: TileGrid, segment: Sequence[int], shrink: float, columns: int, shard_mb: float
) -> tuple[int, int]:
    """Returns the rows and columns of tiles that one worker takes.

    `segment` is the size of the pieces that the file stores, and `shrink` is the tile's pixels for each pixel of those.
    """
    tall, wide = segment
    if tall * wide * 3 > _WHOLE_DECODE_BYTES:
        log.warning(
            "%s is stored in compressed pieces of %s, and each must be decoded whole by one worker. "
            "A tiled copy would convert in parallel, with less memory.",
            *(path, byte_size(tall * wide * 3)),
        )

    def least(side: int) -> int:
        return math.ceil(_SEGMENTS_PER_BLOCK * max(side * shrink, grid.overlap / 2) / grid.stride)

    tiles = shard_mb * 1e6 / _BLOCKS_PER_SHARD / (grid.tile**2 * _BYTES_PER_PIXEL)
    across = min(max(round(math.sqrt(tiles)), least(wide)), columns)
    return max(round(tiles / across), least(tall)), across


def origin_of(path: str) -> str:
    """Returns a digest that recognises a slide under another name.

    It reads only samples, since the whole file may be gigabytes.
    """
    with storage.open_read(path, _SAMPLE_BYTES) as file:
        size, samples = file.seek(0, io.SEEK_END), []
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            samples.append(file.read(_SAMPLE_BYTES))
    return content_digest(b"%d" % size + b"".join(samples))


def read_layout(path: str) -> dict[str, Any]:
    slide = Slide(path)
    segments = [(level.factor, level.segment) for level in slide.levels]
    return {
        "height": slide.height,
        "width": slide.width,
        "segments": segments,
        "origin": origin_of(path),
        "colour_is_guessed": slide.levels[0].colour_is_guessed,
    }
