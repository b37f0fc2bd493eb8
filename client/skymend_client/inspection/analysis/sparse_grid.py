"""An unbounded grid of square cells on a plane, allocated in chunks where frames have covered it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely

from skymend_client.geometry.camera import Projection, compute_footprint

_CHUNK_SIDE_CELLS = 32

_Window = tuple[slice, slice]


@dataclass(frozen=True, eq=False)
class VisibleCells:
    """The cells whose centres lie in a frame, as a mask over their bounding rectangle."""

    min_index: tuple[int, int]
    mask: np.ndarray
    """[columns, rows] of the rectangle that starts at `min_index`."""
    pixels: np.ndarray
    """[n, 2] frame coordinates of the visible cells' centres."""

    @classmethod
    def from_projection(cls, projection: Projection, cell_size: float) -> Self:
        bounds = np.nan_to_num(compute_footprint(projection).bounds) / cell_size
        start = np.floor(bounds[:2]).astype(int)
        stop = np.floor(bounds[2:]).astype(int) + 1
        offsets = np.indices(tuple(stop - start)).transpose(1, 2, 0)
        pixels = projection.to_pixels((offsets.reshape(-1, 2) + start + 0.5) * cell_size)
        is_visible = shapely.contains_xy(projection.valid_region, pixels)
        return cls((int(start[0]), int(start[1])), is_visible.reshape(offsets.shape[:2]), pixels[is_visible])


class SparseGrid:
    """Holds `channel_count` float32 values per cell, which are zero until written."""

    def __init__(self, cell_size: float, channel_count: int) -> None:
        self.cell_size = cell_size
        self._channel_count = channel_count
        self._chunks: dict[tuple[int, int], np.ndarray] = {}

    def read_cells(self, cells: VisibleCells) -> np.ndarray:
        """Return a copy of the [n, channel_count] values of `cells`."""
        return self._read_rectangle(cells)[cells.mask]

    def write_cells(self, cells: VisibleCells, values: np.ndarray) -> None:
        rectangle = self._read_rectangle(cells)
        rectangle[cells.mask] = values
        for key, chunk_window, rectangle_window in _iter_chunk_overlaps(cells):
            if cells.mask[rectangle_window].any():
                if key not in self._chunks:
                    shape = _CHUNK_SIDE_CELLS, _CHUNK_SIDE_CELLS, self._channel_count
                    self._chunks[key] = np.zeros(shape, np.float32)
                self._chunks[key][chunk_window] = rectangle[rectangle_window]

    def read_point(self, x: float, y: float) -> np.ndarray:
        """Return the [channel_count] values of the cell that contains the plane point (`x`, `y`)."""
        chunk_x, column = divmod(math.floor(x / self.cell_size), _CHUNK_SIDE_CELLS)
        chunk_y, row = divmod(math.floor(y / self.cell_size), _CHUNK_SIDE_CELLS)
        chunk = self._chunks.get((chunk_x, chunk_y))
        return np.zeros(self._channel_count) if chunk is None else chunk[column, row]

    def get_occupied_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the [n, 2] indices and the [n, channel_count] values of the cells whose first channel is not zero."""
        indices = [np.empty((0, 2), np.int32)]
        values = [np.empty((0, self._channel_count), np.float32)]
        for key, chunk in self._chunks.items():
            is_occupied = chunk[..., 0] != 0
            indices.append((np.argwhere(is_occupied) + np.multiply(key, _CHUNK_SIDE_CELLS)).astype(np.int32))
            values.append(chunk[is_occupied])
        return np.concatenate(indices), np.concatenate(values)

    def _read_rectangle(self, cells: VisibleCells) -> np.ndarray:
        rectangle = np.zeros((*cells.mask.shape, self._channel_count), np.float32)
        for key, chunk_window, rectangle_window in _iter_chunk_overlaps(cells):
            if key in self._chunks:
                rectangle[rectangle_window] = self._chunks[key][chunk_window]
        return rectangle


def _iter_chunk_overlaps(cells: VisibleCells) -> Iterator[tuple[tuple[int, int], _Window, _Window]]:
    """Yield the key of each chunk under the rectangle, with their overlap in chunk and in rectangle indices."""
    x_spans, y_spans = map(_split_span, cells.min_index, cells.mask.shape)
    for chunk_x, chunk_slice_x, rectangle_slice_x in x_spans:
        for chunk_y, chunk_slice_y, rectangle_slice_y in y_spans:
            yield (chunk_x, chunk_y), (chunk_slice_x, chunk_slice_y), (rectangle_slice_x, rectangle_slice_y)


def _split_span(start: int, length: int) -> list[tuple[int, slice, slice]]:
    """Split `length` cells from `start` at chunk borders, into (chunk index, slice in chunk, slice in span)."""
    parts = []
    for chunk_index in range(start // _CHUNK_SIDE_CELLS, (start + length - 1) // _CHUNK_SIDE_CELLS + 1):
        chunk_start = chunk_index * _CHUNK_SIDE_CELLS
        low = max(start, chunk_start)
        high = min(start + length, chunk_start + _CHUNK_SIDE_CELLS)
        parts.append((chunk_index, slice(low - chunk_start, high - chunk_start), slice(low - start, high - start)))
    return parts
