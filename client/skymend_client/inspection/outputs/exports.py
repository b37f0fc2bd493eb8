"""Export the repair list and the assets as rows, CSV and GeoJSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.geojson import format_polygon_collection
from skymend_client.geometry.lonlat import to_lonlat
from skymend_client.inspection.outputs.tables import Row, round_optional, write_csv
from skymend_client.inspection.outputs.wording import is_suspected
from skymend_client.inspection.results.matching import get_outlines
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_client.inspection.results.repair_plan import AssetCondition, RepairPlan
from skymend_common.utils.atomic import write_atomic

DEFECT_COLUMNS: dict[str, type] = {
    "id": str,
    "object": str,
    "grade": int,
    "damage_ratio": float,
    "confidence": float,
    "area_m2": float,
    "latitude": float,
    "longitude": float,
    "position_uncertainty_m": float,
    "height_m": float,
    "area_px": int,
    "x_px": int,
    "y_px": int,
    "frame": str,
    "time_s": float,
    "sightings": int,
    "review": str,
    "picture": str,
    "asset_id": str,
    "damage_type": str,
    "severity": str,
    "length_m": float,
    "width_m": float,
    "repair_area_m2": float,
    "chainage_m": float,
    "cost": float,
    "length_px": int,
    "width_px": float,
    "suspected": bool,
    "rank": int,
}
ASSET_COLUMNS: dict[str, type] = {
    "asset_id": str,
    "kind": str,
    "rank": int,
    "condition": int,
    "rating": str,
    "severity": str,
    "area_m2": float,
    "assessed_fraction": float,
    "damaged_fraction": float,
    "defects": int,
    "suspected_defects": int,
    "crack_length_m": float,
    "repair_area_m2": float,
    "cost": float,
    "unpriced_defects": int,
    "length_m": float,
    "start_m": float,
    "end_m": float,
    "latitude": float,
    "longitude": float,
    "area_px": int,
    "imported": bool,
    "defect_ids": str,
}


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Rows with a geometry each, in longitude and latitude, or None without a position."""

    name: str
    columns: Mapping[str, type]
    rows: Sequence[Row]
    geometries_lonlat: np.ndarray


def write_exports(directory: Path, inspection: Inspection) -> None:
    """Write defects.csv and defects.geojson to `directory`."""
    write_feature_table(directory, build_defect_table(inspection.repair_list(), inspection.frame))


def write_feature_table(directory: Path, table: FeatureTable) -> None:
    """Write `table`, whose geometries are polygons, to `directory` as CSV and GeoJSON."""
    geojson = format_polygon_collection(table.rows, list(table.geometries_lonlat))
    write_atomic(directory / f"{table.name}.geojson", geojson)
    write_csv(directory / f"{table.name}.csv", list(table.columns), table.rows)


def build_defect_table(defects: Sequence[Defect], frame: LocalFrame | None) -> FeatureTable:
    outlines = _convert_to_lonlat([defect.outline if defect.located else None for defect in defects], frame)
    return FeatureTable("defects", DEFECT_COLUMNS, build_defect_rows(defects, frame), outlines)


def build_crack_table(plan: RepairPlan, defect_rows: Sequence[Row]) -> FeatureTable:
    """Return the centre lines of the georeferenced cracks. `defect_rows` are those of `plan.defects`."""
    indices = [index for index, row in enumerate(defect_rows) if row["length_m"] is not None]
    names = "id", "asset_id", "damage_type", "severity", "length_m", "width_m"
    lines = _convert_to_lonlat([plan.defects[index].centre_line for index in indices], plan.inspection.frame)
    columns = {name: DEFECT_COLUMNS[name] for name in names}
    return FeatureTable("crack_lines", columns, [defect_rows[index] for index in indices], lines)


def build_asset_table(plan: RepairPlan) -> FeatureTable:
    assets = [row.asset for row in plan.assets]
    outlines = _convert_to_lonlat([asset.outline if asset.located else None for asset in assets], plan.inspection.frame)
    rows = [
        _build_asset_row(rank, condition, centre, bool(plan.inspection.prices))
        for rank, (condition, centre) in enumerate(zip(plan.assets, shapely.point_on_surface(outlines), strict=True), 1)
    ]
    return FeatureTable("assets", ASSET_COLUMNS, rows, outlines)


def build_defect_rows(defects: Sequence[Defect], frame: LocalFrame | None) -> list[Row]:
    """Return one row per defect. `frame` is the ground plane's coordinate frame, or None without telemetry."""
    centres = compute_defect_centres(defects)
    images = [defect.picture for defect in defects]
    to_images = np.linalg.inv(np.reshape([image.to_plane for image in images], (-1, 3, 3)))
    homogeneous = np.einsum("nij,nj->ni", to_images, np.column_stack([centres, np.ones(len(centres))]))
    boxes = np.reshape([image.box_px for image in images], (-1, 4))
    scales = (boxes[:, 2:] - boxes[:, :2]) / np.reshape([image.size for image in images], (-1, 2))
    centres_px = (boxes[:, :2] + homogeneous[:, :2] / homogeneous[:, 2:] * scales).tolist()
    positions = np.column_stack(frame.to_degrees(centres)).tolist() if frame else [None] * len(defects)
    return [
        _build_defect_row(rank, defect, position if defect.located else None, centre_px)
        for rank, (defect, position, centre_px) in enumerate(zip(defects, positions, centres_px, strict=True), 1)
    ]


def compute_defect_centres(defects: Sequence[Defect]) -> np.ndarray:
    """Return [n, 2] plane points: each centroid or, if that lies well outside a concave outline, a point inside it."""
    outlines = get_outlines(defects)
    centres = shapely.centroid(outlines)
    is_outside = shapely.distance(centres, outlines) > 0.5 * np.sqrt(shapely.area(outlines))
    centres[is_outside] = shapely.point_on_surface(outlines[is_outside])
    return shapely.get_coordinates(centres)


def _convert_to_lonlat(geometries: list[shapely.Geometry | None], frame: LocalFrame | None) -> np.ndarray:
    return to_lonlat(frame, np.array(geometries, object)) if frame else np.full(len(geometries), None)


def _build_defect_row(rank: int, defect: Defect, position: list[float] | None, centre_px: list[float]) -> Row:
    image = defect.picture
    latitude, longitude = position or (None, None)
    length_px = defect.length_px
    return {
        "id": defect.id,
        "object": defect.object,
        "grade": defect.grade,
        "damage_ratio": round_optional(defect.damage_ratio if defect.outlined else None, 4),
        "confidence": round_optional(defect.confidence, 3),
        "area_m2": round_optional(defect.area_m2, 4),
        "latitude": round_optional(latitude, 8),
        "longitude": round_optional(longitude, 8),
        "position_uncertainty_m": round_optional(defect.uncertainty_m, 2),
        "height_m": round_optional(defect.height_m, 1),
        "area_px": round(defect.outline.area) if defect.outlined and not defect.located else None,
        "x_px": round(centre_px[0]),
        "y_px": round(centre_px[1]),
        "frame": image.frame,
        "time_s": round_optional(image.time_s, 2),
        "sightings": defect.sightings,
        "review": defect.review,
        "picture": image.path,
        "asset_id": defect.asset_id,
        "damage_type": defect.damage_type,
        "severity": defect.severity,
        "length_m": round_optional(defect.length_m, 2),
        "width_m": round_optional(defect.width_m, 4),
        "repair_area_m2": round_optional(defect.repair_area_m2, 4),
        "chainage_m": round_optional(defect.chainage_m, 1),
        "cost": defect.cost,
        "length_px": None if length_px is None else round(length_px),
        "width_px": round_optional(defect.width_px, 1),
        "suspected": is_suspected(defect),
        "rank": rank,
    }


def _build_asset_row(rank: int, row: AssetCondition, centre_lonlat: shapely.Point | None, has_prices: bool) -> Row:
    asset = row.asset
    longitude, latitude = centre_lonlat.coords[0] if centre_lonlat else (None, None)
    return {
        "asset_id": asset.id,
        "kind": asset.kind,
        "rank": rank,
        "condition": row.condition,
        "rating": row.rating,
        "severity": row.severity,
        "area_m2": round_optional(asset.area_m2, 1),
        "assessed_fraction": round(asset.assessed_fraction, 3),
        "damaged_fraction": round_optional(row.damaged_fraction, 4),
        "defects": len(row.defects),
        "suspected_defects": sum(map(is_suspected, row.defects)),
        "crack_length_m": round_optional(row.crack_length_m, 2),
        "repair_area_m2": round_optional(row.repair_area_m2, 2),
        "cost": row.cost,
        "unpriced_defects": sum(defect.cost is None for defect in row.defects) if has_prices else None,
        "length_m": round_optional(asset.length_m, 1),
        "start_m": round_optional(min(asset.chainages_m, default=None), 1),
        "end_m": round_optional(max(asset.chainages_m, default=None), 1),
        "latitude": round_optional(latitude, 8),
        "longitude": round_optional(longitude, 8),
        "area_px": None if asset.located else round(asset.outline.area),
        "imported": asset.imported,
        "defect_ids": " ".join(defect.id for defect in row.defects) or None,
    }
