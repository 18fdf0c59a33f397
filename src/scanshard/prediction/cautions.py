"""Warns when a prediction is less trustworthy than it looks.

The model may have been trained on the same records or patients, or on another modality or scale.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from scanshard.feeding.preprocessing import Origin
from scanshard.feeding.stored import modalities_in
from scanshard.prediction.ensemble import Exposure, Member, exposures, telling_columns, were_validated_on
from scanshard.prediction.inputs import Input
from scanshard.support.errors import some_of
from scanshard.support.messages import counted
from scanshard.training.card import was_trained_from


def cautions(members: Sequence[Member], input: Input, rows: pa.Table) -> list[str]:
    """Returns the warnings, which are shown in the console and at the top of the report."""
    card = members[0].card
    trained = Origin(card.kind, members[0].schema, card.modalities, card.dataset_options)
    given = Origin(input.name, input.schema, modalities_in(rows), input.options)
    return [*_known_records(members, input, rows), *card.preprocessing.doubts(trained, given, rows)]


def _known_records(members: Sequence[Member], input: Input, rows: pa.Table) -> Iterator[str]:
    columns, total = telling_columns(rows), counted(len(rows), "record")
    known = exposures(members, input.fingerprints, columns)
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
    blind = [each for each in members if not each.seen and not was_trained_from(each.card, input.fingerprints)]
    if blind and "label" in rows.column_names and rows["label"].null_count < len(rows):
        yield (
            f"{blind[0].folder} keeps no record of what it was trained on, as no model of the first release does. "
            "If any of these patients were among that data, every metric here flatters it. Train it again to be told."
        )
    options = members[0].card.options
    kept_best = options.get("keep") == "best" or (options.get("patience") and not options.get("keep"))
    if kept_best and were_validated_on(members, input.fingerprints, columns):
        yield "The model's best epoch was chosen on these records, which flatters it. Report a test split's metrics."
