"""Trains attention pooling over the embeddings of each unit."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.feeding.drawn import RowNumbers
from scanshard.models.pooling import Centring, of_each_record, pooled_by_attention
from scanshard.models.running import run_model, stacked
from scanshard.support import storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.messages import counted, log, plural
from scanshard.support.storage.documents import write_document
from scanshard.tasks.base import Outputs
from scanshard.training.backends import Backend
from scanshard.training.bags import Bag
from scanshard.training.card import CARD, HISTORY, ModelCard
from scanshard.training.checkpoints import Progress
from scanshard.training.folders import Folders
from scanshard.training.heads import AttentionHead
from scanshard.training.logs import write_history
from scanshard.training.networks import save_network
from scanshard.training.objectives import Learner, Scorer, training_losses
from scanshard.training.plan import Plan, equal_copies
from scanshard.training.pooling_plan import PoolingPlan
from scanshard.training.second_stage import TrainingUnits, fit_second_stage
from scanshard.training.seeding import seed_generators
from scanshard.training.stage_cards import FORMAT_VERSION, POOLING, PoolingCard

_RATE, _DROPOUT, _LEAST_STEPS = 1e-3, 0.5, 32
_MOST_RECORDS = 4096  # of a unit in one step of training; validation and prediction take them all
# The options of `train` that also apply to the pooling.
_SHARED = (
    "by",
    "epochs",
    "seed",
    "dropout",
    "balance",
    "warm_up",
    "weight_decay",
    "label_smoothing",
    "ema",
    "keep",
    "patience",
)


def fit_pooling(
    plan: Plan, pooling: PoolingPlan, embeddings: NDArray[Any], card: ModelCard, backend: Backend, folders: Folders
) -> tuple[PoolingCard, Progress]:
    """`embeddings` are those that the model of `card` gives to the examples of the plan's splits."""
    task, training, held_out = pooling.task, pooling.training, pooling.validation
    settings = {name: getattr(plan.options, name) for name in _SHARED}
    options = TrainOptions(**settings, learning_rate=_RATE, steps_per_execution=1, overwrite=plan.options.overwrite)
    options = options if held_out.bags else dataclasses.replace(options, keep=None, patience=None)
    seed_generators(options.seed)
    dropout = _DROPOUT if options.dropout is None else options.dropout
    features = of_each_record(Centring.of(embeddings, np.concatenate(training.bags)), pooling.ordered, dropout)
    network = pooled_by_attention(features, task.head(features))
    head, score, counts = AttentionHead(), Scorer(network, task).predict_on_batch, task.target.counts(training.truth)
    copies = equal_copies(counts) if plan.balanced else [1.0] * len(counts)

    def batch_of(units: RowNumbers, step: int) -> Any:
        random = np.random.default_rng([options.seed, step])
        bags = [_at_most(training.bags[at], random) for at in units]
        inputs = stacked([head.inputs_of(embeddings[bag], max(map(len, bags))) for bag in bags])
        return inputs, training.truth[units].astype(task.target.label_dtype)

    def held_out_example(at: int) -> Any:
        label = held_out.truth[at].astype(task.target.label_dtype)
        return {"inputs": head.inputs_of(embeddings[held_out.bags[at]]), "label": label}

    def held_out_outputs() -> tuple[float, Outputs]:
        found = stacked([own for _, own in run_model(score, range(len(held_out.bags)), held_out_example, 1)])
        return float(found["loss"].mean()), found["values"].astype(np.float64)

    def validate() -> dict[str, float]:
        loss, outputs = held_out_outputs()
        found = task.validation_metrics(held_out.truth, outputs) if np.isfinite(loss) else {}
        return {"val_loss": loss} | {f"val_{name}": value for name, value in found.items()}

    units = counted(len(training.bags), pooling.unit)
    log.info("Training attention pooling on %s%s.", units, ", with their slices in order" if pooling.ordered else "")
    weights = np.take(copies, training.truth) if plan.balanced else None
    own = Folders(*(storage.join(each, POOLING) for each in (folders.model, folders.checkpoints, folders.logs)))
    identity = {name: value for name, value in settings.items() if name not in ("epochs", "patience")}
    progress = fit_second_stage(
        Learner(network, task.logit_shift(np.multiply(counts, copies).tolist())),
        training_losses(task, options.label_smoothing),
        TrainingUnits(
            plural(pooling.unit),
            len(training.bags),
            batch_of,
            _LEAST_STEPS,
            validate if held_out.bags else None,
            weights,
        ),
        options,
        backend,
        own,
        identity | {"keep": options.keeps_best, "network": card.network_crc32c, "run": card.run},
    )
    storage.delete([storage.join(own.model, CARD)])
    write_history(storage.join(own.model, HISTORY), progress.history)
    found = PoolingCard(
        format_version=FORMAT_VERSION,
        record_network_crc32c=card.network_crc32c,
        unit=pooling.unit,
        ordered=pooling.ordered,
        folder_depth=pooling.folder_depth,
        width=embeddings.shape[1],
        statistics=task.statistics,
        thresholds=task.thresholds(held_out.truth, held_out_outputs()[1]) if held_out.bags else [],
        options=settings,
        steps=progress.step,
        metrics=progress.scores(progress.best_epoch if options.keeps_best else len(progress.history)),
        network_crc32c=save_network(network, own.model),
    )
    write_document(storage.join(own.model, CARD), found)
    return found, progress


def _at_most(bag: Bag, random: np.random.Generator) -> Bag:
    return bag if len(bag) <= _MOST_RECORDS else bag[np.sort(random.choice(len(bag), _MOST_RECORDS, replace=False))]
