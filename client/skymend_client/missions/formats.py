"""The mission file formats, with the limits of the autopilot or app that loads each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from skymend_client.missions import dji, geographic, mavlink
from skymend_client.missions.mission import Mission

ItemCounter = Callable[[Mission], int]


def count_items(mission: Mission) -> int:
    """Return the number of MAVLink mission items of `mission`."""
    return len(mavlink.build_mission_items(mission))


def _count_waypoints(mission: Mission) -> int:
    return len(mission.waypoints)


@dataclass(frozen=True)
class MissionFormat:
    suffix: str
    application: str
    serialize: Callable[[Mission], str | bytes]
    default_item_limit: int = 500
    item_counter: ItemCounter = count_items
    needs_take_off_heights: bool = False
    max_speed_m_s: float = math.inf
    max_item_limit: float = math.inf
    """The cap on `--max-items`. No version of the application accepts more."""


# The GIS formats use the default limits, so that they show the same sorties as the .plan files.
MISSION_FORMATS = (
    MissionFormat(".plan", "QGroundControl", mavlink.serialize_plan),
    MissionFormat(".waypoints", "Mission Planner, MAVProxy", mavlink.serialize_wpl, default_item_limit=649),
    MissionFormat(
        ".kmz",
        "DJI Pilot 2",
        dji.serialize_wpml,
        default_item_limit=98,
        item_counter=_count_waypoints,
        needs_take_off_heights=True,
        max_speed_m_s=dji.MAX_SPEED_M_S,
    ),
    MissionFormat(
        ".litchi.csv",
        "Litchi",
        dji.serialize_litchi,
        default_item_limit=98,
        item_counter=_count_waypoints,
        needs_take_off_heights=True,
        max_speed_m_s=dji.MAX_SPEED_M_S,
        max_item_limit=99,
    ),
    MissionFormat(".gpx", "GPS tools", geographic.serialize_gpx),
    MissionFormat(".kml", "Google Earth", geographic.serialize_kml),
    MissionFormat(".geojson", "QGIS", geographic.serialize_geojson),
)
