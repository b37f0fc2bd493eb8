"""A mission, independent of any ground station's file format."""

import math
from dataclasses import dataclass
from typing import Literal

from skymend_client.flight_logs.track import Autopilot
from skymend_client.geometry.geodesy import LocalFrame

TARGET_HOLD_S = 3.0
"""Hover time at a target before its image is taken."""
CAPTURE_HOLD_S = 2.0
"""Hover time after the trigger, in which the camera focuses and exposes."""


@dataclass(frozen=True)
class Target:
    """A position on the ground to visit and photograph."""

    name: str
    lat: float
    lon: float


@dataclass(frozen=True)
class Waypoint:
    lat: float
    lon: float
    height_m: float
    targets: tuple[Target, ...] = ()

    def compute_camera_angles(self, target: "Target | Waypoint") -> tuple[float, float]:
        """Return the heading and gimbal pitch in degrees that centre `target`, assumed to be at take-off level."""
        east, north = LocalFrame(self.lat, self.lon).to_metres(target.lat, target.lon)
        return math.degrees(math.atan2(east, north)), -math.degrees(math.atan2(self.height_m, math.hypot(east, north)))


@dataclass(frozen=True)
class Mission:
    """Take off, climb to the first waypoint, which is above home, fly the other waypoints, and land."""

    name: str
    waypoints: tuple[Waypoint, ...]
    speed_m_s: float
    heights_above: Literal["take-off", "sea level"] = "take-off"
    home_altitude_m: float | None = None
    """Above sea level."""
    lands_at_end: bool = False
    """The drone lands under the last waypoint. Otherwise that waypoint is above home."""
    no_fly: tuple[tuple[tuple[float, float], ...], ...] = ()
    """Polygons, as latitude and longitude."""
    autopilot: Autopilot = "px4"
    max_item_count: int = 500
    """Laps are written out, unless that takes more MAVLink items than this."""

    def get_altitude_m(self, waypoint: Waypoint) -> float | None:
        """Return the altitude of `waypoint` above sea level, or None if it is unknown."""
        if self.heights_above == "sea level":
            return waypoint.height_m
        return None if self.home_altitude_m is None else self.home_altitude_m + waypoint.height_m
