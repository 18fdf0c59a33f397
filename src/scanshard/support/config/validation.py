"""Checks options against their declarations, and says what is wrong in the user's own terms."""

import dataclasses
import math
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from scanshard.support import plugins, storage
from scanshard.support.config.options import ConvertOptions, declaration_of
from scanshard.support.config.options.declaration import plain_type
from scanshard.support.errors import ScanshardError, did_you_mean

Options = TypeVar("Options")

_FILE_ENDINGS = (".h5", ".keras", ".json", ".txt")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of_kind(kind: str) -> type[ConvertOptions]:
    """A user's own kind may name a subclass of `ConvertOptions` as its `Options`."""
    declared = getattr(plugins.resolve(kind), "Options", None) if ":" in kind else None
    return declared if isinstance(declared, type) and issubclass(declared, ConvertOptions) else ConvertOptions


def parse_options(
    declaration: type[Options],
    values: Mapping[str, Any],
    *,
    where: str = "",
    start: str | None = None,
    also: tuple[str, ...] = (),
) -> Options:
    """Build checked options.

    For a config, `where` names the section, `start` is where its paths begin, and `also` are its other keys.
    """
    fields = {field.name: field for field in dataclasses.fields(declaration)}  # type: ignore[arg-type]
    types, checked = types_of(declaration), {}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in fields:
            raise ScanshardError(f"{where}Unknown option '{name}'. {did_you_mean(name, [*also, *fields])}")
        if value is None:
            continue
        label = f"{where}{name}" if where else flag(name)
        checked[name] = _checked_value(types[name], value, label)
        path = declaration_of(fields[name]).path
        if (
            path in (True, "folder")
            or (path and checked[name].lower().endswith(_FILE_ENDINGS))
            or (name == "weights" and path and checked[name] not in ("imagenet", "none") and ":" not in checked[name])
        ):
            checked[name] = storage.absolute(checked[name], start)
        elif path == "or model":
            checked[name] = model_or_folder(checked[name], start)
    if checked.get("folds") and checked.get("validation"):
        raise ScanshardError(f"{where}'validation' and 'folds' are two ways to split. Keep one of them.")
    if checked.get("folds") and checked.get("negatives_per_positive"):
        raise ScanshardError(f"{where}Every fold also validates, so none may be thinned. Train with --balance instead.")
    if checked.get("overlap", 0) >= checked.get("tile", 512):
        raise ScanshardError(f"{where}The overlap must be less than the tile. Lower it, or raise the tile's side.")
    for name, field in fields.items():
        if name not in checked and field.default is field.default_factory:  # both are MISSING
            raise ScanshardError(f"{where}'{name}' is missing. Add it.")
    return declaration(**checked)


def model_or_folder(text: str, start: str | None = None) -> str:
    """Returns a model's name unchanged, or the absolute path if the text names a folder.

    >>> model_or_folder("hf://owner/model"), model_or_folder("cnn"), model_or_folder("models/dino", "/runs")
    ('hf://owner/model', 'cnn', '/runs/models/dino')
    """
    if ":" in text and not text.startswith(("/", "gs:/")):
        return text
    folder = storage.absolute(text, start)
    return folder if "/" in text or os.path.exists(os.path.join(folder, "config.json")) else text


def sides_in(text: str, name: str) -> tuple[float, float, float]:
    """Reads `N` or `X,Y,Z`, and returns them in the order of a stored volume's axes, which is Z, Y, X.

    >>> sides_in("1, 2, 5", "spacing"), sides_in("2", "spacing")
    ((5.0, 2.0, 1.0), (2.0, 2.0, 2.0))
    """
    try:
        x, y, z = map(float, text.split(",") if "," in text else [text] * 3)
    except ValueError:
        x = y = z = 0
    if not all(0 < side < math.inf for side in (x, y, z)):
        raise ScanshardError(f"{flag(name)} cannot be '{text}'. Give one number above 0, or three as X,Y,Z.")
    return z, y, x


def given(options: Any) -> dict[str, Any]:
    """The options that differ from their defaults."""
    return {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if getattr(options, field.name)
        != (field.default_factory() if callable(field.default_factory) else field.default)
    }


def unset_value(declaration: type, name: str) -> Any:
    """What stands for "not given" in a pipeline's parameter, since not every backend passes None on.

    >>> [unset_value(ConvertOptions, name) for name in ("labels", "size", "validation")]
    ['', 0, 0.2]
    """
    default, annotation = getattr(declaration, name), types_of(declaration)[name]
    if default is not None or (kind := plain_type(annotation)) is bool:
        return default
    if kind not in (int, float):
        return ""
    try:
        _adapter(annotation).validate_python(0)
    except ValidationError:
        return kind(0)
    return kind(-1)


def without_unset(declaration: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, unset_value(declaration, name))}


@cache
def types_of(declaration: type) -> dict[str, Any]:
    return get_type_hints(declaration, include_extras=True)


def _checked_value(annotation: Any, value: Any, label: str) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and get_origin(annotation) is tuple and len(value.split()) == 1:
        value = [value]  # a list of one, without its brackets
    if isinstance(value, list | tuple) and str in get_args(annotation) and type(None) in get_args(annotation):
        value = ",".join("/".join(map(str, part)) if isinstance(part, list | tuple) else str(part) for part in value)
    try:
        checked = _adapter(annotation).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "it should")
        # A whole table, such as a DataFrame, would put its patients' ids in the message.
        shown = f"a {type(value).__name__}" if "\n" in repr(value) else repr(value)
        raise ScanshardError(f"{label} cannot be {shown}: {problem}.") from error
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise ScanshardError(f"{label} cannot be {value!r}: it should be a number.")
    if isinstance(checked, float) and not math.isfinite(checked):
        raise ScanshardError(f"{label} cannot be {value!r}: it should be a finite number.")
    return checked


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True))


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """
    >>> as_flags({"batch_size": 8, "freeze": True, "augment": False, "size": None})
    ['--batch-size=8', '--freeze', '--no-augment']
    """
    return [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={value}"
        for name, value in options.items()
        if value is not None
    ]
