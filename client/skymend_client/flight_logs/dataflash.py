"""ArduPilot's DataFlash logs, binary and text. Both define their columns in FMT messages."""

from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.autopilot import (
    EMPTY_STREAM,
    Stream,
    convert_gps_to_utc,
    mask_non_positive,
    select_first_finite,
    unpack_records,
)
from skymend_client.flight_logs.cells import parse_numbers
from skymend_client.flight_logs.text_lines import decode_lines
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track, resample_steps
from skymend_common.utils.errors import InputError

_MESSAGE_NAMES = ("GPS", "GPS2", "POS", "ATT", "MNT", "BAT", "CURR", "CTUN", "BARO", "EV", "ARM")
_FMT_TYPE_ID = 0x80
_FMT_BYTES = 89
_ARMED_EVENT_ID = 10
_DISARMED_EVENT_ID = 11
_WEEK_S = 604800
_MAX_PADDING_BYTES = 528
"""Logs on block devices end in padding."""
_DEFAULT_COLUMNS = {
    ("GPS", 13): "TimeUS,Status,GMS,GWk,NSats,HDop,Lat,Lng,Alt",
    ("GPS", 14): "TimeUS,Status,GMS,GWk,NSats,HDop,Lat,Lng",
    ("GPS", 15): "TimeUS,I,Status,GMS,GWk,NSats,HDop,Lat,Lng,Alt",
    ("POS", 6): "TimeUS,Lat,Lng,Alt,RelHomeAlt",
    ("EV", 2): "TimeUS,Id",
}
"""By message name and value count, for text logs whose FMT lines were removed."""


def read_binary(path: Path, options: LogOptions) -> Track:
    """Read a binary log. pymavlink supplies the message layouts, and each type is then unpacked as one array."""
    from pymavlink.DFReader import FORMAT_TO_STRUCT, DFFormat

    data = np.memmap(path, np.uint8, "r")
    starts = np.flatnonzero(data[:-2] == 0xA3)
    starts = starts[data[starts + 1] == 0x95]
    type_ids = data[starts + 2]
    length_by_type = np.zeros(256, int)
    layouts = {}
    for start in starts[(type_ids == _FMT_TYPE_ID) & (starts + _FMT_BYTES <= len(data))]:
        record = bytes(data[start + 3 : start + _FMT_BYTES])
        name, codes, columns = (
            field.split(b"\0")[0].decode("latin-1") for field in (record[2:6], record[6:22], record[22:86])
        )
        if name.isalnum() and set(codes) <= FORMAT_TO_STRUCT.keys():
            length_by_type[record[0]] = record[1]
            layouts[name] = DFFormat(record[0], name, record[1], codes, columns)
    if not layouts:
        raise InputError(
            f"{path}: this DataFlash log has no FMT messages. Download the whole log again",
            code="dataflash_no_format",
        )

    # The two sync bytes also occur inside payloads. A valid message is adjacent to its predecessor and successor.
    ends = starts + length_by_type[type_ids]
    is_complete = (length_by_type[type_ids] > 0) & (ends <= len(data))
    has_predecessor = np.isin(starts, ends[is_complete]) | (starts == starts[0])
    is_valid = is_complete & has_predecessor & (np.isin(ends, starts) | (ends > starts[-1]))
    streams = {}
    for name in layouts.keys() & _MESSAGE_NAMES:
        layout = layouts[name]
        offsets = starts[is_valid & (type_ids == layout.type)]
        struct_codes = [FORMAT_TO_STRUCT[code][0] for code in layout.format]
        record_dtype = np.dtype([("", f"S{code[:-1]}" if code[-1] == "s" else f"<{code}") for code in struct_codes])
        if offsets.size and record_dtype.itemsize + 3 == layout.len:
            records = unpack_records(data, offsets + 3, record_dtype)
            fields = zip(layout.columns, record_dtype.names or (), layout.msg_mults, strict=False)
            values = {column: records[key] * factor if factor else records[key] for column, key, factor in fields}
            streams[name] = Stream(offsets.astype(float), values)

    unread_bytes = len(data) - int((ends - starts)[is_valid].sum())
    is_truncated = unread_bytes > _MAX_PADDING_BYTES or bool(has_predecessor[-1] and ends[-1] > len(data))
    return _assemble_track(path, "DataFlash", streams, (TRUNCATION_WARNING,) if is_truncated else ())


def read_text(path: Path, options: LogOptions) -> Track:
    """Read a text log without pymavlink, which rejects the oldest ones and skips those without FMT lines."""
    *lines, partial_line = decode_lines(path.read_bytes(), path)
    column_names: dict[str, list[str]] = {}
    rows: dict[str, list[list[str]]] = defaultdict(list)
    for line_index, line in enumerate(lines):
        name, _, values = line.replace(" ", "").partition(",")
        if name == "FMT" and len(cells := values.split(",")) > 4:
            column_names[cells[2]] = cells[4:]
        elif name in _MESSAGE_NAMES:
            rows[name].append([str(line_index), *values.split(",")])

    streams = {}
    warnings = {TRUNCATION_WARNING} if partial_line else set()
    for name, records in rows.items():
        width = int(np.median([len(record) for record in records]))
        if name not in column_names and (default_columns := _DEFAULT_COLUMNS.get((name, width - 1))):
            column_names[name] = default_columns.split(",")
            warnings.add("the FMT lines are missing, so ArduPilot's default column order was assumed")
        complete_records = [record for record in records if len(record) == width]
        if len(complete_records) < len(records):
            warnings.add(TRUNCATION_WARNING)
        if name in column_names and complete_records:
            line_indices, *columns = map(parse_numbers, zip(*complete_records, strict=True))
            streams[name] = Stream(line_indices, dict(zip(column_names[name], columns, strict=False)))
    if "GPS" in rows and "GPS" not in column_names:
        raise InputError(
            f"{path}: the FMT lines that name this log's columns are missing. Export the whole log again",
            code="dataflash_no_format",
        )
    return _assemble_track(path, "DataFlash text", streams, tuple(sorted(warnings)))


def _assemble_track(path: Path, format_name: str, streams: dict[str, Stream], warnings: tuple[str, ...]) -> Track:
    # Streams are aligned by file position, because old messages have no timestamp. TimeUS is finer where it exists.
    gps = streams.get("GPS", EMPTY_STREAM)
    if gps.has_column("TimeUS") and (np.diff(gps.get_column("TimeUS")) >= 0).all():
        streams = {name: Stream(stream.get_column("TimeUS"), stream.columns) for name, stream in streams.items()}

    def split_instances(*names: str) -> list[Stream]:
        instances = []
        for stream in (streams[name] for name in names if name in streams):
            instance_ids = np.nan_to_num(stream.get_column("I", "Inst", "Instance"))
            instances += [stream.select_rows(instance_ids == value) for value in np.unique(instance_ids)[:8]]
        return instances or [EMPTY_STREAM]

    receivers = split_instances("GPS", "GPS2")
    fix_counts = [(receiver.get_column("Status", "Fix") >= 3).sum() for receiver in receivers]
    gps = next(receiver for receiver, count in zip(receivers, fix_counts, strict=True) if count >= max(fix_counts) / 2)
    has_fix = gps.get_column("Status", "Fix") >= 3
    fused, attitude, mount, control, barometer = (
        split_instances(name)[0] for name in ("POS", "ATT", "MNT", "CTUN", "BARO")
    )
    battery = split_instances("BAT", "CURR")[0]
    battery_scale = 100 if (battery.get_column("Volt") > 200).any() else 1  # Hundredths before Copter 3.4.

    time_of_week_s = gps.get_column("GMS", "TimeMS", "Time") / 1e3
    gps_s = gps.get_column("GWk", "Week") * _WEEK_S + time_of_week_s
    time_s = select_first_finite(
        gps.get_column("TimeUS") / 1e6,
        gps.get_column("T") / 1e3,
        gps.get_column("GPSTime") / 1e6,
        np.unwrap(time_of_week_s, period=_WEEK_S) if np.isfinite(time_of_week_s).all() else time_of_week_s,
    )
    dated_indices = np.flatnonzero(has_fix & (gps_s > _WEEK_S) & (gps_s < 5000 * _WEEK_S))
    clock_start = None
    if dated_indices.size and time_s is not None:
        middle = dated_indices[len(dated_indices) // 2]
        if abs(time_s[middle]) < 1e9:
            clock_start = convert_gps_to_utc(gps_s[middle]) - timedelta(seconds=time_s[middle])
    attitude_columns = {"roll_deg": "Roll", "pitch_deg": "Pitch", "yaw_deg": "Yaw"}
    mount_columns = {"gimbal_roll_deg": "Roll", "gimbal_pitch_deg": "Pitch", "gimbal_yaw_deg": "YawE"}
    return build_track(
        path,
        format_name,
        autopilot="ardupilot",
        lat=np.where(has_fix, gps.get_column("Lat"), np.nan),
        lon=gps.get_column("Lng", "Lon"),
        time_s=time_s,
        clock_start=clock_start,
        height_m=select_first_finite(
            fused.resample_to(gps, fused.get_column("RelHomeAlt", "RelAlt")),
            gps.get_column("RAlt", "RelAlt"),
            control.resample_to(gps, control.get_column("Alt")),
            barometer.resample_to(gps, barometer.get_column("Alt")),
        ),
        altitude_m=gps.get_column("Alt"),
        altitude_reference="sea level",
        armed=_resample_armed_state(gps, streams),
        battery_percent=battery.resample_to(gps, mask_non_positive(battery.get_column("RemPct"))),
        battery_voltage_v=battery.resample_to(gps, mask_non_positive(battery.get_column("Volt")) / battery_scale),
        battery_current_a=battery.resample_to(gps, mask_non_positive(battery.get_column("Curr")) / battery_scale),
        notes=warnings,
        **attitude.resample_angles_to(gps, {name: attitude.get_column(key) for name, key in attitude_columns.items()}),
        **mount.resample_angles_to(gps, {name: mount.get_column(key) for name, key in mount_columns.items()}),
    )


def _resample_armed_state(gps: Stream, streams: dict[str, Stream]) -> np.ndarray | None:
    events = streams.get("EV", EMPTY_STREAM)
    events = events.select_rows(np.isin(events.get_column("Id"), (_ARMED_EVENT_ID, _DISARMED_EVENT_ID)))
    states = (events.get_column("Id") == _ARMED_EVENT_ID).astype(float)
    if not len(events):
        events = streams.get("ARM", EMPTY_STREAM)
        states = events.get_column("ArmState")
    return resample_steps(gps.timestamps, events.timestamps, states, initial=1 - states[0]) if len(events) else None
