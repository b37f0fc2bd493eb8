"""Build cameras from the readings of a log, a geotag or an autopilot, with a warning for every assumed value."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from skymend_client.flight_logs.track import Track
from skymend_client.geometry.camera import (
    DEFAULT_FOCAL_35MM,
    Camera,
    PoseAccuracy,
    angles_to_rotation,
    compute_focal_px,
    rotation_to_angles,
)
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.homography import Size
from skymend_client.geometry.surface import Surface
from skymend_client.sources.frame import Rig

POSE_SERIES = (
    "height_m",
    "roll_deg",
    "pitch_deg",
    "yaw_deg",
    "gimbal_roll_deg",
    "gimbal_pitch_deg",
    "gimbal_yaw_deg",
    "focal_length_35mm",
    "digital_zoom",
)
"""The series of a `Track` that determine a pose."""
PoseReading = Mapping[str, float]
"""Values by the names in `POSE_SERIES`, with `east_m`, `north_m` and optionally their error `rounding_m`."""

NO_HEADING_WARNING = "The heading is not known, so north is assumed: position_uncertainty_m allows for any heading."
NO_PITCH_WARNING = "The camera's pitch is not known, so it is assumed to point straight down. Set it with --pitch."
NO_FOCAL_WARNING = (
    f"The focal length is not known, so {DEFAULT_FOCAL_35MM:g} mm is assumed. Set it with --focal-length."
)
NO_HEIGHT_WARNING = "Frames without a height above the ground get no position. Set one with --height."


@dataclass(frozen=True)
class TelemetryConfig:
    """The standard errors of incomplete telemetry, and the interpolation of fixes. No tuning set is recorded."""

    assumed_pitch_error_deg: float = 5.0
    assumed_heading_error_deg: float = 81.0
    airframe_heading_error_deg: float = 5.0
    """Of the airframe's yaw as a substitute for the gimbal's."""
    assumed_focal_scale_error: float = 0.15
    rounded_position_error_m: float = 3.2
    """Of coordinates with four decimals."""
    max_fix_repeat_s: float = 1.2
    """A position that repeats for longer is a hover, and not a stale fix."""


_CONFIG = TelemetryConfig()


def build_camera(
    reading: PoseReading, size: Size, rig: Rig, surface: Surface, warn: Callable[[str], None]
) -> Camera | None:
    """Return the camera of a frame of `size`, or None if it has no height, is on the ground or faces the horizon.

    The values that `rig` sets override those of `reading`. `warn` receives a message for each missing value.
    """
    values = {name: value for name, value in reading.items() if math.isfinite(value)}
    height_m = values.get("height_m") if rig.height_m is None else rig.height_m
    if height_m is None:
        warn(NO_HEIGHT_WARNING)
        return None
    pitch_deg = values.get("gimbal_pitch_deg") if rig.pitch_deg is None else rig.pitch_deg
    yaw_deg = values.get("gimbal_yaw_deg", values.get("yaw_deg"))
    focal_35mm = rig.focal_35mm or values.get("focal_length_35mm", 0) * (values.get("digital_zoom") or 1)
    attitude = yaw_deg or 0.0, -90.0 if pitch_deg is None else pitch_deg, values.get("gimbal_roll_deg", 0.0)
    if rig.fixed:
        airframe = angles_to_rotation(values.get("yaw_deg", 0), values.get("pitch_deg", 0), values.get("roll_deg", 0))
        attitude = rotation_to_angles(airframe @ angles_to_rotation(0, 0, 0).T @ angles_to_rotation(0, attitude[1], 0))
    default = PoseAccuracy()
    heading_error_deg = default.heading_deg if "gimbal_yaw_deg" in values else _CONFIG.airframe_heading_error_deg
    accuracy = PoseAccuracy(
        position_m=math.hypot(default.position_m, values.get("rounding_m", 0)),
        tilt_deg=_CONFIG.assumed_pitch_error_deg if pitch_deg is None else default.tilt_deg,
        heading_deg=_CONFIG.assumed_heading_error_deg if yaw_deg is None else heading_error_deg,
        scale=default.scale if focal_35mm else _CONFIG.assumed_focal_scale_error,
    )
    position_m = values["east_m"], values["north_m"], height_m
    focal_px = compute_focal_px(focal_35mm or DEFAULT_FOCAL_35MM, size)
    camera = Camera(position_m, *attitude, focal_px, size, accuracy, surface)
    if not camera.sees_ground:
        warn("Frames that face the horizon, or were taken on the ground, get no position.")
        return None
    if yaw_deg is None:
        warn(NO_HEADING_WARNING)
    if pitch_deg is None:
        warn(NO_PITCH_WARNING)
    if not focal_35mm:
        warn(NO_FOCAL_WARNING)
    return camera


class PoseTimeline:
    """Interpolates a track's readings at any time on its clock, with positions in metres from `origin`."""

    def __init__(self, track: Track, origin: LocalFrame) -> None:
        assert track.time_s is not None
        self.time_s = time_s = track.time_s
        self.step_s = float(np.median(np.diff(time_s))) if len(time_s) > 1 else 1.0
        self._max_gap_s = 2.5 * self.step_s + (0.1 if track.is_video_time else 2)
        self.series: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name in POSE_SERIES:
            if (values := getattr(track, name)) is not None:
                self.set_series(name, time_s, values)
        is_rounded = (
            np.allclose(track.lat * 1e4, np.round(track.lat * 1e4), rtol=0, atol=1e-6) and np.ptp(track.lat) > 0
        )
        self.set_series("rounding_m", time_s[:1], np.array([_CONFIG.rounded_position_error_m if is_rounded else 0.0]))

        # Subtitles repeat a fix until the next arrives. Dropping the repeats turns that step function into a line.
        positions = origin.to_metres(track.lat, track.lon)
        is_new_fix = np.r_[True, np.diff(positions, axis=0).any(axis=1)]
        fix_age_s = time_s - time_s[is_new_fix][np.cumsum(is_new_fix) - 1]
        self._is_part_end = (
            np.zeros(len(time_s), bool) if track.part is None else np.r_[np.diff(track.part) != 0, False]
        )
        is_knot = is_new_fix | (fix_age_s > _CONFIG.max_fix_repeat_s) | self._is_part_end
        knots_s = time_s[is_knot]
        positions = positions[is_knot]
        if len(knots_s) > 1 and knots_s[1] > knots_s[0] and knots_s[-1] > knots_s[-2]:
            # Extrapolate linearly to the frames before the first fix and after the last.
            margin_s = self.step_s + _CONFIG.max_fix_repeat_s
            first = positions[0] - (positions[1] - positions[0]) / (knots_s[1] - knots_s[0]) * margin_s
            last = positions[-1] + (positions[-1] - positions[-2]) / (knots_s[-1] - knots_s[-2]) * margin_s
            knots_s = np.r_[knots_s[0] - margin_s, knots_s, knots_s[-1] + margin_s]
            positions = np.vstack([first, positions, last])
        self.set_series("east_m", knots_s, positions[:, 0])
        self.set_series("north_m", knots_s, positions[:, 1])

    def set_series(self, name: str, time_s: np.ndarray, values: np.ndarray) -> None:
        """Store the finite `values` under `name`, if there are any. Angles are unwrapped."""
        if (is_finite := np.isfinite(values)).any():
            values = values[is_finite]
            self.series[name] = time_s[is_finite], np.unwrap(values, period=360) if name.endswith("_deg") else values

    def interpolate_series(self, name: str, time_s: np.ndarray) -> np.ndarray:
        return np.interp(time_s, *self.series[name])

    def interpolate_positions(self, time_s: np.ndarray) -> np.ndarray:
        """Return east + i north, in metres."""
        return self.interpolate_series("east_m", time_s) + 1j * self.interpolate_series("north_m", time_s)

    def get_reading(self, time_s: float) -> PoseReading | None:
        """Return the reading at `time_s`, or None outside the log and in its gaps."""
        next_index = int(np.searchsorted(self.time_s, time_s))
        neighbours_s = self.time_s[max(0, next_index - 1) : next_index + 1]
        if len(neighbours_s) == 2 and neighbours_s[1] - neighbours_s[0] <= self._max_gap_s:
            has_fix = True
            if self._is_part_end[next_index - 1] and time_s < neighbours_s[1] - 0.005:
                time_s = neighbours_s[0]  # Joined clips cut from one position to another.
        else:
            tolerance_s = (min(self.step_s, 1.0) if len(neighbours_s) == 1 else 0) + 0.005
            has_fix = np.abs(neighbours_s - time_s).min() <= tolerance_s
        return {name: float(np.interp(time_s, *series)) for name, series in self.series.items()} if has_fix else None
