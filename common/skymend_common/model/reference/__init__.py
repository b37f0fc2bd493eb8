"""The public reference of a network: its features' scale, and the directions in which viewpoint and lighting move them.

`benchmarks/reference_features.py` computes it from generated images. A model's metric starts from it, since a basis
that was fitted to the fleet's images would reveal which images those are.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from skymend_common.model.tensors import as_float32

DIRECTION_COUNT = 128


@dataclass(frozen=True)
class Reference:
    scale: np.ndarray | None
    """[features]: the reciprocal of each feature's standard deviation. None for a network without a reference file."""
    basis: np.ndarray
    """[features, directions], orthonormal in the scaled features."""
    variance_fractions: np.ndarray
    """[directions]: the fraction of the difference between two views of one image that lies along each direction."""


def get_reference_path(feature_count: int) -> Path:
    return Path(__file__).with_name(f"{feature_count}.safetensors")


@cache
def load_reference(feature_count: int) -> Reference:
    """Return the reference of the preset network with `feature_count` features, or a neutral one if there is none."""
    path = get_reference_path(feature_count)
    if path.is_file():
        arrays = safetensors.numpy.load_file(path)
        return Reference(*(as_float32(arrays[key]) for key in ("scale", "basis", "variance_fractions")))
    direction_count = min(DIRECTION_COUNT, feature_count)
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((feature_count, direction_count))).Q
    return Reference(None, as_float32(basis), np.zeros(direction_count, np.float32))
