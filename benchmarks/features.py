"""Times every feature through each interface, on the usual amount of data and on ten times that.

A feature's parts are what a bare script must do for the same job. `benchmarks.parts` does them.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import studies
from benchmarks.measure import SCANSHARD, Run, at_commit, run, settle
from scanshard.support.config.validation import as_flags

TEXT_ENCODER = "hf://distilbert/distilbert-base-uncased"
_FUNCTIONS = {"cases": "write_cases"}
_STEP_ARGUMENTS = {
    "convert": ("kind", "source", "destination"),
    "verify": ("dataset",),
    "train": ("dataset", "destination"),
    "embed": ("model", "dataset", "destination"),
    "predict": ("model", "dataset", "destination"),
    "package": ("model", "destination"),
}
_AS_STEP = "from kfp import local; local.init(local.SubprocessRunner(use_venv=False)); from scanshard import components"


@dataclass(frozen=True)
class Feature:
    """`words` are a command and its arguments. What it writes stays for the features after it."""

    name: str
    words: str
    parts: str
    options: dict[str, Any] = field(default_factory=dict)

    def through(self, interface: str) -> list[object] | None:
        command, *arguments = self.words.split()
        if interface == "parts":
            return [sys.executable, Path(__file__).with_name("parts.py"), *self.parts.split()]
        if interface == "Python":
            call = f"{_FUNCTIONS.get(command, command)}(*{arguments}, **{self.options})"
            return [sys.executable, "-c", f"import scanshard; scanshard.{call}"]
        if interface != "step":
            return [*SCANSHARD, command, *arguments, *as_flags(self.options)]
        if command not in _STEP_ARGUMENTS:
            return None
        named = dict(zip(_STEP_ARGUMENTS[command], arguments, strict=True)) | self.options
        return [sys.executable, "-c", f"{_AS_STEP}; components.{command}(**{named})"]


def _study(name: str, kind: str, source: str, converting: dict[str, Any], **training: Any) -> Iterator[Feature]:
    data, model = f"{(own := name.replace(' ', '-'))}", f"{own}-model"
    yield Feature(f"convert {name}", f"convert {kind} in/{source} {data}", f"files:in/{source}", converting)
    parts = f"shards:{data} steps:{model} forward:{model}:{data}:validation charts"
    yield Feature(f"train {name}", f"train {data} {model}", parts, {"epochs": 1} | training)
    parts = f"shards:{data} forward:{model}:{data} overlays:{own}-out charts"
    yield Feature(f"predict {name}", f"predict {model} {data} {own}-out", parts, {"split": "all", "any_input": True})


def _raw(name: str, source: str, model: str = "-model") -> Feature:
    title = f"predict raw {source}" + ("" if model == "-model" else " with a package")
    parts = f"decode:in/{source} forward:{name}{model}:{name} overlays:{name}{model}-raw charts"
    return Feature(title, f"predict {name}{model} in/{source} {name}{model}-raw", parts, {"any_input": True})


def _tools(data: str) -> Iterator[Feature]:
    yield Feature(f"inspect {data}", f"inspect {data}", f"index:{data} charts", {"html": f"{data}.html"})
    yield Feature(f"verify {data}", f"verify {data}", f"shards:{data}")


def features() -> Iterator[Feature]:
    labels = {"labels": "in/scans/labels.csv", "label_column": "label"}
    yield Feature("cases dicom", "cases dicom in/scans cases.csv", "headers:in/scans", labels)
    yield from _study("dicom", "dicom", "scans", labels, size=128)
    yield from _tools("dicom")
    yield Feature("export dicom", "export dicom dicom-files", "export:dicom")
    yield _raw("dicom", "scans")
    parts = "shards:dicom:validation forward:dicom-model:dicom:validation explain:dicom-model charts"
    yield Feature("predict --explain", "predict dicom-model dicom explained", parts, {"explain": True})
    yield Feature("embed dicom", "embed dicom-model dicom vectors", "shards:dicom forward:dicom-model:dicom")
    yield Feature("package", "package dicom-model dicom-package", "onnx:dicom-model")
    yield _raw("dicom", "scans", "-package")
    yield Feature("convert tfrecords", "convert tfrecords dicom copied", "files:dicom")
    yield from _study("findings", "dicom", "scans", labels | {"label_column": "mass,fluid,air", "size": 128})
    yield from _study("numbers", "dicom", "scans", labels | {"label_column": "age", "task": "regression", "size": 128})
    yield from _study("rsna", "rsna", "rsna", {"size": 64, "validation": 0.34})
    for name, table in (("5 classes", "few"), ("1000 classes", "many")):
        yield from _study(name, "images", "photos", {"labels": f"in/photos/{table}.csv"})
        answers = f"{(own := name.replace(' ', '-'))}-out/predictions.csv"
        yield Feature(f"score {name}", f"score images in/photos/{table}.csv {answers}", f"scores:{answers}")
        yield from _tools(own)
    yield from _study("masks", "images", "pictures", {}, size=128)
    yield from _study("volumes", "volumes", "volumes", {}, patch="32,48,48")
    yield from _tools("volumes")
    yield Feature("export volumes", "export volumes volume-files", "export:volumes")
    yield _raw("volumes", "volumes")
    yield from _study("pooled-slides", "slides", "slides", {"labels": "in/slides/labels.csv"}, size=64, by="slide")
    yield _raw("pooled-slides", "slides")
    yield from _study("hubmap", "hubmap", "hubmap", {"validation": 0.5}, size=128)
    yield from _study("text", "text", "texts", {"tokenizer": "fit"})
    yield Feature("embed text", f"embed {TEXT_ENCODER} in/notes/texts.csv text-vectors", "text:in/notes/texts.csv")


def measure(settings: argparse.Namespace) -> None:
    interfaces = settings.interfaces or ["command", "parts", "Python", "step", *(["before"] if settings.before else [])]
    chosen = [each for each in features() if not settings.only or any(own in each.name for own in settings.only)]
    shutil.rmtree(settings.out, ignore_errors=True)
    print("Seconds on the usual amount, and on ten times that.\n")
    for row in (["Feature", *interfaces, "MB"], ["---"] * (len(interfaces) + 2)):
        print("| " + " | ".join(row) + " |")
    for feature in chosen:
        runs = {name: [_timed(feature, name, times, settings) for times in (1, 10)] for name in interfaces}
        cells = [", ".join(f"{each.seconds:.1f}" for each in own if each) for own in runs.values()]
        peaks = (runs[name] for name in ("command", "before") if name in runs)
        memory = "; before: ".join(", ".join(f"{each.peak_bytes / 1e6:,.0f}" for each in own if each) for own in peaks)
        print("| " + " | ".join([feature.name, *cells, memory]) + " |", flush=True)
    print()


def _timed(feature: Feature, interface: str, times: int, settings: argparse.Namespace) -> Run | None:
    if not (command := feature.through(interface)):
        return None
    folder = settings.out / f"{'command' if interface == 'parts' else interface}-{times}"
    if not folder.exists():
        folder.mkdir(parents=True)
        made = [studies.made(settings.folder, settings.data, name, times) for name in studies.USUAL]
        (folder / "in").symlink_to(made[0].parent)
    for word in feature.words.split():
        if word.startswith("in/"):
            settle(folder / word)
    return run(command, cwd=folder, env=at_commit(settings.folder, settings.before) if interface == "before" else None)
