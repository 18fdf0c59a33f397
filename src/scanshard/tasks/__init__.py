"""What is learnt. Each task is one module behind `Task`, and is called what its target field is.

Plans are made before Keras is loaded, so these modules import it only inside the methods that build a graph.
"""

from scanshard.fields.base import Target
from scanshard.fields.classes import Class
from scanshard.fields.label_map import LabelMap
from scanshard.fields.labels import Labels
from scanshard.fields.mask import Mask
from scanshard.fields.numbers import Numbers
from scanshard.tasks.base import Statistics, Task
from scanshard.tasks.classification import Classification
from scanshard.tasks.label_maps import LabelMaps
from scanshard.tasks.multilabel import MultiLabel
from scanshard.tasks.regression import Regression
from scanshard.tasks.segmentation import Segmentation

TASKS: dict[type[Target], type[Task]] = {
    Class: Classification,
    Labels: MultiLabel,
    Numbers: Regression,
    Mask: Segmentation,
    LabelMap: LabelMaps,
}


def task_for(target: Target, statistics: Statistics | None = None) -> Task:
    return TASKS[type(target)](target, statistics or {})
