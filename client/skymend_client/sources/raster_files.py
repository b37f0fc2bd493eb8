"""Open a georeferenced raster: a GeoTIFF, a JPEG 2000 file, a GDAL mosaic (VRT), or an image with a world file."""

import warnings
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import affine
import rasterio
from rasterio.crs import CRS
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

from skymend_client.imaging.file_names import MOSAIC_SUFFIX, RASTER_DRIVERS, find_sidecar, find_world_file
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_file_name
from skymend_common.utils.text_files import read_small_text

_MAX_PHOTO_PIXELS = 80e6
_MAX_MOSAIC_DEPTH = 4
_MAX_PIXEL_DEG = 1e-4
"""A smaller pixel is in degrees: it would be 0.1 mm in metres."""


def is_orthophoto(path: Path) -> bool:
    """Return whether the raster at `path` is georeferenced, or too large to be read as one photo."""
    if path.suffix.lower() == MOSAIC_SUFFIX:
        return True
    try:
        with open_raster(path) as dataset:
            is_georeferenced = _has_transform(dataset) or find_world_file(path) is not None
            return is_georeferenced or dataset.width * dataset.height > _MAX_PHOTO_PIXELS
    except RasterioError:
        return False


def open_raster(path: Path) -> rasterio.DatasetReader:
    driver = RASTER_DRIVERS[path.suffix.lower()]
    name = str(path.absolute())
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        if decode_file_name(name) == name:
            return rasterio.open(path.absolute(), driver=driver)
        # rasterio accepts only UTF-8 names.
        return rasterio.open(quote(name, errors="surrogateescape"), driver=driver, opener=_open_quoted_path)


def _open_quoted_path(name: str, mode: str = "rb") -> IO[bytes]:
    return Path(unquote(name, errors="surrogateescape")).open("rb")


def validate_mosaic(path: Path, depth: int = 0) -> None:
    """Raise `InputError` unless every source of the VRT at `path` is a local file. GDAL would fetch a URL."""
    from lxml import etree

    try:
        root = etree.fromstring(path.read_bytes(), etree.XMLParser(resolve_entities=False, no_network=True))
    except etree.XMLSyntaxError as error:
        raise InputError(
            f"{path} is not a valid VRT ({error}): build it again with gdalbuildvrt", code="orthophoto_mosaic_invalid"
        ) from error
    elements = (item for item in root.iter("{*}*") if item.tag.lower().endswith(("sourcefilename", "sourcedataset")))
    for name, is_relative in {(item.text or "", item.get("relativeToVRT") == "1") for item in elements}:
        source_path = path.parent / name.replace("\\", "/") if is_relative else Path(name)
        if not source_path.is_file() or depth == _MAX_MOSAIC_DEPTH:
            raise InputError(
                f"{path} refers to {name}, which is not a local raster file: restore it, or build the mosaic again",
                code="orthophoto_mosaic_source_missing",
            )
        if source_path.suffix.lower() == MOSAIC_SUFFIX:
            validate_mosaic(source_path, depth + 1)


def read_georeference(path: Path, dataset: rasterio.DatasetReader) -> tuple[affine.Affine, CRS | None]:
    """Return the geotransform and the CRS of `dataset`, or else of the world file and the .prj file beside `path`.

    The CRS is None without a geotransform, since it alone gives no position.
    """
    transform = dataset.transform
    if not (_has_transform(dataset) and dataset.crs) and (world_path := find_world_file(path)):
        transform = _read_world_file(world_path)
    elif not _has_transform(dataset):
        return transform, None
    if dataset.crs:
        return transform, dataset.crs
    if crs_path := find_sidecar(path, ".prj"):
        try:
            return transform, CRS.from_wkt(read_small_text(crs_path).strip(), morph_from_esri_dialect=True)
        except CRSError as error:
            raise InputError(
                f"{crs_path} is not a coordinate system in WKT: export it again", code="orthophoto_crs_invalid"
            ) from error
    is_in_degrees = abs(transform.determinant) < _MAX_PIXEL_DEG**2 and abs(transform.c) <= 180 and abs(transform.f) < 90
    return transform, CRS.from_epsg(4326) if is_in_degrees else None


def _has_transform(dataset: rasterio.DatasetReader) -> bool:
    return not (dataset.transform.is_identity or dataset.transform.is_degenerate)


def _read_world_file(path: Path) -> affine.Affine:
    """GDAL ignores a world file that has a byte order mark."""
    try:
        transform = affine.loadsw(read_small_text(path).replace(",", "."))
        if abs(transform.determinant) > 0:
            return transform
    except ValueError:
        pass
    raise InputError(
        f"{path} must be a world file of six numbers, with a pixel size that is not zero: export it again",
        code="orthophoto_world_file_invalid",
    )
