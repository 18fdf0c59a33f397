"""What is learnt. Each task is one module behind `Task`, for the target field of the same name.

Plans are made before Keras is loaded, so these modules import it only inside the methods that build a graph.
"""

from scanshard.fields.base import Target
from scanshard.tasks.base import Statistics, Task
from scanshard.tasks.classification import Classification
from scanshard.tasks.label_maps import LabelMaps
from scanshard.tasks.multilabel import MultiLabel
from scanshard.tasks.regression import Regression
from scanshard.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    "class": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
    "mask": Segmentation,
    "labelmap": LabelMaps,
}


def task_for(target: Target, statistics: Statistics | None = None) -> Task:
    return TASKS[target.task](target, statistics or {})
