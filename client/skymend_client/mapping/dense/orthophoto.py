"""Orthorectify the photos onto the surface model, with per-pixel view selection and blended seams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes

from skymend_client.geometry.camera import View
from skymend_client.imaging.images import read_resized_image, sample_bilinear
from skymend_client.mapping.core.height_field import HeightField, sample_pixels
from skymend_client.mapping.core.rasters import Grid, read_heights
from skymend_client.mapping.core.site import Site
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.poses.reconstruction import Reconstruction

_TILE_SIDE_PX = 1024
_MAX_CACHE_BYTES = 300 * 2**20
_BLEND_MARGIN_CELLS = 8
_OCCLUSION_MARGIN_CELLS = 64


@dataclass(frozen=True)
class OrthophotoConfig:
    """No tuning set is recorded. Checked on the Brighton Beach survey and on generated towns."""

    candidate_view_count: int = 12
    """The views read per tile, unless more than these are each the best for some point."""
    score_exponent: int = 16
    """The higher it is, the narrower the seams."""
    min_blend_weight: float = 0.03
    occlusion_penalty: float = 0.9
    """The fraction of its score that a view loses where the surface occludes it."""
    max_typical_gain: float = 1.15
    """The limit for the 85th percentile of the gains. Darkening loses nothing, but brightening saturates roofs."""
    gain_range: tuple[float, float] = (0.4, 1.6)


CONFIG = OrthophotoConfig()


def estimate_exposure_gains(reconstruction: Reconstruction, workspace: Workspace) -> np.ndarray:
    """Return [views, 3] gains that make the photos agree on the colour around the tie points."""

    def sample_colours(index: int) -> np.ndarray:
        view = reconstruction.views[index]
        thumbnail = read_resized_image(view.path, view.intrinsics.fit_size(160))
        pixels = reconstruction.pixels[reconstruction.rows_by_view[index]]
        return sample_pixels(thumbnail, pixels * thumbnail.shape[1] / view.intrinsics.size[0])

    view_indices = reconstruction.view_indices
    point_indices = reconstruction.point_indices
    view_count = len(reconstruction.views)
    log_colours = np.zeros((len(reconstruction.pixels), 3))
    colours_by_view = workspace.map_parallel("Balancing colours", sample_colours, range(view_count))
    for rows, colours in zip(reconstruction.rows_by_view, colours_by_view, strict=True):
        log_colours[rows] = np.log(colours + 4.0)
    log_gains = np.zeros((view_count, 3))
    for _ in range(25):
        point_means = _average_by_label(
            point_indices, log_colours + log_gains[view_indices], len(reconstruction.points)
        )
        log_gains = 0.99 * _average_by_label(view_indices, point_means[point_indices] - log_colours, view_count)
    excess = max(0, np.percentile(log_gains, 85) - np.log(CONFIG.max_typical_gain))
    return np.exp(log_gains - excess).clip(*CONFIG.gain_range)


def _average_by_label(labels: np.ndarray, values: np.ndarray, label_count: int) -> np.ndarray:
    sums = np.column_stack([np.bincount(labels, channel, label_count) for channel in values.T])
    return sums / np.maximum(np.bincount(labels, minlength=label_count), 1)[:, None]


class OrthophotoRenderer:
    """Renders RGBA tiles from `views` read at `side_px`, with `upsampling` pixels per side of a surface cell."""

    def __init__(
        self, views: Sequence[View], gains: np.ndarray, dsm_path: Path, site: Site, side_px: int, upsampling: int
    ) -> None:
        self._views = views
        self._gains = gains
        self._dsm_path = dsm_path
        self._site = site
        self._side_px = side_px
        self._upsampling = upsampling
        self._grid = Grid.from_raster(dsm_path, site)
        self._positions = np.array([view.position for view in views])
        coarse_grid = self._grid.downsample_by(4).limit_cell_count(1e6)
        self._coarse_surface = HeightField(coarse_grid, read_heights(dsm_path, site, coarse_grid))
        # A pond or a tree without heights is still in the photos, so the coverage includes enclosed holes.
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))
        is_measured = np.pad(np.isfinite(self._coarse_surface.measured_heights), 4).astype(np.uint8)
        coverage = binary_fill_holes(cv2.morphologyEx(is_measured, cv2.MORPH_CLOSE, kernel))
        self._coverage = coverage[4:-4, 4:-4].astype(np.float32)
        max_image_bytes = max(int(np.prod(view.intrinsics.fit_size(side_px))) * 3 for view in views)
        self._get_image = lru_cache(max(6, _MAX_CACHE_BYTES // max_image_bytes))(self._read_image)

    def render_tiles(self, workspace: Workspace) -> Iterator[tuple[Grid, np.ndarray]]:
        """Yield each tile's grid and pixels, from the cache of `workspace` where possible."""

        def get_tile(tile: Grid) -> tuple[Grid, np.ndarray]:
            row, column = self._grid.get_offset(tile)
            arrays = workspace.cache_arrays(f"{row}_{column}", lambda: {"rgba": self._render_tile(tile)})
            return tile.upsample_by(self._upsampling), arrays["rgba"]

        tiles = self._grid.split_tiles(_TILE_SIDE_PX // self._upsampling)
        return workspace.map_parallel("Blending the orthophoto", get_tile, tiles)

    def _read_image(self, index: int) -> np.ndarray:
        view = self._views[index]
        return read_resized_image(view.path, view.intrinsics.fit_size(self._side_px))

    def _render_tile(self, tile: Grid) -> np.ndarray:
        factor = self._upsampling
        grid = tile.add_margin(_BLEND_MARGIN_CELLS)
        coarse_pixels = self._coarse_surface.grid.to_pixels(grid.to_points(np.zeros(grid.shape)))
        coverage = sample_bilinear(self._coverage, coarse_pixels)
        if coverage.max() < 0.5:
            return np.zeros((*tile.upsample_by(factor).shape, 4), np.uint8)
        surface = self._read_smoothed_surface(tile.add_margin(_BLEND_MARGIN_CELLS + _OCCLUSION_MARGIN_CELLS))
        inner = slice(_OCCLUSION_MARGIN_CELLS, -_OCCLUSION_MARGIN_CELLS)
        points = grid.to_points(surface.measured_heights[inner, inner]).astype(np.float32)
        view_indices, scores = self._select_views(surface, points[1::2, 1::2])
        weight_sum = np.zeros(grid.upsample_by(factor).shape, np.float32)
        colour_sum = np.zeros((*weight_sum.shape, 3), np.float32)
        max_scores = np.maximum(scores.max(axis=0, initial=0), 1e-12)
        for index, score in zip(view_indices, scores, strict=True):
            weights = cv2.GaussianBlur((score / max_scores) ** CONFIG.score_exponent, (5, 5), 1.2)
            weights = cv2.resize(weights, grid.shape[::-1])
            left, top, width, height = cv2.boundingRect((weights > CONFIG.min_blend_weight).astype(np.uint8))
            if not width:
                continue
            cell_box = np.s_[top : top + height, left : left + width]
            pixel_box = np.s_[top * factor : (top + height) * factor, left * factor : (left + width) * factor]
            cell_weights = np.maximum(weights[cell_box] - CONFIG.min_blend_weight, 0)
            colours, pixel_weights = self._rectify_view(index, points[cell_box], cell_weights)
            channel_weights = cv2.merge([pixel_weights * np.float32(gain) for gain in self._gains[index]])
            colour_sum[pixel_box] += cv2.multiply(colours, channel_weights, dtype=cv2.CV_32F)
            weight_sum[pixel_box] += pixel_weights
        is_opaque = (weight_sum > 1e-6) & (cv2.resize(coverage, weight_sum.shape[::-1]) >= 0.5)
        rgb = cv2.divide(colour_sum, cv2.merge([np.where(is_opaque, weight_sum, np.float32(np.inf))] * 3))
        inner = slice(_BLEND_MARGIN_CELLS * factor, -_BLEND_MARGIN_CELLS * factor)
        return np.dstack([cv2.convertScaleAbs(rgb), is_opaque * np.uint8(255)])[inner, inner]

    def _read_smoothed_surface(self, grid: Grid) -> HeightField:
        """Return the surface model on `grid` without holes, smoothed in proportion to the local density of holes.

        Among holes, as in foliage, a smooth surface distorts the photos less than an accurate but sparse one.
        """
        measured = read_heights(self._dsm_path, self._site, grid, "nearest")
        coarse_heights = self._coarse_surface.sample_heights(grid.to_points(measured))
        heights = np.where(np.isfinite(measured), measured, coarse_heights)
        smoothing = np.minimum(3 * cv2.blur(np.isnan(measured).astype(np.float32), (25, 25)), 1)
        blurred = cv2.stackBlur(heights, (61, 61))
        return HeightField(grid, cv2.blendLinear(blurred, cv2.medianBlur(heights, 5), smoothing, 1 - smoothing))

    def _select_views(self, surface: HeightField, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the best views of [rows, columns, 3] `points`, and scores [views, rows, columns]."""
        samples = points[::8, ::8].reshape(-1, 3)
        nearby_indices = np.argsort(np.linalg.norm(self._positions - samples.mean(axis=0), axis=1), kind="stable")[:200]
        sample_scores = np.array([_score_view(self._views[index], samples) for index in nearby_indices])
        relative_scores = (sample_scores / np.maximum(sample_scores.max(axis=0), 1e-12)) ** 4
        order = np.argsort(-(relative_scores.max(axis=1) + relative_scores.mean(axis=1)), kind="stable")
        order = order[: max(CONFIG.candidate_view_count, int((relative_scores.max(axis=1) == 1).sum()))]
        view_indices = nearby_indices[order[sample_scores[order].any(axis=1)]]
        scores = np.zeros((len(view_indices), *points.shape[:2]), np.float32)
        for score, index in zip(scores, view_indices, strict=True):
            is_occluded = ~surface.is_visible(points, self._positions[index])
            occlusion_mask = cv2.dilate(is_occluded.astype(np.uint8), np.ones((3, 3), np.uint8))
            score[:] = _score_view(self._views[index], points) * (1 - CONFIG.occlusion_penalty * occlusion_mask)
        return view_indices, scores

    def _rectify_view(self, index: int, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the colours of view `index` at `points`, and `weights` with 0 outside its frame, both upsampled."""
        view = self._views[index]
        image = self._get_image(index)
        pixels = view.project_points(points)
        weights = weights * (view.intrinsics.compute_border_distance_px(pixels) > 0.008 * max(view.intrinsics.size))
        pixels = np.nan_to_num(pixels * (image.shape[1] / view.intrinsics.size[0])).astype(np.float32)
        pixels = cv2.resize(pixels, None, fx=self._upsampling, fy=self._upsampling)
        weights = cv2.resize(weights, None, fx=self._upsampling, fy=self._upsampling)
        return cv2.remap(image, pixels - 0.5, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), weights


def _score_view(view: View, points: np.ndarray) -> np.ndarray:
    """Score `view` at [..., 3] `points`: high if it is close and vertical, and falling to 0 at the image border."""
    intrinsics = view.intrinsics
    offsets = view.position.astype(np.float32) - points
    squared_distances = np.einsum("...i,...i", offsets, offsets)
    border_distances_px = np.nan_to_num(intrinsics.compute_border_distance_px(view.project_points(points)))
    feathering = np.clip(border_distances_px / min(intrinsics.size) / 0.06 - 0.2, 0, 1) ** 0.25
    return intrinsics.focal_px * np.maximum(offsets[..., 2], 0) / squared_distances * feathering
