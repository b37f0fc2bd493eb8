"""JSON logs: GeoJSON, DJI's record parser, Parrot FreeFlight, GUTMA and lists of records. Each is read as a table."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.flight_logs.cells import parse_timestamps
from skymend_client.flight_logs.table import convert_table_to_track
from skymend_client.flight_logs.table_layout import build_table
from skymend_client.flight_logs.text_lines import decode_normalized_text
from skymend_client.flight_logs.track import LogOptions, Track, join_lines
from skymend_common.utils.errors import InputError

_EXPORT_HINT = "Export the flight as CSV, GPX or KML"
_DJI_COLUMNS = {
    "flightControllerState.flightTimeInSeconds": "time (s)",
    "flightControllerState.aircraftLocation.latitude": "lat",
    "flightControllerState.aircraftLocation.longitude": "lon",
    "flightControllerState.altitude": "height (m)",
    "flightControllerState.areMotorsOn": "armed",
    "cameraState.isRecording": "recording",
    "batteryState.chargeRemainingInPercent": "battery (%)",
    "batteryState.voltage": "voltage (mV)",
    "batteryState.current": "current (mA)",
    **{f"flightControllerState.attitude.{axis}": axis for axis in ("roll", "pitch", "yaw")},
    **{
        f"gimbalState.{spelling}.{axis}": f"gimbal {axis}"
        for spelling in ("attitude", "atitude")
        for axis in ("roll", "pitch", "yaw")
    },
}
_Records = list[dict[str, Any]]


def read_json(path: Path, options: LogOptions) -> Track:
    text = decode_normalized_text(path.read_bytes(), path).strip()
    try:
        is_json_lines = text.startswith("{") and "}\n{" in text
        document = [json.loads(line) for line in text.split("\n") if line] if is_json_lines else json.loads(text)
        format_name, lines, start_text = _extract_records(document, options)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(
            f"{path}: this JSON is damaged or is not a flight log ({error}). {_EXPORT_HINT}", code="log_invalid_json"
        ) from error
    if not any(lines):
        raise InputError(
            f"{path}: this JSON contains no line and no list of positions. {_EXPORT_HINT}", code="log_no_position"
        )
    if format_name == "GeoJSON":  # Its records are already in the order that `options` gives.
        options = replace(options, order=None)
    tracks = []
    for records in filter(None, lines):
        names = list(dict.fromkeys(name for record in records[:1000] for name in record))[:1000]
        rows = ([str(record.get(name, "")) for name in names] for record in records)
        tracks.append(convert_table_to_track(build_table(path, names, rows, options), format_name, options))
    track = join_lines(tracks)
    timestamps = parse_timestamps([start_text]) if isinstance(start_text, str) else None
    return replace(track, clock_start=track.clock_start or (timestamps.start if timestamps else None))


def _extract_records(document: Any, options: LogOptions) -> tuple[str, list[_Records], Any]:
    """Return the format name of `document`, the records of each polyline, and the unparsed start time."""
    if isinstance(document, dict) and document.get("type") in ("FeatureCollection", "Feature", "LineString"):
        return "GeoJSON", _extract_geojson_records(document, options), None
    for node in _iterate_nodes(document):
        if isinstance(node, dict) and "details_data" in node:
            return "Parrot", [_extract_parrot_records(node["details_headers"], node["details_data"])], node.get("date")
        if isinstance(node, dict) and "frameTimeStates" in node:
            summary = document.get("summary") or {}
            start_s = float(summary.get("startTime") or 0)
            start_s /= 1000 if start_s > 1e12 else 1
            start_text = datetime.fromtimestamp(start_s, UTC).isoformat() if 1e9 < start_s < 4e9 else None
            return "DJI", [_extract_dji_records(node["frameTimeStates"], summary.get("totalTime"))], start_text
        if isinstance(node, dict) and "flight_logging_items" in node:
            keys = ["time (s)" if key == "timestamp" else key for key in node["flight_logging_keys"]]
            records = [dict(zip(keys, row, strict=False)) for row in node["flight_logging_items"]]
            return "GUTMA", [records], node.get("logging_start_dtg")
    lists = [node for node in _iterate_nodes(document) if isinstance(node, list) and node and isinstance(node[0], dict)]
    main_list: list = max(lists, key=len, default=[])
    return "JSON", [list(map(_flatten_record, main_list))], None


def _iterate_nodes(node: Any) -> Iterator[Any]:
    """Yield `node` and, depth first, the values of nested objects. Lists are not entered."""
    yield node
    for child in node.values() if isinstance(node, dict) else ():
        yield from _iterate_nodes(child)


def _flatten_record(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in record.items():
        flattened |= _flatten_record(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flattened


def _extract_parrot_records(headers: list[str], rows: list[list[Any]]) -> _Records:
    """Parrot's `altitude` is above take-off, in integer millimetres before the Anafi and in metres since."""
    heights = np.array([row[headers.index("altitude")] for row in rows], float)
    unit = "mm" if heights.max() > 500 and not (heights % 1).any() else "m"
    aliases = {"time": "time (ms)", "altitude": f"height ({unit})"}
    aliases |= {"angle_phi": "roll (rad)", "angle_theta": "pitch (rad)", "angle_psi": "yaw (rad)"}
    return [dict(zip((aliases.get(header, header) for header in headers), row, strict=False)) for row in rows]


def _extract_dji_records(frames: _Records, duration_s: float | None) -> _Records:
    """Convert the output of DJI's FlightRecordParsingLib, whose summary gives `duration_s`."""
    records = [
        {name: values[key] for key, name in _DJI_COLUMNS.items() if key in values}
        for values in map(_flatten_record, frames)
    ]
    times = [record["time (s)"] for record in records if "time (s)" in record]
    if duration_s and times and 8 < (max(times) - min(times)) / duration_s < 12:  # The counter is in tenths.
        return [record | {"time (s)": record.get("time (s)", np.nan) / 10} for record in records]
    return records


def _extract_geojson_records(document: dict[str, Any], options: LogOptions) -> list[_Records]:
    """Prefer points, which carry more properties than lines. A few points next to a line are only markers."""

    def build_record(position: list[float], **properties: Any) -> dict[str, Any]:
        is_lat_first = options.order == "lat,lon" or (
            len(position) > 1 and abs(position[0]) <= 90 < abs(position[1]) <= 180
        )
        names = *(("lat", "lon") if is_lat_first else ("lon", "lat")), f"altitude ({options.units or 'm'})"
        return dict(zip(names, position, strict=False)) | properties

    points = []
    lines = []
    for feature in document.get("features", [document]):
        geometry = feature.get("geometry", feature) or {}
        properties = feature.get("properties") or {}
        if geometry.get("type") == "Point":
            points.append(_flatten_record(properties) | build_record(geometry["coordinates"]))
        elif geometry.get("type") in ("LineString", "MultiLineString"):
            times = properties.get("coordTimes") or properties.get("coordinateProperties", {}).get("times") or []
            parts = geometry["coordinates"]
            if geometry["type"] == "LineString":
                parts = [parts]
                times = [times]
            for index, part in enumerate(parts):
                has_times = index < len(times) and len(times[index]) == len(part)
                timed_positions = zip(part, times[index] if has_times else [""] * len(part), strict=True)
                lines.append([build_record(position, time=timestamp) for position, timestamp in timed_positions])
    return [points] if len(points) >= sum(map(len, lines)) / 2 and len(points) > 2 else lines
