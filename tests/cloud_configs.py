"""Configs for Vertex AI."""

import yaml

import scanshard

IMAGE = "registry.example/scanshard@sha256:" + "0" * 64
DATAFLOW_IMAGE = IMAGE.replace("scanshard", "scanshard-dataflow")
KEY = "projects/my-project/locations/us-central1/keyRings/ring/cryptoKeys/key"
CLOUD = {
    "project": "my-project",
    "region": "us-central1",
    "service_account": "runner@my-project.iam.gserviceaccount.com",
    "image": IMAGE,
    "tpu_image": IMAGE.replace("scanshard", "tpu"),
    "accelerator": "v5e-8",
}


def write_config(folder, cloud=None, **sections):
    config = {"name": "My Run", "output": "gs://bucket/run", "convert": {"kind": "rsna", "source": "gs://bucket/rsna"}}
    (folder / "c.yaml").write_text(yaml.safe_dump(config | {"cloud": CLOUD | (cloud or {})} | sections))
    return folder / "c.yaml"


def compiled(config):
    scanshard.compile(config, config.with_name("spec.yaml"))
    return yaml.safe_load(config.with_name("spec.yaml").read_text())
