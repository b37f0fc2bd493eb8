"""Read a table's clock from numeric counters of any unit, or from date and time text."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np

from skymend_client.flight_logs.cells import get_first_numeric_cell, parse_numbers, parse_timestamps
from skymend_client.flight_logs.columns import SECONDS_PER_UNIT, Header
from skymend_client.flight_logs.table_layout import Table
from skymend_client.flight_logs.track import LogOptions

_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_DATE_OR_TIME_TEXT = re.compile(r"\d:\d|\d[-/]\d|\d\.\d+\.\d\d(\d\d)?\b|\dm \d|[a-z]{3}")


def read_times(
    table: Table, options: LogOptions, extent_m: float
) -> tuple[np.ndarray | None, datetime | None, tuple[str, ...]]:
    """Return the seconds of the finest time column, the start from any column with a date, and warnings.

    `extent_m`, the maximum distance from the first fix, helps to infer the unit of a counter.
    """
    counters = []
    text_columns = []
    for header, cells in table.get_columns("time"):
        if _DATE_OR_TIME_TEXT.search(get_first_numeric_cell(cells).lower()):
            text_columns.append((header, list(cells)))
        elif np.isfinite(values := parse_numbers(cells, table.has_decimal_comma)).any():
            counters.append((header, values))
    time_s = start = None
    counters = [(header, values) for header, values in counters if np.nanmax(values) > np.nanmin(values)]
    if counters:
        time_s, start = _convert_counter(*max(counters, key=lambda counter: len(np.unique(counter[1]))), extent_m)
    clocks = [column for column in text_columns if any(":" in cell for cell in column[1][:100])] or text_columns
    if start or not clocks:
        return time_s, start, ()

    header, texts = next((clock for clock in clocks if re.search("utc|gmt", clock[0].name)), clocks[0])
    date_columns = [
        dates for other, dates in text_columns if other.name.startswith(("date", "datum")) and ":" not in dates[0]
    ]
    if date_columns:
        texts = [f"{date} {time}" for date, time in zip(date_columns[0], texts, strict=True)]
    timestamps = parse_timestamps(texts if time_s is None else texts[:300], options.day_first)
    if timestamps is None:
        return time_s, None, ()
    start = timestamps.start
    if start and not start.tzinfo and re.search("utc|gmt", header.name):
        start = start.replace(tzinfo=UTC)
    if time_s is None:
        time_s = timestamps.seconds
    elif start and (is_plausible := abs(offsets_s := timestamps.seconds - time_s[:300]) < 1e9).any():
        # The text is rounded down, so the maximum offset occurs where it is exact.
        start += timedelta(seconds=offsets_s[is_plausible].max())
    if not timestamps.ambiguous_date:
        return time_s, start, ()
    warning = (
        f"the date {timestamps.ambiguous_date} is ambiguous, so the start is omitted. Pass --day-first or --month-first"
    )
    return time_s, start, (warning,)


def _convert_counter(header: Header, values: np.ndarray, extent_m: float) -> tuple[np.ndarray, datetime | None]:
    """Return the counter `values` in seconds, and the start if they are Unix times or spreadsheet serial days."""
    finite = values[np.isfinite(values)]
    median = float(np.median(finite))
    step = float(np.median(np.diff(np.unique(finite))))
    for scale in (1, 1e-3, 1e-6, 1e-9):
        if (
            1e9 < median * scale < 4e9
            and SECONDS_PER_UNIT.get(header.unit or "", scale) == scale
            and step * scale < 600
        ):
            origin = finite[np.argmin(abs(finite - median) * scale > 86400)]
            return (values - origin) * scale, datetime.fromtimestamp(origin * scale, UTC)
    if header.unit in SECONDS_PER_UNIT:
        return values * SECONDS_PER_UNIT[header.unit], None
    if 36000 < median < 75000 and step < 1e-3:  # Spreadsheet serial days.
        return (values - finite[0]) * 86400, _SPREADSHEET_EPOCH + timedelta(days=finite[0])
    unit_s = next((scale for scale in (1, 1e-3, 1e-6) if step * scale < 16), 1e-9)
    # A step of 10 may be 10 s or 10 ms. No drone takes hours to fly a few hundred metres.
    is_too_slow = step * unit_s > 2 and 20 < extent_m < 0.02 * np.ptp(finite) * unit_s
    return values * unit_s / (1000 if is_too_slow else 1), None
