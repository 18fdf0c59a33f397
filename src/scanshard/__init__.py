"""From raw medical images to TFRecord shards, trained models and predictions.

These names are the whole public API. Each is imported on first use, so that `import scanshard` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput

if TYPE_CHECKING:
    from scanshard.beam_jobs.cases import write_cases
    from scanshard.beam_jobs.convert import convert
    from scanshard.beam_jobs.verify import verify
    from scanshard.commands.embed import embed
    from scanshard.commands.ending import reporting_errors
    from scanshard.commands.export import export
    from scanshard.commands.init import init
    from scanshard.commands.inspect import inspect
    from scanshard.commands.load import load
    from scanshard.commands.metrics import read_metrics
    from scanshard.commands.predict import predict
    from scanshard.commands.read import read
    from scanshard.commands.score import score
    from scanshard.commands.train import train
    from scanshard.commands.train_exams import train_exams
    from scanshard.feeding.examples import Examples
    from scanshard.fields.schema import Schema
    from scanshard.models import ModelSpec
    from scanshard.pipelines.compilation import compile
    from scanshard.pipelines.demo import demo
    from scanshard.pipelines.diagnosis import doctor
    from scanshard.pipelines.ledger import job_is_needed, record_job
    from scanshard.pipelines.local import run
    from scanshard.pipelines.submission import submit
    from scanshard.pipelines.template import checking_template
    from scanshard.prediction.ensemble import open_ensemble
    from scanshard.shards.conversion_plan import Estimate
    from scanshard.shards.manifest import Manifest
    from scanshard.sources.base import Catalog, Item, Probe, Record, Reject, image_record
    from scanshard.support.config.options import ConvertOptions
    from scanshard.support.storage import FileInfo, total_bytes
    from scanshard.training.card import ModelCard

__all__ = [
    "Catalog",
    "ConvertOptions",
    "Estimate",
    "Examples",
    "FileInfo",
    "Item",
    "Manifest",
    "ModelCard",
    "ModelSpec",
    "Probe",
    "Record",
    "Reject",
    "RejectedInput",
    "ScanshardError",
    "Schema",
    "SkippedInput",
    "checking_template",
    "compile",
    "convert",
    "demo",
    "doctor",
    "embed",
    "export",
    "image_record",
    "init",
    "inspect",
    "job_is_needed",
    "load",
    "open_ensemble",
    "predict",
    "read",
    "read_metrics",
    "record_job",
    "reporting_errors",
    "run",
    "score",
    "submit",
    "total_bytes",
    "train",
    "train_exams",
    "verify",
    "write_cases",
]

_HOMES = {
    "Catalog": "sources.base",
    "ConvertOptions": "support.config.options",
    "Estimate": "shards.conversion_plan",
    "Examples": "feeding.examples",
    "FileInfo": "support.storage",
    "Item": "sources.base",
    "Manifest": "shards.manifest",
    "ModelCard": "training.card",
    "ModelSpec": "models",
    "Probe": "sources.base",
    "Record": "sources.base",
    "Reject": "sources.base",
    "Schema": "fields.schema",
    "checking_template": "pipelines.template",
    "compile": "pipelines.compilation",
    "convert": "beam_jobs.convert",
    "demo": "pipelines.demo",
    "doctor": "pipelines.diagnosis",
    "embed": "commands.embed",
    "export": "commands.export",
    "image_record": "sources.base",
    "init": "commands.init",
    "inspect": "commands.inspect",
    "job_is_needed": "pipelines.ledger",
    "record_job": "pipelines.ledger",
    "load": "commands.load",
    "open_ensemble": "prediction.ensemble",
    "predict": "commands.predict",
    "read": "commands.read",
    "read_metrics": "commands.metrics",
    "reporting_errors": "commands.ending",
    "run": "pipelines.local",
    "score": "commands.score",
    "submit": "pipelines.submission",
    "total_bytes": "support.storage",
    "train": "commands.train",
    "train_exams": "commands.train_exams",
    "verify": "beam_jobs.verify",
    "write_cases": "beam_jobs.cases",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scanshard' has no attribute '{name}'")
    return getattr(import_module(f"scanshard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
