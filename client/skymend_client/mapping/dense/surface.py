"""Merge batches of points, one tile at a time, into the surface model and a voxel-downsampled point cloud."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skymend_client.mapping.core.rasters import TILE_SIZE, Grid, fill_holes
from skymend_client.mapping.core.workspace import Arrays

POSITION_KEY = "place"
COLOUR_KEY = "colour"
POINT_DTYPE = np.dtype([(POSITION_KEY, np.float32, 3), (COLOUR_KEY, np.uint8, 3)])
"""The workspace stores arrays of this type, so its field names are fixed."""
_MARGIN_CELLS = 10


@dataclass(frozen=True)
class SurfaceConfig:
    """No tuning set is recorded. Checked on the Brighton Beach survey and on generated towns."""

    cell_size_px: float = 2.6
    """In pixels of the images that dense stereo matched."""
    closing_size_cells: int = 5
    """Narrower holes are closed, and the others stay no-data."""
    height_tolerance_cells: int = 3
    """Heights from different stereo pairs agree if they differ by less than this."""
    min_neighbour_fraction: float = 0.25
    """A cell is isolated unless more than this fraction of its 7 x 7 neighbourhood is valid."""


CONFIG = SurfaceConfig()


def split_by_tile(positions: np.ndarray, colours: np.ndarray, cell_size: float) -> Arrays:
    """Split [n, 3] `positions` and `colours` into arrays of `POINT_DTYPE`, keyed by the tile name `ROW_COLUMN`.

    Each tile includes a margin, so that neighbouring tiles agree along their edge.
    """
    if not len(positions):
        return {}
    points = np.empty(len(positions), POINT_DTYPE)
    points[POSITION_KEY] = positions
    points[COLOUR_KEY] = colours
    east, north = np.ascontiguousarray(positions[:, :2].T) / (cell_size * TILE_SIZE)
    margin = _MARGIN_CELLS / TILE_SIZE
    tiles = {}
    for column in range(int(np.floor(east.min())), int(np.floor(east.max())) + 1):
        strip = np.flatnonzero((east > column - margin) & (east < column + 1 + margin))
        for row in np.unique(np.floor(north[strip])).astype(int):
            tiles[f"{row}_{column}"] = points[strip[(north[strip] > row - margin) & (north[strip] < row + 1 + margin)]]
    return tiles


def load_positions(path: Path) -> np.ndarray:
    """Return the [n, 3] positions in a file of `split_by_tile` arrays. Points in a margin appear more than once."""
    with np.load(path) as file:
        return np.concatenate([np.empty((0, 3), np.float32), *(file[name][POSITION_KEY] for name in file.files)])


class PointBatches:
    """Files of `split_by_tile` arrays.

    If `is_independent`, each file comes from a different stereo pair, and the files are checked against each other.
    """

    def __init__(self, paths: list[Path], cell_size: float, is_independent: bool) -> None:
        self.cell_size = cell_size
        self.is_independent = is_independent
        self.paths_by_tile: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            with np.load(path) as file:
                for name in file.files:
                    self.paths_by_tile[name].append(path)

    def get_tile_grid(self, name: str) -> Grid:
        row, column = map(int, name.split("_"))
        west = column * TILE_SIZE * self.cell_size
        north = (row + 1) * TILE_SIZE * self.cell_size
        return Grid(west, north, self.cell_size, TILE_SIZE, TILE_SIZE)

    def merge_tile(self, name: str) -> Arrays:
        """Return the `heights` of tile `name`, and its `points` without outliers and with one point per voxel."""
        grid = self.get_tile_grid(name).add_margin(_MARGIN_CELLS)
        tolerance = CONFIG.height_tolerance_cells * self.cell_size
        layers = np.full((len(self.paths_by_tile[name]), grid.rows * grid.columns), np.nan, np.float32)
        for layer, (points, cell_indices) in zip(layers, self._iter_batches(name, grid), strict=True):
            np.fmax.at(layer, cell_indices, points[POSITION_KEY][:, 2])
        if self.is_independent:
            heights = _denoise_heights(_fuse_layers(layers, tolerance).reshape(grid.shape), tolerance)
        else:
            heights = np.fmax.reduce(layers).reshape(grid.shape)
        heights = _close_holes(heights)
        # The points of a wall lie between the lowest and the highest surface nearby.
        min_heights = -_compute_local_maximum(-heights).ravel()
        max_heights = _compute_local_maximum(heights).ravel()
        is_inner_cell = np.pad(np.ones((TILE_SIZE, TILE_SIZE), bool), _MARGIN_CELLS).ravel()
        cloud = np.empty(0, POINT_DTYPE)
        voxel_keys = np.empty(0, np.int64)
        for points, cell_indices in self._iter_batches(name, grid):
            z = points[POSITION_KEY][:, 2]
            is_inlier = (z > min_heights[cell_indices] - tolerance) & (z < max_heights[cell_indices] + tolerance)
            is_selected = is_inner_cell[cell_indices] & (is_inlier | (not self.is_independent))
            offsets = (z - np.nan_to_num(heights.ravel()[cell_indices]))[is_selected]
            new_keys = cell_indices[is_selected] + is_inner_cell.size * np.round(offsets / tolerance * 1.5)
            voxel_keys, first_indices = np.unique(np.append(voxel_keys, new_keys.astype(np.int64)), return_index=True)
            cloud = np.append(cloud, points[is_selected])[first_indices]
        return {"heights": heights[_MARGIN_CELLS:-_MARGIN_CELLS, _MARGIN_CELLS:-_MARGIN_CELLS], "points": cloud}

    def _iter_batches(self, name: str, grid: Grid) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each file's points in tile `name`, with their flat cell indices in `grid`."""
        for path in self.paths_by_tile[name]:
            with np.load(path) as file:
                points = file[name]
            columns, rows = grid.to_pixels(points[POSITION_KEY]).astype(int).clip(0, grid.rows - 1).T
            yield points, rows * grid.columns + columns


def _fuse_layers(layers: np.ndarray, tolerance: float) -> np.ndarray:
    """Return, per cell, the mean of the [layers, cells] heights within `tolerance` of their upper median."""
    counts = np.isfinite(layers).sum(axis=0)
    median = np.take_along_axis(np.sort(layers, axis=0), (counts // 2)[None], axis=0)
    is_inlier = np.abs(layers - median) < tolerance
    means = np.where(is_inlier, layers, 0).sum(axis=0) / np.maximum(is_inlier.sum(axis=0), 1)
    return np.where(counts > 0, means, np.nan).astype(np.float32)


def _denoise_heights(heights: np.ndarray, tolerance: float) -> np.ndarray:
    """Remove spikes and isolated cells, and apply a median filter to the rest."""
    is_finite = np.isfinite(heights)
    if not is_finite.any():
        return heights
    filled = np.nan_to_num(fill_holes(heights, 4), nan=float(np.nanmedian(heights)))
    is_valid = is_finite & (np.abs(heights - cv2.medianBlur(filled, 5)) < 2 * tolerance)
    is_valid &= cv2.blur(is_valid.astype(np.float32), (7, 7)) > CONFIG.min_neighbour_fraction
    return np.where(is_valid, cv2.medianBlur(filled, 3), np.float32(np.nan))


def _close_holes(heights: np.ndarray) -> np.ndarray:
    size = CONFIG.closing_size_cells
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
    is_covered = cv2.morphologyEx(np.isfinite(heights).astype(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
    return np.where(is_covered, fill_holes(heights, size), np.float32(np.nan))


def _compute_local_maximum(heights: np.ndarray) -> np.ndarray:
    return cv2.dilate(np.nan_to_num(heights, nan=-1e9), np.ones((9, 9), np.uint8))
