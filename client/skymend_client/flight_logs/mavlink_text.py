"""Telemetry logs that Mission Planner or pymavlink's mavlogdump exported as text, with one message per line."""

import re
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.cells import parse_numbers
from skymend_client.flight_logs.text_lines import decode_lines
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track

_FIELD = re.compile(r'\b(time_boot_ms|lat|lon|alt|relative_alt|hdg)"?[,;:\s]+(-?\d+)')


def read_dump(path: Path, options: LogOptions) -> Track:
    *lines, partial_line = decode_lines(path.read_bytes(), path)
    messages = [dict(_FIELD.findall(line)) for line in lines if re.search(r"(?i)global_position_int(_t)?\b", line)]

    def parse_field(name: str) -> np.ndarray:
        return parse_numbers([message.get(name, "") for message in messages])

    return build_track(
        path,
        "MAVLink text",
        lat=parse_field("lat") / 1e7,
        lon=parse_field("lon") / 1e7,
        time_s=parse_field("time_boot_ms") / 1e3,
        height_m=parse_field("relative_alt") / 1e3,
        altitude_m=parse_field("alt") / 1e3,
        altitude_reference="sea level",
        yaw_deg=np.where((heading := parse_field("hdg")) <= 36000, heading / 100, np.nan),
        notes=(TRUNCATION_WARNING,) if partial_line else (),
    )
