"""PX4's ULog. pyulog supplies each topic's layout, and each topic is then unpacked as one array."""

import contextlib
import io
import mmap
import re
import string
import struct
from array import array
from pathlib import Path

import numpy as np
from pyulog.core import ULog, ULogException

from skymend_client.flight_logs.autopilot import (
    EMPTY_STREAM,
    Stream,
    convert_gimbal_angles,
    estimate_clock_start,
    mask_non_positive,
    select_positions,
    unpack_records,
)
from skymend_client.flight_logs.track import (
    TRUNCATION_WARNING,
    LogOptions,
    Track,
    build_track,
    compute_euler_angles,
    resample_steps,
)
from skymend_common.utils.errors import InputError

_TOPICS = [
    "vehicle_gps_position",
    "sensor_gps",
    "vehicle_global_position",
    "home_position",
    "vehicle_attitude",
    "gimbal_device_attitude_status",
    "battery_status",
    "actuator_armed",
]
_HEADER_BYTES = 16
_MESSAGE_TYPES = frozenset(string.ascii_uppercase.encode())
_DATA_MESSAGE_HEADER = re.compile(rb"[^\0][\0-\3]D")
_MAX_FORMAT_MESSAGES = 5000


def read_ulog(path: Path, options: LogOptions) -> Track:
    try:
        topics, is_damaged = _read_topics(path)
    except (TypeError, ValueError, LookupError, OSError, NotImplementedError, struct.error, ULogException) as error:
        raise InputError(
            f"{path}: this ULog is too damaged to read ({error}). Copy it from the drone again", code="ulog_corrupt"
        ) from error

    def get_instances(*names: str) -> list[Stream]:
        return [stream for name in names for topic_name, stream in topics if topic_name == name]

    def get_topic(name: str) -> Stream:
        return next(iter(get_instances(name)), EMPTY_STREAM)

    receivers = get_instances("vehicle_gps_position", "sensor_gps")
    gps = next((gps for gps in receivers if (gps.get_column("fix_type") >= 3).any()), get_topic("vehicle_gps_position"))
    fused = get_topic("vehicle_global_position")
    battery = get_topic("battery_status")
    arming = get_topic("actuator_armed")
    attitude = get_topic("vehicle_attitude")
    gimbal = get_topic("gimbal_device_attitude_status")
    fixes = select_positions(_convert_receiver_positions(gps), fused)
    angles = attitude.resample_angles_to(fixes, _convert_quaternions(attitude))
    camera_angles = gimbal.resample_angles_to(fixes, _convert_quaternions(gimbal))
    altitude_m = fused.resample_to(fixes, fused.get_column("alt"))
    home_altitude_m = _get_home_altitude_m(get_topic("home_position"), arming)
    return build_track(
        path,
        "ULog",
        autopilot="px4",
        lat=fixes.get_column("lat"),
        lon=fixes.get_column("lon"),
        time_s=fixes.timestamps,
        clock_start=estimate_clock_start(gps.get_column("time_utc_usec") / 1e6, gps.timestamps),
        height_m=None if altitude_m is None else altitude_m - home_altitude_m,
        altitude_m=fixes.get_column("alt") if altitude_m is None else altitude_m,
        altitude_reference="sea level",
        armed=resample_steps(fixes.timestamps, arming.timestamps, arming.get_column("armed")),
        battery_percent=battery.resample_to(fixes, 100 * mask_non_positive(battery.get_column("remaining"))),
        battery_voltage_v=battery.resample_to(fixes, mask_non_positive(battery.get_column("voltage_v"))),
        battery_current_a=battery.resample_to(fixes, mask_non_positive(battery.get_column("current_a"))),
        notes=(TRUNCATION_WARNING,) if is_damaged else (),
        **angles,
        **convert_gimbal_angles(camera_angles, gimbal.get_column("device_flags"), angles["yaw_deg"]),
    )


def _convert_receiver_positions(gps: Stream) -> Stream:
    """Return `gps` in degrees and metres. Before 1.15, PX4 logged 1e-7 degrees and millimetres under other names."""
    if gps.has_column("latitude_deg", "latitude"):
        lat = gps.get_column("latitude_deg", "latitude")
        lon = gps.get_column("longitude_deg", "longitude")
        altitude_m = gps.get_column("altitude_msl_m", "altitude_msl")
    else:
        lat = gps.get_column("lat") / 1e7
        lon = gps.get_column("lon") / 1e7
        altitude_m = gps.get_column("alt") / 1e3
    lat = np.where(gps.get_column("fix_type") >= 3, lat, np.nan)
    return Stream(gps.timestamps, {"lat": lat, "lon": lon, "alt": altitude_m})


def _convert_quaternions(stream: Stream) -> dict[str, np.ndarray]:
    return compute_euler_angles(*(stream.get_column(f"q[{axis}]") for axis in range(4)))


def _get_home_altitude_m(home: Stream, arming: Stream) -> float:
    """Return the altitude of `home` at the first arming. Until then, PX4 updates home with its position estimate."""
    home = home.select_rows(home.get_column("valid_alt") != 0)
    arming_s = arming.timestamps[arming.get_column("armed") > 0].min(initial=np.inf)
    index = np.searchsorted(home.timestamps, arming_s + 1) - 1 if np.isfinite(arming_s) else 0
    return float(home.get_column("alt")[max(0, index)]) if len(home) else np.nan


def _read_topics(path: Path) -> tuple[list[tuple[str, Stream]], bool]:
    """Return each instance of `_TOPICS` with its name, and whether part of the file was unreadable."""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    starts, is_damaged = _find_messages(content)
    data = np.frombuffer(content, np.uint8)
    message_types = data[starts + 2]
    sizes = unpack_records(data, starts, np.dtype("<u2")).astype(int)

    def get_messages(index: np.ndarray) -> list[bytes]:
        return [content[start : start + 3 + size] for start, size in zip(starts[index], sizes[index], strict=True)]

    is_definition = (message_types == ord("B")) | (message_types == ord("F"))
    definitions = get_messages(np.flatnonzero(is_definition)[:_MAX_FORMAT_MESSAGES])
    subscriptions = [
        message for message in get_messages(message_types == ord("A")) if message[6:].decode("latin-1") in _TOPICS
    ]
    data_indices = np.flatnonzero((message_types == ord("D")) & (sizes > 2))
    data_ids = unpack_records(data, starts[data_indices] + 3, np.dtype("<u2"))
    subscribed_ids = {int.from_bytes(message[4:6], "little") for message in subscriptions}
    indices_by_id = {message_id: data_indices[data_ids == message_id] for message_id in subscribed_ids}

    # pyulog resolves the nested layouts from an excerpt with the definitions and a few samples of each topic.
    samples = [message for indices in indices_by_id.values() for message in get_messages(indices[:3])]
    excerpt = b"".join([content[:_HEADER_BYTES], *definitions, *subscriptions, *samples])
    with contextlib.redirect_stdout(io.StringIO()):  # pyulog prints warnings, which would corrupt --json output.
        log = ULog(io.BytesIO(excerpt), _TOPICS)
    topics = []
    for topic in log.data_list:
        record_dtype = np.dtype([(name, values.dtype) for name, values in topic.data.items()])
        indices = indices_by_id[topic.msg_id]
        is_complete = (sizes[indices] >= record_dtype.itemsize + 2) & (sizes[indices] == np.median(sizes[indices]))
        records = unpack_records(data, starts[indices[is_complete]] + 5, record_dtype)
        topics.append((topic.name, Stream(records["timestamp"] / 1e6, {name: records[name] for name in topic.data})))
    return topics, is_damaged


def _find_messages(content: mmap.mmap) -> tuple[np.ndarray, bool]:
    """Return the offset of each complete message, and whether any bytes were skipped.

    After corruption, the scan resynchronizes at a data message that is followed by another message.
    """
    starts = array("q")
    offset = _HEADER_BYTES
    length = len(content)
    is_damaged = False
    while offset + 3 <= length:
        end = offset + 3 + content[offset] + 256 * content[offset + 1]
        if (
            end <= length
            and content[offset + 2] in _MESSAGE_TYPES
            and (end + 3 > length or content[end + 2] in _MESSAGE_TYPES)
        ):
            starts.append(offset)
            offset = end
        else:
            match = _DATA_MESSAGE_HEADER.search(content, offset + 1)
            offset = match.start() if match else length
            is_damaged = True
    return np.array(starts), is_damaged or offset != length
