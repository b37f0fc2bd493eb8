"""Read a user's footprints and centre lines from GeoJSON, a GeoPackage or a shapefile, in any CRS."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from skymend_client.geometry.geodesy import compute_distance_m
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.assets.config import ASSET_KINDS
from skymend_client.inspection.results.record import AssetKind
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

MAX_ASSET_FILE_BYTES = 500 << 20
MAX_FEATURE_COUNT = 1_000_000
_DRIVERS = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GPKG",
    ".shp": "ESRI Shapefile",
    ".zip": "ESRI Shapefile",
}
_ID_FIELDS = ("asset_id", "id", "asset", "assetid", "road_id", "building_id", "section_id", "ref", "osm_id", "name")
_KIND_FIELDS = ("kind", "asset_type", "object", "type", "class", "landuse")
_WIDTH_FIELDS = ("width_m", "width")
_START_FIELDS = ("start_m", "from_m", "chainage_m")


@dataclass(frozen=True)
class AssetFeature:
    id: str
    geometry: shapely.Geometry
    """Polygons or lines, in WGS 84 longitude and latitude."""
    kind: AssetKind | None
    """None for a polygon whose attributes do not name its kind."""
    width_m: float | None = None
    start_m: float | None = None
    """The chainage of a line's first vertex."""


@dataclass(frozen=True)
class AssetFile:
    path: Path
    features: tuple[AssetFeature, ...]
    skipped_count: int
    """The number of features that are points, or have no geometry."""

    def check_position(self, lat: float, lon: float, radius_m: float) -> None:
        """Raise `InputError` unless an asset lies within `radius_m` of the flight's centre at `lat`, `lon`."""
        geometries = np.array([feature.geometry for feature in self.features], object)
        if (distance_m := _compute_nearest_distance_m(geometries, lat, lon)) <= radius_m:
            return
        if _compute_nearest_distance_m(shapely.transform(geometries, np.fliplr), lat, lon) <= radius_m:
            raise _create_latitude_first_error(self.path)
        raise InputError(
            f"{self.path} lies elsewhere: its nearest asset is {distance_m / 1000:,.1f} km from the flight at latitude "
            f"{lat:.4f}, longitude {lon:.4f}. Give this site's assets, and check the file's CRS",
            code="assets_outside_flight",
        )


def read_asset_file(path: Path, id_field: str | None = None) -> AssetFile:
    """Read every layer of `path`. `id_field` names the attribute with the ids, which by default is found by name."""
    from pyogrio import errors

    if not path.is_file():
        raise InputError(f"{path} is not a file: give --assets a .geojson, .gpkg or .shp file", code="assets_not_found")
    if path.stat().st_size > MAX_ASSET_FILE_BYTES:
        raise InputError(f"{path} is over 500 MB: export only the area that was flown", code="assets_too_large")
    features: list[AssetFeature] = []
    row_count = 0
    try:
        with warnings.catch_warnings(action="ignore"):
            layers = list(_read_layers(path))
            for prefix, geometries, fields in layers:
                row_count += len(geometries)
                features += _build_features(path, prefix if len(layers) > 1 else "", geometries, fields, id_field)
    except (errors.DataSourceError, errors.DataLayerError, ValueError, shapely.errors.ShapelyError):
        raise _create_unreadable_error(path) from None
    if not features:
        raise InputError(
            f"{path} holds no polygons or lines: give footprints as polygons, and roads as centre lines",
            code="assets_empty",
        )
    return AssetFile(path, tuple(features), row_count - len(features))


def _read_layers(path: Path) -> Iterator[tuple[str, np.ndarray, dict[str, np.ndarray]]]:
    """Yield each layer's name, its geometries in WGS 84, and its attributes. The key "" holds the feature ids."""
    import pyogrio.raw

    if not (driver := _DRIVERS.get(path.suffix.lower())):
        raise _create_unreadable_error(path)
    source: Path | bytes = path.absolute()
    options = {}
    if driver == "GeoJSON":
        source = decode_text(path.read_bytes(), path).encode()
        if not source.lstrip().startswith(b"{"):
            raise _create_unreadable_error(path)
        options = {"DATE_AS_STRING": "YES"}
    layers = [name for name, geometry_type in pyogrio.list_layers(source) if geometry_type]
    for layer in layers:
        metadata, feature_ids, wkb, columns = pyogrio.raw.read(
            source,
            layer=None if driver == "GeoJSON" else layer,
            force_2d=True,
            return_fids=True,
            max_features=MAX_FEATURE_COUNT + 1,
            **options,
        )
        if len(wkb) > MAX_FEATURE_COUNT:
            raise InputError(
                f"{path} has over {MAX_FEATURE_COUNT:,} features: export only the area that was flown",
                code="assets_too_large",
            )
        geometries = _convert_to_wgs84(path, shapely.from_wkb(wkb, on_invalid="fix"), metadata["crs"])
        yield layer, geometries, {"": feature_ids, **dict(zip(metadata["fields"], columns, strict=True))}


def _convert_to_wgs84(path: Path, geometries: np.ndarray, crs_text: str | None) -> np.ndarray:
    import pyproj

    points = shapely.get_coordinates(geometries)
    if not len(points):
        return geometries
    crs = pyproj.CRS(crs_text) if crs_text else None
    # GeoJSON that names no CRS reads as WGS 84, and a GeoPackage without one as "Undefined geographic SRS".
    is_undefined = crs is None or not (crs.is_geographic or crs.is_projected) or "undefined" in crs.name.lower()
    if crs is None or is_undefined or (crs.is_geographic and abs(points).max() > 400):
        raise InputError(
            f"{path} has no CRS that fits its coordinates, such as {points[0, 0]:.8g}, {points[0, 1]:.8g}: export it "
            "with its coordinate reference system, which a shapefile keeps in the .prj file beside it",
            code="assets_no_crs",
        )
    if crs.is_geographic and abs(points[:, 1]).max() > 90 >= abs(points[:, 0]).max():
        raise _create_latitude_first_error(path)
    try:
        lonlat = np.column_stack(pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*points.T))
    except pyproj.exceptions.ProjError:
        lonlat = np.full_like(points, np.inf)
    if not (abs(lonlat) <= (360, 90)).all():
        raise InputError(
            f"{path} has coordinates that are not valid in its CRS, {crs.name}: assign the right CRS, and export again",
            code="assets_crs_mismatch",
        )
    return shapely.set_coordinates(geometries, lonlat)


def _build_features(
    path: Path, layer: str, geometries: np.ndarray, fields: dict[str, np.ndarray], id_field: str | None
) -> Iterator[AssetFeature]:
    """Yield the polygons and lines of one layer. One without an id is named by `layer` and its feature number."""
    columns = {name.casefold(): values for name, values in fields.items()}
    if id_field and id_field.casefold() not in columns:
        raise InputError(
            f"{path} has no attribute {id_field!r} for --asset-id: choose from {', '.join(filter(None, fields))}",
            code="assets_id_field_unknown",
        )
    id_names = [id_field.casefold()] if id_field else [*_ID_FIELDS, *(name for name in columns if name.endswith("id"))]
    id_columns, kind_columns, width_columns, start_columns = (
        [columns[name].tolist() for name in names if name in columns]
        for names in (id_names, _KIND_FIELDS, _WIDTH_FIELDS, _START_FIELDS)
    )
    dimensions = np.where(shapely.length(geometries) > 0, shapely.get_dimensions(geometries), 0).tolist()
    for row, (geometry, dimension) in enumerate(zip(geometries, dimensions, strict=True)):
        if dimension < 1:
            continue
        asset_id = next(filter(None, (_format_value(column[row]) for column in id_columns)), None)
        kinds = (_parse_kind(_format_value(column[row])) for column in kind_columns)
        width_m = _find_number(width_columns, row)
        yield AssetFeature(
            id=asset_id or f"{layer} {columns[''][row]}".strip(),
            geometry=geometry,
            kind="road section" if dimension == 1 else next(filter(None, kinds), None),
            width_m=width_m if width_m and 0.5 <= width_m <= 100 else None,
            start_m=_find_number(start_columns, row),
        )


def _format_value(value: Any) -> str:
    """Return an attribute as text. An integer column with gaps is read as floats, so 7.0 gives "7"."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value).strip()


def _parse_kind(text: str) -> AssetKind | None:
    is_building = text.casefold().removesuffix("s") in ("building", "house")
    return "building" if is_building else ASSET_KINDS.get(get_surface_type(text))


def _find_number(columns: Sequence[list[Any]], row: int) -> float | None:
    for column in columns:
        try:
            value = float(_format_value(column[row]).removesuffix("m").replace(",", "."))
        except ValueError:
            continue
        if abs(value) < 1e9:
            return value
    return None


def _compute_nearest_distance_m(geometries: np.ndarray, lat: float, lon: float) -> float:
    lines = shapely.shortest_line(geometries, shapely.Point(lon, lat))
    longitudes, latitudes = shapely.get_coordinates(lines)[::2].T
    return float(compute_distance_m(latitudes, longitudes, lat, lon).min())


def _create_latitude_first_error(path: Path) -> InputError:
    return InputError(
        f"{path} has latitude first, but positions must be longitude, latitude: swap each pair of coordinates",
        code="assets_latitude_first",
    )


def _create_unreadable_error(path: Path) -> InputError:
    return InputError(
        f"{path} is not readable as GeoJSON, a GeoPackage or a shapefile: export it again. A shapefile needs "
        "its .shx and .dbf files beside it",
        code="assets_unreadable",
    )
