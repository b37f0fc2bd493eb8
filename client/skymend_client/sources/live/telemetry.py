"""Keep a vehicle's recent MAVLink telemetry, and look up the camera's pose at a recent time."""

import math
from collections import deque
from typing import Any

import cv2
import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.flight_logs.autopilot import convert_fov_to_focal_35mm
from skymend_client.geometry.camera import angles_to_rotation, rotation_to_angles
from skymend_client.geometry.geodesy import LocalFrame, wrap_degrees

_MAX_AGE_S = {"position": 1.5, "attitude": 1.5, "gimbal": 5.0, "focal_length": math.inf}
"""The age at which a sample of each channel is stale."""
_HISTORY_LENGTH = 400
_UNKNOWN_HEADING = 65535
_NED_TO_ENU = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
_CAMERA_TO_GIMBAL = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]])

_Sample = tuple[float, dict[str, float]]
"""The `time.monotonic` of arrival, and the values."""


class PoseHistory:
    """The recent poses of one vehicle. `handle_message` is a listener for its `VehicleConnection`."""

    def __init__(self) -> None:
        self.origin: LocalFrame | None = None
        self._system_id: int | None = None
        self._has_fix = True
        self._history: dict[str, deque[_Sample]] = {channel: deque(maxlen=_HISTORY_LENGTH) for channel in _MAX_AGE_S}
        self._gimbal_source: tuple[str, int, int] | None = None

    def get_reading(self, time_s: float) -> dict[str, float] | None:
        """Return the pose reading at `time_s` on the `time.monotonic` clock, or None without a recent fix."""
        fix = self._find_nearest_sample("position", time_s)
        if fix is None or not fix[1]:
            return None
        fix_time_s, position = fix
        reading = dict(position)
        for coordinate, velocity in (("east_m", "east_m_s"), ("north_m", "north_m_s"), ("height_m", "up_m_s")):
            reading[coordinate] += reading[velocity] * (time_s - fix_time_s)
        for channel in ("attitude", "gimbal", "focal_length"):
            if sample := self._find_nearest_sample(channel, time_s):
                reading |= sample[1]
        if reading.pop("is_yaw_relative", 0):
            reading["gimbal_yaw_deg"] = float(wrap_degrees(reading["gimbal_yaw_deg"] + reading["yaw_deg"]))
        return reading

    def _find_nearest_sample(self, channel: str, time_s: float) -> _Sample | None:
        nearest = min(list(self._history[channel]), key=lambda sample: abs(sample[0] - time_s), default=None)
        return nearest if nearest and abs(nearest[0] - time_s) <= _MAX_AGE_S[channel] else None

    def handle_message(self, message: Any, time_s: float) -> None:
        message_type = message.get_type()
        if message.get_srcSystem() != self._system_id:  # An autopilot's heartbeat has corrected the choice of vehicle.
            self._system_id = message.get_srcSystem()
            self.origin = None
            for samples in self._history.values():
                samples.clear()
        if message_type in ("GIMBAL_DEVICE_ATTITUDE_STATUS", "MOUNT_STATUS"):
            source = message_type, message.get_srcComponent(), getattr(message, "gimbal_device_id", 0)
            if source != self._gimbal_source:
                self._gimbal_source = source
                self._history["gimbal"].clear()
        if message_type == "GPS_RAW_INT":
            self._has_fix = message.fix_type >= mavlink.GPS_FIX_TYPE_3D_FIX
        elif message_type == "GLOBAL_POSITION_INT":
            self._history["position"].append((time_s, self._parse_position(message)))
        elif message_type == "ATTITUDE":
            attitude = {f"{axis}_deg": math.degrees(getattr(message, axis)) for axis in ("roll", "pitch", "yaw")}
            self._history["attitude"].append((time_s, attitude))
        elif message_type == "GIMBAL_DEVICE_ATTITUDE_STATUS" and 0.9 < math.hypot(*message.q) < 1.1:
            earth_flags = mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME | mavlink.GIMBAL_DEVICE_FLAGS_YAW_LOCK
            is_yaw_relative = bool(
                message.flags & mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME or not message.flags & earth_flags
            )
            rotation = _NED_TO_ENU @ _quaternion_to_rotation(*message.q) @ _CAMERA_TO_GIMBAL
            self._record_gimbal(time_s, rotation, is_yaw_relative)
        elif message_type == "MOUNT_STATUS":
            rotation = angles_to_rotation(message.pointing_c / 100, message.pointing_a / 100, message.pointing_b / 100)
            self._record_gimbal(time_s, rotation, is_yaw_relative=True)
        elif message_type == "CAMERA_FOV_STATUS" and 1 < message.hfov < 150:
            focal_35mm = float(convert_fov_to_focal_35mm(message.hfov))
            self._history["focal_length"].append((time_s, {"focal_length_35mm": focal_35mm}))

    def _record_gimbal(self, time_s: float, rotation: np.ndarray, is_yaw_relative: bool) -> None:
        """Record the gimbal's `rotation`. With `is_yaw_relative`, its yaw is from the airframe's and not from north."""
        names = "gimbal_yaw_deg", "gimbal_pitch_deg", "gimbal_roll_deg"
        angles = dict(zip(names, rotation_to_angles(rotation), strict=True))
        self._history["gimbal"].append((time_s, {**angles, "is_yaw_relative": is_yaw_relative}))

    def _parse_position(self, message: Any) -> dict[str, float]:
        """Return the position, velocity and heading of a GLOBAL_POSITION_INT, or an empty dict without a fix."""
        lat = message.lat / 1e7
        lon = message.lon / 1e7
        if not self._has_fix or abs(lat) + abs(lon) < 0.02 or abs(lat) > 90:
            return {}
        self.origin = self.origin or LocalFrame(lat, lon)
        east_m, north_m = self.origin.to_metres(lat, lon).tolist()
        return {
            "east_m": east_m,
            "north_m": north_m,
            "height_m": message.relative_alt / 1000,
            "east_m_s": message.vy / 100,
            "north_m_s": message.vx / 100,
            "up_m_s": -message.vz / 100,
            "yaw_deg": math.nan if message.hdg == _UNKNOWN_HEADING else message.hdg / 100,
        }


def _quaternion_to_rotation(w: float, x: float, y: float, z: float) -> np.ndarray:
    vector_norm = math.hypot(x, y, z)
    return cv2.Rodrigues(np.array([x, y, z]) * 2 * math.atan2(vector_norm, w) / (vector_norm or 1))[0]
