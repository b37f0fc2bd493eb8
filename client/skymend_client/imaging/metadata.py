"""Read image headers and geotags: the position from EXIF, and the height and angles from the vendor's XMP."""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from skymend_client.imaging.camera_tags import (
    Band,
    LensCalibration,
    detect_band,
    excludes_digital_zoom,
    parse_dewarp_data,
)
from skymend_client.imaging.image_files import open_image_file
from skymend_client.imaging.xmp import XmpProperties, parse_attitude, parse_position

_READ_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError)
_GDAL_METADATA_TAG = 42112
_IMAGE_TAGS = ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.DateTime
_XMP_FALLBACK_TAGS = (
    ExifTags.Base.Make,
    ExifTags.Base.Model,
    ExifTags.Base.DateTimeOriginal,
    ExifTags.Base.FocalLengthIn35mmFilm,
    ExifTags.Base.DigitalZoomRatio,
)
_FULL_FRAME_DIAGONAL_MM = 43.27
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}


@dataclass(frozen=True)
class ImageHeader:
    """The format and the dimensions of an image file."""

    size: tuple[int, int]
    """Width and height as stored, before `orientation` is applied."""
    format: str | None
    """Pillow's name of the format, such as "JPEG"."""
    orientation: int
    """The EXIF orientation, where 1 is upright."""

    @property
    def is_transposed(self) -> bool:
        """Whether applying `orientation` swaps width and height."""
        return self.orientation in (5, 6, 7, 8)

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.is_transposed else self.size


@dataclass(frozen=True)
class Geotag:
    """The capture metadata of a photo."""

    path: Path
    size: tuple[int, int]
    """Width and height as stored, before the EXIF orientation is applied."""
    capture_time: datetime | None
    camera: str | None
    """Make and model."""
    serial_number: str | None
    values: dict[str, float]
    """Position, attitude and focal length, keyed by the names of `Track`'s series. A missing value is NaN.

    `focal_length_35mm` includes the digital zoom.
    """
    band: Band
    calibration: LensCalibration | None


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the stored width and height, or None if `path` is not a readable image.

    This is faster than `read_header` on a PNG, which Pillow decodes in search of a trailing EXIF chunk.
    """
    try:
        with open_image_file(path) as image:
            return image.size
    except _READ_ERRORS:
        return None


def read_header(path: Path) -> ImageHeader | None:
    """Return the header of `path`, or None if it is not a readable image."""
    try:
        with open_image_file(path) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            return ImageHeader(image.size, image.format, orientation)
    except _READ_ERRORS:
        return None


def read_geotag(path: Path) -> Geotag | None:
    """Return the capture metadata of `path`, or None if it is not a readable image."""
    try:
        with open_image_file(path) as image:
            exif = image.getexif()
            # A TIFF's tags are read lazily, and so only while it is open.
            tags = {tag: exif.get(tag) for tag in (*_IMAGE_TAGS, _GDAL_METADATA_TAG)} | exif.get_ifd(ExifTags.IFD.Exif)
            gps_tags = exif.get_ifd(ExifTags.IFD.GPSInfo)
            xmp_text = (image.info.get("xmp") or b"").decode(errors="replace")
            size = image.size
            is_gray = len(image.getbands()) == 1
    except _READ_ERRORS:
        return None
    properties = XmpProperties(xmp_text, str(tags[_GDAL_METADATA_TAG] or ""))
    for tag in _XMP_FALLBACK_TAGS:
        tags[tag] = tags.get(tag) or properties.get_text(tag.name) or None
    camera = " ".join(str(tags[tag] or "").strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model)).strip()
    values = parse_attitude(properties, camera) | _read_position(gps_tags, properties)
    if math.isnan(values["gimbal_yaw_deg"]):
        values["gimbal_yaw_deg"] = _to_float(gps_tags.get(ExifTags.GPS.GPSImgDirection))
    focal_35mm = _compute_focal_35mm(tags, size)
    zoom = _to_float(tags[ExifTags.Base.DigitalZoomRatio]) or math.nan
    if "drone-dji" in xmp_text and excludes_digital_zoom(focal_35mm, zoom):
        focal_35mm *= zoom
    values |= {"focal_length_35mm": focal_35mm, "digital_zoom": zoom}
    nominal_focal_px = focal_35mm / _FULL_FRAME_DIAGONAL_MM * math.hypot(*size)
    return Geotag(
        path,
        size,
        _parse_capture_time(tags),
        camera or None,
        tags.get(ExifTags.Base.BodySerialNumber),
        values,
        detect_band(path, properties, camera, size, is_gray),
        None if zoom > 1 else parse_dewarp_data(properties, size, nominal_focal_px),
    )


def _read_position(gps_tags: dict[int, Any], properties: XmpProperties) -> dict[str, float]:
    """Return `lat`, `lon` and `altitude_m` from EXIF, or from XMP where EXIF has none."""
    is_below_sea_level = gps_tags.get(ExifTags.GPS.GPSAltitudeRef) in (1, b"\x01")
    position = {
        "lat": _parse_degrees(gps_tags.get(ExifTags.GPS.GPSLatitude), gps_tags.get(ExifTags.GPS.GPSLatitudeRef)),
        "lon": _parse_degrees(gps_tags.get(ExifTags.GPS.GPSLongitude), gps_tags.get(ExifTags.GPS.GPSLongitudeRef)),
        "altitude_m": _to_float(gps_tags.get(ExifTags.GPS.GPSAltitude)) * (-1 if is_below_sea_level else 1),
    }
    has_fix = abs(position["lat"]) + abs(position["lon"]) > 0
    return position | {
        key: value
        for key, value in parse_position(properties).items()
        if math.isfinite(value) and (not has_fix or math.isnan(position[key]))
    }


def _to_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan


def _parse_degrees(parts: Any, hemisphere: Any) -> float:
    """Convert `parts` (degrees, minutes, seconds) to degrees, negative in the southern or western `hemisphere`."""
    parts = parts if isinstance(parts, tuple) and parts else (parts,)
    degrees = sum(_to_float(part) / 60**index for index, part in enumerate(parts))
    return -abs(degrees) if str(hemisphere).upper().startswith(("S", "W")) else degrees


def _compute_focal_35mm(exif_tags: dict[int, Any], size: tuple[int, int]) -> float:
    """Return the tagged 35 mm equivalent focal length, or derive it from the focal plane resolution, or return NaN."""
    if (focal_35mm := _to_float(exif_tags.get(ExifTags.Base.FocalLengthIn35mmFilm))) > 0:
        return focal_35mm
    unit_mm = _MM_PER_RESOLUTION_UNIT.get(exif_tags.get(ExifTags.Base.FocalPlaneResolutionUnit, 2), math.nan)
    pixels_per_mm = _to_float(exif_tags.get(ExifTags.Base.FocalPlaneXResolution)) / unit_mm
    # The resolution refers to the image as the camera wrote it, which may have been downscaled since.
    diagonal_px = math.hypot(*size) * _to_float(exif_tags.get(ExifTags.Base.ExifImageWidth) or size[0]) / size[0]
    focal_mm = _to_float(exif_tags.get(ExifTags.Base.FocalLength))
    return focal_mm * pixels_per_mm / diagonal_px * _FULL_FRAME_DIAGONAL_MM or math.nan


def _parse_capture_time(exif_tags: dict[int, Any]) -> datetime | None:
    tag_value = exif_tags.get(ExifTags.Base.DateTimeOriginal) or exif_tags.get(ExifTags.Base.DateTime) or ""
    timestamp = str(tag_value).strip("\0 ")
    subseconds = str(exif_tags.get(ExifTags.Base.SubsecTimeOriginal) or "0").strip("\0 ") or "0"
    utc_offset = str(exif_tags.get(ExifTags.Base.OffsetTimeOriginal) or "").strip("\0 :")
    try:
        if "T" in timestamp:  # XMP uses ISO 8601.
            return datetime.fromisoformat(timestamp)
        return datetime.fromisoformat(f"{timestamp.replace(':', '-', 2)}.{subseconds}{utc_offset}")
    except ValueError:
        return None
