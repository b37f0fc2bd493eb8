"""Parsers for numbers, coordinates and timestamps in the notations of spreadsheets and different locales."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache

import numpy as np

Cells = Sequence[str] | np.ndarray
"""A column as text, or as an array if every cell was a plain number."""

_DASHES = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"})
_NUMBER = re.compile(
    r"""[='"\s]*([-+(]?)\s*([\d.,]*\d(?:e[-+]?\d+)?)\.?\)?\s*(?:[a-z%°]{0,7})(?: above sea level)?["\s]*"""
)
FORMULA_ERROR = re.compile(r"[\s\"]*(#[^\s#]{2,12}[!?]|#N/?[ADV]|#{3,}|(Err|Fehler):\d+)[\s\"]*")
"""Such as Excel's #DIV/0! in any language, and LibreOffice's Err:502."""
_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2}(\.\d{3})+(?![\d.])")
_SEXAGESIMAL = re.compile(r"\d+(?:[.,]\d+)?")
_TIME_OF_DAY = re.compile(
    r"(?<![\d:])(\d{1,3}):(\d\d?)(?::(\d\d?))?(?:[.,:](\d+))?\s*([ap])?(?:\.?m\.?)?\s*"
    r"(?:(z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?)"
)
_DURATION = re.compile(r"(?:(\d+)h)? *(?:(\d+)m)? *([\d.]+)s")


def get_first_numeric_cell(cells: Cells) -> str:
    """Return the first text cell that contains a digit and is not a formula's error, or "" if there is none."""
    texts = () if isinstance(cells, np.ndarray) else cells
    return next((cell for cell in texts if re.search(r"\d", cell) and not FORMULA_ERROR.fullmatch(cell)), "")


def parse_numbers(cells: Cells, decimal_comma: bool = False) -> np.ndarray:
    """Parse `cells` as floats. A cell without a number, such as an empty one or an advertisement, gives NaN."""
    if decimal_comma and not isinstance(cells, np.ndarray):
        cells = [(cell.replace(".", "") if _THOUSANDS.match(cell) else cell).replace(",", ".") for cell in cells]
    try:
        values = np.array(cells, float)
    except ValueError:
        value_by_cell = {cell: _parse_number(cell) for cell in set(cells)}
        values = np.array([value_by_cell[cell] for cell in cells], float)
    return np.where(abs(values) < 1e20, values, np.nan)


def _parse_number(cell: str) -> float:
    text = re.sub(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})", "", cell.translate(_DASHES).lower())
    if not (match := _NUMBER.fullmatch(text)):
        return {"true": 1.0, "yes": 1.0, "recording": 1.0, "false": 0.0, "no": 0.0}.get(text.strip(), math.nan)
    sign, digits = match.groups()
    if re.fullmatch(r"\d+,(\d\d?|\d{4,})|0,\d+", digits):
        digits = digits.replace(",", ".")
    try:
        return float(digits.replace(",", "")) * (-1 if sign in ("-", "(") else 1)
    except ValueError:
        return math.nan


def parse_degrees(cells: Cells) -> np.ndarray:
    """Parse `cells` in decimal degrees or in degrees, minutes and seconds, with a sign or a hemisphere letter."""
    if isinstance(cells, np.ndarray):
        return parse_numbers(cells)
    try:
        return parse_numbers(np.array([cell.replace(",", ".") or "nan" for cell in cells], float))
    except ValueError:
        degrees = [_parse_sexagesimal(cell.translate(_DASHES).upper().replace("DEG", " ")) for cell in cells]
        return parse_numbers(np.array(degrees))


def _parse_sexagesimal(text: str) -> float:
    parts = _SEXAGESIMAL.findall(text)
    if not 1 <= len(parts) <= 3 or re.search(r"[A-Z]{2}|[ABCF-MP-RT-VX-Z]|\d[.,]\d+[.,]", text):
        return math.nan
    degrees = sum(float(part.replace(",", ".")) / 60**exponent for exponent, part in enumerate(parts))
    return -degrees if re.search(r"[-SW(]", text) else degrees


@dataclass(frozen=True)
class Timestamps:
    seconds: np.ndarray
    """[n] relative to `start`. NaN for a cell without a time."""
    start: datetime | None
    ambiguous_date: str | None = None
    """A date that is valid both day first and month first. `seconds` is valid either way, but `start` is None."""


def parse_timestamps(cells: Sequence[str], day_first: bool | None = None) -> Timestamps | None:
    """Parse dates with times, times of day, or durations such as `1m 3.5s`. Return None if no cell has a time."""
    try:
        timestamps = [datetime.fromisoformat(cell.strip()) for cell in cells]
        first = timestamps[0].astimezone(UTC) if timestamps[0].tzinfo else timestamps[0]
        return Timestamps(np.array([(timestamp - first).total_seconds() for timestamp in timestamps]), first)
    except (ValueError, TypeError, IndexError, OverflowError):
        pass
    components = [_split_timestamp(cell.strip().lower()) for cell in cells]
    seconds = np.array([seconds for _, seconds, _ in components])
    has_time = np.isfinite(seconds)
    if not has_time.any():
        return None
    dates = list(dict.fromkeys(date for date, _, _ in components if date))[:1000]
    parses = [[_parse_date(date, order) for date in dates] for order in (True, False) if day_first in (None, order)]
    # Of the day-first and month-first parses, use the one that spans fewer days.
    spans = [max(valid) - min(valid) if (valid := [day for day in parse if day]) else None for parse in parses]
    if None in spans:
        period = 3600 if seconds[has_time].max() < 3600 else 86400  # A spreadsheet may show only minutes and seconds.
        seconds[has_time] = np.unwrap(seconds[has_time], period=period)
        return Timestamps(seconds, None)
    days = dict(zip(dates, parses[spans.index(min(span for span in spans if span is not None))], strict=True))
    start = next(day for day in days.values() if day)
    offsets = [(day - start).total_seconds() if (day := days.get(date)) else math.nan for date, _, _ in components]
    seconds = seconds + np.array(offsets)
    if parses[0] != parses[-1] and spans[0] == spans[-1]:
        return Timestamps(seconds, None, dates[0])
    zone = next(zone for _, value, zone in components if math.isfinite(value))
    return Timestamps(seconds, start.replace(tzinfo=zone).astimezone(UTC) if zone else start)


def _split_timestamp(text: str) -> tuple[str, float, timezone | None]:
    """Return the date text, the seconds since midnight and the time zone of `text`."""
    if duration := _DURATION.fullmatch(text):
        parts = duration.groups()[::-1]
        return "", sum(_parse_number(part or "0") * 60**exponent for exponent, part in enumerate(parts)), None
    if not (match := _TIME_OF_DAY.search(text)):
        return "", math.nan, None
    hour, minute, second, fraction, meridiem, utc, zone_hours, zone_minutes = match.groups()
    if fraction and second is None:  # The format is MM:SS.f.
        second = minute
        minute = hour
        hour = "0"
    hours = int(hour) % 12 + 12 * (meridiem == "p") if meridiem else int(hour)
    zone = UTC if utc else None
    if zone_hours and abs(int(zone_hours)) < 15:
        zone = timezone(timedelta(hours=int(zone_hours), minutes=int(zone_hours[0] + (zone_minutes or "0"))))
    date = (text[: match.start()].removesuffix("t") + " " + text[match.end() :]).strip(" ,_'")
    return date, hours * 3600 + int(minute) * 60 + float(f"{second or 0}.{fraction or 0}"), zone


@lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool) -> datetime | None:
    from dateutil import parser

    year_first = bool(re.match(r"\d{4}", text))
    day_first = not year_first and (day_first or bool(re.fullmatch(r"\d\d?\.\d\d?\.\d+", text)))
    try:
        with warnings.catch_warnings(action="ignore"):
            day = parser.parse(re.sub(r"(?<=\d):", "-", text), dayfirst=day_first, yearfirst=year_first, ignoretz=True)
    except (ValueError, ArithmeticError):
        return None
    return day if 1970 <= day.year < 2200 else None
