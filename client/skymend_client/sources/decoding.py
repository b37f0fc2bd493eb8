"""Decode video with PyAV into upright frames with their presentation times."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from skymend_client.geometry.homography import Size
from skymend_client.imaging.file_names import SUBTITLE_SUFFIXES, find_sidecar
from skymend_client.imaging.images import resize_image
from skymend_client.sources.colour_profiles import ColourProfile, detect_colour_profile
from skymend_client.sources.frame import Frame
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_file_name

_LUMA_PLANE_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "nv12")
"""Pixel formats whose first plane is 8-bit luma."""
_MAX_CACHED_REFORMATTERS = 8
_MAX_KEYFRAME_SEARCH_PACKETS = 300
_SUBTITLE_HEAD_BYTES = 4096
_thread_state = threading.local()


def wrap_video_frame(
    video_frame: av.VideoFrame, name: str, time_s: float, pixel_aspect: float = 1, profile: ColourProfile | None = None
) -> Frame:
    """Return a `Frame` that converts `video_frame` lazily, with its display rotation and `pixel_aspect` applied.

    Its colours are converted from `profile` to sRGB.
    """
    quarter_rotations = round(video_frame.rotation / 90) % 4
    axis_step = -1 if quarter_rotations % 2 else 1
    pixel_format = "rgb48le" if profile else "rgb24"
    lock = threading.Lock()  # Reformatting modifies the frame's colour metadata.

    def read_rgb(size: Size) -> np.ndarray:
        reformatter = _get_reformatter(size)
        width, height = size[::axis_step]
        with lock:
            converted = reformatter.reformat(video_frame, width, height, pixel_format, interpolation="AREA", threads=1)
        image = profile.convert_to_srgb(converted.to_ndarray()) if profile else converted.to_ndarray()
        return np.ascontiguousarray(np.rot90(image, quarter_rotations))

    def read_luma(size: Size) -> np.ndarray:
        plane = video_frame.planes[0]
        rows = np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)
        width, height = size[::axis_step]
        luma = resize_image(rows[: video_frame.height, : video_frame.width], (width, height))
        return np.rot90(luma, quarter_rotations).copy()

    width, height = (round(video_frame.width * pixel_aspect), video_frame.height)[::axis_step]
    has_luma_plane = video_frame.format.name in _LUMA_PLANE_FORMATS and not profile
    return Frame(name, (width, height), read_rgb, time_s, read_luma=read_luma if has_luma_plane else None)


def _get_reformatter(size: Size) -> VideoReformatter:
    """Return this thread's reformatter for `size`. A shared one would rebuild its filters at every change of size."""
    reformatters = vars(_thread_state).setdefault("reformatters", {})
    if size not in reformatters:
        if len(reformatters) > _MAX_CACHED_REFORMATTERS:
            reformatters.clear()
        reformatters[size] = VideoReformatter()
    return reformatters[size]


class Video:
    """A video file. Once `decode_frames` is exhausted, `decode_error` describes any part that could not be decoded."""

    def __init__(self, path: Path, subtitle_path: Path | None = None) -> None:
        """`subtitle_path` may name the colour profile. The default is the subtitles beside or inside the video."""
        self.path = path
        self.decode_error: str | None = None
        with self._open_container() as container:
            stream = container.streams.video[0]
            self.frame_count = stream.frames or None
            self.pixel_count = stream.codec_context.width * stream.codec_context.height
            self.frame_rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.duration_s = (container.duration or 0) / av.time_base or None
            if stream.duration and stream.time_base:
                self.duration_s = float(stream.duration * stream.time_base)
            creation_tag = container.metadata.get("creation_time") or stream.metadata.get("creation_time")
            self.creation_time = _parse_creation_time(creation_tag)
            subtitles = _read_first_subtitles(container, subtitle_path or find_sidecar(path, *SUBTITLE_SUFFIXES))
            self.colour_profile = detect_colour_profile(stream.codec_context.color_trc, subtitles)

    def decode_frames(self, skip: str = "DEFAULT") -> Iterator[tuple[int, Frame]]:
        """Yield the number of packets read so far with each frame.

        `skip` is FFmpeg's `skip_frame`: "NONREF" skips non-reference frames, and "NONKEY" all but keyframes.
        """
        name = decode_file_name(self.path.name)
        packet_count = 0
        error_count = 0
        first_pts_s: float | None = None
        time_s = -1 / self.frame_rate
        demuxed_s = 0.0
        with self._open_container() as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.skip_frame = skip  # type: ignore[assignment]
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            start_pts = stream.start_time or 0
            for packet in _read_packets(container, stream):
                if packet is not None:
                    packet_count += 1
                    error_count += packet.is_corrupt
                    if packet.pts is not None and stream.time_base:
                        end_pts = packet.pts + (packet.duration or 0)
                        demuxed_s = max(demuxed_s, float((end_pts - start_pts) * stream.time_base))
                try:
                    video_frames = stream.codec_context.decode(packet)
                except av.FFmpegError:
                    error_count += 1
                    continue
                for video_frame in video_frames:
                    if video_frame.pts is None or not stream.time_base:
                        time_s += 1 / self.frame_rate
                    else:
                        pts_s = float(video_frame.pts * stream.time_base)
                        first_pts_s = pts_s if first_pts_s is None else first_pts_s
                        time_s = pts_s - first_pts_s
                    yield packet_count, wrap_video_frame(video_frame, name, time_s, pixel_aspect, self.colour_profile)
        if time_s < 0:
            raise InputError(
                f"{self.path}: no frame of this video can be decoded. Copy it from the camera again",
                code="video_no_frames",
            )
        ends_early = (
            packet_count < self.frame_count - 1 if self.frame_count else demuxed_s < (self.duration_s or 0) - 0.5
        )
        if ends_early and self.duration_s and time_s < self.duration_s - 0.5 / self.frame_rate:
            self.decode_error = (
                f"is truncated: only the first {time_s:.1f} s of {self.duration_s:.1f} s could be decoded"
            )
        elif error_count:
            self.decode_error = "is truncated or damaged: some frames could not be decoded"

    def measure_keyframe_interval_s(self) -> float:
        """Return the time between the first two keyframes, or infinity if the second is not near the start."""
        with self._open_container() as container:
            packets = _read_packets(container, container.streams.video[0])
            for index, packet in zip(range(_MAX_KEYFRAME_SEARCH_PACKETS), packets, strict=False):
                if index and packet is not None and packet.is_keyframe:
                    return index / self.frame_rate
        return float("inf")

    def _open_container(self) -> av.container.InputContainer:
        try:
            container = av.open(str(self.path.absolute()))
        except av.FFmpegError:
            with self.path.open("rb") as file:
                has_mp4_header = file.read(8)[4:] == b"ftyp"
            if has_mp4_header:
                raise InputError(
                    f"{self.path}: this video is truncated before its index, so no frame can be decoded. "
                    "Copy it again, or start the drone with the card inside, so that it repairs the file",
                    code="video_index_missing",
                ) from None
            raise InputError(
                f"{self.path} cannot be opened as a video, photo or orthophoto. Check the file",
                code="source_unknown_format",
            ) from None
        if not container.streams.video or container.streams.video[0].codec_context is None:
            container.close()
            raise InputError(
                f"{self.path} contains no video stream. Give the video, and its flight log with --log",
                code="video_stream_missing",
            )
        return container


def _read_first_subtitles(container: av.container.InputContainer, sidecar_path: Path | None) -> str:
    """Return the ASCII text at the start of `sidecar_path`, or else of the subtitles in `container`."""
    content = b""
    with suppress(OSError, av.FFmpegError):  # Reading the telemetry reports these.
        if sidecar_path:
            with sidecar_path.open("rb") as file:
                content = file.read(_SUBTITLE_HEAD_BYTES)
        elif container.streams.subtitles:
            content = b"".join(map(bytes, islice(container.demux(container.streams.subtitles[0]), 2)))
    return content.replace(b"\0", b"").decode("ascii", "ignore")


def _read_packets(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet | None]:
    """Yield the readable packets of `stream`, and then None, which flushes the decoder."""
    with suppress(av.FFmpegError):  # The caller detects truncation from the declared length.
        yield from (packet for packet in container.demux(stream) if packet.size)
    yield None


def _parse_creation_time(text: str | None) -> datetime | None:
    try:
        timestamp = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    # A camera whose clock was never set writes an epoch, such as 1970.
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC) if timestamp.year > 2004 else None
