"""Recognize what a crack decoder mistakes for cracks: twigs, and the edges of surfaces."""

import cv2
import numpy as np

from skymend_client.imaging.images import fit_size, resize_image
from skymend_client.imaging.morphology import segment_vegetation
from skymend_client.inspection.analysis.config import SURFACE_DAMAGE_CONFIG as CONFIG
from skymend_client.inspection.analysis.scene import resize_mask

_DARK_LEVEL = 10
"""Added before the logarithm, so that noise in deep shade is no contrast."""


def find_foliage(image: np.ndarray) -> np.ndarray:
    """Return where leaves overhang a road. Their twigs resemble cracks, and they are finer than the surface map."""
    size = image.shape[1::-1]
    reduced = resize_image(image, fit_size(size, max(size) / 4))
    is_green = segment_vegetation(reduced) & (reduced[..., 1] > reduced[..., 0])  # Yellow paint has excess green too.
    density = cv2.blur(is_green.astype(np.float32), (CONFIG.foliage_window_px // 4,) * 2)
    return resize_mask(density > CONFIG.min_foliage_fraction, size)


def is_straight_boundary(image: np.ndarray, points: np.ndarray) -> bool:
    """Return whether `points` [n, 2], as row and column, form a straight line between two colours of `image`.

    A kerb and the edge of a building's shadow do. A crack has the same surface on both sides.
    """
    variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
    if variances[1] < CONFIG.min_boundary_elongation**2 * variances[0]:
        return False
    offsets = CONFIG.boundary_offset_px * np.outer([1, -1], axes[:, 0])
    rows, columns = (points + offsets[:, None]).round().astype(int).clip(0, np.subtract(image.shape[:2], 1)).T
    colours = np.log(np.median(image[rows, columns], axis=0) + _DARK_LEVEL)
    return bool(np.abs(colours[0] - colours[1]).max() > CONFIG.min_boundary_contrast)
