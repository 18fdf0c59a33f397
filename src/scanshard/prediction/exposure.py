"""Works out which models were trained on which records. That decides who votes, and what needs a warning."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.feeding.preprocessing import Origin
from scanshard.feeding.stored import modalities_in
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Input
from scanshard.support.errors import some_of
from scanshard.support.messages import counted
from scanshard.training.seen import COLUMNS, GROUP_COLUMNS, RECORD_COLUMNS, Rows, among

_STRAY_COPIES = 0.02  # a share of the records too small to have moved a threshold


class Exposure(IntEnum):
    """How well a model knows a record from its training. Those with the lowest exposure vote on it."""

    NONE = 0
    GROUP = 1  # it trained on the same patient, study or group
    RECORD = 2  # it trained on the same image or text
    SPLIT = 3  # it trained on this very split of this very dataset


def candidates(members: Sequence[Member], fingerprints: Collection[str], split: str) -> list[int]:
    """The positions of the models that may get a vote on some record of a split."""
    everyone = list(range(len(members)))
    return [at for at in everyone if not _trained_on(members[at], fingerprints, split)] or everyone


def _exposures(members: Sequence[Member], fingerprints: Collection[str], rows: Rows) -> NDArray[np.int64]:
    """A row for each model, and a column for each record. `rows` need a `split`."""
    found = np.zeros((len(members), len(rows["split"])), np.int64)
    for own, member in zip(found, members, strict=True):
        if member.seen:
            own[among(member.seen.trained, rows, GROUP_COLUMNS)] = Exposure.GROUP
            own[among(member.seen.trained, rows, RECORD_COLUMNS)] = Exposure.RECORD
        own[[_trained_on(member, fingerprints, split) for split in rows["split"]]] = Exposure.SPLIT
    return found


def voters(members: Sequence[Member], input: Input, rows: Rows, cases: Iterable[Any]) -> NDArray[np.bool_]:
    """Whether each model votes on each case, given as some of the rows. Prefer models that were not trained on it."""
    of_rows = _exposures(members, input.fingerprints, rows)
    known = np.stack([of_rows[:, own].max(axis=1) for own in cases], axis=1)
    return np.asarray(known == known.min(axis=0))


def were_validated_on(members: Sequence[Member], input: Input, rows: Rows) -> bool:
    """Whether these records helped to choose a model's thresholds or its best epoch."""
    return any(
        (member.was_trained_from(input.fingerprints) and member.card.validated_on in set(rows["split"]))
        or (member.seen is not None and among(member.seen.validated, rows, RECORD_COLUMNS).mean() > _STRAY_COPIES)
        for member in members
    )


def telling_columns(rows: pa.Table) -> Rows:
    """Returns the columns by which a model can recognise the records that it was trained on."""
    return rows.select([name for name in ("split", *COLUMNS) if name in rows.column_names]).to_pydict()


def _trained_on(member: Member, fingerprints: Collection[str], split: str) -> bool:
    return member.was_trained_from(fingerprints) and split in member.card.trained_on


def cautions(members: Sequence[Member], input: Input, rows: pa.Table) -> list[str]:
    """Warns where a model was trained on the same records or patients, or on another modality or scale."""
    card = members[0].card
    trained = Origin(card.kind, members[0].schema, card.modalities, card.dataset_options)
    given = Origin(input.name, input.schema, modalities_in(rows), input.options)
    return [*_known_records(members, input, rows), *card.preprocessing.doubts(trained, given, rows)]


def _known_records(members: Sequence[Member], input: Input, rows: pa.Table) -> Iterator[str]:
    columns, total = telling_columns(rows), counted(len(rows), "record")
    known = _exposures(members, input.fingerprints, columns)
    least = known.min(axis=0)
    are_folds = len({(each.card.training_fingerprint or each.card.dataset_fingerprint) for each in members}) == 1
    for member, own in zip(members, known, strict=True):
        if not are_folds and (left_out := int((own > least).sum())):
            yield (
                f"{member.folder} was trained on {left_out:,} of these {total} or on their patients, and has no vote "
                "on those. If the other models saw them in another form, any metric here flatters them."
            )
    subject = "Every model was" if members[1:] else "The model was"
    if ids := rows["id"].filter(least >= Exposure.RECORD).to_pylist():
        yield (
            f"{subject} trained on {len(ids):,} of these {total}, so any metric here flatters it: {some_of(ids, 3)}. "
            "Score it on data that it has not seen."
        )
    if ids := rows["id"].filter(least == Exposure.GROUP).to_pylist():
        yield (
            f"{subject} trained on the same patient, study or group as {len(ids):,} of these {total}, so any metric "
            f"here flatters it: {some_of(ids, 3)}. Leave them out, unless they are other people with the same ids."
        )
    blind = [each for each in members if not each.seen and not each.was_trained_from(input.fingerprints)]
    if blind and "label" in rows.column_names and rows["label"].null_count < len(rows):
        yield (
            f"{blind[0].folder} keeps no record of what it was trained on, as no model of the first release does. "
            "If any of these patients were among that data, every metric here flatters it. Train it again to be told."
        )
    options = members[0].card.options
    kept_best = options.get("keep") == "best" or (options.get("patience") and not options.get("keep"))
    if kept_best and were_validated_on(members, input, columns):
        yield "The model's best epoch was chosen on these records, which flatters it. Report a test split's metrics."
