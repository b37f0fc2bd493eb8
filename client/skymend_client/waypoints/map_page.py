"""The page that shows a plan. Missions are drawn from their MAVLink items, so it shows what the drone will fly."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.flight_logs.flights import find_runs
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.mavlink import Command, MissionItem, build_mission_items, expand_jumps
from skymend_client.missions.mission import Mission
from skymend_client.waypoints.levels import compute_height_offset_m
from skymend_client.waypoints.lines import project_onto_segments
from skymend_client.waypoints.planner import Plan
from skymend_client.waypoints.site import get_short_name
from skymend_client.waypoints.zones import Zones
from skymend_common.web.rendering import render_template

_MIN_ARROW_LEG_FRACTION = 0.06
"""Of the mission's extent. An arrow on a shorter leg would hide its waypoints."""
_SAME_PATH_M = 2.5
_ITEM_DESCRIPTIONS: dict[int, str] = {
    Command.TAKEOFF: "Take off",
    Command.WAYPOINT: "Waypoint",
    Command.CHANGE_SPEED: "Set the speed to {1:g} m/s",
    Command.JUMP: "Repeat from item {0:g}, {1:g} more times",
    Command.SET_ROI_LOCATION: "Aim the camera",
    Command.SET_ROI: "Aim the camera",
    Command.SET_ROI_NONE: "Stop aiming the camera",
    Command.IMAGE_START_CAPTURE: "Take a photo",
    Command.DIGICAM_CONTROL: "Take a photo",
    Command.RETURN_TO_LAUNCH: "Return to launch",
    Command.LAND: "Land",
}


def list_flight_lines(plan: Plan) -> list[tuple[str, np.ndarray]]:
    """Return the name and points of each flight, with its logged heights in the missions' height reference."""
    lines = []
    for flight in plan.site.flights:
        offset_m = compute_height_offset_m(flight, plan.analysis.home_flight) - plan.site.height_margin_m
        lines.append((get_short_name(flight.track), flight.points + np.array([0, 0, offset_m * flight.has_heights])))
    return lines


def list_outlier_segments(plan: Plan) -> list[tuple[str, np.ndarray]]:
    return [
        (name, points[max(0, start - 1) : end + 1])
        for (name, points), outlier_mask in zip(list_flight_lines(plan), plan.analysis.outlier_masks, strict=True)
        for start, end in find_runs(outlier_mask)
    ]


def render_map_page(plan: Plan, summary: dict[str, Any]) -> str:
    frame = plan.site.frame
    missions = [sortie.mission for sortie in plan.main_sorties]
    # Heights that are derived from --height were never flown.
    has_logged_heights = [
        flight.has_heights and (flight.is_above_take_off or plan.site.heights_above == "sea level")
        for flight in plan.site.flights
    ]
    fence = missions[0].no_fly
    data = {
        "flights": [
            {"name": name, "points": _round_points(points), "heights": has_heights}
            for (name, points), has_heights in zip(list_flight_lines(plan), has_logged_heights, strict=True)
        ],
        "rejected": [{"name": name, "points": _round_points(points)} for name, points in list_outlier_segments(plan)],
        "candidates": _round_points(plan.candidates),
        "route": _round_points(plan.route),
        "missions": [_describe_mission(mission, frame) for mission in missions],
        "ground_points": _list_ground_points(missions, frame),
        "targets": [
            {"name": target.name, "point": _round_points(frame.to_metres(target.lat, target.lon))}
            for target in plan.options.targets
        ],
        "zones": _project_polygons(plan.options.no_fly, frame),
        "fence": _project_polygons(fence if fence != plan.options.no_fly else (), frame),
    }
    downloads = [
        (mission_format.application, [sortie.mission.name + mission_format.suffix for sortie in sorties])
        for mission_format, sorties in plan.sorties.items()
    ]
    item_rows = {mission.name: list(map(_describe_item, build_mission_items(mission))) for mission in missions}
    template_path = Path(__file__).with_name("page") / "map.html"
    return render_template(
        template_path,
        summary=summary,
        data=data,
        downloads=downloads,
        item_rows=item_rows,
        autopilot=missions[0].autopilot,
    )


def _round_points(points: np.ndarray) -> list:
    return points.round(1).tolist()


def _project_polygons(polygons: Zones, frame: LocalFrame) -> list:
    return [_round_points(frame.to_metres(*np.transpose(polygon))) for polygon in polygons]


def _describe_mission(mission: Mission, frame: LocalFrame) -> dict[str, Any]:
    items = build_mission_items(mission)
    points_by_index = {
        index: (*_round_points(frame.to_metres(*item.position[:2])), round(item.position[2], 1))
        for index, item in enumerate(items)
        if item.command in (Command.TAKEOFF, Command.WAYPOINT)
    }
    numbers_by_point = defaultdict(list)
    for index, point in points_by_index.items():
        numbers_by_point[point].append(index + 1)
    points = [points_by_index[index] for index in expand_jumps(items) if index in points_by_index]
    arrows, lap_count = _describe_legs(np.array(points)[:, :2])
    return {
        "name": mission.name,
        "launch": "{:.6f}, {:.6f}".format(*items[0].position),
        "lands_at_end": items[-1].command == Command.LAND,
        "lap_count": lap_count,
        "points": points,
        "stops": [{"point": point, "numbers": numbers} for point, numbers in numbers_by_point.items()],
        "arrows": arrows,
    }


def _describe_legs(line: np.ndarray) -> tuple[list[dict[str, Any]], int]:
    """Return a direction arrow per distinct long leg of [n, 2] `line`, and how often its typical leg is flown."""
    lengths_m = np.linalg.norm(np.diff(line, axis=0), axis=1)
    is_leg = lengths_m > 0
    if not is_leg.any():
        return [], 1
    starts = line[:-1][is_leg]
    ends = line[1:][is_leg]
    lengths_m = lengths_m[is_leg]
    directions = (ends - starts) / lengths_m[:, None]
    arrow_points = starts + 0.4 * (ends - starts)  # Off centre, since a leg may be flown both ways.
    min_leg_m = _MIN_ARROW_LEG_FRACTION * np.ptp(line, axis=0).max()
    arrows = []
    pass_counts = []
    for index, (point, direction) in enumerate(zip(arrow_points, directions, strict=True)):
        fractions, distances_m = project_onto_segments(point, starts, ends)
        is_pass = (distances_m < _SAME_PATH_M) & (fractions > 0) & (fractions < 1) & (directions @ direction > 0.9)
        pass_counts.append(is_pass.sum())
        if lengths_m[index] > min_leg_m and not (is_pass & (lengths_m > min_leg_m))[:index].any():
            arrows.append({"point": _round_points(point), "heading_deg": round(np.degrees(np.arctan2(*direction)))})
    return arrows, int(np.quantile(pass_counts, 0.6, weights=lengths_m, method="inverted_cdf"))


def _list_ground_points(missions: list[Mission], frame: LocalFrame) -> list[dict[str, Any]]:
    """Return where each drone launches, and where one lands if it does not return."""
    launches = [mission.waypoints[0] for mission in missions if "-part" not in mission.name]
    labels = [f"Drone {number}" for number in range(1, len(launches) + 1)] if len(launches) > 1 else ["Home"]
    landings = [("Landing", mission.waypoints[-1]) for mission in missions if mission.lands_at_end]
    return [
        {"label": label, "point": _round_points(frame.to_metres(waypoint.lat, waypoint.lon))}
        for label, waypoint in (*zip(labels, launches, strict=True), *landings)
    ]


def _describe_item(item: MissionItem) -> tuple[str, str, str]:
    """Return the command, position and height of `item` as text."""
    has_position = item.command != Command.DIGICAM_CONTROL and any(item.position[:2])
    command = Command.SET_ROI_NONE if item.command == Command.SET_ROI and not has_position else item.command
    description = _ITEM_DESCRIPTIONS[command].format(*item.params)
    if command == Command.WAYPOINT and item.params[0]:
        description += f", hover for {item.params[0]:g} s"
    if not has_position:
        return description, "", ""
    return description, "{:.6f}, {:.6f}".format(*item.position), f"{item.position[2]:.1f} m"
