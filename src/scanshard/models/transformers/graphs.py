"""Pretrained transformers as ONNX graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.models.graph import Graph, Tensor
from scanshard.models.transformers.blocks import Blocks
from scanshard.models.transformers.files import Transformer
from scanshard.models.transformers.weights import Array, Weights

_TOKENS_A_CALL = 384  # enough to repay reading the weights, and few enough to stay in the cache


class EncoderGraph(Graph, Blocks):
    """Gives the pooled feature of images or texts of one `shape`, under the name `output`."""

    def __init__(self, transformer: Transformer, shape: Sequence[int], output: str) -> None:
        super().__init__()
        self.sizes, self._weights, self._reads_text = transformer.architecture, Weights(transformer), len(shape) == 1
        self.give({output: self._of_texts(*shape) if self._reads_text else self._of_images(shape, transformer.scaling)})
        del self._weights  # what is left there is a head

    def calls(self, seen: NDArray[Any]) -> Iterator[dict[str, NDArray[Any]]]:
        """Divides a batch among calls. Texts are put end to end, so no time goes on their padding."""
        if not self._reads_text:
            patches = np.full(len(seen), np.prod(self.patches_in(seen.shape[1:])))
            yield from ({"images": own} for own in np.split(seen, list(_cuts(patches))))
            return
        for own in np.split(seen, list(_cuts((seen >= 0).sum(axis=1)))):
            texts, places = np.nonzero(own >= 0)
            belongs = np.float32(texts == np.arange(len(own))[:, None])
            shares = belongs / np.maximum(belongs.sum(axis=1, keepdims=True), 1)
            yield {"tokens": own[None, texts, places], "places": places, "shares": shares}

    def _of_images(self, shape: Sequence[int], scaling: Sequence[Sequence[float]]) -> Tensor:
        (rows, columns), patch, x = self.patches_in(shape), self.sizes.patch, self.input("images")
        x = (x if shape[2] in (1, 3) else self.node("ReduceMean", x, [3])) * scaling[0] + scaling[1]
        if (sides := (rows * patch, columns * patch)) != shape[:2]:
            x = self.node("Resize", x, None, None, sides, mode="linear", axes=[1, 2])
        x = self.node("Transpose", self.node("Reshape", x, [0, rows, patch, columns, -1]), perm=[0, 1, 3, 2, 4])
        kernel, bias = self._weights.projection()
        x = self._affine(self.node("Reshape", x, [0, rows * columns, -1]), kernel.reshape(-1, len(bias)), bias)
        x = self.node("Pad", x, [0, 1 + self.sizes.registers, 0, 0, 0, 0]) + self._weights.image_places(rows, columns)
        return self.node("Flatten", self.class_token(x))

    def _of_texts(self, length: int) -> Tensor:
        """`shares` has each token's part in each text's mean, and so tells which tokens may see each other."""
        x = self.node("Gather", self._weights.words(), self.input("tokens", "int32"))
        x += self.node("Gather", self._weights.text_places(length), self.input("places", "int64"))
        shares = self.input("shares")
        mask = self.node("Greater", self.node("Gemm", shares, shares, transA=1), np.float32(0))
        return self.node("MatMul", shares, self.node("Flatten", self.last_states(x, mask), axis=2))

    def first(self, x: Tensor) -> Tensor:
        return self.node("Gather", x, [0], axis=1)

    def add(self, x: Tensor, change: Tensor) -> Tensor:
        return x + change

    def activated(self, x: Tensor) -> Tensor:
        inner, activation = self.sizes.inner_width, self.sizes.activation
        if activation == "swiglu":
            gate, rest = (self.node("Slice", x, [start], [start + inner], [2]) for start in (0, inner))
            return gate * self.sigmoid(gate) * rest
        if activation == "relu":
            return self.node("Relu", x)
        return self.node("Gelu", x, approximate="none" if activation == "gelu" else "tanh")

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.node("LayerNormalization", x, *self._weights.norm(name), epsilon=float(self.sizes.epsilon))

    def scaled(self, x: Tensor, name: str) -> Tensor:
        return x * self._weights.take(name, self.sizes.width)

    def dense(self, x: Tensor, name: str, inputs: int, units: int) -> Tensor:
        return self._affine(x, *self._weights.dense(name, inputs, units))

    def attention(self, queries: Tensor, x: Tensor, block: str, mask: Tensor | None) -> Tensor:
        *inputs, output = self._weights.attention(block)
        parts = [self._affine(own, *weights) for own, weights in zip((queries, x, x), inputs, strict=True)]
        heads = dict.fromkeys(("q_num_heads", "kv_num_heads"), self.sizes.heads)
        return self._affine(self.node("Attention", *parts, mask, **heads), *output)

    def _affine(self, x: Tensor, kernel: Array, bias: Array) -> Tensor:
        return self.node("MatMul", x, kernel) + bias


def _cuts(lengths: NDArray[Any]) -> Iterator[int]:
    """Where a new call begins.

    >>> list(_cuts(np.array([500, 100, 200, 100, 0])))
    [1, 3]
    """
    total = 0
    for at, length in enumerate(lengths):
        if total and length and total + length > _TOKENS_A_CALL:
            yield at
            total = 0
        total += length
