"""Flight detection, the recorders, the Raspberry Pi camera and the disk budget."""

import os
import socket
import sys
import threading
from contextlib import closing
from datetime import UTC, datetime

import av
import numpy as np
import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.drone.disk_budget import DiskBudget
from skymend_client.drone.flight_detection import FlightDetector
from skymend_client.drone.flight_store import FlightRecord, VideoEntry, create_flight_directory
from skymend_client.flight_logs.reading import read_log
from skymend_client.sources.decoding import Video
from skymend_client.sources.frame import Rig
from skymend_client.sources.live.camera import CameraReceiver
from skymend_client.sources.live.recording import VideoRecorder
from skymend_client.sources.live.stream import Live, StreamSource
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until

FRAME_COUNT = 60
ENCODER = mavlink.MAVLink(None, 1, 1)


def write_counting_video(path, container_format, codec, pixel_format="yuv420p", size=(160, 96), **options):
    """Each frame shows its index in eight binary stripes, with noise that gives every frame some size."""
    generator = np.random.default_rng(0)
    with av.open(str(path), "w", container_format) as container:
        stream = container.add_stream(codec, 30, {"g": "15", **options})
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = pixel_format
        for index in range(FRAME_COUNT):
            stripes = 200 * np.repeat(np.unpackbits(np.uint8(index)), size[0] // 8)[:, None]
            image = stripes + generator.integers(0, 50, (*size[::-1], 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode(None))
    return path


def read_frame_indices(path):
    return [int(np.packbits(frame.read_gray(160)[48, 10::20] > 125)[0]) for _, frame in Video(path).decode_frames()]


def record_connections(directory, *paths):
    """Serve each of `paths` over one TCP connection, and return the closed recorder."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve_files():
            for path in paths:
                with server.accept()[0] as client:
                    client.sendall(path.read_bytes())

        threading.Thread(target=serve_files, daemon=True).start()
        recorder = VideoRecorder(directory, 1.7e9)
        with closing(CameraReceiver(f"tcp://127.0.0.1:{server.getsockname()[1]}")) as camera, closing(recorder):
            camera.add_listener(recorder.handle_packet)
            camera.start()
            wait_until(lambda: camera.disconnect_count == len(paths), 30)
    return recorder


@pytest.mark.parametrize(
    "encoding",
    [("mpegts", "h264"), ("flv", "h264"), ("nut", "mjpeg", "yuvj422p"), ("nut", "rawvideo", "yuyv422")],
    ids=lambda encoding: "-".join(encoding[:2]),
)
def test_recorder_keeps_every_frame_in_order(tmp_path, encoding):
    record_connections(tmp_path, write_counting_video(tmp_path / "source", *encoding))
    assert read_frame_indices(tmp_path / "video.mp4") == list(range(FRAME_COUNT))
    assert Video(tmp_path / "video.mp4").duration_s == pytest.approx(2, abs=0.15)


def test_recorder_continues_file_until_format_changes(tmp_path):
    small = write_counting_video(tmp_path / "small", "mpegts", "h264", bf="0")
    large = write_counting_video(tmp_path / "large", "mpegts", "h264", size=(320, 192))
    recorder = record_connections(tmp_path, small, small, large)
    assert [len(read_frame_indices(video.path)) for video in recorder.videos] == [2 * FRAME_COUNT, FRAME_COUNT]


def test_recording_plays_when_truncated_anywhere(tmp_path):
    record_connections(tmp_path, write_counting_video(tmp_path / "source", "mpegts", "h264", bf="0"))
    content = (tmp_path / "video.mp4").read_bytes()
    for fraction in np.linspace(0.5, 1, 12):
        (tmp_path / "truncated.mp4").write_bytes(content[: round(fraction * len(content))])
        indices = read_frame_indices(tmp_path / "truncated.mp4")
        assert indices[:15] == list(range(15))
        assert len(indices) >= fraction * FRAME_COUNT - 30


def test_rpicam_is_read_and_restarted(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with raises_error("rpicam_not_installed", "rpicam-apps"):
        CameraReceiver("rpicam")
    video = write_counting_video(tmp_path / "source.h264", "h264", "h264", bf="0")
    (tmp_path / "rpicam-vid").write_text(f"""#!{sys.executable} -S
import os, sys, time
print(*sys.argv[1:], file=open("{tmp_path}/arguments", "a"), flush=True)
for unit in open("{video}", "rb").read().split(b"\\0\\0\\0\\1")[1:]:
    os.write(1, b"\\0\\0\\0\\1" + unit)
    time.sleep(0.01)
""")
    (tmp_path / "rpicam-vid").chmod(0o755)
    with closing(StreamSource("rpicam:1?width=160&hflip", Live(), Rig())) as source, closing(source.frames):
        frame = next(frame for frame in source.frames if source.warnings)
    assert frame.size == (160, 96)
    arguments = (tmp_path / "arguments").read_text()
    assert all(text in arguments for text in ("--camera 1", "--width 160", "--hflip", "--output -", "--inline"))


def test_detector_follows_arming_landing_and_telemetry_loss():
    detector = FlightDetector()

    def observe_state(time_s, is_armed, landed_state):
        detector.handle_message(ENCODER.heartbeat_encode(2, 12, 128 * is_armed, 0, 3), time_s)
        detector.handle_message(ENCODER.extended_sys_state_encode(0, landed_state), time_s)
        return detector.is_in_flight(time_s)

    states = [(0, False, 1), (1, True, 1), (20, True, 1), (21, True, 2), (30, True, 1), (31, True, 2), (40, True, 1)]
    assert [observe_state(*state) for state in states] == [False] + [True] * 6
    assert [observe_state(44, True, 1), observe_state(50, True, 3)] == [False, True]
    assert [detector.is_in_flight(time_s) for time_s in (200, 1000)] == [True, False]
    assert not observe_state(1001, False, 1)


def test_tlog_reader_separates_ground_station_and_gimbals(tmp_path):
    records = []
    for step in range(20):
        for source, message in (
            ((255, 190), ENCODER.heartbeat_encode(6, 8, 0, 0, 3)),
            ((255, 190), ENCODER.global_position_int_encode(0, 490_000_000, 90_000_000, 0, 0, 0, 0, 0, 0)),
            ((1, 1), ENCODER.heartbeat_encode(2, 3, 128, 0, 3)),
            ((1, 1), ENCODER.global_position_int_encode(0, 480_000_000 + 100 * step, 90_000_000, 0, 9000, 0, 0, 0, 0)),
            ((1, 154), ENCODER.mount_status_encode(0, 0, -8000, 0, 0)),
            ((1, 171), ENCODER.mount_status_encode(0, 0, -1000, 0, 0)),
        ):
            timestamp_us = 1_700_000_000_000_000 + 200_000 * step + len(records)
            records.append(timestamp_us.to_bytes(8) + message.pack(mavlink.MAVLink(None, *source)))
    (tmp_path / "a.tlog").write_bytes(b"".join(records))
    track = read_log(tmp_path / "a.tlog")
    assert (len(track), track.autopilot, set(track.gimbal_pitch_deg.round())) == (20, "ardupilot", {-80})


def test_disk_budget_deletes_only_expendable_videos(tmp_path):
    directories = {}
    for name in ("reviewed", "kept", "uninspected", "oldest", "newest"):
        directory = directories[name] = create_flight_directory(tmp_path, datetime.now(UTC))
        videos = [VideoEntry(name="video.mp4", start_s=0)]
        FlightRecord(started=datetime.now(UTC), inspected=name != "uninspected", videos=videos).save(directory)
        (directory / "inspection").mkdir()
        (directory / "label.jpg").touch()
        (directory / "video.mp4").touch()
        os.truncate(directory / "video.mp4", 10**6)
    (directories["reviewed"] / "inspection" / "review.jsonl").touch()
    (directories["kept"] / "keep").touch()
    paths = set(tmp_path.rglob("*"))
    assert DiskBudget(tmp_path, 5e6).free_space()
    assert paths - set(tmp_path.rglob("*")) == {directories["oldest"] / "video.mp4"}
    assert not DiskBudget(tmp_path, 1e6).free_space()
    assert paths - set(tmp_path.rglob("*")) == {directories[name] / "video.mp4" for name in ("oldest", "newest")}
