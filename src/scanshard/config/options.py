"""Every option, declared once for the command line, the config file and the Python functions."""

from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Gt(0)]
Side = Annotated[int, Gt(0), Le(16_384)]
Seed = Annotated[int, Ge(0), Lt(2**31)]
TaskName = Literal["class", "multilabel", "regression", "mask", "none"]
Encoding = Literal["raw", "packed", "jpeg"]
UnitName = Literal["series", "study", "patient", "slide"]
# Work is redone when an option that affects it changes: a dataset's shards, a training run, or a model's outputs.
Affects = Literal["shards", "run", "outputs", "nothing"]

_TILED = ("hubmap", "slides")
_MASKED = ("dicom", "images", "volumes", "slides")
_LABELLED = (*_MASKED, "text")
_PICTURED = ("dicom", "rsna", *_TILED, "images", "volumes", "tfrecords")


@dataclass(frozen=True)
class Declaration:
    """What is known about an option besides its type and its default."""

    help: str = ""
    affects: Affects = "shards"
    kinds: tuple[str, ...] = ()  # the built-in kinds that use it, if not all do
    remembered: bool | tuple[str, ...] = False  # whether a model applies it to raw input, or which values it applies
    plans_only: bool = False  # whether it only chooses, labels or arranges items, and no built-in kind reads with it
    path: bool | Literal["or name", "folder", "or model"] = False
    is_flag: bool = True


def option(default: Any, affects: Affects, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(help, affects, **more)})


def declaration_of(option: Field[Any]) -> Declaration:
    """A plain field of a user's own kind is taken to shape its records."""
    return option.metadata.get("declaration") or Declaration(option.metadata.get("help", ""), remembered=True)


def affecting(options: Any, affects: Affects) -> dict[str, Any]:
    """The values of the options that affect one thing."""
    return {
        each.name: getattr(options, each.name) for each in fields(options) if declaration_of(each).affects == affects
    }


@dataclass(frozen=True)
class Hints:
    """How a model's training labels were read. New labels are read the same way, as far as their table allows."""

    task: str | None = None
    names: tuple[str, ...] = ()  # of the model's classes, labels or numbers
    label_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    channels: tuple[str, ...] = ()  # of the model's volumes
    slide: dict[str, Any] | None = None  # the model's `SlideForm`
    channel_titles: tuple[str, ...] = ()  # what the channels are, where that is known
    unit_depth: int = 0  # if each unit that the model pools was one folder: how many levels above its files


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The flags of `convert`, as a kind of data receives them. A kind's own options are fields of a subclass."""

    shard_mb: Annotated[float, Gt(0), Le(10_000)] = option(
        100.0, "shards", "Compressed shard size, in 10^6 bytes.", plans_only=True
    )
    validation: Annotated[float, Ge(0), Lt(1)] = option(
        0.2, "shards", "Share of labelled data to hold out; 0 for none.", plans_only=True
    )
    folds: Annotated[int, Ge(2), Le(100)] | None = option(
        None, "shards", "Write this many folds instead.", plans_only=True
    )
    seed: Seed = option(0, "shards", "Decides the splits and the order of records.", plans_only=True)
    size: Side | None = option(
        None, "shards", "Resize images to SIZE x SIZE by area.", kinds=("dicom", "rsna", "images"), remembered=True
    )
    encoding: Encoding | None = option(
        None,
        "shards",
        "How pixels are stored: packed is lossless, and jpeg is lossy.  [default: raw, or JPEG where the source is]",
        kinds=_PICTURED,
    )
    quality: Annotated[int, Ge(1), Le(100)] = option(
        90, "shards", "Of the JPEGs that --encoding jpeg makes.", kinds=_PICTURED
    )
    labels: str | None = option(
        None,
        "shards",
        "CSV or .xlsx table of labels.",
        kinds=(*_LABELLED, "rsna", "hubmap"),
        path=True,
        plans_only=True,
    )
    task: TaskName | None = option(
        None, "shards", "What is learnt from the labels.  [default: as the labels show]", plans_only=True
    )
    label_column: str | None = option(
        None, "shards", "Column that holds the label, or several joined by commas.", kinds=_LABELLED, plans_only=True
    )
    id_column: str | None = option(
        None,
        "shards",
        "Column that names the file, folder, UID or row, or several that do together.",
        kinds=_LABELLED,
        plans_only=True,
    )
    group_column: str | None = option(
        None, "shards", "Column whose values never straddle splits.", kinds=_LABELLED, plans_only=True
    )
    split_column: str | None = option(
        None, "shards", "Column that says train, val or test, or holds fold numbers.", kinds=_LABELLED, plans_only=True
    )
    masks: str | None = option(
        None,
        "shards",
        "Folder of masks, if the layout does not show it.",
        kinds=_MASKED,
        path="folder",
        plans_only=True,
    )
    classes: str | None = option(
        None,
        "shards",
        "The masks' classes to keep, in order, as in 'liver,kidney=left*+right*'.  [default: all]",
        kinds=_MASKED,
        plans_only=True,
        remembered=True,
    )
    rle: Literal["absolute", "relative"] | None = option(
        None,
        "shards",
        "Whether a run's start counts from the first pixel or from the run before.  [default: the one that fits]",
        kinds=("dicom", "images"),
        plans_only=True,
    )
    spacing: str | None = option(
        None,
        "shards",
        "Millimetres between stored voxels: MM, X,Y,Z or native.  [default: the training cases' median]",
        kinds=("volumes",),
        plans_only=True,
    )
    where: str | None = option(
        None,
        "shards",
        "Keep files whose header fits, as in 'Modality=MR,SeriesDescription~t2'.",
        kinds=("dicom", "volumes"),
        plans_only=True,
        remembered=True,
    )
    text_column: str | None = option(None, "shards", "Column that holds the text.", kinds=("text",), remembered=True)
    tokenizer: str | None = option(
        None,
        "shards",
        "A hub name, a file, or fit.  [default: multilingual WordPiece]",
        kinds=("text",),
        path="or name",
        plans_only=True,  # the tokenizer itself reaches `read` as an attachment
    )
    max_tokens: Annotated[int, Gt(0), Le(100_000)] = option(
        256, "shards", "Tokens kept of each text.", kinds=("text",), remembered=True
    )
    neighbors: Annotated[int, Ge(0), Le(16)] = option(
        0, "shards", "Add this many slices on each side as channels.", kinds=("rsna",), remembered=True
    )
    negatives_per_positive: Annotated[float, Gt(0)] | None = option(
        None, "shards", "Thin the training split to this ratio.", kinds=("rsna",), plans_only=True
    )
    mpp: Annotated[float, Gt(0), Le(1000)] | None = option(
        None,
        "shards",
        "Microns a pixel of the tiles.  [default: the coarser slides']",
        kinds=("slides",),
        plans_only=True,
    )
    slide_mpp: Annotated[float, Gt(0), Le(1000)] | None = option(
        None, "shards", "Microns a pixel of the slides that do not say.", kinds=("slides",), plans_only=True
    )
    unannotated: Literal["background", "ignore"] = option(
        "background", "shards", "What tissue outside every annotation is.", kinds=("slides",), remembered=True
    )
    tile: Annotated[int, Ge(8), Le(4096)] = option(
        512, "shards", "Side of a tile, after downscaling.", kinds=_TILED, remembered=True
    )
    overlap: Annotated[int, Ge(0)] = option(
        0, "shards", "Pixels that neighbouring tiles share.", kinds=_TILED, remembered=True
    )
    downscale: Annotated[int, Ge(1), Le(256)] = option(
        1, "shards", "Shrink slides by this factor.", kinds=_TILED, remembered=True
    )
    tiles: Literal["tissue", "positive", "negative", "all"] = option(
        "tissue", "shards", "Which tiles to keep.", kinds=_TILED, remembered=("all",)
    )
    region: str | None = option(
        None, "shards", "Keep only tiles that touch this anatomy, such as Cortex.", kinds=_TILED, remembered=True
    )
    max_rejected: Annotated[float, Ge(0), Le(1)] = option(0.05, "nothing", "Fail past this share of unusable inputs.")
    workers: Count | None = option(None, "nothing", "Local worker processes.  [default: all cores]")
    overwrite: bool = option(False, "nothing", "Convert everything again, replacing the dataset in DEST.")
    refresh: bool = option(False, "nothing", "Bring it up to date, reading only the inputs that have changed.")
    dry_run: bool = option(False, "nothing", "Sample the input and say what to expect; write nothing.")
    beam_options: tuple[str, ...] = option((), "nothing", "Options for Beam.", is_flag=False)
    beam_above_gb: Annotated[float, Ge(0)] = option(
        0.0, "nothing", "Use the options for Beam only for a larger source.", is_flag=False
    )
    hints: Hints | None = option(None, "nothing", "Set by `predict` and `score`.", is_flag=False)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where and how a model runs."""

    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = option("auto", "nothing", "Where the model runs.")
    tpu: str | None = option(None, "nothing", "Name or grpc:// address of a remote TPU.  [default: this TPU VM]")
    shared_disk: bool = option(False, "nothing", "The remote TPU's workers can open this machine's paths.")
    backend: Literal["tensorflow", "jax"] | None = option(None, "nothing", "Keras backend.  [default: tensorflow]")
    replicas: Count | None = option(None, "nothing", "Devices to use; on CPU, virtual devices.  [default: all]")
    precision: Literal["auto", "float32", "bfloat16", "mixed_bfloat16"] = option(
        "auto", "nothing", "Type of the layers' arithmetic; auto is bfloat16 on TPU."
    )
    xla: bool | None = option(None, "nothing", "Compile with XLA.  [default: on, but for TensorFlow on CPU]")
    import_module: str | None = option(None, "nothing", "Module that registers the model's custom layers.")
    batch_size: Count | None = option(None, "nothing", "Examples a step, over all replicas.")

    def on_devices(self) -> dict[str, Any]:
        """These options alone, for a later stage that runs where this one does."""
        return {each.name: getattr(self, each.name) for each in fields(DeviceOptions)}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions):
    """The flags of `train`."""

    model: str | None = option(
        None,
        "run",
        "A model's name, hf://OWNER/MODEL, a transformer's folder, or module:function.  [default: suits the dataset]",
        path="or model",
    )
    by: UnitName | None = option(None, "nothing", "Also learn one answer for each such unit, by attention pooling.")
    embeddings: str | None = option(
        None, "nothing", "A folder from `embed`, so that the frozen encoder need not run.", path="folder"
    )
    epochs: Count = option(10, "nothing", "Passes over the training data.")
    size: Side | None = option(None, "run", "Side of the model's input.  [default: as stored]")
    patch: str | None = option(
        None,
        "run",
        "For volumes: the voxels that the model sees at once, N or X,Y,Z.  [default: suits data and device]",
    )
    normalize: Literal["dataset", "case"] | None = option(
        None, "run", "For volumes: whose intensities set the scale.  [default: dataset for CT, else case]"
    )
    window: str | None = option(None, "run", "CT windows, one a channel: names or LEVEL/WIDTH, joined by commas.")
    learning_rate: Annotated[float, Gt(0), Le(10)] | None = option(None, "run", "Peak rate.  [default: the model's]")
    schedule: Literal["constant", "cosine", "ramp"] | None = option(
        None, "run", "How the rate changes.  [default: the model's]"
    )
    weights: str | None = option(
        None, "run", "For a backbone: imagenet, none, a file, or a copy of its hub folder.", path="or model"
    )
    freeze: bool | None = option(
        None, "run", "Train only the layers on top of the backbone.  [default: with --by or --embeddings]"
    )
    encoder_rate: Annotated[float, Gt(0), Le(10)] | None = option(
        None, "run", "Peak rate of the pretrained layers.  [default: the same, but at most 2e-5 for a transformer]"
    )
    warm_up: Annotated[float, Ge(0), Lt(1)] | None = option(
        None, "run", "Share of the steps over which the rate rises.  [default: 0.05 for cosine, else none]"
    )
    weight_decay: Annotated[float, Ge(0), Le(10)] | None = option(None, "run", "As AdamW has it, such as 0.05.")
    label_smoothing: Annotated[float, Ge(0), Lt(1)] | None = option(
        None, "run", "Share of each label that is spread over all classes, such as 0.1."
    )
    mixup: Annotated[float, Ge(0), Le(100)] | None = option(
        None, "run", "Blend pairs of images by shares from Beta(X, X), such as 0.2."
    )
    ema: Annotated[float, Ge(0), Lt(1)] | None = option(
        None, "run", "Validate and save a running average of the weights with this decay, such as 0.999."
    )
    dropout: Annotated[float, Ge(0), Lt(1)] | None = option(None, "run", "Dropout rate.  [default: the model's]")
    seed: Seed = option(0, "run", "Decides the first weights, the order and the augmentation.")
    fold: Annotated[int, Ge(0)] | None = option(None, "run", "Fold to validate on.  [default: 0]")
    balance: bool | None = option(None, "run", "Draw classes equally often.  [default: for masks only]")
    augment: bool | None = option(
        None, "run", "Vary the training images as suits their kind.  [default: unless a frozen encoder can run once]"
    )
    keep: Literal["last", "best"] | None = option(
        None, "run", "Save the last epoch or the one of least validation loss.  [default: best with --patience]"
    )
    patience: Count | None = option(None, "nothing", "Stop after this many epochs without a better validation loss.")
    loop: Literal["fit", "custom"] = option("fit", "nothing", "Keras's fit, or TensorFlow's custom distributed loop.")
    steps_per_execution: Count | None = option(
        None, "nothing", "Steps in one call to the device.  [default: 32 on a TPU, else 1]"
    )
    profile: bool = option(False, "nothing", "Capture a trace for xprof in the logs.")
    profile_steps: str = option("10-20", "nothing", "The steps to trace.")
    checkpoint_seconds: Annotated[float, Ge(0)] = option(300.0, "nothing", "Time between checkpoints inside an epoch.")
    overwrite: bool = option(False, "nothing", "Start afresh, replacing the run in MODEL_DIR.")
    refresh: bool = option(False, "nothing", "Start afresh only if the data or options have changed.")

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or (self.keep is None and self.patience is not None)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(DeviceOptions):
    """The flags of `predict`."""

    stage: Literal["all", "outputs", "results"] = option(
        "all", "nothing", "Only run the model, or only write the results from its outputs, which needs no accelerator."
    )
    split: str | None = option(None, "nothing", "Split to predict, or 'all'.  [default: test, else the held-out one]")
    kind: str | None = option(None, "nothing", "For raw input: its kind.  [default: that of the training data]")
    flips: bool = option(False, "outputs", "Average over the flips that keep the label true.")
    by: UnitName | None = option(
        None, "nothing", "Also give a result and metrics for each such unit.  [default: as in training]"
    )
    explain: bool = option(False, "nothing", "Show heat maps of the most wrong and most right images.")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = option(
        None, "nothing", "Probability from which a finding counts.  [default: chosen on the validation data]"
    )
    min_size: Annotated[float, Gt(0)] | None = option(
        None, "nothing", "For masks on slides: drop smaller objects, in square microns."
    )
    positive: str | None = option(None, "nothing", "Of two classes, the one that sensitivity is about.")
    labels: str | None = option(None, "nothing", "For raw input: a table of labels to score against.", path=True)
    masks: str | None = option(None, "nothing", "For raw input: a folder of masks to score against.", path="folder")
    label_column: str | None = option(None, "nothing", "For raw input: its labels.  [default: as in training]")
    id_column: str | None = option(None, "nothing", "For raw input: the column that names each file.")
    group_column: str | None = option(None, "nothing", "For raw input: the column that names each patient.")
    where: str | None = option(None, "nothing", "For raw DICOM: the files to keep, or all.  [default: as in training]")
    slide_mpp: Annotated[float, Gt(0), Le(1000)] | None = option(
        None, "nothing", "For raw slides: microns a pixel of those that do not say."
    )


RAW_OPTIONS = ("labels", "masks", "label_column", "id_column", "group_column", "where", "slide_mpp")  # of `predict`


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(DeviceOptions):
    """The flags of `embed`."""

    split: str = option("all", "nothing", "Split to embed.")
    size: Side | None = option(None, "outputs", "For a backbone: side of its input.  [default: its own, or 224]")
    window: str | None = option(None, "outputs", "For a backbone: CT windows, as for `train`.")
    weights: str | None = option(None, "outputs", "For a backbone: as for `train`.", path="or model")
    kind: str | None = option(None, "nothing", "For raw input: its kind.  [default: the model's, or recognised]")
    labels: str | None = option(None, "nothing", "For raw input: a table of labels to put beside them.", path=True)
    label_column: str | None = option(None, "nothing", "For raw input: the column of its labels.")
    id_column: str | None = option(None, "nothing", "For raw input: the column that names each file or text.")
    group_column: str | None = option(None, "nothing", "For raw input: the column that names each patient.")
    where: str | None = option(None, "nothing", "For raw DICOM: the files to keep.")
    slide_mpp: Annotated[float, Gt(0), Le(1000)] | None = option(
        None, "nothing", "For raw slides: microns a pixel of those that do not say."
    )
    mpp: Annotated[float, Gt(0), Le(1000)] | None = option(
        None, "nothing", "For raw slides and a backbone: microns a pixel of the tiles."
    )
    tile: Annotated[int, Ge(8), Le(4096)] | None = option(
        None, "nothing", "For raw slides and a backbone: side of a tile.  [default: that of its input]"
    )
    text_column: str | None = option(None, "nothing", "For raw text and a backbone: the column that holds it.")
    max_tokens: Annotated[int, Gt(0), Le(100_000)] | None = option(
        None, "nothing", "For raw text and a backbone: tokens kept of each.  [default: 256]"
    )
    overwrite: bool = option(False, "nothing", "Embed everything again, replacing the embeddings in OUT.")
    refresh: bool = option(False, "nothing", "Start afresh only if the data, the model or the options have changed.")


@dataclass(frozen=True, kw_only=True)
class EmbedStep(EmbedOptions):
    """The `embed` section of a config."""

    model: str | None = option(None, "outputs", "A backbone.  [default: the pipeline's model]", path="or model")


CUTTING_OPTIONS = ("mpp", "tile", "text_column", "max_tokens")  # of `embed`; a trained model remembers its own


@dataclass(frozen=True, kw_only=True)
class ExamOptions(DeviceOptions):
    """The flags of `train-exams`."""

    epochs: Count = option(15, "run", "Passes over the training exams.")
    length: Annotated[int, Gt(0), Le(4096)] = option(
        192, "run", "Steps of an exam; longer exams pool neighbouring slices."
    )
    learning_rate: Annotated[float, Gt(0), Le(10)] = option(3e-3, "run", "Peak rate.")
    seed: Seed = option(0, "run", "Decides the first weights and the order.")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """The flags of `score`."""

    partial: bool = option(False, "nothing", "The submission may leave some out.")
    task: Literal["class", "multilabel", "regression"] | None = option(
        None, "nothing", "What was predicted.  [default: as the two tables show]"
    )
    label_column: str | None = option(None, "nothing", "Column of the truth that holds the label, or several.")
    id_column: str | None = option(None, "nothing", "Column of the truth that names each record, or several.")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = option(
        None, "nothing", "Probability from which a finding counts.  [default: 0.5]"
    )
    positive: str | None = option(None, "nothing", "Of two classes, the one that sensitivity is about.")
