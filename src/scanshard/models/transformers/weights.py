"""A pretrained transformer's weights, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scanshard.models.transformers.files import CONFIG, Transformer
from scanshard.support.errors import ScanshardError, one_line

Array = NDArray[np.float32]

_FIRST_WEIGHTS = ("embeddings.cls_token", "embeddings.word_embeddings.weight")
_SHARPNESS = -0.75  # of PyTorch's cubic kernel; Pillow and TensorFlow use -0.5


class Weights:
    """A checkpoint's arrays, named as if the encoder had no head on it. A kernel has its inputs first."""

    def __init__(self, transformer: Transformer) -> None:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        self._sizes, self._place, found = transformer.architecture, transformer.place, dict[str, NDArray[Any]]()
        for name in transformer.weight_files:
            with transformer.local_weights(name) as path:
                try:
                    found |= load_file(path)
                except SafetensorError as error:
                    raise ScanshardError(
                        f"{self._place}/{name} is damaged ({one_line(error)}). Copy or download it again."
                    ) from error
        prefix = next((key.removesuffix(end) for key in found for end in _FIRST_WEIGHTS if key.endswith(end)), "")
        self._arrays = {
            key.removeprefix(prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): array
            for key, array in found.items()
        }

    def take(self, name: str, *shape: int) -> Array:
        """Returns an array and forgets it, so that a large model is not held in memory twice."""
        array = self._arrays.pop(name, None)
        if array is None or array.shape != shape:
            found = "lack it" if array is None else f"have the shape {array.shape}"
            raise ScanshardError(
                f"The {CONFIG} of {self._place} needs {name} of shape {shape}, and the weights {found}. "
                "Take both files from one model."
            )
        return array.astype(np.float32, copy=False)

    def norm(self, name: str) -> list[Array]:
        return [self.take(f"{name}.{part}", self._sizes.width) for part in ("weight", "bias")]

    def dense(self, name: str, inputs: int, units: int, *, has_bias: bool = True) -> list[Array]:
        bias = self.take(f"{name}.bias", units) if has_bias else np.zeros(units, np.float32)
        return [self.take(f"{name}.weight", units, inputs).T, bias]

    def attention(self, block: str) -> list[list[Array]]:
        """The kernel and the bias of the query, the key, the value and the output."""
        sizes = self._sizes
        return [
            self.dense(f"{block}.{name}", sizes.width, sizes.width, has_bias=sizes.attention_bias or at == 3)
            for at, name in enumerate(sizes.family.attention)
        ]

    def projection(self) -> list[Array]:
        """Of a patch's rows, columns and colours to a token."""
        name, width, patch = "embeddings.patch_embeddings.projection", self._sizes.width, self._sizes.patch
        kernel = self.take(f"{name}.weight", width, 3, patch, patch)
        return [kernel.transpose(2, 3, 1, 0), self.take(f"{name}.bias", width)]

    def image_places(self, rows: int, columns: int) -> Array:
        """The class token and the registers are constants too, so they lie in one table with the positions."""
        sizes, width, side = self._sizes, self._sizes.width, self._sizes.side // self._sizes.patch
        (positions,) = self.take("embeddings.position_embeddings", 1, 1 + side**2, width)
        grid = resampled_positions(positions[1:].reshape(side, side, width), rows, columns, sizes.smooths_positions)
        registers = list(self.take("embeddings.register_tokens", 1, sizes.registers, width)) if sizes.registers else []
        first = self.take("embeddings.cls_token", 1, 1, width)[0] + positions[:1]
        return np.concatenate([first, *registers, grid.reshape(-1, width)])

    def words(self) -> Array:
        return self.take("embeddings.word_embeddings.weight", self._sizes.vocabulary, self._sizes.width)

    def text_places(self, length: int) -> Array:
        """A single text is all of the first type, whose vector is added to the positions once."""
        sizes, first = self._sizes, self._sizes.first_position
        found = self.take("embeddings.position_embeddings.weight", first + sizes.most_tokens, sizes.width)
        if sizes.token_types:
            found = found + self.take("embeddings.token_type_embeddings.weight", sizes.token_types, sizes.width)[0]
        return found[first : first + length]


def resampled_positions(grid: Array, rows: int, columns: int, smooth: bool) -> Array:
    """Resizes a square grid of vectors with the cubic kernel that `transformers` uses."""
    down, across = (_cubic_matrix(len(grid), side, smooth) for side in (rows, columns))
    return np.einsum("ry,cx,yxw->rcw", down, across, grid, optimize=True).astype(np.float32)


def _cubic_matrix(old: int, new: int, smooth: bool) -> NDArray[Any]:
    """
    >>> _cubic_matrix(2, 2, False).tolist(), _cubic_matrix(4, 1, False).tolist()
    ([[1.0, 0.0], [0.0, 1.0]], [[-0.09375, 0.59375, 0.59375, -0.09375]])
    """
    if smooth:
        return np.asarray(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), Image.Resampling.BICUBIC))
    centres, matrix = (np.arange(new) + 0.5) * old / new - 0.5, np.zeros((new, old))
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres) + offset
        away = np.abs(centres - taps)
        near = ((_SHARPNESS + 2) * away - (_SHARPNESS + 3)) * away**2 + 1
        far = (((away - 5) * away + 8) * away - 4) * _SHARPNESS
        np.add.at(matrix, (np.arange(new), taps.clip(0, old - 1).astype(int)), np.where(away <= 1, near, far))
    return matrix
