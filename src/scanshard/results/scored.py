"""A prediction's rows of outputs, with their truth and their scores: of the records, or of the units of `--by`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.fields.base import Truth
from scanshard.tasks.base import Decision, Outputs, RecordTask
from scanshard.tasks.evaluation import Evaluation, evaluate
from scanshard.tasks.extreme_examples import Selection, extremes, surest
from scanshard.tasks.units import Units


@dataclass(frozen=True)
class Scored:
    """The outputs of each record or unit. `rows` are those of the index: for a unit, that of its first record."""

    unit: str
    task: RecordTask
    decision: Decision
    rows: pa.Table
    truth: Truth
    outputs: Outputs
    subgroups: Sequence[str] = ()

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.task.target.is_known(self.truth)

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """It is None if no truth is known."""
        subgroups = {name: self.rows[name].to_numpy() for name in self.subgroups if name in self.rows.column_names}
        groups = self.rows["group"].to_numpy()
        return evaluate(self.task, self.unit, self.truth, self.outputs, groups, self.decision, subgroups)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.evaluation.as_metrics() if self.evaluation else {}

    def selections(self) -> list[Selection]:
        """The few that a report shows."""
        if self.evaluation:
            return list(extremes(self.task, self.evaluation, np.flatnonzero(self.known)))
        return [surest(self.task, self.outputs, self.decision)]


class ScoredUnits(NamedTuple):
    """The units of `--by`."""

    scored: Scored
    members: Units
    attention: NDArray[Any] | None  # how much each record counted towards its unit's answer, if they were pooled
