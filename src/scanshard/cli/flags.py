"""Gives a command one flag for each field of an options class."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from scanshard.support.console import VERBOSE_VARIABLE


def _be_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[VERBOSE_VARIABLE] = "1"


Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show the libraries' logs and tracebacks.", callback=_be_verbose)
]


def with_flags(declaration: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command takes them as `**options`, with None for each flag that was not given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        flags = [_flag(field) for field in dataclasses.fields(declaration) if field.metadata]
        command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind, name = _plain(field.type), "--" + field.name.replace("_", "-")
    text = field.metadata["help"]
    if field.metadata["kinds"]:
        text = f"{', '.join(field.metadata['kinds'])}: {text}"
    if field.default is not None and field.default is not False:
        text += f"  [default: {'on' if field.default is True else field.default}]"
    if kind is bool:
        option = typer.Option(name if field.default is False else f"{name}/--no-{name[2:]}", help=text)
    elif get_origin(kind) is Literal:
        kind, option = str, typer.Option(name, help=text, metavar="|".join(get_args(kind)))
    else:
        metavar = "PATH" if field.metadata["path"] else {int: "N", float: "X", str: "TEXT"}[kind]
        option = typer.Option(name, help=text, metavar=metavar)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _plain(annotation: Any) -> Any:
    """The type under `| None` and `Annotated`."""
    while get_origin(annotation) not in (None, Literal):
        annotation = get_args(annotation)[0]
    return annotation
