"""MAVLink telemetry logs, in which an eight-byte timestamp precedes each frame. pymavlink supplies the layouts."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.flight_logs.autopilot import (
    EMPTY_STREAM,
    Stream,
    convert_fov_to_focal_35mm,
    convert_gimbal_angles,
    estimate_clock_start,
    mask_non_positive,
    select_positions,
)
from skymend_client.flight_logs.track import (
    TRUNCATION_WARNING,
    LogOptions,
    Track,
    build_track,
    compute_euler_angles,
    find_autopilot,
    join_tracks,
    resample_steps,
)

_MESSAGE_IDS = (
    mavlink.MAVLINK_MSG_ID_HEARTBEAT,
    mavlink.MAVLINK_MSG_ID_SYSTEM_TIME,
    mavlink.MAVLINK_MSG_ID_SYS_STATUS,
    mavlink.MAVLINK_MSG_ID_GPS_RAW_INT,
    mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT,
    mavlink.MAVLINK_MSG_ID_ATTITUDE,
    mavlink.MAVLINK_MSG_ID_GIMBAL_DEVICE_ATTITUDE_STATUS,
    mavlink.MAVLINK_MSG_ID_MOUNT_STATUS,
    mavlink.MAVLINK_MSG_ID_CAMERA_FOV_STATUS,
)
_TIMESTAMP_BYTES = 8
_V1_MAGIC = 0xFE
_V2_MAGIC = 0xFD


def read_tlog(path: Path, options: LogOptions) -> Track:
    content = path.read_bytes()
    starts, ends, message_ids = _find_frames(content)
    is_used = np.isin(message_ids, _MESSAGE_IDS) & (ends <= len(content))
    records_by_system: dict[int, dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
    first_time_s = None
    for start, message_id in zip(starts[is_used].tolist(), message_ids[is_used].tolist(), strict=True):
        message_type = mavlink.mavlink_map[message_id]
        header_bytes, system_id_offset = (10, 5) if content[start] == _V2_MAGIC else (6, 3)
        end = start + header_bytes + content[start + 1]
        checksum = mavlink.x25crc(content[start + 1 : end] + bytes([message_type.crc_extra])).crc
        if checksum != content[end] | content[end + 1] << 8:
            continue  # Radio noise, or payload bytes that resemble a frame.
        timestamp = content[start - _TIMESTAMP_BYTES : start]
        if first_time_s is None:
            first_time_s = int.from_bytes(timestamp) / 1e6
        # MAVLink 2 drops a payload's trailing zeros, and a newer dialect may add fields.
        payload_bytes = message_type.unpacker.size
        payload = content[start + header_bytes : end].ljust(payload_bytes, b"\0")[:payload_bytes]
        records_by_system[content[start + system_id_offset]][message_id] += (
            timestamp + content[start + system_id_offset + 1].to_bytes() + payload
        )

    station_start = datetime.fromtimestamp(first_time_s, UTC) if first_time_s and first_time_s > 1e9 else None
    warnings = () if len(content) in ends[-50:] else (TRUNCATION_WARNING,)
    tracks = []
    for records in records_by_system.values():
        streams = [_unpack_stream(message_id, records[message_id], first_time_s or 0) for message_id in _MESSAGE_IDS]
        track = _build_vehicle_track(path, streams, station_start, warnings)
        autopilot_ids = streams[0].get_column("autopilot")
        is_ground_station = len(autopilot_ids) and (autopilot_ids == mavlink.MAV_AUTOPILOT_INVALID).all()
        if np.isfinite(track.lat).any() and not is_ground_station:
            tracks.append(track)
    return join_tracks(tracks) if tracks else build_track(path, "MAVLink tlog", lat=[], lon=[])


def _find_frames(content: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start, end and message id of every candidate frame. The caller rejects false ones by checksum."""
    data = np.frombuffer(content + bytes(10), np.uint8)
    is_magic = (data[_TIMESTAMP_BYTES:] == _V2_MAGIC) | (data[_TIMESTAMP_BYTES:] == _V1_MAGIC)
    starts = np.flatnonzero(is_magic) + _TIMESTAMP_BYTES
    starts = starts[(data[starts - 8] == 0) & (data[starts - 7] < 8)]

    def get_byte(offset: int) -> np.ndarray:
        return data[starts + offset].astype(int)

    is_v2 = get_byte(0) == _V2_MAGIC
    ends = starts + get_byte(1) + np.where(is_v2, 12 + 13 * (get_byte(2) & 1), 8)
    return starts, ends, np.where(is_v2, get_byte(7) | get_byte(8) << 8 | get_byte(9) << 16, get_byte(5))


def _unpack_stream(message_id: int, records: bytearray, first_time_s: float) -> Stream:
    """Unpack all `records` of one type at once, which is several times faster than pymavlink's object per message."""
    if not records:
        return EMPTY_STREAM
    message_type = mavlink.mavlink_map[message_id]
    dtypes = (f"<{count}{code}" for count, code in re.findall(r"(\d*)(\w)", message_type.unpacker.format))
    table = np.frombuffer(
        records,
        [("log_time_us", ">u8"), ("component_id", "u1"), *zip(message_type.ordered_fieldnames, dtypes, strict=True)],
    )
    columns = {name: table[name].astype(float) for name in ("component_id", *message_type.fieldnames)}
    return Stream(table["log_time_us"] / 1e6 - first_time_s, columns)


def _select_first_device(stream: Stream, *device_id_columns: str) -> Stream:
    """Return the messages of the lowest component and device id, so that two gimbals or cameras are not mixed."""
    for name in ("component_id", *device_id_columns) if len(stream) else ():
        ids = np.nan_to_num(stream.get_column(name))
        stream = stream.select_rows(ids == ids.min())
    return stream


def _convert_positions(stream: Stream, is_valid: np.ndarray) -> Stream:
    """Convert MAVLink's integers to degrees and metres. `lat` is NaN where `is_valid` is false."""
    lat = np.where(is_valid, stream.get_column("lat") / 1e7, np.nan)
    columns = {"lat": lat, "lon": stream.get_column("lon") / 1e7, "alt": stream.get_column("alt") / 1e3}
    return Stream(stream.timestamps, columns)


def _build_vehicle_track(
    path: Path, streams: list[Stream], station_start: datetime | None, warnings: tuple[str, ...]
) -> Track:
    """`streams` are in the order of `_MESSAGE_IDS`. `station_start` is used if the vehicle reports no date."""
    heartbeat, clock, status, gps, fused, attitude, gimbal, mount, camera = streams
    gimbal = _select_first_device(gimbal, "gimbal_device_id")
    mount = _select_first_device(mount)
    camera = _select_first_device(camera, "camera_device_id")
    camera = camera.select_rows((camera.get_column("hfov") > 1) & (camera.get_column("hfov") < 150))
    fused = fused.select_rows((fused.get_column("lat") != 0) | (fused.get_column("lon") != 0))
    fixes = select_positions(
        _convert_positions(gps, gps.get_column("fix_type") >= 3), _convert_positions(fused, np.ones(len(fused), bool))
    )
    heartbeat = heartbeat.select_rows(heartbeat.get_column("autopilot") != mavlink.MAV_AUTOPILOT_INVALID)
    is_armed = heartbeat.get_column("base_mode") >= mavlink.MAV_MODE_FLAG_SAFETY_ARMED
    angles = attitude.resample_angles_to(
        fixes, {f"{axis}_deg": np.degrees(attitude.get_column(axis)) for axis in ("roll", "pitch", "yaw")}
    )
    if len(gimbal):
        camera_angles = gimbal.resample_angles_to(fixes, compute_euler_angles(*gimbal.get_column("q").T))
    else:
        mount_columns = {"pitch_deg": "pointing_a", "roll_deg": "pointing_b", "yaw_deg": "pointing_c"}
        camera_angles = mount.resample_angles_to(
            fixes, {name: mount.get_column(key) / 100 for name, key in mount_columns.items()}
        )
    return build_track(
        path,
        "MAVLink tlog",
        lat=fixes.get_column("lat"),
        lon=fixes.get_column("lon"),
        time_s=fixes.timestamps,
        clock_start=estimate_clock_start(clock.get_column("time_unix_usec") / 1e6, clock.timestamps) or station_start,
        height_m=fused.resample_to(fixes, fused.get_column("relative_alt") / 1e3),
        altitude_m=fixes.get_column("alt"),
        altitude_reference="sea level",
        armed=resample_steps(fixes.timestamps, heartbeat.timestamps, is_armed),
        battery_percent=status.resample_to(fixes, mask_non_positive(status.get_column("battery_remaining"))),
        battery_voltage_v=status.resample_to(
            fixes, mask_non_positive(status.get_column("voltage_battery") % 65535) / 1e3
        ),
        battery_current_a=status.resample_to(fixes, mask_non_positive(status.get_column("current_battery")) / 100),
        focal_length_35mm=camera.resample_to(fixes, convert_fov_to_focal_35mm(camera.get_column("hfov"))),
        autopilot=find_autopilot(heartbeat.get_column("autopilot")[0]) if len(heartbeat) else None,
        notes=warnings,
        **angles,
        **convert_gimbal_angles(camera_angles, gimbal.get_column("flags"), angles["yaw_deg"]),
    )
