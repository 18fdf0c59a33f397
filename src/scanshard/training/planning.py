"""Makes a `Plan` from a dataset and the options of `train`, before TensorFlow or Keras is imported."""

import dataclasses

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.preprocessing import Choice
from scanshard.feeding.stored import Stored
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks import task_for
from scanshard.tasks.base import Task
from scanshard.tasks.own import with_own
from scanshard.training.embeddings import Embeddings
from scanshard.training.plan import Plan
from scanshard.training.pretrained import checked_transformer, with_own_tokens
from scanshard.training.resolve_options import adopted, resolve_options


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
    options = adopted(options, embeddings) if embeddings else options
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
    return Plan(
        dataset, options, training, validation, stored, form, task, recipe, spec, "cpu", transformer, embeds_once
    )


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
