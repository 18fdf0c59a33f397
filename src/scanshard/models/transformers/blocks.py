"""The order of a transformer's parts. `encoders.py` makes them in Keras, and `graphs.py` in ONNX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from scanshard.models.transformers.files import Architecture


class Blocks(ABC):
    """Each method takes symbolic tensors of the shape (batch, tokens, width), and gives one."""

    sizes: Architecture

    def patches_in(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of an image, which is first resized to a whole number of patches."""
        rows, columns = (max(round(side / self.sizes.patch), 1) for side in shape[:2])
        return rows, columns

    def class_token(self, x: Any) -> Any:
        """Runs all the blocks of a model of images. No other token is needed from the last."""
        for number in range(self.sizes.blocks):
            x = self.block(x, number, only_first=number == self.sizes.blocks - 1)
        return self.norm(x, "layernorm")

    def last_states(self, x: Any, mask: Any) -> Any:
        """Runs all the blocks of a model of text."""
        x = self.dropped(self.norm(x, "embeddings.LayerNorm"))
        for number in range(self.sizes.blocks):
            x = self.block(x, number, mask)
        return x

    def block(self, x: Any, number: int, mask: Any = None, *, only_first: bool = False) -> Any:
        """A model of images normalises before each half of a block, and a model of text after it."""
        family = self.sizes.family
        block, is_before = family.block.format(number), family.takes == "image"
        for half, norm in enumerate(f"{block}.{name}" for name in family.norms):
            change = every = self.norm(x, norm) if is_before else x
            if only_first and not half:
                x, change = self.first(x), self.first(change)
            change = self._feed_forward(change, block) if half else self.attention(change, every, block, mask)
            if family.scales:
                change = self.scaled(change, f"{block}.{family.scales[half]}")
            x = self.add(x, self.dropped(change))
            x = x if is_before else self.norm(x, norm)
        return x

    def _feed_forward(self, x: Any, block: str) -> Any:
        (first, second), width, inner = self.sizes.family.dense, self.sizes.width, self.sizes.inner_width
        x = self.dense(x, f"{block}.{first}", width, inner * (2 if self.sizes.activation == "swiglu" else 1))
        return self.dense(self.activated(x), f"{block}.{second}", inner, width)

    def dropped(self, x: Any) -> Any:
        return x

    @abstractmethod
    def first(self, x: Any) -> Any: ...
    @abstractmethod
    def add(self, x: Any, change: Any) -> Any: ...
    @abstractmethod
    def activated(self, x: Any) -> Any: ...
    @abstractmethod
    def norm(self, x: Any, name: str) -> Any: ...
    @abstractmethod
    def scaled(self, x: Any, name: str) -> Any: ...
    @abstractmethod
    def dense(self, x: Any, name: str, inputs: int, units: int) -> Any: ...
    @abstractmethod
    def attention(self, queries: Any, x: Any, block: str, mask: Any) -> Any: ...
