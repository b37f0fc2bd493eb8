"""Read the position and the attitude in the XMP of DJI, Autel, Parrot, Skydio, Teal and Pix4D's schema.

Packets are searched by pattern, since cameras write XML that is malformed, or split over several packets.
"""

import math
import re

_PROPERTY = re.compile(r"""(?<![\w-])[\w-]{1,40}:(\w{1,60})(?:\s*=\s*["']([^"'<>]*)["']|>([^<]*)<)""")
_GDAL_EXIF_ITEM = re.compile(r'<Item name="EXIF_(\w+)"[^<>]*>([^<]*)<')
_NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d\d?)?)(?:/([1-9]\d*))?")
_PROPERTY_NAMES = {
    "height_m": ("RelativeAltitude", "AboveGroundAltitude"),
    "roll_deg": ("FlightRollDegree", "PlatformRoll"),
    "pitch_deg": ("FlightPitchDegree", "PlatformPitch"),
    "yaw_deg": ("FlightYawDegree", "PlatformYaw"),
    "gimbal_roll_deg": ("GimbalRollDegree", "CameraRollDegree", "CameraRoll"),
    "gimbal_pitch_deg": ("GimbalPitchDegree", "CameraPitchDegree", "CameraPitch"),
    "gimbal_yaw_deg": ("GimbalYawDegree", "CameraYawDegree", "CameraYaw"),
}
_SKYDIO_STRUCTURES = {"": "VehicleOrientationNED", "gimbal_": "CameraOrientationNED"}
_AXES = "roll", "pitch", "yaw"
_AUTEL_CAMERA = re.compile(r"autel|\bx[lt]7\d\d", re.IGNORECASE)
_MIN_AUTEL_PITCH_FROM_NADIR_DEG = -2.0
"""Autel's gimbals stop at nadir, so a lower pitch is measured from the horizon."""
_MIN_PITCH_FROM_NADIR_DEG = -45.0
"""A camera that is fixed to an airframe tilts backwards too, but not by this much."""


class XmpProperties:
    """The simple properties of `text`, by name without the namespace and in any case. The first of a name is used."""

    def __init__(self, text: str, gdal_metadata: str = "") -> None:
        """`gdal_metadata` is the TIFF tag into which GDAL moves the EXIF of a photo that it converts."""
        self.text = text
        items = [(name, attribute or content) for name, attribute, content in _PROPERTY.findall(text)]
        items += _GDAL_EXIF_ITEM.findall(gdal_metadata)
        self._values = {name.lower(): value.strip() for name, value in reversed(items) if value.strip()}

    def get_text(self, *names: str) -> str:
        """Return the value of the first of `names` that exists, or ""."""
        return next((self._values[name.lower()] for name in names if name.lower() in self._values), "")

    def get_number(self, *names: str) -> float:
        """Return the first of `names` that is a decimal or a rational, or NaN."""
        matches = (_NUMBER.fullmatch(self.get_text(name).strip("()")) for name in names)
        return next((float(match[1]) / float(match[2] or 1) for match in matches if match), math.nan)

    def get_structure(self, name: str) -> "XmpProperties":
        """Return the fields of the structure `name`, which may be attributes or elements."""
        match = re.search(rf":{name}\b(.{{0,2000}}?)(?:/>|</[\w-]+:{name}>)", self.text, re.DOTALL)
        return XmpProperties(match[1] if match else "")


def parse_attitude(properties: XmpProperties, camera: str) -> dict[str, float]:
    """Return the height and the angles, or NaN, by the names of `Track`'s series. `camera` is the make and model."""
    values = {key: properties.get_number(*names) for key, names in _PROPERTY_NAMES.items()}
    for prefix, name in _SKYDIO_STRUCTURES.items():
        if math.isfinite((structure := properties.get_structure(name)).get_number("Pitch")):
            values |= {f"{prefix}{axis}_deg": structure.get_number(axis) for axis in _AXES}
    gimbal_keys = [f"gimbal_{axis}_deg" for axis in _AXES]
    if properties.get_text("GimbalPitchDegree") and all(values[key] == 0 for key in gimbal_keys):
        values |= dict.fromkeys(gimbal_keys, math.nan)  # DJI's placeholder, where the camera is not sent the angles.
    is_autel = bool(_AUTEL_CAMERA.search(camera) or "Autel" in properties.text)
    has_pix4d_schema = is_autel or bool(re.search(r"(pix4d|sensefly)\.com/camera", properties.text, re.IGNORECASE))
    pitch_deg = properties.get_number("Pitch")
    if math.isnan(values["gimbal_pitch_deg"]) and has_pix4d_schema and math.isfinite(pitch_deg):
        # The schema measures pitch from nadir, but some of Autel's cameras write it from the horizon.
        is_from_nadir = pitch_deg >= (_MIN_AUTEL_PITCH_FROM_NADIR_DEG if is_autel else _MIN_PITCH_FROM_NADIR_DEG)
        values["gimbal_pitch_deg"] = pitch_deg - 90 if is_from_nadir else pitch_deg
        values["gimbal_yaw_deg"] = properties.get_number("Yaw")
        values["gimbal_roll_deg"] = properties.get_number("Roll")
    return values


def parse_position(properties: XmpProperties) -> dict[str, float]:
    """Return `lat`, `lon` and `altitude_m`, each NaN if it is missing."""
    altitude_sign = -1 if properties.get_text("GPSAltitudeRef") in ("1", "0x01") else 1
    altitude_m = properties.get_number("AbsoluteAltitude")
    return {
        "lat": _parse_coordinate(properties, "GPSLatitude", "Latitude"),
        "lon": _parse_coordinate(properties, "GPSLongitude", "GPSLongtitude", "Longitude"),
        "altitude_m": altitude_m if math.isfinite(altitude_m) else altitude_sign * properties.get_number("GPSAltitude"),
    }


def _parse_coordinate(properties: XmpProperties, *names: str) -> float:
    """Parse signed degrees, XMP's `46,30.5N`, or GDAL's `(46) (30) (30)` with a separate hemisphere."""
    text = properties.get_text(*names)
    parts = [float(value) / float(divisor or 1) for value, divisor in _NUMBER.findall(text)]
    if not 1 <= len(parts) <= 3:
        return math.nan
    degrees = sum(abs(part) / 60**index for index, part in enumerate(parts))
    is_negative = text.startswith("-") or (text + properties.get_text(f"{names[0]}Ref")).upper().endswith(("S", "W"))
    return -degrees if is_negative else degrees
