"""A linear classifier of damage types for each object, on the backbone's features of a defect's crop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy


@dataclass(frozen=True, eq=False)
class DamageTypes:
    names: Mapping[str, tuple[str, ...]]
    """The types of each object. The type "" leaves the name to the defect's shape."""
    weights: Mapping[str, np.ndarray]
    """By object: float32 [feature_count + 1, type_count]. The last row is the bias."""

    def predict_types(self, object_name: str, features: np.ndarray) -> list[str]:
        """Return the type of each row of `features` [n, feature_count], which are crops of damage to `object_name`."""
        weights = self.weights[object_name]
        return [self.names[object_name][index] for index in (features @ weights[:-1] + weights[-1]).argmax(axis=1)]

    def serialize_weights(self) -> tuple[dict[str, Any], bytes]:
        """Return the entry of the model's manifest, and the content of its safetensors member."""
        return dict(self.names), safetensors.numpy.save(dict(self.weights))

    @classmethod
    def restore_weights(cls, metadata: dict[str, Any], content: bytes) -> Self:
        weights = safetensors.numpy.load(content)
        if any(weights[name].shape[1:] != (len(types),) for name, types in metadata.items()):
            raise ValueError("the damage types do not match their weights")
        return cls({name: tuple(map(str, types)) for name, types in metadata.items()}, weights)
