"""A record's bytes do not depend on where in memory it is compressed."""

import struct
import threading

import pytest
from isal import igzip_lib

from scanshard.formats.records.framing import ENCODED_LEVEL, RAW_LEVEL, gzip_member, pack_record, unpack_record
from tests.support import noise

THREADS = 600  # with tables of 128 to 1,024 slots, ISA-L alone gives other bytes on about ten of so many stacks


def on_many_stacks(function):
    """The threads stay alive, so that none takes over the stack of another."""
    results, threads, finished, done = [], [], threading.Semaphore(0), threading.Event()

    def run():
        try:
            results.append(function())
        finally:
            finished.release()
        done.wait()

    before = threading.stack_size(2**18 + 2**12)
    try:
        for _ in range(THREADS):
            threads.append(threading.Thread(target=run))
            threads[-1].start()
            finished.acquire()
    finally:
        threading.stack_size(before)
        done.set()
        for thread in threads:
            thread.join()
    assert len(results) == THREADS
    return results


@pytest.mark.parametrize("level", [RAW_LEVEL, ENCODED_LEVEL])
def test_every_thread_packs_a_record_alike(level):
    payloads = [noise(count, count, 100).tobytes() for count in (20, 40, 100, 256)]
    assert len(set(on_many_stacks(lambda: tuple(pack_record(payload, level) for payload in payloads)))) == 1


def test_the_bytes_are_those_that_isal_nearly_always_gives():
    content = struct.pack("<Q", 200) + noise(100, high=100).tobytes()
    plain = on_many_stacks(lambda: igzip_lib.compress(content, RAW_LEVEL, flag=igzip_lib.COMP_GZIP))
    assert gzip_member(content, RAW_LEVEL) == max(plain, key=plain.count)


def test_large_noise_is_searched_only_for_runs_and_alike_in_every_thread():
    tissue, repeats = noise(2**17, high=256, dtype="u1").tobytes(), noise(300, high=256, dtype="u1").tobytes() * 500
    (member,) = set(on_many_stacks(lambda: pack_record(tissue + repeats[:9000] + bytes(9000))))
    assert unpack_record(member) == tissue + repeats[:9000] + bytes(9000)
    assert len(tissue) + 8000 < len(member) < len(tissue) + 10_000
    assert len(pack_record(repeats)) < len(repeats) / 20
