"""Recognises the masks that `predict` writes.

They look like a user's own masks, and a conversion must not take them for labels.
"""

from collections.abc import Sequence

PARTS_FOLDER = ".parts"  # every prediction's folder has one
SLIDES_FOLDER = "slides"
MASKS_FOLDER = "masks"
DRAWINGS = {SLIDES_FOLDER: (".png", ".geojson"), MASKS_FOLDER: (".png", ".nii.gz", ".seg.dcm")}  # their endings


def is_drawing(path: str) -> bool:
    """Whether a path, relative to a prediction's folder, is one of its masks."""
    return "/" in path and path.endswith(DRAWINGS.get(path.partition("/")[0], ()))


def predicted_among(paths: Sequence[str]) -> dict[int, str]:
    """Finds the predicted masks among the paths. Returns each one's position, with its prediction's folder.

    >>> predicted_among(["a.geojson", "out/.parts/lock", "out/slides/a.geojson", "out/slides/b.tif"])
    {2: 'out/'}
    """
    folders = {path.partition(f"/{PARTS_FOLDER}/")[0] + "/" for path in paths if f"/{PARTS_FOLDER}/" in path}
    return {
        row: folder
        for folder in folders
        for row, path in enumerate(paths)
        if path.startswith(folder) and is_drawing(path.removeprefix(folder))
    }
