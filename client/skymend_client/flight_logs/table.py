"""Tabular logs from Airdata, Litchi, DJI's tools, radios and spreadsheets, read by the roles of their columns."""

import io
import re
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.cells import get_first_numeric_cell, parse_degrees
from skymend_client.flight_logs.columns import COLUMN_ROLES, Header
from skymend_client.flight_logs.table_heights import read_heights
from skymend_client.flight_logs.table_layout import Table, load_table
from skymend_client.flight_logs.table_times import read_times
from skymend_client.flight_logs.track import LogOptions, Track, build_track
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

_ANGLE_ROLES = [role for role in COLUMN_ROLES if role.endswith("_deg")]
_COORDINATE = re.compile(r"[NSEW] ?\d+[.,]\d+|[-+]?\d+[.,]\d+°? ?[NSEW]?|[-+]?\d+")
_PARROT_NO_FIX_DEG = 500


def read_table(path: Path, options: LogOptions) -> Track:
    return convert_table_to_track(load_table(path, options), "CSV", options)


def convert_table_to_track(table: Table, format_name: str, options: LogOptions) -> Track:
    lat, lon, is_fixed_point = read_positions(table, options)
    if (column := table.get_numeric_column("fix")) and (column[1] > 0).any():
        header, fix_types = column
        min_fix_type = 2 if "type" in header.name and (fix_types > 2).any() else 1
        lat = np.where(fix_types < min_fix_type, np.nan, lat)
    time_s, clock_start, time_warnings = read_times(table, options, _compute_extent_m(lat, lon))
    series = {
        role: column[1]
        for role in ("recording", "armed", "focal_length_35mm")
        if (column := table.get_numeric_column(role))
    }
    for role in _ANGLE_ROLES:
        if column := table.get_numeric_column(role):
            header, angles = column
            is_in_tenths = header.name.endswith("raw")  # Litchi's raw angles.
            if is_in_tenths and role == "gimbal_yaw_deg":
                continue  # Whether it is relative to north or to the airframe depends on the drone.
            series[role] = np.degrees(angles) if header.unit == "rad" else angles / 10 if is_in_tenths else angles
    series |= _read_battery(table)
    for _, cells in table.get_columns("part")[:1]:
        _, first_rows, part_indices = np.unique(cells, return_index=True, return_inverse=True)
        if len(first_rows) <= len(cells) / 10:
            series["part"] = first_rows[part_indices]
    return build_track(
        table.path,
        format_name,
        lat=lat,
        lon=lon,
        time_s=time_s,
        clock_start=clock_start,
        notes=(*table.warnings, *time_warnings),
        **read_heights(table, options, np.isfinite(lat) & (lat != 0), is_fixed_point),
        **series,
    )


def _compute_extent_m(lat: np.ndarray, lon: np.ndarray) -> float:
    has_position = (np.nan_to_num(lat * lon) != 0) & (abs(lat) <= 90)
    first = has_position.argmax()
    return float(compute_distance_m(lat[first], lon[first], lat[has_position], lon[has_position]).max(initial=0))


def _read_battery(table: Table) -> dict[str, np.ndarray]:
    series = {}
    for role in ("battery_voltage_v", "battery_current_a"):
        if (column := table.get_numeric_column(role)) and column[1].any():
            header, values = column
            series[role] = abs(values) / (1000 if header.unit in ("mv", "ma") else 1)
    if (column := table.get_numeric_column("battery_percent")) and 0 < np.nanmedian(column[1]) <= 100:
        header, values = column
        charge = np.where(values <= 100, values, np.nan)
        max_charge = np.nanmax(charge)
        # A voltage that is misread as a percentage would predict hours of endurance.
        is_generic_name = header.name.startswith("bat") and " " not in header.name
        resembles_voltage = is_generic_name and 1 < max_charge < 60 and (charge % 1 > 0).any()
        if header.unit == "v" or (header.unit is None and resembles_voltage):
            series.setdefault("battery_voltage_v", charge)
        elif header.unit in (None, "%"):
            series["battery_percent"] = charge * (100 if max_charge <= 1 else 1)
    return series


def write_table(track: Track, path: Path) -> None:
    """Write `track` to `path` as a CSV file that `read_log` can read."""
    has_take_off_heights = track.height_reference == "take-off" and track.height_m is not None
    vertical_name = "height_m" if has_take_off_heights else "altitude_m"
    decimals = {"time_s": 3, "lat": 8, "lon": 8, vertical_name: 2, "battery_percent": 2} | dict.fromkeys(
        _ANGLE_ROLES, 2
    )
    series = track.series
    names = [name for name in decimals if name in series]
    buffer = io.StringIO()
    rows = np.column_stack([series[name] for name in names])
    np.savetxt(buffer, rows, [f"%.{decimals[name]}f" for name in names], ",", header=",".join(names), comments="")
    write_atomic(path, buffer.getvalue().replace("nan", ""))


def read_positions(table: Table, options: LogOptions) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return latitude, longitude, and whether `table` stores them as MAVLink's integers of 1e-7 degrees."""
    hemisphere_match = None
    if position := _read_separate_coordinates(table):
        lat_header, lat, lon = position
    elif combined_columns := table.get_columns("lat,lon"):
        lat_header, cells = combined_columns[0]
        pairs = [_COORDINATE.findall(str(cell))[:2] for cell in cells]
        lat, lon = (parse_degrees([pair[axis] if len(pair) == 2 else "" for pair in pairs]) for axis in (0, 1))
        hemisphere_match = re.search("[NSEW]", get_first_numeric_cell(cells))
        if hemisphere_match[0] in "EW" if hemisphere_match else lat_header.name.startswith(("lon", "lng")):
            lat, lon = lon, lat
    else:
        return np.full(table.row_count, np.nan), np.full(table.row_count, np.nan), False

    has_position = np.nan_to_num(lat * lon) != 0
    if not has_position.any():
        return lat, lon, False
    is_fixed_point = (
        np.median(np.maximum(abs(lat), abs(lon))[has_position]) > 1e6
        and not (np.r_[lat[has_position], lon[has_position]] % 1).any()
    )
    if is_fixed_point:
        lat = lat / 1e7
        lon = lon / 1e7
    elif lat_header.unit == "rad":
        lat = np.degrees(lat)
        lon = np.degrees(lon)
    lat_magnitude = np.median(abs(lat[has_position]))
    lon_magnitude = np.median(abs(lon[has_position]))
    has_generic_header = not hemisphere_match and lat_header.name.startswith(("coord", "position", "location"))
    is_order_unknown = (table.has_unnamed_position or has_generic_header) and not options.order
    if options.order == "lon,lat" or (is_order_unknown and lon_magnitude <= 90 < lat_magnitude):
        lat, lon, lat_magnitude, lon_magnitude = lon, lat, lon_magnitude, lat_magnitude
    elif is_order_unknown and max(lat_magnitude, lon_magnitude) <= 90:
        raise InputError(
            f"{table.path}: either {lat[has_position][0]:.5f} or {lon[has_position][0]:.5f} could be the latitude. "
            "Pass --order lat,lon or --order lon,lat",
            code="table_ambiguous_order",
        )
    if lat_magnitude > 90 and lat_magnitude != _PARROT_NO_FIX_DEG:
        if lat_magnitude <= 180 and lon_magnitude <= 90:
            code = "table_swapped_coordinates"
            hint = "If latitude and longitude are swapped, pass --order lon,lat"
        else:
            code = "table_latitude_out_of_range"
            hint = "Export the positions in decimal degrees (WGS 84)"
        raise InputError(
            f"{table.path}: latitude '{lat_header.text}' must be at most 90, got {lat_magnitude:g}. {hint}",
            code=code,
        )
    return lat, lon, bool(is_fixed_point)


def _read_separate_coordinates(table: Table) -> tuple[Header, np.ndarray, np.ndarray] | None:
    """Return the latitude header and the coordinates of the best pair of columns that contains positions."""
    lats, lons = (
        [(header, parse_degrees(cells)) for header, cells in table.get_columns(role)] for role in ("lat", "lon")
    )
    pairs = [
        (header, lat, lon)
        for (header, lat), (_, lon) in zip(lats, lons, strict=False)
        if np.nan_to_num(lat * lon).any()
    ]
    if not pairs:
        return None
    header, lat, lon = pairs[0]
    lat = _apply_hemisphere(lat, table, "north_south", "S")
    lon = _apply_hemisphere(lon, table, "east_west", "W")
    for other_header, other_lat, other_lon in pairs[1:]:
        in_both = (np.nan_to_num(lat * other_lat) != 0) & (abs(lat) <= 90) & (abs(other_lat) <= 90)
        distances_m = compute_distance_m(lat[in_both], lon[in_both], other_lat[in_both], other_lon[in_both])
        if in_both.any() and np.median(distances_m) > 30 and len(other_header.name.split()) <= len(header.name.split()):
            raise InputError(
                f"{table.path}: both '{header.text}' and '{other_header.text}' could be the drone's latitude. "
                "Choose with --column lat=NAME --column lon=NAME",
                code="table_ambiguous_position",
            )
    return header, lat, lon


def _apply_hemisphere(degrees: np.ndarray, table: Table, role: str, negative_letter: str) -> np.ndarray:
    """Make `degrees` negative in the rows where a column of `role` starts with `negative_letter`."""
    for _, cells in table.get_columns(role):
        is_negative = [str(cell).strip().upper()[:1] == negative_letter for cell in cells]
        degrees = np.where(is_negative, -abs(degrees), degrees)
    return degrees
