"""What is learnt. Each task is a class behind `Task`, and is called what its target field is."""

from scanshard.fields.base import Target
from scanshard.fields.classes import Class
from scanshard.fields.label_map import LabelMap
from scanshard.fields.labels import Labels
from scanshard.fields.mask import Mask
from scanshard.fields.numbers import Numbers
from scanshard.tasks.base import Statistics, Task
from scanshard.tasks.classification import Classification
from scanshard.tasks.multilabel import MultiLabel
from scanshard.tasks.regression import Regression
from scanshard.tasks.segmentation import LabelMaps, Segmentation

TASKS: dict[type[Target], type[Task]] = {
    Class: Classification,
    Labels: MultiLabel,
    Numbers: Regression,
    Mask: Segmentation,
    LabelMap: LabelMaps,
}


def task_for(target: Target, statistics: Statistics | None = None) -> Task:
    return TASKS[type(target)](target, statistics or {})
