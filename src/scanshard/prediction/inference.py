"""Streams chunks of records through the models, and stores each chunk's outputs by id."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from scanshard.feeding.batches import padded_batches
from scanshard.feeding.decoding import decode
from scanshard.fields.image import Image
from scanshard.fields.label_map import LabelMap
from scanshard.fields.volume import Volume
from scanshard.formats.resize import resize_smoothly
from scanshard.formats.slides.sampling import scaled_size
from scanshard.prediction.case_inference import CaseRunner
from scanshard.prediction.ensemble import Member, candidates, exposures
from scanshard.prediction.inputs import Chunk, Input, stored_for
from scanshard.prediction.mask_maps import MaskMap, as_output
from scanshard.prediction.parts import Output, Parts
from scanshard.prediction.tile_maps import overlay_scale, pack_tile, small_picture
from scanshard.support.config.options import DeviceOptions, PredictOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.support.progress import progress
from scanshard.training.backends import Backend, Forward
from scanshard.training.card import schema_of, task_of
from scanshard.training.networks import load_model, precision_policy, register_custom_layers, set_precision
from scanshard.training.objectives import Embed, Predictor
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
    embed: Embed = None,
) -> None:
    """Stores the outputs of this host's unfinished chunks. With `embed`, the members' embeddings follow each."""
    finished = parts.finished()
    pending = [chunk for chunk in input.chunks[backend.host :: backend.hosts] if chunk.name not in finished]
    if finished:
        log.info("Resuming: %d of %s are finished.", len(finished), counted(len(input.chunks), "shard"))
    if not pending:
        return
    schema = schema_of(members[0].card)
    are_volumes = isinstance(schema.input, Volume)
    batch_size = batch_size_for(options, backend, are_volumes)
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
                    CaseRunner(chosen, forwards, combine, input, batch_size // backend.hosts).run(together[0], parts)
                else:
                    _infer_chunks(chosen, forwards, combine, input, together, parts, batch_size // backend.hosts)
                show(done := done + sum(chunk.records for chunk in together))


def batch_size_for(options: DeviceOptions, backend: Backend, are_volumes: bool) -> int:
    each = _PATCHES_FOR_EACH_REPLICA if are_volumes else _BATCH_FOR_EACH_REPLICA
    wanted = options.batch_size or each * backend.replicas
    size = fitted_batch_size(wanted, backend.replicas, wanted)
    if size != wanted:
        log.warning("Using a batch size of %d, not %d, to divide among %d replicas.", size, wanted, backend.replicas)
    return size


def open_network(member: Member, options: DeviceOptions) -> Any:
    register_custom_layers(options)
    return load_model(member.folder, member.card)


def _forward(member: Member, backend: Backend, options: PredictOptions, embed: Embed) -> Forward:
    field = schema_of(member.card).input
    flips = _FLIPPED_AXES[field.flips] if options.flips and isinstance(field, Image) else []
    own = backend.of_this_host()  # another host may have fewer shards or none, so nothing here may wait for it
    with own.scope():
        network = open_network(member, options)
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
    forms = {
        each.card.preprocessing.model_dump_json(): (each.card.preprocessing, stored_for(each, input))
        for each in members
    }
    segments = task_of(members[0].card).feature == "pyramid"

    def decoded(record: tf.Tensor) -> dict[str, Any]:
        examples = [decode(record, *form) for form in forms.values()]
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
                    outputs[id] = _slide_tile(
                        [own[at] for at in voters] if segments else [combine(own, voters)], batch, row
                    )
                elif segments:
                    outputs[id] = _packed_tile([own[at] for at in voters], batch, row)
                else:
                    outputs[id] = as_output(combine(own, voters), members[0])

    for chunk, (content, ids) in zip(chunks, stream.listed(outputs.keys(), count), strict=True):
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
    """The mean outputs, then a block for each member: zeros for one that has no vote on this split."""
    outputs = len(votes[0]) - chosen[0].pooling.width if chosen[0].pooling else 1
    voted = {member.folder: vote[outputs:] for member, vote in zip(chosen, votes, strict=True)}
    blocks = [voted.get(each.folder, np.zeros(each.embedding_width, np.float32)) for each in members]
    return np.concatenate([np.mean([votes[at][:outputs] for at in voters], axis=0), *blocks])
