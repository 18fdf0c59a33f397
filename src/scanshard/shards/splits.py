"""Assigns whole groups to splits, keeping each class's share as even as the groups allow."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from scanshard.config.options import ConvertOptions
from scanshard.sources.base import Catalog, Item, Reject
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import seeded_order

Counts = Mapping[Hashable, int]  # one group's records, by class

_ABSENT_CLASS_COST = 100.0  # outweighs any imbalance: a metric needs every class
_REFINE_UP_TO_GROUPS = 150  # with more groups, dealing them in turn is already even


def assign_splits(catalog: Catalog, options: ConvertOptions) -> None:
    """Give every item a split, setting aside unlabelled items whose group is labelled."""
    clusters = _clusters(catalog.items)
    counts: dict[str, dict[Hashable, int]] = defaultdict(dict)
    fixed: dict[str, str] = {}
    for item in catalog.items:
        cluster = clusters.get(item.group, item.group)
        if item.split is None:
            counts[cluster][item.label] = counts[cluster].get(item.label, 0) + item.records
        elif item.split != "test":
            fixed[cluster] = item.split
    free = {cluster: count for cluster, count in counts.items() if cluster not in fixed}
    split_of = fixed | split_groups(free, _shares(options, len(free)), options.seed)

    kept, leaking = [], set()
    for item in catalog.items:
        cluster = clusters.get(item.group, item.group)
        if item.split == "test" and cluster in split_of:
            leaking.add(item.path)
        else:
            item.split = split_of.get(cluster, item.split)
            kept.append(item)
    catalog.items = kept
    if leaking:
        reason = "it has no label and its group is in a labelled split, so testing on it would leak; label it"
        catalog.rejects += [Reject(path, "skipped", reason) for path in sorted(leaking)]
        log.warning(
            "Skipped %s with no label, since the same patient or group is used for training or validation: %s.",
            counted(len(leaking), "input"),
            some_of(sorted(leaking)),
        )


def _shares(options: ConvertOptions, groups: int) -> dict[str, float]:
    if options.folds:
        if 0 < groups < options.folds:
            raise ScanshardError(
                f"{options.folds} folds need as many patients or groups, and there are {groups}. "
                "Use fewer --folds, or name a finer --group-column."
            )
        return {f"fold{number}": 1 / options.folds for number in range(options.folds)}
    if options.validation and groups == 1:
        log.warning(
            "All labelled inputs belong to one patient or group, so there is no validation split. "
            "If an anonymiser gave everybody the same id, name the real groups with --group-column."
        )
    if options.validation and groups > 1:
        return {"train": 1 - options.validation, "validation": options.validation}
    return {"train": 1.0}


def _clusters(items: Sequence[Item]) -> dict[str, str]:
    """For each linked group, the name of all that it is linked to."""
    parent: dict[str, str] = {}

    def root(node: str) -> str:
        while parent.setdefault(node, node) != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for item in items:
        for link in item.links:
            first, second = sorted((root(item.group), root(link)))
            parent[second] = first
    return {node: root(node) for node in list(parent)}


def split_groups(groups: Mapping[str, Counts], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Deal the groups out in a seeded order, each to the split that needs it most."""
    balance = _Balance(groups, shares)
    order = sorted(groups, key=lambda group: seeded_order(seed, group))
    split_of = {}
    for group in order:
        split_of[group] = min(shares, key=lambda split: balance.cost_of_adding(groups[group], split))
        balance.add(groups[group], split_of[group])
    if len(order) <= _REFINE_UP_TO_GROUPS:
        _refine(groups, split_of, balance)

    for empty in [split for split in shares if split not in split_of.values()][: max(len(order) - 1, 0)]:
        fullest, _ = Counter(split_of.values()).most_common(1)[0]
        spare = (group for group in order if split_of[group] == fullest)
        split_of[min(spare, key=lambda group: sum(groups[group].values()))] = empty
    return split_of


class _Balance:
    """The chi-squared distance between each class's shares and the wanted ones, kept up to date."""

    def __init__(self, groups: Mapping[str, Counts], shares: Mapping[str, float]) -> None:
        self.shares = shares
        self._totals: Counter[Hashable] = Counter()
        for counts in groups.values():
            for label, count in counts.items():
                self._totals[label] += count
        self._held: dict[str, Counter[Hashable]] = {split: Counter() for split in shares}

    def cost_of_adding(self, counts: Counts, split: str, sign: int = 1) -> float:
        share, held, cost = self.shares[split], self._held[split], 0.0
        for label, count in counts.items():
            before, after = held[label], held[label] + sign * count
            cost += (after**2 - before**2) / (self._totals[label] ** 2 * share)
            cost += _ABSENT_CLASS_COST * share * ((after == 0) - (before == 0))
        return cost

    def add(self, counts: Counts, split: str, sign: int = 1) -> None:
        for label, count in counts.items():
            self._held[split][label] += sign * count

    def move(self, counts: Counts, source: str, target: str) -> float:
        cost = self.cost_of_adding(counts, source, -1) + self.cost_of_adding(counts, target)
        self.add(counts, source, -1)
        self.add(counts, target)
        return cost


def _refine(groups: Mapping[str, Counts], split_of: dict[str, str], balance: _Balance) -> None:
    """Move single groups and swap pairs for as long as that clearly helps."""

    def attempt(moves: dict[str, str]) -> bool:
        if any(split_of[group] == target for group, target in moves.items()):
            return False
        cost = sum(balance.move(groups[group], split_of[group], target) for group, target in moves.items())
        if cost < -1e-3:  # chasing less would lead every seed to the same split
            split_of.update(moves)
            return True
        for group, target in moves.items():
            balance.move(groups[group], target, split_of[group])
        return False

    improved = True
    while improved:
        moved = [attempt({group: split}) for group in split_of for split in balance.shares]
        swapped = [attempt({a: split_of[b], b: split_of[a]}) for a, b in itertools.combinations(split_of, 2)]
        improved = any(moved) or any(swapped)
