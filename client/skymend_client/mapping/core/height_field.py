"""An in-memory height field, with ray casting and visibility tests."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from skymend_client.imaging.images import sample_bilinear
from skymend_client.mapping.core.rasters import Grid, fill_holes

_MAX_MARCHING_STEPS = 160
_BISECTION_STEPS = 6
_REMAP_ROW_LENGTH = 4096


@dataclass(frozen=True, eq=False)
class HeightField:
    """One height per cell of `grid`."""

    grid: Grid
    measured_heights: np.ndarray
    """[rows, columns], NaN in holes."""

    @cached_property
    def filled_heights(self) -> np.ndarray:
        """The heights with every hole interpolated, so that a descending ray always hits.

        The holes of a large grid are filled from a downsampled copy.
        """
        if max(self.grid.shape) <= 512:
            return fill_holes(self.measured_heights)
        coarse = HeightField(self.grid.downsample_by(4), np.ascontiguousarray(self.measured_heights[::4, ::4]))
        upsampled = cv2.resize(coarse.filled_heights, None, fx=4, fy=4)[: self.grid.rows, : self.grid.columns]
        return np.where(np.isfinite(self.measured_heights), self.measured_heights, upsampled)

    @cached_property
    def height_range(self) -> tuple[float, float]:
        """The minimum and maximum of `filled_heights`."""
        return float(self.filled_heights.min()), float(self.filled_heights.max())

    def sample_heights(self, points: np.ndarray) -> np.ndarray:
        """Interpolate `filled_heights` at [..., 2 or 3] `points`. Points outside the grid are clamped to its edge."""
        pixels = np.nan_to_num(self.grid.to_pixels(points))
        return sample_pixels(self.filled_heights, np.clip(pixels, 0.5, (self.grid.columns - 0.5, self.grid.rows - 0.5)))

    def is_measured(self, points: np.ndarray) -> np.ndarray:
        """Return whether the height at each of [..., 2 or 3] `points` was measured, and not interpolated."""
        return np.isfinite(sample_pixels(self.measured_heights, self.grid.to_pixels(points), np.nan))

    def intersect_rays(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the first hits [n, 3] of rays from `origin` along [n, 3] `directions`, by ray marching and bisection.

        A ray that does not descend to the surface gives NaN.
        """
        hits = np.full(directions.shape, np.nan)
        top = min(self.height_range[1] + 0.01, origin[2])
        bottom = self.height_range[0] - 0.01
        ray_indices = np.flatnonzero(directions[:, 2] < -0.02)
        if top <= bottom or not len(ray_indices):
            return hits
        # Horizontal displacement per unit of descent.
        slopes = (directions[ray_indices, :2] / -directions[ray_indices, 2:]).astype(np.float32)
        start = origin[:2].astype(np.float32)

        def is_below_surface(level: float | np.ndarray, slopes: np.ndarray) -> np.ndarray:
            return self.sample_heights(start + slopes * np.asarray(origin[2] - level, np.float32)[..., None]) >= level

        crossed_cell_count = (top - bottom) * np.abs(slopes).max() / self.grid.cell_size
        levels = np.linspace(top, bottom, int(np.clip(crossed_cell_count + 2, 8, _MAX_MARCHING_STEPS)))
        lower_bounds = np.full(len(ray_indices), bottom)
        active_rays = np.arange(len(ray_indices))
        # The overhead of a call exceeds the cost of a few hundred rays, so few rays take many steps per call.
        batch_count = np.clip(len(ray_indices) * len(levels) // 50_000, 1, len(levels) - 1)
        for batch_levels in np.array_split(levels[1:], batch_count):
            is_below = is_below_surface(batch_levels[:, None], slopes[active_rays])
            has_hit = is_below.any(axis=0)
            lower_bounds[active_rays[has_hit]] = batch_levels[is_below.argmax(axis=0)[has_hit]]
            active_rays = active_rays[~has_hit]
            if not len(active_rays):
                break
        step = levels[0] - levels[1]
        for _ in range(_BISECTION_STEPS):
            step /= 2
            lower_bounds += step * is_below_surface(lower_bounds + step, slopes)
        hit_levels = lower_bounds + step / 2
        hits[ray_indices] = np.column_stack([origin[:2] + slopes * (origin[2] - hit_levels)[:, None], hit_levels])
        return hits

    def is_visible(self, points: np.ndarray, camera_position: np.ndarray, step_count: int = 14) -> np.ndarray:
        """Return whether each of [..., 3] surface `points` is unoccluded from `camera_position` above it.

        Each line of sight is tested at `step_count` samples, which are denser near the surface.
        """
        offsets = (camera_position - points).astype(np.float32)
        rise = np.clip(self.height_range[1] - points[..., 2], 0, np.maximum(offsets[..., 2], 0))
        offsets *= (rise / np.maximum(offsets[..., 2], 1e-6))[..., None]
        is_unoccluded = np.ones(points.shape[:-1], bool)
        for fraction in np.linspace(0, 1, step_count + 1, dtype=np.float32)[1:] ** 1.7:
            samples = points.astype(np.float32) + fraction * offsets
            is_unoccluded &= self.sample_heights(samples) < samples[..., 2] + 3 * self.grid.cell_size
        return is_unoccluded


def sample_pixels(image: np.ndarray, pixels: np.ndarray, border_value: float = 0) -> np.ndarray:
    """Apply `sample_bilinear` to `pixels` of any shape [..., 2], including those beyond OpenCV's size limit."""
    pixel_count = pixels.size // 2
    result_shape = pixels.shape[:-1] + image.shape[2:]
    if not pixel_count:
        return np.empty(result_shape, image.dtype)
    if pixels.ndim == 3 and max(pixels.shape) < 2**15 - 1:
        return sample_bilinear(image, pixels, border_value)
    width = min(pixel_count, _REMAP_ROW_LENGTH)
    padded = np.zeros((-(-pixel_count // width) * width, 2), np.float32)
    padded[:pixel_count] = pixels.reshape(-1, 2)
    values = sample_bilinear(image, padded.reshape(-1, width, 2), border_value).reshape(-1, *image.shape[2:])
    return values[:pixel_count].reshape(result_shape)
