"""`tf.train.Example`, described to protobuf directly so that conversion never imports TensorFlow."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from numpy.typing import NDArray

Feature: TypeAlias = bytes | str | int | float | Sequence[int] | Sequence[float] | NDArray[Any]

_LONGEST_REMEMBERED = 256  # characters; a longer text is a document, which would only fill the cache
_SCHEMA = """
name: "example.proto" package: "scanshard" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""  # On the wire a map is a list of entries. Declaring it as one fixes their order, and so the shard's bytes.


@cache
def _example_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("scanshard.Example"))


def encode_example(features: Mapping[str, Feature]) -> bytes:
    parts: list[bytes] = []
    for name, value in features.items():
        if isinstance(value, bytes):  # protobuf would copy an image three times
            parts += (_bytes_heading(name, len(value)), value)
        elif isinstance(value, int) or (isinstance(value, str) and len(value) <= _LONGEST_REMEMBERED):
            parts.append(_repeated_entry(name, value))
        else:
            parts.append(_entry(name, value))
    return b"".join([_opening(1, sum(map(len, parts))), *parts]) if parts else b""


def _entry(name: str, value: Feature) -> bytes:
    """Serialises one feature as an entry in an Example's map."""
    features = _example_type()().features
    feature = features.feature.add(key=name).value
    if isinstance(value, str):
        feature.bytes_list.value.append(value.encode())
    elif isinstance(value, int):
        feature.int64_list.value.append(int(value))
    else:
        values = np.ravel(value)
        (feature.float_list if values.dtype.kind == "f" else feature.int64_list).value.extend(values.tolist())
    return features.SerializeToString()


_repeated_entry = lru_cache(maxsize=256)(_entry)  # most features are the same in one record after another


def _bytes_heading(name: str, length: int) -> bytes:
    """Returns the bytes that precede the value in an entry of bytes.

    They are built from the innermost field outwards.
    """
    heading = _opening(1, length)  # BytesList.value
    heading = _opening(1, len(heading) + length) + heading  # Feature.bytes_list
    heading = _opening(1, len(name.encode())) + name.encode() + _opening(2, len(heading) + length) + heading  # Entry
    return _opening(1, len(heading) + length) + heading  # Features.feature


def _opening(field: int, length: int) -> bytes:
    """The tag and the length that open a field of bytes or a message, in protobuf's wire format."""
    opening = [field << 3 | 2]
    while length > 0x7F:
        opening.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*opening, length])


def decode_example(payload: bytes) -> dict[str, list[Any]]:
    """Each feature's values. Raises protobuf's `DecodeError` if the payload is no Example."""
    features = {}
    for entry in _example_type().FromString(payload).features.feature:
        list_name = entry.value.WhichOneof("kind")
        features[entry.key] = list(getattr(entry.value, list_name).value) if list_name else []
    return features
