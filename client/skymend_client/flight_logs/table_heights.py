"""Select a table's columns for the height above take-off and for the altitude, and infer their units."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from skymend_client.flight_logs.cells import Cells, get_first_numeric_cell, parse_numbers
from skymend_client.flight_logs.cleaning import mask_placeholder_altitudes
from skymend_client.flight_logs.columns import METRES_PER_UNIT, Header, parse_header
from skymend_client.flight_logs.table_layout import Table
from skymend_client.flight_logs.track import MAX_LEGAL_HEIGHT_M, LogOptions
from skymend_common.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class _VerticalColumn:
    name: str
    values_m: np.ndarray
    """NaN in the rows without a position."""
    has_unit: bool

    @property
    def finite_values_m(self) -> np.ndarray:
        return self.values_m[np.isfinite(self.values_m)]

    @property
    def vertical_datum(self) -> str:
        if re.search(r"ellips|hae", self.name):
            return "ellipsoid"
        return "sea level" if re.search(r"level|msl|asl", self.name) else "unknown"

    @property
    def starts_or_ends_at_zero(self) -> bool:
        first, last = self.finite_values_m[[0, -1]]
        return bool(abs(first) < 2.5 or (abs(last) < 2.5 and first > 10))


def read_heights(table: Table, options: LogOptions, has_position: np.ndarray, is_fixed_point: bool) -> dict[str, Any]:
    """Return the `Track` fields for height and altitude.

    `has_position` is a mask over the rows. `is_fixed_point` means that `table` has MAVLink's or Blackbox's integers.
    """
    heights, height_errors = _read_vertical_columns(table, "height", options, has_position, is_fixed_point)
    altitudes, altitude_errors = _read_vertical_columns(table, "altitude", options, has_position, is_fixed_point)
    fallback_heights = heights[:1]  # A column of zeros is used only if there is nothing else.
    heights = [column for column in heights if column.finite_values_m.any()]
    altitudes = [column for column in altitudes if column.finite_values_m.any()]
    # If one column is usable, an ambiguous unit in another column is not an error.
    if not heights and (errors := height_errors or ([] if altitudes else altitude_errors)):
        raise errors[0]

    is_litchi = any(header.name in ("gimbal pitch raw", "curvesize") for header in table.headers)
    is_from_write_table = "lat,lon,height_m" in ",".join(header.text for header in table.headers)
    relative_altitudes = [
        column
        for column in altitudes
        if column.vertical_datum == "unknown" and (is_litchi or column.starts_or_ends_at_zero)
    ]
    altitude = next((column for column in altitudes if column not in relative_altitudes), None)
    z_columns = [column for column in heights if column.name.endswith("z")]
    choices = [column for column in heights if column not in z_columns] + relative_altitudes + z_columns
    if altitude is None:
        choices += fallback_heights
    height = choices[0] if choices else None
    return {
        "height_m": height and _convert_to_take_off_height(height, altitude),
        "altitude_m": altitude and altitude.values_m,
        "altitude_reference": altitude.vertical_datum if altitude else "unknown",
        "height_doubt": None if is_from_write_table else _describe_height_ambiguity(height, altitude, options),
    }


def _read_vertical_columns(
    table: Table, role: str, options: LogOptions, has_position: np.ndarray, is_fixed_point: bool
) -> tuple[list[_VerticalColumn], list[InputError]]:
    """Return the numeric columns of `role` in metres, and an error for each column whose unit is ambiguous."""
    columns = []
    errors = []
    for header, cells in table.get_columns(role):
        values = np.where(has_position, parse_numbers(cells, table.has_decimal_comma), np.nan)
        if np.isnan(values).all():
            continue
        try:
            unit = _infer_unit(table, header, cells, values, options, is_fixed_point)
        except InputError as error:
            errors.append(error)
        else:
            values_m = values * METRES_PER_UNIT[unit or "m"]
            if role == "altitude":
                values_m = mask_placeholder_altitudes(values_m)
            columns.append(_VerticalColumn(header.name, values_m, bool(unit)))
    return columns, errors


def _convert_to_take_off_height(height: _VerticalColumn, altitude: _VerticalColumn | None) -> np.ndarray:
    if height.name.endswith("z") and height.finite_values_m.max() < -height.finite_values_m.min():
        return -height.values_m  # A north-east-down frame.
    if altitude and re.search("agl|ground", height.name):  # The terrain may rise from the take-off point.
        terrain_m = altitude.values_m - height.values_m
        return altitude.values_m - terrain_m[np.isfinite(terrain_m).argmax()]
    return height.values_m


def _describe_height_ambiguity(
    height: _VerticalColumn | None, altitude: _VerticalColumn | None, options: LogOptions
) -> str | None:
    """Return a message if the heights exceed the legal limit, because they may then be feet or altitudes."""
    if (
        height
        and not altitude
        and height.finite_values_m.min() > MAX_LEGAL_HEIGHT_M
        and "height" not in options.columns
    ):
        return (
            f"its heights are never under {height.finite_values_m.min():.0f} m, so they may be altitudes. "
            "Choose with --column altitude=NAME or --column height=NAME"
        )
    if (column := height or altitude) and not column.has_unit:
        max_height = column.finite_values_m.max() - (0 if height else column.finite_values_m[0])
        if max_height > 1.1 * MAX_LEGAL_HEIGHT_M:
            return (
                f"its heights have no unit and reach {max_height:.0f}, so they may be feet. "
                "Pass --units ft or --units m"
            )
    return None


def _infer_unit(
    table: Table, header: Header, cells: Cells, values: np.ndarray, options: LogOptions, is_fixed_point: bool
) -> str | None:
    """Return the column's unit, or None if metres can be assumed. Raise `InputError` if it is ambiguous."""
    for unit in (header.unit, parse_header(get_first_numeric_cell(cells)).unit, options.units):
        if unit in METRES_PER_UNIT:
            return unit
    is_integer = not np.nan_to_num(values % 1).any()
    names = {other.name for other in table.headers}
    ambiguity = None
    if "gps coord[0]" in names:
        if header.name == "baro alt":
            return "cm"
        if is_integer and not names & {"gps fix type", "gps hdop"}:  # Only INAV logs these, and it logs metres.
            ambiguity = "Betaflight has logged m, cm and, since 4.0, dm. Pass --units dm, cm or m"
    elif is_fixed_point and is_integer and (np.nanmax(abs(values)) > 2000 or "relative alt" in names):
        return "mm"
    elif imperial_header := next((other.text for other in table.headers if other.unit in ("ft", "mph")), None):
        ambiguity = f"'{imperial_header}' is imperial. Pass --units m or --units ft"
    elif np.nanmedian(abs(values)) > 9000:
        ambiguity = f"{np.nanmedian(values):g} is too high for metres. Pass --units ft, cm or mm"
    if ambiguity:
        raise InputError(
            f"{table.path}: column '{header.text}' has no unit, and {ambiguity}", code="table_ambiguous_unit"
        )
    return None
