"""Fills a step's artifacts. They are small copies, since Kubeflow keeps each in its own root and downloads it whole."""

import re
from collections.abc import Mapping
from typing import Any

from scanshard.results.scores import scalars
from scanshard.support import storage

_MOST_METRICS = 100  # Vertex AI takes 131,072 bytes of a task's outputs, and a class may have several metrics


def attach(artifact: Any, file: str, **metadata: Any) -> None:
    storage.write_bytes(artifact.path, storage.read_bytes(file))
    artifact.metadata.update(metadata)


def log_metrics(artifact: Any, values: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in list(scalars(values).items())[:_MOST_METRICS]:
        artifact.log_metric(prefix + name, value)


def show_model(folder: str, card: Any, metrics: Any, report: Any) -> None:
    """The metrics start with the name of a fold's folder, since those of one name replace each other in a run."""
    from scanshard.prediction.ensemble import open_ensemble
    from scanshard.training.card import CARD, REPORT

    (member,) = open_ensemble([folder])
    attach(card, storage.join(folder, CARD), path=folder, framework="keras", model=member.card.model)
    attach(report, storage.join(folder, REPORT))
    name = folder.rpartition("/")[2]
    prefix = "" if name == "model" else re.sub(r"\W", "_", name) + "_"
    log_metrics(metrics, member.card.metrics, prefix)
    if stage := member.pooling or member.exams:
        log_metrics(metrics, stage.metrics, f"{prefix}{member.pooling.unit if member.pooling else 'exam'}_")
