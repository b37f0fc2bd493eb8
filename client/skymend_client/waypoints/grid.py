"""The paper's occupancy grid. A binary image is stored sparsely, as the sorted ids of its occupied cells."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MARGIN_CELLS = 4
"""Padding around the bounds, so that a neighbour's id never wraps into another row."""


@dataclass(frozen=True, eq=False)
class Grid:
    origin: np.ndarray
    """The centre of the first cell."""
    cell_m: float
    shape: tuple[int, ...]

    @classmethod
    def from_points(cls, points: np.ndarray, cell_m: float) -> Self:
        """Return a grid over the bounds of [n, 2] or [n, 3] `points`, with round(extent / cell) + 1 cells per axis."""
        return cls(points.min(axis=0), cell_m, tuple(round(extent / cell_m) + 1 for extent in np.ptp(points, axis=0)))

    @property
    def strides(self) -> np.ndarray:
        """The change in cell id per step along each axis."""
        return np.cumprod([1, *(size + 2 * _MARGIN_CELLS for size in self.shape[:-1])])

    def get_indices(self, points: np.ndarray) -> np.ndarray:
        return np.round((points[:, : len(self.shape)] - self.origin) / self.cell_m).astype(np.int64)

    def get_cell_ids(self, points: np.ndarray) -> np.ndarray:
        return (self.get_indices(points) + _MARGIN_CELLS) @ self.strides

    def get_centres(self, points: np.ndarray) -> np.ndarray:
        return self.origin + self.cell_m * self.get_indices(points)

    def average_in_cells(self, cell_ids: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the mean of the `points` in each of `cell_ids`."""
        selected_points = points[np.isin(self.get_cell_ids(points), cell_ids)]
        return compute_cell_means(selected_points, self.get_cell_ids(selected_points))


def build_neighbourhood(*radii: int) -> np.ndarray:
    """Return the [n, axes] offsets of the cells within `radii`, one radius per axis. The middle offset is zero."""
    offsets = np.meshgrid(*(np.arange(-radius, radius + 1) for radius in radii), indexing="ij")
    return np.stack(offsets, axis=-1).reshape(-1, len(radii))


def look_up_cells(cell_ids: np.ndarray, values: np.ndarray, query_ids: np.ndarray) -> np.ndarray:
    """Return the `values` of `query_ids` among the sorted `cell_ids`, and 0 for an absent id."""
    indices = np.searchsorted(cell_ids, query_ids).clip(max=len(cell_ids) - 1)
    return np.where(cell_ids[indices] == query_ids, values[indices], 0)


def compute_cell_means(points: np.ndarray, cell_ids: np.ndarray) -> np.ndarray:
    """Return the mean of the `points` for each distinct value of `cell_ids`, in ascending order of id."""
    _, groups, counts = np.unique(cell_ids, return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(groups, coordinates) for coordinates in points.T]) / counts[:, None]
