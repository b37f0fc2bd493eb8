"""The altitude above which the photos show free space, by Kutulakos and Seitz's space carving.

Foliage seldom matches, while the ground under a crown does, so the surface model lacks whole trees. But a matched
pixel proves that its line of sight is free. A voxel that no such line crosses may be solid, which outlines the trees.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from skymend_client.geometry.camera import View
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid
from skymend_client.mapping.core.workspace import Workspace

_TILE_SIZE = 48


@dataclass(frozen=True)
class SpaceCarvingConfig:
    """Tuned on the Brighton Beach survey and on seven generated towns with trees."""

    voxel_size_px: float = 2.5
    """In pixels of a range image. It is smaller than the window that must be matched to carve a voxel."""
    max_range_image_side_px: int = 160
    border_px: int = 3
    """The margin of a range image that carves nothing."""
    max_crown_gaps_m: tuple[float, ...] = (8.0, 8.0, 18.0, np.inf)
    """How far above a solid voxel unobserved space may be a crown on a thin trunk, by the number of covering photos.

    Higher up, one or two photos often see only some other unmatched object behind the voxel.
    """
    min_depression_deg: float = 40
    """A flatter line of sight does not count as covering a voxel: it ends far away, where little matches."""


CONFIG = SpaceCarvingConfig()


def get_range_image_side_px(intrinsics: CameraIntrinsics, stereo_px: int) -> int:
    """Return a side small enough that every pixel over ground matched at `stereo_px` receives a point."""
    return min(CONFIG.max_range_image_side_px, min(stereo_px, max(intrinsics.size)) // 5)


def compute_range_image(view: View, points_by_pair: Iterable[np.ndarray], side_px: int) -> np.ndarray:
    """Return the free distance along each pixel of `view`, or 0 where it is unknown.

    `points_by_pair` holds the [n, 3] points of each stereo pair that includes the view.
    """
    size = view.intrinsics.fit_size(side_px)
    window = np.ones((3, 3), np.uint8)
    min_distances = np.full(size[::-1], np.inf, np.float32)
    is_matched = np.zeros(size[::-1], bool)
    for points in points_by_pair:
        is_inside, pixel_indices = _project_to_indices(view, points, size, 0)
        np.minimum.at(min_distances.ravel(), pixel_indices, _compute_distances(view, points[is_inside]))
        # A single pair must match the whole window. The union of all pairs would fill the gaps of a sparse crown.
        has_point = np.bincount(pixel_indices, minlength=min_distances.size).reshape(min_distances.shape) > 0
        is_matched |= cv2.erode(has_point.astype(np.uint8), window) > 0
    return np.where(is_matched, cv2.erode(min_distances, window), np.float32(0))


def carve_ceiling_tiles(
    views: Sequence[View],
    load_range_image: Callable[[int], np.ndarray],
    surface: HeightField,
    max_range_m: float,
    workspace: Workspace,
) -> Iterator[tuple[Grid, np.ndarray]]:
    """Yield the ceiling on the grid of `surface`, with NaN where no photo bounds the height of obstacles.

    `load_range_image` takes an index into `views`. Views farther than `max_range_m` from a tile are skipped.
    """
    positions = np.array([view.position for view in views])
    get_range_image = lru_cache(512)(load_range_image)
    step = surface.grid.cell_size
    min_depression_sine = np.sin(np.radians(CONFIG.min_depression_deg))

    def carve_tile(tile: Grid) -> tuple[Grid, np.ndarray]:
        centres = tile.to_points(np.zeros(tile.shape)).astype(np.float32)
        view_distances = np.linalg.norm(positions[:, :2] - centres[..., :2].mean(axis=(0, 1)), axis=1)
        nearby_indices = np.flatnonzero(view_distances < max_range_m + _TILE_SIZE * step)
        ground = surface.sample_heights(centres)
        max_level = positions[nearby_indices, 2].max(initial=ground.min())
        levels = np.arange((ground.min() // step - 1) * step, max_level, step)
        voxels = centres + levels.astype(np.float32)[:, None, None, None] * np.array([0, 0, 1], np.float32)
        view_counts = np.zeros(voxels.shape[:-1], np.int32)
        is_free = np.zeros(voxels.shape[:-1], bool)
        for index in nearby_indices.tolist():
            view: View = views[index]
            if not (view.intrinsics.compute_border_distance_px(view.project_points(voxels[::3, ::3, ::3])) > 0).any():
                continue
            range_image = get_range_image(index)
            is_candidate = ~is_free
            points = voxels[is_candidate]
            is_inside, pixel_indices = _project_to_indices(view, points, range_image.shape[::-1], CONFIG.border_px)
            is_candidate[is_candidate] = is_inside
            distances = _compute_distances(view, points[is_inside])
            is_free[is_candidate] = range_image.ravel()[pixel_indices] > distances
            view_counts[is_candidate] += positions[index, 2] - points[is_inside, 2] > min_depression_sine * distances
        return tile, _find_column_tops(levels, is_free, view_counts, ground)

    return workspace.map_parallel("Outlining trees", carve_tile, surface.grid.split_tiles(_TILE_SIZE))


def _find_column_tops(
    levels: np.ndarray, is_free: np.ndarray, view_counts: np.ndarray, ground: np.ndarray
) -> np.ndarray:
    """Return the level above the last solid voxel of each column, or NaN if the column is solid to its end.

    `is_free` and `view_counts` have the shape [levels, rows, columns].
    """
    max_gaps_m = np.array(CONFIG.max_crown_gaps_m)
    tops = np.full(ground.shape, levels[0], np.float32)
    is_solid = np.ones(ground.shape, bool)
    for level, is_level_free, counts in zip(levels, is_free, view_counts, strict=True):
        tops[is_solid] = level
        gaps_m = level - np.where(counts >= 2, tops, ground)
        is_solid = ~is_level_free & (is_solid | (gaps_m < max_gaps_m.take(counts, mode="clip")))
    return np.where(is_solid, np.float32(np.nan), tops)


def _project_to_indices(
    view: View, points: np.ndarray, size: tuple[int, ...], border_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return which `points` lie over `border_px` inside an image of `size`, and the flat pixel indices of those."""
    pixels = view.project_points(points)
    scale = np.divide(size, view.intrinsics.size)
    is_inside = view.intrinsics.compute_border_distance_px(pixels) * scale[0] > border_px + 0.01
    columns, rows = (pixels[is_inside] * scale).astype(int).T
    return is_inside, rows * size[0] + columns


def _compute_distances(view: View, points: np.ndarray) -> np.ndarray:
    offsets = points - view.position.astype(points.dtype)
    return np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
