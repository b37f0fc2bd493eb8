"""Serialise GeoJSON feature collections (RFC 7946). Coordinates are WGS 84 longitude and latitude."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import shapely

Feature = dict[str, object]

_POLYGON_DECIMALS = 10


def build_feature(geometry_type: str, coordinates: object, /, **properties: object) -> Feature:
    """Return a feature of `geometry_type`, such as "Point". Its geometry is null if `coordinates` is None."""
    geometry = None if coordinates is None else {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def format_feature_collection(features: Iterable[Feature], *, end: str = "\n") -> str:
    """Return `features` as a collection on one line, followed by `end`. A non-finite number raises ValueError."""
    return _wrap_features(", ".join(json.dumps(feature, allow_nan=False) for feature in features)) + end


def format_polygon_collection(
    properties: Sequence[Mapping[str, object]], polygons_lonlat: Sequence[shapely.Geometry | None]
) -> str:
    """Return a collection with one feature per line, which pairs `properties` with `polygons_lonlat`.

    Every geometry is written as a MultiPolygon, so that a GIS opens a single layer. None gives a null geometry.
    """
    multipolygons = np.array(
        [
            shapely.MultiPolygon([polygon]) if isinstance(polygon, shapely.Polygon) else polygon
            for polygon in polygons_lonlat
        ],
        object,
    )
    rounded = shapely.transform(multipolygons, lambda points: points.round(_POLYGON_DECIMALS))
    geometries = shapely.to_geojson(shapely.orient_polygons(rounded))
    lines = (
        f'{{"type": "Feature", "properties": {json.dumps(row, allow_nan=False)}, "geometry": {geometry or "null"}}}'
        for row, geometry in zip(properties, geometries, strict=True)
    )
    return _wrap_features("\n" + ",\n".join(lines) + "\n") + "\n"


def _wrap_features(serialized_features: str) -> str:
    return f'{{"type": "FeatureCollection", "features": [{serialized_features}]}}'
