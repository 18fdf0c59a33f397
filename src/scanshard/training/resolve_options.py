"""Fills in the options whose defaults depend on the model, and refuses those that do not suit it or the task."""

import dataclasses

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.models import Recipe, is_custom
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.tasks.base import Task
from scanshard.training.devices import remote_tpu
from scanshard.training.embeddings import Embeddings


def adopted(options: TrainOptions, embeddings: Embeddings) -> TrainOptions:
    """Returns the options with the model, weights and size that the stored embeddings were made with."""
    card = embeddings.card
    if card.is_trained:
        raise ScanshardError(
            f"{embeddings.folder} holds the embeddings of a trained model, which may have seen the validation data. "
            "Embed with a pretrained backbone, or leave out --embeddings."
        )
    side = card.preprocessing.adopted_size(options, embeddings.folder)
    weights = options.weights or (None if options.model not in (None, card.model) else card.weights)
    return dataclasses.replace(options, model=options.model or card.model, weights=weights, size=side)


def resolve_options(
    options: TrainOptions, name: str, recipe: Recipe, task: Task, form: Preprocessing
) -> tuple[TrainOptions, bool]:
    """Returns the options with `freeze` and `augment` decided, and whether the encoder can run once before training."""
    if not recipe.pretrained and not is_custom(name) and (options.freeze or options.weights not in (None, "none")):
        raise ScanshardError(
            f"--weights and --freeze are for a pretrained backbone, and '{name}' is not one. Leave them out."
        )
    is_pretrained = recipe.pretrained and options.weights != "none"
    freeze = bool(options.embeddings or (options.by and is_pretrained)) if options.freeze is None else options.freeze
    is_remote = bool(remote_tpu(options))
    form.check_training(options, is_remote=is_remote)
    embeds_once = freeze and task.runs_encoder_once(recipe) and form.has_one_embedding(options) and not is_remote
    if is_remote and (options.by or options.embeddings):
        raise ScanshardError(
            "--by and --embeddings work on the TPU's own host. Run the command on the TPU VM, without --tpu."
        )
    if options.embeddings and not embeds_once:
        raise ScanshardError(
            "--embeddings stands in for a frozen encoder of grey or colour images or of text, so it does not go with "
            "masks, --no-freeze, --augment or --mixup. Leave it out."
        )
    if options.encoder_rate and (freeze or not recipe.pretrained):
        raise ScanshardError("--encoder-rate is for a pretrained backbone that is not frozen. Leave it out.")
    if options.label_smoothing and not task.smooths:
        raise ScanshardError(
            f"--label-smoothing is for classes and labels, not for a {task.target.option} task. Leave it out."
        )
    if options.warm_up is not None and options.schedule == "ramp":
        raise ScanshardError("--schedule ramp has a warm-up of its own. Leave out --warm-up.")
    augment = not embeds_once and options.augment is not False
    return dataclasses.replace(options, freeze=freeze, augment=augment), embeds_once
