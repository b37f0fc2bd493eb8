"""Write images with EXIF and XMP geotags, in the format of a DJI drone."""

from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from skymend_client.mapping.inputs.survey import Shot
from skymend_common.utils.atomic import atomic_path

_XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/"
 drone-dji:RelativeAltitude="{0.height_m:+.2f}" drone-dji:GimbalRollDegree="{0.roll_deg:+.2f}"
 drone-dji:GimbalYawDegree="{0.yaw_deg:+.2f}" drone-dji:GimbalPitchDegree="{0.pitch_deg:+.2f}"/>
</rdf:RDF></x:xmpmeta>"""


def write_geotagged_image(shot: Shot, rgb: np.ndarray, capture_time: datetime | None = None) -> Path:
    """Write `rgb` as a JPEG to `shot.path`, and return that path. GPS tags are omitted if `shot` has no position."""
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Skymend"
    exif[ExifTags.Base.Model] = shot.camera
    time_tags = {ExifTags.Base.DateTimeOriginal: f"{capture_time:%Y:%m:%d %H:%M:%S}"} if capture_time else {}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: round(shot.focal_35mm), **time_tags}
    if shot.has_position:
        exif[ExifTags.IFD.GPSInfo] = {
            ExifTags.GPS.GPSLatitudeRef: "N" if shot.lat >= 0 else "S",
            ExifTags.GPS.GPSLatitude: _to_sexagesimal(shot.lat),
            ExifTags.GPS.GPSLongitudeRef: "E" if shot.lon >= 0 else "W",
            ExifTags.GPS.GPSLongitude: _to_sexagesimal(shot.lon),
            ExifTags.GPS.GPSAltitudeRef: bytes([bool(shot.altitude_m < 0)]),
            ExifTags.GPS.GPSAltitude: round(abs(float(shot.altitude_m)), 3),
        }
    with atomic_path(shot.path) as temporary_path:
        Image.fromarray(rgb).save(temporary_path, quality=92, exif=exif, xmp=_XMP_TEMPLATE.format(shot).encode())
    return shot.path


def _to_sexagesimal(degrees: float) -> tuple[float, float, float]:
    minutes, seconds = divmod(abs(float(degrees)) * 3600, 60)
    return *divmod(minutes, 60), round(seconds, 5)
