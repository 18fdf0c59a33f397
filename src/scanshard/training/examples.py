"""Where a run's examples come from: records that stream through `tf.data`, or patches that are cut from volumes."""

import math

import tensorflow as tf

from scanshard.feeding.augmentation import Variation
from scanshard.feeding.batches import Feed, training_examples
from scanshard.feeding.patches import Patches
from scanshard.feeding.volume_batches import held_out_patches, training_patches
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.image import Image
from scanshard.shards.volumes import stored_cases
from scanshard.support.errors import some_of
from scanshard.support.messages import log
from scanshard.training.backends import Backend
from scanshard.training.devices import remote_tpu
from scanshard.training.plan import Plan

_HELD_OUT_PATCHES = 24  # at least, so that a few validation cases still give a steady curve


def examples_to_learn(plan: Plan, backend: Backend, per_epoch: int, first: int) -> tf.data.Dataset:
    """This host's endless `(inputs, target)` pairs, from its example number `first` on."""
    seed, field = plan.options.seed + backend.host, plan.dataset.schema.input
    if isinstance(plan.preprocessing, VolumePreprocessing):
        cases, truth = stored_cases(plan.dataset, plan.training), plan.dataset.truth(plan.training)
        patches = Patches(
            cases, plan.preprocessing, truth, seed, bool(plan.options.augment), plan.task.moves_image, plan.copies
        )
        return training_patches(patches, plan.task.target, first)
    shards = plan.dataset.shards(plan.training)
    are_few = len(shards) < backend.hosts  # then every host reads them all, and keeps its share of the records
    own, share = (shards, (backend.host, backend.hosts)) if are_few else (shards[backend.host :: backend.hosts], (0, 1))
    if backend.hosts > 1:
        log.info("Host %d reads its shards: %s.", backend.host, some_of([shard.path for shard in own]))
    feed = Feed(plan.dataset, own, plan.preprocessing, plan.stored, not remote_tpu(plan.options), share)
    variation = (
        Variation(field.flips, plan.task.moves_image, field.slide)
        if plan.options.augment and isinstance(field, Image)
        else None
    )
    return training_examples(feed, per_epoch=per_epoch, first=first, seed=seed, copies=plan.copies, variation=variation)


def examples_to_score(plan: Plan, backend: Backend) -> tuple[tf.data.Dataset | None, int]:
    """This host's share of the validation split, and how often each id comes in it."""
    assert plan.validation
    own = slice(backend.host, None, backend.hosts)
    if isinstance(plan.preprocessing, VolumePreprocessing):
        cases, truth = stored_cases(plan.dataset, [plan.validation]), plan.dataset.truth([plan.validation])
        repeats = 1 if plan.preprocessing.is_whole else math.ceil(_HELD_OUT_PATCHES / len(cases))
        if not cases[own]:
            return None, repeats
        return held_out_patches(Patches(cases[own], plan.preprocessing, truth[own]), plan.task.target, repeats), repeats
    shards = plan.dataset.shards([plan.validation])[own]
    return Feed(plan.dataset, shards, plan.preprocessing, plan.stored).in_order() if shards else None, 1
