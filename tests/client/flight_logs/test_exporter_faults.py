"""Logs whose exporter broke its format, or that were joined or edited afterwards."""

import json
import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.flight_logs.dji_metadata import parse_dji_metadata
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import LogOptions
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.sources.poses import PoseTimeline
from skymend_common.utils.text import decode_text
from tests.support.errors import raises_error

POINTS = [(46.5 + index / 1e5, 8.2, 100 + 10 * index) for index in range(11)]


def encode_field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def test_gpx_obeys_order_and_units_and_home(tmp_path):
    points = "".join(f'<trkpt lat="{lon}" lon="{lat}"><ele>{altitude}</ele></trkpt>' for lat, lon, altitude in POINTS)
    home = '<wpt lat="8.2" lon="46.5"><ele>50</ele><name>Home Point</name></wpt>'
    (tmp_path / "a.gpx").write_text(f"<gpx>{home}<trk><trkseg>{points}</trkseg></trk></gpx>")
    track = read_log(tmp_path / "a.gpx", LogOptions(order="lon,lat", units="ft"))
    assert (track.lat[0], track.max_height_m, track.height_reference) == (46.5, pytest.approx(45.72), "take-off")


def test_geojson_obeys_order_and_units(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"type": "LineString", "coordinates": POINTS}))
    track = read_log(tmp_path / "a.json", LogOptions(order="lat,lon", units="ft"))
    assert (track.lat[0], track.max_height_m) == (46.5, pytest.approx(30.48))


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "Err:502"])
@pytest.mark.parametrize("time_format", ["{}", "2026-05-04 10:00:{:02}"])
@pytest.mark.parametrize("row_index", [0, 5])
def test_formula_error_loses_one_time(tmp_path, error, time_format, row_index):
    rows = [
        f"{error if n == row_index else time_format.format(n)},{lat},{lon}" for n, (lat, lon, _) in enumerate(POINTS)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["time,lat,lon", *rows, "# A comment", ""]))
    track = read_log(tmp_path / "a.csv")
    assert (len(track), track.duration_s) == (11, pytest.approx(10, abs=1))


@pytest.mark.parametrize("restarts", [False, True])
def test_joined_subtitles_keep_every_clip(tmp_path, restarts):
    cues = [
        f"{n}\n00:00:{n if restarts else 8 * clip + n:02},000 --> 00:01:00,000\n2026-05-04 10:0{clip}:0{n}\n"
        f"[latitude: {46.5 + n / 1e5:.5f}] [longitude: {8.2 + clip % 2 / 100}] [rel_alt: 30.0]\n\n"
        for clip in range(6)
        for n in range(8)
    ]
    (tmp_path / "a.srt").write_text("".join(cues))
    track = read_log(tmp_path / "a.srt")
    np.testing.assert_array_equal(track.time_s, np.arange(48))
    timeline = PoseTimeline(track, LocalFrame(46.5, 8.2))
    assert timeline.get_reading(7.6)["east_m"] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("schema", "aircraft_number", "scale"), [(b"AVATA2", 4, math.pi / 180), (b"Mavic4", 3, 1)])
def test_dji_metadata_layouts(tmp_path, schema, aircraft_number, scale):
    position = b"\x11" + struct.pack("<d", -1.25 * scale) + b"\x19" + struct.pack("<d", 2.5 * scale)
    aircraft = encode_field(4, encode_field(1, position)) + encode_field(5, b"\x0d" + struct.pack("<f", 35_000))
    packet = encode_field(1, b"dvtm_" + schema + b".proto") + encode_field(3, encode_field(aircraft_number, aircraft))
    track = parse_dji_metadata(tmp_path, [(0, packet)])
    assert (track.lat[0], track.lon[0], track.height_m[0]) == pytest.approx((-1.25, 2.5, 35))


@given(st.binary(max_size=60))
def test_dji_metadata_survives_corrupt_packet(content):
    assert len(parse_dji_metadata("a.mp4", [(0, encode_field(3, content))])) == 1


def test_undecodable_text_names_file():
    with raises_error("text_encoding_unknown", "prices.csv"):
        decode_text(np.random.default_rng(0).bytes(999), "prices.csv")
