"""Stand in for a camera and an autopilot on loopback, by flying recorded videos again with their subtitles.

`python -m skymend.simulation.replay VIDEO...` serves `tcp://127.0.0.1:5600`, and sends to `udp:127.0.0.1:14540`.
"""

import argparse
import io
import math
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.flight_logs.autopilot import EQUIVALENT_SENSOR_WIDTH_MM
from skymend_client.flight_logs.reading import read_log
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.sources.poses import PoseTimeline

_TELEMETRY_INTERVAL_S = 0.1
_GROUND_TIME_S = 5.0
_SPOOL_UP_TIME_S = 3.0


class ReplayedVehicle:
    """Sends PX4's telemetry to `port` on a thread: disarmed, or armed along the flight of `fly_video`."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._is_armed = False
        self._flight: tuple[PoseTimeline, LocalFrame, float] | None = None
        threading.Thread(target=self._send_telemetry, daemon=True).start()

    def fly_video(self, video: Path, camera_server: socket.socket) -> None:
        """Arm, wait for a client of `camera_server`, send it `video` in real time, and disarm."""
        track = read_log(video)
        origin = LocalFrame.from_median(track.lat, track.lon)
        timeline = PoseTimeline(track, origin)
        self._is_armed = True
        time.sleep(_SPOOL_UP_TIME_S)
        with _accept_newest_client(camera_server) as client, client.makefile("wb", 0) as file:
            start_s = time.monotonic()
            self._flight = timeline, origin, start_s
            with suppress(OSError, av.FFmpegError):  # The service has disconnected.
                _stream_video(video, file, start_s)
            self._flight = None
            self._is_armed = False
            time.sleep(1)  # The camera outlasts the landing.

    def _send_telemetry(self) -> None:
        encoder = mavlink.MAVLink(None, 1, mavlink.MAV_COMP_ID_AUTOPILOT1)
        with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            while True:
                flight = self._flight
                mode = mavlink.MAV_MODE_FLAG_SAFETY_ARMED if self._is_armed else 0
                messages = [encoder.heartbeat_encode(mavlink.MAV_TYPE_QUADROTOR, mavlink.MAV_AUTOPILOT_PX4, mode, 0, 0)]
                if flight:
                    messages += _encode_pose(encoder, *flight)
                for message in messages:
                    udp_socket.sendto(message.pack(encoder), ("127.0.0.1", self._port))
                time.sleep(_TELEMETRY_INTERVAL_S)


def _accept_newest_client(server: socket.socket) -> socket.socket:
    """The clients that connected while no video was served have timed out."""
    server.settimeout(0)
    with suppress(BlockingIOError):
        while True:
            server.accept()[0].close()
    server.settimeout(None)
    return server.accept()[0]


def _stream_video(video: Path, file: io.RawIOBase, start_s: float) -> None:
    with av.open(str(video)) as source, av.open(file, "w", "mpegts", {"flush_packets": "1"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(source.streams.video[0]):
            if packet.dts is not None and packet.time_base:
                time.sleep(max(0, start_s + float(packet.dts * packet.time_base) - time.monotonic()))
                packet.stream = stream
                output.mux(packet)


def _encode_pose(encoder: mavlink.MAVLink, timeline: PoseTimeline, origin: LocalFrame, start_s: float) -> list:
    time_s = time.monotonic() - start_s
    if not (reading := timeline.get_reading(time_s)):
        return []
    lat, lon = origin.to_degrees(np.array([reading["east_m"], reading["north_m"]]))
    velocity_cm_s = 100 * np.diff(timeline.interpolate_positions(time_s + np.array([-0.1, 0.1])))[0] / 0.2
    position = round(lat * 1e7), round(lon * 1e7), 0, round(reading.get("height_m", 0) * 1000)
    heading = round(reading.get("gimbal_yaw_deg", reading.get("yaw_deg", 0)) * 100) % 36000
    half_pitch = math.radians(reading.get("gimbal_pitch_deg", -90)) / 2
    quaternion = [math.cos(half_pitch), 0, math.sin(half_pitch), 0]
    messages = [
        encoder.global_position_int_encode(
            0, *position, round(velocity_cm_s.imag), round(velocity_cm_s.real), 0, heading
        ),
        encoder.gimbal_device_attitude_status_encode(0, 0, 0, 0, quaternion, 0, 0, 0, 0),
    ]
    if focal_35mm := reading.get("focal_length_35mm"):
        fov_deg = math.degrees(2 * math.atan(EQUIVALENT_SENSOR_WIDTH_MM / 2 / focal_35mm))
        messages.append(encoder.camera_fov_status_encode(0, 0, 0, 0, 0, 0, 0, quaternion, fov_deg, math.nan))
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="H.264 or H.265 videos with positions in their subtitles.")
    parser.add_argument("--camera-port", type=int, default=5600)
    parser.add_argument("--mavlink-port", type=int, default=14540)
    parser.add_argument("--wait-for", type=Path, help="Stay on the ground until this file, such as a model, exists.")
    arguments = parser.parse_args()
    vehicle = ReplayedVehicle(arguments.mavlink_port)
    while arguments.wait_for and not arguments.wait_for.exists():
        time.sleep(1)
    with socket.create_server(("127.0.0.1", arguments.camera_port)) as camera_server:
        for index, video in enumerate(arguments.videos):
            time.sleep(_GROUND_TIME_S * bool(index or arguments.wait_for))
            vehicle.fly_video(video, camera_server)
    threading.Event().wait()  # The vehicle stays on the ground.


if __name__ == "__main__":
    main()
