"""The options as keyword arguments, for editors and type checkers. `options/` gives their meanings and defaults."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from scanshard.support.config.options import Encoding, TaskName, UnitName
from scanshard.support.storage import AnyPath


class RawKeywords(TypedDict, total=False):
    """The keyword arguments of every function that reads raw files."""

    cases: AnyPath | None
    labels: AnyPath | None
    label_column: str | Sequence[str] | None
    id_column: str | Sequence[str] | None
    table_encoding: str | None
    group_column: str | None
    where: str | None
    slide_mpp: float | None


class ConvertKeywords(RawKeywords, total=False):
    """The keyword arguments of `convert`."""

    shard_mb: float
    validation: float
    test: float
    folds: int | None
    seed: int
    size: int | None
    encoding: Encoding | None
    quality: int
    task: TaskName | None
    blanks: Literal["unknown", "absent"]
    split_column: str | None
    masks: AnyPath | None
    classes: str | Sequence[str] | None
    rle: Literal["absolute", "relative"] | None
    spacing: float | str | Sequence[float] | None
    text_column: str | None
    tokenizer: AnyPath | None
    max_tokens: int
    neighbors: int
    negatives_per_positive: float | None
    mpp: float | None
    unannotated: Literal["background", "ignore"]
    tile: int
    overlap: int
    downscale: int
    tiles: Literal["tissue", "positive", "negative", "all"]
    region: str | None
    max_rejected: float
    workers: int | None
    overwrite: bool
    refresh: bool
    runner: str | None
    beam_options: Sequence[str]
    beam_above_gb: float


class DeviceKeywords(TypedDict, total=False):
    """The keyword arguments of every function that runs a model."""

    accelerator: Literal["auto", "cpu", "gpu", "tpu"]
    tpu: str | None
    shared_disk: bool
    backend: Literal["tensorflow", "jax"] | None
    replicas: int | None
    precision: Literal["auto", "float32", "bfloat16", "mixed_bfloat16"]
    xla: bool | None
    import_module: str | None
    batch_size: int | None


class TrainKeywords(DeviceKeywords, total=False):
    """The keyword arguments of `train`."""

    model: AnyPath | None
    task: str | None
    by: UnitName | None
    embeddings: AnyPath | None
    exams: str | None
    epochs: int
    size: int | None
    patch: int | str | Sequence[int] | None
    normalize: Literal["dataset", "case"] | None
    window: str | Sequence[str | tuple[float, float]] | None
    learning_rate: float | None
    schedule: Literal["constant", "cosine", "ramp"] | None
    weights: AnyPath | None
    freeze: bool | None
    encoder_rate: float | None
    warm_up: float | None
    weight_decay: float | None
    label_smoothing: float | None
    mixup: float | None
    ema: float | None
    dropout: float | None
    seed: int
    fold: int | None
    balance: bool | None
    augment: bool | None
    keep: Literal["last", "best"] | None
    patience: int | None
    loop: Literal["fit", "custom"]
    steps_per_execution: int | None
    profile: bool
    profile_steps: str
    checkpoint_seconds: float
    overwrite: bool
    refresh: bool


class PredictKeywords(DeviceKeywords, RawKeywords, total=False):
    """The keyword arguments of `predict`."""

    stage: Literal["all", "outputs", "results"]
    split: str | None
    kind: str | None
    embeddings: AnyPath | None
    flips: bool
    by: UnitName | None
    task: str | None
    explain: bool
    threshold: float | None
    min_size: float | None
    positive: str | None
    masks: AnyPath | None
    convert: str | None
    new_patients: bool
    any_input: bool
    max_rejected: float


class EmbedKeywords(DeviceKeywords, RawKeywords, total=False):
    """The keyword arguments of `embed`."""

    split: str
    size: int | None
    window: str | Sequence[str | tuple[float, float]] | None
    weights: AnyPath | None
    kind: str | None
    mpp: float | None
    tile: int | None
    text_column: str | None
    max_tokens: int | None
    overwrite: bool
    refresh: bool


class ServeKeywords(DeviceKeywords, total=False):
    """The keyword arguments of `serve`."""

    host: str
    port: int | None
    root: AnyPath | None
    max_mb: float
    queue: int
    flips: bool
    by: UnitName | None
    any_input: bool
    threshold: float | None
    positive: str | None
    min_size: float | None
    kind: str | None
    where: str | None
    slide_mpp: float | None


class ExamKeywords(DeviceKeywords, total=False):
    """The keyword arguments of `train_exams`."""

    epochs: int
    length: int
    learning_rate: float
    seed: int


class ScoreKeywords(TypedDict, total=False):
    """The keyword arguments of `score`."""

    task: Literal["class", "multilabel", "regression"] | None
    label_column: str | Sequence[str] | None
    id_column: str | Sequence[str] | None
    table_encoding: str | None
    blanks: Literal["unknown", "absent"]
    threshold: float | None
    positive: str | None
