"""A video file as a source, with poses from its subtitles or a flight log."""

import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np

from skymend_client.flight_logs.track import Track
from skymend_client.geometry.camera import DEFAULT_FOCAL_35MM
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.sources import motion
from skymend_client.sources.decoding import Video
from skymend_client.sources.drift_correction import PoseCorrections, estimate_corrections
from skymend_client.sources.frame import Frame, Rig, Source
from skymend_client.sources.poses import PoseTimeline, build_camera
from skymend_client.sources.time_alignment import align_video_to_log
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MAX_ALIGNMENT_DURATION_S = 120
_FOCAL_TRAVEL_HEIGHTS = 3.0
"""The distance, in camera heights, whose frames suffice to estimate the focal length."""
_MIN_FOCAL_DURATION_S = 30
_MAX_KEYFRAME_INTERVAL_S = 2.1
"""Keyframes that are further apart overlap too little for drift correction."""
_MAX_EXTRA_PASS_PIXELS_PER_S = 1920 * 1080 * 31
"""Above this rate, drift correction is not worth decoding more than the keyframes."""


class VideoSource(Source):
    def __init__(
        self,
        video: Video,
        track: Track | None,
        offset_s: float | None,
        rig: Rig,
        every_frame: bool,
        progress: ProgressCallback,
        quiet: bool = False,
    ) -> None:
        self.video = video
        super().__init__(
            total_count=video.frame_count, is_continuous=True, track=track, flight_time=video.creation_time, quiet=quiet
        )
        self._rig = rig
        self._timeline = None
        self._start_s = 0.0
        self._corrections: PoseCorrections | None = None
        if video.colour_profile:
            self.add_warning(f"The video's colour profile is {video.colour_profile.name}, so it was converted to sRGB.")
        if track:
            if track.time_s is None:
                raise InputError(
                    f"{track.name} has no timestamps, so it cannot be aligned with a video. Give a log with times",
                    code="video_log_no_timestamps",
                )
            self.origin = LocalFrame.from_median(track.lat, track.lon)
            self._surface = rig.surface(self.origin)
            self._timeline = PoseTimeline(track, self.origin)
            self.flight_time = track.clock_start or self.flight_time
            self._calibrate_timeline(track, self._timeline, offset_s, progress)
        self.frames = self.read_frames("DEFAULT" if every_frame else "NONREF")

    def correct_drift(self, worker_count: int, progress: ProgressCallback) -> None:
        """Estimate corrections of the logged poses in an extra pass over the video, unless that is too slow."""

        def iterate_frames(skip: str) -> Iterator[Frame]:
            for packet_count, frame in self.video.decode_frames(skip):
                progress("Matching frames", packet_count, self.total_count)
                yield self._attach_camera(frame)

        keyframes_suffice = self.video.measure_keyframe_interval_s() <= _MAX_KEYFRAME_INTERVAL_S
        pixels_per_s = self.video.pixel_count * self.video.frame_rate
        if self._timeline and (keyframes_suffice or pixels_per_s <= _MAX_EXTRA_PASS_PIXELS_PER_S):
            frames = iterate_frames("NONKEY" if keyframes_suffice else "NONREF")
            with ThreadPoolExecutor(worker_count) as pool:
                self._corrections = estimate_corrections(frames, pool)

    def read_frames(self, skip: str = "DEFAULT") -> Generator[Frame, None, None]:
        """Yield the frames from the start, with their cameras. `skip` is as for `Video.decode_frames`."""
        for packet_count, frame in self.video.decode_frames(skip):
            self.completed_count = packet_count
            yield self._attach_camera(frame)
        if self.video.decode_error:
            self.is_complete = False
            self.add_warning(f"{self.video.path.name} {self.video.decode_error}. The findings cover the rest.")

    def _attach_camera(self, frame: Frame) -> Frame:
        if self._timeline is None:
            return frame
        time_s = frame.time_s or 0
        if not (reading := self._timeline.get_reading(self._start_s + time_s)):
            self.add_position_warning("The log has no fix for part of the video, and those frames get no position.")
            return frame
        camera = build_camera(reading, frame.size, self._rig, self._surface, self.add_position_warning)
        if camera and self._corrections:
            camera = self._corrections.correct_camera(camera, time_s)
        return replace(frame, projection=camera)

    def _calibrate_timeline(
        self, track: Track, timeline: PoseTimeline, offset_s: float | None, progress: ProgressCallback
    ) -> None:
        """Align the clocks, and add to `timeline` the values that neither the log nor the rig has, by odometry."""
        rig = self._rig
        series = timeline.series
        has_height = rig.height_m is not None or "height_m" in series
        needs_heading = not {"gimbal_yaw_deg", "yaw_deg"} & series.keys()
        needs_pitch = rig.pitch_deg is None and "gimbal_pitch_deg" not in series and not rig.fixed
        needs_focal = rig.focal_35mm is None and "focal_length_35mm" not in series
        logged_focal = (
            np.median(series["focal_length_35mm"][1]) if "focal_length_35mm" in series else DEFAULT_FOCAL_35MM
        )
        focal_35mm = rig.focal_35mm or float(logged_focal)

        @cache
        def get_pairs() -> list[motion.FramePair]:
            until_s = math.inf if needs_heading or needs_pitch else _MAX_ALIGNMENT_DURATION_S
            if offset_s is not None and not (needs_heading or needs_pitch) and has_height:
                until_s = min(until_s, _measure_travel_time_s(timeline, offset_s, rig.height_m))
            return motion.match_frame_pairs(self.video, until_s, progress) if has_height else []

        def estimate_motion(pitch_deg: np.ndarray) -> motion.CameraMotion:
            return motion.estimate_motion(get_pairs(), focal_35mm, np.nan_to_num(pitch_deg, nan=-90))

        def search_motion(low_s: float, high_s: float) -> float | None:
            if not get_pairs():
                return None
            camera_motion = estimate_motion(motion.estimate_pitches(get_pairs(), focal_35mm))
            return motion.estimate_time_offset(camera_motion, timeline, low_s, high_s, rig.height_m)

        self._start_s, message = align_video_to_log(self.video, track, offset_s, search_motion)
        if message:
            self.add_warning(message)
        if not (needs_heading or needs_pitch or needs_focal) or not get_pairs():
            return
        midpoints_s = np.array([(pair.start_s + pair.end_s) / 2 for pair in get_pairs()]) + self._start_s
        for _ in range(3 if needs_focal else 1):  # The estimates of pitch and focal length depend on each other.
            if needs_pitch:
                timeline.set_series("gimbal_pitch_deg", midpoints_s, motion.estimate_pitches(get_pairs(), focal_35mm))
            pitch_deg = np.full(len(midpoints_s), -90.0 if rig.pitch_deg is None else rig.pitch_deg)
            if rig.pitch_deg is None and "gimbal_pitch_deg" in series:
                pitch_deg = timeline.interpolate_series("gimbal_pitch_deg", midpoints_s)
            camera_motion = estimate_motion(pitch_deg)
            if needs_focal:
                scale = motion.estimate_focal_scale(camera_motion, timeline, self._start_s, rig.height_m)
                if scale and 10 < focal_35mm * scale < 200:
                    focal_35mm *= scale
                    timeline.set_series("focal_length_35mm", midpoints_s[:1], np.array([focal_35mm]))
        estimates = []
        if needs_heading and (headings := motion.estimate_headings(camera_motion, timeline, self._start_s)):
            timeline.set_series("yaw_deg", *headings)
            estimates.append("heading")
        if needs_pitch and "gimbal_pitch_deg" in series:
            estimates.append(f"pitch (mostly {np.median(series['gimbal_pitch_deg'][1]):.0f} degrees)")
        if needs_focal and "focal_length_35mm" in series:
            estimates.append(f"focal length ({focal_35mm:.0f} mm)")
        if estimates:
            self.add_warning(f"Measured from the video's motion, since the log lacks it: {', '.join(estimates)}.")


def _measure_travel_time_s(timeline: PoseTimeline, start_s: float, height_m: float | None) -> float:
    """Return the seconds from `start_s` in which the camera travels `_FOCAL_TRAVEL_HEIGHTS`, or else infinity."""
    times_s = start_s + np.arange(_MAX_ALIGNMENT_DURATION_S + 1.0)
    height_m = height_m or float(timeline.interpolate_series("height_m", times_s).max())
    distances_m = np.cumsum(np.abs(np.diff(timeline.interpolate_positions(times_s))))
    is_sufficient = distances_m > _FOCAL_TRAVEL_HEIGHTS * height_m
    return max(_MIN_FOCAL_DURATION_S, float(is_sufficient.argmax()) + 1) if is_sufficient.any() else math.inf
