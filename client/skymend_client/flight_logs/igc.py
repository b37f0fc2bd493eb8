"""IGC flight recorder files. Each B record contains one fix in fixed-width columns."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track

_FIX = re.compile(rb"[\r\n]B(\d\d)(\d\d)(\d\d)(\d\d)(\d{5})([NS])(\d{3})(\d{5})([EW])([AV])([-\d]\d{4})([-\d]\d{4})")
_DATE = re.compile(rb"HFDTE(?:DATE: ?)?(\d{6})")


def read_igc(path: Path, options: LogOptions) -> Track:
    content = path.read_bytes().replace(b"\0", b"")
    fields = np.array(_FIX.findall(content), "S5").reshape(-1, 12).T
    numeric_fields = fields[[0, 1, 2, 3, 4, 6, 7, 10, 11]].astype(float)
    hour, minute, second, lat, lat_minutes, lon, lon_minutes, pressure_altitude_m, gps_altitude_m = numeric_fields
    is_north = fields[5] == b"N"
    is_east = fields[8] == b"E"
    is_valid = fields[9] == b"A"
    try:
        day = datetime.strptime(_DATE.findall(content)[0].decode(), "%d%m%y").replace(tzinfo=UTC)
    except (IndexError, ValueError):
        day = None
    return build_track(
        path,
        "IGC",
        lat=np.where(is_valid | ~is_valid.any(), (lat + lat_minutes / 60_000) * np.where(is_north, 1, -1), np.nan),
        lon=(lon + lon_minutes / 60_000) * np.where(is_east, 1, -1),
        time_s=np.unwrap(3600 * hour + 60 * minute + second, period=86400),
        clock_start=day,
        altitude_m=gps_altitude_m if gps_altitude_m.any() else pressure_altitude_m,
        notes=(TRUNCATION_WARNING,) if re.search(rb"[\r\n]B\w{0,33}\Z", content[-40:]) else (),
    )
