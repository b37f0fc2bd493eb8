"""Robust estimates of the position and height at each point of the route, from the flights that pass it."""

import warnings

import numpy as np
from scipy.ndimage import gaussian_filter1d

from skymend_client.flight_logs.flights import find_runs
from skymend_client.waypoints.config import AVERAGING


def average_positions(line: np.ndarray, positions: np.ndarray, cell_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n, 2] mean of the inliers among [flights, n, 2] `positions`, and the [flights, n] inlier mask.

    Where the flights pass on both sides of an obstacle, the mean follows the side of `line` and never the middle.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Points that no flight passes.
        centres = np.nanmedian(positions, axis=0)
    distances = np.linalg.norm(positions - centres, axis=-1)
    noise_scale_m = 1.6 * np.median(distances[distances > 1e-6]) if (distances > 1e-6).any() else 0.0
    radius_m = np.clip(3.5 * noise_scale_m, cell_m / 2, 2 * cell_m)
    is_unsupported = (distances <= radius_m).sum(axis=0) < np.maximum(1, np.isfinite(distances).sum(axis=0) / 2)
    centres = np.where(is_unsupported[:, None], line, centres)
    distances = np.linalg.norm(positions - centres, axis=-1)

    inlier_mask = distances <= radius_m
    for flight_mask, flight_distances in zip(inlier_mask, distances, strict=True):
        # An excursion begins gradually, so the flight is excluded from where it first exceeds the noise.
        for start, end in find_runs(~(flight_distances <= noise_scale_m)):
            if end - start > 3 and not flight_mask[start:end].all() and np.isfinite(flight_distances[start:end]).any():
                flight_mask[start:end] = False
    inlier_mask = np.where(inlier_mask.any(axis=0), inlier_mask, distances <= radius_m)
    totals = np.where(inlier_mask[..., None], positions, 0).sum(axis=0)
    counts = inlier_mask.sum(axis=0)[:, None]
    return np.where(counts > 0, totals / np.maximum(counts, 1), centres), inlier_mask


def sharpen_corners(line: np.ndarray, flights: list[np.ndarray], match_indices: np.ndarray) -> list[int]:
    """Move each sharp corner of `line`, in place, to the mean of the flights' apexes. Return the corners' indices.

    Flights reach a corner at slightly different points, so their mean rounds it. `match_indices` is [flights, n].
    """
    radius = AVERAGING.corner_radius_points
    for end in (0, -1):  # Averaging shortens the ends of the line in the same way.
        endpoints = [
            flight[0 if index < len(flight) / 2 else -1, :2]
            for flight, index in zip(flights, match_indices[:, end], strict=True)
            if min(index, len(flight) - 1 - index) <= radius
        ]
        if len(endpoints) > len(flights) / 2:
            line[end, :2] = np.mean(endpoints, axis=0)
    if len(line) <= 2 * radius:
        return []
    backward, forward = (np.roll(line[:, :2], shift, axis=0) - line[:, :2] for shift in (radius, -radius))
    outward = -(backward + forward)
    outward_lengths = np.linalg.norm(outward, axis=1)
    sharpness = outward_lengths / (np.linalg.norm(backward, axis=1) + np.linalg.norm(forward, axis=1) + 1e-9)
    sharpness[:radius] = sharpness[-radius:] = 0
    corner_runs = find_runs(sharpness > AVERAGING.min_corner_sharpness)
    corner_indices = [start + int(outward_lengths[start:end].argmax()) for start, end in corner_runs]
    for corner in corner_indices:
        windows = [
            flight[max(0, round(index) - radius) : round(index) + radius + 1, :2]
            for flight, index in zip(flights, match_indices[:, corner], strict=True)
            if np.isfinite(index)
        ]
        if windows:
            line[corner, :2] = np.mean([points[(points @ outward[corner]).argmax()] for points in windows], axis=0)
    return corner_indices


def select_common_heights(logged_heights: np.ndarray, default_heights: np.ndarray, step_m: float) -> np.ndarray:
    """Return [n] heights from the [flights, n] `logged_heights`, in which NaN means that the flight was elsewhere.

    Flights at different levels are never averaged, because no drone flew between them. The result follows the flights
    at the median level (the upper one if there are two), avoids climbs and dips by a single flight, and switches
    flights only where their heights meet. `default_heights` are used at points that no flight passes.
    """
    same_level_m = AVERAGING.same_level_m
    heights = logged_heights.copy()
    indices = np.arange(heights.shape[1])
    for row in heights:
        is_finite = np.isfinite(row)
        for start, end in find_runs(~is_finite) if is_finite.any() else ():
            if (end - start) * step_m < AVERAGING.max_interpolated_gap_m:
                row[start:end] = np.interp(indices[start:end], indices[is_finite], row[is_finite])
    is_unflown = np.isnan(heights).all(axis=0)
    heights[0, is_unflown] = default_heights[is_unflown]

    costs = np.nan_to_num(np.minimum(abs(heights - _compute_upper_median(heights)), 4 * same_level_m), nan=1e6)
    gaps = np.diff(np.sort(heights, axis=0), axis=0, prepend=-np.inf, append=np.inf)
    is_isolated = ~((gaps[:-1] < same_level_m / 2) | (gaps[1:] < same_level_m / 2))
    costs += 6 * same_level_m * np.take_along_axis(is_isolated, heights.argsort(axis=0).argsort(axis=0), axis=0)
    costs += 5 * same_level_m * np.isnan(logged_heights)
    costs[:, 1:] += AVERAGING.climb_cost * np.nan_to_num(abs(np.diff(heights)))
    selected_flights = _run_viterbi(costs, np.nan_to_num(heights))

    level_heights = np.where(abs(heights - heights[selected_flights, indices]) <= same_level_m, heights, np.nan)
    smoothed = gaussian_filter1d(_compute_upper_median(level_heights), 1, mode="nearest")
    return np.fmax(smoothed, np.fmin.reduce(logged_heights, axis=0))


def _run_viterbi(costs: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return the [n] flight indices that minimize the [flights, n] `costs`, with a penalty on jumps in `heights`."""
    flight_count, point_count = costs.shape
    is_switch = ~np.eye(flight_count, dtype=bool)
    totals = costs[:, 0]
    predecessors = np.zeros(costs.shape, int)
    for point in range(1, point_count):
        jumps = (abs(heights[:, point, None] - heights[:, point - 1]) - AVERAGING.same_level_m).clip(0)
        transitions = totals + AVERAGING.level_jump_cost * jumps * is_switch
        predecessors[:, point] = transitions.argmin(axis=1)
        totals = transitions.min(axis=1) + costs[:, point]
    path = np.full(point_count, totals.argmin())
    for point in range(point_count - 1, 0, -1):
        path[point - 1] = predecessors[path[point], point]
    return path


def _compute_upper_median(values: np.ndarray) -> np.ndarray:
    return np.take_along_axis(np.sort(values, axis=0), np.isfinite(values).sum(axis=0)[None] // 2, axis=0)[0]
