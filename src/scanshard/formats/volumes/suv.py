"""Standardised uptake values by body weight, after QIBA's vendor-neutral rules."""

from pydicom.dataset import Dataset
from pydicom.valuerep import TM

from scanshard.formats.dicom_header import numbers, text

_DAY = 86_400
_PHILIPS_FACTOR = 0x70531000
_LEAST_DOSE = 1e5  # Bq; a smaller number was typed in MBq or mCi, and nothing says which
_KILOGRAMS = 0.01, 500


def suv_factor(dataset: Dataset) -> float | None:
    """What turns a PET image's values into SUV. Returns None if its header does not allow that.

    Some programs move the series' time to when they ran, so the least factor among a series' files is the right one.
    """
    units = text(dataset, "Units")
    if units == "GML":
        return 1.0 if text(dataset, "SUVType") in ("", "BW") else None
    try:
        if units == "CNTS" and _PHILIPS_FACTOR in dataset:
            return float(dataset[_PHILIPS_FACTOR].value) or None
        return _from_activity(dataset) if units == "BQML" else None
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _from_activity(dataset: Dataset) -> float | None:
    drug, correction = dataset.RadiopharmaceuticalInformationSequence[0], text(dataset, "DecayCorrection")
    (weight,), (dose,) = numbers(dataset, "PatientWeight"), numbers(drug, "RadionuclideTotalDose")
    if correction not in ("START", "ADMIN") or dose < _LEAST_DOSE or not _KILOGRAMS[0] < weight < _KILOGRAMS[1]:
        return None
    if correction == "START":  # the values are those of the scan's start, when less of the dose was left
        half_life = numbers(drug, "RadionuclideHalfLife")[0]
        given = text(drug, "RadiopharmaceuticalStartTime") or text(drug, "RadiopharmaceuticalStartDateTime")[8:14]
        starts = _starts(dataset)
        waited = min((_seconds(start) - _seconds(given) + _DAY / 4) % _DAY - _DAY / 4 for start in starts)
        if half_life > _DAY / 6:  # the scan may be days later, and anonymisers move dates
            return None
        dose *= 0.5 ** (waited / half_life)
    return weight * 1000 / dose


def _starts(dataset: Dataset) -> list[str]:
    """The times at which the scan may have begun. A series that is dated after its acquisition was made again later."""
    days = text(dataset, "AcquisitionDate"), text(dataset, "SeriesDate")
    acquired, made = text(dataset, "AcquisitionTime"), text(dataset, "SeriesTime")
    return [acquired] if acquired and days[0] and days[1] > days[0] else list(filter(None, (made, acquired)))


def _seconds(time: str) -> float:
    clock = TM(time.replace(":", ""))
    return clock.hour * 3600 + clock.minute * 60 + clock.second + clock.microsecond / 1e6
