"""The options of `train` and `train-exams`, and the device options that every command with a model shares."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from scanshard.support.config.options.declaration import Count, Rate, Seed, Share, Side, Topic, UnitName, option


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where and how a model runs."""

    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = option(
        Topic.DEVICES, "auto", "nothing", "Where the model runs."
    )
    tpu: str | None = option(
        Topic.DEVICES, None, "nothing", "The name or grpc:// address of a remote TPU.  [default: this machine's own]"
    )
    shared_disk: bool = option(
        Topic.DEVICES, False, "nothing", "The remote TPU's workers can open this machine's paths."
    )
    backend: Literal["tensorflow", "jax"] | None = option(
        Topic.DEVICES, None, "nothing", "The backend of Keras.  [default: tensorflow]"
    )
    replicas: Count | None = option(
        Topic.DEVICES,
        None,
        "nothing",
        "How many devices to use. On a CPU they are virtual.  [default: all accelerators]",
    )
    precision: Literal["auto", "float32", "bfloat16", "mixed_bfloat16"] = option(
        Topic.DEVICES, "auto", "nothing", "The type of the layers' arithmetic. On a TPU, auto means bfloat16."
    )
    xla: bool | None = option(
        Topic.DEVICES, None, "nothing", "Compile with XLA.  [default: on, except for TensorFlow on a CPU]"
    )
    import_module: str | None = option(
        Topic.DEVICES, None, "nothing", "A module to import, which registers the model's custom layers."
    )
    batch_size: Count | None = option(
        Topic.DEVICES, None, "nothing", "The examples in one step, over all replicas.  [default: the model's]"
    )

    def on_devices(self) -> dict[str, Any]:
        """Returns only the device options, so that a later stage can run on the same devices."""
        return {each.name: getattr(self, each.name) for each in fields(DeviceOptions)}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions):
    """The flags of `train`."""

    model: str | None = option(
        Topic.MODEL,
        None,
        "run",
        "A model's name, hf://OWNER/MODEL, a transformer's folder, or module:function.  [default: suits the dataset]",
        path="or model",
    )
    task: str | None = option(Topic.MODEL, None, "run", "Your own loss and metrics, as module:class.")
    by: UnitName | None = option(
        Topic.MODEL, None, "nothing", "Also learn one answer for each such unit, by attention pooling."
    )
    embeddings: str | None = option(
        Topic.BACKBONES,
        None,
        "nothing",
        "A folder that `embed` wrote, so that the frozen encoder need not run.",
        path="folder",
    )
    epochs: Count = option(Topic.LEARNING, 10, "nothing", "How many passes to make over the training data.")
    size: Side | None = option(
        Topic.PIXELS, None, "run", "The side of the model's input, in pixels.  [default: as stored]"
    )
    patch: str | None = option(
        Topic.VOLUMES,
        None,
        "run",
        "The voxels that the model sees at once, as N or X,Y,Z.  [default: suits the data and the device]",
    )
    normalize: Literal["dataset", "case"] | None = option(
        Topic.VOLUMES,
        None,
        "run",
        "Scale intensities by the whole dataset or by each case.  [default: dataset for CT, else case]",
    )
    window: str | None = option(
        Topic.PIXELS, None, "run", "The CT windows, one for each channel, as names or LEVEL/WIDTH joined by commas."
    )
    learning_rate: Rate | None = option(Topic.LEARNING, None, "run", "The peak learning rate.  [default: the model's]")
    schedule: Literal["constant", "cosine", "ramp"] | None = option(
        Topic.LEARNING, None, "run", "How the learning rate changes over the run.  [default: the model's]"
    )
    weights: str | None = option(
        Topic.BACKBONES,
        None,
        "run",
        "The weights to start from: imagenet, none, a file, or a copy of the backbone's hub folder.",
        path="or model",
    )
    freeze: bool | None = option(
        Topic.BACKBONES,
        None,
        "run",
        "Train only the layers on top of the backbone.  [default: with --by or --embeddings]",
    )
    encoder_rate: Rate | None = option(
        Topic.BACKBONES,
        None,
        "run",
        "The peak rate of the pretrained layers.  [default: the others', but at most 2e-5 for a transformer]",
    )
    warm_up: Share | None = option(
        Topic.LEARNING,
        None,
        "run",
        "The share of the steps over which the rate rises.  [default: 0.05 for cosine, else none]",
    )
    weight_decay: Annotated[float, Ge(0), Le(10)] | None = option(
        Topic.REGULARISING, None, "run", "Shrink the weights at each step as AdamW does, such as by 0.05."
    )
    label_smoothing: Share | None = option(
        Topic.DECISIONS, None, "run", "The share of each label that is spread over all classes, such as 0.1."
    )
    mixup: Annotated[float, Ge(0), Le(100)] | None = option(
        Topic.REGULARISING, None, "run", "Blend pairs of images by shares from Beta(X, X), such as 0.2."
    )
    ema: Share | None = option(
        Topic.REGULARISING,
        None,
        "run",
        "Validate and save a running average of the weights with this decay, such as 0.999.",
    )
    dropout: Share | None = option(Topic.REGULARISING, None, "run", "The dropout rate.  [default: the model's]")
    seed: Seed = option(Topic.LEARNING, 0, "run", "Decides the first weights, the order and the augmentation.")
    fold: Annotated[int, Ge(0)] | None = option(
        Topic.MODEL,
        None,
        "run",
        "The fold to validate on. A pipeline without it trains every fold.  [default: the first]",
    )
    balance: bool | None = option(
        Topic.DECISIONS, None, "run", "Draw classes equally often.  [default: for masks only]"
    )
    augment: bool | None = option(
        Topic.REGULARISING,
        None,
        "run",
        "Vary the training images as suits their kind.  [default: unless a frozen encoder can run once]",
    )
    keep: Literal["last", "best"] | None = option(
        Topic.LEARNING,
        None,
        "run",
        "Save the last epoch, or the one of least validation loss.  [default: best with --patience, else last]",
    )
    patience: Count | None = option(
        Topic.LEARNING, None, "nothing", "Stop after this many epochs without a better validation loss."
    )
    loop: Literal["fit", "custom"] = option(
        Topic.DEVICES, "fit", "nothing", "Train with Keras's fit, or with a custom distributed loop in TensorFlow."
    )
    steps_per_execution: Count | None = option(
        Topic.DEVICES, None, "nothing", "How many steps each call to the device takes.  [default: 32 on a TPU, else 1]"
    )
    profile: bool = option(Topic.RUNNING, False, "nothing", "Capture a trace for xprof in the logs.")
    profile_steps: str = option(Topic.RUNNING, "10-20", "nothing", "The steps to trace.")
    checkpoint_seconds: Annotated[float, Ge(0)] = option(
        Topic.RUNNING, 300.0, "nothing", "The time between two checkpoints inside an epoch."
    )
    overwrite: bool = option(Topic.RUNNING, False, "nothing", "Start afresh, replacing the run in MODEL_DIR.")
    refresh: bool = option(Topic.RUNNING, False, "nothing", "Start afresh only if the data or options have changed.")

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or (self.keep is None and self.patience is not None)


@dataclass(frozen=True, kw_only=True)
class ExamOptions(DeviceOptions):
    """The flags of `train-exams`."""

    epochs: Count = option(Topic.LEARNING, 15, "run", "How many passes to make over the training exams.")
    length: Annotated[int, Gt(0), Le(4096)] = option(
        Topic.MODEL, 192, "run", "The steps that an exam is padded to. Longer exams pool neighbouring slices."
    )
    learning_rate: Rate = option(Topic.LEARNING, 3e-3, "run", "The peak learning rate.")
    seed: Seed = option(Topic.LEARNING, 0, "run", "Decides the first weights and the order.")
