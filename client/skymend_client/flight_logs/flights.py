"""Split a log into its flights."""

from dataclasses import replace

import numpy as np

from skymend_client.flight_logs.cleaning import find_impossible_steps
from skymend_client.flight_logs.config import SEGMENTATION
from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import compute_distance_m


def split_flights(track: Track) -> list[Track]:
    """Return each flight of `track` from take-off to landing. A drone that never left the ground has none.

    A flight ends where the drone is disarmed or stationary on the ground, and at a gap in the log.
    """
    if track.time_s is None or track.photos is not None:
        is_break = track.steps_m > SEGMENTATION.max_untimed_step_m
    else:
        is_break = find_impossible_steps(track) & (track.steps_m > SEGMENTATION.min_jump_m)
    if track.time_s is not None:
        is_break |= np.diff(track.time_s) > SEGMENTATION.max_log_gap_s
    if track.part is not None:
        is_break |= np.diff(track.part) != 0
    flights = []
    for index in np.split(np.arange(len(track)), np.flatnonzero(is_break) + 1):
        segment = track.select(index)
        for start, end in find_runs(~_find_ground_fixes(segment)):
            flight = segment.select(slice(max(0, start - 1), end + 1))
            if _is_flight(flight):
                flights.append(flight)
    if len(flights) == 1:
        return flights
    return [replace(flight, name=f"{track.name} (flight {number})") for number, flight in enumerate(flights, 1)]


def find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and exclusive end of each run of true values in `mask`."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False]))
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def _find_ground_fixes(track: Track) -> np.ndarray:
    ground_mask = np.zeros(len(track), bool)
    if track.armed is not None and (track.armed > 0).any():
        ground_mask |= track.armed == 0
    if track.height_m is None or not (track.height_m > 2 * SEGMENTATION.ground_height_m).any():
        return ground_mask
    for start, end in find_runs(abs(track.height_m) < SEGMENTATION.ground_height_m):
        # Over descending terrain, a drone may also cruise or hover at take-off height.
        start_position = (track.lat[start], track.lon[start])
        extent_m = compute_distance_m(*start_position, track.lat[start:end], track.lon[start:end]).max()
        duration_s = end - start if track.time_s is None else track.time_s[end - 1] - track.time_s[start]
        is_at_home = compute_distance_m(track.lat[0], track.lon[0], *start_position) < SEGMENTATION.home_radius_m
        may_be_landed = start == 0 or end == len(track) or (duration_s >= 2 and is_at_home)
        ground_mask[start:end] |= may_be_landed and extent_m < 10 + 0.3 * duration_s
    return ground_mask


def _is_flight(track: Track) -> bool:
    """Return whether `track` climbs above its take-off point or moves away from its first fix."""
    if len(track) < 2:
        return False
    is_above_take_off = track.height_m is not None and track.height_reference == "take-off"
    heights = track.height_m[np.isfinite(track.height_m)] if track.height_m is not None else np.zeros(1)
    if is_above_take_off and heights.size > 0 and heights.max() > 2 * SEGMENTATION.ground_height_m:
        return True
    return bool(compute_distance_m(track.lat[0], track.lon[0], track.lat, track.lon).max() > SEGMENTATION.min_extent_m)
