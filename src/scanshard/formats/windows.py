"""The Hounsfield scale and its windows, by name or as level and width."""

import math
import re
from collections.abc import Sequence

from scanshard.support.errors import ScanshardError, did_you_mean

Window = tuple[float, float]  # level and width, in Hounsfield units

AIR = -1024  # the floor of a scanner's range; anything lower is padding
WINDOWS: dict[str, Window] = {
    "soft-tissue": (40, 400),
    "mediastinum": (50, 350),
    "liver": (60, 160),
    "pe": (100, 700),
    "angio": (300, 600),
    "lung": (-600, 1500),
    "bone": (400, 1800),
    "brain": (40, 80),
    "subdural": (80, 200),
    "stroke": (40, 40),
    "full": (1024, 4096),
}


def parse_windows(given: str | Sequence[str]) -> list[Window]:
    """
    >>> parse_windows("lung, 100/700"), parse_windows("100,700")
    ([(-600, 1500), (100.0, 700.0)], [(100.0, 700.0)])
    """
    parts = [str(part).strip().lower() for part in (given.split(",") if isinstance(given, str) else given)]
    if len(parts) == 2 and all(re.fullmatch(r"-?[\d.]+", part) for part in parts):
        parts = ["/".join(parts)]
    return [_parse_window(part) for part in parts]


def _parse_window(text: str) -> Window:
    name = re.sub("[_ ]", "-", text)
    if name in WINDOWS:
        return WINDOWS[name]
    try:
        level, width = map(float, re.split("[/:]", text))
    except ValueError:
        raise ScanshardError(
            f"The window '{text}' is neither LEVEL/WIDTH nor a known name. {did_you_mean(name, WINDOWS)}"
        ) from None
    if not (width > 0 and math.isfinite(level + width)):
        raise ScanshardError(f"The window '{text}' needs a width above 0. Write it as LEVEL/WIDTH, like 40/400.")
    return level, width
