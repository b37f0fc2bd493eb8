"""Record video and telemetry in forms that stay readable when the process is killed or the power fails."""

import logging
import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from skymend_client.sources.live.camera import CameraPacket

log = logging.getLogger(__name__)

_SYNC_INTERVAL_S = 1.0
_MAX_QUEUED_BYTES = 100 * 2**20
_TIME_BASE = Fraction(1, 90_000)
_COPIED_CODECS = ("h264", "hevc", "mjpeg", "mpeg4")
_MP4_OPTIONS = {"movflags": "empty_moov+delay_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}
"""A fragmented MP4 has no final index, so it plays up to its last complete fragment."""
_MAX_TIMESTAMP_DRIFT_S = 2.0


class BackgroundWriter:
    """Creates `path` and appends to it on a thread, so that a slow memory card does not block the caller.

    The data is synced every second. After a failure, such as a full disk, further data is discarded.
    """

    def __init__(self, path: Path) -> None:
        self.last_error = ""
        self._path = path
        self._file = path.open("xb")
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._written_bytes = 0
        self._thread = threading.Thread(target=self._write_chunks, name="writer", daemon=True)
        self._thread.start()

    def write(self, data: bytes) -> int:
        if self._queued_bytes - self._written_bytes > _MAX_QUEUED_BYTES:
            self._report_error("the disk is too slow")
        if not self.last_error:
            self._queued_bytes += len(data)
            self._chunks.put(bytes(data))
        return len(data)

    def close(self) -> None:
        self._chunks.put(None)
        self._thread.join()

    def _write_chunks(self) -> None:
        next_sync_s = 0.0
        try:
            with self._file as file:
                while True:
                    with suppress(queue.Empty):
                        if (chunk := self._chunks.get(timeout=_SYNC_INTERVAL_S)) is None:
                            break
                        self._written_bytes += file.write(chunk)
                        file.flush()
                    if time.monotonic() > next_sync_s:
                        os.fsync(file.fileno())
                        next_sync_s = time.monotonic() + _SYNC_INTERVAL_S
                os.fsync(file.fileno())
        except OSError as error:
            self._report_error(error.strerror or str(error))

    def _report_error(self, cause: str) -> None:
        if not self.last_error:
            self.last_error = f"{self._path} is no longer recorded: {cause}"
            log.error("%s", self.last_error)


class TelemetryRecorder:
    """Writes a MAVLink telemetry log to `path`. `epoch_s` plus `time.monotonic` is the Unix time."""

    def __init__(self, path: Path, epoch_s: float) -> None:
        self._writer = BackgroundWriter(path)
        self._epoch_s = epoch_s

    def handle_message(self, message: Any, time_s: float) -> None:
        self._writer.write(round((self._epoch_s + time_s) * 1e6).to_bytes(8) + bytes(message.get_msgbuf()))

    def close(self) -> None:
        self._writer.close()


@dataclass(frozen=True)
class RecordedVideo:
    path: Path
    start_s: float
    """The `time.monotonic` of its first frame."""


class VideoRecorder:
    """Copies a camera's packets to `video.mp4` in `directory`. Only uncompressed video is encoded.

    After a reconnection the file continues with a gap. If the format has changed, `video-2.mp4` begins.
    `epoch_s` plus `time.monotonic` is the Unix time.
    """

    def __init__(self, directory: Path, epoch_s: float) -> None:
        self.videos: list[RecordedVideo] = []
        self.frame_count = 0
        self.last_error = ""
        self._directory = directory
        self._epoch_s = epoch_s
        self._file: _VideoFile | None = None
        self._stream: av.VideoStream | None = None

    def handle_packet(self, item: CameraPacket) -> None:
        try:
            if item.stream is not self._stream:
                if not item.packet.is_keyframe:
                    return
                self._begin_connection(item)
            assert self._file
            self._file.write_packet(item)
            self.frame_count += 1
        except (av.FFmpegError, OSError, ValueError) as error:
            if (message := f"a frame was not recorded: {error}") != self.last_error:
                log.error("%s", message)
            self.last_error = message

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _begin_connection(self, item: CameraPacket) -> None:
        if not self._file or self._file.video_format != _get_video_format(item.stream):
            self.close()
            path = self._directory / (f"video-{len(self.videos) + 1}.mp4" if self.videos else "video.mp4")
            self._file = _VideoFile(path, item, datetime.fromtimestamp(self._epoch_s + item.time_s, UTC))
            self.videos.append(RecordedVideo(path, item.time_s))
        self._file.reset_clock()
        self._stream = item.stream


def _get_video_format(stream: av.VideoStream) -> tuple[object, ...]:
    codec = stream.codec_context
    return codec.name, codec.width, codec.height, codec.extradata


class _VideoFile:
    def __init__(self, path: Path, first_item: CameraPacket, creation_time: datetime) -> None:
        template = first_item.stream
        self.video_format = _get_video_format(template)
        self._start_s = first_item.time_s
        self._pts_offset_s: float | None = None
        self._last_dts = -1
        self._is_encoding = template.codec_context.name not in _COPIED_CODECS
        self._writer = BackgroundWriter(path)
        self._container = av.open(self._writer, "w", format="mp4", options=_MP4_OPTIONS)
        self._container.metadata["creation_time"] = creation_time.isoformat()
        if self._is_encoding:
            options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "20", "g": "30"}
            self._stream = self._container.add_stream("h264", template.guessed_rate or 30, options)
            self._stream.codec_context.width = template.codec_context.width
            self._stream.codec_context.height = template.codec_context.height
            self._stream.codec_context.time_base = _TIME_BASE
        else:
            self._stream = self._container.add_stream_from_template(template)
        self._stream.time_base = _TIME_BASE

    def reset_clock(self) -> None:
        self._pts_offset_s = None

    def write_packet(self, item: CameraPacket) -> None:
        pts, dts = self._compute_timestamps(item)
        if self._is_encoding:
            for frame in item.stream.codec_context.decode(item.packet):
                frame.pts = dts
                frame.time_base = _TIME_BASE
                frame.pict_type = av.video.frame.PictureType.NONE
                self._container.mux(self._stream.encode(frame))
            return
        packet = av.Packet(bytes(item.packet))  # The decoder's thread reads the original.
        packet.pts = pts
        packet.dts = dts
        packet.time_base = _TIME_BASE
        packet.is_keyframe = item.packet.is_keyframe
        packet.stream = self._stream
        self._container.mux(packet)

    def close(self) -> None:
        with suppress(av.FFmpegError):
            if self._is_encoding:
                self._container.mux(self._stream.encode(None))
            self._container.close()
        self._writer.close()

    def _compute_timestamps(self, item: CameraPacket) -> tuple[int, int]:
        """Return increasing timestamps from the file's start, with the camera's intervals unless its clock jumps."""
        packet = item.packet
        elapsed_s = item.time_s - self._start_s
        pts = dts = round(elapsed_s / _TIME_BASE)
        if packet.pts is not None and packet.time_base:
            pts_s = float(packet.pts * packet.time_base)
            if self._pts_offset_s is None or abs(pts_s + self._pts_offset_s - elapsed_s) > _MAX_TIMESTAMP_DRIFT_S:
                self._pts_offset_s = elapsed_s - pts_s
            pts = round((pts_s + self._pts_offset_s) / _TIME_BASE)
            dts = 0 if packet.dts is None else pts - round((packet.pts - packet.dts) * packet.time_base / _TIME_BASE)
        self._last_dts = max(dts, self._last_dts + 1)
        return max(pts, self._last_dts), self._last_dts
