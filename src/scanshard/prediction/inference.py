"""Streams chunks of records through the models, and stores each chunk's outputs by id."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.config.options import PredictOptions
from scanshard.feeding.batches import padded_batches
from scanshard.feeding.decoding import decode
from scanshard.fields.image import Image
from scanshard.fields.label_map import LabelMap
from scanshard.fields.volume import Volume
from scanshard.imaging.resize import resize_smoothly
from scanshard.imaging.slides.sampling import scaled_size
from scanshard.models import HUB_PREFIX
from scanshard.models.hub import import_hub
from scanshard.prediction.case_inference import CaseRunner
from scanshard.prediction.ensemble import Member, candidates, exposures
from scanshard.prediction.inputs import Chunk, Input
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import Output, Parts
from scanshard.prediction.tile_maps import overlay_scale, pack_tile, small_picture
from scanshard.shards.dataset import REPAIR
from scanshard.support import plugins
from scanshard.support.console import counted, log, progress
from scanshard.support.errors import ScanshardError
from scanshard.training.backends import Backend, Forward
from scanshard.training.card import schema_of, task_of
from scanshard.training.networks import load_network, precision_policy, set_precision
from scanshard.training.objectives import Predictor
from scanshard.training.plan import fitted_batch_size

_BATCH_FOR_EACH_REPLICA, _PATCHES_FOR_EACH_REPLICA = 16, 2
_FLIPPED_AXES: dict[str, list[tuple[int, ...]]] = {"none": [], "mirror": [(2,)], "any": [(2,), (1,), (1, 2)]}
_TILE_FEATURES = ("width", "downscale", "slide_height", "slide_width")


def infer(
    members: Sequence[Member],
    input: Input,
    parts: Parts,
    backend: Backend,
    options: PredictOptions,
    *,
    embed: bool = False,
) -> None:
    """With `embed`, each record's output is followed by every member's logit and embedding."""
    finished = parts.finished()
    pending = [chunk for chunk in input.chunks[backend.host :: backend.hosts] if chunk.name not in finished]
    if finished:
        log.info("Resuming: %d of %s are finished.", len(finished), counted(len(input.chunks), "shard"))
    if not pending:
        return
    schema = schema_of(members[0].card)
    are_volumes = isinstance(schema.input, Volume)
    wanted = (
        options.batch_size or (_PATCHES_FOR_EACH_REPLICA if are_volumes else _BATCH_FOR_EACH_REPLICA) * backend.replicas
    )
    batch_size = fitted_batch_size(wanted, backend.replicas, wanted)
    if batch_size != wanted:
        log.warning(
            "Using a batch size of %d, not %d, to divide among %d replicas.", batch_size, wanted, backend.replicas
        )
    forwards = {member.folder: _forward(member, backend, options, embed) for member in members}

    done = 0
    with progress("Predicting", sum(chunk.records for chunk in pending), "records") as show:
        for split, group in itertools.groupby(pending, lambda chunk: chunk.split):
            chosen, chunks = candidates(members, input.fingerprints, split), list(group)
            by_case = are_volumes or (isinstance(schema.target, LabelMap) and not input.schema.slide)
            for start in range(0, len(chunks), at_once := 1 if by_case else input.chunks_at_once):
                together = chunks[start : start + at_once]
                combine = partial(_with_embeddings, members, chosen) if embed else _mean_of_voters
                if by_case:
                    CaseRunner(chosen, forwards, input, batch_size // backend.hosts).run(together[0], parts)
                else:
                    _infer_chunks(chosen, forwards, combine, input, together, parts, batch_size // backend.hosts)
                show(done := done + sum(chunk.records for chunk in together))


def _forward(member: Member, backend: Backend, options: PredictOptions, embed: bool) -> Forward:
    if options.import_module:
        plugins.resolve(f"{options.import_module}:__name__")
    if member.card.model.startswith(HUB_PREFIX):
        import_hub()  # registers its layers
    field = schema_of(member.card).input
    flips = _FLIPPED_AXES[field.flips] if options.flips and isinstance(field, Image) else []
    own = backend.of_this_host()  # another host may have fewer shards or none, so nothing here may wait for it
    with own.scope():
        network = load_network(member.folder, member.card.network_crc32c)
        set_precision(network, precision_policy(options, backend.accelerator))
        return own.forward(Predictor(network, task_of(member.card), flips, embed))


def _infer_chunks(
    members: Sequence[Member],
    forwards: dict[str, Forward],
    combine: Callable[[list[Any], Any], Any],
    input: Input,
    chunks: Sequence[Chunk],
    parts: Parts,
    batch_size: int,
) -> None:
    forms = {member.card.preprocessing.model_dump_json(): member.card.preprocessing for member in members}
    stored = dataclasses.replace(input.stored, target=None)
    segments = task_of(members[0].card).feature == "pyramid"

    def decoded(record: tf.Tensor) -> dict[str, Any]:
        examples = [decode(record, form, stored) for form in forms.values()]
        sides = {name: tf.io.FixedLenFeature([], tf.int64, 0) for name in _TILE_FEATURES}
        if input.schema.slide:
            sides |= {
                "mask": tf.io.FixedLenFeature([], tf.string, b""),
                "scale": tf.io.FixedLenFeature([2], tf.float32),
            }
        return {
            "id": examples[0]["id"],
            "inputs": tuple(each["inputs"] for each in examples),
        } | tf.io.parse_single_example(record, sides)

    stream = input.read(chunks)
    outputs: dict[str, Output] = {}
    count = 0
    with stream.guard:
        for ids, batch in padded_batches(stream.records.map(decoded, tf.data.AUTOTUNE), batch_size):
            inputs = dict(zip(forms, batch["inputs"], strict=True))
            votes = [forwards[each.folder](inputs[each.card.preprocessing.model_dump_json()]) for each in members]
            if not all(np.isfinite(vote).all() for vote in votes):
                raise ScanshardError(
                    f"The model gives NaN for the batch of '{ids[0]}'. Try --precision float32, or retrain it."
                )
            count += len(ids)
            known = exposures(members, input.fingerprints, stream.rows(ids)) if members[1:] else np.zeros((1, len(ids)))
            for row, id in enumerate(ids):
                own, voters = [vote[row] for vote in votes], np.flatnonzero(known[:, row] == known[:, row].min())
                if input.schema.slide:
                    outputs[id] = _slide_tile([own[at] for at in voters], batch, row)
                elif segments:
                    outputs[id] = _packed_tile([own[at] for at in voters], batch, row)
                else:
                    outputs[id] = combine(own, voters)

    contents = stream.contents()
    listed: list[list[str]] = [content.rows["id"].to_pylist() if len(content.rows) else [] for content in contents]
    if count != len(outputs) or outputs.keys() != {id for ids in listed for id in ids}:
        names = ", ".join(chunk.name for chunk in chunks)
        raise ScanshardError(f"The records in {names} of {input.name} are not those that its index lists. {REPAIR}")
    for chunk, content, ids in zip(chunks, contents, listed, strict=True):
        parts.write(chunk.name, content, [outputs[id] for id in ids])


def _packed_tile(votes: Sequence[Any], batch: dict[str, Any], row: int) -> bytes:
    side, downscale, *slide = (int(batch[name][row]) for name in _TILE_FEATURES)
    probabilities = np.mean([resize_smoothly(vote[..., 0], side, side) for vote in votes], axis=0)
    return pack_tile(probabilities, batch["inputs"][0]["pixels"][row], -(-side * downscale // overlay_scale(*slide)))


def _slide_tile(votes: Sequence[Any], batch: dict[str, Any], row: int) -> bytes:
    side, _, height, width = (int(batch[name][row]) for name in _TILE_FEATURES)
    if votes[0].ndim == 1:
        found = np.mean(votes, axis=0)
    else:
        planes = [[resize_smoothly(plane, side, side) for plane in np.moveaxis(vote, 2, 0)] for vote in votes]
        found = np.rint(np.mean(planes, axis=0) * 255).astype(np.uint8)
    truth = np.frombuffer(batch["mask"][row], np.uint8).reshape(side, side) if batch["mask"][row] else None
    shrink = overlay_scale(*scaled_size(width, height, batch["scale"][row]))
    pixels, window = (batch["inputs"][0][name][row] for name in ("pixels", "window"))
    return MaskMap(found, truth, small_picture(pixels, window[0], -(-side // shrink))).packed()


def _mean_of_voters(votes: list[Any], voters: Any) -> Any:
    return np.mean([votes[at] for at in voters], axis=0)


def _with_embeddings(members: Sequence[Member], chosen: Sequence[Member], votes: list[Any], voters: Any) -> Any:
    """The mean probability, then a block for each member: zeros for one that has no vote on this split."""
    voted = {member.folder: vote[1:] for member, vote in zip(chosen, votes, strict=True)}
    blocks = [voted.get(each.folder, np.zeros(each.exams.features if each.exams else 0)) for each in members]
    return np.concatenate([[np.mean([votes[at][0] for at in voters])], *blocks])
