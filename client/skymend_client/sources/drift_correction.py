"""Correct the drift of a video's logged poses by bundle adjustment of its frames.

GPS and compass errors vary slowly, so a defect's position has the error of the time at which it was recorded. After
the adjustment, only the error that is common to the whole flight remains.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import islice

import cv2
import numpy as np

from skymend_client.geometry import pose_adjustment
from skymend_client.geometry.camera import Camera, rotation_to_angles
from skymend_client.geometry.features import Features
from skymend_client.sources.frame import Frame


@dataclass(frozen=True)
class DriftCorrectionConfig:
    """Settings of drift correction. No tuning set is recorded. They are evaluated on generated video only."""

    image_side_px: int = 640
    feature_count: int = 500
    neighbour_count: int = 10
    keyframe_spacing_fraction: float = 0.2
    """The distance between keyframes, relative to the camera's height."""
    error_correlation_time_s: float = 30.0
    batch_size: int = 400
    """Keyframes per adjustment: enough to average out the drift, with bounded memory."""


_CONFIG = DriftCorrectionConfig()


@dataclass(frozen=True, eq=False)
class PoseCorrections:
    """Corrections at the keyframes' times `time_s` [n]."""

    time_s: np.ndarray
    deltas: np.ndarray
    """[n, 6]: metres east, north and up, and a rotation vector about those axes."""

    def correct_camera(self, camera: Camera, time_s: float) -> Camera:
        """Apply the correction interpolated at `time_s`, unless `camera` would then no longer see the ground."""
        delta = np.array([np.interp(time_s, self.time_s, column) for column in self.deltas.T])
        east, north, up = (delta[:3] + camera.position_m).tolist()
        yaw, pitch, roll = rotation_to_angles(cv2.Rodrigues(delta[3:])[0] @ camera.rotation)
        corrected = replace(camera, position_m=(east, north, up), yaw_deg=yaw, pitch_deg=pitch, roll_deg=roll)
        return corrected if corrected.sees_ground else camera


def estimate_corrections(frames: Iterable[Frame], pool: Executor) -> PoseCorrections | None:
    """Return the corrections of `frames`, or None if the camera moved too little to give three keyframes."""
    rows = []
    keyframes = _extract_keyframes(frames)
    while len(batch := list(islice(keyframes, _CONFIG.batch_size))) > 2:
        times_s, cameras, features = zip(*batch, strict=True)
        ties = pose_adjustment.find_tie_points(cameras, features.__getitem__, pool, _CONFIG.neighbour_count)
        error_correlation = np.exp(-np.maximum(np.diff(times_s), 0.1) / _CONFIG.error_correlation_time_s)
        pairs = list(zip(cameras, pose_adjustment.adjust_poses(cameras, ties, error_correlation)[0], strict=True))
        translations = np.array([adjusted.position - logged.position for logged, adjusted in pairs])
        rotations = [cv2.Rodrigues(adjusted.rotation @ logged.rotation.T)[0].ravel() for logged, adjusted in pairs]
        # The images do not constrain the absolute position, so the mean position stays the log's.
        rows += np.column_stack([times_s, translations - translations.mean(axis=0), rotations]).tolist()
    return PoseCorrections(np.array(rows)[:, 0], np.array(rows)[:, 1:]) if rows else None


def _extract_keyframes(frames: Iterable[Frame]) -> Iterator[tuple[float, Camera, Features]]:
    """Yield the time, the camera and the features of each frame that is far enough from the previous keyframe."""
    last_position = (math.inf,) * 3
    for frame in frames:
        camera = frame.projection
        if not isinstance(camera, Camera):
            continue
        distance_m = math.dist(last_position[:2], camera.position_m[:2])
        if distance_m > _CONFIG.keyframe_spacing_fraction * camera.position_m[2]:
            last_position = camera.position_m
            gray_image = frame.read_gray(_CONFIG.image_side_px)
            features = pose_adjustment.detect_ground_features(camera, gray_image, _CONFIG.feature_count)
            yield frame.time_s or 0.0, camera, features
