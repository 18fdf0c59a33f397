"""Finds the object that a `module:attribute` name stands for."""

import ast
import importlib
import inspect
import os
import sys
import textwrap
from typing import Any

from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.hashing import fingerprint
from scanshard.support.host import on_leaving

_first_seen: dict[str, tuple[Any, str]] = {}  # for each name: the import that it came from, and its code then


def resolve(name: str) -> Any:
    """Import `module:attribute`, looking in the working folder after the installed packages."""
    module, _, attribute = name.partition(":")
    if not module.startswith("scanshard.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
        on_leaving(_forget_folder, os.getcwd())
    if module not in sys.modules:
        importlib.invalidate_caches()  # a notebook may have written the file a moment ago
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        remedy = "Install the module, or run from the folder that holds it."
        if module == "__main__":
            remedy = "Other processes cannot see a notebook or a script, so save the code as a module and name that."
        raise ScanshardError(f"Cannot load '{name}': {one_line(error)}. {remedy}") from error


def _forget_folder(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)


def code_of(name: str) -> str | None:
    """Returns a fingerprint of the code of `module:attribute`, and of whatever it uses in its module.

    Comments do not change it.
    """
    found = resolve(name)
    try:
        statements = ast.parse(inspect.getsource(sys.modules[found.__module__])).body
    except (AttributeError, KeyError, OSError, TypeError):
        return _code_in_a_cell(found)

    def names_in(statement: ast.stmt, context: type) -> set[str]:
        return {each.id for each in ast.walk(statement) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}

    def defined_by(statement: ast.stmt) -> set[str]:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return {statement.name}
        return names_in(statement, ast.Store) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()

    # The rest of the module may be the very script that asks for more epochs.
    wanted, used = {getattr(found, "__name__", name.partition(":")[2])}, list[ast.stmt]()
    while more := [each for each in statements if each not in used and defined_by(each) & wanted]:
        used += more
        wanted = wanted.union(*(names_in(each, ast.Load) for each in more))
    code = fingerprint([ast.unparse(each) for each in used])
    _require_current(name, sys.modules[found.__module__], code)
    return code


def _code_in_a_cell(found: Any) -> str | None:
    """A notebook keeps the source of each function, though not of the whole. Compiled code has none."""
    functions = filter(inspect.isfunction, vars(found).values()) if isinstance(found, type) else [found]
    try:
        return fingerprint([ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))) for each in functions])
    except (OSError, SyntaxError, TypeError):
        return None


def _require_current(name: str, module: Any, code: str) -> None:
    """Python keeps running a module as it was imported, and the result would be filed under the edited code."""
    spec, first = _first_seen.get(name, (None, code))
    if spec is not None and spec is module.__spec__ and first != code:
        raise ScanshardError(
            f"{module.__file__} has changed since this process imported it. "
            f"Restart the kernel, or call importlib.reload(sys.modules['{module.__name__}'])."
        )
    _first_seen[name] = module.__spec__, code


def name_of(function: Any) -> str:
    return f"{function.__module__}:{function.__name__}"
