"""Tells which encoding a text file has."""

import codecs
import itertools
import re
from collections.abc import Iterator
from functools import lru_cache

from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log

_CODE_PAGES = [
    "cp1250",
    "cp1251",
    "cp1252",
    "cp1253",
    "cp1254",
    "cp1255",
    "cp1256",
    "cp1257",
    "cp874",
    "koi8_r",
    "cp932",
    "gb18030",
    "euc_kr",
    "cp950",
]
# Each language's letters beyond ASCII. A few words are too few for statistics, but they keep to one alphabet.
_ALPHABETS = {
    "cp1252": ("àâæçéèêëîïôœùûüÿ", "áéíñóúü", "áâãàçéêíóôõú", "äöüßé", "åäöæøéšž", "áðéíóúýþæö"),
    "cp1250": ("áčďéěíňóřšťúůýž", "ąćęłńóśźż", "áäčďéíĺľňóôŕšťúýž", "čćđšž", "ăâîşţ"),
    "cp1254": ("çğıİöşüâîû",),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
    "mac_roman": ("àâæçéèêëîïôœùûüÿ", "áéíñóúü", "äöüßé"),
}
_PUNCTUATION = "ªº¿¡«»°£€§©®±µ\xa0\u2013\u2014\u2018\u2019\u201c\u201d\u201e\u2026"
_MISPLACED = re.compile("[a-z][¿¡«»°£€§©®±µ\u201c\u201d\u201e][a-z]|[ªº][a-z]")  # marks where a letter belongs
_LIKE_UTF_8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_WESTERN = re.compile(r"[\x00-\x7f\xa0\xa3\xa7\xab\xb0-\xb2\xb5\xbb\xc0-\xdd\xdf-\xef\xf1-\xfc\u2013-\u20ac]*")
_SAMPLE_BYTES = 2**20
_EXAMPLE_LENGTH = 40


def text_encoding(path: str, content: bytes) -> str:
    """Returns the encoding that the content has. Any but Unicode is a guess, and a warning says so."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding: str | None = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig" if _is_text(content, "utf-8-sig") else _code_page(path, content)
    if encoding is None or not _is_text(content, encoding):
        raise ScanshardError(f"{path} is not text in one known encoding. Save it as UTF-8.")
    return encoding


def _is_text(content: bytes, encoding: str) -> bool:
    """Decodes a piece at a time, since a whole corpus as one string can take four times its bytes."""
    pieces = (content[start : start + _SAMPLE_BYTES] for start in range(0, len(content), _SAMPLE_BYTES))
    texts = codecs.iterdecode(pieces, encoding)
    try:
        return "\0" not in next(texts, "")[:4096] and all(texts)
    except UnicodeError:
        return False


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
    words = b" ".join(re.findall(rb"[^\s,;]*[\x80-\xff][^\r\n,;\t]*", content[:_SAMPLE_BYTES]))
    text = _decoded(content, "cp1252")
    if text is not None and _WESTERN.fullmatch(text) and max(map(len, high), default=0) <= 2:
        # Only the likeliest reading: the same bytes are other letters in Czech, Hungarian or Latvian.
        encoding = None if _LIKE_UTF_8.search(content) else "cp1252"
    else:
        guesses = itertools.chain(_by_alphabet(words), _by_statistics(words), ["cp1252"])
        encoding = next((guess for guess in guesses if _decoded(content, guess)), None)
    if encoding:
        _show_guess(path, encoding, _example(words.decode(encoding, "replace")))
    return encoding


def _by_alphabet(words: bytes) -> Iterator[str]:
    if len(re.findall(rb"[\x80-\xff]", words)) > len(re.findall(rb"[A-Za-z]", words)):
        return  # not a Latin script
    for encoding, alphabets in _ALPHABETS.items():
        text = words.decode(encoding, "replace")
        letters = {each for each in set(text) if not each.isascii() and each not in _PUNCTUATION}
        if not _MISPLACED.search(text) and any(letters <= set(each + each.upper()) for each in alphabets):
            yield encoding


def _by_statistics(words: bytes) -> Iterator[str]:
    from charset_normalizer import from_bytes

    yield from (guess.encoding for guess in from_bytes(words, cp_isolation=_CODE_PAGES))


def _example(text: str) -> str:
    """Returns words that each show a new letter, since a wrong guess may spoil only a few letters."""
    shown: list[str] = []
    for word in dict.fromkeys(word.strip('"') for word in text.split()):
        if not all(letter.isascii() or letter in "".join(shown) for letter in word):
            shown.append(word[:_EXAMPLE_LENGTH])
        if len(" ".join(shown)) >= _EXAMPLE_LENGTH:
            break
    return " ".join(shown)


@lru_cache(maxsize=64)  # one command may open a table several times
def _show_guess(path: str, encoding: str, example: str) -> None:
    log.warning(
        "%s is not UTF-8, and is read as %s: '%s'. If that is wrong, save it as UTF-8.", path, encoding, example
    )
