"""The formats that only OpenSlide reads, such as MRXS."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.formats.faults import rejecting
from scanshard.formats.slides.pyramid import Box, Pyramid, plausible_mpp
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, ScanshardError

OPENSLIDE_SUFFIX = re.compile(r"\.(mrxs|vms|vmu|scn|bif|svslide|czi)$", re.IGNORECASE)

_SEGMENT = 512  # OpenSlide keeps the pieces that it has decoded, so any size will do


@dataclass(frozen=True)
class _OpenSlideLevel:
    slide: Any
    number: int
    offset: tuple[int, int]
    height: int
    width: int
    factor: float
    segment: tuple[int, int] = (_SEGMENT, _SEGMENT)

    def read(self, box: Box, fill: float) -> NDArray[Any]:
        left, top, right, bottom = box
        corner = self.offset[0] + round(left * self.factor), self.offset[1] + round(top * self.factor)
        with rejecting(f"its pixels near x={corner[0]}, y={corner[1]} cannot be decoded"):
            region = self.slide.read_region(corner, self.number, (right - left, bottom - top))
        picture = Image.new("RGB", region.size, (int(fill),) * 3)
        picture.paste(region, mask=region)
        return np.asarray(picture)

    def jpeg(self, box: Box) -> bytes | None:
        return None


def openslide_pyramid(path: str) -> Pyramid:
    """The picture is cut to the scanned area, as QuPath shows it."""
    try:
        import openslide
    except (ImportError, OSError) as error:
        raise ScanshardError(f"{path} needs OpenSlide. Install it with: pip install 'scanshard[openslide]'") from error
    if storage.is_remote(path):
        raise RejectedInput("OpenSlide reads only from a disk; copy the slide there, or mount the bucket")
    with rejecting("OpenSlide cannot open it"):
        slide = openslide.OpenSlide(path)

    def stated(name: str, default: float = 0) -> float:
        return float(slide.properties.get(f"openslide.{name}") or default)

    offset = int(stated("bounds-x")), int(stated("bounds-y"))
    width, height = stated("bounds-width", slide.dimensions[0]), stated("bounds-height", slide.dimensions[1])
    levels = [
        _OpenSlideLevel(slide, number, offset, max(int(height / factor), 1), max(int(width / factor), 1), factor)
        for number, factor in enumerate(slide.level_downsamples)
    ]
    return Pyramid(levels, 3, np.dtype("u1"), plausible_mpp(stated("mpp-x"), stated("mpp-y")), True, offset=offset)
