"""The ids in a DICOM header."""

from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import text
from scanshard.support.hashing import pseudonym

_KEYWORDS = {"patient": "PatientID", "study": "StudyInstanceUID", "series": "SeriesInstanceUID"}


def identifiers_in(dataset: Dataset) -> dict[str, str]:
    """The patient, the study and the series, as far as the header names them, and a hash of the file's own UID."""
    found = {name: text(dataset, keyword) for name, keyword in _KEYWORDS.items()}
    name, born = text(dataset, "PatientName").strip("^ "), text(dataset, "PatientBirthDate")
    if name and (born or not found["patient"]):  # two patients may well have one name
        found["name"] = f"{name} {born}".strip()
    if instance := text(dataset, "SOPInstanceUID"):
        found["instance"] = pseudonym("instance", instance)
    return {name: value for name, value in found.items() if value}
