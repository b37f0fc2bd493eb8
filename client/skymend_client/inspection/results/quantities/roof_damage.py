"""Estimate how much of a roof is rubble, where the model judged the building as a whole.

The edges of a standing roof run in two perpendicular directions, however rusty it is. Those of rubble run in all.
"""

from dataclasses import dataclass

import cv2
import numpy as np

_SCHARR_GAIN = 32


@dataclass(frozen=True)
class RubbleConfig:
    """Chosen on the train splits of `roof-collapse` and `roof-rust`."""

    building_side_px: int = 64
    """The building is resized to this side, so that the measure does not depend on the scale."""
    window_sigma_px: float = 6.4
    max_rectilinearity: float = 0.2
    """The length of the mean of exp(4i * angle) over a window's gradients, which is 1 for a perfect grid."""
    min_contrast: float = 0.006
    """The mean gradient per pixel, relative to the brightness. Noise on a plain roof has no direction either."""
    baseline_fraction: float = 0.15
    """The median fraction of a standing roof that passes for rubble."""
    min_collapse_fraction: float = 0.4
    """A damaged building with this fraction of rubble has collapsed."""


RUBBLE_CONFIG = RubbleConfig()


def compute_rubble_fraction(gray: np.ndarray, mask: np.ndarray) -> float:
    """Return the fraction of the roof `mask` whose texture in `gray`, of the same shape, is that of rubble."""
    config = RUBBLE_CONFIG
    if not mask.any():
        return 0.0
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    window = np.s_[top : top + height, left : left + width]
    scale = min(2, config.building_side_px / np.count_nonzero(mask) ** 0.5)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    image = cv2.resize(gray[window], size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    is_roof = cv2.resize(mask[window].astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    # The outline itself is a straight edge, whatever lies inside it.
    is_inner = cv2.erode(is_roof, np.ones((7, 7), np.uint8), borderValue=(0,)) > 0
    if not is_inner.any():
        return 0.0
    smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.8)
    gradients = (cv2.Scharr(smoothed, cv2.CV_32F, 1, 0) + 1j * cv2.Scharr(smoothed, cv2.CV_32F, 0, 1)) / _SCHARR_GAIN
    weights = np.minimum(abs(gradients), np.percentile(abs(gradients[is_inner]), 75)) * is_inner
    votes = weights * np.exp(4j * np.angle(gradients))
    channels = np.dstack([votes.real, votes.imag, weights, is_inner]).astype(np.float32)
    real, imaginary, weight, coverage = cv2.GaussianBlur(channels, (0, 0), config.window_sigma_px)[is_inner].T
    is_textured = weight > config.min_contrast * smoothed[is_inner].mean() * coverage
    return float(np.mean(is_textured & (np.hypot(real, imaginary) < config.max_rectilinearity * weight)))
