"""The two sorts of result that the public functions return, each of which a notebook shows as a summary."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import pydantic
import yaml

from scanshard.support.notebook import Displayed, NotebookView

Report = Callable[[], str | None]


class Result(Displayed, dict[str, Any]):
    """A plain dict in all but how it is displayed."""

    def __init__(self, values: Mapping[str, Any], summary: str = "", report: Report | None = None) -> None:
        super().__init__(values)
        self._display = NotebookView(summary, report)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # so that a pickle opens without Scanshard


for _dumper in (yaml.Dumper, yaml.SafeDumper, getattr(yaml, "CDumper", None), getattr(yaml, "CSafeDumper", None)):
    if _dumper:
        _dumper.add_representer(Result, yaml.SafeDumper.represent_dict)  # PyYAML knows a dict only by its exact type


class Document(Displayed, pydantic.BaseModel):
    """The content of a JSON file, such as a manifest."""

    _display: NotebookView = pydantic.PrivateAttr(NotebookView())

    def displayed_as(self, summary: str, report: Report | None = None) -> Self:
        self._display = NotebookView(summary, report)
        return self
