"""Render views of a map along a route, as geotagged images for review, labelling and region statistics."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import LogOptions
from skymend_client.fusion.geotags import write_geotagged_image
from skymend_client.fusion.rendering import render_view
from skymend_client.geometry.camera import View, angles_to_rotation, compute_focal_px
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.imaging.morphology import segment_vegetation
from skymend_client.inspection.outputs.tables import round_optional, write_csv
from skymend_client.mapping.core.storage import Map
from skymend_client.mapping.core.workspace import MAX_THREADS
from skymend_client.mapping.inputs.survey import Shot
from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_client.utils.validation import validate_range
from skymend_client.waypoints.targets import read_features
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

VIEWS_TABLE_NAME = "views.csv"
MAX_VIEW_COUNT = 5000
_FOCAL_35MM = 24
_MIN_MAPPED_FRACTION = 0.6
_COLUMNS = "picture", "latitude", "longitude", "altitude_m", "yaw_deg", "pitch_deg", "mapped_share", "greening_rate"


@dataclass(frozen=True)
class Flight:
    """The virtual camera that renders views of a map."""

    height_m: float = 40.0
    """The height above the terrain."""
    pitch_deg: float = -90.0
    """The camera's pitch, where -90 is nadir."""
    spacing_m: float | None = None
    """The distance between views. The default is one footprint's length, so that the views do not overlap."""
    width_px: int = 1280
    """The width of the 16:9 images."""

    def __post_init__(self) -> None:
        validate_range("--height", self.height_m, ge=2, le=2000)
        validate_range("--pitch", self.pitch_deg, ge=-90, le=-20)
        validate_range("--spacing", self.spacing_m, ge=0.1, le=10_000)
        validate_range("--width", self.width_px, ge=64, le=8192)

    @property
    def lens(self) -> CameraIntrinsics:
        """The camera's intrinsics, with a 35 mm equivalent focal length of 24 mm."""
        size = self.width_px, round(self.width_px * 9 / 16)
        return CameraIntrinsics.from_focal_length(size, compute_focal_px(_FOCAL_35MM, size), "rendered view")

    @property
    def footprint_m(self) -> np.ndarray:
        """The width and the length of the ground in a nadir view."""
        return np.multiply(self.lens.size, self.height_m / self.lens.focal_px)


@dataclass(frozen=True)
class Tour:
    """The views that were rendered along a route."""

    pictures: list[Path]
    """The paths of the images."""
    greening_rates: list[float]
    """The fraction of each image's mapped pixels that vegetation covers."""
    skipped: int
    """The number of views that were skipped, because they would show too little of the map."""


def render_route_views(
    site_map: Map,
    route: Path | None,
    log_options: LogOptions | None,
    flight: Flight,
    output_directory: Path,
    progress: ProgressCallback,
) -> Tour:
    """Write views along `route`, or along lanes over the whole map, and their table to `output_directory`."""
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise InputError(
            f"{output_directory} is not empty, and old views would mix with the new: give --out a new directory",
            code="render_output_not_empty",
        )
    lines = _read_route(site_map, route, log_options) if route else _plan_lanes(site_map, flight)
    spacing_m = flight.spacing_m or float(flight.footprint_m[1])
    clip_bounds = shapely.box(*site_map.grid.bounds).buffer(4 * flight.height_m).bounds
    clipped_lines = (shapely.clip_by_rect(line, *clip_bounds) for line in lines)
    lines = [part for line in clipped_lines for part in shapely.get_parts(line) if part.length]
    if (view_count := sum(math.ceil(line.length / spacing_m) for line in lines)) > MAX_VIEW_COUNT:
        raise InputError(
            f"the route gives {view_count:,} views, and the maximum is {MAX_VIEW_COUNT:,}. Increase --spacing",
            code="render_too_many_views",
        )
    site = site_map.site
    height_field = site_map.relief()
    terrain = site_map.terrain()
    intrinsics = flight.lens
    stations = [station for line in lines for station in _sample_line(line, spacing_m)]

    def render_station(index: int) -> dict[str, str | float | None] | None:
        """Write the view at `stations[index]` and return its table row, unless too little of it is mapped."""
        ground_position, bearing_deg = stations[index]
        position = np.append(ground_position, terrain.sample_heights(ground_position) + flight.height_m)
        path = output_directory / f"view-{index + 1:04}.jpg"
        view = View("", path, intrinsics, angles_to_rotation(bearing_deg, flight.pitch_deg, 0), position)
        rgba = render_view(site_map, height_field, view)
        if (is_mapped := rgba[..., 3] == 255).mean() < _MIN_MAPPED_FRACTION:
            return None
        rgb = np.ascontiguousarray(rgba[..., :3])
        lat, lon = map(float, site.to_degrees(position)) if site.epsg else (math.nan, math.nan)
        yaw_deg = (bearing_deg - site.true_north_deg) % 360
        pose = position[2], flight.height_m, yaw_deg, flight.pitch_deg, 0.0
        write_geotagged_image(Shot("", path, intrinsics.size, intrinsics.name, _FOCAL_35MM, lat, lon, *pose), rgb)
        coordinates = (round(lat, 8), round(lon, 8)) if site.epsg else (None, None)
        greening_rate = segment_vegetation(rgb)[is_mapped].mean()
        measures = position[2], yaw_deg, flight.pitch_deg, is_mapped.mean(), greening_rate
        values = path.name, *coordinates, *(round_optional(measure, 4) for measure in measures)
        return dict(zip(_COLUMNS, values, strict=True))

    thread_count = min(get_cpu_count(), MAX_THREADS)
    results = map_parallel(render_station, range(len(stations)), "Rendering views", progress, thread_count)
    rows = [row for row in results if row]
    if not rows:
        raise InputError(
            f"no view along {route or 'the lanes'} shows enough of the map. Lower --height, or route over the map",
            code="render_outside_map",
        )
    write_csv(output_directory / VIEWS_TABLE_NAME, _COLUMNS, rows)
    greening_rates = [float(row["greening_rate"] or 0) for row in rows]
    return Tour([output_directory / str(row["picture"]) for row in rows], greening_rates, len(stations) - len(rows))


def _read_route(site_map: Map, path: Path, log_options: LogOptions | None) -> list[shapely.Geometry]:
    """Return lines in site coordinates from GeoJSON, the output directory of `skymend waypoints`, or a flight log."""
    site_map.require_scale("a route")
    path = path / "route.geojson" if (path / "route.geojson").is_file() else path
    if path.suffix.lower() in (".geojson", ".json"):
        parts = shapely.get_parts([geometry for geometry, _ in read_features(path)])
        lines = [shapely.get_coordinates(part) for part in parts if part.geom_type == "LineString"]
    else:
        track = read_log(path, log_options)
        lines = [np.column_stack([track.lon, track.lat])]
    if not (lines := [line for line in lines if len(line) > 1]):
        raise InputError(
            f"{path} contains no line. Give a LineString in longitude and latitude, or a flight log",
            code="render_route_no_line",
        )
    site_lines = (site_map.site.to_metres(line[:, 1], line[:, 0]) for line in lines)
    return [shapely.LineString(line) for line in site_lines if np.isfinite(line).all()]


def _plan_lanes(site_map: Map, flight: Flight) -> list[shapely.Geometry]:
    """Return south-to-north lanes over the map, about one footprint apart."""
    west, south, east, north = site_map.grid.bounds
    lane_count = max(1, round((east - west) / flight.footprint_m[0]))
    eastings = west + (np.arange(lane_count) + 0.5) * (east - west) / lane_count
    return [shapely.LineString([(easting, south), (easting, north)]) for easting in eastings]


def _sample_line(line: shapely.LineString, spacing_m: float) -> list[tuple[np.ndarray, float]]:
    """Return positions `spacing_m` apart along `line`, each with the line's bearing in degrees."""
    count = max(1, round(line.length / spacing_m))
    distances_m = line.length / 2 + (np.arange(count) - (count - 1) / 2) * spacing_m
    positions, behind, ahead = (
        shapely.get_coordinates(line.interpolate((distances_m + offset_m).clip(0))) for offset_m in (0, -2, 2)
    )
    return list(zip(positions, np.degrees(np.arctan2(*(ahead - behind).T)).tolist(), strict=True))
