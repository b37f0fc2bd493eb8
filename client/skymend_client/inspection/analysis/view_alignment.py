"""Dense alignment of two views of the ground: predicted by their projections, and refined by optical flow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import Projection, compute_footprint
from skymend_client.geometry.homography import Points, Size
from skymend_client.imaging.images import resize_image, sample_bilinear
from skymend_client.sources.frame import Frame


@dataclass(frozen=True)
class AlignmentConfig:
    """Lengths are in pixels of `GrayView.image`. Checked on `whole-scenes/village` and on the hover clip."""

    image_side_px: int = 240
    min_image_side_px: int = 32
    lattice_step_px: int = 8
    max_scale_ratio: float = 1.6
    """Ground whose resolution differs more between the views is not aligned."""
    min_shift_response: float = 0.05
    """The peak of phase correlation above which its shift is tried."""
    max_brightness_offset: float = 40
    """In grey levels. Exposure and vignetting may differ by this much."""
    brightness_window_px: int = 41
    match_window_px: int = 9
    noise_level: float = 10
    """In grey levels. It keeps textureless ground from mismatching."""
    max_dissimilarity: float = 0.6
    """The squared difference over the sum of the variances: 0 for equal textures, and 1 for unrelated ones."""
    min_match_fraction: float = 0.7
    """An alignment in which a smaller fraction of the overlap matches is rejected."""


_CONFIG = AlignmentConfig()
_OUTSIDE_PX = -1e4
"""The coordinate of a pixel that has no correspondence."""


@dataclass(frozen=True, eq=False)
class GrayView:
    """A small grayscale copy of a frame, with the frame's projection."""

    image: np.ndarray
    projection: Projection

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        assert frame.projection
        image = frame.read_gray(_CONFIG.image_side_px)
        width, height = (max(side, _CONFIG.min_image_side_px) for side in image.shape[::-1])
        return cls(np.ascontiguousarray(resize_image(image, (width, height))), frame.projection)

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[0]

    @cached_property
    def footprint(self) -> shapely.Polygon:
        return compute_footprint(self.projection)

    @cached_property
    def plane_lattice(self) -> Points:
        """[rows, columns, 2] plane points of a lattice that extends half a step beyond the image."""
        step = _CONFIG.lattice_step_px
        axes = [(np.arange(-(-side // step) + 2) - 0.5) * step for side in self.size]
        pixels = np.stack(np.meshgrid(*axes), axis=2) * np.divide(self.projection.size, self.size)
        return self.projection.to_plane(pixels.reshape(-1, 2)).reshape(pixels.shape)

    def compute_valid_mask(self, projection: Projection | None = None) -> np.ndarray:
        """Return bool [h, w]: the pixels whose ground lies in the valid region of `projection`, by default its own."""
        projection = projection or self.projection
        if projection.is_georeferenced != self.projection.is_georeferenced:
            return np.zeros(self.image.shape, bool)
        pixels = self.upsample_lattice(self.project_lattice(projection))
        if projection.valid_region.area < np.prod(projection.size):
            return shapely.contains_xy(projection.valid_region, pixels[..., 0], pixels[..., 1])
        return compute_edge_distances(pixels, (0, 0, *projection.size)) > 0

    def project_lattice(self, projection: Projection) -> Points:
        """Return the pixels [rows, columns, 2] of `plane_lattice` in the frame of `projection`, or NaN for none."""
        points = self.plane_lattice.reshape(-1, 2)
        is_finite = np.isfinite(points).all(axis=1)
        pixels = np.full(points.shape, np.nan)
        pixels[is_finite] = projection.to_pixels(points[is_finite])
        return pixels.reshape(self.plane_lattice.shape)

    def upsample_lattice(self, values: Points) -> np.ndarray:
        """Interpolate the coordinates `values` at the lattice to float32 [h, w, 2]."""
        step = _CONFIG.lattice_step_px
        width, height = self.size
        dense = cv2.resize(values.astype(np.float32), None, fx=step, fy=step, interpolation=cv2.INTER_LINEAR)
        return np.fmax(dense[step : step + height, step : step + width], np.float32(_OUTSIDE_PX))


@dataclass(frozen=True, eq=False)
class Alignment:
    """The position in a source view of each pixel of a target view."""

    pixels: np.ndarray
    """Float32 [h, w, 2]."""
    jacobian: np.ndarray
    """[2, 2]: the median displacement in the source per pixel of displacement in the target."""


def compute_edge_distances(pixels: np.ndarray, box: tuple[float, float, float, float]) -> np.ndarray:
    """Return the distances [h, w] of `pixels` [h, w, 2] from the nearest edge of `box`, negative outside it."""
    x = pixels[..., 0]
    y = pixels[..., 1]
    left, top, right, bottom = map(np.float32, box)
    return np.minimum(np.minimum(x - left, right - x), np.minimum(y - top, bottom - y))


def predict_alignment(target: GrayView, source: GrayView) -> Alignment | None:
    """Align the views through the plane. Return None if they show no ground at a similar scale."""
    lattice = target.project_lattice(source.projection) * np.divide(source.size, source.projection.size)
    jacobians = np.stack([np.gradient(lattice, _CONFIG.lattice_step_px, axis=axis) for axis in (1, 0)], axis=3)
    area_ratios = np.abs(jacobians[..., 0, 0] * jacobians[..., 1, 1] - jacobians[..., 0, 1] * jacobians[..., 1, 0])
    is_similar = (area_ratios < _CONFIG.max_scale_ratio**2) & (area_ratios > _CONFIG.max_scale_ratio**-2)
    is_shared = is_similar & (compute_edge_distances(lattice, (0, 0, *source.size)) > 0)
    if not is_shared.any():
        return None
    lattice[~is_similar] = np.nan
    return Alignment(target.upsample_lattice(lattice), np.median(jacobians[is_shared], axis=0))


def refine_alignment(target: GrayView, source: GrayView, alignment: Alignment) -> tuple[np.ndarray, np.ndarray] | None:
    """Correct `alignment` for pose error and parallax, and check it photometrically.

    Return the source pixels [h, w, 2] and a bool [h, w] that is true where the views differ, or None if they differ
    in much of their overlap.
    """
    pixels = alignment.pixels
    warped, is_shared = _warp_view(target, source, pixels)
    if (shift := _estimate_shift(target.image, warped, is_shared)) is not None:
        shifted_pixels = pixels + (alignment.jacobian @ shift).astype(np.float32)
        shifted, is_shifted_shared = _warp_view(target, source, shifted_pixels)
        if _compute_error(target.image, shifted, is_shifted_shared) < _compute_error(target.image, warped, is_shared):
            pixels = shifted_pixels
            warped = shifted
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow_estimator.setFinestScale(1)
    flow = flow_estimator.calc(target.image, warped, None)  # type: ignore[call-overload]
    pixels = pixels + cv2.transform(flow, alignment.jacobian)
    warped, is_shared = _warp_view(target, source, pixels)
    is_mismatched = _find_mismatches(target.image, warped) & is_shared
    if is_mismatched.sum() >= (1 - _CONFIG.min_match_fraction) * is_shared.sum():
        return None
    return pixels, is_mismatched


def _warp_view(target: GrayView, source: GrayView, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `source` sampled at `pixels` and completed from `target`, with the bool mask of the sampled part."""
    is_shared = compute_edge_distances(pixels, (0, 0, *source.size)) >= 0.5
    return np.where(is_shared, sample_bilinear(source.image, pixels), target.image), is_shared


def _estimate_shift(image: np.ndarray, warped: np.ndarray, is_shared: np.ndarray) -> np.ndarray | None:
    """Return the translation (x, y) from `image` to `warped` by phase correlation, if it exceeds the range of flow."""
    left, top, width, height = cv2.boundingRect(is_shared.view(np.uint8))
    if min(width, height) < _CONFIG.min_image_side_px // 2:
        return None
    window = np.s_[top : top + height, left : left + width]
    taper = cv2.createHanningWindow((width, height), cv2.CV_32F) * is_shared[window]
    first, second = (
        (array[window] - np.float32(cv2.mean(array, is_shared.view(np.uint8))[0])) * taper for array in (image, warped)
    )
    shift, response = cv2.phaseCorrelate(first, second)
    return np.array(shift) if response > _CONFIG.min_shift_response and np.linalg.norm(shift) > 1.5 else None


def _compute_error(image: np.ndarray, warped: np.ndarray, is_shared: np.ndarray) -> float:
    """Return the standard deviation of the difference within `is_shared`, which an exposure offset does not change."""
    return float(np.std(image[is_shared].astype(np.float32) - warped[is_shared])) if is_shared.any() else np.inf


def _find_mismatches(image: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return bool [h, w]: the regions, no thinner than the matching window, whose textures differ."""
    window = (_CONFIG.match_window_px,) * 2
    first = image.astype(np.float32)
    second = warped.astype(np.float32)
    difference = first - second
    offset = cv2.blur(difference, (_CONFIG.brightness_window_px,) * 2)
    difference -= np.clip(offset, -_CONFIG.max_brightness_offset, _CONFIG.max_brightness_offset)
    variance = cv2.blur(first**2 + second**2, window) - cv2.blur(first, window) ** 2 - cv2.blur(second, window) ** 2
    is_different = cv2.blur(difference**2, window) > _CONFIG.max_dissimilarity * (variance + _CONFIG.noise_level**2)
    return cv2.morphologyEx(is_different.view(np.uint8), cv2.MORPH_OPEN, np.ones(window, np.uint8)) > 0
