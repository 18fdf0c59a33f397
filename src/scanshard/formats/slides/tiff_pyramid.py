"""A TIFF of any depth and any number of channels, as a pyramid."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.slides import tiff_notes
from scanshard.formats.slides.jpegs import is_lossy_colour, stored_jpeg
from scanshard.formats.slides.pyramid import Box, Pyramid
from scanshard.formats.slides.tiff_layout import PALETTE, TiffLevel, samples_in
from scanshard.formats.slides.tiff_reader import Slide
from scanshard.support.errors import RejectedInput


@dataclass(frozen=True)
class _ReadableLevel:
    slide: Slide
    own: TiffLevel
    height: int
    width: int
    factor: float
    segment: tuple[int, int]

    def read(self, box: Box, fill: float) -> NDArray[Any]:
        planes = [
            _joined(list(self.slide.page_rows(self.own, at, *box, fill=fill)), 0)[..., : samples_in(page)]
            for at, page in enumerate(self.own.pages)
        ]
        return _joined(planes, 2)

    def jpeg(self, box: Box) -> bytes | None:
        return stored_jpeg(self.slide, self.own, box)


def _joined(parts: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    return np.concatenate(parts, axis) if parts[1:] else parts[0]


def tiff_pyramid(path: str, *, is_mask: bool = False) -> Pyramid:
    slide = Slide(path, any_picture=True)
    full = slide.levels[0]
    page, notes = full.pages[0], full.notes
    # A microscope's software stores the colour of each channel as a palette, and the indices are the measurement.
    if page.photometric == PALETTE and not (is_mask or "SizeC=" in notes or notes.startswith("ImageJ")):
        raise RejectedInput("its colours are a palette; export it as RGB")
    channels, names = sum(map(samples_in, full.pages)), tiff_notes.channel_names(notes, full.pages)
    is_guessed = full.pages[1:] and not names and not tiff_notes.ARE_CHANNELS.search(notes)
    return Pyramid(
        [_ReadableLevel(slide, own, own.height, own.width, own.factor, own.segment) for own in slide.levels],
        channels,
        page.dtype,
        tiff_notes.microns_a_pixel(notes, page),
        is_lossy_colour(slide),
        names if len(names) == channels else (),
        "its pages are taken as channels; if they are focal planes, export one" if is_guessed else "",
    )
