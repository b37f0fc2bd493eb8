"""Keyframe selection: the sharpest frame each time the image has moved by about a fifth of its shorter side."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from skymend_client.flight_logs.reading import read_log
from skymend_client.geometry.camera import Camera, compute_focal_px
from skymend_client.geometry.features import detect_corners, track_points
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.mapping.inputs.survey import (
    DEFAULT_HEIGHT_M,
    MAX_PHOTO_COUNT,
    MIN_PHOTO_COUNT,
    Shot,
    build_no_parallax_error,
)
from skymend_client.sources.decoding import Video
from skymend_client.sources.factory import FlightLog
from skymend_client.sources.frame import Frame, Rig
from skymend_client.sources.video import VideoSource
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MIN_CLIMB_M = 10.0
"""A log of altitudes that climbs less began in the air, so its first fix is not on the ground."""


@dataclass(frozen=True)
class KeyframeConfig:
    """No tuning set is recorded. Checked on generated videos and on a time-lapse of the Brighton Beach survey."""

    tracking_side_px: int = 400
    min_interval_s: float = 0.09
    min_displacement: float = 0.16
    """From this fraction of the shorter image side, a frame is a candidate."""
    max_displacement: float = 0.22
    """At this fraction of the shorter image side, the sharpest candidate becomes a keyframe."""
    max_candidate_count: int = 8


CONFIG = KeyframeConfig()


class SurveyVideoSource(VideoSource):
    """A video with the poses of its flight log, or else of its subtitles if it has any."""

    def __init__(self, path: Path, log: FlightLog, rig: Rig, progress: ProgressCallback) -> None:
        video = Video(path)
        track = None
        log_error = None
        try:
            track = read_log(log.path or path, log.options)
        except InputError as error:
            if log.path or log.offset_s is not None:
                raise
            log_error = error
        max_height_m = track.max_height_m if track else None
        starts_airborne = track and track.height_reference == "first fix" and (max_height_m or 0) < _MIN_CLIMB_M
        self.has_heights = max_height_m is not None and not starts_airborne
        if track and not self.has_heights:
            # The images determine the true height. An approximate one suffices to select pairs and to start a search.
            rise_m = 0 if track.altitude_m is None else np.nan_to_num(track.altitude_m - np.nanmedian(track.altitude_m))
            track = replace(track, height_m=np.full(len(track), DEFAULT_HEIGHT_M) + rise_m)
        super().__init__(video, track, log.offset_s, rig, False, progress)
        if log_error and find_subtitles(path):
            self.add_warning(f"The subtitles cannot be used. {log_error}.")


def find_subtitles(video_path: Path) -> list[Path]:
    """Return the SRT files beside `video_path` that have its stem."""
    siblings = sorted(video_path.parent.iterdir())
    return [path for path in siblings if (path.stem, path.suffix.lower()) == (video_path.stem, ".srt")]


def write_keyframe(frame: Frame, directory: Path) -> Path:
    """Write `frame` at full size as a PNG named by its time, unless the file exists, and return the path."""
    path = directory / f"frame-{frame.time_s or 0:08.2f}s.png"
    if not path.exists():
        write_atomic(path, cv2.imencode(".png", frame.read_rgb(frame.size)[..., ::-1])[1].tobytes())
    return path


def extract_shots(
    source: SurveyVideoSource, directory: Path, focal_35mm: float | None, progress: ProgressCallback
) -> list[Shot]:
    """Write the keyframes of `source` into `directory`, and return them with their logged poses."""

    def iter_frames() -> Iterator[Frame]:
        for frame in source.frames:
            progress("Choosing frames", source.completed_count, source.total_count)
            yield frame

    track = source.track
    take_off_altitude_m = 0.0
    if track and track.altitude_m is not None and track.height_m is not None:
        take_off_altitude_m = float(np.nan_to_num(np.nanmedian(track.altitude_m - track.height_m)))
    shots: list[Shot] = []
    for frame in select_keyframes(iter_frames()):
        if len(shots) == MAX_PHOTO_COUNT:
            raise InputError(
                f"{source.video.path} has more than {MAX_PHOTO_COUNT:,} keyframes. Split it, and map the parts",
                code="survey_too_many_keyframes",
            )
        path = write_keyframe(frame, directory)
        shots.append(_build_shot(frame, path, source.origin, take_off_altitude_m, focal_35mm))
    if len(shots) < MIN_PHOTO_COUNT:
        raise build_no_parallax_error(source.video.path)
    return shots if source.has_heights else [replace(shot, height_m=math.nan) for shot in shots]


def select_keyframes(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Yield the first of `frames`, and then the sharpest candidate after each displacement of `KeyframeConfig`.

    The displacement is the larger of the optical flow and the logged motion, which covers frames with nothing to track.
    """
    previous: tuple[Frame, np.ndarray] | None = None
    flow = np.zeros((4, 2))
    distance_m = 0.0
    candidates = []
    for frame in frames:
        if previous and (frame.time_s or 0) < (previous[0].time_s or 0) + CONFIG.min_interval_s:
            continue
        gray = frame.read_gray(CONFIG.tracking_side_px)
        if previous is None:
            yield frame
        else:
            previous_frame, previous_gray = previous
            flow += _estimate_flow(previous_gray, gray) / min(gray.shape)
            logged_displacement = 0.0
            if isinstance(frame.projection, Camera) and isinstance(previous_frame.projection, Camera):
                distance_m += math.dist(frame.projection.position_m, previous_frame.projection.position_m)
                logged_displacement = distance_m / frame.projection.position_m[2] / 2
            displacement = max(logged_displacement, float(np.linalg.norm(flow, axis=1).mean()))
            if displacement >= CONFIG.min_displacement:
                candidates.append((cv2.Laplacian(gray, cv2.CV_32F).var(), flow.copy(), distance_m, frame))
                del candidates[: -CONFIG.max_candidate_count]
            if displacement >= CONFIG.max_displacement:
                _, keyframe_flow, keyframe_distance_m, keyframe = max(candidates, key=lambda candidate: candidate[0])
                flow = flow - keyframe_flow
                distance_m -= keyframe_distance_m
                candidates = []
                yield keyframe
        previous = frame, gray


def _estimate_flow(previous_gray: np.ndarray, gray: np.ndarray) -> np.ndarray:
    """Return the displacement [4, 2] in pixels of four points around the image centre, by a similarity transform."""
    corners = detect_corners(previous_gray)
    start_points, end_points = track_points(previous_gray, gray, corners, corners)
    affine = cv2.estimateAffinePartial2D(start_points, end_points)[0] if len(start_points) >= 8 else None
    points = np.array([[0.3, 0.3], [0.7, 0.3], [0.7, 0.7], [0.3, 0.7]]) * previous_gray.shape[::-1]
    return np.zeros((4, 2)) if affine is None else points @ affine[:, :2].T + affine[:, 2] - points


def _build_shot(
    frame: Frame, path: Path, origin: LocalFrame | None, take_off_altitude_m: float, focal_35mm: float | None
) -> Shot:
    camera = frame.projection
    if not isinstance(camera, Camera) or origin is None:
        return Shot(path.name, path, frame.size, "video", focal_35mm or np.nan)
    lat, lon = map(float, origin.to_degrees(np.array(camera.position_m)))
    height_m = float(camera.position_m[2])
    return Shot(
        name=path.name,
        path=path,
        size=frame.size,
        camera="video",
        focal_35mm=round(camera.focal_px / compute_focal_px(1, frame.size), 1),
        lat=lat,
        lon=lon,
        altitude_m=take_off_altitude_m + height_m,
        height_m=height_m,
        yaw_deg=float(camera.yaw_deg),
        pitch_deg=np.nan if camera.accuracy.tilt_deg > 2 else float(camera.pitch_deg),
        roll_deg=float(camera.roll_deg),
    )
