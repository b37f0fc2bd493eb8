"""Distances to centers, and soft memberships."""

import numpy as np


def compute_squared_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Map `points` [n, d] and `centers` [..., d] to squared distances [n, ...]."""
    flat = centers.reshape(-1, centers.shape[-1])
    distances = (points * points).sum(axis=1, keepdims=True) - 2 * points @ flat.T + (flat * flat).sum(axis=1)
    return distances.reshape(len(points), *centers.shape[:-1]).clip(min=0)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_memberships(components: np.ndarray, centers: np.ndarray, temperature: float | np.ndarray) -> np.ndarray:
    """Return Gaussian memberships [n, sets, k], normalized within each set of `centers` [sets, k, d]."""
    return softmax(-compute_squared_distances(components[:, : centers.shape[-1]], centers) / temperature)
