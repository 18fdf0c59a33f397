"""One self-contained HTML page. All text is escaped, and the page may load nothing from elsewhere."""

import base64
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Literal

import jinja2

from scanshard.support import storage


@dataclass(frozen=True)
class Picture:
    """A picture that is embedded in the page."""

    content: bytes  # PNG, JPEG or SVG
    description: str
    caption: str = ""

    @property
    def address(self) -> str:
        subtype = {b"\x89": "png", b"<": "svg+xml"}.get(self.content[:1], "jpeg")
        return f"data:image/{subtype};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    """A heading over a table and pictures. It is left out if it has neither."""

    heading: str
    note: str = ""
    table: Sequence[Sequence[Any]] = ()  # the first row is the header
    pictures: Sequence[Picture] = ()
    layout: Literal["charts", "gallery", "wide"] = "charts"


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    summary: str
    sections: Sequence[Section]
    warnings: Sequence[str] = field(default_factory=list)

    def html(self) -> str:
        source = resources.files(__package__).joinpath("page.html").read_text()
        text = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source).render(page=self)
        return text.encode(errors="backslashreplace").decode()  # a file's name may hold bytes that are no text

    def write(self, path: str) -> None:
        storage.write_text(path, self.html())


def settings(values: Mapping[str, Any], hidden: Container[str] = ()) -> str:
    """
    >>> settings({"size": 128, "fold": None, "freeze": False, "seed": 0})
    'size 128, seed 0'
    """
    shown = {name: value for name, value in values.items() if value is not None and value is not False}
    return ", ".join(f"{name} {value}" for name, value in shown.items() if name not in hidden)
