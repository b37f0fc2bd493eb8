"""Sidecar and embedded subtitles, and geotagged photos."""

from datetime import datetime
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions
from tests.support.errors import raises_error

DIALECTS = {
    "brackets": "[focal_len: 24.00] [latitude: {lat}] [longitude: {lon}] [rel_alt: 40.500 abs_alt: -124.7]",
    "misspelt": "[latitude : {lat}] [longtitude : {lon}] [rel_alt : 40.5]",
    "Mavic Pro": "HOME(18.3,-33.8) 2017.08.05 14:11:51\nGPS({lon},{lat},16) BAROMETER:40.5",
    "Phantom 3": "GPS({lon},{lat},16) Hb:40.5 Hs:1.9",
    "Phantom 4": "F/5.6, SS 400, GPS ({lon}, {lat}, 15), D 698.70m, H 40.50m, H.S 9.00m/s",
    "RTK in feet": "F/5.6, RTK ({lon}, {lat}, 15), HOME (18.3, -33.8, 7.6m), D 9ft, H 132.874ft, H.S 9.00ft/s",
    "Matrice 300": "GPS({lat},{lon},0.0M) BAROMETER:40.5M",
    "compass letters": "GPS(E: {lon}, S: 33.9, 460m) H: 40.5m",
}


def write_subtitles(path, *bodies):
    cues = [
        f"{index + 1}\n00:00:{index:02},000 --> 00:00:{index + 1:02},000\n{body}\n" for index, body in enumerate(bodies)
    ]
    path.write_text("\n".join(cues))
    return path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_srt_dialects(tmp_path, dialect):
    track = read_log(write_subtitles(tmp_path / "clip.txt", *[DIALECTS[dialect].format(lat=-33.9, lon=18.4)] * 3))
    assert track.bbox == (-33.9, 18.4, -33.9, 18.4)
    assert track.max_height_m == pytest.approx(40.5)
    assert track.time_s.tolist() == [0, 1, 2]


@given(st.floats(-89, 89), st.floats(90.1, 179.9), st.sampled_from([-1, 1]), st.booleans())
def test_srt_order_from_longitude(tmp_path_factory, lat, lon, sign, is_lat_first):
    pair = [f"{lat:.5f}", f"{sign * lon:.5f}"]
    path = write_subtitles(
        tmp_path_factory.mktemp("srt") / "a.srt", f"GPS({','.join(pair[:: 1 if is_lat_first else -1])},9)"
    )
    assert read_log(path).bbox[:2] == tuple(map(float, pair))


@pytest.mark.parametrize(
    ("head", "cue"),
    [
        ("[Events]\n", "Dialogue: 0,0:00:0{0}.00,0:00:0{1}.00,Default,,0,0,0,,HOME(W: 70.4, S: 33.8)\\N{2}\n"),
        ("WEBVTT\n\n", "00:0{0}.000 --> 00:0{1}.000\n{2}\n\n"),
    ],
    ids=["ASS", "WebVTT"],
)
def test_subtitle_formats(tmp_path, head, cue):
    cues = "".join(cue.format(second, second + 1, "GPS(W: 70.5, S: 33.9, 460m)") for second in range(3))
    (tmp_path / "clip.txt").write_text(head + cues)
    track = read_log(tmp_path / "clip.txt")
    assert (track.bbox[:2], track.time_s.tolist(), track.altitude_m[0]) == ((-33.9, -70.5), [0, 1, 2], 460)


def test_srt_order_option(tmp_path):
    path = write_subtitles(tmp_path / "a.srt", "GPS(47.1,8.2,9)")
    assert read_log(path, LogOptions(order="lat,lon")).bbox[:2] == (47.1, 8.2)


def test_srt_camera_metadata_and_missing_fixes(tmp_path):
    fix = "2024-05-17 10:00:01,250\n[focal_len : 240] [dzoom_ratio: 20000, delta:0] [latitude: {}] [longitude: {}] "
    fix += "[altitude: 460.0] [gb_yaw: -162.8 gb_pitch: -90.0 gb_roll: 0.0]"
    track = read_log(
        write_subtitles(tmp_path / "a.srt", fix.format(0, 0), fix.format("n/a", "n/a"), fix.format(47.1, 8.2))
    )
    assert (len(track), track.dropped_no_fix, track.time_s[0]) == (1, 2, 2)
    assert (track.focal_length_35mm, track.digital_zoom, track.gimbal_pitch_deg) == (24, 2, -90)
    assert track.clock_start == datetime(2024, 5, 17, 10, 0, 1, 250000)
    assert track.height_m is None, "a video may start in the air, so its first altitude is not the ground"


def test_srt_drops_truncated_position(tmp_path):
    path = write_subtitles(tmp_path / "a.srt", *[DIALECTS["brackets"].format(lat=47.12345, lon=8.23456)] * 3)
    path.write_text(path.read_text().rpartition("3456")[0])
    track = read_log(path)
    assert track.lon.tolist() == [8.23456] * 2
    assert track.notes[0] == TRUNCATION_WARNING


def write_video(path, srt=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=32, height=32)
        if srt:
            with av.open(str(srt)) as source:
                subtitle_stream = container.add_stream_from_template(source.streams.subtitles[0])
                packets = [packet for packet in source.demux() if packet.size]
        for second in range(3):
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
            frame.pts, frame.time_base = second, Fraction(1)
            container.mux(stream.encode(frame))
            if srt:
                packets[second].stream = subtitle_stream
                container.mux(packets[second])
        container.mux(stream.encode())
    return path


def test_video_embedded_subtitles(tmp_path):
    srt = write_subtitles(tmp_path / "other.srt", *[DIALECTS["Phantom 4"].format(lat=-33.9, lon=18.4)] * 3)
    track = read_log(write_video(tmp_path / "clip.mkv", srt))
    assert (track.bbox[:2], track.time_s.tolist(), track.max_height_m) == ((-33.9, 18.4), [0, 1, 2], 40.5)


def test_video_needs_telemetry(tmp_path):
    with raises_error("video_no_telemetry", ".SRT"):
        read_log(write_video(tmp_path / "clip.mp4"))
    write_subtitles(tmp_path / "clip.SRT", "GPS(8.2,47.1,9)")
    assert len(read_log(tmp_path / "clip.mp4")) == 1


def test_photos_sorted_by_capture_time(tmp_path):
    for name, second in (("a.jpg", 9), ("b.jpg", 2), ("untagged.jpg", None)):
        exif = Image.Exif()
        if second:
            exif[ExifTags.IFD.GPSInfo] = {
                1: "S",
                2: (33.0, 54.0, float(second)),
                3: "W",
                4: (70.0, 30.0, 0.0),
                6: 460.0,
            }
            exif[ExifTags.IFD.Exif] = {36867: f"2024:05:17 10:00:0{second}", 41989: 24}
        xmp = (
            b'<x drone-dji:RelativeAltitude="+40.5"><drone-dji:GimbalPitchDegree>-89</drone-dji:GimbalPitchDegree></x>'
        )
        Image.new("RGB", (8, 8)).save(tmp_path / name, exif=exif, xmp=xmp)
    track = read_log(tmp_path)
    assert [path.name for path in track.photos] == ["b.jpg", "a.jpg"]
    assert (track.lat[0], track.lon[0]) == pytest.approx((-33.9 - 2 / 3600, -70.5))
    assert (track.duration_s, track.max_height_m, track.dropped_no_fix) == (7, 40.5, 1)
    assert (track.gimbal_pitch_deg[0], track.focal_length_35mm[0]) == (-89, 24)
