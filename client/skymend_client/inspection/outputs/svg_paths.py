"""Format polygons as compact SVG path data."""

import itertools

import numpy as np
import shapely

_MIN_VERTICES_PER_PATH = 8


def format_svg_paths(outlines: np.ndarray, tolerance: float, max_vertex_count: int) -> list[str]:
    """Return the path data of each of `outlines`, in whole units, or "" for None.

    They are simplified within `tolerance`, and further where one exceeds its share of `max_vertex_count`.
    """
    limit = max(_MIN_VERTICES_PER_PATH, max_vertex_count // max(1, len(outlines)))
    left, top, right, bottom = shapely.bounds(outlines).T
    sizes = np.hypot(right - left, bottom - top)
    simplified = outlines.copy()
    is_pending = ~shapely.is_missing(outlines)
    for relative_tolerance in (0, 0.004, 0.02, 0.08):
        if relative_tolerance * limit < 0.15 and limit < 40:  # So few vertices need a coarse tolerance anyway.
            continue
        tolerances = np.maximum(tolerance, relative_tolerance * sizes[is_pending])
        simplified[is_pending] = shapely.simplify(outlines[is_pending], tolerances, preserve_topology=False)
        is_pending &= shapely.get_num_coordinates(simplified) > limit + 1
    is_pending |= shapely.is_empty(simplified)
    simplified[is_pending] = shapely.oriented_envelope(outlines[is_pending])

    parts, part_owners = shapely.get_parts(shapely.orient_polygons(simplified), return_index=True)
    rings, ring_parts = shapely.get_rings(parts, return_index=True)
    points = shapely.get_coordinates(rings).round().astype(np.int64)
    ends = shapely.get_num_coordinates(rings).cumsum().tolist()
    starts = [0, *ends][:-1]
    steps = np.diff(points, axis=0, prepend=[[0, 0]])
    steps[starts] = points[starts]
    numbers = list(map(str, steps.ravel().tolist()))
    paths = [""] * len(outlines)
    for owner, (start, end) in zip(part_owners[ring_parts].tolist(), itertools.pairwise([0, *ends]), strict=True):
        x, y, *offsets = numbers[2 * start : 2 * end - 2]
        paths[owner] += f"M{x} {y}l{' '.join(offsets)}z".replace(" -", "-")
    return paths
