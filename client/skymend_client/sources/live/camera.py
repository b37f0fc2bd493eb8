"""Receive a camera's compressed video on a thread, and pass each packet to listeners. It reconnects when lost."""

import logging
import math
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import parse_qsl

import av

from skymend_common.utils.errors import InputError, SetupError

log = logging.getLogger(__name__)

MAX_LAG_S = 1.0
_URL_SCHEMES = ("rtsp", "rtsps", "rtmp", "srt", "udp", "tcp", "http", "https")
_CAMERA_BACKENDS = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}")}
"""FFmpeg's input format and device name pattern, by platform."""
_RPICAM_ADDRESS = re.compile(r"rpicam(?::(\d+))?(?:\?(.*))?")
_RPICAM_DEFAULTS = {"width": "1920", "height": "1080", "framerate": "30", "bitrate": "10000000", "intra": "30"}
_RPICAM_START_TIMEOUT_S = 10.0
_READ_TIMEOUT_S = 3.0
_RECONNECT_DELAY_S = 0.5
_SETTLING_S = 0.15
_MAX_BUFFERED_BYTES = 32 * 2**20


@dataclass(frozen=True, eq=False)
class CameraPacket:
    packet: av.Packet
    stream: av.VideoStream
    """It differs for each connection, and may be used only during the listener's call."""
    clock_offset_s: float
    """Added to a presentation time of `stream`, it gives the `time.monotonic` at which that frame was due."""
    time_s: float
    """The `time.monotonic` at which this packet was due."""
    is_settled: bool
    """The first packets of a connection arrive in a burst, so their times are unknown."""


PacketListener = Callable[[CameraPacket], None]


def is_live_address(source: str) -> bool:
    """Return whether `source` is a URL or a camera device."""
    if "://" in source or re.fullmatch(r"camera:\d+|/dev/video\d+", source):
        return True
    return Path(source).is_char_device() or bool(_RPICAM_ADDRESS.fullmatch(source) and not Path(source).exists())


def redact_address(address: str) -> str:
    """Remove the credentials and the query from `address`, so that it can appear in a report."""
    return re.sub(r"://.*@", "://", address).partition("?")[0]


class CameraReceiver:
    """The stream or camera at `address`, from `start` until `close`."""

    def __init__(self, address: str) -> None:
        self.name = redact_address(address)
        self.is_connected = False
        self.disconnect_count = 0
        self.last_error = "no frame arrived"
        self._address = address
        self._format: str | None = None
        self._rpicam_command: list[str] = []
        if match := _RPICAM_ADDRESS.fullmatch(address):
            self._rpicam_command = _build_rpicam_command(match[1] or "0", match[2] or "")
        elif "://" not in address:
            self._format, device_pattern = _CAMERA_BACKENDS.get(sys.platform, _CAMERA_BACKENDS["linux"])
            if address.startswith("camera:"):
                self._address = device_pattern.format(address.removeprefix("camera:"))
        elif address.partition("://")[0] not in _URL_SCHEMES:
            raise InputError(
                f"a stream's address must start with one of {', '.join(_URL_SCHEMES)}, got {self.name}",
                code="stream_scheme_unsupported",
            )
        self._lock = threading.Lock()
        self._listeners: list[PacketListener] = []
        self._new_listeners: list[PacketListener] = []
        self._last_packet_s = 0.0
        self._rpicam_process: subprocess.Popen[bytes] | None = None
        self._closed_event = threading.Event()
        self._thread = threading.Thread(target=self._receive_stream, name="camera", daemon=True)

    def check_device_exists(self) -> None:
        if self._format == "v4l2" and not Path(self._address).exists():
            raise InputError(
                f"{self._address} does not exist: connect the camera, or give another number", code="camera_not_found"
            )

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed_event.set()
        if self._rpicam_process:
            self._rpicam_process.kill()
        if self._thread.is_alive():
            self._thread.join(_READ_TIMEOUT_S + 1)

    def add_listener(self, listener: PacketListener) -> None:
        """Call `listener` on the receiving thread with each packet, beginning with the latest keyframe."""
        with self._lock:
            self._new_listeners.append(listener)

    def remove_listener(self, listener: PacketListener) -> None:
        """When this returns, no call of `listener` is in progress."""
        with self._lock:
            self._listeners = [other for other in self._listeners if other != listener]
            self._new_listeners = [other for other in self._new_listeners if other != listener]

    def _receive_stream(self) -> None:
        while not self._closed_event.is_set():
            try:
                with self._open_container() as container:
                    self._dispatch_packets(container)
                self.last_error = "the stream ended"
            except (av.FFmpegError, OSError, IndexError) as error:
                self.last_error = getattr(error, "strerror", None) or "it has no video track"
            self.disconnect_count += self.is_connected and not self._closed_event.is_set()
            self.is_connected = False
            self._closed_event.wait(_RECONNECT_DELAY_S)

    @contextmanager
    def _open_container(self) -> Iterator[av.container.InputContainer]:
        options = {"rtsp_transport": "tcp", "analyzeduration": "200000", "fpsprobesize": "0"}
        if not self._rpicam_command:
            with av.open(self._address, format=self._format, options=options, timeout=_READ_TIMEOUT_S) as container:
                yield container
            return
        # Raw H.264 has no timestamps, so each packet is stamped on arrival.
        options |= {"use_wallclock_as_timestamps": "1", "probesize": "32"}
        with (
            tempfile.TemporaryFile() as error_file,
            subprocess.Popen(self._rpicam_command, bufsize=0, stdout=subprocess.PIPE, stderr=error_file) as process,
        ):
            self._rpicam_process = process
            self._last_packet_s = time.monotonic() + _RPICAM_START_TIMEOUT_S
            threading.Thread(target=self._kill_when_stalled, args=(process,), daemon=True).start()
            try:
                with av.open(cast(BinaryIO, process.stdout), "r", format="h264", options=options) as container:
                    yield container
            finally:
                process.kill()
                error_file.seek(0)
                if process.wait() > 0 and (lines := error_file.read().decode(errors="replace").strip().splitlines()):
                    raise OSError(0, lines[-1])

    def _kill_when_stalled(self, process: subprocess.Popen[bytes]) -> None:
        """FFmpeg's timeout cannot interrupt a read from a pipe."""
        while process.poll() is None:
            if self._closed_event.wait(0.5) or time.monotonic() - self._last_packet_s > _READ_TIMEOUT_S:
                process.kill()
                return

    def _dispatch_packets(self, container: av.container.InputContainer) -> None:
        stream = container.streams.video[0]
        clock = _StreamClock()
        open_time_s = idle_since_s = time.monotonic()
        packets_since_keyframe: list[CameraPacket] = []
        buffered_bytes = 0
        packets: Iterable[av.Packet] = (packet for packet in container.demux(stream) if packet.size)
        for packet in _merge_keyframe_slices(packets) if stream.codec_context.name in ("h264", "hevc") else packets:
            if self._closed_event.is_set():
                return
            self._last_packet_s = now_s = time.monotonic()
            time_s = clock.update_offset(packet, wait_s=now_s - idle_since_s)
            item = CameraPacket(packet, stream, clock.offset_s, time_s, now_s - open_time_s > _SETTLING_S)
            self.is_connected = True
            if packet.is_keyframe or buffered_bytes > _MAX_BUFFERED_BYTES:
                packets_since_keyframe = []
                buffered_bytes = 0
            with self._lock:
                for listener in self._new_listeners:
                    for buffered_item in packets_since_keyframe:
                        listener(buffered_item)
                self._listeners += self._new_listeners
                self._new_listeners = []
                for listener in self._listeners:
                    listener(item)
            if packet.is_keyframe or packets_since_keyframe:
                packets_since_keyframe.append(item)
                buffered_bytes += packet.size
            idle_since_s = time.monotonic()


def _build_rpicam_command(camera_index: str, query: str) -> list[str]:
    """Return the command that writes H.264 to standard output. Each NAME=VALUE of `query` becomes an option."""
    if not (program := shutil.which("rpicam-vid")):
        raise SetupError(
            "rpicam-vid is not on PATH: install it with `sudo apt install rpicam-apps`", code="rpicam_not_installed"
        )
    options = _RPICAM_DEFAULTS | dict(parse_qsl(query, keep_blank_values=True)) | {"camera": camera_index}
    # The baseline profile has no B-frames, which would delay each frame and be out of order with arrival times.
    arguments = ["--timeout", "0", "--nopreview", "--codec", "h264", "--profile", "baseline", "--inline", "--flush"]
    # A Raspberry Pi 5 encodes with libav, which cannot infer a format for standard output.
    arguments += ["--libav-format", "h264", "--verbose", "0", "--output", "-"]
    return [program, *arguments, *(word for name, value in options.items() for word in (f"--{name}", value) if word)]


def _merge_keyframe_slices(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Join the packets of one keyframe. GStreamer may repeat the headers before each slice, where FFmpeg splits it."""
    keyframe: av.Packet | None = None
    for packet in packets:
        if keyframe is not None and packet.is_keyframe and keyframe.pts in (None, packet.pts):
            keyframe = av.Packet(bytes(keyframe) + bytes(packet))
            keyframe.stream = packet.stream
            keyframe.pts = packet.pts
            keyframe.dts = packet.dts
            keyframe.is_keyframe = True
            keyframe.time_base = packet.time_base
            continue
        if keyframe is not None:
            yield keyframe
        keyframe = packet if packet.is_keyframe else None
        if keyframe is None:
            yield packet
    if keyframe is not None:
        yield keyframe


class _StreamClock:
    """Maps presentation timestamps to `time.monotonic`, independently of the time that a packet spends in buffers."""

    def __init__(self) -> None:
        self.offset_s = math.inf

    def update_offset(self, packet: av.Packet, wait_s: float) -> float:
        """Return the time at which `packet` was due. The demuxer blocked for `wait_s` to read it."""
        if packet.pts is None or packet.time_base is None:
            return time.monotonic()
        presentation_s = float(packet.pts * packet.time_base)
        offset_s = time.monotonic() - presentation_s
        # A packet that the demuxer blocked on was not buffered. If it seems very late, the camera's clock has jumped.
        has_jumped = wait_s > 0.015 and offset_s - self.offset_s > MAX_LAG_S
        self.offset_s = offset_s if has_jumped else min(offset_s, self.offset_s + 1e-4)
        return presentation_s + self.offset_s
