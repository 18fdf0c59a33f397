"""Gathers predicted tiles into their slides, and makes a small picture of each."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.drawing import encoded
from scanshard.prediction.tiles import TilePlace
from scanshard.results.base import Predicted, Request
from scanshard.results.names import file_stems
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.support import storage
from scanshard.support.progress import progress
from scanshard.training.chunk_store import Kept

_SHOWN_SIDE = 1000


@dataclass(frozen=True)
class PredictedSlide:
    """One slide's predicted tiles."""

    name: str
    stem: str  # of its files, relative to the prediction's folder
    tiles: Sequence[dict[str, Any]]  # their rows
    positions: NDArray[np.int64]  # of those rows, among all
    read: Callable[[dict[str, Any]], Kept]  # a tile's map

    @property
    def size(self) -> tuple[int, int]:
        return TilePlace.of(self.tiles[0]).slide_size

    @property
    def shrink(self) -> int:
        return TilePlace.of(self.tiles[0]).shrink

    def place_of(self, tile: dict[str, Any]) -> tuple[int, int, int, int]:
        """The tile's box in the picture."""
        own = TilePlace.of(tile)
        left, top, right, bottom = (each // own.shrink for each in (*own[:2], own.left + own.side, own.top + own.side))
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def picture(self, request: Request) -> NDArray[np.uint8]:
        is_dark = getattr(request.input.schema.slide, "is_dark", False)
        size = -(-self.size[0] // self.shrink), -(-self.size[1] // self.shrink)
        found = Image.new("RGB", size, "black" if is_dark else "white")
        for tile in self.tiles:
            (left, top, right, bottom), own = (
                self.place_of(tile),
                Image.open(io.BytesIO(self.read(tile)["picture"].data)),
            )
            found.paste(own.resize((right - left, bottom - top)), (left, top))
        return np.asarray(found)

    def write_overlay(self, request: Request, picture: NDArray[np.uint8]) -> bytes:
        """Returns a smaller copy for the report."""
        storage.write_bytes(request.path(f"{self.stem}.png"), encoded(picture, "PNG"))
        return encoded(picture, "JPEG", _SHOWN_SIDE)


def predicted_slides(predicted: Predicted) -> Iterator[PredictedSlide]:
    """Yields the slides one by one, so that only one slide's rows are Python objects at a time."""
    rows, read = predicted.rows, predicted.parts.read_map
    numbered = rows.select(["slide"]).append_column("at", pa.array(np.arange(len(rows))))
    members = numbered.group_by("slide", use_threads=False).aggregate([("at", "list")]).sort_by("slide")
    names = members["slide"].to_pylist()
    with progress("Drawing", len(names), "slides") as show:
        for number, stem in enumerate(file_stems([f"{name}.png" for name in names]).values()):
            at = members["at_list"][number].values.to_numpy()
            yield PredictedSlide(names[number], f"{SLIDES_FOLDER}/{stem}", rows.take(at).to_pylist(), at, read)
            show(number + 1)
