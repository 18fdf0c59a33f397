"""The trained model that `--weights` names, and what a run that starts from it takes over."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.schema import Schema
from scanshard.models import Features, Recipe, recipe_of_trained
from scanshard.models.transformers.files import is_folder
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins, storage
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted
from scanshard.tasks import task_for
from scanshard.tasks.base import Task
from scanshard.training.card import (
    CARD,
    PACKAGE,
    ModelCard,
    PoolingCard,
    read_card,
    read_pooling_card,
    require_intact,
    short_name,
)
from scanshard.training.seen import Seen, chooses_epoch


@dataclass(frozen=True)
class EarlierModel:
    """A model to fine-tune."""

    folder: str
    card: ModelCard
    schema: Schema
    pooling: PoolingCard | None
    seen: Seen  # whose `trained` are all that had a part in its weights

    @property
    def task(self) -> Task:
        return task_for(self.schema.target, self.card.statistics)

    @property
    def recipe(self) -> Recipe:
        return recipe_of_trained(self.card.model, self.card.transformer, self.schema.input)

    @property
    def lineage(self) -> str:
        """Its name and what it learnt from, and the same of any model before it."""
        found = short_name([self.card, self.pooling])
        if cohort := self.card.cohort.get("training"):
            found += f" ({counted(cohort[0], 'example')} in {counted(cohort[1], 'group')})"
        return found + (f", from {self.card.started_from}" if self.card.started_from else "")

    def adopted(self, options: TrainOptions, dataset: Dataset) -> TrainOptions:
        """The options, with its way of freezing and pooling where they name none. Refuses what does not fit it."""
        self.schema.require_like(dataset.schema, self.folder, dataset.folder)
        if not task_for(dataset.schema.target).stands_where(self.task):
            raise ScanshardError(
                f"{self.folder} gives {self.schema.target.describe()}, and {dataset.folder} needs "
                f"{dataset.schema.target.describe()}. Only a model of masks can go on to masks. Leave out --weights."
            )
        if options.embeddings or options.model not in (None, self.card.model):
            raise ScanshardError(f"{self.folder} is a whole {self.card.model}. Leave out --model and --embeddings.")
        unit = self.pooling.unit if self.pooling and self.pooling.unit == dataset.schema.label_unit else None
        freeze = bool(self.card.options.get("freeze")) if options.freeze is None else options.freeze
        return replace(options, by=options.by or unit, freeze=freeze)

    def network(self, task: Task, options: TrainOptions) -> Any:
        """Its network under the task's head, which keeps what was learnt about each name that both have."""
        import keras

        from scanshard.training.networks import load_model

        if options.import_module:  # so that Keras can load the layers that it defines
            plugins.resolve(f"{options.import_module}:__name__")
        network = load_model(self.folder, self.card)
        last = network.layers[-1]
        if [each.size for each in last.get_weights()[:2]] == [
            last.input.shape[-1] * self.task.outputs,
            self.task.outputs,
        ]:
            features = Features(network.name, network.inputs[0], last.input, [last.input])
            network = keras.Model(features.inputs, task.head(features), name=features.name)
            network.layers[-1].set_weights(self._carried(task, last.get_weights(), network.layers[-1].get_weights()))
        elif task.target != self.schema.target:
            raise ScanshardError(f"{self.folder} does not end in a Dense layer, so it cannot learn other classes.")
        for layer in network.layers[:-1]:
            is_encoder = isinstance(layer, keras.Model) or not self.recipe.pretrained
            layer.trainable = not (options.freeze and is_encoder)
            if options.dropout is not None and isinstance(layer, keras.layers.Dropout):
                layer.rate = options.dropout
        for layer in network._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):  # its statistics beat those of a few new cases
                layer.trainable = False
        return network

    def _carried(self, task: Task, old: list[NDArray[Any]], new: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """The weights of a new head. A matrix has a row for each feature, and the bias last."""
        own, target = self.task, self.schema.target
        known, found = (
            each.head_by_name(np.vstack([kernel.reshape(-1, len(bias)), bias]))
            for each, (kernel, bias) in ((own, old), (task, new))
        )
        places = [target.position_of(name) if target.option == task.target.option else -1 for name in task.target.names]
        for at, place in enumerate(places):
            found[:, at] = known[:, place] if place >= 0 else found[:, at]
        weights = task.head_of_names(found)
        return [weights[:-1].reshape(new[0].shape), weights[-1]]

    def describe(self, task: Task) -> str:
        own, target = self.schema.target, task.target
        new = [name for name in target.names if own.option != target.option or own.position_of(name) < 0]
        return f"Starting from {self.folder}" + (f", to which these are new: {some_of(new)}." if new else ".")


def earlier_model(weights: str | None) -> EarlierModel | None:
    """Returns None if the weights are anything but a model that Scanshard has trained."""
    if not (weights and is_folder(weights)):
        return None
    if storage.exists(storage.join(weights, PACKAGE)):
        raise ScanshardError(f"{weights} is a package, which only predicts. Give --weights the model's own folder.")
    if not storage.exists(storage.join(weights, CARD)):
        for fold in (storage.join(weights, name) for name in ("fold0", "fold1")):
            if storage.exists(storage.join(fold, CARD)):
                raise ScanshardError(f"{weights} holds folds, and a run starts from one model. Name one: {fold}")
        return None
    card = read_card(weights)
    require_intact(weights, card.network_crc32c)
    if not (card.record_schema and (seen := Seen.read(weights, card.seen_crc32c))):
        raise ScanshardError(
            f"{weights} is of the first release, which kept no record of its training patients, so no later score "
            "could be trusted. Train it again."
        )
    chosen = seen.chosen if seen.chosen is not None else seen.validated[: None if chooses_epoch(card.options) else 0]
    seen = replace(seen, trained=np.union1d(seen.trained, chosen))
    return EarlierModel(weights, card, card.record_schema, read_pooling_card(weights, card), seen)
