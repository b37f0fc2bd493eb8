"""Connected regions of sparse grid cells. No raster spans the flight, which may be a corridor many kilometres long."""

import math
from typing import TYPE_CHECKING

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.inspection.results.coverage import pack_cell_indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_EDGE_STEPS = (1, 0), (0, 1)
_GEODESIC_STEPS = *_EDGE_STEPS, (1, 1), (1, -1), (2, 1), (1, 2), (2, -1), (1, -2), (2, 0), (0, 2)
"""With knight's moves, a path is at most 3% longer than a straight line. They also bridge a gap of one cell."""
_MAX_RASTER_CELLS = 4_000_000


def label_regions(cells: np.ndarray) -> np.ndarray:
    """Return the index of the 4-connected region of each of the [n, 2] `cells`."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(_build_graph(cells, _EDGE_STEPS), directed=False)[1]


def split_into_sections(cells: np.ndarray, section_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Cut the road `cells` into sections of about `section_length` cells, along the geodesic distance from one end.

    Return each cell's section index and its distance. The branches beyond a junction become separate sections.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components, dijkstra

    graph = _build_graph(cells, _GEODESIC_STEPS)
    roads = connected_components(graph, directed=False)[1]
    distances = np.zeros(len(cells))
    for _ in range(2):  # The farthest cell from any cell is an end of its road.
        distances = dijkstra(graph, directed=False, indices=_find_group_maxima(roads, distances), min_only=True)
    lengths = distances[_find_group_maxima(roads, distances)] + 1
    band_lengths = lengths / np.maximum(1, (lengths / section_length).round())
    bands = (distances / band_lengths[roads]).astype(int)
    starts, ends = graph.nonzero()
    is_inner = bands[starts] == bands[ends]
    inner_graph = coo_array((np.ones(is_inner.sum()), (starts[is_inner], ends[is_inner])), graph.shape)
    sections = connected_components(inner_graph, directed=False)[1]

    # A stub that ends soon after a cut joins the section that it branches from.
    end_distances = distances[_find_group_maxima(sections, distances)]
    is_stub = (end_distances[sections] - bands * band_lengths[roads] < 0.3 * band_lengths[roads]) & (bands > 0)
    targets = np.arange(len(end_distances))
    for near, far in (starts, ends), (ends, starts):
        is_link = is_stub[far] & (bands[near] < bands[far])
        targets[sections[far[is_link]]] = sections[near[is_link]]
    return targets[sections], distances


def group_rows(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices that have each distinct value of `labels`."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def trace_cells(cells: np.ndarray, cell_size: float) -> shapely.Geometry:
    """Return the outline of the [n, 2] `cells` in plane units."""
    corner = cells.min(axis=0)
    stride = math.ceil(math.sqrt(np.prod(np.ptp(cells, axis=0) + 1.0) / _MAX_RASTER_CELLS))
    columns, rows = ((cells - corner) // stride).T
    mask = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    mask[rows, columns] = True
    return shapely.transform(homography.trace_outline(mask), lambda points: (points * stride + corner) * cell_size)


def _build_graph(cells: np.ndarray, steps: tuple[tuple[int, int], ...]) -> "csr_array":
    """Return the distances between those of `cells` that one of `steps` joins."""
    from scipy.sparse import csr_array

    keys = pack_cell_indices(cells)
    order = np.argsort(keys).astype(np.int32)
    sorted_keys = keys[order]
    edges = []
    for step in steps:
        neighbour_keys = sorted_keys + pack_cell_indices(np.array(step))
        positions = np.searchsorted(sorted_keys, neighbour_keys).clip(0, len(keys) - 1)
        exists = sorted_keys[positions] == neighbour_keys
        edges.append((np.full(exists.sum(), math.hypot(*step)), order[exists], order[positions[exists]]))
    weights, starts, ends = map(np.concatenate, zip(*edges, strict=True))
    return csr_array((weights, (starts, ends)), (len(cells), len(cells)))


def _find_group_maxima(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each of the consecutive `labels`, the index of its greatest value."""
    return np.lexsort((values, labels))[np.bincount(labels).cumsum() - 1]
