"""Finds the object that a `module:attribute` name stands for."""

import importlib
import os
import sys
from typing import Any

from scanshard.support.errors import ScanshardError, one_line


def resolve(name: str) -> Any:
    """Import `module:attribute`, looking in the working folder after the installed packages."""
    module, _, attribute = name.partition(":")
    if not module.startswith("scanshard.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ScanshardError(
            f"Cannot load '{name}': {one_line(error)}. Install the module, or run from the folder that holds it."
        ) from error


def name_of(function: Any) -> str:
    return f"{function.__module__}:{function.__name__}"
