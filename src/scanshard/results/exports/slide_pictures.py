"""Gathers predicted tiles into their slides, and makes a small picture of each."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.drawing import encoded
from scanshard.formats.slides.sampling import scaled_size
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import Overlay
from scanshard.prediction.tile_maps import overlay_scale
from scanshard.results.exports.names import file_stems
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.support import storage
from scanshard.support.progress import progress

_SHOWN, _SHOWN_SIDE = 24, 1000


@dataclass(frozen=True)
class PredictedSlide:
    """One slide's predicted tiles. Its sizes are in pixels at the scale of the tiles."""

    name: str
    stem: str  # of its files, relative to the prediction's folder
    tiles: Sequence[dict[str, Any]]  # their rows
    positions: NDArray[np.int64]  # of those rows, among all
    parts: Parts

    @property
    def size(self) -> tuple[int, int]:
        first = self.tiles[0]
        return scaled_size(first["slide_width"], first["slide_height"], first["scale"])

    @property
    def shrink(self) -> int:
        """By how much the slide is shrunk for its picture."""
        return overlay_scale(*self.size)

    def read(self, tile: dict[str, Any]) -> MaskMap:
        return MaskMap.unpacked(self.parts.read_map(tile))

    def place_of(self, tile: dict[str, Any]) -> tuple[int, int, int, int]:
        """The tile's box in the picture."""
        left, top = tile["left"] // self.shrink, tile["top"] // self.shrink
        right, bottom = ((tile[name] + tile["width"]) // self.shrink for name in ("left", "top"))
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def picture(self, is_dark: bool) -> NDArray[np.uint8]:
        size = -(-self.size[0] // self.shrink), -(-self.size[1] // self.shrink)
        found = Image.new("RGB", size, "black" if is_dark else "white")
        for tile in self.tiles:
            left, top, right, bottom = self.place_of(tile)
            found.paste(
                Image.open(io.BytesIO(self.read(tile).picture)).resize((right - left, bottom - top)), (left, top)
            )
        return np.asarray(found)


def predicted_slides(rows: pa.Table, parts: Parts) -> Iterator[PredictedSlide]:
    """Yields the slides one by one, so that only one slide's rows are Python objects at a time."""
    numbered = rows.select(["slide"]).append_column("at", pa.array(np.arange(len(rows))))
    members = numbered.group_by("slide", use_threads=False).aggregate([("at", "list")]).sort_by("slide")
    stems = file_stems([f"{name}.png" for name in members["slide"].to_pylist()]).values()
    with progress("Drawing", len(members), "slides") as show:
        for done, (name, own, stem) in enumerate(
            zip(members["slide"], members["at_list"], stems, strict=True), start=1
        ):
            at = own.values.to_numpy()
            yield PredictedSlide(name.as_py(), f"{SLIDES_FOLDER}/{stem}", rows.take(at).to_pylist(), at, parts)
            show(done)


class Gallery:
    """Writes each slide's picture, and keeps those of the lowest rank for the report."""

    def __init__(self, out: str) -> None:
        self._out = out
        self.overlays: list[Overlay] = []

    def add(self, slide: PredictedSlide, picture: NDArray[np.uint8], caption: str, rank: float) -> None:
        storage.write_bytes(storage.join(self._out, f"{slide.stem}.png"), encoded(picture, "PNG"))
        own = Overlay(rank, slide.name + caption, encoded(picture, "JPEG", _SHOWN_SIDE))
        self.overlays = sorted([*self.overlays, own], key=lambda each: each.rank)[:_SHOWN]
