"""Measure a crack's width from the image's profile across its centre line.

A mask cannot give it: decoders learn brush strokes, which are several times wider than the cracks.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from skymend_client.inspection.results.quantities.centre_lines import list_segments

_STEP_PX = 0.5
_MAX_PROFILE_COUNT = 200
_DISPLAY_GAMMA = 2.2


@dataclass(frozen=True)
class CrackWidthConfig:
    """Chosen on rendered cracks of known width."""

    min_resolved_width_px: float = 3.0
    """Optics and compression blur even a hairline to about 2 px."""
    blur_width_px: float = 1.5
    """The width of that blur which is removed from a resolved width, in quadrature."""
    max_blur_radius_px: float = 1.5
    min_contrast: float = 0.15
    """The fraction of the pavement's light that the crack's centre must lack."""
    min_steepness: float = 0.52
    """The profile's width at 75% of its depth over that at 25%. Blur alone gives 0.46, and a flat bottom more."""
    min_blurred_contrast: float = 0.55
    """A less steep profile must be this dark. A blurred hairline is faint."""


CRACK_WIDTH_CONFIG = CrackWidthConfig()


def measure_crack_width(
    gray: np.ndarray, centre_line_px: shapely.Geometry, mask_width_px: float
) -> tuple[float | None, float]:
    """Return the mean width in pixels, or None if `gray` does not resolve it, and a lower bound of it.

    The width is the full width at half depth. The bound is the width of a black line that absorbs as much light, which
    blur does not change. The crack is sought within `mask_width_px` around `centre_line_px`.
    """
    config = CRACK_WIDTH_CONFIG
    search_steps = max(2, round(mask_width_px / 2 / _STEP_PX))
    half_steps = round(max(6, 1.25 * mask_width_px) / _STEP_PX)
    profiles = _sample_profiles(gray, centre_line_px, search_steps + half_steps)
    if not len(profiles):
        return None, 0.0
    # The centre line follows the mask, so each profile is aligned on its own darkest point.
    smoothed = cv2.GaussianBlur(profiles, (0, 1), max(1, mask_width_px / 10) / _STEP_PX)
    starts = smoothed[:, half_steps : half_steps + 2 * search_steps + 1].argmin(axis=1)
    aligned = np.take_along_axis(profiles, starts[:, None] + np.arange(2 * half_steps + 1), axis=1)
    flank_steps = half_steps // 3
    # The darker flank is the reference, so that the edge of a shadow or a marking is no crack.
    flanks = np.minimum(aligned[:, :flank_steps].mean(axis=1), aligned[:, -flank_steps:].mean(axis=1))
    reference = np.median(np.c_[aligned[:, :flank_steps], aligned[:, -flank_steps:]], axis=1).clip(
        1e-3, 1.5 * flanks + 1e-3
    )
    absorption = np.median(1 - aligned / reference[:, None], axis=0)
    depth = absorption[half_steps - 1 : half_steps + 2].max()
    if depth < config.min_contrast:
        return None, 0.0
    sides = absorption[half_steps:], absorption[half_steps::-1]
    top_px, width_px, bottom_px = (
        sum(_find_crossing(side, level * depth) for side in sides) * _STEP_PX for level in (0.25, 0.5, 0.75)
    )
    is_sharp = depth >= 2 * config.min_contrast and bottom_px >= config.min_steepness * top_px
    is_resolved = width_px >= config.min_resolved_width_px and (is_sharp or depth >= config.min_blurred_contrast)
    # Darkness that is far wider than an unresolved crack is a stain or a shadow.
    max_steps = half_steps if is_resolved else config.max_blur_radius_px / _STEP_PX
    absorbed = sum(side[: int(min(max_steps, _find_crossing(side, 0.05 * depth))) + 1].sum() for side in sides)
    bound_px = float(absorbed - absorption[half_steps]) * _STEP_PX
    return float(np.sqrt(width_px**2 - config.blur_width_px**2)) if is_resolved else None, bound_px


def _sample_profiles(gray: np.ndarray, centre_line_px: shapely.Geometry, half_steps: int) -> np.ndarray:
    """Return [n, 2 * half_steps + 1] linear intensities along the normals at evenly spaced points inside `gray`."""
    starts, steps = list_segments(shapely.simplify(shapely.get_parts(centre_line_px), 1.5))
    lengths = np.hypot(*steps.T)
    ends = lengths.cumsum()
    count = int(np.clip(ends[-1] / 2, 1, _MAX_PROFILE_COUNT))
    distances = (np.arange(count) + 0.5) * ends[-1] / count
    indices = np.searchsorted(ends, distances)
    tangents = steps[indices] / lengths[indices, None]
    centres = starts[indices] + tangents * (distances - ends[indices] + lengths[indices])[:, None]
    offsets = np.arange(-half_steps, half_steps + 1)[:, None] * _STEP_PX
    points = centres[:, None] + offsets * (tangents[:, None, ::-1] * [-1, 1]) - 0.5
    points = points[((centres >= 0) & (centres < gray.shape[::-1])).all(axis=1)].astype(np.float32)
    if not len(points):
        return np.empty((0, len(offsets)))
    samples = cv2.remap(gray, points[..., 0], points[..., 1], cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return (samples.astype(np.float32) / 255) ** _DISPLAY_GAMMA


def _find_crossing(values: np.ndarray, level: float) -> float:
    """Return the fractional index at which `values` first fall below `level`, or the last index."""
    index = int(np.argmax(np.r_[values[1:] < level, True])) + 1
    if index == len(values):
        return index - 1.0
    return index - 1 + float(np.clip((values[index - 1] - level) / (values[index - 1] - values[index] + 1e-9), 0, 1))
