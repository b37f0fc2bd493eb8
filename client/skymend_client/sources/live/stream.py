"""A network stream or a camera as a source. A thread decodes continuously, and only the newest frame is yielded."""

import math
import queue
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, cast

import av
import numpy as np

from skymend_client.flight_logs.track import Track
from skymend_client.geometry.surface import Surface
from skymend_client.sources.decoding import wrap_video_frame
from skymend_client.sources.frame import Frame, Rig, Source
from skymend_client.sources.live.camera import MAX_LAG_S, CameraPacket, CameraReceiver, is_live_address, redact_address
from skymend_client.sources.poses import build_camera
from skymend_client.utils.validation import validate_range
from skymend_common.utils.errors import InputError

if TYPE_CHECKING:
    from skymend_client.sources.live.telemetry import PoseHistory

__all__ = ["Live", "StreamSource", "is_live_address", "redact_address"]

_FIRST_FRAME_TIMEOUT_S = 10.0
_TRACK_INTERVAL_S = 0.5
_MIN_FLIGHT_HEIGHT_M = 1.5


@dataclass(frozen=True)
class Live:
    """The options of a live inspection."""

    mavlink: str | None = None
    """The telemetry address: udp:HOST:PORT to listen on, udpout: or tcp:HOST:PORT, or a serial port with ",BAUD"."""
    duration_s: float | None = None
    """The default is to run until Ctrl-C or SIGTERM."""
    delay_s: float = 0.0
    """The latency of the video relative to its telemetry."""
    port: int | None = 50071
    """The port of the results service on 127.0.0.1: 0 for any free port, and None for no service."""
    replay: bool = False
    """Whether to replay a video file in real time, as if it were a camera."""

    def __post_init__(self) -> None:
        validate_range("--duration", self.duration_s, gt=0)
        validate_range("--video-delay", self.delay_s, ge=0, le=5)
        validate_range("--port (0 for any free port)", self.port, ge=0, le=65535)


class StreamSource(Source):
    """The stream or camera at the address `camera`, with the telemetry at `live.mavlink`.

    The drone service passes its running receiver as `camera`, and its `poses`. That source waits for a first frame
    without a timeout, and skips the frames that are taken on the ground.
    """

    def __init__(self, camera: str | CameraReceiver, live: Live, rig: Rig, poses: "PoseHistory | None" = None) -> None:
        super().__init__(is_continuous=True, is_live=True, is_unbounded=True, flight_time=datetime.now(UTC))
        self._owns_camera = isinstance(camera, str)
        self._camera = CameraReceiver(camera) if isinstance(camera, str) else camera
        self._live = live
        self._rig = rig
        self._poses = poses
        self._resources = ExitStack()
        if self._owns_camera:
            self._camera.check_device_exists()
            self._resources.enter_context(closing(self._camera))
        if live.mavlink and not poses:
            from skymend_client.sources.live.telemetry import PoseHistory
            from skymend_client.sources.live.vehicle import VehicleConnection

            self._poses = PoseHistory()
            vehicle = self._resources.enter_context(closing(VehicleConnection(live.mavlink)))
            vehicle.add_listener(self._poses.handle_message)
            vehicle.start()
        self._surface: Surface | None = None
        self._track_rows: list[tuple[float, ...]] = []
        self._packets: queue.SimpleQueue[tuple[CameraPacket, av.VideoCodecContext] | None] = queue.SimpleQueue()
        self._decoder: tuple[av.VideoStream, av.VideoCodecContext] | None = None
        self._frame_condition = threading.Condition()
        self._newest_frame: tuple[av.VideoFrame, float] | None = None
        self.received_count = 0
        self._busy_since_s: float | None = time.monotonic()
        self.max_skipped_s = 0.0
        """The longest part of a flight that was skipped, because the consumer was starting up or was busy."""
        self.frames = self._read_frames()

    def __str__(self) -> str:
        return self._camera.name

    def close(self) -> None:
        self._camera.remove_listener(self._enqueue_packet)
        self._packets.put(None)
        self._resources.close()

    def _read_frames(self) -> Generator[Frame, None, None]:
        decoder_thread = threading.Thread(target=self._decode_packets, name="decode", daemon=True)
        decoder_thread.start()
        self._camera.add_listener(self._enqueue_packet)
        if self._owns_camera:
            self._camera.start()
        open_time_s = time.monotonic()
        initial_disconnect_count = self._camera.disconnect_count
        first_arrival_s = None
        try:
            while not self.stop_event.is_set():
                self._record_skipped_time()
                with self._frame_condition:
                    self._frame_condition.wait_for(lambda: self._newest_frame, 0.2)
                    newest_frame = self._newest_frame
                    self._newest_frame = None
                if self._camera.disconnect_count > initial_disconnect_count:
                    self.add_warning("The stream was lost, so some ground may not have been seen.")
                if newest_frame and not self._is_on_ground(newest_frame[1]):
                    video_frame, arrival_time_s = newest_frame
                    first_arrival_s = first_arrival_s or arrival_time_s
                    self.completed_count += 1
                    self.dropped_count = max(0, self.received_count - self.completed_count)
                    frame = wrap_video_frame(video_frame, str(self), arrival_time_s - first_arrival_s)
                    self._busy_since_s = time.monotonic()
                    yield self._attach_camera(replace(frame, arrival_time_s=arrival_time_s))
                has_timed_out = first_arrival_s is None and time.monotonic() - open_time_s > _FIRST_FRAME_TIMEOUT_S
                if has_timed_out and self._owns_camera:
                    raise InputError(
                        f"{self} sent no video ({self._camera.last_error}): check the address and the camera",
                        code="stream_no_video",
                    )
                if first_arrival_s and time.monotonic() - first_arrival_s > (self._live.duration_s or math.inf):
                    return
        finally:
            self._record_skipped_time()
            self.close()
            decoder_thread.join()
            if self.origin and self._track_rows:
                time_s, east_m, north_m, height_m = np.array(self._track_rows).T
                lat, lon = self.origin.to_degrees(np.column_stack([east_m, north_m]))
                self.track = Track(str(self), "MAVLink", lat, lon, time_s, height_m=height_m)

    def _record_skipped_time(self) -> None:
        now_s = time.monotonic()
        if self._busy_since_s is not None and not self._is_on_ground(now_s):
            self.max_skipped_s = max(self.max_skipped_s, now_s - self._busy_since_s)
        self._busy_since_s = None

    def _is_on_ground(self, arrival_time_s: float) -> bool:
        if self._owns_camera or self._poses is None or self._rig.height_m is not None:
            return False
        reading = self._poses.get_reading(arrival_time_s - self._live.delay_s)
        return reading is not None and abs(reading["height_m"]) < _MIN_FLIGHT_HEIGHT_M

    def _attach_camera(self, frame: Frame) -> Frame:
        if self._poses is None or frame.arrival_time_s is None or frame.time_s is None:
            return frame
        reading = self._poses.get_reading(frame.arrival_time_s - self._live.delay_s)
        self.origin = self.origin or self._poses.origin
        if reading is None or self.origin is None or self._poses.origin is None:
            self.add_position_warning("Some frames arrived without a recent fix from MAVLink, and get no position.")
            return frame
        if self.origin is not self._poses.origin:
            lat, lon = self._poses.origin.to_degrees(np.array([reading["east_m"], reading["north_m"]]))
            reading["east_m"], reading["north_m"] = self.origin.to_metres(lat, lon).tolist()
        self._surface = self._surface or self._rig.surface(self.origin)
        if not self._track_rows or frame.time_s - self._track_rows[-1][0] > _TRACK_INTERVAL_S:
            self._track_rows.append((frame.time_s, reading["east_m"], reading["north_m"], reading["height_m"]))
        camera = build_camera(reading, frame.size, self._rig, self._surface, self.add_position_warning)
        return replace(frame, projection=camera)

    def _enqueue_packet(self, item: CameraPacket) -> None:
        """Decoding has its own thread, so that it cannot delay the receiver and with it a recording."""
        if not self._decoder or self._decoder[0] is not item.stream:
            self._decoder = item.stream, _create_decoder(item.stream)
        self._packets.put((item, self._decoder[1]))

    def _decode_packets(self) -> None:
        is_catching_up = False
        is_corrupt = False
        for item, decoder in iter(self._packets.get, None):
            # A decoder that falls behind drops packets until the next keyframe.
            is_late = time.monotonic() - item.time_s > MAX_LAG_S and self.received_count > 0
            is_catching_up = is_late or (is_catching_up and not item.packet.is_keyframe)
            if is_catching_up and not (item.packet.is_keyframe and self._packets.qsize() < 60):
                continue
            try:
                video_frames = decoder.decode(item.packet)
            except av.FFmpegError:
                continue
            # Decoding artefacts resemble damage, and propagate until the next keyframe.
            for video_frame in video_frames:
                is_corrupt = video_frame.is_corrupt or (is_corrupt and not video_frame.key_frame)
            if is_corrupt:
                self.add_warning("Some frames were corrupt and dropped, so some ground may not have been seen.")
            elif video_frames and item.is_settled:
                self._publish_frame(video_frames[-1], item)

    def _publish_frame(self, video_frame: av.VideoFrame, item: CameraPacket) -> None:
        due_time_s = item.time_s
        if video_frame.pts is not None and item.packet.time_base:
            due_time_s = min(time.monotonic(), float(video_frame.pts * item.packet.time_base) + item.clock_offset_s)
        # The packets since the last keyframe, which a running receiver sends first, only initialise the decoder.
        if self.received_count or self._packets.empty() or time.monotonic() - due_time_s < MAX_LAG_S / 10:
            with self._frame_condition:
                self.received_count += 1
                self._newest_frame = video_frame, due_time_s
                self._frame_condition.notify()


def _create_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return a decoder for `stream` that stays valid after its container is closed."""
    template = stream.codec_context
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(template.name, "r"))
    decoder.extradata = template.extradata
    if template.format:
        decoder.width = template.width
        decoder.height = template.height
        decoder.format = template.format
    # Frame threading adds latency, and slice threading does not flag a frame that lacks a slice.
    decoder.thread_type = "NONE"
    return decoder
