"""What an encoder gives to a task's head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

FeatureName = Literal["pooled", "pyramid"]


@dataclass(frozen=True)
class Features:
    """The symbolic tensors of an encoder that has no head yet. It need give only the feature that was asked for."""

    name: str
    inputs: Any
    pooled: Any = None  # one vector for each example
    pyramid: Sequence[Any] = ()  # feature maps, from the image's own size down
    head_initializer: str = "zeros"  # for the weights of a dense head
