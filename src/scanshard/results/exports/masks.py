"""Writes each predicted mask as a file on its source's own grid, and scores it."""

from collections.abc import Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa

from scanshard.fields.label_map import LabelMap
from scanshard.fields.schema import Schema
from scanshard.fields.volume import Volume
from scanshard.formats.tables import write_table
from scanshard.formats.volumes.files import as_nifti
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import PREDICTIONS, STRUCTURES, CaseResult, Results
from scanshard.results.exports.base import Request
from scanshard.results.exports.names import file_stems
from scanshard.results.exports.segmentations import write_seg
from scanshard.shards.drawings import MASKS_FOLDER
from scanshard.shards.volumes import source_grid
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.support.config.validation import flag, given
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted
from scanshard.support.progress import progress
from scanshard.tasks.mask_scores import MEASURES, StructureScore, mask_metrics, score_structures
from scanshard.tasks.metrics import mean_of_known
from scanshard.training.card import schema_of


class MaskExporter:
    """NIfTI and DICOM SEG for volumes, PNG for images, and a row for each structure."""

    def takes(self, schema: Schema) -> bool:
        return isinstance(schema.target, LabelMap)

    def check(self, request: Request) -> None:
        for name in given(request.options).keys() & {"by", "threshold", "positive"}:
            raise ScanshardError(
                f"{flag(name)} is not for masks, where each voxel takes its likeliest class. Leave it out."
            )
        require_known_classes(request)

    def needs_embeddings(self, request: Request) -> bool:
        return False

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        schema, rows = schema_of(request.members[0].card), rows.sort_by("id")
        names, is_volume = schema.target.names, isinstance(schema.input, Volume)
        stems, paths, cases, table = file_stems(rows["id"].to_pylist()), {}, [], list[list[str]]()
        scored, groups, without_seg = [], [], dict[str, str]()
        with progress("Writing masks", len(rows), "cases") as show:
            for row in rows.to_pylist():
                id, found = row["id"], MaskMap.unpacked(parts.read_map(row))
                stem, grid = f"{MASKS_FOLDER}/{stems[id]}", source_grid(row) if is_volume else None
                paths[id] = f"{stem}.nii.gz" if grid else f"{stem}.png"
                content = as_nifti(found.predicted, grid) if grid else imagecodecs.png_encode(found.predicted, 3)
                storage.write_bytes(storage.join(request.out, paths[id]), bytes(content))
                if row.get("source_files"):
                    seg = storage.join(request.out, f"{stem}.seg.dcm")
                    problem = write_seg(seg, found.predicted, names, row, request.input.facts["source"])
                    without_seg |= {id: problem} if problem else {}
                scores = score_structures(found.predicted, found.truth, len(names), grid.steps if grid else np.eye(2))
                table += _rows(id, names[1:], scores, grid.voxel_ml if grid else 1)
                cases.append(CaseResult(id, mean_of_known(own.dice for own in scores), found.picture))
                if found.truth is not None:
                    scored.append(scores)
                    groups.append(row["group"])
                show(len(cases))
        write_table(storage.join(request.out, PREDICTIONS), ("id", "mask"), paths.items())
        unit = "ml" if is_volume else "pixels"
        header = ("id", "class", f"predicted_{unit}", f"true_{unit}", *MEASURES)
        write_table(storage.join(request.out, STRUCTURES), header, table)
        metrics = mask_metrics(scored, names[1:], groups)
        return Results(rows, metrics, [*class_warnings(request), *_seg_warnings(without_seg)], cases=cases)

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        raise ScanshardError("Masks are scored by `predict`, on a dataset or on raw input that has their truth.")


def _rows(id: str, names: Sequence[str], scores: Sequence[StructureScore], size: float) -> Iterator[list[str]]:
    for name, own in zip(names, scores, strict=True):
        true = np.nan if own.true is None else own.true * size
        values = own.predicted * size, true, *(getattr(own, measure) for measure in MEASURES)
        yield [id, name, *("" if np.isnan(value) else f"{value:.7g}" for value in values)]


def require_known_classes(request: Request) -> None:
    own, theirs = schema_of(request.members[0].card).target, request.input.schema.target
    if isinstance(theirs, LabelMap) and all(own.position_of(name) < 0 for name in theirs.names[1:]):
        raise ScanshardError(
            f"{request.input.name} has {theirs.describe()}, and the model draws {own.describe()}. "
            "Give its classes the model's names, by converting with --classes MODEL_NAME=THEIR_NAME."
        )


def class_warnings(request: Request) -> Iterator[str]:
    own, theirs = schema_of(request.members[0].card).target, request.input.schema.target
    if isinstance(theirs, LabelMap):
        if unknown := [name for name in theirs.names if own.position_of(name) < 0]:
            yield f"The model knows no class {some_of(unknown)}, so that counts as background."
        if absent := [name for name in own.names if theirs.position_of(name) < 0]:
            yield f"The data has no class {some_of(absent)}, so wherever the model draws that, it counts as wrong."


def _seg_warnings(without_seg: dict[str, str]) -> Iterator[str]:
    if without_seg:
        id, problem = next(iter(without_seg.items()))
        yield f"No DICOM SEG was written for {counted(len(without_seg), 'case')}. For example, {id}: {problem}."
