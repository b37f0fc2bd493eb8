"""Interpret the tags that describe a camera: its spectral band, its lens calibration and its digital zoom."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from skymend_client.imaging.file_names import has_thermal_name
from skymend_client.imaging.xmp import XmpProperties

Band = Literal["colour", "thermal", "multispectral"]

_THERMAL_SOURCE = re.compile(r"infrared|thermal|\blwir\b|\bir\b", re.IGNORECASE)
_THERMAL_MODEL = re.compile(r"\b(boson|lepton|tau ?2?|vue|ir|lwir)\b", re.IGNORECASE)
_THERMAL_MAKE = re.compile(r"dji|flir|autel|skydio|parrot|teal|yuneec|workswell|\bx[lt]7\d\d", re.IGNORECASE)
_THERMAL_SENSOR_SIZES = (640, 512), (1280, 1024), (336, 256), (320, 256)
_DUAL_CAMERA_THERMAL_SIZES = {"DJI FC2403": (640, 480)}
"""The Mavic 2 Enterprise Dual gives both of its cameras one model name."""
_DJI_LENSES_35MM = 22, 24, 26, 28, 70, 161, 162, 166, 168
"""The equivalent focal lengths of DJI's fixed lenses that have a digital zoom."""
_DJI_WIDE_LENS_35MM = 24
_MAX_FOCAL_MISMATCH = 0.2


@dataclass(frozen=True)
class LensCalibration:
    """A factory calibration in Brown's model, in pixels of the image as it is stored."""

    focal_px: float
    centre_offset_px: tuple[float, float]
    """From the image centre to the principal point."""
    distortion: tuple[float, ...]
    """k1, k2, p1, p2, k3."""

    def apply_orientation(self, orientation: int) -> "LensCalibration":
        """Return the calibration of the image after the rotation of its EXIF `orientation`."""
        rotation = {3: -1, 6: 1j, 8: -1j}.get(orientation, 1)
        k1, k2, p1, p2, k3 = self.distortion
        offset = complex(*self.centre_offset_px) * rotation
        tangential = complex(p2, p1) * rotation
        return LensCalibration(
            self.focal_px, (offset.real, offset.imag), (k1, k2, tangential.imag, tangential.real, k3)
        )


def detect_band(path: Path, properties: XmpProperties, camera: str, size: tuple[int, int], is_gray: bool) -> Band:
    """Return what the photo at `path` records. A thermal photo is often an ordinary RGB JPEG in false colours."""
    source = properties.get_text("ImageSource", "CameraSource")
    band_name = properties.get_text("BandName") or properties.get_structure("BandName").get_text("li")
    if _THERMAL_SOURCE.search(source.replace("_", " ")) or re.search("lwir|thermal", band_name, re.IGNORECASE):
        return "thermal"
    if band_name and is_gray:
        return "multispectral"
    has_thermal_size = size in _THERMAL_SENSOR_SIZES and bool(_THERMAL_MAKE.search(camera))
    has_thermal_size = has_thermal_size or _DUAL_CAMERA_THERMAL_SIZES.get(camera) == size
    is_thermal = has_thermal_name(path) or _THERMAL_MODEL.search(camera) or has_thermal_size
    return "thermal" if is_thermal and not source else "colour"


def parse_dewarp_data(
    properties: XmpProperties, size: tuple[int, int], nominal_focal_px: float
) -> LensCalibration | None:
    """Return DJI's calibration of an image of `size`, or None if it has none or the camera has applied it.

    `nominal_focal_px`, which may be NaN, reveals an image that was resized after capture.
    """
    try:
        focal_x, focal_y, offset_x, offset_y, *distortion = map(
            float, properties.get_text("DewarpData").rpartition(";")[2].split(",")
        )
    except ValueError:
        return None
    focal_px = (focal_x + focal_y) / 2
    is_valid = len(distortion) == 5 and focal_px > 0 and math.isfinite(focal_px + offset_x + offset_y + sum(distortion))
    if not is_valid or properties.get_number("DewarpFlag") == 1:
        return None
    original_centre_px = properties.get_number("CalibratedOpticalCenterX")
    scale = size[0] / (2 * original_centre_px) if original_centre_px > 0 else 1.0
    if abs(scale - 1) < 0.02:  # The tag may be the principal point, and not exactly half of the width.
        scale = 1.0
    if abs(scale * focal_px / nominal_focal_px - 1) > _MAX_FOCAL_MISMATCH:
        scale = nominal_focal_px / focal_px
    return LensCalibration(scale * focal_px, (scale * offset_x, scale * offset_y), tuple(distortion))


def excludes_digital_zoom(focal_35mm: float, digital_zoom: float) -> bool:
    """Return whether DJI's `focal_35mm` is that of the lens alone, and so must be multiplied by `digital_zoom`.

    No tag says so. A value that includes the zoom is a multiple of a lens's focal length, and not one itself.
    """
    is_zoomed_wide_lens = abs(focal_35mm / digital_zoom - _DJI_WIDE_LENS_35MM) < 0.5 if digital_zoom > 1 else True
    return focal_35mm in _DJI_LENSES_35MM and not is_zoomed_wide_lens
