"""Finds the object that a `module:attribute` name stands for."""

import ast
import importlib
import inspect
import os
import sys
from typing import Any

from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.hashing import fingerprint
from scanshard.support.host import on_leaving


def resolve(name: str) -> Any:
    """Import `module:attribute`, looking in the working folder after the installed packages."""
    module, _, attribute = name.partition(":")
    if not module.startswith("scanshard.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
        on_leaving(_forget_folder, os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ScanshardError(
            f"Cannot load '{name}': {one_line(error)}. Install the module, or run from the folder that holds it."
        ) from error


def _forget_folder(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)


def code_of(name: str) -> str | None:
    """A fingerprint of `module:attribute` and of all in its module that it uses. Comments do not change it."""
    found = resolve(name)
    try:
        statements = ast.parse(inspect.getsource(sys.modules[found.__module__])).body
    except (AttributeError, KeyError, OSError, TypeError):  # it was typed into a notebook, or is compiled
        return None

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
    return fingerprint([ast.unparse(each) for each in used])


def name_of(function: Any) -> str:
    return f"{function.__module__}:{function.__name__}"
