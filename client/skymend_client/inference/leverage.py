"""How far an FBLS extrapolates: the statistical leverage of a sample, relative to that of its training samples.

The tile head's novelty covers all images of an object. Leverage covers only those that had a condition, so it also
detects a known object at a scale at which its damage was never labelled.
"""

import numpy as np

from skymend_common.model.config import FBLS_CONFIG
from skymend_common.model.fbls import Fbls
from skymend_common.model.tensors import as_float32, unpack_lower_triangle


class LeverageEstimator:
    """Uses the Gram matrix of a model of format 1 or 2. Later models have none, so it uses each feature's variance."""

    def __init__(self, fbls: Fbls) -> None:
        self._expansion = fbls.expansion
        self._whitening = None
        if fbls.readout.regularized_gram is None:
            return
        gram = unpack_lower_triangle(fbls.readout.regularized_gram)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        penalty = eigenvalues[0]  # The unregularized matrix is nearly singular.
        sample_count = max(gram[0, 0] - penalty, 1)  # The first column of the design matrix is constant.
        mean_leverage = np.clip(np.sum(1 - penalty / eigenvalues) / sample_count, 1e-6, 0.99)
        expected_leverage = mean_leverage / (1 - mean_leverage)  # Of a sample that was left out of training.
        self._whitening = as_float32(eigenvectors / np.sqrt(eigenvalues * expected_leverage))

    def compute_relative_leverage(self, components: np.ndarray) -> np.ndarray:
        """Map `components` [n, components] to [n] values, which average about 1 for samples like the training ones."""
        if self._whitening is None:
            direct_links = (components - self._expansion.mean) * self._expansion.scale
            return np.square(direct_links).sum(axis=1) ** FBLS_CONFIG.leverage_exponent
        return np.square(self._expansion(components) @ self._whitening).sum(axis=1)
