import contextlib
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from skymend_client.flight_logs.cells import parse_degrees, parse_numbers, parse_timestamps
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.summary import summarize_track
from skymend_client.flight_logs.table import write_table
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

SECONDS = np.arange(12.0)
LAT = -33.9 + SECONDS * 3e-5
LON = 18.4 + SECONDS * 2e-5
HEIGHT = SECONDS * 3


def write_log(tmp_path, header, row, encoding="utf-8", comma=False):
    """`row` is a format string with the fields t (seconds), lat, lon, m (height) and values derived from them."""
    rows = [
        row.format(t=int(t), ms=int(t * 1000), lat=lat, lon=lon, m=m, ft=m / 0.3048, sea=m + 420, south=-lat)
        .replace("LAT7", str(round(lat * 1e7)))
        .replace("LON7", str(round(lon * 1e7)))
        .replace("MM", str(round((m + 420) * 1000)))
        for t, lat, lon, m in zip(SECONDS, LAT, LON, HEIGHT, strict=True)
    ]
    text = "\n".join([header, *(line.replace(".", ",") if comma else line for line in rows)]) + "\n"
    (path := tmp_path / "log.txt").write_text(text.lstrip("\n"), encoding=encoding)
    return path


DIALECTS = {
    "plain": ("time,lat,lon,height", "{t},{lat},{lon},{m}"),
    "Airdata": (
        "time(millisecond),datetime(utc),latitude,longitude,height_above_takeoff(feet),"
        "height_above_ground_at_drone_location(feet),altitude_above_seaLevel(feet),max_altitude(feet),altitude(feet)",
        "{ms},2024-05-17 10:00:{t:02},{lat},{lon},{ft},Available with any subscription,900,999,900",
    ),
    "Litchi": (
        "latitude,longitude,altitude(feet),ascent(feet),speed(mph),max_altitude(feet),time(millisecond),datetime(utc),"
        "home_latitude,home_longitude,app_tip,altitudeRaw,gimbalPitchRaw,timestamp",
        "{lat},{lon},{ft},0,3,999,{ms},2024-05-17 10:00:{t:02}.000,-33.8,18.3,,77,-900,17159400{t:02}000",
    ),
    "Flight Reader": (
        "sep=,\nCUSTOM.date [local],CUSTOM.updateTime [local],OSD.flyTime,HOME.latitude,HOME.longitude,"
        "HOME.height [ft], OSD.latitude, OSD.longitude, OSD.height [ft],OSD.heightMax [ft],OSD.vpsHeight [ft],"
        "OSD.altitude [ft]",
        "5/17/2024,1:00:{t:02}.00 PM,0m {t}.0s,-33.8,18.3,300,{lat},{lon},{ft},999,1,1400",
    ),
    "TXTlogToCSV": (
        "CUSTOM.updateTime,OSD.longitude,OSD.latitude,OSD.height [m],APP_GPS.latitude,APP_GPS.longitude",
        "2024/05/17 10:00:{t:02}.000,{lon},{lat},{m},-33.8,18.3",
    ),
    "DatCon": (
        "Clock:Tick#,Clock:offsetTime,IMU_ATTI(0):Longitude,IMU_ATTI(0):Latitude,GPS:Long,GPS:Lat,GPS:heightMSL,"
        "General:relativeHeight,flightTime",
        "{ms},{t},{lon},{lat},{lon},{lat},{sea},{m},0",
    ),
    "EdgeTX": (
        "Date,Time,1RSS(dB),GPS,GSpd(kmh),Hdg(°),Alt(m),Sats,RxBt(V)",
        "2024-05-17,10:00:{t:02}.000,-45,{lat:.6f} {lon:.6f},3,0,{sea},12,16.1",
    ),
    "INAV": (
        "time (us), GPS_fixType, GPS_numSat, GPS_coord[0], GPS_coord[1], GPS_altitude, GPS_speed (m/s), GPS_hdop",
        "{ms}000, 2, 9, {lat}, {lon}, {sea:.0f}, 1.5, 120",
    ),
    "Betaflight with a barometer": (
        "loopIteration, time (us), BaroAlt (cm), GPS_numSat, GPS_coord[0], GPS_coord[1], GPS_altitude",
        "{t}, {ms}000, {m:.0f}00, 9, {lat}, {lon}, {sea:.0f}0",
    ),
    "EdgeTX with sticks": (
        "Date,Time,FM,GPS,Alt(m),Rud,Ele,Thr,Ail,TxBat(V)",
        '2024-05-17,10:00:{t:02}.000,"AIR*",{lat:.6f} {lon:.6f},{sea},0,{t}00,9,0,7.9',
    ),
    "DatCon 4": (
        "Clock:Tick#,Clock:offsetTime,GPS:Time,IMU_ATTI(0):Longitude[degrees [-180;180]],"
        "IMU_ATTI(0):Latitude[degrees [-180;180]],IMU_ATTI(0):relativeHeight:C,IMU_ATTI(0):absoluteHeight:C",
        "{ms},{t},100000,{lon},{lat},{m},9999",
    ),
    "mavlogdump": (
        "timestamp,GLOBAL_POSITION_INT.time_boot_ms,GLOBAL_POSITION_INT.lat,GLOBAL_POSITION_INT.lon,"
        "GLOBAL_POSITION_INT.alt,GLOBAL_POSITION_INT.relative_alt",
        "17159400{t:02}.0,{ms},LAT7,LON7,MM,{m:.0f}000",
    ),
    "DataFlash POS": ("TimeUS,Lat,Lng,Alt,RelHomeAlt,RelOriginAlt", "{ms}000,{lat},{lon},{sea},{m},7"),
    "PX4 1.15": (
        "timestamp,latitude_deg,longitude_deg,altitude_msl_m,altitude_ellipsoid_m,time_utc_usec,fix_type",
        "{ms}000,{lat},{lon},{sea},{sea},0,3",
    ),
    "RTKLIB": (
        "% program : RTKPOST\n% (lat/lon/height=WGS84/ellipsoidal,Q=1:fix,2:float,ns=# of satellites)\n"
        "%  GPST    latitude(deg) longitude(deg)  height(m)   Q  ns   sdn(m)   sde(m)   sdu(m)",
        "2024/05/17 10:00:{t:02}.000   {lat:.9f}  {lon:.9f}   {sea}   1  12  0.01 0.01 0.02",
    ),
    "ExifTool": (
        "SourceFile,DateTimeOriginal,GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef,GPSAltitude",
        "a{t}.jpg,2024:05:17 10:00:{t:02},{south},South,{lon},East,{sea} m Above Sea Level",
    ),
    "GPS logger": (
        "INDEX,UTC DATE,UTC TIME,LATITUDE,N/S,LONGITUDE,E/W,ALTITUDE",
        "{t},2024/05/17,10:00:{t:02},{south},S,{lon},E,{sea} M",
    ),
    "letters first": ("time,position,height", '{t},"S{south:.6f} E{lon:.6f}",{m}'),
    "spaces with a date": ("date time lat lon height", "2024-05-17 10:00:{t:02} {lat} {lon} {m}"),
    "above the ground": ("time,lat,lon,alt_agl_m,alt_msl_m", "{t},{lat},{lon},{t},{sea}"),
    "named by its source": ("time,lat,lon,terrain_alt,fused_altitude_m", "{t},{lat},{lon},5,{sea}"),
    "Chinese": ("时间,经度,纬度,高度(m)", "{t},{lon},{lat},{m}"),
    "ulog2csv": ("timestamp,lat,lon,alt,fix_type", "{ms}000,LAT7,LON7,MM,3"),
    "QGroundControl": (
        "Timestamp,altitudeRelative,altitudeAMSL,gps.lat,gps.lon",
        "2024-05-17 10:00:{t:02}.000,{m},{sea},{lat},{lon}",
    ),
    "Yuneec": (",fsk_rssi,altitude,latitude,longitude", "20240517 10:00:{t:02}:000,-40,{m},{lat},{lon}"),
    "local beside global": (
        "time,gps_x,gps_y,gps_z,aim_lat,aim_long,real_lat,real_long",
        "{t},4,5,{m},-33.8,18.3,{lat},{lon}",
    ),
    "title and units": (
        "Latitude and longitude of flight 7\n\nTime\tLatitude\tLongitude\tHeight\ns\tdeg\tdeg\tft",
        "{t}\t{lat}\t{lon}\t{ft}",
    ),
    "units in cells": ("time,lat,lon,height", "{t},{south:.6f}° S,{lon:.6f}° E,{ft:.3f} ft"),
    "spaces": ("# t lat lng alt_rel", "{t}  {lat} {lon}   {m}"),
}


def assert_expected_flight(track):
    assert track.lat == pytest.approx(LAT, abs=1e-6)
    assert track.lon == pytest.approx(LON, abs=1e-6)
    assert track.height_m == pytest.approx(HEIGHT, abs=0.01)
    assert track.duration_s == pytest.approx(11)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_table_dialects(tmp_path, dialect):
    assert_expected_flight(read_log(write_log(tmp_path, *DIALECTS[dialect])))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_table_german_locale(tmp_path, encoding):
    path = write_log(
        tmp_path, "Flug über Köln;;;\nZeit;Breite;Länge;Höhe", "{t};{lat};{lon};{m:.2f}", encoding, comma=True
    )
    assert_expected_flight(read_log(path))


@pytest.mark.parametrize(
    ("header", "row", "code", "hint", "options"),
    [
        (
            "time,x,y,height",
            "{t},{lon:.6f},{lat:.6f},{m}",
            "table_ambiguous_order",
            "--order",
            LogOptions(order="lon,lat"),
        ),
        (
            "",
            "{t},{lat:.6f},{lon:.6f},{m}",
            "table_ambiguous_order",
            "--order",
            LogOptions(order="lat,lon", columns={"time": "1", "height": "4"}),
        ),
        (
            "time (us), GPS_numSat, GPS_coord[0], GPS_coord[1], GPS_altitude",
            "{ms}000, 9, {lat}, {lon}, {sea:.0f}0",
            "table_ambiguous_unit",
            "--units dm",
            LogOptions(units="dm"),
        ),
        (
            "time,lat,lon,height,speed(mph)",
            "{t},{lat},{lon},{ft},3",
            "table_ambiguous_unit",
            "--units",
            LogOptions(units="ft"),
        ),
        (
            "time,lat1,lon1,lat2,lon2,height",
            "{t},-33.8,18.3,{lat},{lon},{m}",
            "table_ambiguous_position",
            "--column",
            LogOptions(columns={"lat": "lat2", "lon": "LON2"}),
        ),
    ],
)
def test_table_ambiguity_names_option(tmp_path, header, row, code, hint, options):
    path = write_log(tmp_path, header, row)
    with raises_error(code, hint):
        read_log(path)
    assert_expected_flight(read_log(path, options))


@pytest.mark.parametrize(
    ("header", "row", "code"),
    [
        ("lat,lon", "118.4,{lat}", "table_swapped_coordinates"),
        ("lat,lon", "5316{t:03}.5,500{t:03}.5", "table_latitude_out_of_range"),
        ("x,y,z", "{t},{m},3", "log_unknown_format"),
        ("lat,lon,height", "47,1234,8,5678,{t}", "table_ambiguous_comma"),
        ("lat,lon", "0,0", "log_no_position"),
    ],
)
def test_table_rejects_unusable_positions(tmp_path, header, row, code):
    with raises_error(code, "log.txt"):
        read_log(write_log(tmp_path, header, row))


def test_table_drops_truncated_row(tmp_path):
    path = write_log(tmp_path, "time,height,lat,lon", "{t},{m},{lat:.7f},{lon:.7f}")
    path.write_bytes(path.read_bytes()[:-5] + bytes(300))
    track = read_log(path)
    assert len(track) == 11
    assert track.notes[0] == TRUNCATION_WARNING


def test_table_ambiguous_date(tmp_path):
    path = write_log(tmp_path, "Date/Time (GMT),lat,lon,height", "06/04/2018 20:32:{t:02},{lat},{lon},{m}")
    track = read_log(path)
    assert_expected_flight(track)
    assert track.clock_start is None
    assert "--day-first" in track.notes[0]
    assert read_log(path, LogOptions(day_first=False)).clock_start == datetime(2018, 6, 4, tzinfo=UTC)


@pytest.mark.parametrize(
    ("header", "row", "hint", "options"),
    [
        ("lat,lon,height", "{lat},{lon},{t}00", "--units", LogOptions(units="ft")),
        ("lat,lon,height", "{lat},{lon},{sea}", "--column altitude", LogOptions(columns={"altitude": "height"})),
    ],
)
def test_table_flags_heights_above_legal_limit(tmp_path, header, row, hint, options):
    path = write_log(tmp_path, header, row)
    assert hint in read_log(path).height_doubt
    assert read_log(path, options).height_doubt is None


@pytest.mark.parametrize("header", ["Battery (V)", "battery"])
def test_table_voltage_is_not_percentage(tmp_path, header):
    track = read_log(write_log(tmp_path, f"lat,lon,{header}", "{lat},{lon},16.{t:02}"))
    assert (track.battery_percent, track.battery_voltage_v[1]) == (None, 16.01)


@pytest.mark.parametrize(("angle", "tick"), [(np.radians, 0.01), (np.asarray, 10_000)])
def test_table_infers_radians_placeholders_and_time_unit(tmp_path, angle, tick):
    lat, lon = (angle(np.linspace(axis[0], axis[-1], 1101)) for axis in (LAT, LON))
    rows = [
        f"{tick * index},{lat[index]},{lon[index]},{(420 + 0.03 * (index - 9)) * (index > 8)}" for index in range(1101)
    ]
    (path := tmp_path / "log.csv").write_text("\n".join(["timestamp,lat,lon,alt", *rows, ""]))
    track = read_log(path)
    assert track.bbox == pytest.approx((LAT[0], LON[0], LAT[-1], LON[-1]))
    assert (track.duration_s, track.max_height_m) == pytest.approx((11, 33), abs=0.3)


@settings(max_examples=100)
@given(
    origin=st.tuples(st.floats(-80, 80), st.floats(-179, 179)).filter(lambda position: max(map(abs, position)) > 4),
    heights_m=st.lists(st.floats(0, 40), min_size=3, max_size=30),
    column_order=st.permutations(range(5)),
    notation=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")]),
    unit=st.sampled_from([("m", 1.0), ("ft", 0.3048)]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Flug über Köln\n\n"]),
)
def test_fuzzed_valid_table_gives_exact_track(
    tmp_path_factory, origin, heights_m, column_order, notation, unit, encoding, newline, title
):
    separator, decimal_mark = notation
    unit_name, unit_m = unit
    seconds = np.arange(len(heights_m))
    lat = origin[0] + 3e-5 * seconds + 1e-6
    lon = origin[1] + 2e-5 * seconds + 1e-6
    assume((abs(np.r_[lat, lon]) > 1e-7).all())  # A coordinate of exactly 0 means that there is no fix.
    headers = np.array(["time (s)", "latitude", "longitude", f"height ({unit_name})", "satellites"])
    values = np.column_stack([seconds, lat, lon, np.array(heights_m) / unit_m, np.full(len(seconds), 9)])
    rows = [[f"{value:.8f}".replace(".", decimal_mark) for value in row] for row in values[:, column_order]]
    text = title + "".join(separator.join(row) + "\n" for row in [headers[column_order], *rows])
    (path := tmp_path_factory.getbasetemp() / "valid.csv").write_text(text, encoding, newline=newline)
    track = read_log(path)
    assert track.lat == pytest.approx(lat, abs=1e-8)
    assert track.lon == pytest.approx(lon, abs=1e-8)
    assert track.height_m == pytest.approx(heights_m, abs=1e-6)
    assert track.time_s == pytest.approx(seconds)
    assert track.notes == ()


@settings(max_examples=100)
@given(st.sampled_from(sorted(DIALECTS)), st.integers(2, 9), st.text(',;"#-: \0xé', max_size=6))
def test_fuzzed_table_keeps_undamaged_rows(tmp_path_factory, dialect, row_index, noise):
    path = write_log(tmp_path_factory.getbasetemp(), *DIALECTS[dialect])
    lines = path.read_text().splitlines()
    lines[row_index - len(SECONDS)] = noise
    path.write_text("\n".join([*lines, ""]))
    track = read_log(path)
    assert track.lat == pytest.approx(np.delete(LAT, row_index), abs=1e-6)
    assert track.lon == pytest.approx(np.delete(LON, row_index), abs=1e-6)
    assert track.height_m == pytest.approx(np.delete(HEIGHT, row_index), abs=0.01)


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(DIALECTS)),
    st.floats(0, 1),
    st.text('0123456789,;"#.-:e \n\0xé', max_size=6),
    st.integers(0, 40),
)
def test_fuzzed_table_never_crashes(tmp_path_factory, dialect, fraction, noise, deleted_count):
    path = write_log(tmp_path_factory.getbasetemp(), *DIALECTS[dialect])
    text = path.read_text()
    offset = int(fraction * len(text))
    path.write_text(text[:offset] + noise + text[offset + deleted_count :])
    with contextlib.suppress(InputError):
        json.dumps(summarize_track(read_log(path)), allow_nan=False)


def test_timestamps_cross_midnight():
    assert np.diff(parse_timestamps(["23:59:59", "00:00:01"]).seconds) == [2]
    assert np.diff(parse_timestamps(["01/02/2024 11:59:59 PM", "02/02/2024 12:00:01 AM"]).seconds) == [2]


@given(st.floats(-1e6, 1e6))
def test_parse_numbers_in_both_locales(value):
    english = f"{value:,.2f}"
    german = english.translate(str.maketrans(",.", ".,"))
    assert parse_numbers([english]) == parse_numbers([german], decimal_comma=True) == [float(f"{value:.2f}")]


@given(st.integers(0, 179), st.integers(0, 59), st.integers(0, 5999), st.sampled_from("EW"))
def test_parse_degrees_sexagesimal(degrees, minutes, hundredths, hemisphere):
    expected = (degrees + minutes / 60 + hundredths / 360000) * (-1 if hemisphere == "W" else 1)
    assert parse_degrees([f"{degrees}°{minutes}'{hundredths / 100}\"{hemisphere}"]) == pytest.approx([expected])


@given(st.lists(st.text("0123456789:-/., TZapm+", max_size=24), min_size=1, max_size=4))
def test_cell_parsers_never_crash(cells):
    timestamps = parse_timestamps(cells)
    assert len(parse_numbers(cells)) == len(parse_degrees(cells)) == len(cells)
    assert timestamps is None or len(timestamps.seconds) == len(cells)


def test_stored_track_heights_are_trusted(tmp_path):
    assert read_log(write_log(tmp_path, "time_s,lat,lon,height_m", "{t},{lat},{lon},{sea}")).height_doubt is None


def test_write_table_round_trip(tmp_path):
    write_table(Track("a", "b", LAT, LON, SECONDS, height_m=HEIGHT, gimbal_pitch_deg=-HEIGHT), tmp_path / "track.csv")
    track = read_log(tmp_path / "track.csv")
    assert_expected_flight(track)
    assert track.gimbal_pitch_deg == pytest.approx(-HEIGHT)


def test_write_table_column_names(tmp_path):
    angles = ("roll_deg", "pitch_deg", "yaw_deg", "gimbal_roll_deg", "gimbal_pitch_deg", "gimbal_yaw_deg")
    series = dict.fromkeys(("height_m", "altitude_m", "battery_percent", *angles), HEIGHT)
    for reference, vertical_name in (("take-off", "height_m"), ("first fix", "altitude_m")):
        write_table(Track("a", "b", LAT, LON, SECONDS, height_reference=reference, **series), tmp_path / "track.csv")
        header = (tmp_path / "track.csv").read_text().splitlines()[0]
        assert header.split(",") == ["time_s", "lat", "lon", vertical_name, "battery_percent", *angles]


def test_summary_keys():
    summary = summarize_track(Track("a", "b", LAT, LON, SECONDS, height_m=HEIGHT))
    flight_keys = "samples start duration_s length_m max_height_m battery_percent"
    expected = f"path format bbox {flight_keys} height_reference fields dropped_no_fix dropped_jumps flights notes"
    assert " ".join(summary) == expected
    assert " ".join(summary["flights"][0]) == flight_keys
