"""How each kind of data is usually laid out.

A module here has `guess(source, folder)`, which gives the case table, or `catalog(source, folder)` if its kind makes
its own items. It may have `suggest(kind, root, files)`, which tells `init` what to write, and
`arranged(source, folder, most_bytes)`, which gives a server's uploads the layout that it needs.
"""

from importlib import import_module
from typing import Any

from scanshard.cases.label_suggestions import Suggestion
from scanshard.sources import is_custom_kind
from scanshard.support.storage.files import Files

_MODULES = {"dicom": "pictures", "images": "pictures"}


def layout_of(kind: str) -> Any:
    return import_module(f"{__name__}.{'custom' if is_custom_kind(kind) else _MODULES.get(kind, kind)}")


def suggestion_for(kind: str, root: str, files: Files) -> Suggestion:
    suggest = getattr(layout_of(kind), "suggest", None)
    return suggest(kind, root, files) if suggest else Suggestion()
