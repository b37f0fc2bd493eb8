"""Read the output directory of `skymend waypoints`, for the page's map."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.errors

from skymend_client.geometry.geodesy import LocalFrame
from skymend_common.utils.errors import InputError

ROUTE_FILE = "route.geojson"
FLIGHTS_FILE = "flights.geojson"
_SUMMARY_FILE = "summary.json"
_DEFECT_TARGET_PREFIX = "defect "
_MISSION_GLOB = "mission*"


@dataclass(frozen=True)
class Polyline:
    category: str
    """One of "route", "flight", and "rejected" for a flight segment that was removed as an outlier."""
    points_m: list[list[float]]
    """East and north."""


@dataclass(frozen=True)
class Route:
    polylines: list[Polyline]
    sorties: list[dict[str, Any]]
    """The summary of each mission, including its name, items, length_m and duration_s."""
    mission_files: list[str]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "lines": [{"kind": polyline.category, "points": polyline.points_m} for polyline in self.polylines],
            "sorties": self.sorties,
            "missions": self.mission_files,
            "notes": self.warnings,
            "visited": [
                name.removeprefix(_DEFECT_TARGET_PREFIX)
                for sortie in self.sorties
                for name in sortie.get("targets", ())
                if name.startswith(_DEFECT_TARGET_PREFIX)
            ],
        }


def list_missions(directory: Path) -> dict[str, Path]:
    """Return the mission files in `directory` by name, except links that lead outside it."""
    paths = sorted(directory.glob(_MISSION_GLOB))
    return {path.name: path for path in paths if path.is_file() and path.resolve().parent == directory.resolve()}


def read_route(directory: Path, frame: LocalFrame | None = None) -> Route:
    """Read the route in `directory` into `frame`, which defaults to one whose origin is the first point."""
    lines = [
        (category if category == "rejected" else "flight", lonlats)
        for category, lonlats in read_geojson_lines(directory / FLIGHTS_FILE)
    ]
    # Unlike the route, a mission includes the outbound and return legs.
    mission_paths = [path for path in list_missions(directory).values() if path.suffix == ".geojson"]
    for path in mission_paths or [directory / ROUTE_FILE]:
        lines += [("route", lonlats) for _, lonlats in read_geojson_lines(path)]
    frame = frame or (LocalFrame(*lines[0][1][0, ::-1]) if lines else LocalFrame(0, 0))
    polylines = [
        Polyline(category, frame.to_metres(lonlats[:, 1], lonlats[:, 0]).round(2).tolist())
        for category, lonlats in lines
    ]
    summary_path = directory / _SUMMARY_FILE
    try:
        summary = json.loads(summary_path.read_bytes()) if summary_path.is_file() else {"sorties": [], "notes": []}
        return Route(polylines, summary["sorties"], list(list_missions(directory)), summary["notes"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{summary_path} is truncated or corrupt: run `skymend waypoints` again", code="route_summary_corrupt"
        ) from None


def read_geojson_lines(path: Path) -> list[tuple[str | None, np.ndarray]]:
    """Return the `kind` property and the [n, 2] longitudes and latitudes of each line. Empty if `path` is missing."""
    if not path.is_file():
        return []
    try:
        return [
            (feature["properties"].get("kind"), shapely.get_coordinates(part))
            for feature in json.loads(path.read_bytes())["features"]
            for part in shapely.get_parts(shapely.geometry.shape(feature["geometry"]))
            if part.geom_type == "LineString" and not part.is_empty
        ]
    except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError):
        raise InputError(f"{path} is corrupt: run `skymend waypoints` again", code="route_geojson_corrupt") from None
