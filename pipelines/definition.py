"""The pipelines. A config chooses one, and gives the defaults of its parameters.

Each is the same on a laptop, on Vertex AI and on Kubeflow: `Steps` knows where a step runs. In a parameter, "" and 0
stand for "not given".
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kfp import dsl

from scanshard.pipelines.notifying import with_notices
from scanshard.pipelines.steps import Site, Steps
from scanshard.pipelines.work import pipeline_name, trained_folds
from scanshard.support.config.file import Config


def convert(config: Config, steps: Steps) -> Any:
    @dsl.pipeline(name=f"{pipeline_name(config)}-convert")
    def pipeline(source: str = config.source, output: str = config.output, labels: str = "") -> str:
        """Converts raw data to shards and verifies them, and embeds them if the config asks."""
        dataset = steps.dataset(source, output, labels)
        return steps.embed(config.backbone or config.model, dataset, output) or dataset

    return pipeline


def train(config: Config, steps: Steps) -> Any:
    """With folds, it is the pipeline `cross-validate`."""

    @dsl.pipeline(name=f"{pipeline_name(config)}-{'cross-validate' if trained_folds(config) else 'train'}")
    def pipeline(
        source: str = config.source,
        output: str = config.output,
        labels: str = "",
        model: str = config.train.model or "",
        epochs: int = config.train.epochs,
        learning_rate: float = config.train.learning_rate or 0.0,
        batch_size: int = config.train.batch_size or 0,
        size: int = config.train.size or 0,
        seed: int = config.train.seed,
    ) -> float:
        """Trains a model, or one for each fold, and scores it on what it has not seen."""
        dataset = steps.dataset(source, output, labels)
        embeddings = steps.embed(config.backbone, dataset, output)
        recipe = {
            "epochs": epochs,
            "learning_rate": learning_rate,
            "batch_size": batch_size,
            "size": size,
            "seed": seed,
        }
        models = steps.train(dataset, output, embeddings=embeddings, model=model, **recipe)
        trained = steps.gather(models, output)
        if not config.backbone:
            steps.embed(trained, dataset, output)
        predictions = steps.predict(trained, dataset, output, embeddings=embeddings)
        steps.register(trained, predictions, dataset, output)
        return steps.evaluate(predictions, output)

    return pipeline


def search(config: Config, steps: Steps) -> Any:
    @dsl.pipeline(name=f"{pipeline_name(config)}-search")
    def pipeline(source: str = config.source, output: str = config.output, labels: str = "") -> float:
        """Trains every trial on one dataset, chooses on validation, and scores only the winner."""
        dataset = steps.dataset(source, output, labels)
        embeddings = steps.embed(config.backbone, dataset, output)
        winner = steps.choose(steps.train(dataset, output, embeddings=embeddings), output)
        if not config.backbone:
            steps.embed(winner, dataset, output)
        predictions = steps.predict(winner, dataset, output, embeddings=embeddings)
        steps.register(winner, predictions, dataset, output)
        return steps.evaluate(predictions, output)

    return pipeline


def batch_predict(config: Config, steps: Steps) -> Any:
    @dsl.pipeline(name=f"{pipeline_name(config)}-batch-predict")
    def pipeline(
        source: str = config.source, output: str = config.output, labels: str = "", model: str = str(config.model)
    ) -> float:
        """Predicts the new and changed cases of a source, with a model that exists."""
        scans, table = steps.input(source, output, labels)
        steps.embed(config.backbone or model, scans, output)
        return steps.evaluate(steps.predict(model, scans, output, labels=table), output)

    return pipeline


def build_pipeline(config: Config, site: Site) -> Any:
    chosen: Callable[[Config, Steps], Any] = (
        convert if config.stops_early else batch_predict if config.model else search if config.trials else train
    )

    def build() -> Any:
        steps = Steps(config, site)
        return with_notices(chosen(config, steps), steps)

    # kfp inspects the whole call stack for each setting of each step. That takes seconds under a notebook's frames,
    # and a new thread has none of those.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()
