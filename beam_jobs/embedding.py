"""`Embed`: one vector for each record of a dataset, on Beam's `RunInference`."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Unpack

import apache_beam as beam
import numpy as np
from apache_beam.ml.inference.base import ModelHandler, RunInference

from scanshard.beam_jobs.tasks import Spread, count
from scanshard.beam_jobs.verifying import dataset_folder
from scanshard.commands.embed import open_embedder
from scanshard.prediction.embedding import Embedding, finish, folder_for, model_input, opened
from scanshard.prediction.inputs import Input
from scanshard.prediction.lazy_runtime import embedding_runtime
from scanshard.prediction.runtime import Runtime
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.config.keywords import EmbedKeywords
from scanshard.support.config.options import EmbedOptions
from scanshard.support.config.validation import parse_options
from scanshard.support.host import process_settings
from scanshard.training import devices
from scanshard.training.embeddings import COLUMN, Embeddings
from scanshard.training.encoders import Embedder

_USUAL_BATCH = 64
_STARTING = threading.Lock()  # Keras builds one model at a time


class Embed(beam.PTransform):
    """Runs a pretrained backbone or a trained model over each dataset's records.

        vectors = pipeline | beam.Create(["dataset"]) | Embed("hf://facebook/dinov2-small")

    An element is a dataset's folder, or its manifest as `WriteShards` gives it. The result has a dict for each record,
    with its `dataset`, `id`, `split` and `embedding`. With a `destination`, the result is that folder instead, written
    as `scanshard embed` writes it. It takes the options of that command.

    Counters: `records_embedded`, and those of `RunInference`.
    """

    def __init__(
        self, model: storage.AnyPath, destination: storage.AnyPath | None = None, **options: Unpack[EmbedKeywords]
    ) -> None:
        super().__init__()
        out = storage.absolute(destination) if destination else ""
        self._job = _Job(str(model), out, parse_options(EmbedOptions, options))

    def expand(self, datasets: beam.PCollection[str]) -> beam.PCollection:
        job = self._job
        vectors = (
            datasets
            | "List" >> beam.FlatMap(_chunks, job)
            | Spread()
            | "Read" >> beam.FlatMap(_examples, job)  # fused with the model, so no pixel is shuffled
            | RunInference(_Handler(job))
        )
        if not job.out:
            return vectors | "Rows" >> beam.Map(_row)
        return (
            vectors
            | "ByChunk" >> beam.Map(lambda found: (f"{found['dataset']}/{found['chunk']}", found))
            | "Gather" >> beam.GroupByKey()
            | "Write" >> beam.Map(_write, job)
            | "Wait" >> beam.GroupByKey()
            | "Finish" >> beam.Map(_finish, job)
        )


@dataclass(frozen=True)
class _Job:
    model: str
    out: str
    options: EmbedOptions

    @process_settings()
    def open(self, dataset: str) -> tuple[Embedder, Input]:
        return _opened(self, dataset, Dataset.open(dataset).manifest.fingerprint)

    @process_settings()
    def runtime(self, dataset: str) -> Runtime:
        return embedding_runtime(self.open(dataset)[0], self.options, lambda: _backend(self.options))

    def folder(self, dataset: str) -> Embeddings:
        with _STARTING:
            return folder_for(self.out, *self.open(dataset), self.runtime(dataset).precision)


@lru_cache(maxsize=1)
def _opened(job: _Job, dataset: str, fingerprint: str) -> tuple[Embedder, Input]:
    return open_embedder(job.model, dataset, job.out, job.options)


_backend = lru_cache(maxsize=1)(devices.start)


def _chunks(path: str, job: _Job) -> Iterator[tuple[str, Any]]:
    dataset = dataset_folder(path)
    _opened.cache_clear()  # an earlier pipeline may have run another model of the same name
    names = [chunk.name for chunk in job.open(dataset)[1].chunks]
    if job.out:
        folder = job.folder(dataset)
        folder.check_takeover(dataset, may_replace=job.options.refresh or job.options.overwrite)
        folder.claim(afresh=job.options.overwrite)
        written = folder.written()
        names = [name for name in names if folder.file_of(name) not in written] or names[-1:]  # one leads to the end
    return ((f"{dataset}/{name}", (dataset, name)) for name in names)


def _examples(pair: tuple[str, Any], job: _Job) -> Iterator[dict[str, Any]]:
    dataset, name = pair[1]
    embedder, input = job.open(dataset)
    chunk, arrays = next(each for each in input.chunks if each.name == name), model_input(embedder, input)
    for at, case in enumerate(chunk.cases()):
        place = {"dataset": dataset, "chunk": name, "at": at, "id": case.rows[0]["id"], "split": chunk.split}
        yield place | {"input": arrays(case)}


class _Handler(ModelHandler):
    """The network's input depends on the dataset, so each is built when its first record comes."""

    def __init__(self, job: _Job) -> None:
        size = job.options.batch_size or _USUAL_BATCH
        super().__init__(min_batch_size=size, max_batch_size=size)
        self._job = job

    def load_model(self) -> "_Networks":
        return _Networks(self._job)

    def run_inference(
        self, batch: Sequence[dict[str, Any]], model: "_Networks", inference_args: Any = None
    ) -> list[dict[str, Any]]:
        found = []
        for dataset in {example["dataset"] for example in batch}:
            own = [example for example in batch if example["dataset"] == dataset]
            for example, outputs in model.of(dataset)(own, lambda each: each["input"]):
                found.append(example | {"input": None, COLUMN: np.asarray(outputs[COLUMN], np.float32)})
        count({"records_embedded": len(found)})
        return found

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        return 0  # Beam would pickle every batch to measure it


class _Networks:
    def __init__(self, job: _Job) -> None:
        self._job, self._opened = job, dict[str, Embedding]()

    def of(self, dataset: str) -> Embedding:
        with _STARTING, process_settings():
            if dataset not in self._opened:
                self._opened[dataset] = opened(self._job.open(dataset)[0], self._job.runtime(dataset))
            return self._opened[dataset]


def _row(found: dict[str, Any]) -> dict[str, Any]:
    return {name: found[name] for name in ("dataset", "id", "split", COLUMN)}


def _write(group: tuple[str, Iterable[Any]], job: _Job) -> tuple[str, int]:
    found = sorted(group[1], key=lambda each: each["at"])
    dataset, name = found[0]["dataset"], found[0]["chunk"]
    chunk = next(each for each in job.open(dataset)[1].chunks if each.name == name)
    job.folder(dataset).write(name, chunk.rows, (), [{COLUMN: each[COLUMN]} for each in found])
    return dataset, len(found)


def _finish(group: tuple[str, Iterable[int]], job: _Job) -> str:
    finish(job.folder(group[0]), job.open(group[0])[1])
    return job.out
