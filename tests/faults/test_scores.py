"""Scores mean what the field takes them to mean."""

import numpy as np
import pytest

from scanshard.fields.classes import Class
from scanshard.tasks import task_for
from scanshard.tasks.mask_scores import score_structures


@pytest.mark.parametrize(
    ("yes", "no"), [("ER+", "ER-"), ("+ve", "-ve"), ("HER2+", "HER2 negative"), ("mass", "normal")]
)
def test_the_finding_is_the_positive_class(yes, no):
    names = sorted([yes, no])
    task, truth = task_for(Class(names=names)), np.array([names.index(name) for name in (yes, yes, no, no)])
    of_yes = np.array([[0.9], [0.2], [0.1], [0.3]])
    measure = task.measure(truth, of_yes if names[1] == yes else 1 - of_yes, task.decide([], None, None))
    found = measure.of(np.ones(4))
    assert (measure.details["positive_class"], found["sensitivity"], found["specificity"]) == (yes, 0.5, 1)


def test_hausdorff95_is_that_of_the_worse_direction():
    """A stray blob is 8% of the predicted surface, and would hide below 5% of both surfaces together."""
    truth, found = np.zeros((2, 3, 200), np.uint8)
    truth[1, :92] = found[1, :92] = found[1, 191:199] = 1
    (own,) = score_structures(found, truth, 2, np.eye(2))
    assert own.hausdorff95 == pytest.approx(np.percentile([0] * 92 + list(range(100, 108)), 95))
