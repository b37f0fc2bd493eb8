"""A drone on loopback: a real RTSP server that plays a generated flight, and synchronized MAVLink telemetry."""

import math
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import grpc
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend.town import Pose, Town
from skymend_common.stubs import results_pb2, results_pb2_grpc
from tests.support.mavlink_vehicle import find_free_udp_port

SYSTEM_PYTHON = "/usr/bin/python3"
RTSP_SERVER_SCRIPT = Path(__file__).with_name("rtsp_server.py")


def skip_without_rtsp_server() -> None:
    import pytest

    if subprocess.run([SYSTEM_PYTHON, "-c", "import gi; gi.require_version('GstRtspServer', '1.0')"]).returncode:
        pytest.skip("the RTSP server is absent: install python3-gi and gir1.2-gst-rtsp-server-1.0")


class LoopbackCamera:
    """Plays `video` from its start to each client of `address`."""

    def __init__(self, video: Path) -> None:
        self.play_start_s: float | None = None
        self._video = video
        self._port = 0
        self.start_server()
        self.address = f"rtsp://127.0.0.1:{self._port}/camera"

    def start_server(self) -> None:
        command = [SYSTEM_PYTHON, RTSP_SERVER_SCRIPT, self._video, str(self._port)]
        self._server = server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._port = int(server.stdout.readline())

        def record_play_events() -> None:
            with server.stdout:
                for _ in server.stdout:
                    self.play_start_s = time.monotonic()

        threading.Thread(target=record_play_events).start()

    def stop_server(self) -> None:
        self._server.kill()
        self._server.wait()

    def close(self) -> None:
        self.stop_server()


class LoopbackDrone(LoopbackCamera):
    def __init__(self, video: Path, poses: Sequence[Pose]) -> None:
        super().__init__(video)
        self._poses = poses
        self._mavlink_address = "127.0.0.1", find_free_udp_port()
        self.mavlink = f"udp:127.0.0.1:{self._mavlink_address[1]}"
        self._stop_event = threading.Event()
        self._sender = threading.Thread(target=self._send_telemetry)
        self._sender.start()

    def close(self) -> None:
        self._stop_event.set()
        self._sender.join()
        super().close()

    def _send_telemetry(self) -> None:
        encoder = mavlink.MAVLink(None, srcSystem=1)
        step_s = self._poses[1].time_s
        with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            while not self._stop_event.wait(0.05):
                flight_time_s = time.monotonic() - self.play_start_s if self.play_start_s else 0
                index = min(int(flight_time_s / step_s), len(self._poses) - 2)
                pose, next_pose = self._poses[index : index + 2]
                east_m_s = (next_pose.east_m - pose.east_m) / step_s
                north_m_s = (next_pose.north_m - pose.north_m) / step_s
                elapsed_s = min(flight_time_s - pose.time_s, 2 * step_s)
                lon, lat = Town.to_lonlat((pose.east_m + east_m_s * elapsed_s, pose.north_m + north_m_s * elapsed_s))
                position = round(lat * 1e7), round(lon * 1e7), 0, round(pose.height_m * 1000)
                half_pitch = math.radians(pose.pitch_deg) / 2
                for message in (
                    encoder.global_position_int_encode(
                        0, *position, round(north_m_s * 100), round(east_m_s * 100), 0, round(pose.yaw_deg % 360 * 100)
                    ),
                    encoder.gimbal_device_attitude_status_encode(
                        0, 0, 0, 0, [math.cos(half_pitch), 0, math.sin(half_pitch), 0], 0, 0, 0, 0
                    ),
                ):
                    udp_socket.sendto(message.pack(encoder), self._mavlink_address)


@contextmanager
def run_live_inspection(
    model: Path, drone: LoopbackDrone, output_directory: Path, *options: object
) -> Iterator[tuple[subprocess.Popen, Iterator]]:
    """Start a live `skymend inspect`, and yield its process and the updates of its results service."""
    arguments = (
        "inspect",
        model,
        drone.address,
        "--mavlink",
        drone.mavlink,
        "--out",
        output_directory,
        "--port",
        0,
        *options,
    )
    command = [sys.executable, "-m", "skymend", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next((line for line in process.stderr if not line.startswith("warning:")), "")
            assert "gRPC" in announcement, announcement + process.stderr.read()
            with grpc.insecure_channel(announcement.split()[-1], [("grpc.enable_http_proxy", 0)]) as channel:
                yield process, results_pb2_grpc.ResultsStub(channel).Watch(results_pb2.WatchRequest(), timeout=300)
        finally:
            process.kill()
