"""The compact structures of planning behave as the lists and dicts that they stand for."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.full_size import plan_dicom, plan_rsna
from scanshard.support import storage
from scanshard.support.columns import ByPath, PositionsByKey
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import Files
from scanshard.support.storage.local import LocalStore
from tests.support import SerialExecutor, convert, write_csv

NAMES = st.text("ab/.\xe9\uffee\U0001f600", max_size=5)


@given(st.dictionaries(NAMES, st.tuples(st.integers(-1, 2**62), st.integers(-(2**71), 2**104))), NAMES)
def test_a_listing_in_columns_holds_the_same_files(described, asked):
    listed = [FileInfo(path, *rest) for path, rest in described.items()]
    files, expected = Files.of(listed), sorted(listed)
    assert list(files) == files[:] == [files[row] for row in range(len(files))] == expected
    assert files.rows_of([*described, asked]).tolist() == [
        sorted(described).index(path) if path in described else -1 for path in (*described, asked)
    ]


@given(st.lists(NAMES), st.integers(-3, 3))
def test_names_are_found_by_key_even_if_hashes_collide(names, key):
    found = PositionsByKey(names, lambda name: -len(name))  # -1 and -2 have one hash
    assert found[key] == [at for at, name in enumerate(names) if -len(name) == key]
    assert (key in found) == bool(found[key])


@given(st.lists(st.tuples(NAMES, st.integers(0, 3), st.integers(-1, 2))))
def test_paths_that_share_values_behave_as_a_list_of_pairs(rows):
    found = ByPath.of((path, value) for path, value, _ in rows)
    assert list(found.where(bool)) == [(path, value) for path, value, _ in rows if value]
    assert list(found.without(["a"])) == [(path, value) for path, value, _ in rows if path != "a"]
    divided = found.divided(np.array([code for *_, code in rows], int), lambda *pair: pair)
    assert list(divided) == [(path, (value, code)) for path, value, code in rows]
    assert len(divided.values) == len({row[1:] for row in rows})


def test_the_source_is_listed_once_and_each_input_is_read_once(rsna_folder, tmp_path, monkeypatch):
    listings, list_files, checksummed = [], LocalStore.list_files, []
    monkeypatch.setattr(LocalStore, "list_files", lambda self, path: listings.append(path) or list_files(self, path))
    monkeypatch.setattr(storage, "checksum", checksummed.append)
    convert("rsna", rsna_folder, tmp_path)
    assert (listings.count(str(rsna_folder)), checksummed) == (1, [])


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_planning_takes_a_few_hundred_bytes_for_each_input(tmp_path):
    for plan, most in ((plan_rsna, 450), (plan_dicom, 500)):
        plan(str(tmp_path / f"{plan.__name__}-imports"), 500)
        few, many = (peak_bytes(lambda: plan(str(tmp_path / f"{plan.__name__}-{n}"), n)) for n in (20_000, 40_000))  # noqa: B023
        assert (many - few) / 20_000 < most


def test_a_corpus_is_not_in_memory_while_it_is_converted(tmp_path):
    class Measuring(SerialExecutor):
        def run(self, stage, task_files, *, run_locally=False):
            held[stage] = tracemalloc.get_traced_memory()[0]
            super().run(stage, task_files)

    held, texts = {}, [f"{os.urandom(50).hex()} " * 500 for _ in range(200)]
    write_csv(
        tmp_path / "in/notes.csv", [("text", "label"), *((text, number % 2) for number, text in enumerate(texts))]
    )
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    options = {"tokenizer": tmp_path / "vocab.txt", "max_tokens": 4}
    convert("text", tmp_path / "in", tmp_path / "imports", **options)
    peak_bytes(lambda: convert("text", tmp_path / "in", tmp_path / "out", Measuring(), **options))
    assert held["write"] < sum(map(len, texts)) / 5
