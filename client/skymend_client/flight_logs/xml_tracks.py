"""GPX, KML and KMZ. Elements are matched by local name, because exporters use non-standard namespaces."""

import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from lxml import etree

from skymend_client.flight_logs.cells import parse_numbers, parse_timestamps
from skymend_client.flight_logs.columns import METRES_PER_UNIT
from skymend_client.flight_logs.reading import MAX_DOCUMENT_MB
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track, join_lines
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_common.utils.errors import InputError

_PLANNED_NAME = re.compile(r"waypoint|planned|fence|rally|shadow", re.IGNORECASE)
_HOME_NAME = re.compile(r"\s*(home|take[- ]?off|launch)( ?(point|position|location))?\s*", re.IGNORECASE)
_MAX_HOME_DISTANCE_M = 10_000.0


def read_gpx(path: Path, options: LogOptions) -> Track:
    root, is_truncated = _parse_xml(path, path.read_bytes())
    groups = [list(segment.iter("{*}trkpt")) for segment in root.iter("{*}trkseg")]
    groups = [group for group in groups if group] or [list(route.iter("{*}rtept")) for route in root.iter("{*}rte")]

    def convert_points(points: list[etree._Element]) -> Track:
        lat, lon = (parse_numbers([point.get(key, "") for point in points]) for key in ("lat", "lon"))
        altitudes, times = ([point.findtext(key) or "" for point in points] for key in ("{*}ele", "{*}time"))
        return _build_line(path, "GPX", np.column_stack([lon, lat, parse_numbers(altitudes)]), times, "absolute")

    waypoints = list(root.iter("{*}wpt"))
    lines = [convert_points(points) for points in [group for group in groups if group] or [waypoints]]
    homes = [convert_points([point]) for point in waypoints if _is_home(point)]
    return _apply_options(_merge_lines(path, "GPX", lines, is_truncated), homes, options, "lat,lon")


def read_kml(path: Path, options: LogOptions) -> Track:
    return _read_kml_documents(path, "KML", [path.read_bytes()], options)


def read_kmz(path: Path, options: LogOptions) -> Track:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.lower().endswith(".kml")]
            if any(name.endswith(".wpml") for name in archive.namelist()):
                raise InputError(
                    f"{path}: this is a planned mission, not a flight log. Export the flight as CSV, GPX or KML",
                    code="log_is_mission",
                )
            if not members:
                raise InputError(
                    f"{path}: this archive contains no KML. Extract it, or export a workbook's sheet as CSV",
                    code="kmz_no_kml",
                )
            if sum(member.file_size for member in members) > MAX_DOCUMENT_MB * 1e6:
                raise InputError(
                    f"{path}: the archive unpacks to more than {MAX_DOCUMENT_MB} MB. Export fewer flights",
                    code="log_too_large",
                )
            return _read_kml_documents(path, "KMZ", [archive.read(member) for member in members], options)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path}: this archive is damaged or encrypted ({error}). Export the flight again", code="kmz_corrupt"
        ) from error


def _parse_xml(path: Path, content: bytes) -> tuple[etree._Element, bool]:
    """Return the root element of `content`, and whether its closing tag is missing."""
    parser = etree.XMLParser(recover=True, resolve_entities=False, no_network=True, huge_tree=True)
    try:
        root = etree.fromstring(content.lstrip(), parser)
    except etree.XMLSyntaxError:
        root = None
    if root is None:
        raise InputError(
            f"{path}: this XML cannot be parsed. Export the flight again as GPX or KML", code="log_invalid_xml"
        )
    return root, not re.search(rb"(gpx|kml)\s*>", content[-400:].replace(b"\0", b""))


def _get_texts(element: etree._Element, tag: str) -> list[str]:
    return [child.text or "" for child in element.iter("{*}" + tag)]


def _split_coordinates(element: etree._Element) -> list[list[str]]:
    text = re.sub(r",\s+", ",", " ".join(_get_texts(element, "coordinates")))
    return [point.split(",") for point in text.split()]


def _read_kml_documents(path: Path, format_name: str, documents: list[bytes], options: LogOptions) -> Track:
    """Prefer timed tracks, then line strings. Points are the last resort, because they are usually markers."""
    roots, truncation_flags = zip(*(_parse_xml(path, content) for content in documents), strict=True)

    def find_elements(tag: str) -> list[etree._Element]:
        elements = [element for root in roots for element in root.iterdescendants("{*}" + tag)]
        flown_elements = [
            element for element in elements if not _PLANNED_NAME.search(element.getparent().findtext("{*}name") or "")
        ]
        return flown_elements or elements

    def convert_element(element: etree._Element, coordinates: list[list[str]], times: list[str]) -> Track:
        cells = [cell for values in coordinates for cell in (*values, "", "", "")[:3]]
        mode = (element.findtext("{*}altitudeMode") or element.getparent().findtext("{*}altitudeMode") or "").strip()
        return _build_line(path, format_name, parse_numbers(cells).reshape(-1, 3), times, mode)

    lines = [
        convert_element(element, coordinates, _get_texts(element, "when"))
        for element in find_elements("Track")
        if (coordinates := [text.replace(",", " ").split() for text in _get_texts(element, "coord")])
    ]
    if not lines:
        lines = [convert_element(element, _split_coordinates(element), []) for element in find_elements("LineString")]
    points = [point for point in find_elements("Point") if _split_coordinates(point)]
    home_points = [point for point in points if _is_home(point.getparent())]
    homes = [convert_element(point, _split_coordinates(point)[:1], []) for point in home_points]
    if not lines and (points := [point for point in points if point not in home_points] or points):
        placemarks = [point.getparent() for point in points]
        times = ["".join(_get_texts(mark, "when")[:1] or _get_texts(mark, "begin")) for mark in placemarks]
        lines = [convert_element(points[0], [_split_coordinates(point)[0] for point in points], times)]
    return _apply_options(_merge_lines(path, format_name, lines, any(truncation_flags)), homes, options, "lon,lat")


def _is_home(element: etree._Element) -> bool:
    return bool(_HOME_NAME.fullmatch(element.findtext("{*}name") or ""))


def _apply_options(track: Track, homes: list[Track], options: LogOptions, standard_order: str) -> Track:
    """Correct an export that breaks its format's order of coordinates, or its unit, and measure it from `homes`."""
    is_impossible = (abs(track.lat) > 90).sum() > len(track) / 2 and not (abs(track.lon) > 90).any()
    if options.order != standard_order and (options.order or is_impossible):
        track, *homes = (replace(item, lat=item.lon, lon=item.lat) for item in (track, *homes))
        if not options.order:
            track = track.noting("its latitudes exceed 90 degrees, so latitude and longitude were swapped")
    if track.height_m is None and track.altitude_m is not None and options.home_altitude_m is None:
        track = replace(track, height_m=_compute_heights(track, homes))
    metres_per_unit = METRES_PER_UNIT[options.units or "m"]
    height_m, altitude_m = (
        None if values is None else values * metres_per_unit for values in (track.height_m, track.altitude_m)
    )
    return replace(track, height_m=height_m, altitude_m=altitude_m)


def _compute_heights(track: Track, homes: list[Track]) -> np.ndarray | None:
    """Return each part's altitudes above the home that is nearest to its start, or None if one has no home."""
    assert track.altitude_m is not None
    home_altitudes = [
        (home, home.altitude_m[0]) for home in homes if home.altitude_m is not None and home.altitude_m[0]
    ]
    if not home_altitudes:
        return None
    parts = np.zeros(len(track)) if track.part is None else track.part
    heights = track.altitude_m.copy()
    for part in np.unique(parts):
        start = np.argmax((parts == part) & (np.nan_to_num(track.lat * track.lon) != 0))
        distances_m = [
            compute_distance_m(track.lat[start], track.lon[start], home.lat[0], home.lon[0])
            for home, _ in home_altitudes
        ]
        if not min(distances_m) < _MAX_HOME_DISTANCE_M:
            return None
        heights[parts == part] -= home_altitudes[np.argmin(distances_m)][1]
    return heights


def _build_line(path: Path, format_name: str, coordinates: np.ndarray, times: list[str], altitude_mode: str) -> Track:
    """`coordinates` is [n, 3]: longitude, latitude, and a height or altitude according to KML's `altitude_mode`."""
    lon, lat, vertical_m = coordinates.T
    timestamps = parse_timestamps(times) if len(times) == len(lat) else None
    is_relative = altitude_mode.startswith("relative")
    return build_track(
        path,
        format_name,
        lat=lat,
        lon=lon,
        time_s=timestamps and timestamps.seconds,
        clock_start=timestamps and timestamps.start,
        height_m=vertical_m if is_relative else None,
        altitude_m=vertical_m if not is_relative and np.nan_to_num(vertical_m).any() else None,
        altitude_reference="sea level" if altitude_mode == "absolute" else "unknown",
    )


def _merge_lines(path: Path, format_name: str, lines: list[Track], is_truncated: bool) -> Track:
    lines = [line for line in lines if len(line)]
    if not lines:
        return build_track(path, format_name, lat=[], lon=[])
    track = join_lines(lines)
    # The last point of a truncated file may have lost digits.
    return track.select(slice(-1)).noting(TRUNCATION_WARNING) if is_truncated else track
