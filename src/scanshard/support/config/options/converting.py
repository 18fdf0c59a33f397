"""The options of `convert`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from scanshard.support.config.options.declaration import Count, Microns, Seed, Share, Side, Topic, option

TaskName = Literal["class", "multilabel", "regression", "mask", "none"]
Encoding = Literal["raw", "packed", "jpeg"]

TABLE_ENCODING_HELP = "The encoding of the tables, such as cp1252.  [default: detected]"
_TILED = ("hubmap", "slides")
_MASKED = ("dicom", "images", "volumes", "slides")
_LABELLED = (*_MASKED, "text")
_PICTURED = ("dicom", "rsna", *_TILED, "images", "volumes", "tfrecords")


@dataclass(frozen=True)
class Hints:
    """Says how a model's training labels were read, so that new labels can be read the same way."""

    task: str | None = None
    names: tuple[str, ...] = ()  # of the model's classes, labels or numbers
    label_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    channels: tuple[str, ...] = ()  # of the model's volumes
    slide: dict[str, Any] | None = None  # the model's `SlideForm`
    channel_titles: tuple[str, ...] = ()  # what the channels are, where that is known
    unit_depth: int = 0


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The flags of `convert`, as a kind of data receives them. A kind's own options are fields of a subclass."""

    shard_mb: Annotated[float, Gt(0), Le(10_000)] = option(
        Topic.RUNNING, 100.0, "shards", "The size of a compressed shard, in millions of bytes.", plans_only=True
    )
    validation: Share = option(
        Topic.SPLITS, 0.2, "shards", "The share of the labelled data to hold out, or 0 for none.", plans_only=True
    )
    test: Share = option(
        Topic.SPLITS, 0.0, "shards", "The share of the labelled data to set aside as a test split.", plans_only=True
    )
    folds: Annotated[int, Ge(2), Le(100)] | None = option(
        Topic.SPLITS,
        None,
        "shards",
        "Divide the labelled data into this many folds, in place of train and validation.",
        plans_only=True,
    )
    seed: Seed = option(Topic.SPLITS, 0, "shards", "Decides the splits and the order of records.", plans_only=True)
    size: Side | None = option(
        Topic.PIXELS,
        None,
        "shards",
        "Resize each image to N x N pixels, by area.",
        kinds=("dicom", "rsna", "images"),
        remembered=True,
    )
    encoding: Encoding | None = option(
        Topic.PIXELS,
        None,
        "shards",
        "How pixels are stored: packed is lossless, and jpeg is lossy.  [default: raw, or JPEG where the source is]",
        kinds=_PICTURED,
    )
    quality: Annotated[int, Ge(1), Le(100)] = option(
        Topic.PIXELS, 90, "shards", "The quality of the JPEGs that --encoding jpeg makes.", kinds=_PICTURED
    )
    cases: str | None = option(
        Topic.LABELS,
        None,
        "shards",
        "A case table, as `scanshard cases` writes it. Exactly its rows are converted.",
        kinds=(*_MASKED, "rsna", "hubmap"),
        path=True,
        plans_only=True,
    )
    labels: str | None = option(
        Topic.LABELS,
        None,
        "shards",
        "A CSV or .xlsx table of labels.",
        kinds=(*_LABELLED, "rsna", "hubmap"),
        path=True,
        plans_only=True,
    )
    task: TaskName | None = option(
        Topic.LABELS, None, "shards", "What is learnt from the labels.  [default: as the labels show]", plans_only=True
    )
    label_column: str | None = option(
        Topic.LABELS,
        None,
        "shards",
        "The column that holds the label, or several joined by commas.",
        kinds=_LABELLED,
        plans_only=True,
    )
    id_column: str | None = option(
        Topic.LABELS,
        None,
        "shards",
        "The column that names each file, folder, UID or row, or several that do so together.",
        kinds=_LABELLED,
        plans_only=True,
    )
    table_encoding: str | None = option(
        Topic.LABELS, None, "shards", TABLE_ENCODING_HELP, kinds=(*_LABELLED, "rsna", "hubmap"), plans_only=True
    )
    group_column: str | None = option(
        Topic.SPLITS,
        None,
        "shards",
        "Records that share a value in this column, such as a site's, stay in one split.",
        kinds=_LABELLED,
        plans_only=True,
    )
    split_column: str | None = option(
        Topic.SPLITS,
        None,
        "shards",
        "The column that says train, val or test, or holds fold numbers; or none.  [default: one that does]",
        kinds=_LABELLED,
        plans_only=True,
    )
    masks: str | None = option(
        Topic.MASKS,
        None,
        "shards",
        "The folder of the masks, if the layout does not show it.",
        kinds=_MASKED,
        path="folder",
        plans_only=True,
    )
    classes: str | None = option(
        Topic.MASKS,
        None,
        "shards",
        "The masks' classes to keep, in order, as in 'liver,kidney=left*+right*'.  [default: all]",
        kinds=_MASKED,
        plans_only=True,
        remembered=True,
    )
    rle: Literal["absolute", "relative"] | None = option(
        Topic.MASKS,
        None,
        "shards",
        "Whether a run's start counts from the first pixel or from the run before.  [default: the one that fits]",
        kinds=("dicom", "images"),
        plans_only=True,
    )
    spacing: str | None = option(
        Topic.VOLUMES,
        None,
        "shards",
        "Millimetres between stored voxels: MM, X,Y,Z or native.  [default: the training cases' median]",
        kinds=("volumes",),
        plans_only=True,
    )
    where: str | None = option(
        Topic.DICOM,
        None,
        "shards",
        "Keep only the files whose header fits, as in 'Modality=MR,SeriesDescription~t2'.",
        kinds=("dicom", "volumes"),
        plans_only=True,
        remembered=True,
    )
    text_column: str | None = option(
        Topic.TEXT, None, "shards", "The column that holds the text.", kinds=("text",), remembered=True
    )
    tokenizer: str | None = option(
        Topic.TEXT,
        None,
        "shards",
        "A name on the Hugging Face Hub, a file, or fit to learn one.  [default: multilingual WordPiece]",
        kinds=("text",),
        path="or name",
        plans_only=True,  # the tokenizer itself reaches `read` as an attachment
    )
    max_tokens: Annotated[int, Gt(0), Le(100_000)] = option(
        Topic.TEXT, 256, "shards", "How many tokens of each text are kept.", kinds=("text",), remembered=True
    )
    neighbors: Annotated[int, Ge(0), Le(16)] = option(
        Topic.RSNA, 0, "shards", "Add this many slices on each side as channels.", kinds=("rsna",), remembered=True
    )
    negatives_per_positive: Annotated[float, Gt(0)] | None = option(
        Topic.RSNA,
        None,
        "shards",
        "Leave out negative training slices until this many remain for each positive.",
        kinds=("rsna",),
        plans_only=True,
    )
    mpp: Microns | None = option(
        Topic.SLIDES,
        None,
        "shards",
        "The scale of the tiles, in microns a pixel.  [default: that of the coarser slides]",
        kinds=("slides",),
        plans_only=True,
    )
    slide_mpp: Microns | None = option(
        Topic.SLIDES,
        None,
        "shards",
        "The scale of the slides that do not state theirs, in microns a pixel.",
        kinds=("slides",),
        plans_only=True,
    )
    unannotated: Literal["background", "ignore"] = option(
        Topic.SLIDES,
        "background",
        "shards",
        "Whether tissue outside every annotation is learnt as background, or is ignored.",
        kinds=("slides",),
        remembered=True,
    )
    tile: Annotated[int, Ge(8), Le(4096)] = option(
        Topic.SLIDES,
        512,
        "shards",
        "The side of a tile in pixels, after any downscaling.",
        kinds=_TILED,
        remembered=True,
    )
    overlap: Annotated[int, Ge(0)] = option(
        Topic.SLIDES, 0, "shards", "How many pixels neighbouring tiles share.", kinds=_TILED, remembered=True
    )
    downscale: Annotated[int, Ge(1), Le(256)] = option(
        Topic.SLIDES, 1, "shards", "Shrink slides by this factor.", kinds=_TILED, remembered=True
    )
    tiles: Literal["tissue", "positive", "negative", "all"] = option(
        Topic.SLIDES,
        "tissue",
        "shards",
        "Keep the tiles that have tissue, those with or without a mask, or all.",
        kinds=_TILED,
        remembered=("all",),
    )
    region: str | None = option(
        Topic.SLIDES,
        None,
        "shards",
        "Keep only tiles that touch this anatomy, such as Cortex.",
        kinds=_TILED,
        remembered=True,
    )
    max_rejected: Annotated[float, Ge(0), Le(1)] = option(
        Topic.RUNNING, 0.05, "nothing", "Fail if more than this share of the inputs is unusable."
    )
    workers: Count | None = option(
        Topic.RUNNING,
        None,
        "nothing",
        "How many worker processes to start on this machine.  [default: one for each core]",
    )
    overwrite: bool = option(
        Topic.RUNNING, False, "nothing", "Convert everything again, replacing the dataset in DEST."
    )
    refresh: bool = option(
        Topic.RUNNING, False, "nothing", "Bring the dataset up to date, reading only the inputs that have changed."
    )
    dry_run: bool = option(
        Topic.RUNNING, False, "nothing", "Convert a sample and say what to expect, without writing anything."
    )
    beam_options: tuple[str, ...] = option(
        Topic.RUNNING, (), "nothing", "A list of options for Beam. On the command line they follow `--`.", is_flag=False
    )
    beam_above_gb: Annotated[float, Ge(0)] = option(
        Topic.RUNNING,
        0.0,
        "nothing",
        "Use the options for Beam only if the source has more gigabytes than this.",
        is_flag=False,
    )
    case_table: str | None = option(
        Topic.RUNNING, None, "nothing", "Where `run` keeps the case table that it used.", is_flag=False, path=True
    )
    hints: Hints | None = option(Topic.RUNNING, None, "nothing", "Set by `predict` and `score`.", is_flag=False)
