"""Photos and videos as cameras write them: formats, vendors' tags, lens calibrations and colour profiles."""

import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from skymend_client.geometry.distortion import distort_points, undistort_points
from skymend_client.imaging.images import read_image
from skymend_client.imaging.metadata import read_geotag
from skymend_client.sources.decoding import Video
from skymend_client.sources.factory import FlightLog, open_source
from skymend_client.sources.frame import Rig
from skymend_client.sources.tiling import Tiling
from skymend_common.utils.text import locate_decoded_path
from tests.support.errors import raises_error
from tests.support.painted_scenes import encode_images

HEIC_SAMPLE = Path(__file__).parent / "samples" / "geotagged.heic"
"""64 x 48 px of the colour (200, 120, 40), at 46.5 N 8.2 E and 60 m."""
POSE = (
    'drone-dji:GpsLatitude="46.5" drone-dji:GpsLongitude="8.2" drone-dji:RelativeAltitude="+60" '
    'drone-dji:GimbalPitchDegree="-90" drone-dji:GimbalYawDegree="0"'
)
PHANTOM_4_RTK = -0.267, 0.112, 0.0009, -0.0004, -0.0331


def write_photo(path, attributes=POSE, size=(96, 64), make="DJI", **tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = make
    exif[ExifTags.Base.Orientation] = tags.pop("Orientation", 1)
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base[name]: value for name, value in ({"FocalLengthIn35mmFilm": 24} | tags).items()
    }
    Image.new("RGB", size, "gray").save(path, exif=exif, xmp=f"<rdf:Description {attributes}/>".encode())
    return path


def write_dng(path):
    """Write a red-tinted Bayer mosaic of 96 x 64 px with a margin, below a thumbnail, as DJI does."""
    mosaic = np.tile(np.array([[40_000, 12_000], [12_000, 4_000]], np.uint16), (36, 52))
    xmp = f"<rdf:Description {POSE}/>".encode()
    file_tags = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (271, "s", 0, "DJI"),
        (700, "B", len(xmp), xmp),
        (50728, "2I", 3, (1,) * 6),
    ]
    raw_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50720, "I", 2, (96, 64))]
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((8, 12, 3), np.uint8), subfiletype=1, subifds=1, extratags=file_tags)
        writer.write(mosaic, photometric="cfa", subfiletype=0, extratags=raw_tags)


def open_path(path, log=None):
    return open_source(path, FlightLog(log), Rig(), Tiling(32))


def format_subtitles(cue_count, extra=""):
    """One cue per second from 10:00 local time, moving 0.0001 degrees north each."""
    return "".join(
        f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n2026-05-04 10:00:{n:02}.000\n{extra} [focal_len: 24.00] "
        f"[latitude: {46.5 + n / 1e4 + 1e-6:.6f}] [longitude: 8.2] [rel_alt: 35.0] "
        "[gb_yaw: 0 gb_pitch: -90 gb_roll: 0]\n\n"
        for n in range(cue_count)
    )


def test_mixed_directory_reads_or_counts_every_photo(tmp_path):
    shutil.copy(HEIC_SAMPLE, tmp_path / "a.HEIC")
    write_dng(tmp_path / "b.DNG")
    write_dng(tmp_path / "c.DNG")
    write_photo(tmp_path / "c.JPG")
    (tmp_path / "d.ARW").write_bytes(b"raw")
    (tmp_path / "e.dng").write_bytes(b"II*\0\x08\0\0\0")
    (tmp_path / "f.heic").write_bytes(HEIC_SAMPLE.read_bytes()[:60])
    source = open_path(tmp_path)
    frames = {frame.name: frame for frame in source.frames}
    assert {name: frame.size for name, frame in frames.items()} == {
        "a.HEIC": (64, 48),
        "b.DNG": (96, 64),
        "c.JPG": (96, 64),
    }
    assert all(frame.projection.position_m[2] == pytest.approx(60) for frame in frames.values())
    assert source.skipped_count == 2
    assert "DNG files (1)" in str(source.warnings) and "1: .arw" in str(source.warnings)
    assert read_image(tmp_path / "a.HEIC")[20, 20].tolist() == pytest.approx((200, 120, 40), abs=4)
    red, green, blue = read_image(tmp_path / "b.DNG")[30, 40]
    assert red > green > blue


def test_latin_1_names_become_valid_text(tmp_path):
    directory = tmp_path / os.fsdecode(b"fl\xfcge")
    directory.mkdir()
    write_photo(directory / os.fsdecode(b"stra\xdfe.jpg"))
    write_photo(directory / os.fsdecode(b"w\xe4rme.jpg"), 'drone-dji:ImageSource="InfraredCamera"')
    source = open_path(directory)
    assert [frame.name for frame in source.frames] == ["straße.jpg"]
    assert "wärme.jpg" in source.warnings[0]
    assert locate_decoded_path(tmp_path, "flüge/straße.jpg").is_file()


@pytest.mark.parametrize(
    ("make", "attributes", "expected_pitch_deg"),
    [
        ("Autel Robotics", 'xmlns:Camera="http://pix4d.com/camera/1.0" Camera:Pitch="30"', -60),
        ("Autel Robotics", 'xmlns:Camera="http://pix4d.com/camera/1.0" Camera:Pitch="-30"', -30),
        ("senseFly", 'xmlns:Camera="http://pix4d.com/camera/1.0" Camera:Pitch="-8"', -98),
        ("Skydio", '><s:VehicleOrientationNED s:Pitch="4"/><s:CameraOrientationNED s:Pitch="-70"', -70),
    ],
)
def test_geotag_measures_pitch_from_horizon(tmp_path, make, attributes, expected_pitch_deg):
    geotag = read_geotag(write_photo(tmp_path / "a.jpg", attributes, make=make))
    assert geotag.values["gimbal_pitch_deg"] == expected_pitch_deg


def test_geotag_reads_standard_xmp_position(tmp_path):
    attributes = 'exif:GPSLatitude="33,30.6S" exif:GPSLongitude="70,15,36W" exif:GPSAltitude="1201/2"'
    values = read_geotag(write_photo(tmp_path / "a.jpg", attributes)).values
    assert (values["lat"], values["lon"], values["altitude_m"]) == pytest.approx((-33.51, -70.26, 600.5))


@pytest.mark.parametrize(
    ("tagged_35mm", "zoom", "expected_35mm"), [(24, 1, 24), (24, 2, 48), (48, 2, 48), (162, 2, 324)]
)
def test_focal_length_includes_digital_zoom_once(tmp_path, tagged_35mm, zoom, expected_35mm):
    path = write_photo(tmp_path / "a.jpg", FocalLengthIn35mmFilm=tagged_35mm, DigitalZoomRatio=zoom)
    assert read_geotag(path).values["focal_length_35mm"] == expected_35mm


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {"attributes": 'drone-skydio:CameraSource="INFRARED"', "make": "Skydio"}),
        ("a.jpg", {"make": "Teledyne FLIR Boson 640"}),
        ("a.jpg", {"size": (640, 512)}),
        ("DJI_0002_THRM.JPG", {}),
    ],
)
def test_thermal_photo_alone_is_rejected(tmp_path, name, options):
    with raises_error("source_thermal", name):
        open_path(write_photo(tmp_path / name, **options))


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_dewarp_data_locates_ground_points(tmp_path, orientation):
    """The photo is an eighth of the calibrated size. OpenCV is the oracle of the projection."""
    calibration = f'drone-dji:DewarpData="2018-09-04;3660,3660,-16,24,{",".join(map(str, PHANTOM_4_RTK))}"'
    attributes = f'{POSE} {calibration} drone-dji:DewarpFlag="0" drone-dji:CalibratedOpticalCenterX="2736"'
    [frame] = open_path(write_photo(tmp_path / "a.jpg", attributes, (684, 456), Orientation=orientation)).frames
    ground_m = np.array([[0.0, 0], [55, 35], [-55, -35], [20, -30]])
    matrix = np.array([[457.5, 0, 340], [0, 457.5, 231], [0, 0, 1]])
    points = np.column_stack([ground_m * (1, -1), np.full(4, 60)])
    x, y = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, np.array(PHANTOM_4_RTK))[0].reshape(-1, 2).T
    pixels = np.transpose({1: (x, y), 3: (684 - x, 456 - y), 6: (456 - y, x), 8: (y, 684 - x)}[orientation])
    np.testing.assert_allclose(frame.projection.to_plane(pixels), ground_m, atol=0.02)
    np.testing.assert_allclose(frame.projection.to_pixels(ground_m), pixels, atol=0.05)


def test_dewarped_photo_has_no_distortion(tmp_path):
    attributes = f'{POSE} drone-dji:DewarpData="2018-09-04;64,64,0,0,-0.2,0.1,0,0,0" drone-dji:DewarpFlag="1"'
    assert read_geotag(write_photo(tmp_path / "a.jpg", attributes)).calibration is None


@given(st.complex_numbers(max_magnitude=8), st.sampled_from([PHANTOM_4_RTK, (0.1, 0, 0.001, 0, 0)]))
def test_undistort_inverts_distort(point, coefficients):
    points = np.array([point])
    np.testing.assert_allclose(undistort_points(distort_points(points, coefficients), coefficients), points, atol=2e-3)


@pytest.mark.parametrize(
    ("mode", "transfer", "grey_signal"),
    [("d_log", 2, 0.3988), ("dlog_m", 1, 0.4), ("default", 18, 0.378), ("default", 1, 0.461)],
)
def test_video_profile_maps_mid_grey_to_srgb(tmp_path, mode, transfer, grey_signal):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc = transfer
        image = np.full((48, 64, 3), round(65535 * grey_signal), np.uint16)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "rgb48le")), *stream.encode()])
    (tmp_path / "a.srt").write_text(format_subtitles(1, f"[color_md: {mode}]"))
    [(_, frame)] = Video(tmp_path / "a.mp4").decode_frames()
    assert frame.read_rgb((32, 24))[5, 5].tolist() == pytest.approx([118] * 3, abs=3)


@pytest.mark.parametrize("zone_hours", [0, -7, 5.5])
def test_split_clip_starts_at_its_clock_time(tmp_path, zone_hours):
    creation_time = datetime(2026, 5, 4, 10, 0, 20) - timedelta(hours=zone_hours)
    images = [np.full((48, 64, 3), 90, np.uint8)] * 3
    video_path = encode_images(tmp_path / "b.mp4", images, creation_time=f"{creation_time.isoformat()}Z")
    (tmp_path / "flight.srt").write_text(format_subtitles(40))
    source = open_path(video_path, tmp_path / "flight.srt")
    lat, _ = source.origin.to_degrees(np.array(next(source.frames).projection.position_m[:2]))
    assert lat == pytest.approx(46.502, abs=1e-5)
