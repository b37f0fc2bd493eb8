"""Write a plan's geometry, missions, summary and map page."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.geojson import build_feature, format_feature_collection
from skymend_client.missions.formats import count_items
from skymend_client.waypoints.lines import compute_arc_lengths
from skymend_client.waypoints.map_page import list_flight_lines, list_outlier_segments, render_map_page
from skymend_client.waypoints.planner import Plan
from skymend_client.waypoints.targets import read_features
from skymend_client.waypoints.zones import Zones, project_zones
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

SUMMARY_FORMAT_VERSION = 1
SUMMARY_FILE_NAME = "summary.json"


def write_plan(plan: Plan, output_directory: Path) -> dict[str, Any]:
    """Write `plan` to `output_directory` and return the summary.

    The missions of a previous run are deleted, so that none is flown by mistake.
    """
    missions = {
        sortie.mission.name + mission_format.suffix: mission_format.serialize(sortie.mission)
        for mission_format, sorties in plan.sorties.items()
        for sortie in sorties
    }
    summary = _build_summary(plan)
    files = {**missions, **_serialize_geometry(plan), "map.html": render_map_page(plan, summary)}
    summary_path = output_directory / SUMMARY_FILE_NAME
    previous_names = _list_previous_missions(summary_path)
    for name in sorted(missions.keys() - previous_names):
        if (output_directory / name).exists():
            raise InputError(
                f"{output_directory / name} was not written by Skymend, and would be replaced. Choose another --out",
                code="route_foreign_mission",
            )
    summary["files"] = sorted(files)
    # The summary lists each file before it is written, so that a run after an interruption may replace it.
    listed_names = sorted(previous_names | files.keys())
    write_atomic(summary_path, json.dumps({"format": SUMMARY_FORMAT_VERSION, "files": listed_names}))
    for name in previous_names - files.keys():
        (output_directory / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomic(output_directory / name, content)
    write_atomic(summary_path, json.dumps(summary, indent=2) + "\n")
    return summary


def delete_missions_in_zones(output_directory: Path, zones: Zones) -> bool:
    """Delete the previous run's missions in `output_directory` if one enters `zones`, and return whether one did."""
    summary_path = output_directory / SUMMARY_FILE_NAME
    names = _list_previous_missions(summary_path) if zones else set()
    paths = [output_directory / name for name in names if (output_directory / name).exists()]
    lines = [read_features(path)[0][0] for path in paths if path.suffix == ".geojson"]
    if not paths or (lines and not any(_enters_zones(line, zones) for line in lines)):
        return False
    for path in (*paths, output_directory / "map.html"):
        path.unlink(missing_ok=True)
    write_atomic(summary_path, json.dumps({"format": SUMMARY_FORMAT_VERSION, "files": []}))
    return True


def _enters_zones(line: shapely.Geometry | None, zones: Zones) -> bool:
    lon, lat = shapely.get_coordinates(line).T
    frame = LocalFrame(lat[0], lon[0])
    return bool(shapely.intersects(shapely.LineString(frame.to_metres(lat, lon)), project_zones(zones, frame)).any())


def _list_previous_missions(summary_path: Path) -> set[str]:
    if not summary_path.exists():
        return set()
    try:
        summary = json.loads(summary_path.read_bytes())
        is_newer = summary["format"] > SUMMARY_FORMAT_VERSION
        names = {Path(name).name for name in summary["files"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{summary_path} is not from `skymend waypoints`, and would be replaced. Choose another --out",
            code="route_foreign_summary",
        ) from error
    if is_newer:
        raise InputError(
            f"{summary_path} is from a newer Skymend (format {summary['format']}). Upgrade, or choose another --out",
            code="route_newer_format",
        )
    return {name for name in names if name.startswith("mission")}


def _build_summary(plan: Plan) -> dict[str, Any]:
    drain = plan.performance.drain_percent_per_s
    sorties = [
        {
            "name": sortie.mission.name,
            "items": count_items(sortie.mission),
            "length_m": round(sortie.length_m, 1),
            "duration_s": round(sortie.duration_s),
            "battery_percent": drain and round(drain * sortie.duration_s, 1),
            "targets": [target.name for waypoint in sortie.mission.waypoints for target in waypoint.targets],
        }
        for sortie in plan.main_sorties
    ]
    return {
        "format": SUMMARY_FORMAT_VERSION,
        "method": plan.options.method,
        "flights": len(plan.site.flights),
        "positions": sum(len(flight.positions) for flight in plan.site.flights),
        "rejected_m": round(sum(int(mask.sum()) for mask in plan.analysis.outlier_masks) * plan.options.cell_m / 2),
        "candidates": len(plan.candidates),
        "route_length_m": round(float(compute_arc_lengths(plan.route)[-1]), 1),
        "tolerance_m": plan.tolerance_m,
        "heights_above": plan.site.heights_above,
        "min_height_m": round(float(plan.route[:, 2].min()), 1),
        "max_height_m": round(float(plan.route[:, 2].max()), 1),
        "speed_m_s": plan.performance.speed_m_s,
        "battery_percent_a_minute": drain and round(60 * drain, 2),
        "mission_items": sum(count_items(sortie.mission) for sortie in plan.main_sorties),
        "sorties": sorties,
        "notes": plan.notes,
    }


def _serialize_geometry(plan: Plan) -> dict[str, str]:
    """Return the GeoJSON files by name. The third coordinate is the height above `heights_above`."""

    def to_coordinates(points: np.ndarray) -> list[list[float]]:
        lat, lon = plan.site.frame.to_degrees(points)
        return np.column_stack([lon.round(8), lat.round(8), points[:, 2].round(2)]).tolist()

    heights_above = plan.site.heights_above
    route = to_coordinates(plan.route if len(plan.route) > 1 else plan.route[[0, 0]])
    lines = [("flight", name, points) for name, points in list_flight_lines(plan)]
    lines += [("rejected", name, points) for name, points in list_outlier_segments(plan)]
    layers = {
        "candidates": [
            build_feature("Point", position, height_m=position[2], heights_above=heights_above)
            for position in to_coordinates(plan.candidates)
        ],
        "route": [build_feature("LineString", route, tolerance_m=plan.tolerance_m, heights_above=heights_above)],
        "flights": [
            build_feature("LineString", to_coordinates(points), kind=category, name=name)
            for category, name, points in lines
        ],
    }
    return {f"{name}.geojson": format_feature_collection(features) for name, features in layers.items()}
