"""Read the inputs that constrain a route: no-fly polygons, targets, and an inspection's defects."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from skymend_client.flight_logs.reading import MAX_DOCUMENT_MB
from skymend_client.flight_logs.table import read_positions
from skymend_client.flight_logs.table_layout import load_table
from skymend_client.flight_logs.text_lines import decode_normalized_text
from skymend_client.flight_logs.track import LogOptions
from skymend_client.missions.mission import Target
from skymend_common.utils.errors import InputError

_Feature = tuple[shapely.Geometry | None, dict[str, Any]]


def read_no_fly(path: Path) -> tuple[tuple[tuple[float, float], ...], ...]:
    """Return the exterior rings of the polygons in the GeoJSON file `path`, as latitude and longitude."""
    geometries = [geometry for geometry, _ in read_features(path)]
    parts = shapely.get_parts(shapely.get_parts(geometries))
    if not geometries or not all(geometries) or not all(isinstance(part, shapely.Polygon) for part in parts):
        raise InputError(
            f"{path}: no-fly zones must all be polygons. Draw each zone as an area, and save it as GeoJSON",
            code="no_fly_not_polygon",
        )
    return tuple(tuple((lat, lon) for lon, lat, *_ in part.exterior.coords[:-1]) for part in parts)


def read_targets(path: Path) -> tuple[Target, ...]:
    """Read GeoJSON, in which a polygon gives a point inside it, or a table with latitude and longitude."""
    if not _read_text(path).lstrip().startswith("{"):
        return _read_target_table(path)
    targets = [
        _build_target(str(properties.get("name") or properties.get("id") or f"target {number}"), part)
        for number, (geometry, properties) in enumerate(read_features(path), 1)
        if geometry
        for part in (geometry.geoms if isinstance(geometry, shapely.MultiPoint) else [geometry])
    ]
    if not targets:
        raise InputError(f"{path}: the file contains no target. Give points or areas", code="targets_empty")
    return tuple(targets)


def _read_target_table(path: Path) -> tuple[Target, ...]:
    try:
        table = load_table(path, LogOptions())
        lat, lon, _ = read_positions(table, LogOptions())
    except InputError as error:  # The original hint names options that apply only to logs.
        cause = str(error).removeprefix(f"{path}: ").partition(". ")[0]
        raise InputError(
            f"{path}: {cause}. Give GeoJSON, or a table with columns lat and lon in degrees", code=error.code
        ) from error
    if table.warnings:
        raise InputError(
            f"{path}: the last row appears truncated. Complete it, and end it with a line break",
            code="targets_truncated",
        )
    incomplete_rows = np.flatnonzero(np.isnan(lat) != np.isnan(lon))
    if incomplete_rows.size or np.isnan(lat).all():
        number = incomplete_rows[0] + 1 if incomplete_rows.size else 1
        raise InputError(
            f"{path}: target {number} has an incomplete position. Give lat and lon", code="targets_incomplete_position"
        )
    positions = np.column_stack([lat, lon])[np.isfinite(lat)].tolist()
    return tuple(Target(f"target {number}", *position) for number, position in enumerate(positions, 1))


def read_defects(
    path: Path, ids: Collection[str] = (), objects: Collection[str] = (), min_grade: int = 1
) -> tuple[tuple[Target, ...], list[str]]:
    """Select defects from an inspection's `defects.geojson` by `ids`, `objects` and `min_grade`.

    Returns their targets, and the ids of those without a position. Defects rejected in review are never selected.
    """
    defects = {
        str(properties.get("id", number)): (geometry, properties)
        for number, (geometry, properties) in enumerate(read_features(path), 1)
    }
    if unknown_ids := sorted(set(ids) - defects.keys()):
        raise InputError(
            f"{path}: there is no defect {', '.join(unknown_ids)}. Take the ids from defects.csv or the report",
            code="revisit_unknown_defect",
        )
    selected = {
        defect_id: geometry
        for defect_id, (geometry, properties) in defects.items()
        if (not ids or defect_id in ids)
        and (not objects or properties.get("object") in objects)
        and (properties.get("grade") or 1) >= min_grade
        and properties.get("review") != "rejected"
    }
    if not selected:
        hint = "Loosen --defect, --object or --min-grade" if defects else "There is nothing to revisit"
        raise InputError(f"{path}: none of its {len(defects)} defects is selected. {hint}", code="revisit_no_defects")
    if not any(selected.values()):
        raise InputError(
            f"{path}: the selected defects have no position. Inspect the footage again with --log",
            code="revisit_no_position",
        )
    targets = tuple(
        _build_target(f"defect {defect_id}", geometry) for defect_id, geometry in selected.items() if geometry
    )
    return targets, [defect_id for defect_id, geometry in selected.items() if not geometry]


def _build_target(name: str, geometry: shapely.Geometry) -> Target:
    point = shapely.point_on_surface(geometry)
    return Target(name, round(point.y, 8), round(point.x, 8))


def _read_text(path: Path) -> str:
    if (size_bytes := path.stat().st_size) > MAX_DOCUMENT_MB * 1e6:
        raise InputError(
            f"{path}: the file may be {MAX_DOCUMENT_MB} MB at most, got {size_bytes / 1e6:.0f} MB. "
            "Clip it to the site, for example in QGIS",
            code="features_too_large",
        )
    return decode_normalized_text(path.read_bytes())


def read_features(path: Path) -> list[_Feature]:
    """Return the geometry, or None, and the properties of each feature in the GeoJSON file `path`."""
    text = _read_text(path)
    try:
        document = json.loads(text)
        entries = document["features"] if document["type"] == "FeatureCollection" else [document]
        geometries = [entry["geometry"] if entry["type"] == "Feature" else entry for entry in entries]
        features = [
            (shape(geometry) if geometry else None, dict(entry.get("properties") or {}))
            for geometry, entry in zip(geometries, entries, strict=True)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError, ShapelyError) as error:
        raise InputError(
            f"{path}: this is not GeoJSON ({error}). Export it from QGIS or geojson.io", code="features_not_geojson"
        ) from error
    if not (abs(shapely.get_coordinates([geometry for geometry, _ in features])) <= (180, 90)).all():
        raise InputError(
            f"{path}: its coordinates are not longitude, latitude in degrees. Export it in EPSG:4326",
            code="features_not_wgs84",
        )
    return features
