"""Visual odometry for what a video's log lacks: heading, pitch, focal length and the offset between their clocks.

A point on the ground is a complex number, right + i forward, in units of the camera's height.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.geometry.camera import compute_focal_px
from skymend_client.geometry.features import MIN_MATCH_COUNT, Features
from skymend_client.sources.decoding import Video
from skymend_client.sources.poses import PoseTimeline
from skymend_common.utils.progress import ProgressCallback

_CANDIDATE_PITCHES_DEG = np.arange(-90.0, 0.5, 1.5)
_OFFSET_BATCH_SIZE = 2000


@dataclass(frozen=True)
class MotionConfig:
    """Thresholds of visual odometry. No tuning set is recorded. They are evaluated on generated video only."""

    min_frame_interval_s: float = 0.45
    max_keyframe_interval_s: float = 1.1
    """A video with more frequent keyframes is sampled at its keyframes alone."""
    image_side_px: int = 640
    feature_count: int = 500
    max_pair_keypoints: int = 150
    ransac_tolerance_px: float = 2.0
    min_translation: float = 0.02
    """In camera heights per frame pair. The camera is stationary below it."""
    nadir_snap_deg: float = -84
    min_oblique_log_gain: float = 0.05
    """The reduction of the log residual that a pitch needs in order to be preferred to nadir."""
    min_heading_distance_m: float = 3
    min_heading_consensus: float = 0.5
    offset_step_s: float = 0.05
    yaw_error_weight: float = 0.3
    max_offset_error: float = 0.3
    min_offset_error_ratio: float = 1.5
    """Between the error of any offset over a second from the best, and the error of the best."""


_CONFIG = MotionConfig()


@dataclass(frozen=True, eq=False)
class FramePair:
    """Corresponding keypoints in the frames at `start_s` and `end_s`."""

    start_s: float
    end_s: float
    keypoints_mm: np.ndarray
    """Complex [2, n]: x + i y from the image centre, in millimetres on the 35 mm equivalent sensor."""


@dataclass(frozen=True, eq=False)
class CameraMotion:
    """The camera's motion over each of n frame pairs."""

    start_s: np.ndarray
    end_s: np.ndarray
    translation: np.ndarray
    """Complex, relative to the camera's heading at `start_s`."""
    yaw_change_deg: np.ndarray
    """Clockwise."""


def match_frame_pairs(video: Video, until_s: float, progress: ProgressCallback) -> list[FramePair]:
    """Sample `video` up to `until_s`, and return the consecutive samples that a homography relates."""
    pairs = []
    previous_time_s = 0.0
    previous_features: Features | None = None
    skip = "NONKEY" if video.measure_keyframe_interval_s() < _CONFIG.max_keyframe_interval_s else "NONREF"
    for packet_count, frame in video.decode_frames(skip):
        assert frame.time_s is not None
        if frame.time_s > until_s:
            break
        if previous_features and frame.time_s < previous_time_s + _CONFIG.min_frame_interval_s:
            continue
        progress("Measuring the camera's motion", packet_count, video.frame_count)
        gray_image = frame.read_gray(_CONFIG.image_side_px)
        size = gray_image.shape[1], gray_image.shape[0]
        features = Features.detect_orb(gray_image, _CONFIG.feature_count)
        if previous_features and len((matches := previous_features.match_points(features))[0]) >= MIN_MATCH_COUNT:
            inlier_mask = cv2.findHomography(*matches, cv2.RANSAC, _CONFIG.ransac_tolerance_px)[1]
            if inlier_mask is not None and inlier_mask.sum() >= MIN_MATCH_COUNT:
                inliers = np.array(matches)[:, inlier_mask.ravel() > 0][:, : _CONFIG.max_pair_keypoints]
                keypoints_px = (inliers - np.divide(size, 2)) @ [1, 1j]
                pairs.append(FramePair(previous_time_s, frame.time_s, keypoints_px / compute_focal_px(1, size)))
        previous_time_s = frame.time_s
        previous_features = features
    return pairs


def estimate_pitches(pairs: list[FramePair], focal_35mm: float) -> np.ndarray:
    """Return, per pair, the pitch at which the ground's motion best fits a similarity. It is NaN while stationary."""
    log_residuals = np.zeros((len(pairs), len(_CANDIDATE_PITCHES_DEG)))
    for row, pair in zip(log_residuals, pairs, strict=True):
        if np.abs(np.diff(pair.keypoints_mm, axis=0)).mean() > _CONFIG.min_translation * focal_35mm:
            row[:] = np.log(_fit_ground_motion(pair, focal_35mm, _CANDIDATE_PITCHES_DEG)[2])
    smoothed = cv2.blur(log_residuals, (1, 7))
    pitches_deg = _CANDIDATE_PITCHES_DEG[smoothed.argmin(axis=1)]
    gain_over_nadir = smoothed[:, 0] - smoothed.min(axis=1)
    pitches_deg[(pitches_deg < _CONFIG.nadir_snap_deg) | (gain_over_nadir < _CONFIG.min_oblique_log_gain)] = -90
    return np.where(log_residuals.any(axis=1), pitches_deg, np.nan)


def estimate_motion(pairs: list[FramePair], focal_35mm: float, pitch_deg: np.ndarray) -> CameraMotion:
    """Return the camera's motion over `pairs`, given one `pitch_deg` per pair."""
    fits = [_fit_ground_motion(pair, focal_35mm, pitch[None]) for pair, pitch in zip(pairs, pitch_deg, strict=True)]
    rotation, translation = (np.nan_to_num([fit[index][0] for fit in fits]) for index in (0, 1))
    start_s, end_s = np.array([(pair.start_s, pair.end_s) for pair in pairs]).T
    return CameraMotion(start_s, end_s, translation, -np.angle(rotation, deg=True))


def estimate_headings(
    motion: CameraMotion, timeline: PoseTimeline, offset_s: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return log times and headings: the integrated yaw changes, anchored by aligning the translations with GPS."""
    gps_steps = _compute_gps_steps(timeline, motion.start_s + offset_s, motion.end_s + offset_s)
    relative_yaw_deg = np.cumsum(motion.yaw_change_deg) - motion.yaw_change_deg
    is_moving = np.abs(motion.translation) > _CONFIG.min_translation / 4
    votes = motion.translation * np.exp(-1j * np.radians(relative_yaw_deg)) * np.conj(gps_steps) * is_moving
    # The yaw change across frames that did not match is unknown, so each unbroken segment is anchored separately.
    segments = np.split(np.arange(len(votes)), np.flatnonzero(motion.start_s[1:] > motion.end_s[:-1]) + 1)
    times_s = []
    headings_deg = []
    for segment in segments:
        segment_votes = votes[segment]
        is_short = np.abs(gps_steps[segment] * (segment_votes != 0)).sum() < _CONFIG.min_heading_distance_m
        if is_short or abs(segment_votes.sum()) < _CONFIG.min_heading_consensus * np.abs(segment_votes).sum():
            continue
        smoothed_votes = np.convolve(segment_votes, np.hanning(121))[60:-60] + 1e-3 * segment_votes.mean()
        segment_headings_deg = relative_yaw_deg[segment] + np.angle(smoothed_votes, deg=True)
        times_s += [*motion.start_s[segment], motion.end_s[segment[-1]]]
        headings_deg += [*segment_headings_deg, segment_headings_deg[-1] + motion.yaw_change_deg[segment[-1]]]
    return (np.array(times_s) + offset_s, np.array(headings_deg)) if times_s else None


def estimate_focal_scale(
    motion: CameraMotion, timeline: PoseTimeline, offset_s: float, height_m: float | None
) -> float | None:
    """Return the factor that corrects the assumed focal length: the ratio of the visual speed to the logged speed."""
    expected = _compute_expected_distances(motion, timeline, np.array([offset_s]), height_m)[0]
    observed = np.abs(motion.translation)
    is_moving = (expected > _CONFIG.min_translation) & (observed > _CONFIG.min_translation)
    return float(np.median(observed[is_moving] / expected[is_moving])) if is_moving.sum() >= 3 else None


def estimate_time_offset(
    motion: CameraMotion, timeline: PoseTimeline, low_s: float, high_s: float, height_m: float | None
) -> float | None:
    """Return the offset from `low_s` to `high_s` at which the log's speed and yaw rate match `motion`, if unique."""
    offsets_s = np.arange(low_s, high_s, _CONFIG.offset_step_s)
    observed = np.abs(motion.translation)
    if len(observed) < 6 or observed.max() < _CONFIG.min_translation or not len(offsets_s):
        return None
    yaw_series = next((name for name in ("gimbal_yaw_deg", "yaw_deg") if name in timeline.series), None)
    batch_errors = []
    for batch_s in np.array_split(offsets_s, len(offsets_s) // _OFFSET_BATCH_SIZE + 1):
        expected = _compute_expected_distances(motion, timeline, batch_s, height_m)
        scale = np.clip(observed.sum() / (expected.sum(axis=1, keepdims=True) + 1e-9), 0.5, 2)
        pair_errors = np.abs(expected * scale - observed)
        if yaw_series:
            start_yaw_deg = timeline.interpolate_series(yaw_series, motion.start_s + batch_s[:, None])
            end_yaw_deg = timeline.interpolate_series(yaw_series, motion.end_s + batch_s[:, None])
            yaw_errors_deg = np.abs(end_yaw_deg - start_yaw_deg - motion.yaw_change_deg)
            pair_errors += _CONFIG.yaw_error_weight * np.radians(yaw_errors_deg)
        batch_errors.append(pair_errors.mean(axis=1) / observed.mean())
    errors = np.concatenate(batch_errors)
    best_index = errors.argmin()
    second_error = errors[np.abs(offsets_s - offsets_s[best_index]) > 1].min(initial=1)
    is_unique = second_error > _CONFIG.min_offset_error_ratio * errors[best_index] + 0.01
    return float(offsets_s[best_index]) if errors[best_index] < _CONFIG.max_offset_error and is_unique else None


def _compute_gps_steps(timeline: PoseTimeline, start_s: np.ndarray, end_s: np.ndarray) -> np.ndarray:
    """Return the logged displacements, as east + i north in metres."""
    return timeline.interpolate_positions(end_s) - timeline.interpolate_positions(start_s)


def _compute_expected_distances(
    motion: CameraMotion, timeline: PoseTimeline, offsets_s: np.ndarray, height_m: float | None
) -> np.ndarray:
    """Return [offsets, pairs]: the logged distance over each frame pair, in camera heights."""
    start_s = motion.start_s + offsets_s[:, None]
    end_s = motion.end_s + offsets_s[:, None]
    heights_m = height_m or np.maximum(timeline.interpolate_series("height_m", start_s), 1)
    return np.abs(_compute_gps_steps(timeline, start_s, end_s)) / heights_m


def _fit_ground_motion(
    pair: FramePair, focal_35mm: float, pitch_deg: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit `start = rotation * end + translation` on the ground by weighted least squares, for each `pitch_deg`.

    Return the complex rotation (with scale), the complex translation, and the mean reprojection residual.
    """
    x = pair.keypoints_mm.real / focal_35mm
    y = pair.keypoints_mm.imag / focal_35mm
    sin, cos = (function(np.radians(pitch_deg))[:, None, None] for function in (np.sin, np.cos))
    descent = np.maximum(y * cos - sin, 0.02)
    start, end = ((x + 1j * (cos + y * sin)) / descent).transpose(1, 0, 2)
    weights = descent[:, 0] ** 4  # Distant points have larger errors.
    weights /= weights.sum(axis=1, keepdims=True)
    start_mean, end_mean = ((weights * points).sum(axis=1, keepdims=True) for points in (start, end))
    centred_end = end - end_mean
    covariance = (weights * (start - start_mean) * centred_end.conj()).sum(axis=1)
    rotation = covariance / (weights * abs(centred_end) ** 2).sum(axis=1)
    translation = start_mean[:, 0] - rotation * end_mean[:, 0]
    predicted = rotation[:, None] * end + translation[:, None]
    depth = np.maximum(predicted.imag * cos[:, 0] - sin[:, 0], 1e-3)
    reprojected = (predicted.real + 1j * (predicted.imag * sin[:, 0] + cos[:, 0])) / depth
    return rotation, translation, np.abs(reprojected - (x[0] + 1j * y[0])).mean(axis=1) + 1e-4
