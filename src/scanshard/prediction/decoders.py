"""Runs the models on a chunk's cases, and turns their votes into what is stored for each case.

There is one decoder for each way in which an answer relates to its input. A mask is stored as `predicted`, with its
`truth` in the model's classes if that is known. A tile or a volume also has an encoded `picture` for the report.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.feeding.arrays import windowed
from scanshard.feeding.volumes import VolumePreprocessing, resampled
from scanshard.fields.label_map import UNANNOTATED, LabelMap
from scanshard.fields.mask import stored_mask
from scanshard.fields.schema import Schema
from scanshard.formats.drawing import image_view, volume_view
from scanshard.formats.resize import resize_labels, resize_smoothly
from scanshard.formats.slides.pyramid import scaled_size
from scanshard.formats.volumes.grid import Box, is_absurd, spelled_sides
from scanshard.formats.volumes.resampling import resample_labels
from scanshard.models.running import Arrays, Forward, batched, one_ahead, run_batches, run_model, stacked, together
from scanshard.prediction.blending import blended_labels, is_voted, likeliest, overlap
from scanshard.prediction.ensemble import Member
from scanshard.prediction.exposure import candidates, voters
from scanshard.prediction.inputs import Input
from scanshard.shards.encoding import as_columns
from scanshard.shards.volumes import Row, StoredCase
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import short
from scanshard.support.progress import progress
from scanshard.training.chunk_store import Kept

_OVERLAY_SIDE = 2048


class TilePlace(NamedTuple):
    """A tile's corner and side, and its slide's size, in the pixels that masks are drawn in."""

    left: int
    top: int
    side: int
    slide_size: tuple[int, int]

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        """The kind `slides` draws at the scale of its tiles, and `hubmap` at the slide's own."""
        size = row["slide_width"], row["slide_height"]
        if row.get("scale"):
            return cls(row["left"], row["top"], row["width"], scaled_size(*size, row["scale"]))
        return cls(row["x"], row["y"], row["width"] * row["downscale"], size)

    @property
    def shrink(self) -> int:
        """By how much the slide is shrunk for its overlay."""
        return math.ceil(max(self.slide_size) / _OVERLAY_SIDE)


def small_picture(pixels: NDArray[Any], window: NDArray[Any], side: int) -> bytes:
    """A JPEG of a tile of any depth. Its first three channels are red, green and blue."""
    step = max(len(pixels) // (2 * side), 1)
    shades = np.clip((pixels[::step, ::step, :3] - window[0]) * (255 / (window[1] - window[0])), 0, 255)
    colours = np.pad(shades, ((0, 0), (0, 0), (0, 3 - shades.shape[2])), "edge").astype(np.uint8)
    picture = Image.fromarray(colours).resize((min(side, len(colours)),) * 2, Image.Resampling.BOX)
    return bytes(imagecodecs.jpeg8_encode(np.asarray(picture), 90))


class Votes(NamedTuple):
    """What the models made of one case."""

    outputs: list[NDArray[Any]]  # of those that may vote on it
    inputs: Arrays  # that the first of those was given
    embeddings: Kept  # of every model that ran


@dataclass(frozen=True)
class Records:
    """A row of outputs for each case: the mean of the votes."""

    members: Sequence[Member]
    forwards: Sequence[Forward]
    input: Input
    batch_size: int
    pads: bool = True

    @classmethod
    def check(cls, members: Sequence[Member]) -> None:
        """Refuses models whose votes cannot be averaged."""

    def run(self, split: str, cases: Iterator[StoredCase]) -> Iterator[tuple[StoredCase, Kept]]:
        running = candidates(self.members, self.input.fingerprints, split)
        keys = {at: self.members[at].card.preprocessing.model_dump_json() for at in running}
        forms = {}  # models that are preprocessed alike share their inputs
        for at, key in keys.items():
            form = self.members[at].card.preprocessing
            forms[key] = form, form.stored_for(self.members[at].folder, self.input.stored, self.input.attachment)

        def inputs_of(case: StoredCase) -> Arrays:
            if self.input.embedded:
                return dict.fromkeys(forms, self.input.embedded(case))
            return {key: form.arrays(case, own) for key, (form, own) in forms.items()}

        def forward(batch: Arrays) -> Arrays:
            return [batch, {at: self.forwards[at](batch[key]) for at, key in keys.items()}]

        found = run_model(forward, cases, inputs_of, self.batch_size, ahead=True, pads=self.pads)
        for some in batched(found, self.batch_size):
            for (case, (inputs, outputs)), own in zip(some, self._voters([case for case, _ in some]), strict=True):
                embedding = (at for at in running if "embedding" in outputs[at])
                embeddings = {embedding_key(at): outputs[at]["embedding"] for at in embedding}
                votes = Votes([outputs[at]["output"] for at in own], inputs[keys[own[0]]], embeddings)
                yield case, self.decode(case, votes)

    def decode(self, case: StoredCase, votes: Votes) -> Kept:
        return {"output": np.add.reduce(votes.outputs) / len(votes.outputs)} | votes.embeddings

    def _voters(self, cases: Sequence[StoredCase]) -> list[list[int]]:
        """The members that vote on each case."""
        if len(self.members) == 1:
            return [[0]] * len(cases)
        rows = as_columns([row for case in cases for row in case.rows])
        ends = np.cumsum([len(case.rows) for case in cases])
        votes = voters(self.members, self.input, rows, np.split(np.arange(ends[-1]), ends[:-1]))
        return [np.flatnonzero(own).tolist() for own in votes.T]

    def _in_model(self, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Renumbers a true mask to the model's classes. They are matched by name, as their order may differ."""
        own, given = self.members[0].schema.target, self.input.schema.target.names[:UNANNOTATED]
        if own.names == given:
            return mask
        classes = np.arange(UNANNOTATED + 1, dtype=np.uint8)
        classes[: len(given)] = [max(own.position_of(name), 0) for name in given]
        return classes[mask]


class TileRecords(Records):
    """A row of outputs for each tile, with the picture that its slide's heat map needs."""

    def decode(self, case: StoredCase, votes: Votes) -> Kept:
        if self.input.embedded:  # no pixels were read for the model
            votes = votes._replace(inputs=self.members[0].card.preprocessing.arrays(case, self.input.stored))
        return super().decode(case, votes) | _tile_picture(case, votes)


class TileMasks(Records):
    """A plane of probabilities for each of a tile's outputs. 256 steps are plenty, and compress well."""

    def decode(self, case: StoredCase, votes: Votes) -> Kept:
        side, record = case.rows[0]["width"], case.record(case.rows[0])
        planes = [[resize_smoothly(plane, side, side) for plane in np.moveaxis(own, 2, 0)] for own in votes.outputs]
        truth = {"truth": self._in_model(stored_mask(record)[..., 0])} if "mask" in record else {}
        predicted = np.rint(np.mean(planes, axis=0) * 255).astype(np.uint8)
        return {"predicted": predicted} | truth | _tile_picture(case, votes)


class ImageMasks(Records):
    """A class for each pixel of the source. Probabilities are enlarged first, which keeps the outlines smooth."""

    def decode(self, case: StoredCase, votes: Votes) -> Kept:
        row = case.rows[0]
        height, width = row.get("source_shape") or (row["height"], row["width"])
        classes = range(votes.outputs[0].shape[2])
        planes = (sum(resize_smoothly(own[..., at], height, width) for own in votes.outputs) for at in classes)
        masks = {"predicted": likeliest(cast(Iterator[NDArray[Any]], planes))[0]}
        if case.has_mask:
            masks["truth"] = self._in_model(_drawn(case.record(row), (height, width)))
        return masks


def image_picture(member: Member, input: Input, row: Row, masks: Kept) -> bytes:
    """Draws what `ImageMasks` stored, on the image as the model saw it. That is read again, since few are shown."""
    form = member.card.preprocessing
    stored = form.stored_for(member.folder, input.stored, input.attachment)
    picture, (height, width) = (
        windowed(**form.arrays(StoredCase([row], input.record), stored)),
        masks["predicted"].shape,
    )
    small = {name: resize_labels(mask, *picture.shape[:2]) for name, mask in masks.items()}
    shown = picture if row["channels"] == picture.shape[2] == 3 else picture[..., :1]
    return image_view(shown, small.get("truth"), small["predicted"], width / height)


class VolumeMasks(Records):
    """A class for each voxel of the source, from overlapping windows of the model's own size."""

    @classmethod
    def check(cls, members: Sequence[Member]) -> None:
        first = _volume_form(members[0])
        for member in members:
            if (_volume_form(member).patch, _volume_form(member).spacing) != (first.patch, first.spacing):
                raise ScanshardError(
                    f"{members[0].folder} and {member.folder} differ in their patch or spacing, so they cannot be "
                    "averaged. Leave one out."
                )

    def run(self, split: str, cases: Iterator[StoredCase]) -> Iterator[tuple[StoredCase, Kept]]:
        return ((case, self._volume(case, *self._voters([case]))) for case in cases)

    def _volume(self, case: StoredCase, voting: Sequence[int]) -> Kept:
        forms, covered = [_volume_form(self.members[at]) for at in voting], list[NDArray[np.uint8]]()
        if is_absurd(case.source_grid.spacing, forms[0].spacing):
            raise ScanshardError(
                f"{case.id} in {self.input.name} has voxels of {spelled_sides(case.source_grid.spacing)}, and the "
                f"model's are {spelled_sides(forms[0].spacing)}. Correct the scan's header, or leave it out."
            )
        whole, drawn = case.with_source_mask(covered=covered)
        grid = case.grid if forms[0].keeps_spacing else case.grid.upright(forms[0].spacing)
        values, forward = resampled(whole.values, case.grid, grid), together([self.forwards[at] for at in voting])

        def windows_in(box: Box) -> Arrays:
            windows, (inside, own) = np.zeros((len(forms), *forms[0].shape), np.float32), overlap(box, grid.shape)
            for window, form in zip(windows, forms, strict=True):
                window[own] = form.normalised(values[inside], case)
            return [{"seen": window} for window in windows]

        def predict(boxes: Sequence[Box]) -> Iterator[list[NDArray[np.float32]]]:
            # One batch is blended while the model runs on the next, and the one after that is cut.
            inputs = one_ahead((some, stacked(list(map(windows_in, some)))) for some in batched(boxes, self.batch_size))
            batches = one_ahead(
                batched(run_batches(forward, inputs, self.batch_size if self.pads else 1), self.batch_size)
            )
            with progress(f"Predicting {short(case.id, 30)}", len(boxes), "windows") as show:
                for done, (_, votes) in enumerate(itertools.chain.from_iterable(batches), start=1):
                    by_vote = is_voted(grid.shape, forms[0].patch, votes[0]["output"].shape[3])
                    yield [own["likeliest" if by_vote and "likeliest" in own else "output"] for own in votes]
                    show(done)

        labels = blended_labels(grid.shape, forms[0].patch, predict)
        truth = None if whole.mask is None else self._in_model(resample_labels(whole.mask, case.grid, grid))
        kept = {"predicted": resample_labels(labels, grid, case.source_grid)}
        kept |= {} if drawn is None else {"truth": self._in_model(drawn)}
        kept |= {"covered": self._in_model(np.stack(covered))} if covered else {}
        return kept | _picture(volume_view(values[..., 0], grid.spacing, truth, labels))


_DECODERS: dict[tuple[str, str], type[Records]] = {
    ("label", "slide"): TileRecords,
    ("mask", "image"): TileMasks,
    ("labelmap", "slide"): TileMasks,
    ("labelmap", "image"): ImageMasks,
    ("labelmap", "volume"): VolumeMasks,
}


def decoder_for(model: Schema, given: Schema) -> type[Records]:
    """Chooses by the model's task, or else by what its target is, and by what the given examples were cut from."""
    keys = [(name, given.input.layout) for name in (model.target.task, model.target.feature)]
    return next((_DECODERS[key] for key in keys if key in _DECODERS), Records)


def embedding_key(member: int) -> str:
    return f"embedding{member}"


def _volume_form(member: Member) -> VolumePreprocessing:
    return cast(VolumePreprocessing, member.card.preprocessing)


def _picture(content: bytes) -> Kept:
    return {"picture": np.frombuffer(content, np.uint8)}


def _tile_picture(case: StoredCase, votes: Votes) -> Kept:
    place = TilePlace.of(case.rows[0])
    return _picture(small_picture(votes.inputs["pixels"], votes.inputs["window"][0], -(-place.side // place.shrink)))


def _drawn(record: Any, shape: Sequence[int]) -> NDArray[np.uint8]:
    if not (part := LabelMap.decode_source(record)):
        return stored_mask(record)[..., 0]
    mask = np.zeros(shape, np.uint8)
    mask[part[0]] = part[1]
    return mask
