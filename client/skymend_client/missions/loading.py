"""Read a QGroundControl plan or a WPL 110 file into MAVLink mission items."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skymend_client.flight_logs.text_lines import decode_normalized_text
from skymend_client.missions.mavlink import Command, Frame, MissionItem
from skymend_common.utils.errors import InputError

_MAX_FILE_MB = 50
_MAX_ITEM_COUNT = 65_534


@dataclass(frozen=True)
class MissionFile:
    items: list[MissionItem]
    """Without home. The target of a DO_JUMP counts these from 1."""
    fence_items: list[MissionItem]
    home: tuple[float, float, float]
    """Latitude, longitude, and the altitude above sea level or 0."""


def load_mission_file(path: Path) -> MissionFile:
    """Read `path`, or `mission.plan` if it is a directory."""
    path = path / "mission.plan" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} does not exist: give a .plan or .waypoints file", code="mission_not_found")
    if (size_mb := path.stat().st_size / 1e6) > _MAX_FILE_MB:
        raise InputError(f"{path} may be {_MAX_FILE_MB} MB at most, got {size_mb:.0f} MB", code="mission_too_large")
    text = decode_normalized_text(path.read_bytes()).strip()
    try:
        if not text:
            raise ValueError("it is empty")
        mission = _parse_wpl(text) if text.startswith("QGC WPL") else _parse_plan(json.loads(text))
        _validate_mission(mission)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not a mission that can be uploaded ({cause}): give a .plan or .waypoints file",
            code="mission_file_invalid",
        ) from None
    return mission


def _build_item(command: Any, frame: Any, values: list[Any]) -> MissionItem:
    if len(values) != 7:
        raise ValueError(f"an item must have 7 parameters, got {len(values)}")
    numbers = [None if value is None or math.isnan(float(value)) else float(value) for value in values]
    lat, lon, height_m = (number or 0.0 for number in numbers[4:])
    return MissionItem(int(command), int(frame), tuple(numbers[:4]), (lat, lon, height_m))


def _parse_wpl(text: str) -> MissionFile:
    rows = [line.split() for line in text.splitlines()[1:] if line.strip() and not line.startswith("#")]
    if [(int(row[0]), len(row)) for row in rows] != [(number, 12) for number in range(len(rows))]:
        raise ValueError("its rows must be numbered from 0, and have 12 columns")
    home, *items = (_build_item(row[3], row[2], row[4:11]) for row in rows)
    return MissionFile(items, [], home.position)


def _parse_plan(plan: dict[str, Any]) -> MissionFile:
    entries = []
    for entry in plan["mission"]["items"]:
        if entry["type"] == "SimpleItem":
            entries.append(entry)
        elif "TransectStyleComplexItem" in entry:  # A survey or a corridor scan stores its generated items.
            entries += entry["TransectStyleComplexItem"]["Items"]
        else:
            raise ValueError(f"only QGroundControl can expand its {entry.get('complexItemType')} item")
    numbers_by_id = {entry.get("doJumpId"): number for number, entry in enumerate(entries, 1)}
    items = [
        _build_item(entry["command"], entry["frame"], entry["params"] + entry.get("coordinate", []))
        for entry in entries
    ]
    items = [
        replace(item, params=(numbers_by_id[item.params[0]], *item.params[1:]))
        if item.command == Command.JUMP
        else item
        for item in items
    ]
    fence_items = []
    for polygon in plan.get("geoFence", {}).get("polygons", ()):
        command = Command.FENCE_INCLUSION_VERTEX if polygon["inclusion"] else Command.FENCE_EXCLUSION_VERTEX
        vertices = polygon["polygon"]
        fence_items += [_build_item(command, Frame.SEA_LEVEL, [len(vertices), 0, 0, 0, *v[:2], 0]) for v in vertices]
    for circle in plan.get("geoFence", {}).get("circles", ()):
        command = Command.FENCE_INCLUSION_CIRCLE if circle["inclusion"] else Command.FENCE_EXCLUSION_CIRCLE
        values = [circle["circle"]["radius"], 0, 0, 0, *circle["circle"]["center"][:2], 0]
        fence_items.append(_build_item(command, Frame.SEA_LEVEL, values))
    lat, lon, altitude_m = (float(value or 0) for value in plan["mission"]["plannedHomePosition"])
    return MissionFile(items, fence_items, (lat, lon, altitude_m))


def _validate_mission(mission: MissionFile) -> None:
    if not 0 < len(mission.items) <= _MAX_ITEM_COUNT:
        raise ValueError(f"it must have 1 to {_MAX_ITEM_COUNT} items, got {len(mission.items)}")
    home = MissionItem(Command.WAYPOINT, Frame.SEA_LEVEL, position=mission.home)
    for number, item in enumerate([home, *mission.items, *mission.fence_items]):
        lat, lon, _ = item.position
        is_in_range = all(abs(value or 0) < 2**31 for value in (*item.params, *item.position))
        is_on_earth = item.frame == Frame.NO_POSITION or (abs(lat) <= 90 and abs(lon) <= 180)
        is_jump_valid = item.command != Command.JUMP or 1 <= (item.params[0] or 0) <= len(mission.items)
        if not (is_in_range and is_on_earth and is_jump_valid and 0 <= item.command < 2**16 and 0 <= item.frame < 256):
            raise ValueError(f"item {number} has a value that is out of range")
