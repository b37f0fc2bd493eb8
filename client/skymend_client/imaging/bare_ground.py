"""Segment bare soil in a lawn by its colour, relative to the grass of the same image."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class BareGroundConfig:
    """Chosen on generated towns, and by the false listings on `whole-scenes/surfaces` and `survey`."""

    min_lawn_greenness: float = 0.08
    """A lawn with a lower median excess green is dormant, so that colour does not show its bare parts."""
    max_relative_greenness: float = 0.4
    max_greenness: float = 0.09
    edge_relative_greenness: float = 0.5
    """A patch's outline lies halfway between soil and grass, beyond the stricter thresholds above."""
    min_warmth: float = 0.06
    """Red minus blue chromaticity. Concrete, rock and shade have less than soil or dead grass."""
    relative_brightness_range: tuple[float, float] = (0.6, 2.0)
    smoothing_sigma_px: float = 1.5
    min_width_px: int = 5
    surround_px: int = 6
    min_surround_fraction: float = 0.7
    """A patch is kept if this fraction of the ground within `surround_px` is lawn, unlike a path or a verge."""


_CONFIG = BareGroundConfig()


def segment_bare_ground(image: np.ndarray, lawn_mask: np.ndarray, search_mask: np.ndarray) -> np.ndarray | None:
    """Return bool [h, w] within `search_mask` of the RGB `image`, or None if `lawn_mask` shows no green grass."""
    red, green, blue = cv2.split(cv2.GaussianBlur(image.astype(np.float32), (0, 0), _CONFIG.smoothing_sigma_px))
    brightness = red + green + blue + 1
    greenness = (2 * green - red - blue) / brightness
    if not lawn_mask.any() or (lawn_greenness := np.median(greenness[lawn_mask])) < _CONFIG.min_lawn_greenness:
        return None
    min_brightness, max_brightness = np.median(brightness[lawn_mask]) * np.array(_CONFIG.relative_brightness_range)
    is_green = greenness > min(_CONFIG.max_relative_greenness * lawn_greenness, _CONFIG.max_greenness)
    is_soil = ~is_green & (red - blue > _CONFIG.min_warmth * brightness) & search_mask
    is_soil &= (brightness > min_brightness) & (brightness < max_brightness)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_CONFIG.min_width_px,) * 2)
    candidates = cv2.morphologyEx(cv2.morphologyEx(is_soil.view(np.uint8), cv2.MORPH_CLOSE, disc), cv2.MORPH_OPEN, disc)

    count, labels = cv2.connectedComponents(candidates)
    kernel = np.ones((2 * _CONFIG.surround_px + 1,) * 2, np.uint8)
    surround_labels = cv2.dilate(labels.astype(np.float32), kernel).astype(np.intp) * (candidates == 0)
    lawn_areas = np.bincount(surround_labels[is_green & search_mask], minlength=count)
    surround_areas = np.bincount(surround_labels.ravel(), minlength=count)
    is_enclosed = lawn_areas > _CONFIG.min_surround_fraction * surround_areas
    is_enclosed[0] = False
    core = is_enclosed[labels.astype(np.intp)]
    is_margin = (cv2.dilate(core.view(np.uint8), disc) > 0) & search_mask
    return core | (is_margin & (greenness < _CONFIG.edge_relative_greenness * lawn_greenness))
