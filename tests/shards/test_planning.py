from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from scanshard.cases.dealing import split_groups
from scanshard.shards.layout import pack
from scanshard.shards.plan import plan_batches, shuffled
from scanshard.sources.items import Item, each_item, items_of
from scanshard.support.hashing import seeded_order

HOLD_OUT = {"train": 0.8, "validation": 0.2}


def shares_of(groups, split_of, split):
    total, held = Counter(), Counter()
    for group, counts in groups.items():
        total.update(counts)
        held.update(counts if split_of[group] == split else {})
    return {label: held[label] / total[label] for label in total}


@given(st.integers(60, 400), st.integers(0, 999))
def test_splits_are_stratified(count, seed):
    random = np.random.default_rng(seed)
    groups = {
        f"g{number}": {0: int(random.integers(100, 300))}
        | ({1: int(random.integers(5, 40))} if number % 3 == 0 else {})
        for number in range(count)
    }
    for share in shares_of(groups, split_groups(groups, HOLD_OUT, seed), "validation").values():
        assert share == pytest.approx(0.2, abs=0.04)


@given(
    st.lists(st.dictionaries(st.integers(0, 2), st.integers(1, 500), min_size=1), min_size=2, max_size=12),
    st.integers(2, 12),
)
def test_every_group_gets_a_split_and_no_split_is_empty(counts, folds):
    groups = {f"g{number}": each for number, each in enumerate(counts)}
    folds = min(folds, len(groups))
    for shares in (
        HOLD_OUT,
        {"train": 0.01, "validation": 0.99},
        {f"fold{number}": 1 / folds for number in range(folds)},
    ):
        split_of = split_groups(groups, shares, 0)
        assert split_of.keys() == groups.keys()
        assert set(split_of.values()) == shares.keys()


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_reaches_both_splits_and_a_huge_group_trains(seed):
    groups = {f"g{number}": {0: 5} for number in range(20)} | {"rare1": {1: 1}, "rare2": {1: 1}, "huge": {0: 300}}
    split_of = split_groups(groups, HOLD_OUT, seed)
    assert split_of["rare1"] != split_of["rare2"]
    assert split_of["huge"] == "train"


def test_the_seed_alone_decides_the_split():
    groups = {f"g{number}": {number % 2: 1 + number % 3} for number in range(40)}
    assert split_groups(groups, HOLD_OUT, 1) == split_groups(dict(reversed(groups.items())), HOLD_OUT, 1)
    assert len({tuple(sorted(split_groups(groups, HOLD_OUT, seed).items())) for seed in range(5)}) == 5


@given(
    st.lists(st.tuples(st.sampled_from(["train", "test"]), st.floats(1, 1e6)), min_size=1, max_size=300),
    st.floats(1e3, 1e8),
)
def test_each_item_is_planned_once_whatever_the_listing_order(specs, shard_bytes):
    items = [Item(f"f{number}", "g", split=split, weight=weight) for number, (split, weight) in enumerate(specs)]

    def planned(listed):
        columns = items_of(listed)
        batches = plan_batches(columns, shuffled(columns, 0), 0.5, shard_bytes)
        return [(batch.split, batch.number, list(each_item(columns.take(batch.rows)))) for batch in batches]

    batches = planned(items)
    assert Counter(item.path for *_, own in batches for item in own) == Counter(item.path for item in items)
    assert all(item.split == split for split, _, own in batches for item in own)
    assert batches == planned(items[::-1])
    tested = [item.path for split, _, own in batches for item in own if split == "test"]
    assert tested == sorted(tested, key=lambda path: seeded_order(0, f"{path}\0"))


@given(st.lists(st.integers(1, 3000), max_size=200), st.integers(100, 5000))
def test_packing_keeps_each_record_once(lengths, target):
    runs = pack(range(len(lengths)), lengths, target)
    assert sorted(row for run in runs for row in run) == list(range(len(lengths)))
    assert all(runs)


@given(st.integers(0, 999), st.sampled_from([(1, 20), (150, 330), (10, 600)]))
@example(201, (10, 600))  # needs a third round of trades
def test_all_runs_but_the_last_are_near_the_target(seed, bounds):
    lengths = np.random.default_rng(seed).integers(*bounds, 15_000 // bounds[0] // 2 + 60).tolist()
    sizes = [sum(lengths[row] for row in run) for run in pack(range(len(lengths)), lengths, 1000)]
    assert all(900 <= size <= 1100 for size in sizes[:-1])
