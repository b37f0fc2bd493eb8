"""Naming conventions of image files. This module imports no image library."""

import re
from collections.abc import Iterable
from pathlib import Path

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
RAW_SUFFIX = ".dng"
IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    ".avif",
    ".bmp",
    ".jfif",
    ".jp2",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
    RAW_SUFFIX,
}
UNSUPPORTED_IMAGE_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".gpr", ".iiq", ".nef", ".orf", ".raf", ".rw2"})
"""Proprietary raw formats."""
MOSAIC_SUFFIX = ".vrt"
STILL_SUFFIXES = IMAGE_SUFFIXES | {MOSAIC_SUFFIX}
"""A source file with any other suffix is opened as a video."""
RASTER_DRIVERS = {
    ".jp2": "JP2OpenJPEG",
    ".jpeg": "JPEG",
    ".jpg": "JPEG",
    ".png": "PNG",
    ".tif": "GTiff",
    ".tiff": "GTiff",
    MOSAIC_SUFFIX: "VRT",
}
"""GDAL's driver for each format of orthophoto."""
SUBTITLE_SUFFIXES = ".srt", ".ass"
INDEX_MASK_SUFFIX = ".objects.png"
"""It follows the stem of the image whose pixels it labels with objects."""
OVERLAY_SUFFIX = ".objects.overlay.jpg"
"""It follows the stem of the image that `segment` drew its index mask on."""
MEDIA_DIRECTORY_PATTERN = "media-[0-9a-f]+"
"""The name of the directory in which an inspection stores its images."""
_THERMAL_STEM = re.compile(r"DJI_[\d_]+_(T|THRM)(_.*)?|IRX_\d+", re.IGNORECASE)


def has_thermal_name(path: Path) -> bool:
    """Return whether `path` is named as DJI and Autel name the files of a thermal camera."""
    return bool(_THERMAL_STEM.fullmatch(path.stem))


def drop_raw_duplicates(paths: Iterable[Path]) -> list[Path]:
    """Return the images `paths` without each raw file that the camera also saved in a developed format."""
    paths = list(paths)
    developed_stems = {path.with_suffix("") for path in paths if path.suffix.lower() != RAW_SUFFIX}
    return [path for path in paths if path.suffix.lower() != RAW_SUFFIX or path.with_suffix("") not in developed_stems]


def find_sidecar(path: Path, *suffixes: str) -> Path | None:
    """Return the first other file that has the stem of `path` and one of `suffixes`, in upper or lower case."""
    candidates = (path.with_suffix(cased) for suffix in suffixes for cased in (suffix.upper(), suffix.lower()))
    return next((candidate for candidate in candidates if candidate != path and candidate.is_file()), None)


def find_world_file(path: Path) -> Path | None:
    """Return the world file of the image at `path`, such as `x.tfw`, `x.tifw` or `x.wld` for `x.tif`."""
    return find_sidecar(path, f"{path.suffix[:2]}{path.suffix[-1]}w", f"{path.suffix}w", ".wld")


def may_be_orthophoto(path: Path) -> bool:
    """Return whether the format of `path` or a file beside it can georeference it. This avoids importing GDAL."""
    driver = RASTER_DRIVERS.get(path.suffix.lower())
    if driver in ("JPEG", "PNG"):
        return bool(find_world_file(path)) or path.with_name(f"{path.name}.aux.xml").is_file()
    return driver is not None
