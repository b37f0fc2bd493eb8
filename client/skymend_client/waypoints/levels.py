"""Relate the heights of flights that took off from different points, or that flew one route at different levels."""

import numpy as np
from scipy.spatial import KDTree

from skymend_client.waypoints.averaging import select_common_heights
from skymend_client.waypoints.config import AVERAGING, PLANNER
from skymend_client.waypoints.resampling import ResampledFlight


def has_same_take_off(flight: ResampledFlight, other: ResampledFlight) -> bool:
    """Return whether nothing in the logs suggests that `flight` and `other` measure heights from different ground."""
    if not (flight.has_heights and other.has_heights and flight.is_above_take_off):
        return True
    if abs(flight.take_off_altitude_m - other.take_off_altitude_m) > PLANNER.altitude_error_m:
        return False
    starts = np.array([flight.positions[0], other.positions[0]])
    starts_in_air = starts[:, 2].max() > PLANNER.max_ground_height_m
    return bool(starts_in_air or np.linalg.norm(starts[0, :2] - starts[1, :2]) <= PLANNER.same_take_off_m)


def compute_height_offset_m(flight: ResampledFlight, home_flight: ResampledFlight) -> float:
    """Return what converts the heights of `flight` to heights above the take-off point of `home_flight`.

    Without altitudes, either the two points or the two flights are assumed level, whichever gives the larger heights.
    """
    if has_same_take_off(flight, home_flight):
        return 0.0
    if np.isfinite(offset_m := flight.take_off_altitude_m - home_flight.take_off_altitude_m):
        return offset_m
    distances_m, indices = KDTree(home_flight.points[:, :2]).query(flight.points[:, :2])
    differences_m = (home_flight.points[indices, 2] - flight.points[:, 2])[distances_m < PLANNER.same_take_off_m]
    return max(0.0, float(np.median(differences_m))) if differences_m.size else 0.0


def select_route_heights(
    heights: np.ndarray,
    flights: list[ResampledFlight],
    home_flight: ResampledFlight,
    default_heights: np.ndarray,
    step_m: float,
) -> np.ndarray:
    """Return [n] heights above home from the [flights, n] `heights`, which are NaN where a flight was elsewhere.

    They come from the flights that took off at home and flew at one level. The other flights supply only the points
    that those do not pass, since GPS altitudes relate two take-off points to within many metres. A lower flight is
    raised to the level first.
    """
    offsets_m = np.array([compute_height_offset_m(flight, home_flight) for flight in flights])
    heights = heights + offsets_m[:, None]
    is_selected = np.array([has_same_take_off(flight, home_flight) for flight in flights])
    is_selected &= np.isfinite(heights).any(axis=1)
    if is_selected.any():
        is_selected[is_selected] = _find_flights_at_level(heights[is_selected])
    if is_selected.all() or not is_selected.any():
        return select_common_heights(heights, default_heights, step_m)
    is_flown = np.isfinite(heights[is_selected]).any(axis=0)
    level_heights = np.nanmedian(heights[is_selected][:, is_flown], axis=0)
    for index in np.flatnonzero(~is_selected & np.isfinite(heights[:, is_flown]).any(axis=1)):
        heights[index] += max(0, np.nanmedian(level_heights - heights[index, is_flown]))
    fallback_heights = select_common_heights(heights, default_heights, step_m)
    return select_common_heights(heights[is_selected], fallback_heights, step_m)


def _find_flights_at_level(heights: np.ndarray) -> np.ndarray:
    """Return a mask of the flights at the upper median level, or at a higher one that two flights have in common."""
    is_flown = np.isfinite(heights).any(axis=0)
    levels_m = np.nanmedian(heights[:, is_flown] - np.nanmedian(heights[:, is_flown], axis=0), axis=1)
    order = levels_m.argsort()
    sorted_labels = np.r_[0, np.cumsum(np.diff(levels_m[order]) > AVERAGING.same_level_m)]
    shared_labels = np.flatnonzero(np.bincount(sorted_labels) > 1)
    return sorted_labels[order.argsort()] == shared_labels.max(initial=sorted_labels[len(order) // 2])
