"""The plan of a training run: its data, task, model, rates and sizes. It is made before Keras is imported."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.preprocessing import Choice, Preprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.targets import target_adapter
from scanshard.models import ModelSpec, Recipe, choose_model, is_custom, recipe_for
from scanshard.models.transformers.files import Transformer
from scanshard.shards.dataset import Dataset
from scanshard.support import plugins
from scanshard.support.config.options import TrainOptions, affecting
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted, log
from scanshard.tasks import task_for
from scanshard.tasks.base import Task
from scanshard.tasks.own import with_own
from scanshard.training.devices import remote_tpu
from scanshard.training.earlier_model import EarlierModel, earlier_model
from scanshard.training.embeddings import Embeddings
from scanshard.training.encoders import checked_transformer, checksum_of_weights, starting_weights, with_own_tokens
from scanshard.training.seen import HeldOut

EMBEDS_ONCE = "way of freezing"  # in a run's identity

_HEAD_STEPS = 1000  # in an epoch, at most; for a head on embeddings, most of a step's time is overhead
FINE_TUNING_SHARE = 0.25  # of the usual rate, so that a few cases do not wipe out what was learnt
_RAMP_RATE = 5e-5  # for each replica
_PREPROCESSING = ("size", "window", "patch", "normalize")  # a run's identity holds what these lead to instead


@dataclass(frozen=True)
class Plan:
    """The data, the task and the model of one run."""

    dataset: Dataset
    options: TrainOptions
    training: list[str]  # splits
    validation: str | None
    stored: Stored
    preprocessing: Preprocessing
    task: Task
    recipe: Recipe
    spec: ModelSpec
    transformer: Transformer | None = None
    embeds_once: bool = False  # whether the frozen encoder runs before training, and not at every step
    accelerator: str = "cpu"  # for which a volume's patch and the length of its training were chosen
    earlier: EarlierModel | None = None  # the model that it starts from

    @property
    def splits(self) -> list[str]:
        return [*self.training, *filter(None, [self.validation])]

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut.of(
            self.dataset,
            self.training,
            self.validation,
            vars(self.options),
            self.earlier.seen if self.earlier else None,
        )

    def network(self) -> Any:
        """The Keras model, before training."""
        return (
            self.earlier.network(self.task, self.options) if self.earlier else self.task.network(self.recipe, self.spec)
        )

    @cached_property
    def class_counts(self) -> list[int]:
        """The training records of each class that `--balance` can draw."""
        return target_adapter(self.task.target).class_counts(self.dataset, self.training)

    @cached_property
    def records(self) -> int:
        """The number of training examples. A volume counts once, however many records it takes."""
        return len(self.dataset.examples(["id"], self.training))

    @property
    def epoch_length(self) -> int:
        return self.preprocessing.epoch_length(self.records, self.accelerator)

    @property
    def study_shares(self) -> dict[str, float]:
        """The share of the training studies that has each of the schema's `study_labels`."""
        schema = self.dataset.schema
        if not schema.study_labels:
            return {}
        index = self.dataset.index([schema.units["study"], *schema.study_labels], self.training)
        studies = index.group_by(index.column_names).aggregate([])
        return {name: float(studies[name].to_numpy().mean()) for name in schema.study_labels}

    @property
    def balanced(self) -> bool:
        by_default = self.task.balances(self.dataset.schema.input)
        return bool(by_default if self.options.balance is None else self.options.balance)

    @property
    def copies(self) -> list[float] | None:
        """How often an epoch draws a record of each class, if not once."""
        return equal_copies(self.class_counts) if self.balanced else None

    @property
    def drawn(self) -> list[float]:
        """How many records of each class an epoch draws."""
        counts = self.class_counts
        return [count * each for count, each in zip(counts, self.copies or [1.0] * len(counts), strict=True)]

    @property
    def schedule(self) -> str:
        return self.options.schedule or self.recipe.schedule

    def learning_rate(self, replicas: int) -> float:
        if self.schedule == "ramp":
            return (self.options.learning_rate or _RAMP_RATE) * replicas
        usual = self.task.frozen_rate if self.options.freeze else self.recipe.learning_rate
        usual = min(usual, self.preprocessing.highest_rate(self.accelerator))
        return self.options.learning_rate or usual * (FINE_TUNING_SHARE if self.earlier else 1)

    def encoder_share(self, peak: float) -> float:
        """The rate of the pretrained layers, as a share of the others'."""
        rate = self.options.encoder_rate or min(self.recipe.encoder_rate or peak, peak)
        return 1.0 if self.options.freeze else rate / peak

    def batch_size(self, replicas: int, accelerator: str, *, warn: bool = True) -> int:
        usual = self.recipe.batch_size * (1 if accelerator == "cpu" else replicas)
        wanted = self.options.batch_size or max(usual, self.records // _HEAD_STEPS if self.embeds_once else 0)
        size = fitted_batch_size(wanted, replicas, self.epoch_length)
        if size != wanted and self.options.batch_size and warn:
            log.info(
                "Using a batch size of %d, not %d: it must divide among %d replicas and fit the %d training records.",
                size,
                wanted,
                replicas,
                self.records,
            )
        return size

    def identity(self, batch_size: int) -> dict[str, Any]:
        """What a checkpoint must share with this run to be resumed."""
        options = self.options
        # Defaults are filled in, so that naming one does not make another run.
        filled_in = affecting(options, "run") | {
            "model": self.spec.name,
            "fold": self.validation,
            "batch_size": batch_size,
            "schedule": self.schedule,
            "balance": self.balanced,
            "keep": options.keeps_best,
            EMBEDS_ONCE: self.embeds_once,
        }
        if self.earlier:
            filled_in["weights"] = self.earlier.card.network_crc32c
        if self.transformer:
            filled_in |= {"model": starting_weights(self.spec.name, options.weights, self.transformer), "weights": None}
        return {
            "dataset": self.dataset.manifest.training_fingerprint or self.dataset.manifest.fingerprint,
            "size or window": self.preprocessing.model_dump(mode="json"),
            "model's code": plugins.code_of(self.spec.name) if is_custom(self.spec.name) and not self.earlier else None,
            "task's code": plugins.code_of(options.task) if options.task else None,
            "choice of trials": int(self.held_out.chooses.sum()) if options.trial else None,
            "weights file": checksum_of_weights(options.weights),
            **{name.replace("_", " "): value for name, value in filled_in.items() if name not in _PREPROCESSING},
        }


def equal_copies(counts: Sequence[int]) -> list[float]:
    """How often to draw a member of each class, so that all classes come equally often.

    >>> equal_copies([30, 10, 0])
    [0.6666666666666666, 2.0, 0.0]
    """
    present = sum(map(bool, counts))
    return [sum(counts) / (present * count) if count else 0.0 for count in counts]


def fitted_batch_size(wanted: int, replicas: int, records: int) -> int:
    """The nearest multiple of the replicas that is no larger, but at least one example for each.

    >>> fitted_batch_size(20, 8, 1000), fitted_batch_size(64, 8, 13), fitted_batch_size(4, 8, 1000)
    (16, 8, 8)
    """
    return max(min(wanted, records) // replicas, 1) * replicas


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
    if earlier := earlier_model(options.weights):
        return _plan_fine_tuning(dataset, earlier.adopted(options, dataset), training, validation, earlier)
    embeddings = Embeddings.open(options.embeddings) if options.embeddings else None
    options = _adopted(options, embeddings) if embeddings else options
    transformer = checked_transformer(options.model, options.weights) if options.model else None
    usual_side = task_for(dataset.schema.target).usual_side(transformer)
    choice = Choice(options.size, options.window, options.patch, options.normalize, usual_side=usual_side)
    form, task = choose_preprocessing(dataset, choice, training), _task(dataset, training, options)
    name = choose_model(options.model, dataset.schema.input, task.feature)
    recipe = recipe_for(name, dataset.schema.input, task.feature, options.weights)
    form, tokenizer = with_own_tokens(embeddings.card.preprocessing if embeddings else form, transformer)
    options, embeds_once = resolve_options(options, name, recipe, task, form)
    given = {"dropout": options.dropout, "weights": options.weights, "freeze": bool(options.freeze)}
    spec = task.spec(name, form.shape, **given, **form.spec_values("cpu"))
    stored = dataclasses.replace(Stored.of(dataset), tokenizer=tokenizer)
    return Plan(dataset, options, training, validation, stored, form, task, recipe, spec, transformer, embeds_once)


def _plan_fine_tuning(
    dataset: Dataset, options: TrainOptions, training: list[str], validation: str | None, earlier: EarlierModel
) -> Plan:
    choice, task = (
        Choice(options.size, options.window, options.patch, options.normalize),
        _task(dataset, training, options),
    )
    form, name = earlier.card.preprocessing.carried_to(dataset, training, choice, earlier.folder), earlier.card.model
    options, embeds_once = resolve_options(options, name, earlier.recipe, task, form, is_trained=True)
    spec = task.spec(name, form.shape, dropout=options.dropout, freeze=bool(options.freeze))
    stored = form.stored_for(earlier.folder, Stored.of(dataset), dataset.attachment)
    plan = Plan(
        dataset,
        options,
        training,
        validation,
        stored,
        form,
        task,
        earlier.recipe,
        spec,
        None,
        embeds_once,
        earlier=earlier,
    )
    log.info("%s", earlier.describe(task))
    if validation and (known := int((~(plan.held_out.scores | plan.held_out.chooses)).sum())) and not options.trial:
        if options.keeps_best and not plan.held_out.chooses.any():
            raise ScanshardError(
                f"{earlier.folder} was trained on the patients that would choose the best epoch. Leave out --keep "
                "and --patience, or validate on others."
            )
        log.info("Left out of validation, as that model was trained on their patients: %s.", counted(known, "example"))
    return plan


def for_accelerator(plan: Plan, accelerator: str) -> Plan:
    """Returns the plan for the device that the run has found, which decides a volume's patch and its network."""
    if plan.earlier:
        return dataclasses.replace(plan, accelerator=accelerator)
    if plan.preprocessing.spec_values(accelerator) == plan.preprocessing.spec_values(plan.accelerator):
        return plan
    choice = Choice(patch=plan.options.patch, normalize=plan.options.normalize, accelerator=accelerator)
    form = choose_preprocessing(plan.dataset, choice, plan.training)
    spec = dataclasses.replace(plan.spec, input_shape=form.shape, **form.spec_values(accelerator))
    return dataclasses.replace(plan, preprocessing=form, spec=spec, accelerator=accelerator)


def _task(dataset: Dataset, training: list[str], options: TrainOptions) -> Task:
    target, truth = dataset.schema.target, dataset.truth(training)
    task = with_own(task_for(target), options.task).fitted_to(truth).trained_with(vars(options))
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
    options: TrainOptions, name: str, recipe: Recipe, task: Task, form: Preprocessing, *, is_trained: bool = False
) -> tuple[TrainOptions, bool]:
    """Returns the options with `freeze` and `augment` decided, and whether the encoder can run once before training."""
    has_weights = recipe.pretrained or is_custom(name) or is_trained
    if not has_weights and (options.freeze or options.weights not in (None, "none")):
        raise ScanshardError(
            f"--weights and --freeze are for a pretrained backbone, and '{name}' is not one. Leave them out, or give "
            "--weights a folder in which `scanshard train` has finished."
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
