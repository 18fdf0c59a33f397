"""`compile`: the pipeline as Vertex AI will run it."""

import os
import tempfile

from scanshard.models.transformers.files import HUB_PREFIX, is_for_keras_hub
from scanshard.pipelines.cloud_checks import check_cloud_config
from scanshard.pipelines.definition import build_pipeline
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import Config, read_config
from scanshard.support.host import process_settings
from scanshard.support.messages import log


@process_settings()
def compile(config: storage.AnyPath, out: storage.AnyPath) -> None:
    """Write the config's pipeline as a KFP v2 spec. Needs no network."""
    path, checked = storage.absolute(out), read_config(config)
    storage.write_text(path, compiled(checked, check_cloud_config(checked)))
    log.info("Wrote %s.", path)
    for name in dict.fromkeys([checked.train.model, checked.backbone]):
        if name and name.startswith(HUB_PREFIX) and not is_for_keras_hub(name):
            log.warning(
                "%s is taken for a transformer, since `compile` uses no network. If it is convolutional, its job "
                "fails unless the image holds keras-hub. `scanshard submit` checks which it is.",
                name,
            )


def compiled(config: Config, cloud: CloudOptions) -> str:
    from kfp import compiler

    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "pipeline.yaml")
        compiler.Compiler().compile(build_pipeline(config, str(cloud.image), cloud), path)
        return storage.read_bytes(path).decode()
