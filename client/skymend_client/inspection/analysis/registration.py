"""Keyframe-based image registration, which projects frames without telemetry onto one mosaic plane."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from skymend_client.geometry import homography
from skymend_client.geometry.camera import PlanarProjection
from skymend_client.geometry.features import (
    MIN_MATCH_COUNT,
    Features,
    detect_corners,
    estimate_similarity,
    track_points,
)
from skymend_client.geometry.homography import Matrix, Points
from skymend_client.inspection.analysis.config import REGISTRATION_CONFIG as CONFIG
from skymend_client.sources.frame import Frame

_MAX_KEYFRAME_COUNT = 2000


@dataclass(frozen=True, eq=False)
class _Keyframe:
    features: Features
    to_mosaic: Matrix
    centre: Points
    """[1, 2] on the mosaic plane."""


class FrameRegistrar:
    """Registers video frames by optical flow, and keyframes and photos by ORB features.

    A frame is registered to the keyframe, not to the previous frame, so that a hover accumulates no drift. A frame
    that matches no earlier one starts a new area of the mosaic plane, clear of the others.
    """

    def __init__(self, *, is_continuous: bool) -> None:
        self._is_continuous = is_continuous
        self._side_px = CONFIG.video_side_px if is_continuous else CONFIG.photo_side_px
        self._feature_count = CONFIG.video_feature_count if is_continuous else CONFIG.photo_feature_count
        self._keyframes: deque[_Keyframe] = deque(maxlen=_MAX_KEYFRAME_COUNT)
        self._keyframe_image = np.zeros((1, 1), np.uint8)
        self._keyframe_corners: Points = np.empty((0, 2))
        self._keyframe_to_mosaic: Matrix | None = None
        self._keyframe_to_latest: Matrix = np.eye(3)
        self._mosaic_max_x = 0.0

    def register_frame(self, frame: Frame) -> PlanarProjection:
        image = frame.read_gray(self._side_px)
        image_size = image.shape[::-1]
        to_mosaic = self._track_keyframe(image) if self._is_continuous else None
        centre = np.array([image_size]) / 2
        shift_px = np.linalg.norm(homography.transform_points(self._keyframe_to_latest, centre) - centre)
        rotation = math.dist(self._keyframe_to_latest[0, :2], (1, 0))
        if (
            to_mosaic is None
            or shift_px > CONFIG.max_keyframe_shift * min(image_size)
            or rotation > CONFIG.max_keyframe_rotation
        ):
            image_to_frame = homography.make_scaling(*np.divide(frame.size, image_size))
            to_mosaic = self._add_keyframe(image, to_mosaic, image_to_frame)
        frame_to_mosaic = to_mosaic @ homography.make_scaling(*np.divide(image_size, frame.size))
        footprint = homography.transform_points(frame_to_mosaic, homography.get_corners(frame.size))
        self._mosaic_max_x = max(self._mosaic_max_x, footprint[:, 0].max())
        return PlanarProjection(frame_to_mosaic, frame.size)

    def _track_keyframe(self, image: np.ndarray) -> Matrix | None:
        """Return the transform from `image` to the mosaic by optical flow, or None if tracking is lost."""
        if self._keyframe_to_mosaic is None:
            return None
        predicted_corners = homography.transform_points(self._keyframe_to_latest, self._keyframe_corners)
        matches = track_points(self._keyframe_image, image, self._keyframe_corners, predicted_corners)
        if not (estimate := estimate_similarity(*matches, tolerance=CONFIG.flow_tolerance_px)):
            return None
        similarity, inlier_mask = estimate
        if inlier_mask.sum() < CONFIG.min_flow_inlier_fraction * len(self._keyframe_corners):
            return None
        self._keyframe_to_latest = similarity
        return self._keyframe_to_mosaic @ np.linalg.inv(similarity)

    def _add_keyframe(self, image: np.ndarray, tracked_to_mosaic: Matrix | None, image_to_frame: Matrix) -> Matrix:
        """Make `image` the keyframe, and return its transform to the mosaic."""
        features = Features.detect_orb(image, self._feature_count)
        centre = np.array([image.shape[::-1]]) / 2
        frame_scale = image_to_frame[0, 0]
        to_mosaic = tracked_to_mosaic
        latest_to_mosaic = None
        if self._keyframe_to_mosaic is not None:
            latest_to_mosaic = self._keyframe_to_mosaic @ np.linalg.inv(self._keyframe_to_latest)
            position = homography.transform_points(latest_to_mosaic, centre)
            is_tracking = tracked_to_mosaic is not None
            for keyframe in self._find_candidate_keyframes(position, min(image.shape) * frame_scale, is_tracking):
                matches = features.match_points(keyframe.features)
                if estimate := estimate_similarity(*matches, tolerance=CONFIG.match_tolerance_px):
                    to_mosaic = keyframe.to_mosaic @ estimate[0]
                    break
        is_textureless = max(len(features.points), len(self._keyframe_corners)) < MIN_MATCH_COUNT
        if to_mosaic is None and self._is_continuous and is_textureless:
            to_mosaic = latest_to_mosaic  # Neither frame has features, as over calm water, so assume no motion.
        min_scale, max_scale = CONFIG.scale_range
        if to_mosaic is None or not min_scale < np.hypot(*to_mosaic[0, :2]) / frame_scale < max_scale:
            offset_x = 0 if latest_to_mosaic is None else self._mosaic_max_x + 2 * max(image.shape) * frame_scale
            to_mosaic = homography.make_translation(offset_x, 0) @ image_to_frame
        self._keyframes.append(_Keyframe(features, to_mosaic, homography.transform_points(to_mosaic, centre)))
        self._keyframe_image = image
        self._keyframe_corners = detect_corners(image)
        self._keyframe_to_mosaic = to_mosaic
        self._keyframe_to_latest = np.eye(3)
        return to_mosaic

    def _find_candidate_keyframes(self, position: Points, frame_side: float, is_tracking: bool) -> list[_Keyframe]:
        """Return the keyframes nearest to `position`, which like `frame_side` is in mosaic pixels.

        While `is_tracking`, only keyframes of an earlier pass are returned: closing that loop removes the drift.
        """
        keyframes = list(self._keyframes)[: -CONFIG.recent_keyframe_count if is_tracking else None]
        distances = np.linalg.norm(np.reshape([keyframe.centre for keyframe in keyframes], (-1, 2)) - position, axis=1)
        order = np.argsort(distances)
        if not is_tracking:
            return [keyframes[index] for index in order[: CONFIG.relocalization_candidate_count]]
        return [
            keyframes[index]
            for index in order[: CONFIG.loop_closure_candidate_count]
            if distances[index] < CONFIG.loop_closure_radius * frame_side
        ]
