"""Deals whole groups out to splits, keeping each stratum's share as even as the groups allow."""

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import combinations

from scanshard.support.hashing import seeded_order

Counts = Mapping[Hashable, int]  # one group's records, by stratum

_ABSENT_CLASS_COST = 100.0  # outweighs any imbalance: a metric needs every class
_REFINE_UP_TO_GROUPS = 150  # with more groups, dealing them in turn is already even


def split_groups(
    groups: Mapping[str, Counts], shares: Mapping[str, float], seed: int, fixed: Mapping[str, str] = {}
) -> dict[str, str]:
    """Deals the groups that are not `fixed` out in a seeded order, each to the split that needs it most."""
    balance = _Balance(groups, shares)
    for group in groups.keys() & fixed.keys():
        balance.add(groups[group], fixed[group])
    order = sorted(groups.keys() - fixed.keys(), key=lambda group: seeded_order(seed, group))
    split_of = {}
    for group in order:
        split_of[group] = min(shares, key=lambda split: balance.cost_of_adding(groups[group], split))
        balance.add(groups[group], split_of[group])
    if len(order) <= _REFINE_UP_TO_GROUPS:
        _refine(groups, split_of, balance)

    unused = [split for split in shares if split not in {*split_of.values(), *fixed.values()}]
    for empty in unused[: max(len(order) - 1, 0)]:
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
