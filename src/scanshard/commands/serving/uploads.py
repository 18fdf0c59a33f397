"""Turns one instance of a request into a source that `predict` could read."""

import csv
import io
import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

import pybase64

from scanshard.formats.tables import TABLE_NAME
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line

MOST_MEMBERS = 10_000  # of a zip
INFLATED_SHARE = 4  # times the largest body, which a zip may inflate to

_SMALL_BYTES = 2**24
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
# Some readers go by a file's ending, and an upload need have no name.
_ENDINGS = {
    rb".{128}DICM": ".dcm",
    rb"\x89PNG": ".png",
    rb"\xff\xd8": ".jpg",
    rb"II[*+]\x00|MM\x00[*+]": ".tif",
    rb"\x1f\x8b": ".nii.gz",
    rb".{344}n\+1|.{4}n\+2": ".nii",
    rb"NRRD": ".nrrd",
    rb"RIFF.{4}WEBP": ".webp",
    rb"GIF8": ".gif",
    rb"BM": ".bmp",
}
_FORMS = 'Give each instance as {"b64": FILE}, {"text": TEXT} or {"path": PATH}.'


class Instance(NamedTuple):
    """One input of a request."""

    form: str  # "b64", "text" or "path", or "bytes" for a plain upload
    value: Any
    name: str = ""

    @classmethod
    def parse(cls, given: Any) -> Self:
        forms = [name for name in ("b64", "text", "path") if name in given] if isinstance(given, dict) else []
        if len(forms) != 1 or not isinstance(given[forms[0]], str):
            raise ScanshardError(f"This instance holds no input, or several. {_FORMS}")
        if not isinstance(name := given.get("name") or "", str):
            raise ScanshardError("This instance's name is no text. Give the file's name, or leave it out.")
        return cls(forms[0], given[forms[0]], name)

    @property
    def is_one_small_file(self) -> bool:
        is_zip = self.value.startswith({"bytes": _ZIP, "b64": "UEs"}.get(self.form, ()))
        return self.form != "path" and not (is_zip or self._is_table) and len(self.value) < _SMALL_BYTES

    @property
    def _is_table(self) -> bool:
        return self.form != "text" and bool(TABLE_NAME.search(self.name))

    def files(self, text_column: str | None, most_bytes: float, stem: str = "") -> Iterator[tuple[str, str, bytes]]:
        """Yields the id, the path and the content of each file. A model of text has a `text_column`.

        With a `stem`, a single file is stored under that and not under its id.
        """
        name = posixpath.basename(_inside(self.name))
        content = b"" if self.form == "text" else _decoded(self.value)
        if content.startswith(_ZIP) and not self._is_table:  # a workbook is a zip too
            yield from ((path, path, own) for path, own in _members(content, most_bytes))
        elif text_column and not self._is_table:
            rows = ("id", text_column), (f"{stem}.csv" if stem else name or "text", _text_of(content or self.value))
            csv.writer(table := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
            yield name or "text", f"{stem or 'text'}.csv", table.getvalue().encode("utf-8-sig")
        elif self.form == "text":
            raise ScanshardError('This model takes no text. Give the file as {"b64": FILE}.')
        else:
            ending = next((own for start, own in _ENDINGS.items() if re.match(start, content, re.DOTALL)), "")
            name = name if re.search(r"\.[a-zA-Z]\w*$", name) else (name or "scan") + ending
            yield name, stem + (ending or posixpath.splitext(name)[1]) if stem else name, content


def allowed(path: str, root: str | None) -> str:
    """The whole path, if it lies in `root` and leads nowhere else. The refusal does not tell whether it exists."""
    if not root:
        raise ScanshardError("This server reads no paths. Send the file itself, or start the server with --root.")
    refusal = ScanshardError(f"That path does not lie in {root}, which is all that this server reads.")
    if not path.isprintable() or ".." in path.split("/") or ("://" in path and not storage.is_remote(path)):
        raise refusal
    whole = storage.join(root, path).rstrip("/")
    if not f"{whole}/".startswith(f"{root}/"):
        raise refusal
    if not storage.is_remote(root):
        inside = os.path.join(os.path.realpath(root), "")
        if not all(f"{os.path.realpath(own)}/".startswith(inside) for own in _with_all_below(whole)):
            raise refusal
    return whole


def _with_all_below(path: str) -> Iterator[str]:
    yield path
    if not storage.exists(path):
        yield from (storage.join(path, file.path) for file in storage.walk(path))


def _decoded(value: str | bytes) -> bytes:
    with suppress(ValueError):
        if isinstance(value, str):  # Google's clients may use the URL's alphabet, and leave out the padding
            plain = value.replace("-", "+").replace("_", "/")
            value = pybase64.b64decode(plain if plain.endswith("=") else plain + "==")
        if value:
            return value
    raise ScanshardError("The file is empty, or its b64 is not base64. Send it again.")


def _text_of(value: str | bytes) -> str:
    with suppress(UnicodeError):
        if (found := (value.encode() if isinstance(value, str) else value).decode("utf-8-sig")).strip():
            return found
    raise ScanshardError("The text is empty, or is not in UTF-8. Send it again.")


def _inside(name: str) -> str:
    r"""
    >>> _inside("../../etc/passwd"), _inside("C:\\scans\\a.dcm"), _inside("/")
    ('etc/passwd', 'C:/scans/a.dcm', '')
    """
    parts = re.split(r"[/\\]", name.encode(errors="replace").decode())
    return "/".join(part for part in parts if part.strip("."))


def _members(content: bytes, most_bytes: float) -> Iterator[tuple[str, bytes]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [own for own in archive.infolist() if not own.is_dir()]
            if len(members) > MOST_MEMBERS or sum(own.file_size for own in members) > most_bytes:
                raise ScanshardError(
                    f"The zip holds over {MOST_MEMBERS:,} files or {most_bytes / 1e6:,.0f} MB. Send less at once."
                )
            if any(own.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for own in members):
                raise ValueError("it is compressed with another method than deflate")  # whose size has no bound
            if len({_inside(own.filename) for own in members} - {""}) < max(len(members), 1):
                raise ValueError("it is empty, or two of its files have one name")
            for own in members:
                with archive.open(own) as file:
                    yield _inside(own.filename), file.read(own.file_size + 1)
    except ScanshardError:
        raise
    except Exception as error:  # zipfile raises many kinds
        raise ScanshardError(f"The zip cannot be read ({one_line(error)}). Zip the files again, plainly.") from error
