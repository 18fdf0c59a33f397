"""The commands. Each is a thin call of a public function."""

import json
import shlex
import sys
from collections.abc import Callable, Container
from typing import Annotated, Any, cast

import typer

import scanshard
from scanshard.cli.flags import ForAKind, Verbose, with_flags
from scanshard.cli.help import WithTopics
from scanshard.support.config.options import (
    ConvertOptions,
    EmbedOptions,
    ExamOptions,
    PredictOptions,
    ScoreOptions,
    ServeOptions,
    TrainOptions,
)
from scanshard.support.memory import fewer_collections
from scanshard.support.messages import log

app = typer.Typer(
    help="From raw medical images to TFRecord shards, trained models and predictions. Start with: scanshard demo",
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help appears in a third of the time
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

_IN_THE_TABLE = (  # the options whose effect a case table holds
    *("cases", "labels", "label_column", "id_column", "group_column", "split_column", "table_encoding", "masks", "rle"),
    *("validation", "test", "folds", "slide_mpp", "blanks", "overwrite"),
)
DatasetPath = Annotated[str, typer.Argument(metavar="DATASET", help="A folder written by convert.")]
SourcePath = Annotated[str, typer.Argument(metavar="SRC", help="The raw data.")]
AnyInput = Annotated[str, typer.Argument(metavar="DATASET", help="A dataset, or raw input.")]
ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config.")]


def _command(
    example: str,
    options: type | None = None,
    without: Container[str] = (),
    for_a_kind: bool = False,
    takes_beam_options: bool = False,
) -> Callable[[Callable[..., None]], Any]:
    """Adds a command, with `--verbose` and a flag for each field of its `options`."""
    add = app.command(
        epilog=f"\b\nExample:\n  scanshard {example}",
        cls=ForAKind if for_a_kind else options and WithTopics,
        context_settings={"allow_extra_args": takes_beam_options},
    )
    return lambda command: add(with_flags(command, options, without))


def _beam_options(context: typer.Context, remedy: str) -> list[str]:
    if context.args and not context.args[0].startswith("-"):
        raise scanshard.ScanshardError(f"'{context.args[0]}' is one argument too many. {remedy}")
    return context.args


def _suggest(*command: str) -> None:
    log.info("Next: scanshard %s", shlex.join(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("scanshard"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
    verbose: Verbose = False,
) -> None:
    pass


@_command("demo rsna --out demo")
def demo(
    kind: Annotated[str, typer.Argument(help="rsna, hubmap or volumes.")] = "rsna",
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = "scanshard-demo",
) -> None:
    """Run the whole pipeline on synthetic data."""
    scanshard.demo(kind, out)
    _suggest("init", "YOUR_DATA")


@_command("init scans")
def init(
    source: SourcePath,
    out: Annotated[str, typer.Option(metavar="FILE", help="The config to write.")] = "scanshard.yaml",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace it.")] = False,
    kind: Annotated[str | None, typer.Option(help="The kind of data, or module:class.  [default: recognised]")] = None,
) -> None:
    """Recognise your data, and write a config for it."""
    scanshard.init(source, out, overwrite=overwrite, kind=kind)
    _suggest("run", out)


@_command("doctor scanshard.yaml")
def doctor(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="A config to check too.")] = None,
) -> None:
    """Check decoders, accelerator, versions and a config."""
    scanshard.doctor(config)


@_command(
    "cases dicom scans cases.csv --labels labels.csv", ConvertOptions, without=("dry_run", "runner"), for_a_kind=True
)
def cases(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="dicom, volumes, slides, images, rsna or hubmap.")],
    source: SourcePath,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The CSV file to write.")],
    **options: Any,
) -> None:
    """Write how a folder is read, as a table to correct.

    It has a row for each case, with its image, mask or label, patient and split. It takes the options of `convert`.
    """
    scanshard.write_cases(kind, source, table, **options)
    from scanshard.support.config.validation import as_flags

    kept = {name: value for name, value in options.items() if name not in _IN_THE_TABLE}
    _suggest("convert", kind, source, "dataset", "--cases", table, *as_flags(kept))


@_command(
    "convert dicom scans dataset --labels labels.csv --label-column contrast",
    ConvertOptions,
    for_a_kind=True,
    takes_beam_options=True,
)
def convert(
    context: typer.Context,
    kind: Annotated[
        str,
        typer.Argument(
            metavar="KIND", help="dicom, volumes, slides, images, text, rsna, hubmap, tfrecords, or module:class."
        ),
    ],
    source: SourcePath,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The dataset's folder.")],
    **options: Any,
) -> None:
    """Convert raw data to TFRecord shards.

    A rerun resumes. Anything after `--` goes to Beam. `convert KIND --help` lists only the options of that kind.
    """
    beam_options = _beam_options(context, "Give one SRC folder, and quote paths that hold spaces.")
    with fewer_collections():  # also while its modules are imported
        result = scanshard.convert(kind, source, destination, beam_options=beam_options, **options | context.obj)
    if getattr(result, "classes", None):
        _suggest("train", destination, "model")
    elif not options["dry_run"]:
        _suggest("inspect", destination)


@_command("inspect dataset --html dataset.html")
def inspect(
    dataset: DatasetPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Show one record.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a report with pictures.")] = None,
) -> None:
    """Summarise a dataset, or show one record."""
    from scanshard.commands.inspect import as_text

    found = scanshard.inspect(dataset, id=id, html=html)
    sys.stdout.write((json.dumps(found, indent=1) if as_json else as_text(found)) + "\n")
    if not (as_json or id or html):
        sys.stdout.flush()
        _suggest("inspect", dataset, "--html", "dataset.html")


@_command("export dataset cases")
def export(
    dataset: DatasetPath,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder for the files.")],
    split: Annotated[str | None, typer.Option(metavar="TEXT", help="Only this split.  [default: all]")] = None,
) -> None:
    """Write the stored images and masks, to check in a viewer."""
    scanshard.export(dataset, out, split=split)
    log.info("Next: open an image and its mask in your viewer.")


@_command("verify dataset", takes_beam_options=True)
def verify(
    context: typer.Context,
    dataset: DatasetPath,
    changed_only: Annotated[bool, typer.Option("--changed-only", help="Pass over shards that passed before.")] = False,
    runner: Annotated[str | None, typer.Option(metavar="TEXT", help="A Beam runner that reads the shards.")] = None,
) -> None:
    """Check every byte of a dataset.

    Anything after `--` goes to Beam, which then reads the shards.
    """
    beam_options = _beam_options(context, "Give one DATASET.")
    scanshard.verify(dataset, changed_only=changed_only, runner=runner, beam_options=beam_options)
    _suggest("inspect", dataset, "--html", "dataset.html")


@_command("train dataset model --size 128 --epochs 40", TrainOptions)
def train(
    dataset: DatasetPath,
    model_dir: Annotated[str, typer.Argument(metavar="MODEL_DIR", envvar="AIP_MODEL_DIR", help="Where to write.")],
    trial: Annotated[bool, typer.Option("--trial", hidden=True)] = False,
    **options: Any,
) -> None:
    """Train a model on a dataset.

    A rerun resumes from the last checkpoint.
    """
    if trial:
        from scanshard.commands.search import run_trial

        run_trial(dataset, model_dir, **options)
        return
    scanshard.train(dataset, model_dir, **options)
    _suggest("predict", model_dir, dataset, "predictions")


@_command("embed hf://facebook/dinov2-small dataset embeddings", EmbedOptions)
def embed(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A pretrained backbone, or a trained model's folder.")],
    dataset: AnyInput,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder for the Parquet files.")],
    **options: Any,
) -> None:
    """Write one vector for each record.

    A rerun resumes.
    """
    if not scanshard.embed(model, dataset, out, **options)["is_trained"]:
        _suggest("train", "DATASET", "model", "--embeddings", out)


@_command("train-exams dataset model", ExamOptions)
def train_exams(
    dataset: DatasetPath,
    model_dir: Annotated[str, typer.Argument(metavar="MODEL_DIR", help="A trained slice model.")],
    **options: Any,
) -> None:
    """Add RSNA's whole-exam stage to a slice model."""
    scanshard.train_exams(dataset, model_dir, **options)
    _suggest("predict", model_dir, dataset, "predictions")


@_command("predict model dataset predictions --split validation", PredictOptions)
def predict(
    model_dir: Annotated[
        str, typer.Argument(metavar="MODEL_DIR", help="A model, a folder of folds, a package, or A,B.")
    ],
    dataset: AnyInput,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder for the predictions.")],
    **options: Any,
) -> None:
    """Predict each record of a dataset."""
    scanshard.predict(model_dir, dataset, out, **options)
    if options["stage"] != "outputs":
        log.info("Next: open %s/report.html", out.rstrip("/"))


@_command("package model package")
def package(
    model_dir: Annotated[str, typer.Argument(metavar="MODEL_DIR", help="A model, a folder of folds, or A,B.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The package's folder.")],
    predictions: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Predictions whose scores go on the card.  [default: those beside the model]"
        ),
    ] = None,
    import_module: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A module to import, which registers the model's custom layers.")
    ] = None,
) -> None:
    """Write a model as ONNX, to run without TensorFlow."""
    scanshard.package(model_dir, out, predictions=predictions, import_module=import_module)
    _suggest("predict", out, "YOUR_SCANS", "predictions")


@_command("serve package --port 8080", ServeOptions)
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", envvar="AIP_STORAGE_URI", help="A package, or a model.")],
    **options: Any,
) -> None:
    """Answer HTTP requests with a model.

    POST a file or a zip to /upload, or {"instances": [{"b64": FILE}]} to /predict. On Vertex AI it follows
    AIP_HTTP_PORT, AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE.
    """
    scanshard.serve(model, **options)


@_command("score hubmap train.csv predictions/submission.csv --partial", ScoreOptions)
def score(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="The kind of data, as convert takes it.")],
    truth: Annotated[str, typer.Argument(metavar="TRUTH_CSV", help="A table of the true labels.")],
    submission: Annotated[str, typer.Argument(metavar="SUBMISSION_CSV", help="A table of answers.")],
    **options: Any,
) -> None:
    """Print a submission's metrics as JSON."""
    print(json.dumps(scanshard.score(kind, truth, submission, **options)))


@_command("run examples/contrast.yaml")
def run(
    config: ConfigPath,
    containers: Annotated[bool, typer.Option("--containers", help="Run each step in our image.")] = False,
    image: Annotated[str | None, typer.Option(help="The image.  [default: cloud.image, else scanshard:latest]")] = None,
) -> None:
    """Run the Kubeflow pipeline on this machine."""
    scanshard.run(config, containers=containers, image=image)
    log.info("Next: open it. After a change to the config or the data, the same command redoes what that affects.")


@_command("compile config.yaml pipeline.yaml")
def compile(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="A YAML config.")] = None,
    out: Annotated[str | None, typer.Argument(metavar="[OUT.yaml]", help="The file to write.")] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="vertex|kubeflow", help="Where it is to run.  [default: vertex, or cloud.host]"),
    ] = None,
    components: Annotated[str | None, typer.Option(metavar="DIR", help="Write each component as a YAML file.")] = None,
    image: Annotated[
        str | None, typer.Option(help="The components' image.  [default: cloud.image, else scanshard:latest]")
    ] = None,
) -> None:
    """Write a config's pipeline, or the components, as YAML."""
    scanshard.compile(config, out, target=cast(Any, target), components=components, image=image)
    if config and out:
        _suggest("submit", config, *(["--host", "URL"] if target == "kubeflow" else []))


@_command("submit config.yaml --wait")
def submit(
    config: ConfigPath,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run, and exit with its result.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the request; send nothing.")] = False,
    schedule: Annotated[
        str | None, typer.Option(metavar="CRON", help="Make the run recur, as in '0 2 * * *' for 02:00 UTC.")
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="URL", help="A Kubeflow host.  [default: cloud.host]")] = None,
) -> None:
    """Check a config, and start it on Vertex AI or Kubeflow."""
    request = scanshard.submit(config, wait=wait, dry_run=dry_run, schedule=schedule, host=host)
    if dry_run:
        print(json.dumps(request, indent=1))
