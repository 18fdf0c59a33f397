"""Gives a step's function a typed, documented parameter for each option of its command."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Container
from typing import Any, Literal, Optional, get_args, get_origin

from scanshard.commands.ending import reporting_errors
from scanshard.support.config.options import declaration_of
from scanshard.support.config.options.declaration import plain_type
from scanshard.support.config.validation import types_of, unset_value, without_unset
from scanshard.support.pseudonyms import key_at

Function = Callable[..., Any]

_OBJECTS = ("convert", "exams")  # which the command line takes as JSON
_COMMON = {
    "key_file": "The key of the pseudonyms. Name a file outside the dataset, since a container keeps none.",
    "error_file": "A file that gets the message of a failure.",
}


def step(
    declaration: type | None = None, without: Container[str] = (), *, has_key: bool = False
) -> Callable[[Function], Function]:
    """The function takes the options that were given as `**options`. It ends on an error with one message."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
        fields = [each for each in dataclasses.fields(declaration) if each.name not in without] if declaration else []
        added = [_parameter(declaration, field) for field in fields]
        common = [name for name in _COMMON if declaration or has_key or name == "error_file"]
        added += [(_keyword(name, str, ""), _COMMON[name]) for name in common]

        @functools.wraps(function)
        def run(*, key_file: str = "", error_file: str = "", **arguments: Any) -> Any:
            options = {name: _as_option(name, arguments.pop(name)) for name in arguments.keys() - own.keys()}
            if any(field.name == "refresh" for field in fields):
                options.setdefault("refresh", True)
            with reporting_errors(error_file), key_at(key_file):
                return function(**arguments, **(without_unset(declaration, options) if declaration else {}))

        parameters = [*own.values(), *(parameter for parameter, _ in added)]
        vars(run)["__signature__"] = signature.replace(parameters=parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        head, found, tail = inspect.cleandoc(function.__doc__ or "").partition("\n\nReturns:")
        head += "" if "Args:" in head else "\n\nArgs:"
        run.__doc__ = head + "".join(f"\n    {each.name}: {text}" for each, text in added) + found + tail
        return run

    return decorate


def _parameter(declaration: Any, field: dataclasses.Field[Any]) -> tuple[inspect.Parameter, str]:
    kind, text = plain_type(types_of(declaration)[field.name]), declaration_of(field).help
    default = unset_value(declaration, field.name)
    if field.name in _OBJECTS:
        return _keyword(field.name, Optional[dict], None), text.replace("a JSON object", "a dict")
    if get_origin(kind) is tuple:
        return _keyword(field.name, list, []), text.partition(" On the command line")[0]
    if get_origin(kind) is Literal:
        text, kind = f"{text} One of: {', '.join(get_args(kind))}.", str
    if field.name == "refresh":  # a pipeline is run again to bring its outputs up to date
        default = True
    if field.default is None and kind in (int, float):
        text += f" {default:g} stands for not given."
    return _keyword(field.name, Optional[kind] if default is None else kind, default), text


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _as_option(name: str, value: Any) -> Any:
    if name in _OBJECTS and value is not None:
        return json.dumps(with_integers(value), sort_keys=True)
    return tuple(value) if isinstance(value, list) else value


def as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Checked options as a component takes them."""
    objects = {name: json.loads(value) for name, value in options.items() if name in _OBJECTS}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()} | objects


def with_integers(value: Any) -> Any:
    """Kubeflow passes every number in a dict or a list as a float.

    >>> with_integers({"size": 64.0, "rate": 0.5, "sides": [1.0]})
    {'size': 64, 'rate': 0.5, 'sides': [1]}
    """
    if isinstance(value, dict):
        return {name: with_integers(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
