"""The grid of tiles over a slide, and which tiles hold tissue."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scanshard.formats.slides.tiff_reader import Pixels, RowStream, Slide

_BLACK, _WHITE, _STAINED = 30, 200, 20  # brightness below, brightness above, and colourfulness above
_TISSUE_SHARE = 0.01
_SAMPLED_SIDE = 64


@dataclass(frozen=True)
class TileGrid:
    """The size, overlap and scale of the square tiles that a slide is cut into."""

    tile: int  # in downscaled pixels, like the overlap
    overlap: int
    downscale: int

    @property
    def stride(self) -> int:
        return self.tile - self.overlap

    def count(self, full_length: int) -> int:
        """How many tiles cover a side of the slide.

        >>> TileGrid(64, 32, 4).count(1920), TileGrid(512, 0, 1).count(513)
        (14, 2)
        """
        return max(-(-(-(-full_length // self.downscale) - self.overlap) // self.stride), 1)

    def extent(self, tiles: int) -> int:
        return tiles * self.stride + self.overlap

    def tiles(self, slide: Slide, column: int, row: int, columns: int, rows: int) -> Iterator[tuple[int, int, Pixels]]:
        """A block of tiles, each with its column and row. Holds one row of tiles at a time."""
        stream = slide.rows(
            column * self.stride, row * self.stride, self.extent(columns), self.extent(rows), self.downscale
        )
        shared = stream.pieces(self.overlap)
        for down in range(rows):
            band = [*shared, *stream.pieces(self.stride)]
            for across in range(columns):
                left = across * self.stride
                yield (
                    column + across,
                    row + down,
                    np.concatenate([piece[:, left : left + self.tile] for piece in band]),
                )
            rest = RowStream(iter(band))
            rest.pieces(self.stride)
            shared = rest.pieces(self.overlap)


def has_tissue(tile: Pixels) -> bool:
    """Whether a tile is more than background, which is black where nothing was scanned and pale grey on glass."""
    step = max(len(tile) // _SAMPLED_SIDE, 1)
    red, green, blue = np.moveaxis(tile[::step, ::step], 2, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    is_tissue = (brightest > _BLACK) & ((darkest < _WHITE) | (brightest - darkest > _STAINED))
    return bool(is_tissue.mean() >= _TISSUE_SHARE)
