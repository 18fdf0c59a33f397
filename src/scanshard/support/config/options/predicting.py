"""The options of `predict`, `embed`, `serve` and `score`."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from scanshard.support.config.options.converting import TABLE_ENCODING_HELP
from scanshard.support.config.options.declaration import Count, Microns, Side, Topic, UnitName, options_of
from scanshard.support.config.options.training import DeviceOptions

CUTTING_OPTIONS = ("mpp", "tile", "text_column", "max_tokens")  # of `embed`; a trained model remembers its own
ANSWER_OPTIONS = ("flips", "by", "threshold", "positive", "min_size", "task")  # of `predict`, which change a score


_raw = options_of(Topic.RAW)
_results = options_of(Topic.RESULTS)
_decisions = options_of(Topic.DECISIONS)
_slides = options_of(Topic.SLIDES, "results")
_backbones = options_of(Topic.BACKBONES, "outputs")
_model = options_of(Topic.MODEL, "outputs")
_server = options_of(Topic.SERVER)
_labels = options_of(Topic.LABELS)
_running = options_of(Topic.RUNNING)


@dataclass(frozen=True, kw_only=True)
class RawOptions(DeviceOptions):
    """How a command that runs a model reads raw files."""

    kind: str | None = _raw("The kind of data.  [default: the model's, or recognised]")
    cases: str | None = _raw("A case table. Exactly its rows are read.", path=True)
    table_encoding: str | None = _raw(TABLE_ENCODING_HELP)
    labels: str | None = _raw("A table of the true labels.", path=True)
    label_column: str | None = _raw("The column that holds the label, or several.  [default: as in training]")
    id_column: str | None = _raw("The column that names each file or text.")
    group_column: str | None = _raw("The column that names each patient.")
    where: str | None = _raw("A rule for the DICOM files to keep, or all.  [default: as in training]")
    slide_mpp: Microns | None = _raw("The scale of the slides that do not state theirs, in microns a pixel.")


RAW_OPTIONS = ("masks", *(name for name in RawOptions.__annotations__ if name != "kind"))  # that go to the source


@dataclass(frozen=True, kw_only=True)
class PredictOptions(RawOptions):
    """The flags of `predict`."""

    stage: Literal["all", "outputs", "results"] = _running(
        "Only run the model, or only write the results from its outputs, which needs no accelerator.", "all"
    )
    split: str | None = _results("The split to predict, or all.  [default: test and the folds, else validation]")
    embeddings: str | None = _backbones(
        "A folder that `embed` wrote for this dataset, so that the frozen encoder need not run.",
        path="folder",
        affects="nothing",
    )
    flips: bool = _results("Average over the flips that keep the label true.", False, affects="outputs")
    by: UnitName | None = _results(
        "Also give a result and metrics for each such unit.  [default: the one that has the label]", affects="results"
    )
    task: str | None = _results("Your own metrics, as module:class.", affects="results")
    explain: bool = _results("Show heat maps of the most wrong and most right images.", False, affects="results")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = _decisions(
        "The probability from which a finding counts.  [default: its prevalence in training]", affects="results"
    )
    min_size: Annotated[float, Gt(0)] | None = _slides(
        "Drop predicted objects that are smaller than this many square microns."
    )
    positive: str | None = _decisions("Of two classes, the one that sensitivity is about.", affects="results")
    masks: str | None = _raw("A folder of masks to score against.", path="folder")
    convert: str | None = _raw("Options of `convert` as a JSON object, which override those that the model remembers.")
    case_table: str | None = _running("Where `run` keeps the case table of raw input.", is_flag=False, path=True)
    new_patients: bool = _results(
        "These are other people than the model was trained on, whatever their ids.",
        False,
        affects="outputs",
    )
    any_input: bool = _results("Also predict input that is unlike the training data.", False, affects="results")
    max_rejected: Annotated[float, Ge(0), Le(1)] = _running(
        "Fail if more than this share of the inputs is unusable.", 0.05
    )


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(RawOptions):
    """The flags of `embed`."""

    split: str = _results("The split to embed.", "all")
    size: Side | None = _backbones("The side of the backbone's input, in pixels.  [default: its own, or 224]")
    window: str | None = _backbones("The CT windows, as for `train`.")
    weights: str | None = _backbones("The backbone's weights, as for `train`.", path="or model")
    mpp: Microns | None = _raw("The scale of the tiles for a backbone, in microns a pixel.")
    tile: Annotated[int, Ge(8), Le(4096)] | None = _raw(
        "The side of a tile for a backbone.  [default: that of its input]"
    )
    text_column: str | None = _raw("The column that holds the text for a backbone.")
    max_tokens: Annotated[int, Gt(0), Le(100_000)] | None = _raw(
        "How many tokens of each text a backbone reads.  [default: 256]"
    )
    overwrite: bool = _running("Embed everything again, replacing the embeddings in OUT.", False)
    refresh: bool = _running("Start afresh only if the data, the model or the options have changed.", False)


@dataclass(frozen=True, kw_only=True)
class EmbedStep(EmbedOptions):
    """The `embed` section of a config."""

    model: str | None = _model("A pretrained backbone.  [default: the pipeline's model]", path="or model")


def _as_in_predict(name: str) -> Any:
    (own,) = (each for each in fields(PredictOptions) if each.name == name)
    return field(default=own.default, metadata=own.metadata)


@dataclass(frozen=True, kw_only=True)
class ServeOptions(DeviceOptions):
    """The flags of `serve`."""

    host: str = _server("The address to listen on. 0.0.0.0 lets in anyone who can reach this machine.", "127.0.0.1")
    port: Annotated[int, Ge(0), Le(65_535)] | None = _server(
        "The port. 0 takes a free one.  [default: AIP_HTTP_PORT, or 8080]"
    )
    root: str | None = _server(
        "A folder whose files an instance may name by their path.  [default: none]", path="folder"
    )
    max_mb: Annotated[float, Gt(0), Le(4000)] = _server("The largest body of a request, in megabytes.", 256.0)
    queue: Count = _server("How many requests may be under way or waiting. Further ones are refused at once.", 64)
    flips: bool = _as_in_predict("flips")
    by: UnitName | None = _as_in_predict("by")
    any_input: bool = _as_in_predict("any_input")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = _as_in_predict("threshold")
    positive: str | None = _as_in_predict("positive")
    min_size: Annotated[float, Gt(0)] | None = _as_in_predict("min_size")
    kind: str | None = _as_in_predict("kind")
    where: str | None = _as_in_predict("where")
    slide_mpp: Microns | None = _as_in_predict("slide_mpp")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """The flags of `score`."""

    partial: bool = _results("The submission may cover only a part of the truth, such as one split.", False)
    task: Literal["class", "multilabel", "regression"] | None = _labels(
        "What was predicted.  [default: as the two tables show]"
    )
    label_column: str | None = _labels("The column of the truth that holds the label, or several.")
    id_column: str | None = _labels("The column of the truth that names each record, or several.")
    table_encoding: str | None = _labels("The truth's encoding.  [default: detected]")
    blanks: Literal["unknown", "absent"] = _labels("What an empty cell means in a finding's column.", "unknown")
    threshold: Annotated[float, Gt(0), Lt(1)] | None = _decisions(
        "The probability from which a finding counts.  [default: the model's, or else 0.5]"
    )
    positive: str | None = _decisions("Of two classes, the one that sensitivity is about.")
