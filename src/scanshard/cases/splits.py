"""Puts whole groups into splits: as the data gives them, as they were before, and otherwise by a seeded draw."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from scanshard.cases.dealing import split_groups
from scanshard.cases.groups import first_names, joined
from scanshard.sources.base import Catalog, Item, Reject
from scanshard.sources.items import Items
from scanshard.sources.rows import Case
from scanshard.support.columns import ByPath
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import counted, log

Row = TypeVar("Row", Case, Item)
Earlier = Callable[[Items], Sequence[Mapping[str, str]]]  # for each item: its earlier splits, with a record of each


def split_order(split: str) -> tuple[float, str]:
    if split.startswith("fold"):
        return int(split.removeprefix("fold")), split
    return {"train": -2, "validation": -1}.get(split, float("inf")), split


def require_labels(cases: Sequence[Case]) -> None:
    """Refuses a row of a case table that is to be learnt or validated, and lacks the label that others have."""
    bare = [case for case in cases if case.split not in (None, "test") and not case.is_labelled]
    if bare and any(case.is_labelled for case in cases):
        raise ScanshardError(
            f"{bare[0].place}: it is in {bare[0].split}, and has no label or mask. "
            "Give it one, empty its split, or delete the row."
        )


def require_one_split(cases: Sequence[Case]) -> None:
    """Refuses a case table that has a group on two sides. A row without a split follows the others of its group."""
    first: dict[str, Case] = {}
    for case in (case for case in cases if case.split and case.is_labelled):
        if (other := first.setdefault(case.group, case)).split != case.split:
            what = (
                f"patient '{case.cells['patient']}'" if case.name == other.name and "patient" in case.cells else "group"
            )
            raise ScanshardError(
                f"{case.place}: its {what} is in {case.split} here, and in {other.split} on line "
                f"{other.place.rpartition(' ')[2]}. Give all the rows of a patient, a group or a copied file one split."
            )
    for case in cases:
        case.split = first[case.group].split if case.group in first else None


def keep_given(rows: ByPath[Row], groups: Sequence[str], facts: dict[str, int]) -> list[Reject]:
    """Gives each group the split that any of its rows came with. Returns the inputs that have to be left out.

    A group that came with several goes to test, or else to validation.
    """
    sides: dict[str, Counter[str]] = defaultdict(Counter)
    for row, group, count in zip(rows.values, groups, rows.counts(), strict=True):
        if row.split and row.is_labelled:
            sides[group][row.split] += count
    fixed = {
        group: max(own, key=lambda split: (split == "test", split == "validation", own[split]))
        for group, own in sides.items()
    }
    crossing, tested = {}, set()
    for row, group in zip(rows.values, groups, strict=True):
        if group in fixed and row.is_labelled and row.split != fixed[group]:
            if fixed[group] == "test":
                tested.add(id(row))
            if row.split or fixed[group] == "test":
                crossing[id(row)] = group
            row.split = fixed[group]
    if not crossing:
        return []
    facts["groups_on_both_sides"] = count = len(set(crossing.values()))
    named = "1 patient or group" if count == 1 else f"{count:,} patients or groups"
    problem = f"The given splits have {named} on both sides, which would flatter every score"
    paths = sorted(set(rows.where(lambda row: id(row) in crossing).paths))
    learnt = rows.where(lambda row: id(row) in tested or (row.split != "test" and row.is_labelled))
    if len(paths) > len(set(learnt.paths)) / 2:
        raise ScanshardError(
            f"{problem}: {some_of(paths)}. Too little is left without them. "
            "Correct the splits, or let Scanshard make them: add --split-column none."
        )
    skipped = sorted(set(rows.where(lambda row: id(row) in tested).paths))
    outcomes = {
        "Skipped, since their group is in the test split": skipped,
        "Moved to the split that holds out their group": sorted(set(paths) - set(skipped)),
    }
    log.warning("%s. %s", problem, " ".join(f"{what}: {some_of(own)}." for what, own in outcomes.items() if own))
    return [
        Reject(path, "skipped", "its patient or group is in the test split, so training on it would leak")
        for path in skipped
    ]


def assign_splits(catalog: Catalog, options: ConvertOptions, earlier: Earlier | None = None) -> None:
    """Gives every item a split. An item that would put its group on both sides is moved or left out."""
    _leave_out(catalog, keep_given(catalog.columns, _linked(catalog.columns.values), catalog.facts))
    items, groups = catalog.columns, _linked(catalog.columns.values)
    split_of = {
        group: item.split for item, group in zip(items.values, groups, strict=True) if item.split and item.is_labelled
    }
    given = set(split_of.values())
    labelled = [at for at, item in enumerate(items.values) if item.is_labelled]
    is_drawn = any(groups[at] not in split_of for at in labelled)
    if is_drawn:
        split_of |= _drawn(catalog, groups, labelled, split_of, options, earlier)
    _require_what_was_asked(options, given, set(split_of.values()))
    leaking = {
        id(item)
        for item, group in zip(items.values, groups, strict=True)
        if not item.is_labelled and split_of.get(group, "test") != "test"
    }
    for at in labelled:
        items.values[at].split = split_of[groups[at]]
    if paths := sorted(set(items.where(lambda item: id(item) in leaking).paths)):
        reason = "it has no label and its group is in a labelled split, so testing on it would leak; label it"
        _leave_out(catalog, [Reject(path, "skipped", reason) for path in paths])
        log.warning(
            "Skipped %s with no label, since the same patient or group is used for training or validation: %s.",
            *(counted(len(paths), "input"), some_of(paths)),
        )
    splits = {str(item.split) for item in catalog.columns.values}
    how = [f"from {catalog.reading['Splits']}"] if "Splits" in catalog.reading else []
    if is_drawn and (drawn := sorted(set(split_of.values()) - given - {"train"}, key=split_order)):
        names = dict.fromkeys("folds" if split.startswith("fold") else split for split in drawn)
        how.append(f"{' and '.join(names)} drawn by group, with seed {options.seed}")
    listed = some_of(sorted(splits, key=split_order), 12)
    catalog.reading["Splits"] = f"{listed} ({'; '.join(how)})" if how else listed


def _leave_out(catalog: Catalog, rejects: list[Reject]) -> None:
    catalog.columns = catalog.columns.without([each.path for each in rejects])
    catalog.rejects += rejects


def _linked(items: Sequence[Item]) -> list[str]:
    """The group of each item, under one name for all the groups that share a link."""
    groups = [item.group for item in items]
    if not any(item.links for item in items):
        return groups
    pairs = [(at, name) for at, item in enumerate(items) for name in (item.group, *item.links)]
    clusters = joined([[str(at) for at, _ in pairs], [name for _, name in pairs]], len(pairs))
    cluster_of = {at: cluster for (at, _), cluster in zip(pairs, clusters, strict=True)}
    return first_names(list(cluster_of.values()), groups)


def _drawn(
    catalog: Catalog,
    groups: Sequence[str],
    labelled: Sequence[int],
    fixed: Mapping[str, str],
    options: ConvertOptions,
    earlier: Earlier | None,
) -> dict[str, str]:
    items, counts = catalog.columns, catalog.columns.counts()
    shares = _shares(options, {groups[at] for at in labelled}, fixed)
    fixed = {group: split for group, split in fixed.items() if split in shares}
    rows = [at for at in labelled if groups[at] in fixed or items.values[at].split is None]
    records: dict[str, Counter[Hashable]] = defaultdict(Counter)
    for at, strata in zip(rows, catalog.target.strata([items.values[at].label for at in rows]), strict=True):
        own = records[groups[at]]
        for stratum in strata:
            own[stratum] += counts[at] * items.values[at].records
    found = split_groups(records, shares, options.seed, fixed)
    before: dict[str, dict[str, str]] = defaultdict(dict)
    for group, splits in zip(groups, earlier(items), strict=True) if earlier else ():
        if group in found:
            before[group] |= {split: example for split, example in splits.items() if split in shares}
    for several in (each for each in before.values() if len(each) > 1):
        sides = " and ".join(f"{example} in {split}" for split, example in list(several.items())[:2])
        raise ScanshardError(
            f"The dataset has {sides}, and they now turn out to be one patient or group. "
            "Add --overwrite to draw the splits afresh, or choose them in the table that `scanshard cases` writes."
        )
    kept = {group: next(iter(own)) for group, own in before.items() if own}
    # Where a fresh draw agrees, it also gives the groups that left no record the splits that they had.
    return found if kept.items() <= found.items() else kept | split_groups(records, shares, options.seed, fixed | kept)


def _shares(options: ConvertOptions, groups: set[str], fixed: Mapping[str, str]) -> dict[str, float]:
    test = {"test": options.test} if options.test else {}
    count = sum(fixed.get(group) != "test" for group in groups) - len(test)
    folds = sorted({split for split in fixed.values() if split.startswith("fold")}, key=split_order)
    if folds := folds or [f"fold{number}" for number in range(options.folds or 0)]:
        if count < len(folds):
            raise ScanshardError(
                f"{len(folds)} folds need as many patients or groups, and there are {count}. "
                "Use fewer --folds, or name a finer --group-column."
            )
        return dict.fromkeys(folds, (1 - options.test) / len(folds)) | test
    if options.validation + options.test >= 1:
        raise ScanshardError("--validation and --test leave nothing to train on. Lower one of them.")
    if options.validation and count == 1:
        log.warning(
            "All labelled inputs belong to one patient or group, so there is no validation split. "
            "If they are several, name the patients in the table that `scanshard cases` writes."
        )
    validation = {"validation": options.validation} if options.validation and count > 1 else {}
    return {"train": 1 - sum(validation.values()) - options.test} | validation | (test if count > 0 else {})


def _require_what_was_asked(options: ConvertOptions, given: set[str], found: set[str]) -> None:
    remedy = "Leave it out, or choose the splits in a case table."
    if options.folds and not (found - {"test"} and all(split.startswith("fold") for split in found - {"test"})):
        raise ScanshardError(f"--folds cannot apply, since the inputs have their own splits or no labels. {remedy}")
    if options.test and ("test" not in found or ("test" in given and not options.cases)):
        raise ScanshardError(
            "--test cannot apply, since the inputs have their own splits, keep their earlier ones (--overwrite draws "
            f"afresh), or have too few labelled groups. {remedy}"
        )
