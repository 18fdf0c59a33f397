"""Fills in the options whose defaults depend on the model, and refuses those that do not suit it or the task."""

import dataclasses

from scanshard.feeding.preprocessing import ImagePreprocessing, Preprocessing, TransformerText
from scanshard.formats.windows import parse_windows
from scanshard.models import Recipe, is_custom
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.tasks.base import Task
from scanshard.training.devices import remote_tpu
from scanshard.training.embeddings import Embeddings


def adopted(options: TrainOptions, embeddings: Embeddings) -> TrainOptions:
    """Returns the options with the model, weights and size that the stored embeddings were made with."""
    card, form = embeddings.card, embeddings.card.preprocessing
    if card.is_trained:
        raise ScanshardError(
            f"{embeddings.folder} holds the embeddings of a trained model, which may have seen the validation data. "
            "Embed with a pretrained backbone, or leave out --embeddings."
        )
    side, windows = (form.height, form.windows) if isinstance(form, ImagePreprocessing) else (None, [])
    if options.size not in (None, side) or (options.window and windows and parse_windows(options.window) != windows):
        raise ScanshardError(f"{embeddings.folder} was made with another size or window. Leave those out.")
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
    # A mask's features are larger than its image, and other channels than grey or colour pass a layer that learns.
    has_one_vector = task.feature == "pooled" and (form.input == "text" or form.shape[-1] in (1, 3))
    is_varied = bool(options.mixup or (options.augment and form.input != "text"))
    embeds_once = freeze and recipe.pretrained and has_one_vector and not is_varied and not remote_tpu(options)
    if remote_tpu(options) and (options.by or options.embeddings or isinstance(form, TransformerText)):
        raise ScanshardError(
            "--by, --embeddings and a transformer's tokenizer work on the TPU's own host. "
            "Run the command on the TPU VM, without --tpu."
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
    if options.mixup and form.input != "image":
        raise ScanshardError("--mixup blends 2-D images, and this data has none. Leave it out.")
    if options.warm_up is not None and options.schedule == "ramp":
        raise ScanshardError("--schedule ramp has a warm-up of its own. Leave out --warm-up.")
    augment = not embeds_once and options.augment is not False
    return dataclasses.replace(options, freeze=freeze, augment=augment), embeds_once
