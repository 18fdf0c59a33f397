"""Makes a `Plan` from a dataset and the options of `train`, before TensorFlow or Keras is imported."""

import dataclasses

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.preprocessing import Choice, Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.models import Recipe, is_custom
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks import task_for
from scanshard.tasks.base import Task
from scanshard.tasks.own import with_own
from scanshard.training.devices import remote_tpu
from scanshard.training.embeddings import Embeddings
from scanshard.training.encoders import checked_transformer, with_own_tokens
from scanshard.training.plan import Plan


def make_plan(dataset: Dataset, options: TrainOptions) -> Plan:
    """Plans for a CPU, since the devices are not started yet. `for_accelerator` adapts the plan afterwards."""
    training, validation = _splits(dataset, options.fold)
    dataset.require_whole([*training, *([validation] if validation else [])])
    if not validation and (options.patience or options.keep == "best"):
        raise ScanshardError(
            f"--patience and --keep best need a validation split, and {dataset.folder} has none. "
            "Convert with --validation 0.2."
        )
    if names := list(dataset.schema.side_inputs):
        raise ScanshardError(
            f"No model takes the further inputs of {dataset.folder}: {some_of(names)}. Leave them out."
        )
    embeddings = Embeddings.open(options.embeddings) if options.embeddings else None
    options = _adopted(options, embeddings) if embeddings else options
    transformer = checked_transformer(options.model, options.weights) if options.model else None
    usual_side = task_for(dataset.schema.target).usual_side(transformer)
    choice = Choice(options.size, options.window, options.patch, options.normalize, usual_side=usual_side)
    form, task = choose_preprocessing(dataset, choice, training), _task(dataset, training, options)
    name, recipe = task.model_for(options.model, dataset.schema.input, options.weights)
    form, tokenizer = with_own_tokens(embeddings.card.preprocessing if embeddings else form, transformer)
    options, embeds_once = resolve_options(options, name, recipe, task, form)
    given = {"dropout": options.dropout, "weights": options.weights, "freeze": bool(options.freeze)}
    spec = task.spec(name, form.shape, **given, **form.spec_values("cpu"))
    stored = dataclasses.replace(Stored.of(dataset), tokenizer=tokenizer)
    return Plan(dataset, options, training, validation, stored, form, task, recipe, spec, transformer, embeds_once)


def for_accelerator(plan: Plan, accelerator: str) -> Plan:
    """Returns the plan for the device that the run has found, which decides a volume's patch and its network."""
    if plan.preprocessing.spec_values(accelerator) == plan.preprocessing.spec_values(plan.accelerator):
        return plan
    choice = Choice(patch=plan.options.patch, normalize=plan.options.normalize, accelerator=accelerator)
    form = choose_preprocessing(plan.dataset, choice, plan.training)
    spec = dataclasses.replace(plan.spec, input_shape=form.shape, **form.spec_values(accelerator))
    return dataclasses.replace(plan, preprocessing=form, spec=spec, accelerator=accelerator)


def _task(dataset: Dataset, training: list[str], options: TrainOptions) -> Task:
    target, truth = dataset.schema.target, dataset.truth(training)
    task = with_own(task_for(target), options.task).fitted_to(truth)
    if counts := dataset.manifest.facts.get("class_counts_before_thinning"):
        task.statistics["shares"] = [count / sum(counts) for count in counts]
    task.check(truth, dataset.folder)
    if options.balance and task.balances(dataset.schema.input) is None:
        raise ScanshardError(
            f"--balance draws classes equally often, and a {target.option} task has none. Leave it out."
        )
    return task


def _splits(dataset: Dataset, fold: int | None) -> tuple[list[str], str | None]:
    splits = dataset.manifest.splits
    folds = [name for name in splits if name.startswith("fold")]
    if folds:
        numbers = sorted(int(name.removeprefix("fold")) for name in folds)
        held_out = f"fold{numbers[0] if fold is None else fold}"
        if held_out not in folds:
            raise ScanshardError(
                f"{dataset.folder} has no {held_out}. Choose a --fold from: {', '.join(map(str, numbers))}."
            )
        return [name for name in folds if name != held_out], held_out
    if fold is not None:
        raise ScanshardError(f"{dataset.folder} has no folds. Leave out --fold, or convert with --folds.")
    if "train" not in splits:
        raise ScanshardError(f"{dataset.folder} has no labelled records to train on. Convert with --labels.")
    if "validation" not in splits:
        log.warning("%s has no validation split, so nothing will show overfitting.", dataset.folder)
    return ["train"], "validation" if "validation" in splits else None


def _adopted(options: TrainOptions, embeddings: Embeddings) -> TrainOptions:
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
