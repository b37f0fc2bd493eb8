"""Merge laps that differ only by GPS drift into one repeated lap, which a long mission can store once."""

from itertools import pairwise

import numpy as np

from skymend_client.flight_logs.flights import find_runs
from skymend_client.waypoints.config import PLANNER
from skymend_client.waypoints.graph import RouteGraph
from skymend_client.waypoints.lines import compute_arc_lengths, sample_at_distances
from skymend_client.waypoints.routes import Walk, follow_nodes
from skymend_client.waypoints.simplification import find_corners


def merge_repeated_laps(graph: RouteGraph, walk: Walk, tolerance_m: float) -> Walk:
    """Replace the laps within `tolerance_m` of the middle lap of `walk` by that lap. Each lap then begins at a stop."""
    line = graph.points[walk.nodes]
    corner_indices = find_corners(line, tolerance_m)
    anchor = corner_indices[abs(corner_indices - len(line) // 2).argmin()]
    distances = np.linalg.norm(line - line[anchor], axis=1)
    lap_starts = [start + int(distances[start:end].argmin()) for start, end in find_runs(distances < 2 * tolerance_m)]
    if len(lap_starts) <= PLANNER.min_lap_count or anchor not in lap_starts[:-1]:
        return walk
    middle = lap_starts.index(anchor)
    fractions = np.linspace(0, 1, lap_starts[middle + 1] - anchor + 1)
    laps = [line[start : end + 1] for start, end in pairwise(lap_starts)]
    resampled_laps = np.array([sample_at_distances(lap, fractions * compute_arc_lengths(lap)[-1]) for lap in laps])
    offsets = resampled_laps - resampled_laps[middle]
    is_similar = (np.linalg.norm(offsets, axis=-1) <= tolerance_m).all(axis=1)
    is_similar &= (offsets[..., 2] <= PLANNER.lap_height_drift_m).all(axis=1)
    first_lap, end_lap = next((start, end) for start, end in find_runs(is_similar) if start <= middle < end)
    lap_count = end_lap - first_lap
    if lap_count < PLANNER.min_lap_count:
        return walk

    def join_nodes(*sequences: np.ndarray) -> np.ndarray:
        return follow_nodes(graph, np.concatenate(sequences)).nodes

    anchor_node = walk.nodes[[anchor]]
    prefix = join_nodes(walk.nodes[: lap_starts[first_lap]], anchor_node)[:-1]
    lap_nodes = join_nodes(walk.nodes[anchor : lap_starts[middle + 1]], anchor_node)[:-1]
    suffix = join_nodes(anchor_node, walk.nodes[lap_starts[end_lap] + 1 :])
    stop_indices = len(prefix) + len(lap_nodes) * np.arange(lap_count + 1)
    nodes = np.concatenate([prefix, np.tile(lap_nodes, lap_count), suffix])
    return Walk(nodes, dict.fromkeys(stop_indices.tolist(), ()))
