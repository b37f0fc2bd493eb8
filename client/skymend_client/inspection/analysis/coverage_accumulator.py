"""Accumulate each plane cell's object, vegetation fraction and assessment over the analysed frames."""

import math
from collections import deque

import numpy as np

from skymend_client.geometry.camera import compute_center_resolution
from skymend_client.inspection.analysis.config import TRACKER_CONFIG
from skymend_client.inspection.analysis.frame_selection import SelectedFrame
from skymend_client.inspection.analysis.scene import FrameResult
from skymend_client.inspection.analysis.sparse_grid import SparseGrid
from skymend_client.inspection.results.coverage import Coverage

_CHANNEL_COUNT = 6
"""Total weight, weighted vegetation, majority object, its vote margin, finest resolution, and overview flag.

The resolution is the finest at which the majority object got a damage verdict, or 0 if it got none.
"""
_MAX_SIZE_SAMPLES = 1000


class CoverageAccumulator:
    def __init__(self, is_georeferenced: bool, cell_size: float) -> None:
        self._is_georeferenced = is_georeferenced
        self._grid = SparseGrid(cell_size, _CHANNEL_COUNT)
        self._object_indices: dict[str, int] = {}
        self._tile_and_frame_sizes: deque[tuple[float, float]] = deque(maxlen=_MAX_SIZE_SAMPLES)

    def add_frame(self, selected: SelectedFrame, result: FrameResult) -> bool:
        """Accumulate `result`, and return whether the frame shows enough new ground to become an overview."""
        normalized_pixels = selected.visible_cells.pixels / selected.frame.size
        indices = [self._object_indices.setdefault(name, len(self._object_indices)) for name in result.object_names]
        cell_objects = np.array([*indices, -1])[_sample_nearest(result.object_indices, normalized_pixels)]
        resolution = compute_center_resolution(selected.projection)
        weights = selected.weight * (cell_objects >= 0)

        values = self._grid.read_cells(selected.visible_cells)
        total_weights, vegetation_sums, majority_objects, vote_margins, finest_resolutions, in_overview = values.T
        total_weights += weights
        vegetation_sums += weights * _sample_nearest(result.vegetation_fraction, normalized_pixels)
        # The Boyer-Moore majority vote needs no counter per object.
        vote_margins += np.where(majority_objects == cell_objects, weights, -weights)
        majority_objects[vote_margins < 0] = cell_objects[vote_margins < 0]
        finest_resolutions[vote_margins < 0] = 0  # A verdict on one object says nothing about another.
        np.abs(vote_margins, out=vote_margins)
        is_assessed = _sample_nearest(result.is_assessed, normalized_pixels) & (majority_objects == cell_objects)
        is_finer = (finest_resolutions == 0) | (resolution < finest_resolutions)
        finest_resolutions[is_assessed & is_finer] = resolution
        is_video = selected.frame.time_s is not None
        min_new_fraction = TRACKER_CONFIG.min_new_video_coverage if is_video else TRACKER_CONFIG.min_new_photo_coverage
        is_overview = bool(len(in_overview)) and (in_overview == 0).mean() > min_new_fraction
        if is_overview:
            in_overview[:] = 1
        self._grid.write_cells(selected.visible_cells, values)
        frame_size = resolution * math.sqrt(math.prod(selected.frame.size))
        self._tile_and_frame_sizes.append((frame_size / math.sqrt(math.prod(selected.grid)), frame_size))
        return is_overview

    def build_coverage(self) -> Coverage:
        cell_indices, values = self._grid.get_occupied_cells()
        total_weights, vegetation_sums, majority_objects, _, finest_resolutions, _ = values.T
        tile_size, frame_size = np.median(self._tile_and_frame_sizes, axis=0).tolist()
        return Coverage(
            is_georeferenced=self._is_georeferenced,
            cell_size=self._grid.cell_size,
            tile_size=tile_size,
            frame_size=frame_size,
            object_names=np.array(list(self._object_indices), str),
            cell_indices=cell_indices,
            object_indices=majority_objects.astype(np.uint16),
            vegetation_fraction=(vegetation_sums / total_weights).astype(np.float16),
            finest_resolution=np.where(finest_resolutions > 0, finest_resolutions, np.inf).astype(np.float16),
        )


def _sample_nearest(raster: np.ndarray, normalized_pixels: np.ndarray) -> np.ndarray:
    """Sample the [rows, columns] `raster` at [n, 2] positions whose x and y run from 0 to 1."""
    columns, rows = (normalized_pixels * raster.shape[::-1]).astype(int).T
    return raster[rows, columns]
