"""Assigns whole groups to splits, keeping each stratum's share as even as the groups allow."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from itertools import combinations, compress

from scanshard.shards.plan import split_order
from scanshard.sources.base import Catalog, Reject
from scanshard.sources.items import Items
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import seeded_order
from scanshard.support.messages import counted, log

Counts = Mapping[Hashable, int]  # one group's records, by stratum

_ABSENT_CLASS_COST = 100.0  # outweighs any imbalance: a metric needs every class
_REFINE_UP_TO_GROUPS = 150  # with more groups, dealing them in turn is already even


def assign_splits(catalog: Catalog, options: ConvertOptions) -> None:
    """Gives every item a split. An item that would put its group on both sides is moved or set aside."""
    items, linked = catalog.columns, _clusters(catalog.columns)
    fixed = _given_splits(catalog, linked)
    clusters = _renamed(items.group, linked)
    is_free = bytes(split is None and name not in fixed for split, name in zip(items.split, clusters, strict=True))
    strata = catalog.target.strata(list(compress(items.label, is_free)))
    free: dict[str, dict[Hashable, int]] = defaultdict(dict)
    for cluster, records, own in zip(
        compress(clusters, is_free), compress(items.records, is_free), strata, strict=True
    ):
        counts = free[cluster]
        for stratum in own:
            counts[stratum] = counts.get(stratum, 0) + records
    split_of = fixed | split_groups(free, _shares(options, len(free)), options.seed)

    given, items.split = items.split, list(map(split_of.get, clusters, items.split))
    leaking = {path for path, old, new in zip(items.path, given, items.split, strict=True) if old == "test" != new}
    if leaking:
        _skip(
            catalog,
            leaking,
            "it has no label and its group is in a labelled split, so testing on it would leak; label it",
        )
        log.warning(
            "Skipped %s with no label, since the same patient or group is used for training or validation: %s.",
            counted(len(leaking), "input"),
            some_of(sorted(leaking)),
        )
    _note_splits(catalog, options, chosen=bool(free))


def _renamed(groups: list[str], linked: Mapping[str, str]) -> list[str]:
    return list(map(linked.get, groups, groups)) if linked else groups


def _given_splits(catalog: Catalog, linked: Mapping[str, str]) -> dict[str, str]:
    """Returns the split of each group that came with one.

    A group that came with several goes to test, or else to validation.
    """
    items, clusters = catalog.columns, _renamed(catalog.columns.group, linked)
    sides: dict[str, Counter[str]] = defaultdict(Counter)
    for cluster, split, label, records in zip(clusters, items.split, items.label, items.records, strict=True):
        if split is not None and (split != "test" or label is not None):
            sides[cluster][split] += records
    fixed = {
        cluster: max(own, key=lambda split: (split == "test", split == "validation", own[split]))
        for cluster, own in sides.items()
    }
    crossing = [
        (path, cluster)
        for path, cluster, split in (zip(items.path, clusters, items.split, strict=True) if fixed else ())
        if split != "test" and (fixed.get(cluster) == "test" or split not in (None, fixed.get(cluster)))
    ]
    if not crossing:
        return fixed
    groups = len({cluster for _, cluster in crossing})
    named = "1 patient or group" if groups == 1 else f"{groups:,} patients or groups"
    problem = f"The given splits have {named} on both sides, which would flatter every score"
    if len(crossing) > (len(items) - items.split.count("test")) / 2:
        raise ScanshardError(
            f"{problem}: {some_of(sorted(dict(crossing)))}. Too little is left without them. "
            "Correct the splits, or let Scanshard make them: leave out --split-column, or rename the folders."
        )
    tested = {path for path, cluster in crossing if fixed[cluster] == "test"}
    moved = {path for path, _ in crossing} - tested
    outcomes = [f"Skipped, since their group is in the test split: {some_of(sorted(tested))}."] * bool(tested)
    outcomes += [f"Moved to the split that holds out their group: {some_of(sorted(moved))}."] * bool(moved)
    log.warning("%s. %s", problem, " ".join(outcomes))
    catalog.facts["groups_on_both_sides"] = groups
    _skip(catalog, tested, "its patient or group is in the test split, so training on it would leak")
    return fixed


def _skip(catalog: Catalog, paths: set[str], reason: str) -> None:
    catalog.columns.drop(paths)
    catalog.rejects += [Reject(path, "skipped", reason) for path in sorted(paths)]


def _note_splits(catalog: Catalog, options: ConvertOptions, chosen: bool) -> None:
    sizes = set(map(str, catalog.columns.split))
    how = [f"from {catalog.reading['Splits']}"] if "Splits" in catalog.reading else []
    if chosen and len(sizes - {"test"}) > 1:
        how.append(f"{'folds' if options.folds else 'validation'} drawn by group, with seed {options.seed}")
    listed = some_of(sorted(sizes, key=split_order), 12)
    catalog.reading["Splits"] = f"{listed} ({'; '.join(how)})" if how else listed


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


def _clusters(items: Items) -> dict[str, str]:
    """Joins the groups that share a link. Returns the name of its cluster for each such group."""
    parent: dict[str, str] = {}

    def root(node: str) -> str:
        while parent.setdefault(node, node) != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for group, links in compress(zip(items.group, items.links, strict=True), items.links):
        for link in links:
            first, second = sorted((root(group), root(link)))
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
        swapped = [attempt({a: split_of[b], b: split_of[a]}) for a, b in combinations(split_of, 2)]
        improved = any(moved) or any(swapped)
