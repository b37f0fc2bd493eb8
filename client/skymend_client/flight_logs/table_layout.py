"""Locate the table in a text file: its separator, its header among any title lines, and its rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skymend_client.flight_logs.cells import FORMULA_ERROR, Cells, parse_degrees, parse_numbers
from skymend_client.flight_logs.columns import (
    COLUMN_ROLES,
    POSITION_HEADER_PATTERN,
    Header,
    find_candidate_columns,
    parse_header,
)
from skymend_client.flight_logs.text_lines import decode_lines
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions
from skymend_common.utils.errors import InputError

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_LINE_COUNT = 400
_MAX_HEADER_CHARACTERS = 50_000
_PLAIN_NUMBER = re.compile(r" *(-?\d+(\.\d*)?(e[-+]?\d+)?|nan)", re.IGNORECASE)
_SPACE_SEPARATED_CELL = re.compile(r"\d+[-/.]\d+[-/.]\d+ +\d+:\S+|\S+")
"""A date and the time after it are one cell."""


@dataclass(frozen=True)
class Table:
    path: Path
    headers: list[Header]
    role_columns: dict[str, list[int]]
    """The candidate column indices of each role, best first."""
    cells: dict[int, Cells]
    """By column index. Columns without a role are not loaded."""
    has_unnamed_position: bool
    """The coordinate columns were detected from their values, so their order is unknown."""
    warnings: tuple[str, ...]

    @property
    def row_count(self) -> int:
        return len(next(iter(self.cells.values())))

    @cached_property
    def has_decimal_comma(self) -> bool:
        stride = self.row_count // 50 + 1
        return any("," in str(cell) for _, cells in self.get_columns("lat")[:1] for cell in cells[::stride])

    def get_columns(self, role: str) -> list[tuple[Header, Cells]]:
        return [(self.headers[column], self.cells[column]) for column in self.role_columns[role]]

    def get_numeric_column(self, role: str) -> tuple[Header, np.ndarray] | None:
        """Return the best column of `role` that contains numbers."""
        columns = ((header, parse_numbers(cells, self.has_decimal_comma)) for header, cells in self.get_columns(role))
        return next(((header, values) for header, values in columns if np.isfinite(values).any()), None)


class _Layout(NamedTuple):
    separator: str
    first_row: int
    """Index of the first line of data."""
    names: list[str]
    position_columns: tuple[int, int] | None
    """The coordinate columns, if no header names them."""


def load_table(path: Path, options: LogOptions) -> Table:
    try:
        lines = decode_lines(path.read_bytes(), path)
    except InputError as error:  # Any file that no other reader recognises is tried as a table.
        raise InputError(
            f"{path}: this is not a supported flight log, and not text. Export the flight as CSV, GPX or KML",
            code="log_unknown_format",
        ) from error
    head = [line[:_MAX_HEADER_CHARACTERS] for line in lines[:_HEAD_LINE_COUNT]]
    layout = _detect_layout_from_header(path, head, options) or _detect_layout_from_values(path, head)
    separator, first_row, names, position_columns = layout
    if not names[0].strip() and re.match(r"[^,;]*\d:\d\d", head[min(first_row, len(head) - 1)]):
        names[0] = "time"  # Yuneec leaves this column unnamed.
    last_rows = [row for row in _split_rows(lines[max(first_row, len(lines) - 10) :], separator) if any(row)]
    is_truncated = bool(lines[-1]) and _is_last_row_truncated(last_rows)
    lines = list(filter(None, lines[first_row : len(lines) - is_truncated]))

    headers, role_columns = _assign_roles(path, names, position_columns, options)
    used_columns = _list_used_columns(role_columns)
    cells = _load_regular_rows(lines, separator, used_columns)
    if not cells:
        width = used_columns[-1] + 1
        rows = _split_rows(lines, separator, width)
        data_rows = (row for row in rows if any(row[:width]) and not _is_comment(row) and row[0] != (names[0] or None))
        cells = _extract_columns(path, data_rows, used_columns)
    has_unnamed_position = position_columns is not None and "lat" not in options.columns
    warnings = (TRUNCATION_WARNING,) if is_truncated else ()
    return Table(path, headers, role_columns, cells, has_unnamed_position, warnings)


def build_table(path: Path, names: list[str], rows: Iterable[list[str]], options: LogOptions) -> Table:
    """Return a table of `rows` that are already split into cells, with the column `names`."""
    headers, role_columns = _assign_roles(path, names, None, options)
    return Table(path, headers, role_columns, _extract_columns(path, rows, _list_used_columns(role_columns)), False, ())


def _assign_roles(
    path: Path, names: list[str], position_columns: tuple[int, int] | None, options: LogOptions
) -> tuple[list[Header], dict[str, list[int]]]:
    if unknown_keys := [key for key in options.columns if _resolve_role(key) is None]:
        raise InputError(
            f"--column {unknown_keys[0]}: no such meaning. Use lat, lon, height, altitude, time, yaw or so on",
            code="column_role_unknown",
        )
    headers = [parse_header(name) for name in names]
    role_columns = {role: find_candidate_columns(headers, role)[:4] for role in COLUMN_ROLES}
    if any(header.name == "ail" for header in headers):  # In a radio's log, "Ele" is the elevator stick.
        role_columns["altitude"] = [column for column in role_columns["altitude"] if headers[column].name != "ele"]
    if any(header.name == "sdu" for header in headers):  # RTKLIB's height is ellipsoidal.
        role_columns |= {"altitude": role_columns["height"], "height": []}
    if position_columns:
        role_columns |= {"lat": [position_columns[0]], "lon": [position_columns[1]]}
    for key, selector in options.columns.items():
        if (column := _find_column(names, selector)) is None:
            raise InputError(
                f"{path}: the table has no column '{selector}'. Pass --column a header, or a number from 1",
                code="column_not_found",
            )
        role_columns = {role: [other for other in columns if other != column] for role, columns in role_columns.items()}
        role_columns[str(_resolve_role(key))] = [column]
    return headers, role_columns


def _list_used_columns(role_columns: dict[str, list[int]]) -> list[int]:
    return sorted({0, *(column for columns in role_columns.values() for column in columns)})


def _load_regular_rows(lines: list[str], separator: str, used_columns: list[int]) -> dict[int, Cells] | None:
    """Load `used_columns` with `np.loadtxt`, which is several times faster. Return None if any row is irregular."""
    sample = list(_split_rows([*lines[:5], *lines[:: len(lines) // 30 + 1], *lines[-2:]], separator))
    if separator == " " or not sample or min(map(len, sample)) <= used_columns[-1]:
        return None
    numeric_mask = [all(_PLAIN_NUMBER.fullmatch(row[column]) for row in sample) for column in used_columns]
    row_dtype = np.dtype([("", float if is_numeric else object) for is_numeric in numeric_mask])
    try:
        rows = np.loadtxt(lines, row_dtype, None, separator, usecols=used_columns, ndmin=1, quotechar='"')
    except ValueError:
        return None
    # One numeric column proves that no comment or repeated header is among the rows.
    if len(rows) != len(lines) or not any(numeric_mask) or ' "' in lines[0]:
        return None
    columns = zip(used_columns, (rows[name] for name in row_dtype.names or ()), strict=True)
    return {column: cells if cells.dtype == float else cells.tolist() for column, cells in columns}


def _extract_columns(path: Path, rows: Iterable[list[str]], used_columns: list[int]) -> dict[int, Cells]:
    select_cells = itemgetter(*used_columns, 0)  # The extra index makes it return a tuple even for one column.
    padding = [""] * (used_columns[-1] + 1)
    selected_rows = [select_cells(row if len(row) > used_columns[-1] else row + padding) for row in rows]
    if not selected_rows:
        raise InputError(
            f"{path}: this table has a header but no rows, so no position. Export the log again", code="table_no_rows"
        )
    return dict(zip(used_columns, zip(*selected_rows, strict=True), strict=False))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not (len(row) > 1 and FORMULA_ERROR.fullmatch(row[0]))


def _resolve_role(key: str) -> str | None:
    return next((role for role in COLUMN_ROLES if key in (role, role.removesuffix("_deg"))), None)


def _find_column(names: list[str], selector: str) -> int | None:
    """Return the index of the column whose header or 1-based number is `selector`."""
    folded_names = [name.strip().casefold() for name in names]
    if selector.strip().casefold() in folded_names:
        return folded_names.index(selector.strip().casefold())
    return int(selector) - 1 if selector.isdecimal() and 1 <= int(selector) <= len(names) else None


def _split_rows(lines: Iterable[str], separator: str, max_splits: int = -1) -> Iterator[list[str]]:
    """Split each of `lines` separately, so that an unbalanced quote cannot consume the rest of the log."""
    for line in lines:
        if separator == " ":
            yield line.split() if ":" not in line else _SPACE_SEPARATED_CELL.findall(line)
        elif '"' in line and len(line) < csv.field_size_limit():
            yield next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            yield line.split(separator, max_splits)


def _detect_layout_from_header(path: Path, head: list[str], options: LogOptions) -> _Layout | None:
    """Use the last line of `head` before the data that names a position, because a title may use the same words."""
    layout = None
    selectors = [options.columns[key] for key in ("lat", "lon") if not options.columns.get(key, "0").isdecimal()]
    for line_index, line in enumerate(head):
        if layout and len(re.findall(r"\d", line)) > len(line) / 5 and layout.separator in line:
            break
        if len(re.findall(r"[^\W\d]", line)) < 3 or not (options.columns or POSITION_HEADER_PATTERN.search(line)):
            continue
        separators = [max(_SEPARATORS, key=line.count)]
        if separators[0] not in line:
            separators.append(" ")
        for separator in separators:
            names = next(_split_rows([line.lstrip("#% ")], separator))
            headers = [parse_header(name) for name in names]
            if (
                (find_candidate_columns(headers, "lat") and find_candidate_columns(headers, "lon"))
                or (len(names) > 1 and separator != " " and find_candidate_columns(headers, "lat,lon"))
                or (selectors and all(_find_column(names, selector) is not None for selector in selectors))
            ):
                layout = _Layout(separator, line_index + 1, names, None)
    if not layout:
        return None
    separator, first_row, names, _ = layout
    has_time_cell = separator == " " and ":" in head[min(first_row, len(head) - 1)]
    if has_time_cell and {"date", "time"} <= set(map(str.lower, names)):
        names = [name for name in names if name.lower() != "date"]  # The date and the time are split as one cell.
    units = next(_split_rows(head[first_row : first_row + 1], separator), [])
    if not any(re.search(r"\d", cell) for cell in units) and any(parse_header(cell).unit for cell in units):
        names = [f"{name} ({unit})" for name, unit in zip(names, units + [""] * len(names), strict=False)]
        first_row += 1
    widths = [len(row) for row in _split_rows(head[first_row:], separator) if any(row)]
    has_extra_cells = widths and min(widths[:-1] or widths) >= len(names) + 2
    if separator == "," and has_extra_cells and "." not in "".join(head[first_row:]):
        raise InputError(
            f"{path}: commas are both the column separator and the decimal mark. Save the table with semicolons",
            code="table_ambiguous_comma",
        )
    return _Layout(separator, first_row, names, None)


def _detect_layout_from_values(path: Path, head: list[str]) -> _Layout:
    """Use as coordinates the first two adjacent columns that have many decimals and barely change."""
    for separator in (";", "\t", "|", ",", " "):
        rows = list(_split_rows(head, separator))
        width = int(np.median([len(row) for row in rows if row] or [0]))
        data_indices = [
            index for index, row in enumerate(rows) if len(row) == width and re.search(r"\d[.,]\d{4}", head[index])
        ]
        if width < 2 or not data_indices:
            continue
        columns = zip(*(rows[index] for index in data_indices), strict=True)
        is_coordinate = [_is_coordinate_column(cells) for cells in columns]
        column = next((index for index in range(width - 1) if is_coordinate[index] and is_coordinate[index + 1]), None)
        if column is None:
            continue
        header_indices = [
            index
            for index in range(data_indices[0])
            if len(rows[index]) == width and re.search("[A-Za-z]", head[index])
        ]
        if header_indices:
            return _Layout(separator, header_indices[-1] + 1, rows[header_indices[-1]], (column, column + 1))
        names = [f"column {index + 1}" for index in range(width)]
        return _Layout(separator, data_indices[0], names, (column, column + 1))
    raise InputError(
        f"{path}: this is not a supported flight log, or it has no latitude and longitude columns. "
        "Export the flight as CSV, GPX or KML, or name the columns with --column lat=NAME --column lon=NAME",
        code="log_unknown_format",
    )


def _is_coordinate_column(cells: Sequence[str]) -> bool:
    values = parse_degrees(cells)
    values = values[np.isfinite(values) & (values != 0)]
    is_precise = np.mean([bool(re.search(r"[.,]\d{4}", cell)) for cell in cells]) > 0.5
    return bool(
        is_precise and values.size and abs(values).max() <= 180 and np.ptp(np.percentile(abs(values), [10, 90])) < 0.1
    )


def _is_last_row_truncated(last_rows: list[list[str]]) -> bool:
    """Return whether a file without a final newline ends inside the last of `last_rows`."""
    if len(last_rows) < 2:
        return False
    *previous_rows, last_row = last_rows
    if len(last_row) != len(previous_rows[-1]):
        return len(last_row) < min(map(len, previous_rows))
    cell_lengths = {len(row[-1]) for row in previous_rows}
    return len(previous_rows) > 5 and len(last_row[-1]) < min(cell_lengths) - (len(cell_lengths) > 1) * 2
