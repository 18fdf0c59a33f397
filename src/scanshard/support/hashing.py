"""Hashes that are the same in every process and release, unlike Python's own."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import xxhash


def fingerprint(value: Any) -> str:
    """A digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def content_digest(content: bytes) -> str:
    """Returns the digest by which a model recognises an image or a text that it has seen."""
    return xxhash.xxh3_64_hexdigest(content)


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def pseudonym(scope: str, identifier: str) -> str:
    """What a dataset holds in place of a patient id or UID."""
    return _digest(f"{scope}\0{identifier}").hex()


def seeded_order(seed: int, key: str) -> bytes:
    """Returns a sort key that shuffles. Two keys keep their order whatever else is in the list."""
    return _digest(f"{seed}\0{key}")


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).digest()
