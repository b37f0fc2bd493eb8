"""Unsupervised anomaly detection: a patch's distance to the nearest usual patch of its surface.

This is PatchCore (Roth et al. 2022), with cluster centres in place of a coreset, since the footage has defects too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from skymend_common.model.kmeans import compute_squared_distances
from skymend_common.model.tensors import Arrays, flatten_record, restore_record


@dataclass(frozen=True)
class MemoryBank:
    """The usual patches of one object."""

    scale: np.ndarray = field(metadata={"key": "scale"})
    """[features]: it standardizes the features, so that most usual patches are within a distance of 1."""
    centres: np.ndarray = field(metadata={"key": "centres"})
    """[clusters, features], scaled."""

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Map `features` [n, features] to their distances [n] from the nearest centre."""
        return np.sqrt(compute_squared_distances(features * self.scale, self.centres).min(axis=1))


@dataclass(frozen=True)
class AnomalyModel:
    banks: Mapping[str, MemoryBank]
    """By object."""

    def serialize_banks(self) -> tuple[dict[str, Any], bytes]:
        """Return the JSON metadata and the safetensors file that `restore_banks` takes."""
        arrays: Arrays = {}
        for index, bank in enumerate(self.banks.values()):
            arrays |= flatten_record(f"bank{index}", bank)
        return {"objects": list(self.banks)}, safetensors.numpy.save(arrays)

    @classmethod
    def restore_banks(cls, metadata: Mapping[str, Any], content: bytes) -> "AnomalyModel":
        arrays = safetensors.numpy.load(content)
        names = metadata["objects"]
        return cls({name: restore_record(MemoryBank, f"bank{index}", arrays) for index, name in enumerate(names)})
