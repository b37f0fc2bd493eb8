"""One short flight, written in each format by its specification, and then truncated and corrupted."""

import json
import operator
import struct
import subprocess
import sys
import zipfile
from datetime import UTC, datetime
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from pyulog import ULog

from skymend_client.flight_logs.flights import split_flights
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import TRUNCATION_WARNING
from skymend_client.flight_logs.ulog import _TOPICS, _read_topics
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

START = datetime(2024, 5, 17, 10, tzinfo=UTC)
WEEK, WEEK_MS = divmod(int(START.timestamp() - 315964800 + 18) * 1000, 604800_000)
FIXES = [(second, -33.9 + second * 3e-5, -70.5 + second * 2e-5, float(min(second, 30))) for second in range(60)]


def encode_ulog(modern):
    def pack_message(message_type, body):
        return struct.pack("<HB", len(body), ord(message_type)) + body

    position_fields = (
        "double latitude_deg;double longitude_deg;double altitude_msl_m"
        if modern
        else "int32_t lat;int32_t lon;int32_t alt"
    )
    content = b"ULog\x01\x12\x35\x01" + bytes(8)
    content += pack_message(
        "F", f"sensor_gps:uint64_t timestamp;uint64_t time_utc_usec;{position_fields};uint8_t fix_type;".encode()
    )
    content += pack_message("A", b"\0\0\0sensor_gps")
    for second, lat, lon, height in FIXES:
        scaled = round(lat * 1e7), round(lon * 1e7), round((420 + height) * 1e3)
        position = struct.pack("<ddd", lat, lon, 420 + height) if modern else struct.pack("<iii", *scaled)
        clocks = struct.pack("<QQ", (5 + second) * 10**6, int(START.timestamp() + second) * 10**6)
        content += pack_message("D", b"\0\0" + clocks + position + b"\4")
    return content


def encode_dataflash():
    def pack_message(message_type, layout, *values):
        return b"\xa3\x95" + bytes([message_type]) + struct.pack("<" + layout, *values)

    content = pack_message(128, "BB4s16s64s", 128, 89, b"FMT", b"BBnNZ", b"Type,Length,Name,Format,Columns")
    content += pack_message(128, "BB4s16s64s", 1, 31, b"GPS", b"QBBIHLLe", b"TimeUS,I,Status,GMS,GWk,Lat,Lng,Alt")
    content += pack_message(128, "BB4s16s64s", 2, 15, b"POS", b"Qf", b"TimeUS,RelHomeAlt")
    for second, lat, lon, height in FIXES:
        clock = (5 + second) * 10**6
        content += pack_message(2, "Qf", clock, height)
        content += pack_message(
            1, "QBBIHiii", clock, 1, 1, 0, 0, 0x95A3, 0x95A3, 0
        )  # A second receiver, with sync bytes.
        time = WEEK_MS + second * 1000, WEEK - 1024  # This receiver missed a rollover.
        content += pack_message(1, "QBBIHiii", clock, 0, 6, *time, round(lat * 1e7), round(lon * 1e7), 42000)
    return content


def encode_dataflash_text():
    lines = ["ArduCopter V3.2", "FMT, 130, 45, GPS, BIHLLeeI, Status,TimeMS,Week,Lat,Lng,RelAlt,Alt,T"]
    lines += [
        f"GPS, 3, {WEEK_MS + second * 1000}, {WEEK}, {lat}, {lon}, {height}, 420, {second * 1000}"
        for second, lat, lon, height in FIXES
    ]
    return "\r\n".join([*lines, ""]).encode()


def encode_tlog(version_1=False, systems=(1,)):
    content = b""
    for second, lat, lon, height in FIXES:
        for system in systems:
            link = mavlink.MAVLink(None, system, 1)
            position = (round((lat + system - 1) * 1e7), round(lon * 1e7), 420000)
            for message in (
                link.heartbeat_encode(2, 3, 129, 0, 4),
                link.gps_raw_int_encode(0, 4, *position, 0, 0, 0, 0, 9),
                link.global_position_int_encode(0, *position, round(height * 1000), 0, 0, 0, 0),
            ):
                content += struct.pack(">Q", int(START.timestamp() + second) * 10**6) + message.pack(link, version_1)
    return content


def encode_nmea():
    bodies = []
    for second, lat, lon, height in FIXES:
        position = f"33{(-lat - 33) * 60:08.5f},S,070{(-lon - 70) * 60:08.5f},W"
        bodies += [
            f"GNRMC,1000{second:02}.00,A,{position},0.1,,170524,,,A",
            f"GNGGA,1000{second:02}.00,{position},4,12,0.5,{420 + height},M,30.0,M,,",
        ]
    return b"".join(f"${body}*{reduce(operator.xor, body.encode()):02X}\r\n".encode() for body in bodies)


def encode_gpx():
    points = [
        f'<trkpt lon="{lon}" lat="{lat}"><ele>{420 + height}</ele>'
        f"<time>2024-05-17T12:00:{second:02}+02:00</time></trkpt>"
        for second, lat, lon, height in FIXES
    ]
    segments = "</trkseg><trkseg>".join(["".join(points[:20]), "".join(points[20:])])
    return f'\n<?xml version="1.0"?><gpx><wpt lat="1" lon="1"/><trk><trkseg>{segments}</trkseg></trk></gpx>'.encode()


def encode_kml():
    times = "".join(f"<when>2024-05-17T10:00:{second:02}Z</when>" for second, *_ in FIXES)
    coordinates = "".join(f"<gx:coord>{lon} {lat} {420 + height}</gx:coord>" for _, lat, lon, height in FIXES)
    return (
        '<kml xmlns="http://www.opengis.net/kml/2.2" xmlns:gx="http://www.google.com/kml/ext/2.2"><Document>'
        "<Placemark><Point><coordinates>1,1,0</coordinates></Point></Placemark><Placemark><gx:Track>"
        f"<altitudeMode>absolute</altitudeMode>{times}{coordinates}</gx:Track></Placemark></Document></kml>"
    ).encode()


def encode_igc():
    def format_minutes(degrees):
        return f"{round(abs(degrees) % 1 * 60_000):05}"

    fixes = [
        f"B1000{second:02}33{format_minutes(lat)}S070{format_minutes(lon)}WA00400{420 + height:05.0f}"
        for second, lat, lon, height in FIXES
    ]
    return "\r\n".join(["AXXX001", "HFDTEDATE:170524,01", *fixes, "G1234", ""]).encode()


def encode_mavlink_text(line):
    fields = (
        (second * 1000, round(lat * 1e7), round(lon * 1e7), round(height * 1000)) for second, lat, lon, height in FIXES
    )
    return "".join(line.format(*values) for values in fields).encode()


def encode_json(wrap):
    return json.dumps(wrap([[second, lat, lon, height] for second, lat, lon, height in FIXES])).encode()


def format_timestamp(second):
    return f"2024-05-17T10:00:{second:02}Z"


def make_feature(message_type, coordinates, **properties):
    return {"type": "Feature", "geometry": {"type": message_type, "coordinates": coordinates}, "properties": properties}


EXPORTS = {
    "IGC": encode_igc(),
    "Mission Planner CSV": encode_mavlink_text(
        "2024-05-17T10:00:00.000,FD,1C,0,0,7,1,1,21,mavlink_global_position_int_t,time_boot_ms,{},lat,{},lon,{},"
        "alt,420000,relative_alt,{},vx,0,hdg,65535,,sig ,Len,40\r\n2024-05-17T10:00:00.000,FD,mavlink_ahrs2_t,lat,1\r\n"
    ),
    "mavlogdump": encode_mavlink_text(
        "2024-05-17 10:00:00.00: GLOBAL_POSITION_INT {{time_boot_ms : {}, lat : {}, lon : {}, relative_alt : {}}}\n"
    ),
    "GeoJSON line": encode_json(
        lambda rows: make_feature(
            "LineString",
            [[lon, lat, 420 + height] for _, lat, lon, height in rows],
            coordTimes=list(map(format_timestamp, range(60))),
        )
    ),
    "GeoJSON points": encode_json(
        lambda rows: {
            "type": "FeatureCollection",
            "features": [
                make_feature("Point", [lon, lat], timestamp=format_timestamp(second), rel_alt=height)
                for second, lat, lon, height in rows
            ],
        }
    ),
    "Parrot": encode_json(
        lambda rows: {
            "date": "2024-05-17T120000+0200",
            "details_headers": [
                "time",
                "controller_gps_latitude",
                "product_gps_longitude",
                "product_gps_latitude",
                "altitude",
            ],
            "details_data": [[second * 1000, 500, lon, lat, round(height * 1000)] for second, lat, lon, height in rows],
        }
    ),
    "GUTMA": encode_json(
        lambda rows: {
            "exchange": {
                "flight_logging": {
                    "flight_logging_keys": ["timestamp", "gps_lat", "gps_lon", "gps_altitude"],
                    "flight_logging_items": rows,
                }
            }
        }
    ),
    "JSON records": encode_json(
        lambda rows: [
            {"time": second, "gps": {"lat": lat, "lng": lon}, "height_m": height} for second, lat, lon, height in rows
        ]
    ),
    "tlog after noise": b"noise" + encode_tlog(),
}
WRITERS = {
    "ULog": partial(encode_ulog, False),
    "ULog 1.15": partial(encode_ulog, True),
    "DataFlash": encode_dataflash,
    "DataFlash text": encode_dataflash_text,
    "MAVLink 1": partial(encode_tlog, True),
    "MAVLink 2": encode_tlog,
    "NMEA": encode_nmea,
    "GPX": encode_gpx,
    "KML": encode_kml,
}
LOGS = {name: write() for name, write in WRITERS.items()}


def read_content(directory, content):
    (path := directory / "misnamed.csv").write_bytes(content)
    return read_log(path)


@pytest.mark.parametrize("name", LOGS)
def test_read_log_formats(tmp_path, name):
    track = read_content(tmp_path, LOGS[name])
    _, lat, lon, height = np.transpose(FIXES)
    assert track.lat == pytest.approx(lat, abs=1e-6)
    assert track.lon == pytest.approx(lon, abs=1e-6)
    assert track.height_m == pytest.approx(height, abs=0.01)
    assert track.duration_s == pytest.approx(59)
    assert track.clock_start.timestamp() + track.time_s[0] == pytest.approx(START.timestamp(), abs=0.01)
    assert track.notes == ()
    assert len(split_flights(track)) == 1


@pytest.mark.parametrize("name", EXPORTS)
def test_read_log_exports(tmp_path, name):
    track = read_content(tmp_path, EXPORTS[name])
    _, lat, lon, height = np.transpose(FIXES)
    assert np.r_[track.lat, track.lon] == pytest.approx(np.r_[lat, lon], abs=1e-5)
    assert track.height_m == pytest.approx(height, abs=0.01)
    assert track.duration_s == pytest.approx(59)
    assert track.clock_start is None or track.clock_start.timestamp() + track.time_s[0] == START.timestamp()


def test_ulog_resynchronizes_after_damage(tmp_path):
    content = LOGS["ULog"]
    track = read_content(tmp_path, content[:900] + bytes(range(40)) + content[1000:])
    assert (len(track) > 54, track.duration_s) == (True, 59)
    assert track.notes[0] == TRUNCATION_WARNING


def test_ulog_matches_pyulog(real_data):
    for path in sorted(real_data.glob("flight-logs/ulog/*.ulg"))[:4]:
        topics, _ = _read_topics(path)
        for (name, stream), expected in zip(topics, ULog(str(path), _TOPICS).data_list, strict=True):
            assert name == expected.name
            np.testing.assert_equal(stream.columns, expected.data)


@pytest.mark.parametrize(
    ("head", "megabytes"), [(b"ULog\x01\x12\x35", 2001), (b"lat,lon\n", 501), (b"<gpx>", 101), (b'{"a": ', 101)]
)
def test_read_log_rejects_oversized_file(tmp_path, head, megabytes):
    with (path := tmp_path / "log").open("wb") as file:
        file.write(head)
        file.truncate(megabytes * 10**6)
    script = (
        "import sys\n"
        "from skymend_client.flight_logs.reading import read_log\n"
        "from tests.support.errors import raises_error\n"
        "from tests.support.memory_limit import limit_memory\n"
        "limit_memory(9 * 10**7)\n"
        "with raises_error('log_too_large', sys.argv[2]): read_log(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, path, f"{megabytes - 1} MB"]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", LOGS)
def test_read_log_keeps_truncated_prefix(tmp_path, name, caplog):
    track = read_content(tmp_path, LOGS[name][: int(len(LOGS[name]) * 0.8) + 3])
    assert 30 < len(track) < 60
    assert track.lon == pytest.approx([lon for _, _, lon, _ in FIXES[: len(track)]], abs=1e-6)
    assert TRUNCATION_WARNING in track.notes


@settings(max_examples=200)
@given(st.sampled_from(sorted(LOGS | EXPORTS)), st.floats(0, 1), st.binary(max_size=12), st.integers(0, 10**4))
def test_read_log_survives_corruption(tmp_path_factory, name, fraction, noise, deleted_count):
    content = (LOGS | EXPORTS)[name]
    offset = int(fraction * len(content))
    try:
        track = read_content(
            tmp_path_factory.getbasetemp(), content[:offset] + noise + content[offset + deleted_count :]
        )
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert np.isfinite([track.lat, track.lon]).all()


def test_tlog_separates_vehicles(tmp_path):
    track = read_content(tmp_path, encode_tlog(systems=(1, 2)))
    assert [round(flight.lat[0], 1) for flight in split_flights(track)] == [-33.9, -32.9]
    assert (track.duration_s, track.dropped_jumps) == (59, 0)


def test_kmz_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "flight.zip", "w") as archive:
        archive.writestr("doc.kml", LOGS["KML"])
    assert len(read_log(tmp_path / "flight.zip")) == 60


def test_xml_ignores_external_entities(tmp_path):
    (tmp_path / "private").write_text("999")
    entity = f'<!DOCTYPE gpx [<!ENTITY e SYSTEM "{(tmp_path / "private").as_uri()}">]>'
    document = f'{entity}<gpx><trk><trkseg><trkpt lat="1" lon="2"><ele>&e;</ele></trkpt></trkseg></trk></gpx>'
    assert read_content(tmp_path, document.encode()).altitude_m is None


@pytest.mark.parametrize(
    ("content", "code", "hint"),
    [
        (b"", "log_empty", "empty"),
        (b"\x29\x03" + bytes(6) + b"\xb4\x01\x0e\x02" + bytes(99), "log_dji_record", "Airdata"),
        (b"QGC WPL 110\n", "log_is_mission", "planned mission"),
        (np.random.default_rng(0).bytes(5000), "log_unknown_format", "Export the flight"),
    ],
    ids=["empty", "DJI record", "mission", "noise"],
)
def test_read_log_rejects_unsupported_file(tmp_path, content, code, hint):
    with raises_error(code, hint):
        read_content(tmp_path, content)


def test_real_logs_match_reference(real_data):
    expectations = json.loads((real_data / "flight-logs/expected.json").read_text())
    for name, expected in expectations.items():
        if not expected["usable"]:
            with pytest.raises(InputError, match=r"(?i)export") as raised:
                read_log(real_data / "flight-logs" / name)
            assert raised.value.code in ("log_no_position", "log_empty", "log_dji_record"), name
            continue
        track = read_log(real_data / "flight-logs" / name)
        assert track.bbox == pytest.approx(expected["bbox"], abs=1e-4), name
        assert track.duration_s == pytest.approx(expected["duration_s"], abs=1), name
        if expected["max_rel_alt_m"] is not None:
            assert track.max_height_m == pytest.approx(expected["max_rel_alt_m"], abs=3), name
