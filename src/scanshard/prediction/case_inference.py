"""Runs the models on whole cases: volumes, and 2-D images whose masks have several classes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.feeding.arrays import presented_image
from scanshard.feeding.preprocessing import ImagePreprocessing
from scanshard.feeding.volume_preprocessing import VolumePreprocessing, resampled
from scanshard.fields.label_map import LabelMap
from scanshard.fields.mask import stored_mask
from scanshard.formats.mask_views import image_view, volume_view
from scanshard.formats.resize import resize_labels, resize_smoothly
from scanshard.formats.volumes.grid import Box
from scanshard.formats.volumes.resampling import resample_labels
from scanshard.prediction.ensemble import Member, exposures
from scanshard.prediction.inputs import Chunk, Input
from scanshard.prediction.mask_maps import MaskMap, as_output
from scanshard.prediction.parts import Output, Parts
from scanshard.prediction.windows import blended_labels, overlap
from scanshard.shards.encoding import as_columns
from scanshard.shards.receipts import Receipt
from scanshard.shards.volumes import StoredCase
from scanshard.sources.base import Reject
from scanshard.support.errors import ScanshardError
from scanshard.training.backends import Forward
from scanshard.training.card import schema_of


@dataclass(frozen=True)
class CaseRunner:
    """Predicts a chunk case by case, with the models that may vote on it."""

    members: Sequence[Member]
    forwards: Mapping[str, Forward]
    combine: Callable[[list[Any], Any], Any]  # one output of the members' votes, given the voters' places
    input: Input
    batch_size: int

    def run(self, chunk: Chunk, parts: Parts) -> None:
        rows, outputs, rejects = list[dict[str, Any]](), list[Output](), list[Reject]()
        cases, form = self.input.cases(chunk, rejects), self.members[0].card.preprocessing
        has_windows = isinstance(form, VolumePreprocessing) and not form.is_whole
        predict = self._images if isinstance(form, ImagePreprocessing) else self._labels
        while some := list(itertools.islice(cases, 1 if has_windows else self.batch_size)):
            rows += [case.rows[0] for case in some]
            outputs += [self._volume(some[0])] if has_windows else predict(some)
        parts.write(chunk.name, Receipt([], rejects, pa.table(as_columns(rows))), outputs)

    def _voters(self, case: StoredCase) -> list[Member]:
        """Returns the models that know the case least from their training."""
        known = exposures(self.members, self.input.fingerprints, as_columns(case.rows)).max(axis=1)
        return [member for member, own in zip(self.members, known, strict=True) if own == known.min()]

    def _forward(self, member: Member, seen: Iterable[NDArray[np.float32]]) -> Iterator[NDArray[np.float32]]:
        for found in in_full_batches(self.forwards[member.folder], seen, self.batch_size):
            if not np.isfinite(found).all():
                raise ScanshardError(f"{member.folder} gives NaN. Try --precision float32, or retrain it.")
            yield found

    def _labels(self, cases: Sequence[StoredCase]) -> Iterator[Output]:
        votes = {
            member.folder: list(self._forward(member, map(_volume_form(member).whole_view, cases)))
            for member in self.members
        }
        for at, case in enumerate(cases):
            voters = list(map(self.members.index, self._voters(case)))
            yield as_output(self.combine([votes[each.folder][at] for each in self.members], voters), self.members[0])

    def _volume(self, case: StoredCase) -> bytes:
        (whole, drawn), voters = case.with_source_mask(), self._voters(case)
        form = _volume_form(voters[0])
        grid = case.grid if form.keeps_spacing else case.grid.upright(form.spacing)
        values = resampled(whole.values, case.grid, grid)

        def window(member: Member, box: Box) -> NDArray[np.float32]:
            found, (inside, own) = np.zeros(form.shape, np.float32), overlap(box, grid.shape)
            found[own] = _volume_form(member).normalised(values[inside], case)
            return found

        def predict(boxes: Sequence[Box]) -> Iterator[NDArray[np.float32]]:
            votes = [self._forward(member, map(window, itertools.repeat(member), boxes)) for member in voters]
            return (np.sum(each, axis=0) for each in zip(*votes, strict=True))

        labels = blended_labels(grid.shape, form.patch, len(voters[0].card.classes), predict)
        truth = None if whole.mask is None else self._in_model(resample_labels(whole.mask, case.grid, grid))
        picture = volume_view(values[..., 0], grid.spacing, truth, labels)
        return MaskMap(resample_labels(labels, grid, case.source_grid), self._in_model(drawn), picture).packed()

    def _images(self, cases: Sequence[StoredCase]) -> Iterator[bytes]:
        records = [case.record(case.rows[0]) for case in cases]
        seen, votes = {}, {}
        for member in self.members:
            form = member.card.preprocessing
            assert isinstance(form, ImagePreprocessing)
            seen[member.folder] = [presented_image(record, form, self.input.stored) for record in records]
            votes[member.folder] = list(self._forward(member, seen[member.folder]))
        for at, (case, record) in enumerate(zip(cases, records, strict=True)):
            row, voters = case.rows[0], [member.folder for member in self._voters(case)]
            shape = row.get("source_shape") or (row["height"], row["width"])
            labels = _likeliest([votes[folder][at] for folder in voters], *shape)
            truth = self._in_model(_drawn(record, shape)) if case.has_mask else None
            picture = seen[voters[0]][at]
            small = [None if each is None else resize_labels(each, *picture.shape[:2]) for each in (truth, labels)]
            shown = picture if row["channels"] == picture.shape[2] == 3 else picture[..., :1]
            yield MaskMap(labels, truth, image_view(shown, small[0], small[1], shape[1] / shape[0])).packed()

    def _in_model(self, mask: NDArray[np.uint8] | None) -> NDArray[np.uint8] | None:
        """Renumbers a true mask to the model's classes. They are matched by name, as their order may differ."""
        own, given = schema_of(self.members[0].card).target, self.input.schema.target
        if mask is None or own.names == given.names:
            return mask
        return np.array([max(own.position_of(name), 0) for name in given.names], np.uint8)[mask]


def in_full_batches(forward: Forward, seen: Iterable[NDArray[np.float32]], size: int) -> Iterator[NDArray[np.float32]]:
    """Yields the model's output for each input. A short batch is padded, so that only one shape is compiled."""
    seen = iter(seen)
    while batch := list(itertools.islice(seen, size)):
        yield from forward({"seen": np.stack(batch + batch[-1:] * (size - len(batch)))})[: len(batch)]


def _volume_form(member: Member) -> VolumePreprocessing:
    assert isinstance(member.card.preprocessing, VolumePreprocessing)
    return member.card.preprocessing


def _drawn(record: Any, shape: Sequence[int]) -> NDArray[np.uint8]:
    if not (part := LabelMap.decode_source(record)):
        return stored_mask(record)[..., 0]
    mask = np.zeros(shape, np.uint8)
    mask[part[0]] = part[1]
    return mask


def _likeliest(votes: Sequence[NDArray[Any]], height: int, width: int) -> NDArray[np.uint8]:
    """Probabilities are enlarged before a class is chosen, which keeps the outlines smooth."""
    labels, most = np.zeros((height, width), np.uint8), np.zeros((height, width), np.float32)
    for index in range(votes[0].shape[2]):
        own = np.sum([resize_smoothly(vote[..., index], height, width) for vote in votes], axis=0)
        labels[own > most] = index
        np.maximum(most, own, out=most)
    return labels
