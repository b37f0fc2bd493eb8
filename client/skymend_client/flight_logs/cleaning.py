"""Clean a reader's raw track: drop invalid fixes and outliers, make the clock monotonic, and derive heights."""

from dataclasses import replace
from typing import Any

import numpy as np

from skymend_client.flight_logs.config import CLEANING
from skymend_client.flight_logs.track import LogOptions, Track, join_tracks, resample_series
from skymend_client.geometry.geodesy import compute_distance_m, wrap_degrees
from skymend_common.utils.errors import InputError


def clean_track(track: Track, options: LogOptions) -> Track:
    """Return `track` with only valid fixes, and with counts of the dropped ones. Raise `InputError` if none is left."""
    track = _drop_missing_fixes(_convert_radians(track))
    parts = [_repair_clock(part) for part in _split_parts(track)]
    if track.photos is None:
        parts = [part.select(_find_inlier_fixes(part)) for part in parts]
    track = replace(join_tracks(parts), dropped_jumps=len(track) - sum(map(len, parts)))
    empty_series: dict[str, Any] = {
        name: None for name, values in track.series.items() if name != "photos" and np.isnan(values).all()
    }
    gimbal_names = "gimbal_roll_deg", "gimbal_pitch_deg", "gimbal_yaw_deg"
    if track.is_video_time and not any(np.nan_to_num(track.series.get(name, 1)).any() for name in gimbal_names):
        empty_series |= dict.fromkeys(gimbal_names)  # DJI's placeholder, where the camera is not sent the angles.
    track = replace(track, **empty_series)
    if track.time_s is not None:  # Interpolate the times of parts that were too short to have a clock.
        index = np.arange(len(track), dtype=float)
        track = replace(track, time_s=resample_series(index, index, track.time_s))
    track = replace(track, height_m=_mask_spikes(track.height_m), altitude_m=_mask_spikes(track.altitude_m))
    if track.altitude_m is not None:
        track = replace(track, altitude_m=mask_placeholder_altitudes(track.altitude_m))
    return _derive_heights(track, options)


def _convert_radians(track: Track) -> Track:
    """Convert positions that are in radians, as in DJI's SDK and some subtitles.

    Read as degrees, they would describe a few metres of flight in the Atlantic.
    """
    has_position = np.nan_to_num(track.lat * track.lon) != 0
    lat = track.lat[has_position]
    lon = track.lon[has_position]
    if len(lat) < 10 or abs(lat).max() > np.pi / 2 or abs(lon).max() > np.pi or np.hypot(lat, lon).min() < 0.01:
        return track
    steps_m = compute_distance_m(lat[:-1], lon[:-1], lat[1:], lon[1:])
    if np.percentile(steps_m, 90) > 0.5 or not 0 < np.ptp(lat) + np.ptp(lon) < 1e-3:
        return track
    return replace(track, lat=np.degrees(track.lat), lon=np.degrees(track.lon)).noting("the positions are in radians")


def _split_parts(track: Track) -> list[Track]:
    if track.part is None:
        return [track]
    order = np.argsort(track.part, kind="stable")
    return [track.select(index) for index in np.split(order, np.flatnonzero(np.diff(track.part[order])) + 1)]


def _drop_missing_fixes(track: Track) -> Track:
    # Receivers report a missing fix as 0,0, and filters then let that position drift by some metres.
    at_null_island = (np.abs(track.lat) < 0.01) & (np.abs(track.lon) < 0.01)
    is_valid = (np.abs(track.lat) <= 90) & (track.lon >= -180) & (track.lon <= 360) & ~at_null_island
    if not is_valid.any():
        raise InputError(
            f"{track.name}: this {track.format} log contains no GPS position. "
            "Export or record the log of a flight that had a satellite fix",
            code="log_no_position",
        )
    track = track.select(is_valid)
    return replace(track, lon=wrap_degrees(track.lon), dropped_no_fix=track.dropped_no_fix + int((~is_valid).sum()))


def _find_spikes(steps: np.ndarray, min_size: float) -> np.ndarray:
    """Return an [n] mask of the values between two opposite [n - 1] `steps` that both exceed `min_size`."""
    is_spike = (steps[:-1] * steps[1:] < 0) & (np.minimum(abs(steps[:-1]), abs(steps[1:])) > min_size)
    return np.r_[False, is_spike, False]


def _repair_clock(track: Track) -> Track:
    """Return `track` with non-decreasing times. A clock restart begins a new part."""
    if track.time_s is None or len(track) < 2:
        return track
    index = np.arange(len(track))
    has_time = np.isfinite(track.time_s)
    if has_time.sum() < 2:
        return replace(track, time_s=None)
    time_s = np.interp(index, index[has_time], track.time_s[has_time])
    steps = np.diff(time_s)
    if (steps < 0).sum() > max(2, (steps > 0).sum() / 4):  # The rows have another order, such as newest first.
        order = np.argsort(time_s, kind="stable") if (steps > 0).any() else index[::-1]
        return _repair_clock(replace(track, time_s=time_s).select(order))

    is_outlier = _find_spikes(steps, CLEANING.min_clock_jump_s)
    time_s = np.interp(index, index[~is_outlier], time_s[~is_outlier])
    steps = np.diff(time_s)
    is_restart = steps < -CLEANING.min_clock_jump_s
    time_s = np.maximum.accumulate(time_s - np.r_[0, np.cumsum(np.where(is_restart, steps - 1, 0))])
    if is_restart.any():
        track = replace(track, part=np.r_[0, np.cumsum(is_restart)].astype(float))

    # A clock that is coarser than the fix rate repeats its value. Distribute the fixes of each tick evenly.
    ticks, first_indices, counts = np.unique(time_s, return_index=True, return_counts=True)
    if len(ticks) < 2:
        return replace(track, time_s=None)
    if track.photos is None and len(ticks) < len(time_s):
        spans = np.diff(ticks)
        spans = np.r_[np.minimum(spans, np.median(spans)), np.median(spans) * min(1, counts[-1] / counts.max())]
        time_s = time_s + (index - np.repeat(first_indices, counts)) * np.repeat(spans / counts, counts)
    return replace(track, time_s=time_s)


def _get_clock(track: Track) -> np.ndarray:
    return np.arange(len(track), dtype=float) if track.time_s is None else track.time_s


def _estimate_speed_bound(track: Track) -> float:
    """Return a loose upper bound on the speed, in metres per second, or per fix if `track` has no times."""
    steps_m = track.steps_m
    move_indices = np.flatnonzero(steps_m > 0)
    if not move_indices.size:
        return 0.0
    # A position may repeat until the receiver's next fix, so each move is timed from the previous move.
    intervals = np.maximum(np.diff(_get_clock(track)[np.r_[0, move_indices + 1]]), 1e-3)
    typical_speed = float(np.percentile(steps_m[move_indices] / intervals, 75))
    if track.time_s is None:
        return 10 * typical_speed + 50
    return float(np.clip(3 * typical_speed, *CLEANING.speed_bound_range_m_s))


def find_impossible_steps(track: Track) -> np.ndarray:
    """Return an [n - 1] mask of the steps that are longer than the drone can have flown."""
    return track.steps_m > CLEANING.position_slack_m + _estimate_speed_bound(track) * np.diff(_get_clock(track))


def _find_inlier_fixes(track: Track) -> np.ndarray:
    """Return an [n] mask of the fixes to keep.

    The longest run without an impossible step is trusted, and the other runs are tested outwards from it.
    """
    inlier_mask = np.ones(len(track), bool)
    jump_indices = np.flatnonzero(find_impossible_steps(track)) + 1
    if not jump_indices.size:
        return inlier_mask
    runs = np.split(np.arange(len(track)), jump_indices)
    clock = _get_clock(track)
    speed_bound = _estimate_speed_bound(track)
    seed_index = max(range(len(runs)), key=lambda index: len(runs[index]))

    def get_distance_m(first: int, second: int) -> float:
        return float(compute_distance_m(track.lat[first], track.lon[first], track.lat[second], track.lon[second]))

    def is_reachable(last_inlier: int, fix: int) -> bool:
        # The elapsed time is capped, or a long glitch would make every position reachable.
        elapsed = min(abs(clock[fix] - clock[last_inlier]), CLEANING.max_glitch_s)
        return get_distance_m(last_inlier, fix) <= CLEANING.position_slack_m + speed_bound * elapsed

    def is_plausible_run(last_inlier: int, run: np.ndarray) -> bool:
        if track.time_s is None and get_distance_m(last_inlier, run[0]) < 1000 + 10 * speed_bound:
            return True  # A drawn or decimated line has steps of any length.
        is_moving = len(run) >= 10 and get_distance_m(run[0], run[len(run) // 2]) > CLEANING.position_slack_m
        return is_moving or len(run) >= max(3, len(track) / 5)

    for outward_runs in (runs[seed_index:], [run[::-1] for run in runs[seed_index::-1]]):
        last_inlier = outward_runs[0][-1]
        for index, run in enumerate(outward_runs[1:], 1):
            if not is_reachable(last_inlier, run[0]):
                later_runs = outward_runs[index + 1 : index + CLEANING.max_glitch_runs]
                is_brief = abs(clock[run[-1]] - clock[run[0]]) < CLEANING.max_glitch_s and len(run) < len(track) / 5
                is_glitch = is_brief and any(is_reachable(last_inlier, later[0]) for later in later_runs)
                if is_glitch or not is_plausible_run(last_inlier, run):
                    inlier_mask[run] = False
                    continue
            last_inlier = run[-1]
    return inlier_mask


def _mask_spikes(heights: np.ndarray | None) -> np.ndarray | None:
    """Replace by NaN each single value of `heights` that is far above or below both neighbours."""
    if heights is None or len(heights) < 20:
        return heights
    steps = np.diff(heights)
    return np.where(_find_spikes(steps, _estimate_climb_bound_m(steps)), np.nan, heights)


def mask_placeholder_altitudes(altitudes: np.ndarray) -> np.ndarray:
    """Replace zero `altitudes` by NaN if every step to or from zero is impossibly large.

    A receiver may report a position before it has an altitude, and writes 0 until then.
    """
    finite = altitudes[np.isfinite(altitudes)]
    steps = np.diff(finite)
    is_zero = finite == 0
    jumps = abs(steps[is_zero[:-1] != is_zero[1:]])
    if len(finite) < 10 or not jumps.size or jumps.min() <= _estimate_climb_bound_m(steps):
        return altitudes
    return np.where(altitudes == 0, np.nan, altitudes)


def _estimate_climb_bound_m(steps: np.ndarray) -> float:
    return float(CLEANING.min_height_spike_m + 10 * np.percentile(np.nan_to_num(abs(steps)), 80))


def _derive_heights(track: Track, options: LogOptions) -> Track:
    if track.height_m is not None or track.altitude_m is None:
        return track
    if options.home_altitude_m is not None:
        return replace(track, height_m=track.altitude_m - options.home_altitude_m)
    if track.is_video_time or track.photos is not None:
        return track  # Cameras usually start recording in the air.
    first_altitude_m = track.altitude_m[np.isfinite(track.altitude_m)][0]
    return replace(track, height_m=track.altitude_m - first_altitude_m, height_reference="first fix")
