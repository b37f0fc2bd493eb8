"""Read ground control points in OpenDroneMap's `gcp_list.txt` format."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyproj

from skymend_client.flight_logs.text_lines import decode_normalized_text
from skymend_common.utils.errors import InputError

MAX_CONTROL_FILE_BYTES = 2**24
_LINE_FORMAT = "east north height column row photo [name]"
_UTM_PATTERN = re.compile(r"WGS\s*84\s+UTM\s+(\d{1,2})\s*([NS])", re.IGNORECASE)
_NAMES_PATTERN = re.compile(r"(.*?\.(?:jpe?g|tiff?|png|webp|bmp))(?:\s+(\S+).*)?|(\S+)(?:\s+(\S+).*)?", re.IGNORECASE)
"""A photo's name, which may contain spaces if it has an image suffix, and an optional point name."""
_COMMENT_PATTERN = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|sep=")
"""A spreadsheet error such as #REF! is not a comment."""


@dataclass(frozen=True)
class ControlPoint:
    """A surveyed position, and its observations in the photos."""

    name: str
    lat: float
    lon: float
    altitude_m: float
    """NaN if it was not surveyed."""
    marks: dict[str, tuple[float, float]]
    """Its pixel in each photo, by the photo's name."""

    @property
    def is_check_point(self) -> bool:
        """Whether the point is excluded from the fit, so that its error is an independent estimate."""
        return self.name.upper().startswith("CHK-")


def read_control_points(path: Path) -> list[ControlPoint]:
    """Parse the file at `path`: a coordinate system, then one line per mark. Marks at one position form one point."""
    if (byte_count := path.stat().st_size) > MAX_CONTROL_FILE_BYTES:
        raise InputError(
            f"{path} is too large for a list of control points: the limit is {MAX_CONTROL_FILE_BYTES:,} bytes, "
            f"got {byte_count:,}. Give lines of {_LINE_FORMAT}",
            code="control_file_too_large",
        )
    stripped_lines = (line.strip(' \t,;"') for line in decode_normalized_text(path.read_bytes(), path).splitlines())
    lines = [
        (number, line) for number, line in enumerate(stripped_lines, 1) if line and not _COMMENT_PATTERN.match(line)
    ]
    if len(lines) < 2:
        raise _build_no_points_error(path)
    crs = _parse_crs(path, lines[0][1])
    transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    metres_per_unit = crs.axis_info[-1].unit_conversion_factor if crs.is_projected else 1.0
    marks: dict[tuple[float, float, float], dict[str, tuple[float, float]]] = defaultdict(dict)
    names: dict[tuple[float, float, float], str] = {}
    for number, line in lines[1:]:
        if not marks and len(re.findall(r"\d+", line)) < 4:  # A header row.
            continue
        (east, north, height, column, row), photo_name, point_name = _parse_mark(f"{path}, line {number}", line)
        lon, lat = transformer.transform(east, north)
        if not (abs(lat) <= 84 and abs(lon) <= 180):
            raise InputError(
                f"{path}, line {number}: {east}, {north} is not a position in {crs.name}. Put east or longitude first",
                code="control_position_out_of_range",
            )
        # Keys compare NaN by identity, so use the one `math.nan` object.
        position = lat, lon, math.nan if math.isnan(height) else height * metres_per_unit
        marks[position][photo_name] = column + 0.5, row + 0.5
        names.setdefault(position, point_name or f"line {number}")
    if not marks:
        raise _build_no_points_error(path)
    return [ControlPoint(names[position], *position, pixels) for position, pixels in marks.items()]


def _build_no_points_error(path: Path) -> InputError:
    return InputError(
        f"{path} lists no control point. Give a coordinate system, then lines of {_LINE_FORMAT}",
        code="control_no_points",
    )


def _parse_crs(path: Path, line: str) -> pyproj.CRS:
    if zone := _UTM_PATTERN.fullmatch(line):
        line = f"EPSG:{(32600 if zone[2].upper() == 'N' else 32700) + int(zone[1])}"
    with suppress(pyproj.exceptions.CRSError):
        crs = pyproj.CRS(line)
        # PROJ matches names approximately, so it would accept a title as some coordinate system.
        is_exact_name = crs.name.lower().replace(" ", "") == line.lower().replace(" ", "")
        if (re.search(r"[:+\[]|^\d+$", line) or is_exact_name) and (crs.is_projected or crs.is_geographic):
            return crs
    raise InputError(
        f"{path} must begin with its coordinate system, such as EPSG:32632 or WGS84 UTM 32N", code="control_invalid_crs"
    )


def _parse_mark(location: str, line: str) -> tuple[list[float], str, str | None]:
    """Return the five numbers, the photo's name and the point's name in `line`. Errors name `location`."""
    # A comma is a decimal separator whenever something else separates the fields.
    is_comma_separated = len(re.split(r"[\s;]+", re.sub(r",\s+", ",", line))) < 6
    fields = re.split(r"\s*,\s*" if is_comma_separated else r"[\s;]+", line.replace('"', ""), maxsplit=5)
    try:
        numbers = [float(field.replace(",", ".")) for field in fields[:5]]
        names = _NAMES_PATTERN.fullmatch(re.sub(r"[,;]", " ", fields[5]).strip())
    except (ValueError, IndexError):
        names = None
    if names and re.match(r"[\d.]+\s", names[0]):
        raise InputError(
            f"{location} has more than five numbers before its photo. Write numbers without thousands separators",
            code="control_too_many_numbers",
        )
    if not names or not (np.abs([*numbers[:2], np.nan_to_num(numbers[2]), *numbers[3:]]) < 1e9).all():
        raise InputError(
            f"{location} must have the format {_LINE_FORMAT}. Correct or remove it", code="control_invalid_line"
        )
    return numbers, (names[1] or names[3]).replace("\\", "/"), names[2] or names[4]
