"""`demo`: the whole pipeline on synthetic data."""

from typing import Any

from scanshard.pipelines.local import run
from scanshard.support import plugins, storage
from scanshard.support.errors import ScanshardError, did_you_mean
from scanshard.support.host import process_settings
from scanshard.support.messages import log

_DEMOS = {
    "rsna": (
        "scanshard.commands.synthetic.ct:write_rsna",
        "convert: {kind: rsna, source: synthetic-rsna, validation: 0.25}\ntrain: {model: cnn, epochs: 15}\n",
    ),
    "hubmap": (
        "scanshard.commands.synthetic.slides:write_hubmap",
        "convert: {kind: hubmap, source: synthetic-hubmap, tile: 64, overlap: 16, downscale: 2}\n"
        "train: {model: unet, epochs: 10}\n",
    ),
    "volumes": (
        "scanshard.commands.synthetic.volumes:write_volumes",
        "convert: {kind: volumes, source: synthetic-volumes, validation: 0.25}\ntrain: {model: unet3d, epochs: 4}\n",
    ),
}


@process_settings()
def demo(kind: str = "rsna", out: storage.AnyPath = "scanshard-demo") -> dict[str, Any]:
    """Write synthetic data and a config into `out`, and run the pipeline there. Returns the metrics."""
    if kind not in _DEMOS:
        raise ScanshardError(f"There is no demo of '{kind}'. {did_you_mean(kind, _DEMOS)}")
    folder, (writer, steps) = storage.absolute(out), _DEMOS[kind]
    config = storage.join(folder, f"demo-{kind}.yaml")
    if not storage.exists(config):  # written last, so its data is whole
        if storage.list_files(storage.join(folder, "dataset")) and not any(
            storage.exists(storage.join(folder, f"demo-{other}.yaml")) for other in _DEMOS
        ):
            raise ScanshardError(f"{folder} holds another run, which the demo would replace. Choose another --out.")
        source = storage.join(folder, f"synthetic-{kind}")
        log.info("Writing synthetic data to %s.", source)
        plugins.resolve(writer)(source)
        storage.write_text(config, f"name: demo-{kind}\noutput: .\n{steps}predict: {{split: validation}}\n")
    return run(config)
