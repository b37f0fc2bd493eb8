"""Standardization of features, and principal component analysis of those that stay on one computer."""

from dataclasses import dataclass, field

import numpy as np

from skymend_common.model.config import CLUSTERING_CONFIG
from skymend_common.model.tensors import Arrays, as_float32, pack_lower_triangle, unpack_lower_triangle

_OVERSAMPLING_COUNT = 8


@dataclass(frozen=True)
class Projection:
    mean: np.ndarray = field(metadata={"key": "mean"})
    """[features]"""
    scale: np.ndarray = field(metadata={"key": "gain"})
    """[features]: gives the training samples a mean squared norm of one."""
    basis: np.ndarray | None = field(default=None, metadata={"key": "basis"})
    """[features, components], orthonormal. Without it, the components are the standardized features. A tile head has
    one only up to model format 2."""

    def standardize_features(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) * self.scale

    def project_features(self, features: np.ndarray) -> np.ndarray:
        standardized = self.standardize_features(features)
        return standardized if self.basis is None else standardized @ self.basis


def compute_moments(features: np.ndarray) -> Arrays:
    features = features.astype(np.float64)
    return {"sum": features.sum(axis=0), "products": pack_lower_triangle(features.T @ features)}


def fit_projection(sample_count: int, moments: Arrays, max_component_count: int) -> Projection:
    """Fit the projection to `moments`, the output of `compute_moments` summed over `sample_count` samples."""
    mean = moments["sum"] / sample_count
    covariance = unpack_lower_triangle(moments["products"] / sample_count) - np.outer(mean, mean)
    variance = covariance.diagonal().clip(min=0)
    scale = (variance + CLUSTERING_CONFIG.min_relative_variance * np.median(variance) + 1e-6) ** -0.5
    scale /= np.sqrt(max(variance @ scale**2, 1))
    component_count = max(1, min(max_component_count, len(mean), sample_count - 1))
    eigenvectors = _compute_eigenvectors(as_float32(covariance * np.outer(scale, scale)), rank=sample_count)
    basis = eigenvectors[:, ::-1][:, :component_count]
    basis = basis * np.sign(basis[np.abs(basis).argmax(axis=0), np.arange(component_count)])
    return Projection(as_float32(mean), as_float32(scale), as_float32(basis))


def _compute_eigenvectors(symmetric: np.ndarray, rank: int) -> np.ndarray:
    """Return eigenvectors by increasing eigenvalue. At a low `rank`, a randomized range finder is exact and faster."""
    if 2 * rank < len(symmetric):
        probes = np.random.default_rng(0).standard_normal((len(symmetric), rank + _OVERSAMPLING_COUNT), np.float32)
        span = np.linalg.qr(symmetric @ probes).Q
        return span @ np.linalg.eigh(span.T @ symmetric @ span).eigenvectors
    from scipy.linalg import eigh  # Unlike numpy's, it computes in single precision.

    return eigh(symmetric, driver="evd", overwrite_a=True)[1]
