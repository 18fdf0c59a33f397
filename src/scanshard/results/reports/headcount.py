"""Says how many patients lie behind some records, since they and not the records decide how sure a score is."""

import pyarrow as pa
import pyarrow.compute as pc

from scanshard.support.messages import counted

COLUMNS = ("group", "person")


def patients_in(rows: pa.Table) -> int | None:
    """Returns None unless every row names its patient."""
    if "person" not in rows.column_names or rows["person"].null_count or not len(rows):
        return None
    patients = pc.count_distinct(rows["person"]).as_py()
    # An anonymiser may give every patient one id, and the groups are then the studies.
    return patients if patients >= _groups_in(rows) else None


def group_noun(rows: pa.Table) -> str:
    return "patient" if patients_in(rows) == _groups_in(rows) else "group"


def headcount(rows: pa.Table, groups_are: str | None = None) -> str:
    """
    >>> headcount(pa.table({"group": ["a", "a", "b"], "person": ["x", "y", "z"]}))
    '3 patients in 2 groups'
    >>> headcount(pa.table({"group": ["a", "a", "b"]}), "exams")
    '2 groups (exams)'
    """
    patients, groups = patients_in(rows), _groups_in(rows)
    if patients is None:
        return counted(groups, "group") + (f" ({groups_are.partition(';')[0]})" if groups_are else "")
    return counted(patients, "patient") + (f" in {counted(groups, 'group')}" if patients != groups else "")


def _groups_in(rows: pa.Table) -> int:
    return pc.count_distinct(rows["group"]).as_py()
