"""Outline an anomaly by its colour, and recognize the anomalies that are not damage."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class AnomalyOutlineConfig:
    """Chosen on a generated town, and by the false listings on `whole-scenes/surfaces`. Colours are in 8-bit Lab."""

    surround_px: int = 6
    min_colour_distance: float = 12
    min_width_px: int = 7
    """Narrower parts are ridges, seams and wires."""
    min_paint_lightness_gain: float = 15
    min_foliage_greenness_gain: float = 6
    min_rectangle_fill: float = 0.85
    """Of the smallest enclosing rectangle."""


_CONFIG = AnomalyOutlineConfig()


def outline_anomaly(image: np.ndarray, coarse_mask: np.ndarray, may_be_paint: bool) -> np.ndarray:
    """Return the part of the bool `coarse_mask` whose colour in the RGB `image` differs from the ground around it.

    The result is empty for overhanging foliage, and with `may_be_paint` for anything lighter than its surroundings.
    """
    colours = cv2.cvtColor(cv2.GaussianBlur(image, (3, 3), 0), cv2.COLOR_RGB2LAB).astype(np.float32)
    kernel = np.ones((2 * _CONFIG.surround_px + 1,) * 2, np.uint8)
    is_surround = (cv2.dilate(coarse_mask.view(np.uint8), kernel) > 0) & ~coarse_mask
    if not is_surround.any():
        return np.zeros_like(coarse_mask)
    differences = colours - np.median(colours[is_surround], axis=0)
    distances = np.linalg.norm(differences * (0.5, 1, 1), axis=2)
    threshold = max(_CONFIG.min_colour_distance, 0.5 * np.quantile(distances[coarse_mask], 0.9))
    mask = (coarse_mask & (distances > threshold)).view(np.uint8)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_CONFIG.min_width_px,) * 2)
    is_outlined = cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, disc), cv2.MORPH_OPEN, disc) > 0
    if not is_outlined.any():
        return is_outlined
    lightness, redness, yellowness = np.median(differences[is_outlined], axis=0)
    is_paint = may_be_paint and lightness > _CONFIG.min_paint_lightness_gain
    is_foliage = -redness > _CONFIG.min_foliage_greenness_gain and yellowness > 0
    return is_outlined & (not (is_paint or is_foliage))


def is_rectangular(mask: np.ndarray) -> bool:
    """Return whether the nonempty bool `mask` is a rectangle at any angle, as a chimney, a vent or a skylight is."""
    _, (width, height), _ = cv2.minAreaRect(cv2.findNonZero(mask.astype(np.uint8)))
    return bool(np.count_nonzero(mask) >= _CONFIG.min_rectangle_fill * (width + 0.5) * (height + 0.5))
