"""Draws the README's picture from the three demos, which it runs in the folder that it is given."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import tifffile
from matplotlib.figure import Figure

import scanshard

GREEN = "#00c878"


def predictions(demo: Path) -> list[dict[str, str]]:
    with open(demo / "predictions/predictions.csv", newline="") as file:
        return list(csv.DictReader(file))


def draw_slices(panels: Any, demo: Path) -> None:
    probability = {row["id"]: float(row["probability"]) for row in predictions(demo)}
    examples = list(scanshard.read(demo / "dataset", "validation"))
    with_clot, without = ([each for each in examples if each["label"] == label] for label in (1, 0))
    for axes, example in zip(panels, (with_clot[0], without[0], without[1], with_clot[1]), strict=True):
        chance = probability[example["id"].decode()]
        axes.imshow(example["image"][..., 0], cmap="gray", vmin=0, vmax=1, interpolation="bicubic")
        axes.text(2, 5, f"clot: {chance:.0%}", color=GREEN if chance > 0.5 else "white", weight="bold")


def draw_volumes(panels: Any, demo: Path) -> None:
    for axes, row in zip(panels, predictions(demo), strict=False):
        paths = demo / "synthetic-volumes" / row["id"], demo / "predictions" / row["mask"]
        scan, mask = (np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj) for path in paths)
        fullest = (mask == mask.max()).sum(axis=(0, 1)).argmax()
        scan, mask = (np.flip(each[:, :, fullest].T) for each in (scan, mask))
        axes.imshow(scan, cmap="gray", vmin=-200, vmax=300, interpolation="bicubic", aspect="auto")
        for label, colour in ((1, GREEN), (2, "#ffa000")):
            axes.contour(mask >= label, [0.5], colors=colour, linewidths=1.5)


def draw_slide(axes: Any, demo: Path) -> None:
    outlines = min((demo / "predictions/slides").glob("*.geojson"))
    axes.imshow(tifffile.imread(demo / "synthetic-hubmap/train" / f"{outlines.stem}.tiff"))
    for feature in json.loads(outlines.read_text())["features"]:
        axes.plot(*np.transpose(feature["geometry"]["coordinates"][0]), color=GREEN, linewidth=2)


def main(folder: Path) -> None:
    for kind in ("rsna", "volumes", "hubmap"):
        scanshard.demo(kind, folder / kind)
    figure = Figure((11.5, 3.8), layout="constrained")
    parts = figure.subfigures(1, 3, width_ratios=(1, 1, 1.2))
    for part, title in zip(
        parts, ("A finding in each slice", "Organs in each volume", "Outlines on each slide"), strict=True
    ):
        part.suptitle(title, weight="bold")
    draw_slices(parts[0].subplots(2, 2).flat, folder / "rsna")
    draw_volumes(parts[1].subplots(2, 2).flat, folder / "volumes")
    draw_slide(parts[2].subplots(), folder / "hubmap")
    for axes in figure.axes:
        axes.set_axis_off()
    figure.savefig(Path(__file__).with_name("predictions.jpg"), dpi=110, pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "scanshard-demo"))
