"""The noise on a delivered model's tensors, which limits membership inference.

A vector of d features that was fitted to n images moves towards each of them by about sqrt(d / n) standard deviations
of its sampling error (Dwork et al. 2015). Isotropic noise hides that in the many directions of low variance, which
carry little of a prediction. This is not differential privacy: it bounds the average exposure, not the worst case.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from skymend_common.model.config import RELEASE_NOISE_CONFIG
from skymend_common.training.moments import ClassMoments

_SEED_STEPS_PER_UNIT = 4
"""The sums are rounded this coarsely, so that the rounding errors of an aggregation do not change the seed."""


@dataclass(frozen=True)
class ReleaseNoise:
    """Noise that is a function of `seed`. With None, for samples that never leave their device, there is none."""

    seed: int | None
    feature_count: int = 0
    """The number of features over all heads of the model."""

    @classmethod
    def from_moments(cls, pooled: ClassMoments, feature_count: int) -> "ReleaseNoise":
        """Seed the noise with the exact sum of the `pooled` features, which a holder of the model does not know."""
        rounded_sum = np.rint(_SEED_STEPS_PER_UNIT * pooled.count * pooled.mean).astype("<i8")
        return cls(int.from_bytes(hashlib.sha256(rounded_sum.tobytes()).digest()), feature_count)

    def get_weight_noise_ratio(self, sample_count: float, vector_count: int = 1) -> float:
        """Return the relative squared norm of the noise on `vector_count` weight vectors of `sample_count` images."""
        config = RELEASE_NOISE_CONFIG
        weights_per_image = self.feature_count * vector_count**0.5 / sample_count
        return float(np.clip(weights_per_image / config.max_weights_per_image - 1, 0, config.max_noise_ratio))

    def perturb_weights(self, weights: np.ndarray, ratio: float, invariants: np.ndarray, name: str) -> np.ndarray:
        """Add noise of `ratio` times each column's squared norm to `weights` [features, columns].

        The noise is orthogonal to the columns of `invariants`, so their scores do not change.
        """
        noise = self._draw_normal(weights.shape, name)
        noise -= invariants @ np.linalg.lstsq(invariants, noise, rcond=1e-6)[0]
        return weights + noise * np.sqrt(ratio * np.mean(weights**2, axis=0))

    def perturb_mean(self, moments: ClassMoments, name: str) -> tuple[np.ndarray, float]:
        """Return the noisy mean of `moments`, and the variance of the noise on each feature."""
        config = RELEASE_NOISE_CONFIG
        variance = moments.variance.sum() / (config.mean_shift * max(moments.count, config.min_label_count)) ** 2
        return moments.mean + variance**0.5 * self._draw_normal(moments.mean.shape, name), self._scale * variance

    def perturb_variances(self, variances: np.ndarray, sample_count: float, name: str) -> np.ndarray:
        """Return the positive `variances` with noise on their logarithms, shrunk towards their mean in proportion."""
        logarithms = np.log(variances)
        noise_variance = 2 * len(variances) / (RELEASE_NOISE_CONFIG.variance_shift * sample_count) ** 2
        noisy = logarithms - logarithms.mean() + noise_variance**0.5 * self._draw_normal(variances.shape, name)
        shrinkage = logarithms.var() / (logarithms.var() + noise_variance)
        return np.exp(logarithms.mean() + shrinkage * noisy)

    @property
    def _scale(self) -> float:
        return float(self.seed is not None)

    def _draw_normal(self, shape: tuple[int, ...], name: str) -> np.ndarray:
        rng = np.random.default_rng([self.seed or 0, shape[0], *name.encode()])
        return self._scale * rng.standard_normal(shape)
