"""Makes a `Plan` from a dataset and the options of `train`, before TensorFlow or Keras is imported."""

import dataclasses

from scanshard.feeding.preprocessing import Stored, TextPreprocessing, choose_preprocessing
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.volume import Volume
from scanshard.models import DEFAULTS, ModelSpec, recipe_for
from scanshard.shards.dataset import Dataset
from scanshard.support.config.options import TrainOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.tasks import TASKS, task_for
from scanshard.tasks.base import Task
from scanshard.tasks.own import with_own
from scanshard.training.devices import remote_tpu
from scanshard.training.embeddings import Embeddings
from scanshard.training.plan import Plan, are_masked_tiles, width_on
from scanshard.training.pretrained import checked_transformer, text_form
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
    if isinstance(dataset.schema.input, Volume) and remote_tpu(options):
        raise ScanshardError("Patches are cut on the TPU's own host. Run the command on the TPU VM, without --tpu.")
    return _plan_on(dataset, options, training, validation, None, "cpu")


def for_accelerator(plan: Plan, accelerator: str) -> Plan:
    """Returns the plan for the device that the run has found. Only a plan for volumes depends on the device."""
    if accelerator == plan.accelerator or not plan.cuts_volumes:
        return plan
    return _plan_on(plan.dataset, plan.options, plan.training, plan.validation, plan.task, accelerator)


def _plan_on(
    dataset: Dataset,
    options: TrainOptions,
    training: list[str],
    validation: str | None,
    task: Task | None,
    accelerator: str,
) -> Plan:
    embeddings = Embeddings.open(options.embeddings) if options.embeddings else None
    options, schema = adopted(options, embeddings) if embeddings else options, dataset.schema
    transformer = checked_transformer(options.model, options.weights) if options.model else None
    has_own_side = transformer and transformer.architecture.family.takes == schema.input.type == "image"
    preprocessing = choose_preprocessing(
        dataset,
        training,
        options.size
        or (transformer.side if transformer and has_own_side and schema.target.feature != "mask" else None),
        options.window,
        patch=options.patch,
        normalize=options.normalize,
        accelerator=accelerator,
    )
    task = task or _task(dataset, training, options)
    name, stored = options.model or DEFAULTS[preprocessing.input, task.feature], Stored.of(dataset)
    recipe = recipe_for(name, preprocessing.input, task.feature, options.weights)
    preprocessing = embeddings.card.preprocessing if embeddings else preprocessing
    if transformer and isinstance(preprocessing, TextPreprocessing):
        preprocessing, tokenizer = text_form(transformer, preprocessing.max_tokens)
        stored = dataclasses.replace(stored, tokenizer=tokenizer)
    options, embeds_once = resolve_options(options, name, recipe, task, preprocessing)

    vocabulary, freeze = getattr(preprocessing, "vocabulary", 0), bool(options.freeze)
    spec = ModelSpec(
        name, task.name, preprocessing.shape, task.outputs, vocabulary, options.dropout, options.weights, freeze
    )
    if isinstance(preprocessing, VolumePreprocessing):
        spec = dataclasses.replace(spec, spacing=preprocessing.spacing, width=width_on(accelerator))
    return Plan(
        dataset,
        options,
        training,
        validation,
        stored,
        preprocessing,
        task,
        recipe,
        spec,
        accelerator,
        transformer,
        embeds_once,
    )


def _task(dataset: Dataset, training: list[str], options: TrainOptions) -> Task:
    target, truth = dataset.schema.target, dataset.truth(training)
    statistics = TASKS[target.task].statistics_of(target, truth)
    if counts := dataset.manifest.facts.get("class_counts_before_thinning"):
        statistics["shares"] = [count / sum(counts) for count in counts]
    task = with_own(task_for(target, statistics), options.task)
    task.check(truth, dataset.folder)
    if options.balance and task.balances is None and not are_masked_tiles(dataset.schema):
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
