"""Operations on arrays of vectors."""

import numpy as np


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` [..., d] to unit length. A zero vector stays zero."""
    return vectors / np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors)), 1e-12)[..., None]
