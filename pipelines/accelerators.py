"""The machines that a training job can ask for. A new one is a row here."""

from dataclasses import dataclass
from typing import Any

from scanshard.support.errors import ScanshardError, did_you_mean


@dataclass(frozen=True)
class Accelerator:
    """A machine that a job can ask for."""

    device: str  # cpu, gpu or tpu, as --accelerator takes it
    machine: dict[str, Any]  # Vertex AI's MachineSpec
    regions: tuple[str, ...] = ()  # any, if empty
    runs_tensorflow: bool = True
    is_pod: bool = False  # of several hosts
    lacking_regions: tuple[str, ...] = ()  # that are known not to offer it


_V5E = ("us-central1", "us-east1", "us-west1", "us-west4")
_V6E = ("us-central1", "us-east1", "us-east5", "us-south1", "europe-west4", "asia-northeast1", "southamerica-west1")
_FLAT_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBE_TOPOLOGIES = {
    4: "2x2x1",
    8: "2x2x2",
    16: "2x2x4",
    32: "2x4x4",
    64: "4x4x4",
    128: "4x4x8",
    256: "4x8x8",
    512: "8x8x8",
    1024: "8x8x16",
}


def _by_cores(version: str, cores: int, *regions: str) -> Accelerator:
    machine = {"machine_type": "cloud-tpu", "accelerator_type": f"TPU_{version}", "accelerator_count": cores}
    # TensorFlow on several hosts needs Google's own base image, whose Python is too old for us.
    return Accelerator("tpu", machine, regions, runs_tensorflow=cores == 8, is_pod=cores > 8)


def _by_topology(family: str, chips: int, regions: tuple[str, ...], runs_tensorflow: bool) -> Accelerator:
    machine = {"machine_type": f"{family}-{chips if chips <= 8 else 4}t", "tpu_topology": _FLAT_TOPOLOGIES[chips]}
    return Accelerator("tpu", machine, regions, runs_tensorflow and chips <= 8, is_pod=chips > 8)


def _gpu(machine_type: str, gpu: str, count: int) -> Accelerator:
    machine = {"machine_type": machine_type, "accelerator_type": f"NVIDIA_{gpu}", "accelerator_count": count}
    return Accelerator("gpu", machine, lacking_regions=("europe-west1",) if gpu == "L4" else ())


ACCELERATORS = {
    "cpu": Accelerator("cpu", {"machine_type": "n1-standard-16"}),
    "t4": _gpu("n1-standard-8", "TESLA_T4", 1),
    "l4": _gpu("g2-standard-12", "L4", 1),
    "l4-4": _gpu("g2-standard-48", "L4", 4),
    "a100": _gpu("a2-highgpu-1g", "TESLA_A100", 1),
    "a100-8": _gpu("a2-highgpu-8g", "TESLA_A100", 8),
    "h100-8": _gpu("a3-highgpu-8g", "H100_80GB", 8),
    "v2-8": _by_cores("V2", 8, "us-central1", "europe-west4", "asia-east1"),
    "v3-8": _by_cores("V3", 8, "us-central1", "europe-west4"),
    **{f"v2-{cores}": _by_cores("V2", cores, "us-central1", "europe-west4") for cores in (32, 128, 256, 512)},
    **{f"v3-{cores}": _by_cores("V3", cores, "europe-west4") for cores in (32, 64, 128, 256, 512)},
    **{f"v5e-{chips}": _by_topology("ct5lp-hightpu", chips, _V5E, True) for chips in _FLAT_TOPOLOGIES},
    **{f"v6e-{chips}": _by_topology("ct6e-standard", chips, _V6E, False) for chips in _FLAT_TOPOLOGIES},
    **{
        f"7x-{chips}": Accelerator(
            "tpu", {"machine_type": "tpu7x-standard-4t", "tpu_topology": topology}, ("us-central1",), False, chips > 4
        )
        for chips, topology in _CUBE_TOPOLOGIES.items()
    },
}


def find_accelerator(name: str) -> Accelerator:
    if name.lower() not in ACCELERATORS:
        raise ScanshardError(f"Unknown accelerator '{name}'. {did_you_mean(name, ACCELERATORS)}")
    return ACCELERATORS[name.lower()]
