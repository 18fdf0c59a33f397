"""`compile`: the pipeline as Vertex AI will run it."""

import os
import tempfile

from scanshard import storage
from scanshard.config.file import Config, read_config
from scanshard.pipelines.cloud_checks import check_cloud_config
from scanshard.pipelines.definition import build_pipeline
from scanshard.support.console import log
from scanshard.support.host import as_guest


@as_guest()
def compile(config: storage.AnyPath, out: storage.AnyPath) -> None:
    """Write the config's pipeline as a KFP v2 spec. Needs no network."""
    path = storage.absolute(out)
    storage.write_text(path, compiled(read_config(config)))
    log.info("Wrote %s.", path)


def compiled(config: Config) -> str:
    from kfp import compiler

    cloud = check_cloud_config(config)
    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "pipeline.yaml")
        compiler.Compiler().compile(build_pipeline(config, str(cloud.image), cloud), path)
        return storage.read_bytes(path).decode()
