"""The options of `predict`, `embed` and `score`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt

from scanshard.support.config.options.converting import TABLE_ENCODING_HELP
from scanshard.support.config.options.declaration import Microns, Side, Topic, UnitName, option
from scanshard.support.config.options.training import DeviceOptions

RAW_OPTIONS = (  # of `predict`
    "cases",
    "labels",
    "masks",
    "label_column",
    "id_column",
    "group_column",
    "table_encoding",
    "where",
    "slide_mpp",
)
CUTTING_OPTIONS = ("mpp", "tile", "text_column", "max_tokens")  # of `embed`; a trained model remembers its own


@dataclass(frozen=True, kw_only=True)
class PredictOptions(DeviceOptions):
    """The flags of `predict`."""

    stage: Literal["all", "outputs", "results"] = option(
        Topic.RUNNING,
        "all",
        "nothing",
        "Only run the model, or only write the results from its outputs, which needs no accelerator.",
    )
    split: str | None = option(
        Topic.RESULTS, None, "nothing", "The split to predict, or all.  [default: test, else the held-out one]"
    )
    kind: str | None = option(Topic.RAW, None, "nothing", "The kind of data.  [default: that of the training data]")
    flips: bool = option(Topic.RESULTS, False, "outputs", "Average over the flips that keep the label true.")
    by: UnitName | None = option(
        Topic.RESULTS, None, "results", "Also give a result and metrics for each such unit.  [default: as in training]"
    )
    task: str | None = option(Topic.RESULTS, None, "results", "Your own metrics, as module:class.")
    explain: bool = option(Topic.RESULTS, False, "results", "Show heat maps of the most wrong and most right images.")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = option(
        Topic.DECISIONS,
        None,
        "results",
        "The probability from which a finding counts.  [default: chosen on the validation data]",
    )
    min_size: Annotated[float, Gt(0)] | None = option(
        Topic.SLIDES, None, "results", "Drop predicted objects that are smaller than this many square microns."
    )
    positive: str | None = option(
        Topic.DECISIONS, None, "results", "Of two classes, the one that sensitivity is about."
    )
    cases: str | None = option(Topic.RAW, None, "nothing", "A case table, whose rows are predicted.", path=True)
    table_encoding: str | None = option(Topic.RAW, None, "nothing", TABLE_ENCODING_HELP)
    labels: str | None = option(Topic.RAW, None, "nothing", "A table of labels to score against.", path=True)
    masks: str | None = option(Topic.RAW, None, "nothing", "A folder of masks to score against.", path="folder")
    label_column: str | None = option(
        Topic.RAW, None, "nothing", "The column that holds the label, or several.  [default: as in training]"
    )
    id_column: str | None = option(Topic.RAW, None, "nothing", "The column that names each file.")
    group_column: str | None = option(Topic.RAW, None, "nothing", "The column that names each patient.")
    where: str | None = option(
        Topic.RAW, None, "nothing", "A rule for the DICOM files to keep, or all.  [default: as in training]"
    )
    slide_mpp: Microns | None = option(
        Topic.RAW, None, "nothing", "The scale of the slides that do not state theirs, in microns a pixel."
    )


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(DeviceOptions):
    """The flags of `embed`."""

    split: str = option(Topic.RESULTS, "all", "nothing", "The split to embed.")
    size: Side | None = option(
        Topic.BACKBONES, None, "outputs", "The side of the backbone's input, in pixels.  [default: its own, or 224]"
    )
    window: str | None = option(Topic.BACKBONES, None, "outputs", "The CT windows, as for `train`.")
    weights: str | None = option(
        Topic.BACKBONES, None, "outputs", "The backbone's weights, as for `train`.", path="or model"
    )
    kind: str | None = option(Topic.RAW, None, "nothing", "The kind of data.  [default: the model's, or recognised]")
    cases: str | None = option(Topic.RAW, None, "nothing", "A case table, whose rows are embedded.", path=True)
    table_encoding: str | None = option(Topic.RAW, None, "nothing", TABLE_ENCODING_HELP)
    labels: str | None = option(Topic.RAW, None, "nothing", "A table of labels to put beside the vectors.", path=True)
    label_column: str | None = option(Topic.RAW, None, "nothing", "The column that holds the label, or several.")
    id_column: str | None = option(Topic.RAW, None, "nothing", "The column that names each file or text.")
    group_column: str | None = option(Topic.RAW, None, "nothing", "The column that names each patient.")
    where: str | None = option(Topic.RAW, None, "nothing", "A rule for the DICOM files to keep.")
    slide_mpp: Microns | None = option(
        Topic.RAW, None, "nothing", "The scale of the slides that do not state theirs, in microns a pixel."
    )
    mpp: Microns | None = option(
        Topic.RAW, None, "nothing", "The scale of the tiles for a backbone, in microns a pixel."
    )
    tile: Annotated[int, Ge(8), Le(4096)] | None = option(
        Topic.RAW, None, "nothing", "The side of a tile for a backbone.  [default: that of its input]"
    )
    text_column: str | None = option(Topic.RAW, None, "nothing", "The column that holds the text for a backbone.")
    max_tokens: Annotated[int, Gt(0), Le(100_000)] | None = option(
        Topic.RAW, None, "nothing", "How many tokens of each text a backbone reads.  [default: 256]"
    )
    overwrite: bool = option(
        Topic.RUNNING, False, "nothing", "Embed everything again, replacing the embeddings in OUT."
    )
    refresh: bool = option(
        Topic.RUNNING, False, "nothing", "Start afresh only if the data, the model or the options have changed."
    )


@dataclass(frozen=True, kw_only=True)
class EmbedStep(EmbedOptions):
    """The `embed` section of a config."""

    model: str | None = option(
        Topic.MODEL, None, "outputs", "A pretrained backbone.  [default: the pipeline's model]", path="or model"
    )


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """The flags of `score`."""

    partial: bool = option(
        Topic.RESULTS, False, "nothing", "The submission may cover only a part of the truth, such as one split."
    )
    task: Literal["class", "multilabel", "regression"] | None = option(
        Topic.LABELS, None, "nothing", "What was predicted.  [default: as the two tables show]"
    )
    label_column: str | None = option(
        Topic.LABELS, None, "nothing", "The column of the truth that holds the label, or several."
    )
    id_column: str | None = option(
        Topic.LABELS, None, "nothing", "The column of the truth that names each record, or several."
    )
    table_encoding: str | None = option(Topic.LABELS, None, "nothing", "The truth's encoding.  [default: detected]")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = option(
        Topic.DECISIONS, None, "nothing", "The probability from which a finding counts.  [default: 0.5]"
    )
    positive: str | None = option(
        Topic.DECISIONS, None, "nothing", "Of two classes, the one that sensitivity is about."
    )
