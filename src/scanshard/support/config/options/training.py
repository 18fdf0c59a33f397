"""The options of `train` and `train-exams`, and the device options that every command with a model shares."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from scanshard.support.config.options.declaration import Count, Rate, Seed, Share, Side, Topic, UnitName, options_of

_devices = options_of(Topic.DEVICES)
_model = options_of(Topic.MODEL, "run")
_backbones = options_of(Topic.BACKBONES, "run")
_learning = options_of(Topic.LEARNING, "run")
_pixels = options_of(Topic.PIXELS, "run")
_volumes = options_of(Topic.VOLUMES, "run")
_regularising = options_of(Topic.REGULARISING, "run")
_decisions = options_of(Topic.DECISIONS, "run")
_running = options_of(Topic.RUNNING)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where and how a model runs."""

    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = _devices("Where the model runs.", "auto")
    tpu: str | None = _devices("The name or grpc:// address of a remote TPU.  [default: this machine's own]")
    shared_disk: bool = _devices("The remote TPU's workers can open this machine's paths.", False)
    backend: Literal["tensorflow", "jax"] | None = _devices("The backend of Keras.  [default: tensorflow]")
    replicas: Count | None = _devices(
        "How many devices to use. On a CPU they are virtual.  [default: all accelerators]"
    )
    precision: Literal["auto", "float32", "bfloat16", "mixed_bfloat16"] = _devices(
        "The type of the layers' arithmetic. On a TPU, auto means bfloat16.", "auto"
    )
    xla: bool | None = _devices("Compile with XLA.  [default: on, except for TensorFlow on a CPU]")
    import_module: str | None = _devices("A module to import, which registers the model's custom layers.")
    batch_size: Count | None = _devices("The examples in one step, over all replicas.  [default: the model's]")

    def on_devices(self) -> dict[str, Any]:
        """Returns only the device options, so that a later stage can run on the same devices."""
        return {each.name: getattr(self, each.name) for each in fields(DeviceOptions)}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions):
    """The flags of `train`."""

    model: str | None = _model(
        "A model's name, hf://OWNER/MODEL with any @REVISION, a transformer's folder, or module:function.  "
        "[default: suits the dataset]",
        path="or model",
    )
    task: str | None = _model("Your own loss and metrics, as module:class.")
    by: UnitName | None = _model("Also learn one answer for each such unit, by attention pooling.", affects="nothing")
    embeddings: str | None = _backbones(
        "A folder that `embed` wrote, so that the frozen encoder need not run.", path="folder", affects="nothing"
    )
    exams: str | None = _model(
        "Also add the exam stage to a model of whole RSNA exams, with these options of `train-exams` as a JSON object.",
        affects="nothing",
    )
    trial: bool = _running("The model is one of a search's, so that its validation also chooses.", False, is_flag=False)
    epochs: Count = _learning("How many passes to make over the training data.", 10, affects="nothing")
    size: Side | None = _pixels("The side of the model's input, in pixels.  [default: as stored]")
    patch: str | None = _volumes(
        "The voxels that the model sees at once, as N or X,Y,Z.  [default: suits the data and the device]"
    )
    normalize: Literal["dataset", "case"] | None = _volumes(
        "Scale intensities by the whole dataset or by each case.  [default: dataset for CT, else case]"
    )
    window: str | None = _pixels("The CT windows, one for each channel, as names or LEVEL/WIDTH joined by commas.")
    learning_rate: Rate | None = _learning("The peak learning rate.  [default: the model's]")
    schedule: Literal["constant", "cosine", "ramp"] | None = _learning(
        "How the learning rate changes over the run.  [default: the model's]"
    )
    weights: str | None = _backbones(
        "The weights to start from: a model that you trained, imagenet, none, a file, or a copy of a hub folder.",
        path="or model",
    )
    freeze: bool | None = _backbones(
        "Train only the layers on top of the backbone.  [default: with --by or --embeddings]"
    )
    encoder_rate: Rate | None = _backbones(
        "The peak rate of the pretrained layers.  [default: the others', but at most 2e-5 for a transformer]"
    )
    warm_up: Share | None = _learning(
        "The share of the steps over which the rate rises.  [default: 0.05 for cosine, else none]"
    )
    weight_decay: Annotated[float, Ge(0), Le(10)] | None = _regularising(
        "Shrink the weights at each step as AdamW does, such as by 0.05."
    )
    label_smoothing: Share | None = _decisions("The share of each label that is spread over all classes, such as 0.1.")
    mixup: Annotated[float, Ge(0), Le(100)] | None = _regularising(
        "Blend pairs of images by shares from Beta(X, X), such as 0.2."
    )
    ema: Share | None = _regularising(
        "Validate and save a running average of the weights with this decay, such as 0.999."
    )
    dropout: Share | None = _regularising("The dropout rate.  [default: the model's]")
    seed: Seed = _learning("Decides the first weights, the order and the augmentation.", 0)
    fold: Annotated[int, Ge(0)] | None = _model(
        "The fold to validate on. A pipeline without it trains every fold.  [default: the first]"
    )
    balance: bool | None = _decisions("Draw classes equally often.  [default: for masks only]")
    augment: bool | None = _regularising(
        "Vary the training images as suits their kind.  [default: unless a frozen encoder can run once]"
    )
    keep: Literal["last", "best"] | None = _learning(
        "Save the last epoch, or the best on half of the validation split.  [default: best with --patience, else last]"
    )
    patience: Count | None = _learning(
        "Stop after this many epochs without a better loss on that half.", affects="nothing"
    )
    loop: Literal["fit", "custom"] = _devices(
        "Train with Keras's fit, or with a custom distributed loop in TensorFlow.", "fit"
    )
    steps_per_execution: Count | None = _devices(
        "How many steps each call to the device takes.  [default: 32 on a TPU, else 1]"
    )
    profile: bool = _running("Capture a trace for xprof in the logs.", False)
    profile_steps: str = _running("The steps to trace.", "10-20")
    checkpoint_seconds: Annotated[float, Ge(0)] = _running("The time between two checkpoints inside an epoch.", 300.0)
    overwrite: bool = _running("Start afresh, replacing the run in MODEL_DIR.", False)
    refresh: bool = _running("Start afresh only if the data or options have changed.", False)

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or (self.keep is None and self.patience is not None)


@dataclass(frozen=True, kw_only=True)
class ExamOptions(DeviceOptions):
    """The flags of `train-exams`."""

    epochs: Count = _learning("How many passes to make over the training exams.", 15)
    length: Annotated[int, Gt(0), Le(4096)] = _model(
        "The steps that an exam is padded to. Longer exams pool neighbouring slices.", 192
    )
    learning_rate: Rate = _learning("The peak learning rate.", 3e-3)
    seed: Seed = _learning("Decides the first weights and the order.", 0)
