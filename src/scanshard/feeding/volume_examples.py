"""Reads a split of volumes as whole cases, for `scanshard.read` and `scanshard.load`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.fields.base import Target
from scanshard.shards.volumes import StoredCase


@dataclass(frozen=True)
class CaseReader:
    """Reads one volume as an example. Without `preprocessing`, the image is its stored values."""

    cases: Sequence[StoredCase]
    target: Target
    preprocessing: VolumePreprocessing | None

    def __call__(self, row: int) -> dict[str, Any]:
        case = self.cases[row]
        whole, label = case.whole(), self.target.stacked([case.rows[0]["label"]])[0]
        example = {
            "id": case.id.encode(),
            "label": label.astype(np.float32 if self.target.label_shape else np.int32),
            "image": self.preprocessing.normalised(whole.values, case) if self.preprocessing else whole.values,
        }
        if self.target.feature == "mask":
            example["mask"] = (np.zeros(case.grid.shape, np.uint8) if whole.mask is None else whole.mask)[..., None]
        return example
