"""Every option, declared once for the command line, the config file and the Python functions."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Gt(0)]
Side = Annotated[int, Gt(0), Le(16_384)]
Seed = Annotated[int, Ge(0), Lt(2**31)]


def option(default: Any, help: str, *, kinds: tuple[str, ...] = (), path: bool = False) -> Any:
    """`kinds` are the built-in kinds of data that use the option, if not all do."""
    return field(default=default, metadata={"help": help, "kinds": kinds, "path": path})


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The flags of `convert`, as a kind of data receives them."""

    shard_mb: Annotated[float, Gt(0), Le(10_000)] = option(100.0, "Compressed shard size, in 10^6 bytes.")
    validation: Annotated[float, Ge(0), Lt(1)] = option(0.2, "Share of labelled data to hold out; 0 for none.")
    folds: Annotated[int, Ge(2), Le(100)] | None = option(None, "Write this many folds instead.")
    seed: Seed = option(0, "Decides the splits and the order of records.")
    size: Side | None = option(None, "Resize images to SIZE x SIZE by area.", kinds=("dicom", "rsna", "images"))
    labels: str | None = option(
        None, "CSV or .xlsx table of labels.", kinds=("dicom", "rsna", "hubmap", "images"), path=True
    )
    label_column: str | None = option(None, "Column that holds the label.", kinds=("dicom", "images", "text"))
    id_column: str | None = option(None, "Column that names the file, UID or row.", kinds=("dicom", "images", "text"))
    group_column: str | None = option(
        None, "Column whose values never straddle splits.", kinds=("dicom", "images", "text")
    )
    text_column: str | None = option(None, "Column that holds the text.", kinds=("text",))
    tokenizer: str | None = option(
        None, "A hub name, a file, or fit.  [default: multilingual WordPiece]", kinds=("text",)
    )
    max_tokens: Annotated[int, Gt(0), Le(100_000)] = option(256, "Tokens kept of each text.", kinds=("text",))
    neighbors: Annotated[int, Ge(0), Le(16)] = option(
        0, "Add this many slices on each side as channels.", kinds=("rsna",)
    )
    negatives_per_positive: Annotated[float, Gt(0)] | None = option(
        None, "Thin the training split to this ratio.", kinds=("rsna",)
    )
    tile: Annotated[int, Ge(8), Le(4096)] = option(512, "Side of a tile, after downscaling.", kinds=("hubmap",))
    overlap: Annotated[int, Ge(0)] = option(0, "Pixels that neighbouring tiles share.", kinds=("hubmap",))
    downscale: Annotated[int, Ge(1), Le(256)] = option(1, "Shrink slides by this factor.", kinds=("hubmap",))
    tiles: Literal["tissue", "positive", "negative", "all"] = option(
        "tissue", "Which tiles to keep.", kinds=("hubmap",)
    )
    region: str | None = option(None, "Keep only tiles that touch this anatomy, such as Cortex.", kinds=("hubmap",))
    max_rejected: Annotated[float, Ge(0), Le(1)] = option(0.05, "Fail past this share of unusable inputs.")
    workers: Count | None = option(None, "Local worker processes.  [default: all cores]")
    overwrite: bool = option(False, "Replace the dataset in DEST.")
    refresh: bool = option(False, "Replace it only if inputs or options have changed.")
    dry_run: bool = option(False, "Sample the input and say what to expect; write nothing.")
    beam_options: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = option("auto", "Where the model runs.")
    tpu: str | None = option(None, "Name or grpc:// address of a remote TPU.  [default: this TPU VM]")
    shared_disk: bool = option(False, "The remote TPU's workers can open this machine's paths.")
    backend: Literal["tensorflow", "jax"] | None = option(None, "Keras backend.  [default: tensorflow]")
    replicas: Count | None = option(None, "Devices to use; on CPU, virtual devices.  [default: all]")
    precision: Literal["auto", "float32", "bfloat16", "mixed_bfloat16"] = option(
        "auto", "Type of the layers' arithmetic; auto is bfloat16 on TPU."
    )
    xla: bool | None = option(None, "Compile with XLA.  [default: on, but for TensorFlow on CPU]")
    import_module: str | None = option(None, "Module that registers the model's custom layers.")
    batch_size: Count | None = option(None, "Examples a step, over all replicas.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions):
    model: str | None = option(None, "A model's name, or module:function.  [default: suits the dataset]")
    epochs: Count = option(10, "Passes over the training data.")
    size: Side | None = option(None, "Side of the model's input.  [default: as stored]")
    window: str | None = option(None, "CT windows, one a channel: names or LEVEL/WIDTH, joined by commas.")
    learning_rate: Annotated[float, Gt(0), Le(10)] | None = option(None, "Peak rate.  [default: the model's]")
    schedule: Literal["constant", "cosine", "ramp"] | None = option(
        None, "How the rate changes.  [default: the model's]"
    )
    weights: str | None = option(None, "For a backbone: imagenet, none, or a file.  [default: imagenet]")
    freeze: bool = option(False, "Train only the layers on top of the backbone.")
    dropout: Annotated[float, Ge(0), Lt(1)] | None = option(None, "Dropout rate.  [default: the model's]")
    seed: Seed = option(0, "Decides the first weights, the order and the augmentation.")
    fold: Annotated[int, Ge(0)] | None = option(None, "Fold to validate on.  [default: 0]")
    balance: bool | None = option(None, "Draw classes equally often.  [default: for masks only]")
    augment: bool = option(True, "Vary the training images as suits their kind.")
    keep: Literal["last", "best"] | None = option(
        None, "Save the last epoch or the one of least validation loss.  [default: best with --patience]"
    )
    patience: Count | None = option(None, "Stop after this many epochs without a better validation loss.")
    loop: Literal["fit", "custom"] = option("fit", "Keras's fit, or TensorFlow's custom distributed loop.")
    steps_per_execution: Count = option(1, "Steps in one call to the device.")
    profile: bool = option(False, "Capture a trace for xprof in the logs.")
    profile_steps: str = option("10-20", "The steps to trace.")
    checkpoint_seconds: Annotated[float, Ge(0)] = option(300.0, "Time between checkpoints inside an epoch.")
    overwrite: bool = option(False, "Start afresh, replacing the run in MODEL_DIR.")
    refresh: bool = option(False, "Start afresh only if the data or options have changed.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(DeviceOptions):
    split: str | None = option(None, "Split to predict, or 'all'.  [default: test, else the held-out one]")
    kind: str | None = option(None, "For raw input: its kind.  [default: that of the training data]")
    flips: bool = option(False, "Average over the image's flips.")


@dataclass(frozen=True, kw_only=True)
class ExamOptions(DeviceOptions):
    epochs: Count = option(15, "Passes over the training exams.")
    length: Annotated[int, Gt(0), Le(4096)] = option(192, "Steps of an exam; longer exams pool neighbouring slices.")
    learning_rate: Annotated[float, Gt(0), Le(10)] = option(3e-3, "Peak rate.")
    seed: Seed = option(0, "Decides the first weights and the order.")
