"""Write feature tables as the layers of a GeoPackage."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely

from skymend_client.inspection.outputs.exports import FeatureTable
from skymend_common.utils.atomic import write_atomic


def write_geopackage(path: Path, layers: Mapping[FeatureTable, str]) -> None:
    """Write each table of `layers` in WGS 84, with its geometry type, such as "MultiPolygon"."""
    from pyogrio import errors, raw

    with tempfile.TemporaryDirectory() as directory:  # GDAL takes only UTF-8 paths, which `path` need not be.
        temporary_path = Path(directory, "layers.gpkg")
        for table, geometry_type in layers.items():
            columns = [[row[name] for row in table.rows] for name in table.columns]
            try:
                raw.write(
                    str(temporary_path),
                    shapely.to_wkb(table.geometries_lonlat),
                    list(map(_build_array, columns, table.columns.values())),
                    list(table.columns),
                    field_mask=[np.array([value is None for value in column], bool) for column in columns],
                    layer=table.name,
                    driver="GPKG",
                    geometry_type=geometry_type,
                    crs="EPSG:4326",
                    promote_to_multi=True,
                    dataset_options={"VERSION": "1.2"},  # Older QGIS and ArcGIS warn of any later one.
                )
            except (errors.DataSourceError, errors.DataLayerError) as error:
                raise OSError(f"{path} cannot be written: {error}") from error
        write_atomic(path, temporary_path.read_bytes())


def _build_array(values: list, dtype: type) -> np.ndarray:
    if dtype is str:
        return np.array([value and value.encode(errors="replace").decode() for value in values], object)
    return np.array([value or 0 for value in values], dtype)
