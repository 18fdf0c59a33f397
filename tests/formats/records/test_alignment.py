"""Padding changes no record, and stock TensorFlow stops just where it is expected to in a file without padding."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scanshard.formats.records.alignment import aligned, members_reached
from scanshard.formats.records.framing import member_checksum, pack_record, unpack_record
from tests.refills import BYTES, NEAR, REFILL, around_last_refill, payload_packed_in, through_tensorflow


@given(st.binary(max_size=300))
def test_padding_changes_nothing_but_the_length(payload):
    plain = pack_record(payload)
    member = aligned(plain)
    assert len(member) in range(len(plain), len(plain) + 16)
    assert len(member) % 16 == 0
    assert (unpack_record(member), member_checksum(member)) == (payload, member_checksum(plain))
    assert gzip.decompress(member) == gzip.decompress(plain)
    assert aligned(member) == member


def missed(path, members):
    """How many members stock TensorFlow misses, which must be what was expected."""
    path.write_bytes(content := b"".join(members))
    expected = members_reached(np.array(list(map(len, members))), lambda start, size: content[start : start + size])
    assert len(through_tensorflow(path)) == expected
    return len(members) - expected


@pytest.mark.parametrize("straddles", [0, 1, 3])
def test_where_tensorflow_stops_is_known(tmp_path, straddles):
    lost = {past: missed(tmp_path / "f", list(map(pack_record, around_last_refill(straddles, past)))) for past in NEAR}
    assert {lost[past] for past in range(1, 9)} == {5}
    assert {lost[past] for past in NEAR if not 0 < past <= 10} == {0}


@pytest.mark.parametrize("beyond", [-1, 0, 1, 4, 5])
def test_a_straddle_loses_nothing_if_the_file_goes_on_past_the_buffer(tmp_path, beyond):
    members = [pack_record(payload_packed_in(length)) for length in (REFILL + 4, REFILL - 4 + beyond)]
    assert missed(tmp_path / "f", members) == (beyond <= 0)


def test_where_tensorflow_stops_is_known_among_random_records(tmp_path):
    random = np.random.default_rng(0)
    pool = [pack_record(BYTES[start:][: random.integers(0, 900)]) for start in random.integers(0, 10**5, 300)]
    files = ([pool[at] for at in random.integers(0, 300, random.integers(600, 2500))] for _ in range(60))
    assert sum(missed(tmp_path / "f", members) for members in files)
