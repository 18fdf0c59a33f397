"""Kubeflow components for any `@dsl.pipeline`, from `convert` to `register`.

    data = components.convert(kind="dicom", source=scans, destination=f"{out}/dataset", labels=labels)
    model = components.train(dataset=data.outputs["dataset"], destination=f"{out}/model", epochs=3)

Each takes the options of its command as typed parameters. Data goes by its path, as a string, and no step writes into
its input. Cards, metrics and reports are artifacts. They run in the image that `SCANSHARD_IMAGE` names.
"""

from typing import Any

__all__ = ["convert", "embed", "evaluate", "package", "predict", "register", "train", "verify"]


def __getattr__(name: str) -> Any:
    """Builds a component on first use. A running step imports this package too, and has no use for one."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from scanshard.components import steps
    from scanshard.components.building import as_component

    return as_component(getattr(steps, name))


def __dir__() -> list[str]:
    return __all__
