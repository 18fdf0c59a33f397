"""Warns when a prediction is less trustworthy than it looks.

The model may have been trained on the same records or patients, or on another modality or scale.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.feeding.preprocessing import PICTURE, ImagePreprocessing, modalities_in
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.image import SlideForm
from scanshard.prediction.ensemble import Exposure, Member, exposures, telling_columns, were_validated_on
from scanshard.prediction.inputs import Input
from scanshard.support.errors import some_of
from scanshard.support.messages import counted
from scanshard.training.card import ModelCard, schema_of, was_trained_from


def cautions(members: Sequence[Member], input: Input, rows: pa.Table) -> list[str]:
    """Returns the warnings, which are shown in the console and at the top of the report."""
    return [*_known_records(members, input, rows), *_other_input(members[0].card, input, rows)]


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


def _other_volumes(card: ModelCard, form: VolumePreprocessing, input: Input, rows: pa.Table) -> Iterator[str]:
    known, given = (set(own) - {PICTURE} for own in (card.modalities, modalities_in(rows)))  # NIfTI names none
    if known and (strange := sorted(given - known)):
        yield (
            f"The model was trained on the modality {some_of(sorted(known))}, and {input.name} has {some_of(strange)}. "
            "Its answers about those mean nothing, however sure they are."
        )
    unsigned = [row["id"] for row in rows.select(["id", "lowest"]).to_pylist() if row["lowest"][0] >= 0]
    if unsigned and not given and (scale := form.scales[0]) and scale.is_ct:
        yield (
            f"The model knows CT in Hounsfield units, and these have no value under 0: {some_of(unsigned, 3)}. "
            "If they are MR, or were rescaled, its answers about them mean nothing."
        )


def _other_slides(own: SlideForm | None, given: SlideForm, rows: pa.Table) -> Iterator[str]:
    unscaled = pc.unique(rows["slide"].filter(rows["mpp"].is_null())).to_pylist()
    if not own or not own.mpp:
        yield "The model does not know the scale of its training data. Check that these slides were scanned alike."
    elif unscaled:
        yield (
            f"These slides give no scale, and are taken to be scanned as the model's were: {some_of(unscaled)}. "
            "If they were not, its answers about them mean nothing. Give their scale with --slide-mpp."
        )
    if own and own.top and given.top and abs(given.top / own.top - 1) > 0.1:
        yield (
            f"The model sees the value {own.top:g} as brightest, and these tiles were converted for {given.top:g}. "
            "Predict on the slides themselves, which are then shown to it as in training."
        )


def _other_input(card: ModelCard, input: Input, rows: pa.Table) -> Iterator[str]:
    if isinstance(card.preprocessing, VolumePreprocessing):
        yield from _other_volumes(card, card.preprocessing, input, rows)
    if not isinstance(card.preprocessing, ImagePreprocessing):
        return
    given = modalities_in(rows)
    if card.modalities:
        trained, strange = some_of(card.modalities), [name for name in given if name not in card.modalities]
    else:  # the first release kept only whether it had seen CT
        has_ct = bool(card.preprocessing.windows)
        trained = "CT" if has_ct else f"{card.kind} data without CT"
        strange = [name for name in given if name == (PICTURE if has_ct else "CT")]
    if strange:
        yield (
            f"The model was trained on the modality {trained}, and {input.name} has {some_of(strange)}. "
            "Its answers about those mean nothing, however sure they are."
        )
    if input.schema.slide:
        yield from _other_slides(schema_of(card).slide, input.schema.slide, rows)
    scale = card.dataset_options.get("downscale", 1)
    scales = pc.unique(rows["downscale"]).to_pylist() if "downscale" in rows.column_names else []
    if other := [str(each) for each in scales if each != scale]:
        yield (
            f"The model was trained at --downscale {scale}, and these tiles are at {some_of(other)}, so everything has "
            f"another size than it has learnt. Convert with --downscale {scale}, "
            "unless the slides differ in resolution."
        )
