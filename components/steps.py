"""The functions behind the public components.

Each returns a value that the next one takes. That orders them, and kfp's DockerRunner can report success for a
container that failed.
"""

from typing import Any, NamedTuple, Optional, cast

from kfp.dsl import HTML, Dataset, Metrics, Model, Output

import scanshard
from scanshard.components.artifacts import attach, log_metrics, show_model
from scanshard.components.parameters import step, with_integers
from scanshard.results.scores import metric_in, named_scores
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions, RegisterOptions
from scanshard.support.config.options import ConvertOptions, EmbedOptions, PredictOptions, TrainOptions
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log


class DatasetPath(NamedTuple):
    """The outputs of `convert` and `verify`."""

    dataset: str


class EmbeddingsPath(NamedTuple):
    """The outputs of `embed`."""

    embeddings: str


class ModelPath(NamedTuple):
    """The outputs of `train`."""

    model: str


class PredictionsPath(NamedTuple):
    """The outputs of `predict`."""

    predictions: str


class PackagePath(NamedTuple):
    """The outputs of `package`."""

    package: str


class Version(NamedTuple):
    """The outputs of `register`."""

    version: str
    reason: str


class Score(NamedTuple):
    """The outputs of `evaluate`."""

    score: float
    metric: str
    Output: float


@step(ConvertOptions, without=("dry_run", "hints"))
def convert(
    kind: str,
    source: str,
    destination: str,
    manifest: Output[Dataset],
    kind_options: Optional[dict] = None,  # type: ignore[type-arg]
    **options: Any,
) -> DatasetPath:
    """Converts raw data to GZIP TFRecord shards. Run again, it reads only the inputs that have changed.

    Args:
        kind: dicom, volumes, slides, images, text, rsna, hubmap, tfrecords, or module:class.
        source: The folder of the raw data.
        destination: The folder that gets the dataset.
        kind_options: The options that a kind of your own declares.

    Returns:
        dataset: The dataset's folder.
        manifest: A copy of its manifest.
    """
    made = scanshard.convert(kind, source, destination, **options | with_integers(kind_options or {}))
    for problem in scanshard.inspect(destination)["warnings"]:
        log.warning("%s", problem)
    folder = storage.absolute(destination)
    attach(manifest, storage.join(folder, "manifest.json"), path=folder, kind=kind, fingerprint=made.fingerprint)
    return DatasetPath(folder)


@step()
def verify(
    dataset: str,
    counts: Output[Metrics],
    report: Output[HTML],
    notes: str = "",
    html: str = "",
    folds: Optional[list] = None,  # type: ignore[type-arg]
    beam_options: Optional[list] = None,  # type: ignore[type-arg]
    beam_above_gb: float = 0.0,
) -> DatasetPath:
    """Checks every byte of a dataset and shows what it holds, before an accelerator is paid for.

    Args:
        dataset: The dataset's folder.
        notes: A file outside it that remembers which shards have passed, so that only new ones are read.
        html: A file that gets a copy of the report.
        folds: The names of the folds that it must have, such as fold0.
        beam_options: Options for a Beam runner that reads the shards.
        beam_above_gb: Use that runner only if there are more gigabytes to read than this.

    Returns:
        dataset: The same folder.
        counts: The records of each split, and the rejected inputs.
        report: The dataset's report.
    """
    checked = scanshard.verify(
        dataset, changed_only=bool(notes), notes=notes, beam_options=beam_options or (), beam_above_gb=beam_above_gb
    )
    found = [name for name in checked.splits if name.startswith("fold")]
    if folds is not None and sorted(found) != sorted(folds):
        raise ScanshardError(
            f"This pipeline trains {some_of(folds, 12) or 'no folds'}, and {dataset} has "
            f"{some_of(found, 12) or 'no folds'}. Name its folds in the config, with `split_column`, `folds` or "
            "`dataset: {path: ..., folds: N}`, and compile any template again."
        )
    scanshard.inspect(dataset, html=html or report.path)
    if html:
        attach(report, html)
    records = {f"{name}_records": split.records for name, split in checked.splits.items()}
    log_metrics(counts, {"rejected_inputs": checked.inputs.rejected} | records)
    return DatasetPath(dataset)


@step(EmbedOptions)
def embed(model: str, dataset: str, destination: str, **options: Any) -> EmbeddingsPath:
    """Writes one vector for each record, as Parquet.

    Args:
        model: A pretrained backbone, or a trained model's folder.
        dataset: A dataset's folder, or raw input.
        destination: The folder that gets the embeddings.

    Returns:
        embeddings: That folder.
    """
    scanshard.embed(model, dataset, destination, **options)
    return EmbeddingsPath(storage.absolute(destination))


@step(TrainOptions, without=("trial",))
def train(
    dataset: str, destination: str, card: Output[Model], metrics: Output[Metrics], report: Output[HTML], **options: Any
) -> ModelPath:
    """Trains a model. Run again, it resumes from its last checkpoint.

    Args:
        dataset: The dataset's folder.
        destination: The folder that gets the model.

    Returns:
        model: That folder.
        card: A copy of the model's card.
        metrics: Its losses and its validation scores.
        report: Its curves.
    """
    scanshard.train(dataset, destination, **options)
    show_model(folder := storage.absolute(destination), card, metrics, report)
    return ModelPath(folder)


@step(PredictOptions)
def predict(model: str, dataset: str, destination: str, **options: Any) -> PredictionsPath:
    """Predicts a dataset or raw files. Of a folder that grows, it predicts only the new and changed cases.

    Args:
        model: A model's folder, a folder of folds, or several joined by commas.
        dataset: A dataset's folder, or raw input.
        destination: The folder that gets the predictions.

    Returns:
        predictions: That folder.
    """
    scanshard.predict(model, dataset, destination, **options)
    return PredictionsPath(storage.absolute(destination))


@step()
def evaluate(predictions: str, metrics: Output[Metrics], report: Output[HTML], metric: str = "") -> Score:
    """Shows a prediction's scores and report, and gives one score for a condition to test.

    Args:
        predictions: The folder that `predict` wrote.
        metric: The score to give, such as auc or dice. It is that of the unit which has the label, such as the patient.
            record_auc is that of single records, and folds_auc that of the folds beside a test split.

    Returns:
        score: Its value. If no metric was named, this is the task's main one, or 0 if there were no labels.
        metric: Its name, which is empty if there were no labels.
        Output: The score again. kfp's local runner can test no output of another name in a condition.
        metrics: Every score that is one number. All of them are in metrics.json among the predictions.
        report: The prediction's report.
    """
    found = named_scores(scanshard.read_metrics(predictions))
    metric = metric_in(found, metric, predictions)
    log_metrics(metrics, found)
    attach(report, storage.join(storage.absolute(predictions), "report.html"))
    return Score(score := float(found.get(metric, 0)), metric, score)


@step(has_key=True)
def package(
    model: str, destination: str, card: Output[HTML], predictions: str = "", import_module: str = ""
) -> PackagePath:
    """Writes a model as ONNX, with all that prediction needs.

    Args:
        model: A model's folder, a folder of folds, or several joined by commas.
        destination: The folder that gets the package.
        predictions: The folder that `predict` wrote, whose scores go on the model card.
        import_module: A module to import, which registers the model's custom layers.

    Returns:
        package: That folder.
        card: Its model card.
    """
    scored = predictions if predictions and scanshard.read_metrics(predictions) else None
    scanshard.package(model, destination, predictions=scored, import_module=import_module or None)
    attach(card, storage.join(folder := storage.absolute(destination), "card.html"))
    return PackagePath(folder)


@step(has_key=True)
def register(
    package: str,
    predictions: str,
    dataset: str,
    destination: str,
    name: str,
    image: str,
    project: str,
    region: str,
    min: Optional[dict] = None,  # type: ignore[type-arg]
    folder: str = "",
    root: str = "",
    predict_options: Optional[dict] = None,  # type: ignore[type-arg]
    labels: Optional[dict] = None,  # type: ignore[type-arg]
    encryption_key: str = "",
    api_endpoint: str = "",
) -> Version:
    """Uploads a package to Vertex AI's Model Registry as the new default version, if its scores allow that.

    Args:
        package: The package's folder.
        predictions: The folder that `predict` wrote with its model, whose scores must reach `min`.
        dataset: The dataset on whose held-out cases it must be no worse than the current version.
        destination: The folder that gets the decision and the comparison.
        name: The model's id in the Registry.
        image: The serving image.
        project: The id of the Google Cloud project.
        region: The region, such as us-central1.
        min: The worst that each score may be, as in {"auc": 0.9}. For an error, such as mae, that is the most.
        folder: The gs:// folder that gets each version's package, if not the destination.
        root: A gs:// folder whose files an instance may name by their path.
        predict_options: The options that `predict` was given. The server gets those that change an answer.
        labels: Labels for billing.
        encryption_key: A Cloud KMS key of the same region.
        api_endpoint: A private endpoint of Vertex AI.

    Returns:
        version: The version's resource name. It is empty if the package is not in the Registry.
        reason: Why it is, or is not.
    """
    from scanshard.commands.register import register_package

    options = parse_options(
        RegisterOptions, {"name": name, "min": min, "folder": folder or None, "root": root or None}, where="register: "
    )
    place = {"labels": labels or {}, "encryption_key": encryption_key or None, "api_endpoint": api_endpoint or None}
    cloud = CloudOptions(project=project, region=region, serving_image=image, **cast(Any, place))
    asked = parse_options(PredictOptions, with_integers(predict_options or {}), where="predict_options: ")
    return Version(*register_package(package, predictions, dataset, destination, options, cloud, asked))
