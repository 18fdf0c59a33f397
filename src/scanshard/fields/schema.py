"""What a dataset holds, and what is to be learnt from it."""

from typing import Annotated, Any, Literal, get_args

import pydantic

from scanshard.fields.base import Field, Target
from scanshard.fields.classes import Class
from scanshard.fields.image import Image, SlideForm
from scanshard.fields.label_map import LabelMap
from scanshard.fields.labels import Labels
from scanshard.fields.mask import Mask
from scanshard.fields.numbers import Numbers
from scanshard.fields.tokens import Tokens
from scanshard.fields.volume import Volume

AnyTarget = Class | Labels | Numbers | Mask | LabelMap
TARGETS: dict[str, type[Target]] = {each.model_fields["task"].default: each for each in get_args(AnyTarget)}


class Opaque(Field):
    """Records that hold nothing that Scanshard can train on."""

    type: Literal["opaque"] = "opaque"


class Schema(pydantic.BaseModel):
    """Declares a dataset's input and target, so that no later stage has to guess them.

    >>> Schema(input={"type": "image"}, target={"task": "regression", "names": ["age"]}).target.describe()
    'regression of age'
    """

    model_config = pydantic.ConfigDict(frozen=True)

    input: Annotated[Image | Volume | Tokens | Opaque, pydantic.Discriminator("type")] = Opaque()
    target: Annotated[AnyTarget, pydantic.Discriminator("task")]
    label_unit: str = "record"  # what a label belongs to: the record itself, or one of `units`
    units: dict[str, str] = {}  # the index's column for each unit that `predict --by` can take
    study_labels: list[str] = []  # the index's columns that hold further labels, of the whole study
    subgroups: list[str] = []  # the index's columns for whose values the AUC is also given

    @property
    def format_version(self) -> int:
        """The oldest format that can hold this dataset, so that it opens in as many releases as possible."""
        return max(self.input.format_version, self.target.format_version, 2 if self.slide else 1)

    @property
    def slide(self) -> SlideForm | None:
        return self.input.slide if isinstance(self.input, Image) else None

    def replace(self, **changes: Any) -> "Schema":
        return self.model_copy(update=changes)
