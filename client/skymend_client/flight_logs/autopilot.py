"""Shared parts of the autopilot log readers: message streams at different rates, resampled to the position fixes."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from skymend_client.flight_logs.track import resample_series

GPS_EPOCH = datetime(1980, 1, 6, tzinfo=UTC)
_WEEK_ROLLOVER = timedelta(weeks=1024)
_LEAP_SECONDS = (("2017-01-01", 18), ("2015-07-01", 17), ("2012-07-01", 16), ("1980-01-01", 15))
_YAW_LOCK_FLAG = 16
_VEHICLE_FRAME_FLAG = 32
_EARTH_FRAME_FLAG = 64
EQUIVALENT_SENSOR_WIDTH_MM = 34.62
"""The width of a 4:3 sensor with the diagonal of the 35 mm format."""


@dataclass(frozen=True)
class Stream:
    """The messages of one type, as columns."""

    timestamps: np.ndarray
    """[n] on an axis that is common to all streams of a log."""
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.timestamps)

    def has_column(self, *names: str) -> bool:
        return any(name in self.columns for name in names)

    def get_column(self, *names: str) -> np.ndarray:
        """Return the first of `names` that exists, or NaN if none does. Firmware versions rename columns."""
        column = next((self.columns[name] for name in names if name in self.columns), None)
        return np.full(len(self), np.nan) if column is None else np.asarray(column, float)

    def select_rows(self, index: np.ndarray) -> "Stream":
        return Stream(self.timestamps[index], {name: values[index] for name, values in self.columns.items()})

    def resample_to(self, fixes: "Stream", values: np.ndarray, is_angle: bool = False) -> np.ndarray | None:
        """Interpolate `values`, one per message of this stream, at the timestamps of `fixes`."""
        return resample_series(fixes.timestamps, self.timestamps, values, is_angle)

    def resample_angles_to(self, fixes: "Stream", angles: dict[str, np.ndarray]) -> dict[str, np.ndarray | None]:
        return {name: self.resample_to(fixes, values, is_angle=True) for name, values in angles.items()}


EMPTY_STREAM = Stream(np.empty(0), {})


def unpack_records(data: np.ndarray, offsets: np.ndarray, record_dtype: np.dtype) -> np.ndarray:
    """Return the records of `record_dtype` that begin at `offsets` in the byte array `data`."""
    return np.lib.stride_tricks.sliding_window_view(data, record_dtype.itemsize)[offsets].view(record_dtype)[:, 0]


def select_first_finite(*choices: np.ndarray | None) -> np.ndarray | None:
    """Return the first of `choices` that contains a finite value."""
    return next((choice for choice in choices if choice is not None and np.isfinite(choice).any()), None)


def mask_non_positive(values: np.ndarray) -> np.ndarray:
    """Replace `values` <= 0 by NaN. Autopilots write 0 or -1 for an unknown battery reading."""
    return np.where(values > 0, values, np.nan)


def select_positions(receiver: Stream, fused: Stream) -> Stream:
    """Return the `receiver` fixes, or the estimator's `fused` positions if only those have a high rate.

    Both streams have the columns `lat`, `lon` and `alt`. The receiver's `lat` is NaN without a fix, and the fused
    estimates at those times are dropped.
    """
    if len(fused) < 2:
        return receiver
    if not len(receiver):
        return fused
    period_s = np.median(np.diff(receiver.timestamps)) if len(receiver) > 1 else np.inf
    if period_s < 0.6 or np.median(np.diff(fused.timestamps)) > period_s / 2:
        return receiver
    has_fix = np.interp(fused.timestamps, receiver.timestamps, np.isfinite(receiver.get_column("lat"))) > 0
    fused = fused.select_rows(has_fix)
    if len(fused):
        is_outside = (receiver.timestamps < fused.timestamps[0]) | (receiver.timestamps > fused.timestamps[-1])
        receiver = receiver.select_rows(is_outside)
    timestamps = np.r_[fused.timestamps, receiver.timestamps]
    columns = {name: np.r_[fused.get_column(name), receiver.get_column(name)] for name in ("lat", "lon", "alt")}
    return Stream(timestamps, columns).select_rows(np.argsort(timestamps, kind="stable"))


def convert_gimbal_angles(angles: dict[str, np.ndarray | None], flags: np.ndarray, heading: np.ndarray | None) -> dict:
    """Return `angles` as a track's `gimbal_*` series, with yaw measured from north.

    MAVLink's gimbal yaw is relative to the vehicle's `heading`, unless `flags` indicate yaw lock or the earth frame.
    """
    series = {f"gimbal_{name}": values for name, values in angles.items()}
    flag_bits = int(np.nan_to_num(np.median(flags))) if len(flags) else 0
    is_relative = flag_bits & _VEHICLE_FRAME_FLAG or not flag_bits & (_YAW_LOCK_FLAG | _EARTH_FRAME_FLAG)
    if series["gimbal_yaw_deg"] is not None and is_relative:
        series["gimbal_yaw_deg"] = None if heading is None else (series["gimbal_yaw_deg"] + heading + 180) % 360 - 180
    return series


def convert_fov_to_focal_35mm(horizontal_fov_deg: np.ndarray) -> np.ndarray:
    return EQUIVALENT_SENSOR_WIDTH_MM / 2 / np.tan(np.radians(horizontal_fov_deg) / 2)


def correct_week_rollover(timestamp: datetime) -> datetime:
    """Add 1,024 weeks per missed GPS week rollover to a `timestamp` that predates drone logs."""
    while timestamp.year < 2009:
        timestamp += _WEEK_ROLLOVER
    return timestamp


def convert_gps_to_utc(gps_seconds: float) -> datetime:
    timestamp = correct_week_rollover(GPS_EPOCH + timedelta(seconds=gps_seconds))
    leap_seconds = next(count for since, count in _LEAP_SECONDS if timestamp.isoformat() >= since)
    return timestamp - timedelta(seconds=leap_seconds)


def estimate_clock_start(unix_s: np.ndarray, time_s: np.ndarray) -> datetime | None:
    """Return when the log clock `time_s` was 0, from its median offset to the plausible values of `unix_s`."""
    dated_indices = np.flatnonzero((unix_s > 6e8) & (unix_s < 5e9) & (abs(time_s) < 5e9))
    if not dated_indices.size:
        return None
    median_index = dated_indices[np.argsort((unix_s - time_s)[dated_indices])[len(dated_indices) // 2]]
    timestamp = correct_week_rollover(datetime.fromtimestamp(unix_s[median_index], UTC))
    return timestamp - timedelta(seconds=time_s[median_index])
