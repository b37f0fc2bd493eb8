"""NMEA 0183 receiver logs, which may have binary messages or noise between the sentences."""

import math
import operator
import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import reduce
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.autopilot import correct_week_rollover
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track

_SENTENCE = re.compile(rb"\$([A-Z]{2}(GGA|GNS|RMC|GLL),[\w,.+ -]*)(?:\*([0-9A-Fa-f]{2})|[\r\n])")
_FIELD_INDICES = {b"GGA": (1, 2, 6, 9), b"GNS": (1, 2, 6, 9), b"RMC": (1, 3, 2, None), b"GLL": (5, 1, 6, None)}
"""Indices of the time, position, status and altitude in each sentence type."""
_DAY_S = 86400


def read_nmea(path: Path, options: LogOptions) -> Track:
    content = path.read_bytes().replace(b"\0", b"")
    rows: dict[bytes, list[tuple[float, ...]]] = defaultdict(list)
    first_date = None
    damaged_count = 0
    for body, sentence_type, checksum in _SENTENCE.findall(content):
        cells = body.decode().split(",")
        time_index, position_index, status_index, altitude_index = _FIELD_INDICES[sentence_type]
        if (checksum and reduce(operator.xor, body) != int(checksum, 16)) or len(cells) <= max(altitude_index or 0, 6):
            damaged_count += 1
            continue
        has_fix = cells[status_index].strip("0VN") != ""
        lat = _parse_coordinate(*cells[position_index : position_index + 2]) if has_fix else math.nan
        lon = _parse_coordinate(*cells[position_index + 2 : position_index + 4])
        hhmmss = _parse_float(cells[time_index]) % 1e6
        seconds = hhmmss // 10000 * 3600 + hhmmss // 100 % 100 * 60 + hhmmss % 100
        altitude_m = _parse_float(cells[altitude_index]) if altitude_index else math.nan
        rows[sentence_type].append((seconds, lat, lon, altitude_m))
        if sentence_type == b"RMC" and has_fix and not first_date and len(cells) > 9:
            first_date = _parse_date(cells[9], seconds)

    # A receiver repeats each fix in several sentence types. Use one type, and prefer those with an altitude.
    tables = {name: np.array(rows[name]).reshape(-1, 4) for name in _FIELD_INDICES}
    best_type = max(
        tables, key=lambda name: np.isfinite(tables[name][:, 1]).sum() * (2 if _FIELD_INDICES[name][3] else 1)
    )
    time_s, lats, lons, altitudes = tables[best_type].T
    is_timed_fix = np.isfinite(time_s + lats)
    time_s[is_timed_fix] = np.unwrap(time_s[is_timed_fix], period=_DAY_S)
    clock_start = None
    if first_date and is_timed_fix.any():
        day, seconds = first_date
        clock_start = day + timedelta(days=round((seconds - time_s[is_timed_fix][0]) / _DAY_S))
    warnings = []
    if b"*" in content and re.search(rb"\$[^*\r\n]*(\*\w?)?\Z", content[-100:]):
        warnings.append(TRUNCATION_WARNING)
    if damaged_count:
        warnings.append(f"{damaged_count} damaged sentences were skipped")
    return build_track(
        path,
        "NMEA",
        lat=lats,
        lon=lons,
        time_s=time_s,
        clock_start=clock_start,
        altitude_m=altitudes,
        altitude_reference="sea level",
        notes=tuple(warnings),
    )


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse_coordinate(degrees_minutes: str, hemisphere: str) -> float:
    degrees, minutes = divmod(_parse_float(degrees_minutes), 100)
    return (degrees + minutes / 60) * {"N": 1, "E": 1, "S": -1, "W": -1}.get(hemisphere, math.nan)


def _parse_date(ddmmyy: str, seconds: float) -> tuple[datetime, float] | None:
    """Return the day and `seconds` since its midnight, or None if either is invalid."""
    try:
        day = correct_week_rollover(datetime.strptime(ddmmyy, "%d%m%y").replace(tzinfo=UTC))
    except ValueError:
        return None
    return (day, seconds) if math.isfinite(seconds) else None
