"""The record that every flight log is parsed into, and operations on its series."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from skymend_client.geometry.geodesy import compute_distance_m, wrap_degrees

TRUNCATION_WARNING = "the file is truncated or damaged; everything readable was kept"
DJI_METADATA_FORMAT = "djmd"
MAX_LEGAL_HEIGHT_M = 120.0
"""The typical legal limit above ground level."""
Autopilot = Literal["px4", "ardupilot"]
MAVLINK_AUTOPILOT_IDS: dict[Autopilot, int] = {"px4": 12, "ardupilot": 3}
"""The values of MAV_AUTOPILOT."""


@dataclass(frozen=True)
class LogOptions:
    """Options that resolve ambiguities in a log."""

    order: Literal["lat,lon", "lon,lat"] | None = None
    """The order of a coordinate pair that the file does not name."""
    units: Literal["m", "ft", "dm", "cm", "mm"] | None = None
    """The unit of heights whose header has none."""
    columns: dict[str, str] = field(default_factory=dict)
    """A table's header or column number (from 1) for `lat`, `lon`, `height`, `altitude`, `time` and so on."""
    day_first: bool | None = None
    """Whether the day precedes the month in dates such as 06/04/2018."""
    home_altitude_m: float | None = None
    """The take-off point's altitude in the log's vertical datum, for logs without heights above take-off."""


@dataclass(frozen=True, eq=False)
class Track:
    """Position fixes in flown order. Each series is an array with one value per fix (NaN if missing), or None.

    Yaw is clockwise from north, pitch is positive upwards (a gimbal at -90 looks straight down), and roll is
    positive with the right side down. Gimbal angles are relative to the earth, not to the airframe.
    """

    name: str
    format: str
    lat: np.ndarray
    lon: np.ndarray
    time_s: np.ndarray | None = None
    """On the log's own clock, never decreasing within a `part`. For subtitles it is the time in the video."""
    clock_start: datetime | None = None
    """When `time_s` was 0. It is naive if the log has local time without a zone, as in DJI's subtitles."""
    height_m: np.ndarray | None = None
    """Above `height_reference`."""
    height_reference: Literal["take-off", "first fix"] = "take-off"
    """A log with only altitudes is measured from its first fix, which need not be the take-off point."""
    altitude_m: np.ndarray | None = None
    altitude_reference: Literal["sea level", "ellipsoid", "unknown"] = "unknown"
    roll_deg: np.ndarray | None = None
    pitch_deg: np.ndarray | None = None
    yaw_deg: np.ndarray | None = None
    gimbal_roll_deg: np.ndarray | None = None
    gimbal_pitch_deg: np.ndarray | None = None
    gimbal_yaw_deg: np.ndarray | None = None
    focal_length_35mm: np.ndarray | None = None
    digital_zoom: np.ndarray | None = None
    recording: np.ndarray | None = None
    """1 while the camera records video."""
    armed: np.ndarray | None = None
    battery_percent: np.ndarray | None = None
    battery_voltage_v: np.ndarray | None = None
    battery_current_a: np.ndarray | None = None
    part: np.ndarray | None = None
    """A label that changes where the file begins another vehicle, track, line or boot."""
    photos: np.ndarray | None = None
    """The `Path` of each fix, where the fixes come from photos."""
    camera: str | None = None
    dropped_no_fix: int = 0
    dropped_jumps: int = 0
    notes: tuple[str, ...] = ()
    """Warnings about the file, such as that it is truncated."""
    height_doubt: str | None = None
    """Why the heights are too ambiguous to fly, and the option that resolves this."""
    autopilot: Autopilot | None = None
    """The autopilot that wrote the log, where the log shows it."""

    def __len__(self) -> int:
        return len(self.lat)

    @property
    def series(self) -> dict[str, np.ndarray]:
        """The arrays that this track has, by name."""
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        return {name: value for name, value in values if isinstance(value, np.ndarray)}

    @property
    def is_video_time(self) -> bool:
        return self.format in ("SRT", DJI_METADATA_FORMAT)

    @property
    def bbox(self) -> tuple[float, float, float, float]:
        """South, west, north, east. As in GeoJSON, west exceeds east where the track crosses the 180th meridian."""
        lon_offsets = wrap_degrees(self.lon - self.lon[0])
        west, east = self.lon[[lon_offsets.argmin(), lon_offsets.argmax()]]
        return float(self.lat.min()), float(west), float(self.lat.max()), float(east)

    @property
    def duration_s(self) -> float | None:
        return None if self.time_s is None else float(np.ptp(self.time_s))

    @property
    def max_height_m(self) -> float | None:
        if self.height_m is None or np.isnan(self.height_m).all():
            return None
        # Until an autopilot is armed, its heights are relative to a home position that is not final.
        is_flying = np.isfinite(self.height_m) & (True if self.armed is None else self.armed != 0)
        return float(np.nanmax(self.height_m[is_flying] if is_flying.any() else self.height_m))

    @property
    def steps_m(self) -> np.ndarray:
        """[n - 1] horizontal distances between fixes."""
        return compute_distance_m(self.lat[:-1], self.lon[:-1], self.lat[1:], self.lon[1:])

    def select(self, index: np.ndarray | slice) -> Self:
        """Return the fixes at `index`, which is a slice, a mask or an array of indices."""
        selected: dict[str, Any] = {name: values[index] for name, values in self.series.items()}
        return replace(self, **selected)

    def noting(self, note: str) -> Self:
        """Return a copy with the warning `note` appended to `notes`."""
        return replace(self, notes=(*self.notes, note))


def find_autopilot(mavlink_id: float) -> Autopilot | None:
    """Return the autopilot with the MAV_AUTOPILOT value `mavlink_id`, or None for any other."""
    return next((name for name, value in MAVLINK_AUTOPILOT_IDS.items() if value == mavlink_id), None)


def build_track(path: Path, format_name: str, **values: Any) -> Track:
    """Return a track with the fields `values`. A series without any finite value becomes None."""
    for name, value in values.items():
        if isinstance(value, list | np.ndarray) and name != "photos":
            array = np.asarray(value, float)
            values[name] = array if name in ("lat", "lon") or np.isfinite(array).any() else None
    return Track(str(path), format_name, **values)


def join_tracks(tracks: Sequence[Track]) -> Track:
    """Concatenate `tracks` on the first one's clock, each as a separate part."""
    if len(tracks) == 1:
        return tracks[0]
    clock_start = next((track.clock_start for track in tracks if track.clock_start), None)
    track_series = []
    next_part = 0.0
    for track in tracks:
        series = track.series
        series["part"] = series.get("part", np.zeros(len(track))) + next_part
        next_part = series["part"].max(initial=next_part) + 1
        if clock_start and track.clock_start and "time_s" in series:
            clock_offset = track.clock_start.replace(tzinfo=None) - clock_start.replace(tzinfo=None)
            series["time_s"] = series["time_s"] + clock_offset.total_seconds()
        track_series.append(series)
    joined: dict[str, Any] = {
        name: np.concatenate([series.get(name, np.full(len(series["lat"]), np.nan)) for series in track_series])
        for name in set().union(*track_series)
    }
    return replace(tracks[0], clock_start=clock_start, **joined)


def join_lines(lines: Sequence[Track]) -> Track:
    """Concatenate the `lines` into which an exporter has split its flights.

    A new part starts after a gap, or after a line that returns to its start.
    """
    if len(lines) == 1:
        return lines[0]
    parts = [0]
    for previous, line in pairwise(lines):
        end = (previous.lat[-1], previous.lon[-1])
        distances_to_end_m = compute_distance_m(*end, previous.lat, previous.lon)
        has_gap = compute_distance_m(*end, line.lat[0], line.lon[0]) > 25 + 2 * np.max(previous.steps_m, initial=0)
        is_closed = distances_to_end_m[0] < 15 and distances_to_end_m.max() > 50
        parts.append(parts[-1] + bool(has_gap or is_closed))
    return replace(join_tracks(lines), part=np.repeat(parts, [len(line) for line in lines]).astype(float))


def resample_series(
    query_times: np.ndarray, sample_times: np.ndarray, values: np.ndarray, is_angle: bool = False
) -> np.ndarray | None:
    """Interpolate `values` from `sample_times` to `query_times`. Return None if no sample is finite.

    With `is_angle`, `values` are in degrees and are interpolated along the shorter arc.
    """
    valid = np.flatnonzero(np.isfinite(values) & np.isfinite(sample_times))
    if not valid.size:
        return None
    valid = valid[np.argsort(sample_times[valid], kind="stable")]
    if is_angle:
        return wrap_degrees(np.interp(query_times, sample_times[valid], np.unwrap(values[valid], period=360)))
    return np.interp(query_times, sample_times[valid], values[valid])


def resample_steps(
    query_times: np.ndarray, sample_times: np.ndarray, values: np.ndarray, initial: float = np.nan
) -> np.ndarray:
    """Return the latest of `values` at each of `query_times` (zero-order hold), or `initial` before the first."""
    return np.concatenate([[initial], values])[np.searchsorted(sample_times, query_times, side="right")]


def compute_euler_angles(w: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
    """Return roll, pitch and yaw in degrees of the quaternions (`w`, `x`, `y`, `z`) in the north-east-down frame."""
    return {
        "roll_deg": np.degrees(np.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))),
        "pitch_deg": np.degrees(np.arcsin(np.clip(2 * (w * y - z * x), -1, 1))),
        "yaw_deg": np.degrees(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))),
    }
