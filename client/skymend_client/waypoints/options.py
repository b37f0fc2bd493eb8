"""The options of the route planner."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from skymend_client.flight_logs.track import MAX_LEGAL_HEIGHT_M, Autopilot
from skymend_client.missions.mission import Target
from skymend_common.utils.errors import InputError

Method = Literal["autoencoder", "dense", "kmeans", "vote", "all"]
MAX_TARGETS = 1000
_RANGES = {
    "cell_m": ("--cell", 0.5, 100),
    "tolerance_m": ("--tolerance", 0.1, 20),
    "height_m": ("--height", 2, 1500),
    "max_height_m": ("--max-height", 2, 10_000),
    "speed_m_s": ("--speed", 0.5, 30),
    "reach_m": ("--reach", 0, 10_000),
    "drones": ("--drones", 1, 50),
    "charge_percent": ("--charge", 1, 100),
    "reserve_percent": ("--reserve", 0, 90),
    "endurance_min": ("--endurance", 0.5, 1440),
    "max_items": ("--max-items", 8, 65_535),
    "dense_steps": ("--steps", 1, 10**6),
    "seed": ("--seed", 0, 2**32),
}
"""The command-line option, minimum and maximum of each numeric field."""


@dataclass(frozen=True)
class PlanOptions:
    """Options for planning a route and its missions. An invalid value raises `InputError`."""

    method: Method = "autoencoder"
    """How candidate waypoints are selected. `all` keeps everything that was flown."""
    cell_m: float = 5.0
    """The GPS error range, which is also the side length of a grid cell."""
    tolerance_m: float | None = None
    """The maximum deviation of the mission from the route. By default 2 m, and less between close lanes."""
    height_m: float | None = None
    """The minimum height above take-off. Where the logs are higher, the mission is too."""
    speed_m_s: float | None = None
    via: tuple[tuple[float, float], ...] = ()
    """Latitudes and longitudes to connect in this order, instead of flying the common route."""
    targets: tuple[Target, ...] = ()
    """Positions to visit in a short tour, instead of flying the common route."""
    reach_m: float | None = None
    """The maximum distance of a target from a flown point. By default 1.5 times the height, and at least 20 m."""
    no_fly: tuple[tuple[tuple[float, float], ...], ...] = ()
    """Polygons, as latitude and longitude."""
    land_at_end: bool = False
    drones: int = 1
    charge_percent: float = 100.0
    reserve_percent: float = 20.0
    """The charge that must remain after the return."""
    endurance_min: float | None = None
    """The flight time from a full battery to an empty one. By default it is estimated from the logs."""
    max_items: int | None = None
    """Overrides the item limit of every mission format."""
    dense_steps: int = 300
    seed: int = 0
    max_height_m: float = MAX_LEGAL_HEIGHT_M
    """The height above take-off that neither `height_m` nor the separation of `drones` may exceed."""
    autopilot: Autopilot | None = None
    """The autopilot that the `.plan` files are for. By default the one that wrote the logs, or else PX4."""

    def __post_init__(self) -> None:
        # Imported here, so that commands which only read logs do not load pydantic.
        from skymend_client.utils.validation import validate_range

        for name, (option, minimum, maximum) in _RANGES.items():
            validate_range(option, getattr(self, name), ge=minimum, le=maximum)
        if self.method not in get_args(Method):
            raise InputError(
                f"--method must be one of {', '.join(get_args(Method))}, got {self.method}", code="plan_method_unknown"
            )
        if self.autopilot not in (None, *get_args(Autopilot)):
            raise InputError(
                f"--autopilot must be one of {', '.join(get_args(Autopilot))}, got {self.autopilot}",
                code="plan_autopilot_unknown",
            )
        if self.reserve_percent >= self.charge_percent:
            raise InputError(
                f"--reserve must be less than --charge ({self.charge_percent:g}), got {self.reserve_percent:g}. "
                "Lower the reserve, or charge the battery",
                code="plan_reserve_exceeds_charge",
            )
        if self.via and self.targets:
            raise InputError(
                "--via fixes an order and a tour chooses one. Pass either --via or targets",
                code="plan_via_with_targets",
            )
        if self.land_at_end and (self.via or self.targets):
            raise InputError(
                "--land-at-end applies only to the common route, at whose end the logs landed. Omit it",
                code="plan_landing_with_targets",
            )
        if (target_count := len(self.targets) + len(self.via)) > MAX_TARGETS:
            raise InputError(
                f"a route may have {MAX_TARGETS} targets at most, got {target_count}. "
                "Select fewer, for example with --min-grade",
                code="plan_too_many_targets",
            )
        for lat, lon in (*self.via, *((target.lat, target.lon) for target in self.targets)):
            if not (abs(lat) <= 90 and math.isfinite(lon) and abs(lon) <= 180):
                raise InputError(
                    f"{lat:g},{lon:g} is not a valid position. Give the latitude first, in decimal degrees",
                    code="plan_position_invalid",
                )
