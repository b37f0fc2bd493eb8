"""Register a video to a map, and encode a copy that is small enough to embed in a page."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from skymend_client.fusion.inspection import MapFusion
from skymend_client.geometry.camera import Camera, View
from skymend_client.imaging.images import fit_size
from skymend_client.mapping.core.storage import Map
from skymend_client.mapping.inputs.video import select_keyframes, write_keyframe
from skymend_client.sources.frame import Frame
from skymend_client.sources.video import VideoSource
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MAX_SIDE_PX = 960
_MAX_FRAME_RATE = 10
_MAX_FRAME_COUNT = 3000


@dataclass(frozen=True)
class RegisteredVideo:
    mp4: bytes
    frame_rate: float
    views: list[View | None]
    """The pose of each frame of `mp4`, if it has one."""
    stills: list[View]
    """Full-resolution keyframes along the flight, for the page's zoom."""
    registered_count: int
    frame_count: int


def register_video(
    site_map: Map, source: VideoSource, stills_directory: Path, focal_35mm: float | None, progress: ProgressCallback
) -> RegisteredVideo:
    """Register the frames of `source` to `site_map`, and write its keyframes to `stills_directory`."""
    video = source.video
    max_frame_rate = min(_MAX_FRAME_RATE, video.frame_rate, _MAX_FRAME_COUNT / (video.duration_s or 1))
    frame_rate = Fraction(max_frame_rate).limit_denominator(100)
    source.frames = (frame for frame in _decimate_frames(source.frames, float(frame_rate)))
    fusion = MapFusion(site_map, source, focal_35mm)
    views: list[View | None] = []
    stills = []
    mp4_buffer = io.BytesIO()

    def get_view(frame: Frame) -> View | None:
        return fusion.surface.camera_to_view(frame.projection) if isinstance(frame.projection, Camera) else None

    with av.open(mp4_buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "29", "g": "10", "bf": "0"})

        def encode_frames() -> Iterator[Frame]:
            for frame in source.frames:
                progress("Registering the video", source.completed_count, source.total_count)
                codec = stream.codec_context
                if not views:
                    codec.width, codec.height = (side // 2 * 2 for side in fit_size(frame.size, _MAX_SIDE_PX))
                video_frame = av.VideoFrame.from_ndarray(frame.read_rgb((codec.width, codec.height)), "rgb24")
                container.mux(stream.encode(video_frame))
                views.append(get_view(frame))
                yield frame

        for frame in select_keyframes(encode_frames()):
            if view := get_view(frame):
                name = f"{video.path.name} at {frame.time_s:.1f} s"
                stills.append(replace(view, name=name, path=write_keyframe(frame, stills_directory)))
        container.mux(stream.encode())
    if not any(views):
        raise InputError(
            f"{video.path}: no frame matches the map. Give the flight's --log, or a map of this site",
            code="fusion_no_match",
        )
    return RegisteredVideo(mp4_buffer.getvalue(), float(frame_rate), views, stills, fusion.registered_count, len(views))


def _decimate_frames(frames: Iterable[Frame], frame_rate: float) -> Iterator[Frame]:
    """Yield the first of `frames` in each period of `frame_rate`."""
    last_index = -1.0
    for frame in frames:
        if (index := np.floor((frame.time_s or 0) * frame_rate + 0.05)) > last_index:
            last_index = index
            yield frame
