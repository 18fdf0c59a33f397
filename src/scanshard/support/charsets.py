"""Tells which encoding a text file has."""

import codecs
import re
from functools import lru_cache

from scanshard.support.console import log
from scanshard.support.errors import ScanshardError

_CODE_PAGES = [
    "cp1250",
    "cp1251",
    "cp1252",
    "cp1253",
    "cp1254",
    "cp1255",
    "cp1256",
    "cp932",
    "gb18030",
    "euc_kr",
    "cp950",
]
_LIKE_UTF_8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_WESTERN = re.compile(r"[\x00-\x7f\xa0\xa3\xa7\xab\xb0-\xb2\xb5\xbb\xc0-\xdd\xdf-\xef\xf1-\xfc\u2013-\u20ac]*")
_SAMPLE_BYTES = 2**20


def text_encoding(path: str, content: bytes) -> str:
    """Judged by the content. Anything but Unicode and Western Windows text is a guess, and is shown as one."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding: str | None = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig" if _decoded(content, "utf-8-sig") is not None else _code_page(path, content)
    if encoding is None or _decoded(content, encoding) is None:
        raise ScanshardError(f"{path} is not text in one known encoding. Save it as UTF-8.")
    return encoding


def _decoded(content: bytes, encoding: str) -> str | None:
    try:
        text = content.decode(encoding)
    except UnicodeError:
        return None
    return None if "\0" in text[:4096] else text


def _code_page(path: str, content: bytes) -> str | None:
    high = re.findall(rb"[\x80-\xff]+", content[:_SAMPLE_BYTES])
    # Other text seldom reads as UTF-8 by chance, so a mix of the two is a damaged UTF-8 file.
    if b"\0" in content[:4096] or 2 * sum(not _LIKE_UTF_8.sub(b"", run) for run in high) >= len(high) > 0:
        return None
    text = _decoded(content, "cp1252")
    if text is not None and _WESTERN.fullmatch(text) and max(map(len, high), default=0) <= 2:
        return None if _LIKE_UTF_8.search(content) else "cp1252"

    from charset_normalizer import from_bytes

    words = b" ".join(re.findall(rb"[^\s,;]*[\x80-\xff][^\r\n,;\t]*", content[:_SAMPLE_BYTES]))
    guess = next(
        (each for each in from_bytes(words, cp_isolation=_CODE_PAGES) if _decoded(content, each.encoding)), None
    )
    encoding = guess.encoding if guess else "cp1252" if text is not None else None
    if encoding:
        _show_guess(path, encoding, words.decode(encoding, "replace")[:40])
    return encoding


@lru_cache(maxsize=64)  # one command may open a table several times
def _show_guess(path: str, encoding: str, example: str) -> None:
    log.warning(
        "%s is not UTF-8, and is read as %s: '%s'. If that is wrong, save it as UTF-8.", path, encoding, example
    )
