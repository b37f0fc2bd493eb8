"""The damage paper's segmentation, which needs no training: Wallis filter, blur, threshold, erosion and dilation."""

import re
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from skymend_client.imaging.wallis import TARGET_MEAN, apply_wallis_filter

SurfaceType = Literal["roof", "road", "lawn", "other"]

_SURFACE_TYPES: dict[str, SurfaceType] = {
    "roof": "roof",
    "rooftop": "roof",
    "road": "road",
    "street": "road",
    "asphalt": "road",
    "pavement": "road",
    "runway": "road",
    "lawn": "lawn",
    "grass": "lawn",
    "turf": "lawn",
}


@dataclass(frozen=True)
class MorphologyConfig:
    """Segmentation thresholds. A contrast is in gray levels after Wallis filtering.

    The road and vegetation thresholds were tuned on the train splits of `road-cracks` and `lawn-cover`. No tuning set
    is recorded for those of roofs and other objects.
    """

    min_excess_green: float = 0.08
    min_crack_contrast: float = 16
    min_crack_length_px: int = 32
    max_pothole_brightness: float = 0.7
    """Relative to the median of the road."""
    min_hole_contrast: float = 55
    min_rust_redness: float = 0.03
    """Red minus green chromaticity."""
    min_chromaticity_distance: float = 0.06


_CONFIG = MorphologyConfig()


def get_surface_type(object_name: str) -> SurfaceType:
    """Return the paper's surface type for `object_name`: "Roofs" and "metal-roof" both give "roof"."""
    for word in reversed(re.findall(r"[a-z]+", object_name.casefold())):
        if surface_type := _SURFACE_TYPES.get(word) or _SURFACE_TYPES.get(word.removesuffix("s")):
            return surface_type
    return "other"


def segment_damage(image: np.ndarray, object_name: str) -> np.ndarray:
    """Return the damage mask, bool [h, w], of an RGB uint8 `image` [h, w, 3] of the object `object_name`."""
    segmenters = {
        "roof": _segment_rust_and_holes,
        "road": _segment_cracks,
        "lawn": _segment_bare_ground,
        "other": _segment_colour_outliers,
    }
    return segmenters[get_surface_type(object_name)](image)


def segment_vegetation(image: np.ndarray) -> np.ndarray:
    """Threshold the excess-green index (2G - R - B) / (R + G + B) of `image`, which is invariant to shade."""
    weights = np.array([[-1, 2, -1]], np.float32) - _CONFIG.min_excess_green
    excess_green = cv2.transform(image.astype(np.float32), weights)
    return cv2.GaussianBlur(excess_green, (0, 0), 1.0) > 0


def _segment_bare_ground(image: np.ndarray) -> np.ndarray:
    return _close_and_open(~segment_vegetation(image), 3)


def _segment_cracks(image: np.ndarray) -> np.ndarray:
    """Segment cracks and potholes, which are darker than the surrounding road and longer than its grain."""
    gray_image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    normalized = cv2.GaussianBlur(apply_wallis_filter(gray_image, 63), (0, 0), 1.8)
    is_dark = normalized < TARGET_MEAN - _CONFIG.min_crack_contrast
    # Intact asphalt beside paint or a kerb is locally dark too. A crack has lighter road on both sides.
    blurred = cv2.GaussianBlur(gray_image, (5, 5), 1.5)
    is_groove = cv2.morphologyEx(blurred, cv2.MORPH_BLACKHAT, np.ones((11, 11), np.uint8)) > blurred // 12
    is_pothole = blurred < _CONFIG.max_pothole_brightness * np.median(_sample_centre(blurred))
    candidates = is_dark & (is_groove | is_pothole) & ~segment_vegetation(image)
    # Opening would remove a thin crack before the grain, so close the mask and filter components by length.
    closed = cv2.morphologyEx(candidates.view(np.uint8), cv2.MORPH_CLOSE, _make_disc(3))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(closed)
    lengths_px = np.hypot(statistics[:, cv2.CC_STAT_WIDTH], statistics[:, cv2.CC_STAT_HEIGHT])
    is_long = lengths_px >= _CONFIG.min_crack_length_px
    is_long[0] = False
    return cv2.dilate(is_long.view(np.uint8)[np.asarray(labels, np.intp)], _make_disc(3)).astype(bool)


def _segment_rust_and_holes(image: np.ndarray) -> np.ndarray:
    """Segment rust, which is redder than the roof's lower quartile, and holes, which are locally very dark."""
    lightness, red, green = _compute_colour_features(image)
    redness = red - green
    is_roof = 3 * green - 1 < _CONFIG.min_excess_green
    is_hole = lightness < -_CONFIG.min_hole_contrast
    samples = _sample_centre(redness)[_sample_centre(is_roof & ~is_hole)]
    intact_redness = max(float(np.quantile(samples, 0.25)), 0) if samples.size else 0
    # The colour of an intact roof varies more the redder it is, as with clay tiles.
    is_rust = redness > 1.5 * intact_redness + _CONFIG.min_rust_redness
    return _close_and_open((is_rust | is_hole) & is_roof, 5)


def _segment_colour_outliers(image: np.ndarray) -> np.ndarray:
    """Segment what deviates from the median colour, for an object of no known surface type."""
    lightness, red, green = _compute_colour_features(image)
    distance = cv2.magnitude(red - np.median(_sample_centre(red)), green - np.median(_sample_centre(green)))
    is_outlier = (distance > _CONFIG.min_chromaticity_distance) | (np.abs(lightness) > _CONFIG.min_hole_contrast)
    return _close_and_open(is_outlier, 5)


def _compute_colour_features(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return zero-centred Wallis-filtered lightness, and red and green chromaticity, which is invariant to shade."""
    red, green, blue = (channel.astype(np.float32) + 1 for channel in cv2.split(cv2.GaussianBlur(image, (5, 5), 1.0)))
    total = red + green + blue
    lightness = apply_wallis_filter(total / 3, max(image.shape[:2]) | 1, contrast=0.6)
    return lightness - TARGET_MEAN, red / total, green / total


def _sample_centre(channel: np.ndarray) -> np.ndarray:
    """Subsample the centre of `channel`, which shows the object more often than the border does."""
    height, width = channel.shape
    step = max(1, min(height, width) // 64)
    return channel[height // 5 : height - height // 5 : step, width // 5 : width - width // 5 : step]


def _close_and_open(mask: np.ndarray, size_px: int) -> np.ndarray:
    """Fill the holes of `mask` that are smaller than `size_px`, then remove the components that are."""
    closed = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, _make_disc(size_px))
    return cv2.morphologyEx(closed, cv2.MORPH_OPEN, _make_disc(size_px)).astype(bool)


def _make_disc(size_px: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size_px, size_px))
