"""Writes each predicted mask as a file on its source's own grid, and scores it."""

from collections.abc import Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from scanshard.fields.label_map import LabelMap
from scanshard.fields.volume import Volume
from scanshard.formats.drawing import colour_key
from scanshard.formats.tables import write_table
from scanshard.formats.volumes.files import as_nifti
from scanshard.results.base import Exporter, Predicted, Request, Results
from scanshard.results.files import PREDICTIONS, STRUCTURES
from scanshard.results.names import file_stems
from scanshard.results.reports.masks import Gallery, class_table
from scanshard.results.segmentations import write_seg
from scanshard.shards.drawings import MASKS_FOLDER
from scanshard.shards.volumes import source_grid
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted
from scanshard.support.progress import progress
from scanshard.tasks.mask_scores import MEASURES, StructureScore, mask_metrics, score_structures
from scanshard.tasks.metrics import mean_of_known

_NOTE = (
    ", on the source's own grid. Each mean stands over its 95% interval. A structure that was missed has a Dice of 0 "
    f"and no distance, and one that neither mask has is left out. {STRUCTURES} has every case, with its sizes."
)


class MaskExporter(Exporter):
    """A PNG for each image, and a row for each structure."""

    targets, noun = (LabelMap,), "case"
    ending, size_unit, length_unit = ".png", "pixels", "pixels"
    planes, truth_is = "", "left of"  # in a case's picture

    def check(self, request: Request) -> None:
        super().check(request)
        request.refuse(("by", "threshold", "positive"), "masks, where each voxel takes its likeliest class")
        require_known_classes(request)

    def encoded(self, mask: NDArray[np.uint8], row: dict[str, Any]) -> tuple[bytes, NDArray[Any], float]:
        """Returns a mask's file, the steps along its axes, and the size of one of its pixels."""
        return bytes(imagecodecs.png_encode(mask, 3)), np.eye(2), 1

    def write(self, request: Request, predicted: Predicted) -> Results:
        names, rows, gallery = request.members[0].schema.target.names, predicted.rows, Gallery()
        stems, paths, table = file_stems(rows["id"].to_pylist()), {}, list[list[str]]()
        scored, groups, without_seg = [], [], dict[str, str]()
        with progress("Writing masks", len(rows), "cases") as show:
            for row in rows.to_pylist():
                id, kept, stem = row["id"], predicted.parts.read_map(row), f"{MASKS_FOLDER}/{stems[row['id']]}"
                paths[id], mask = stem + self.ending, kept["predicted"]
                content, steps, size = self.encoded(mask, row)
                storage.write_bytes(request.path(paths[id]), content)
                if row.get("source_files"):
                    problem = write_seg(
                        request.path(f"{stem}.seg.dcm"), mask, names, row, request.input.facts["source"]
                    )
                    without_seg |= {id: problem} if problem else {}
                scores = score_structures(mask, kept.get("truth"), len(names), steps)
                table += _rows(id, names[1:], scores, size)
                gallery.add_scored(kept["picture"].tobytes(), id, mean_of_known(own.dice for own in scores))
                if "truth" in kept:
                    scored.append(scores)
                    groups.append(row["group"])
                show(len(paths))
        write_table(request.path(PREDICTIONS), ("id", "mask"), paths.items())
        header = ("id", "class", f"predicted_{self.size_unit}", f"true_{self.size_unit}", *MEASURES)
        write_table(request.path(STRUCTURES), header, table)
        metrics, unit = mask_metrics(scored, names[1:], groups), self.length_unit
        titles = "Dice", f"Mean surface distance, {unit}", f"95% Hausdorff distance, {unit}"
        by_class = class_table(
            metrics, rows, "case", _NOTE, dict(zip(MEASURES, titles, strict=True)), {"missed": "Missed"}
        )
        key = self.planes + (f"The truth is {self.truth_is} the prediction. " if metrics else "") + colour_key(names)
        warnings = [*class_warnings(request), *_seg_warnings(without_seg)]
        return Results(metrics, warnings, [*by_class, gallery.section("Cases", key, metrics)])


class VolumeMaskExporter(MaskExporter):
    """NIfTI for each volume, and a DICOM SEG for one that came from DICOM."""

    inputs = Volume
    ending, size_unit, length_unit = ".nii.gz", "ml", "mm"
    planes, truth_is = "Axial, coronal and sagittal planes. ", "above"

    def encoded(self, mask: NDArray[np.uint8], row: dict[str, Any]) -> tuple[bytes, NDArray[Any], float]:
        grid = source_grid(row)
        return as_nifti(mask, grid), grid.steps, grid.voxel_ml


def _rows(id: str, names: Sequence[str], scores: Sequence[StructureScore], size: float) -> Iterator[list[str]]:
    for name, own in zip(names, scores, strict=True):
        true = np.nan if own.true is None else own.true * size
        values = own.predicted * size, true, *(getattr(own, measure) for measure in MEASURES)
        yield [id, name, *("" if np.isnan(value) else f"{value:.7g}" for value in values)]


def require_known_classes(request: Request) -> None:
    own, theirs = request.members[0].schema.target, request.input.schema.target
    if (names := own.names_for(theirs, in_order=False)) and all(own.position_of(name) < 0 for name in names[1:]):
        raise ScanshardError(
            f"{request.input.name} has {theirs.describe()}, and the model draws {own.describe()}. "
            "Give its classes the model's names, by converting with --classes MODEL_NAME=THEIR_NAME."
        )


def class_warnings(request: Request) -> Iterator[str]:
    own = request.members[0].schema.target
    names = own.names_for(request.input.schema.target, in_order=False)
    if unknown := [name for name in names if own.position_of(name) < 0]:
        yield f"The model knows no class {some_of(unknown)}, so that counts as background."
    if names and (absent := own.lacking_in(names)):
        yield f"The data has no class {some_of(absent)}, so wherever the model draws that, it counts as wrong."


def _seg_warnings(without_seg: dict[str, str]) -> Iterator[str]:
    if without_seg:
        id, problem = next(iter(without_seg.items()))
        yield f"No DICOM SEG was written for {counted(len(without_seg), 'case')}. For example, {id}: {problem}."
