"""Flights in metres, resampled by distance so that hovering, speed and logging rate do not affect their weight."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import binary_dilation, gaussian_filter1d
from scipy.spatial import KDTree

from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.waypoints.lines import compute_arc_lengths, project_onto_segments, resample_line


@dataclass(frozen=True, eq=False)
class ResampledFlight:
    track: Track
    positions: np.ndarray
    """[n, 3] as logged: east, north, height. The height is 0 throughout if it is unknown."""
    points: np.ndarray
    """[m, 3] half a cell apart, without the climb from the ground and the descent to it."""
    has_heights: bool
    gap_mask: np.ndarray
    """[m] the points that interpolate a gap in the log, during which the drone may have flown another path."""
    is_above_take_off: bool = True
    """Whether the heights are the log's own above its take-off point, and not derived from its altitudes."""

    @cached_property
    def take_off_altitude_m(self) -> float:
        """The altitude from which the heights are measured, or NaN if it is unknown."""
        if self.track.altitude_m is None or not self.has_heights:
            return math.nan
        altitudes_m = (self.track.altitude_m - self.positions[:, 2])[np.isfinite(self.track.altitude_m)]
        return float(np.median(altitudes_m)) if altitudes_m.size else math.nan

    @property
    def length_m(self) -> float:
        return float(compute_arc_lengths(self.points)[-1])


def resample_flight(track: Track, heights: np.ndarray | None, frame: LocalFrame, cell_m: float) -> ResampledFlight:
    """Project `track` into `frame` with the given `heights`, which may contain NaN, and resample it."""
    indices = np.arange(len(track))
    has_height = np.zeros(len(track), bool) if heights is None else np.isfinite(heights)
    if heights is not None and has_height.any():
        filled_heights = np.interp(indices, indices[has_height], heights[has_height])
    else:
        filled_heights = np.zeros(len(track))
    positions = np.column_stack([frame.to_metres(track.lat, track.lon), filled_heights])
    line = _drop_hovering(_smooth_positions(positions, cell_m, _is_quantized(track)), cell_m / 4)
    first = _find_top_of_climb(line, cell_m)
    last = len(line) - 1 - _find_top_of_climb(line[::-1], cell_m)
    line = line[first : last + 1] if last > first else line[[line[:, 2].argmax()] * 2]
    points = resample_line(line, cell_m / 2)
    gap_mask = _find_gap_points(track, positions, points, cell_m)
    return ResampledFlight(track, positions, points, bool(has_height.any()), gap_mask, heights is track.height_m)


def _find_gap_points(track: Track, positions: np.ndarray, points: np.ndarray, cell_m: float) -> np.ndarray:
    gap_mask = np.zeros(len(points), bool)
    if track.time_s is None or track.photos is not None:
        return gap_mask
    intervals_s = np.diff(track.time_s)
    steps_m = track.steps_m
    for gap in np.flatnonzero((intervals_s > max(3, 5 * np.median(intervals_s))) & (steps_m > 6 * cell_m)):
        nearby = np.r_[max(0, gap - 20) : gap, gap + 1 : min(gap + 21, len(steps_m))]
        # If the straight line takes the whole interval at the local speed, the drone cannot have left it.
        if steps_m[gap] < 0.9 * intervals_s[gap] * steps_m[nearby].sum() / max(intervals_s[nearby].sum(), 1e-3):
            fractions, distances = project_onto_segments(points, positions[gap], positions[gap + 1])
            gap_mask |= (distances < cell_m / 2) & (fractions > 0) & (fractions < 1)
    if gap_mask.any():  # Another lap may have logged the same position.
        gap_mask &= binary_dilation(KDTree(positions).query(points)[0] > cell_m, iterations=2)
    return gap_mask


def _is_quantized(track: Track) -> bool:
    """Return whether the coordinates have four decimals, as in older subtitles, and so move in steps of 11 m."""
    return bool(np.allclose(np.r_[track.lat, track.lon].round(4), np.r_[track.lat, track.lon], rtol=0, atol=1e-9))


def _smooth_positions(positions: np.ndarray, cell_m: float, is_quantized: bool) -> np.ndarray:
    """Filter out the noise between consecutive fixes, which would add length, without cutting corners."""
    if len(positions) < 30:
        return positions
    noise_m = np.median(np.linalg.norm(np.diff(positions, 2, axis=0), axis=1)) / 3
    step_m = max(np.percentile(np.linalg.norm(positions[20:] - positions[:-20], axis=1), 75) / 20, 1e-3)
    if is_quantized:
        sigma = min(12 / step_m, 100)
    else:
        sigma = min(1 + 8 * noise_m**2, max(0.2 * cell_m, 1.5 * noise_m) / step_m, 100)
    return gaussian_filter1d(positions, sigma, axis=0, mode="nearest") if sigma > 0.5 else positions


def _drop_hovering(line: np.ndarray, radius_m: float) -> np.ndarray:
    points = line.tolist()
    spaced_points = points[:1]
    for point in points:
        if math.dist(point, spaced_points[-1]) >= radius_m:
            spaced_points.append(point)
    return np.array([*spaced_points, points[-1]])


def _find_top_of_climb(line: np.ndarray, cell_m: float) -> int:
    """Return the index at which the initial climb of `line` ends, or 0 if it does not begin with one."""
    has_departed = np.linalg.norm(line[:, :2] - line[0, :2], axis=1) > 2 * cell_m
    heights = line[: has_departed.argmax() if has_departed.any() else len(line), 2]
    # On a slope that continues beyond the radius, the climb ends after the last steep step.
    horizontal_steps = np.linalg.norm(np.diff(line[: len(heights), :2], axis=0), axis=1)
    is_steep = np.r_[np.diff(heights) > horizontal_steps / 2, False]
    top = np.flatnonzero(is_steep)[-1] + 1 if is_steep.any() else 0
    return int(np.argmax(heights >= heights[: top + 1].max() - 0.5)) if heights.max() - heights[0] > 2 else 0
