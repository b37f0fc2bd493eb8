"""Missions for PX4 and ArduPilot: QGroundControl's plan, and the WPL 110 text that Mission Planner uses."""

import json
from dataclasses import dataclass, replace
from enum import IntEnum

from skymend_client.flight_logs.track import MAVLINK_AUTOPILOT_IDS, Autopilot
from skymend_client.missions.mission import CAPTURE_HOLD_S, TARGET_HOLD_S, Mission

_ROI_MODE_LOCATION = 3


class Command(IntEnum):
    WAYPOINT = 16
    RETURN_TO_LAUNCH = 20
    LAND = 21
    TAKEOFF = 22
    JUMP = 177
    CHANGE_SPEED = 178
    SET_ROI_LOCATION = 195
    SET_ROI_NONE = 197
    SET_ROI = 201
    DIGICAM_CONTROL = 203
    IMAGE_START_CAPTURE = 2000
    FENCE_INCLUSION_VERTEX = 5001
    FENCE_EXCLUSION_VERTEX = 5002
    FENCE_INCLUSION_CIRCLE = 5003
    FENCE_EXCLUSION_CIRCLE = 5004


class Frame(IntEnum):
    SEA_LEVEL = 0
    NO_POSITION = 2
    ABOVE_HOME = 3


@dataclass(frozen=True)
class MissionItem:
    command: int
    frame: int = Frame.NO_POSITION
    params: tuple[float | None, ...] = (0, 0, 0, 0)
    """A heading of None lets the autopilot choose it."""
    position: tuple[float, float, float] = (0, 0, 0)
    """Latitude, longitude, and height in `frame`."""


def build_mission_items(mission: Mission) -> list[MissionItem]:
    """Return the items of `mission` for its autopilot. Ground stations number them from 1, after home."""
    frame = Frame.ABOVE_HOME if mission.heights_above == "take-off" else Frame.SEA_LEVEL
    speed_item = MissionItem(Command.CHANGE_SPEED, params=(1, round(mission.speed_m_s, 1), -1, 0))
    items = []
    for index, waypoint in enumerate(mission.waypoints):
        position = (round(waypoint.lat, 8), round(waypoint.lon, 8), round(waypoint.height_m, 2))
        if index == 0:  # ArduCopter climbs where it stands and discards this position, so a waypoint repeats it.
            items += [MissionItem(Command.TAKEOFF, frame, (0, 0, 0, None), position), speed_item]
        if not waypoint.targets:
            items.append(MissionItem(Command.WAYPOINT, frame, (0, 0, 0, None), position))
        for target in waypoint.targets:
            # The camera turns during the approach. Both autopilots start the next leg as they trigger the camera.
            items += [
                MissionItem(Command.SET_ROI_LOCATION, Frame.ABOVE_HOME, position=(target.lat, target.lon, 0)),
                MissionItem(Command.WAYPOINT, frame, (TARGET_HOLD_S, 0, 0, None), position),
                MissionItem(Command.IMAGE_START_CAPTURE, params=(0, 0, 1, 0)),
                MissionItem(Command.WAYPOINT, frame, (CAPTURE_HOLD_S, 0, 0, None), position),
            ]
        if waypoint.targets:
            items.append(MissionItem(Command.SET_ROI_NONE))
    if mission.lands_at_end:
        items.append(MissionItem(Command.LAND, Frame.ABOVE_HOME, (0, 0, 0, None), (*position[:2], 0)))
    else:
        items.append(MissionItem(Command.RETURN_TO_LAUNCH))
    if len(items) > mission.max_item_count:
        items = _compress_laps(items, speed_item)
    return [translate_item(item, mission.autopilot) for item in items]


def translate_item(item: MissionItem, autopilot: Autopilot) -> MissionItem:
    """Return the equivalent of `item` that `autopilot` executes.

    ArduPilot rejects commands 195 and 197 before 4.6, and 2000 in older releases. PX4 ignores the position of 201.
    """
    has_position = any(item.position[:2])
    if autopilot == "px4":
        if item.command == Command.SET_ROI and has_position:
            return MissionItem(Command.SET_ROI_LOCATION, item.frame, position=item.position)
        if item.command == Command.SET_ROI and not item.params[0]:
            return MissionItem(Command.SET_ROI_NONE)
        if item.command == Command.DIGICAM_CONTROL and item.position[0] == 1:
            return MissionItem(Command.IMAGE_START_CAPTURE, params=(0, 0, 1, 0))
        return item
    if item.command == Command.SET_ROI_LOCATION:
        return MissionItem(Command.SET_ROI, item.frame, (_ROI_MODE_LOCATION, 0, 0, 0), item.position)
    if item.command == Command.SET_ROI_NONE:
        return MissionItem(Command.SET_ROI, Frame.ABOVE_HOME)
    if item.command == Command.IMAGE_START_CAPTURE and item.params[2] == 1:
        return MissionItem(Command.DIGICAM_CONTROL, position=(1, 0, 0))  # The fifth parameter is the trigger.
    return replace(item, params=tuple(value or 0 for value in item.params))


def expand_jumps(items: list[MissionItem]) -> list[int]:
    """Return the indices of `items` in the order of their execution, without the DO_JUMP items."""
    indices: list[int] = []
    for index, item in enumerate(items):
        if item.command == Command.JUMP:
            indices += list(range(int(item.params[0] or 0) - 1, index)) * int(item.params[1] or 0)
        else:
            indices.append(index)
    return indices


def _compress_laps(items: list[MissionItem], speed_item: MissionItem) -> list[MissionItem]:
    """Replace three or more identical laps in `items` by `speed_item`, one lap and a DO_JUMP.

    MAVSDK sends the jump's 1-based target unchanged to PX4, which counts from 0. The target is therefore `speed_item`,
    which has no effect, and both readings continue at the lap's first waypoint.
    """
    last_indices: dict[MissionItem, int] = {}
    for lap_end, item in enumerate(items):
        lap_start = last_indices.get(item, lap_end)
        last_indices[item] = lap_end
        if item.command != Command.WAYPOINT or (lap_size := lap_end - lap_start) < 2:
            continue
        lap = items[lap_start:lap_end]
        lap_count = 1
        while items[lap_start + lap_count * lap_size : lap_end + lap_count * lap_size] == lap:
            lap_count += 1
        if lap_count > 2:
            jump = MissionItem(Command.JUMP, params=(lap_start + 1, lap_count - 1, 0, 0))
            return [*items[:lap_start], speed_item, *lap, jump, *items[lap_start + lap_count * lap_size :]]
    return items


def serialize_plan(mission: Mission) -> str:
    def build_simple_item(number: int, item: MissionItem) -> dict[str, object]:
        entry = {"type": "SimpleItem", "autoContinue": True, "doJumpId": number, "command": item.command}
        entry |= {"frame": item.frame, "params": [*item.params, *item.position]}
        if item.frame != Frame.NO_POSITION:
            mode = 1 if item.frame == Frame.ABOVE_HOME else 2
            entry |= {"Altitude": item.position[2], "AltitudeMode": mode, "AMSLAltAboveTerrain": None}
        return entry

    fences = [{"inclusion": False, "polygon": polygon, "version": 1} for polygon in mission.no_fly]
    plan = {
        "fileType": "Plan",
        "version": 1,
        "groundStation": "QGroundControl",
        "mission": {
            "version": 2,
            "firmwareType": MAVLINK_AUTOPILOT_IDS[mission.autopilot],
            "vehicleType": 2,
            "globalPlanAltitudeMode": 1 if mission.heights_above == "take-off" else 0,
            "cruiseSpeed": round(mission.speed_m_s, 1),
            "hoverSpeed": round(mission.speed_m_s, 1),
            "plannedHomePosition": _get_home_position(mission),
            "items": [build_simple_item(number, item) for number, item in enumerate(build_mission_items(mission), 1)],
        },
        "geoFence": {"version": 2, "circles": [], "polygons": fences},
        "rallyPoints": {"version": 2, "points": []},
    }
    return json.dumps(plan, indent=2) + "\n"


def serialize_wpl(mission: Mission) -> str:
    """Return `mission` for ArduPilot, whose ground stations use this format."""
    mission = replace(mission, autopilot="ardupilot")
    home = MissionItem(
        Command.WAYPOINT, Frame.SEA_LEVEL, position=_get_home_position(mission)
    )  # The autopilot overwrites row 0.
    rows = ["QGC WPL 110"]
    for number, item in enumerate([home, *build_mission_items(mission)]):
        numbers = [f"{value or 0:.8f}" for value in (*item.params, *item.position)]
        rows.append("\t".join(map(str, (number, int(number == 0), item.frame, item.command, *numbers, 1))))
    return "\n".join(rows) + "\n"


def _get_home_position(mission: Mission) -> tuple[float, float, float]:
    first = mission.waypoints[0]
    return round(first.lat, 8), round(first.lon, 8), round(mission.home_altitude_m or 0, 2)
