"""Find the time on a log's clock at which a video starts."""

from collections.abc import Callable
from datetime import UTC, timedelta

import numpy as np

from skymend_client.flight_logs.track import Track
from skymend_client.sources.decoding import Video
from skymend_common.utils.errors import InputError

MotionSearch = Callable[[float, float], float | None]
"""Takes a range of start times, and returns the one at which the log's motion matches the video's, if any."""

_HINT = "Give the log of this flight, or set --offset to the seconds into the log at which the video starts"
_MAX_CLOCK_ERROR_S = 6.0
_MAX_SUBTITLE_OVERHANG_S = 1.5
"""Subtitles that outlast a video by more belong to a longer recording."""
_TIME_ZONE_STEP_S = 900
_MAX_UTC_OFFSET_S = 14 * 3600
_TIME_ZONE_TOLERANCE_S = 60


def align_video_to_log(
    video: Video, track: Track, offset_s: float | None, search_motion: MotionSearch
) -> tuple[float, str | None]:
    """Return the start of `video` on the clock of `track`, and a message for the user if it had to be estimated."""
    assert track.time_s is not None
    first_s = float(track.time_s[0])
    last_s = float(track.time_s[-1])
    duration_s = video.duration_s or last_s - first_s

    def overlaps_log(start_s: float) -> bool:
        return start_s <= last_s and start_s + duration_s >= first_s

    def describe_estimate(start_s: float, method: str) -> tuple[float, str]:
        into_log_s = start_s if track.is_video_time else start_s - first_s
        message = f"The video starts {into_log_s:.2f} s into the log, by {method}. Correct that with --offset."
        return start_s, message

    def make_overlap_error(time_ranges: str) -> InputError:
        return InputError(
            f"{track.name} does not overlap {video.path.name} in time: {time_ranges}. {_HINT}",
            code="video_log_no_overlap",
        )

    if offset_s is None and track.is_video_time and last_s - duration_s > _MAX_SUBTITLE_OVERHANG_S:
        return describe_estimate(*_locate_clip(video, track, duration_s, search_motion))
    if offset_s is not None or track.is_video_time:
        start_s = (offset_s or 0) + (0 if track.is_video_time else first_s)
        if not overlaps_log(start_s):
            raise make_overlap_error(
                f"the log covers {first_s - start_s:.0f} s to {last_s - start_s:.0f} s of a video of {duration_s:.0f} s"
            )
        return start_s, None

    clock_start_s = None
    recording_starts_s = _find_recording_starts(track, duration_s)
    if video.creation_time and track.clock_start:
        log_epoch = track.clock_start.replace(tzinfo=track.clock_start.tzinfo or UTC)
        clock_start_s = (video.creation_time - log_epoch).total_seconds()
        consistent_starts_s = [start for start in recording_starts_s if _is_time_zone_offset(start - clock_start_s)]
        if consistent_starts_s or not overlaps_log(clock_start_s):
            recording_starts_s = consistent_starts_s
    estimate = None
    if len(recording_starts_s) == 1:
        estimate = recording_starts_s[0], "the log's record of the camera"
    elif clock_start_s is not None and overlaps_log(clock_start_s):
        estimate = clock_start_s, "their clocks"
    if estimate:
        start_s, method = estimate
        refined_s = search_motion(start_s - _MAX_CLOCK_ERROR_S, start_s + _MAX_CLOCK_ERROR_S)
        if refined_s is None:
            return describe_estimate(start_s, method)
        return describe_estimate(refined_s, f"{method} and their motion")

    if clock_start_s is not None and video.creation_time:
        # Cameras often write local time as UTC. Only matching motion confirms that this is the cause.
        centred_start_s = (first_s + last_s - duration_s) / 2
        zone_offset_s = round((centred_start_s - clock_start_s) / _TIME_ZONE_STEP_S) * _TIME_ZONE_STEP_S
        if abs(zone_offset_s) <= _MAX_UTC_OFFSET_S and overlaps_log(clock_start_s + zone_offset_s):
            refined_s = search_motion(first_s - _MAX_CLOCK_ERROR_S, last_s - duration_s + _MAX_CLOCK_ERROR_S)
            if refined_s is not None and _is_time_zone_offset(refined_s - clock_start_s):
                return describe_estimate(refined_s, "their motion, as their clocks are in different time zones")
        begin, end = (f"{log_epoch + timedelta(seconds=time_s):%Y-%m-%d %H:%M:%S}" for time_s in (first_s, last_s))
        raise make_overlap_error(
            f"the log runs from {begin} to {end}, and the video starts at {video.creation_time:%Y-%m-%d %H:%M:%S}"
        )

    refined_s = search_motion(first_s - _MAX_CLOCK_ERROR_S, max(first_s, last_s - duration_s) + _MAX_CLOCK_ERROR_S)
    if refined_s is not None:
        return describe_estimate(refined_s, "their motion")
    if abs(last_s - first_s - duration_s) <= 1 + 0.01 * duration_s:
        return describe_estimate(first_s, "their equal length")
    raise InputError(
        f"{track.name} cannot be aligned in time with {video.path.name}: they have no common clock. {_HINT}",
        code="video_log_no_common_clock",
    )


def _locate_clip(video: Video, track: Track, duration_s: float, search_motion: MotionSearch) -> tuple[float, str]:
    """Return the start of `video` in the subtitles of the recording that it was cut from, and the method used."""
    assert track.time_s is not None
    first_s = float(track.time_s[0])
    latest_start_s = float(track.time_s[-1]) - duration_s
    if abs(latest_start_s - first_s) <= _MAX_SUBTITLE_OVERHANG_S:
        return first_s, "their equal length"
    if video.creation_time and track.clock_start:
        # Subtitles have local time without a zone. Most zones differ from UTC by whole hours.
        difference_s = (video.creation_time - track.clock_start.replace(tzinfo=UTC)).total_seconds()
        for step_s in (3600, _TIME_ZONE_STEP_S):
            start_s = (difference_s + _MAX_CLOCK_ERROR_S) % step_s - _MAX_CLOCK_ERROR_S
            if start_s <= latest_start_s + _MAX_CLOCK_ERROR_S and abs(difference_s - start_s) <= _MAX_UTC_OFFSET_S:
                if start_s <= _MAX_SUBTITLE_OVERHANG_S:  # An editor may copy the recording's time to every clip.
                    break
                refined_s = search_motion(start_s - _MAX_CLOCK_ERROR_S, start_s + _MAX_CLOCK_ERROR_S)
                return (start_s, "their clocks") if refined_s is None else (refined_s, "their clocks and their motion")
    start_s_by_motion = search_motion(-_MAX_CLOCK_ERROR_S, latest_start_s + _MAX_CLOCK_ERROR_S)
    if start_s_by_motion is not None:
        return start_s_by_motion, "their motion"
    return 0.0, f"assumption, although the subtitles are {latest_start_s:.0f} s longer"


def _is_time_zone_offset(difference_s: float) -> bool:
    """Return whether `difference_s` is close to the UTC offset of a time zone, which includes zero."""
    difference_s = abs(difference_s)
    residual_s = abs(difference_s - round(difference_s / _TIME_ZONE_STEP_S) * _TIME_ZONE_STEP_S)
    return difference_s <= _MAX_UTC_OFFSET_S + _TIME_ZONE_TOLERANCE_S and residual_s <= _TIME_ZONE_TOLERANCE_S


def _find_recording_starts(track: Track, duration_s: float) -> list[float]:
    """Return the start times of the recordings in `track` that last about `duration_s`."""
    if track.recording is None or track.time_s is None:
        return []
    index_ranges = np.flatnonzero(np.diff(np.r_[0, track.recording == 1, 0])).reshape(-1, 2)
    return [
        float(track.time_s[start])
        for start, stop in index_ranges
        if abs(track.time_s[stop - 1] - track.time_s[start] - duration_s) < 2
    ]
