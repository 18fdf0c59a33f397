"""Reads the JSON documents that describe stored work, refusing formats from a later release, and users' texts."""

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from scanshard.support import storage
from scanshard.support.errors import ScanshardError

Document = TypeVar("Document", bound=BaseModel)

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("mac_roman", "koi8_r", "gb18030", "big5"),
)


def read_document(path: str, schema: type[Document], newest_version: int, remedy: str) -> Document:
    try:
        content = json.loads(storage.read_bytes(path))
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > newest_version:
            raise ScanshardError(
                f"{path} has format version {version}, and this Scanshard reads up to {newest_version}. "
                "Upgrade Scanshard."
            )
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}"
    except (ValueError, RecursionError):
        cause = "it is not JSON"
    raise ScanshardError(f"{path} is damaged or was not written by Scanshard ({cause}). {remedy}")


def encoding_of(content: bytes) -> str:
    """The encoding of a text file, among those that editors and spreadsheets save in."""
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def write_document(path: str, document: BaseModel) -> None:
    storage.update_bytes(path, (json.dumps(document.model_dump(mode="json"), indent=1) + "\n").encode())
