"""The ids in a DICOM header. They are hashed as they are read, so that not even a work file holds them."""

from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import text
from scanshard.sources.labelling.groups import person
from scanshard.support.hashing import pseudonym

_KEYWORDS = {
    "patient": "PatientID",
    "study": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instance": "SOPInstanceUID",
    "frame": "FrameOfReferenceUID",
}


def pseudonyms_in(dataset: Dataset, *names: str) -> dict[str, str]:
    """Returns a pseudonym for each of the named ids that the header has."""
    return {name: pseudonym(name, value) for name in names if (value := text(dataset, _KEYWORDS[name]))}


def person_in(dataset: Dataset) -> str | None:
    """Returns the pseudonym by which a model recognises the header's patient in other data."""
    return person(patient) if (patient := text(dataset, "PatientID")) else None
