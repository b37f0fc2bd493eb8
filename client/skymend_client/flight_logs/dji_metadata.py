"""Telemetry in the `djmd` data stream of DJI's videos: one protobuf message per frame.

DJI publishes no schema. The field numbers are those that ExifTool documents for its DJI tags.
"""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from skymend_client.flight_logs.track import DJI_METADATA_FORMAT, Track, build_track

_SCHEMA_NAME = re.compile(rb"dvtm_([\w-]+)\.proto")
_SCHEMAS_IN_DEGREES = b"Mavic4", b"Mini5Pro"
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_Fields = dict[tuple[int, int], Any]
"""Values by field number and wire type."""


def is_dji_metadata(first_packet: bytes) -> bool:
    return bool(_SCHEMA_NAME.search(first_packet))


def parse_dji_metadata(path: Path, packets: Sequence[tuple[float, bytes]]) -> Track:
    """Return one fix for each of `packets`, which are times in the video with messages."""
    schema = _SCHEMA_NAME.search(packets[0][1])
    rows = [_parse_frame(content, bool(schema and schema[1] in _SCHEMAS_IN_DEGREES)) for _, content in packets]
    series = {name: [row.get(name, math.nan) for row in rows] for name in {"lat", "lon"}.union(*rows)}
    return build_track(path, DJI_METADATA_FORMAT, time_s=np.array([time_s for time_s, _ in packets]), **series)


def _parse_frame(content: bytes, is_in_degrees: bool) -> dict[str, float]:
    frame = _get_message(_parse_fields(content), 3)
    # The aircraft is field 3, beside the gimbal in field 4. On the Avata and the Neo it is field 4.
    for aircraft_number in (3, 4):
        aircraft = _get_message(frame, aircraft_number)
        location = _get_message(aircraft, 4)
        if (2, _FIXED64) in (position := _get_message(location, 1)):
            break
    else:
        return {}
    lat, lon = (struct.unpack("<d", struct.pack("<Q", position.get((number, _FIXED64), 0)))[0] for number in (2, 3))
    if not (is_in_degrees or position.get((1, _VARINT)) or abs(lat) > math.pi / 2 or abs(lon) > math.pi):
        lat, lon = math.degrees(lat), math.degrees(lon)
    row = {"lat": lat, "lon": lon, "altitude_m": _get_integer(location, 2) / 1000}
    if (5, _LENGTH_DELIMITED) in aircraft:
        height_bits = _get_message(aircraft, 5).get((1, _FIXED32), 0)
        row["height_m"] = struct.unpack("<f", struct.pack("<I", height_bits))[0] / 1000
    row |= _get_angles(aircraft, ("roll_deg", "pitch_deg", "yaw_deg"))
    if aircraft_number == 3:
        row |= _get_angles(_get_message(frame, 4), ("gimbal_pitch_deg", "gimbal_roll_deg", "gimbal_yaw_deg"))
    return row


def _get_angles(device: _Fields, names: Sequence[str]) -> dict[str, float]:
    """Return the attitude of `device`, which is stored in tenths of a degree in the order of `names`."""
    if (3, _LENGTH_DELIMITED) not in device:
        return {}
    attitude = _get_message(device, 3)
    return {name: _get_integer(attitude, number) / 10 for number, name in enumerate(names, 1)}


def _parse_fields(content: bytes) -> _Fields:
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(content))
    except DecodeError:
        return {}
    return {(field.field_number, field.wire_type): field.data for field in fields}


def _get_message(fields: _Fields, number: int) -> _Fields:
    return _parse_fields(fields.get((number, _LENGTH_DELIMITED), b""))


def _get_integer(fields: _Fields, number: int) -> int:
    """Return a signed 32-bit value. Protobuf omits a zero."""
    return (fields.get((number, _VARINT), 0) + 2**31) % 2**32 - 2**31
