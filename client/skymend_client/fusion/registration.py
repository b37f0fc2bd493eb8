"""Estimate the pose of a frame on a map, by matching it with a rendering of the map from a prior pose."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from skymend_client.fusion.rendering import render_view
from skymend_client.geometry.camera import DEFAULT_FOCAL_35MM, View, compute_focal_px
from skymend_client.geometry.features import Features, detect_corners, match_descriptors, track_points
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.imaging.wallis import normalize_contrast
from skymend_client.mapping.core.height_field import HeightField, sample_pixels
from skymend_client.mapping.core.storage import Map
from skymend_client.mapping.poses.features import FeatureType, detect_features
from skymend_client.sources.frame import Frame


@dataclass(frozen=True)
class RegistrationConfig:
    """Thresholds of registration, with pixels at `image_side_px`.

    No tuning set is recorded. They are tested on a generated town.
    """

    image_side_px: int = 640
    min_inlier_count: int = 20
    anchor_interval_s: float = 1.5
    """The time between matches with the map. In between, points are tracked from frame to frame."""
    max_unanchored_s: float = 6.0
    """Tracking alone carries a pose across a gap in the map for this long."""
    retry_interval_s: float = 1.0
    min_surviving_fraction: float = 0.6
    """Of the points of the last match with the map. With fewer, the frame is matched with the map again."""
    min_tracked_fraction: float = 0.5
    """Of the previous frame's points."""
    min_flow_inlier_fraction: float = 0.3
    prior_view_scale: float = 1.4
    """The rendering is this much wider than the frame, to allow for the error of the prior."""
    min_mapped_fraction: float = 0.03
    min_hull_fraction: float = 0.06
    """The area of the inliers' convex hull, relative to the frame's."""
    landmark_image_side_px: int = 2400
    match_tolerance_px: float = 4.0
    tracking_tolerance_px: float = 1.5
    flow_tolerance_px: float = 1.0
    focal_scales: tuple[float, ...] = (0.8, 0.87, 0.94, 1.06, 1.15, 1.25)
    max_focal_error_ratio: float = 0.88
    """Another focal length is adopted if it reduces the reprojection error to this fraction."""


_CONFIG = RegistrationConfig()
_MAX_LENS_FOCAL_MISMATCH = 0.1


@dataclass(frozen=True, eq=False)
class _PoseEstimate:
    """A pose at the working size, with its inliers: map `points` [n, 3] and their `pixels` [n, 2]."""

    view: View
    points: np.ndarray
    pixels: np.ndarray


def _scale_focal_length(lens: CameraIntrinsics, scale: float) -> CameraIntrinsics:
    """Return `lens` with `scale` times its focal length, and the same distortion in pixels."""
    distortion = tuple(value * scale**power for value, power in zip(lens.distortion, (2, 4, 1, 1, 6), strict=True))
    return replace(lens, focal_px=lens.focal_px * scale, distortion=distortion)


class FrameRegistrar:
    """Registers the frames of one source, which must be given in order."""

    def __init__(self, site_map: Map, height_field: HeightField, focal_35mm: float | None = None) -> None:
        self._map = site_map
        self._height_field = height_field
        self._focal_35mm = focal_35mm or DEFAULT_FOCAL_35MM
        self._focal_scale = 1.0
        self._previous: tuple[np.ndarray, _PoseEstimate] | None = None
        self._attempt_time_s = 0.0
        self._anchor_point_count = 0
        self._state_time_s = -np.inf
        """When the pose was last anchored to the map, or was lost."""

    def register_frame(self, frame: Frame, prior: View | None) -> View | None:
        """Return the pose of `frame` on the map, or None. Without a `prior`, the whole map is searched."""
        is_video = frame.time_s is not None
        time_s = frame.time_s or 0.0
        if self._previous is None and is_video and 0 <= time_s - self._state_time_s < _CONFIG.retry_interval_s:
            return None
        gray_image = frame.read_gray(_CONFIG.image_side_px)
        width, height = gray_image.shape[::-1]
        lens = self._choose_lens(frame, prior)
        nominal_focal_px = lens.focal_px * width / frame.size[0]
        if any(lens.distortion):  # Poses are solved for a pinhole camera.
            size = width, height
            pinhole_matrix = CameraIntrinsics.from_focal_length(lens.size, lens.focal_px).get_camera_matrix(size)
            gray_image = cv2.undistort(
                gray_image, lens.get_camera_matrix(size), np.array(lens.distortion), None, pinhole_matrix
            )
        intrinsics = CameraIntrinsics.from_focal_length((width, height), nominal_focal_px * self._focal_scale)
        estimate = self._track_from_previous(gray_image, intrinsics) if is_video else None
        if (
            estimate is None
            or time_s - self._attempt_time_s > _CONFIG.anchor_interval_s
            or len(estimate.points) < _CONFIG.min_surviving_fraction * self._anchor_point_count
        ):
            anchored = estimate and self._refine_by_flow(gray_image, estimate.view)
            anchored = anchored or self._localize_frame(gray_image, intrinsics, estimate.view if estimate else prior)
            if anchored:
                self._focal_scale = anchored.view.intrinsics.focal_px / nominal_focal_px
            estimate = anchored or (estimate if time_s - self._state_time_s < _CONFIG.max_unanchored_s else None)
            self._attempt_time_s = time_s
            self._anchor_point_count = len(estimate.points) if estimate else 0
            if anchored or not estimate:
                self._state_time_s = time_s
        self._previous = (gray_image, estimate) if estimate else None
        frame_intrinsics = _scale_focal_length(lens, self._focal_scale)
        return replace(estimate.view, intrinsics=frame_intrinsics) if estimate else None

    def _choose_lens(self, frame: Frame, prior: View | None) -> CameraIntrinsics:
        """Return the frame's own calibration, or else the map's for a camera of the same size and focal length."""
        default_lens = CameraIntrinsics.from_focal_length(frame.size, compute_focal_px(self._focal_35mm, frame.size))
        lens = prior.intrinsics if prior else default_lens
        candidates = (
            other
            for other in self._map.record.lenses
            if tuple(other.size) == tuple(frame.size)
            and any(other.distortion)
            and abs(other.focal_px / lens.focal_px - 1) < _MAX_LENS_FOCAL_MISMATCH
        )
        return lens if any(lens.distortion) else next(candidates, lens)

    def _track_from_previous(self, gray_image: np.ndarray, intrinsics: CameraIntrinsics) -> _PoseEstimate | None:
        if self._previous is None:
            return None
        previous_image, previous = self._previous
        pixels = previous.pixels.astype(np.float32).astype(float)
        start_px, end_px = track_points(previous_image, gray_image, pixels, pixels)
        tracked_indices = np.abs(start_px[:, None] - pixels).max(axis=2, initial=0).argmin(axis=1)
        estimate = _solve_pnp(previous.points[tracked_indices], end_px, intrinsics, _CONFIG.tracking_tolerance_px)
        min_count = _CONFIG.min_tracked_fraction * len(previous.points)
        return estimate if estimate and len(estimate.points) > min_count else None

    def _localize_frame(
        self, gray_image: np.ndarray, intrinsics: CameraIntrinsics, prior: View | None
    ) -> _PoseEstimate | None:
        """Match features near `prior`, or else over the whole map, and refine the pose and the focal length."""
        estimate = None
        if prior:
            view = replace(prior, intrinsics=intrinsics)
            estimate = self._match_rendering(gray_image, view, "orb") or self._match_rendering(gray_image, view, "sift")
        estimate = estimate or self._match_landmarks(gray_image, intrinsics)
        for _ in range(2):
            estimate = estimate and (self._refine_by_flow(gray_image, _refine_focal_length(estimate).view) or estimate)
        return estimate

    def _match_rendering(self, gray_image: np.ndarray, prior: View, feature_type: FeatureType) -> _PoseEstimate | None:
        width, height = (round(_CONFIG.prior_view_scale * side) for side in prior.intrinsics.size)
        wide_intrinsics = CameraIntrinsics.from_focal_length((width, height), prior.intrinsics.focal_px)
        wide_view = replace(prior, intrinsics=wide_intrinsics)
        rendering, valid_mask = self._render_gray(wide_view)
        if valid_mask.mean() < _CONFIG.min_mapped_fraction:
            return None
        map_features = detect_features(rendering, feature_type, 2500)
        frame_features = detect_features(gray_image, feature_type, 1500)
        frame_indices, map_indices = match_descriptors(frame_features.descriptors, map_features.descriptors).T
        rays = wide_view.cast_rays(map_features.points[map_indices])
        points = self._height_field.intersect_rays(wide_view.position, rays)
        pixels = frame_features.points[frame_indices]
        return self._validate_pose(_solve_pnp(points, pixels, prior.intrinsics, _CONFIG.match_tolerance_px))

    def _match_landmarks(self, gray_image: np.ndarray, intrinsics: CameraIntrinsics) -> _PoseEstimate | None:
        map_features, points = self._landmarks
        frame_features = detect_features(gray_image, "sift", 750)
        frame_indices, map_indices = match_descriptors(frame_features.descriptors, map_features.descriptors).T
        pixels = frame_features.points[frame_indices]
        return self._validate_pose(_solve_pnp(points[map_indices], pixels, intrinsics, _CONFIG.match_tolerance_px))

    def _refine_by_flow(self, gray_image: np.ndarray, prior: View) -> _PoseEstimate | None:
        rendering, valid_mask = self._render_gray(prior)
        rendering = normalize_contrast(rendering)
        corners = detect_corners(rendering, 400)
        corners = corners[sample_pixels(valid_mask, corners) > 0]
        start_px, end_px = track_points(rendering, normalize_contrast(gray_image), corners, corners)
        points = self._height_field.intersect_rays(prior.position, prior.cast_rays(start_px))
        is_measured = self._height_field.is_measured(points)
        estimate = self._validate_pose(
            _solve_pnp(points[is_measured], end_px[is_measured], prior.intrinsics, _CONFIG.flow_tolerance_px)
        )
        # Optical flow that fails stays near its start, and would appear to confirm any prior.
        min_count = max(1.5 * _CONFIG.min_inlier_count, _CONFIG.min_flow_inlier_fraction * len(corners))
        return estimate if estimate and len(estimate.points) > min_count else None

    def _render_gray(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """Return the map in grayscale from `view`, and a mask of the pixels that are well inside the map's edge."""
        rgba = render_view(self._map, self._height_field, view, 4)
        is_mapped = rgba[..., 3] == 255
        valid_mask = cv2.erode(is_mapped.astype(np.uint8), np.ones((15, 15), np.uint8))
        return np.where(is_mapped, cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY), np.uint8(128)), valid_mask

    def _validate_pose(self, estimate: _PoseEstimate | None) -> _PoseEstimate | None:
        """Return `estimate` if it faces down from above the surface, and its inliers cover enough of the frame."""
        if estimate is None:
            return None
        view = estimate.view
        hull_area = cv2.contourArea(cv2.convexHull(estimate.pixels.astype(np.float32)))
        is_covered = hull_area / np.prod(view.intrinsics.size) > _CONFIG.min_hull_fraction
        is_above_surface = view.position[2] > self._height_field.sample_heights(view.position) + 1
        return estimate if is_covered and is_above_surface and view.rotation[2, 2] < 0 else None

    @cached_property
    def _landmarks(self) -> tuple[Features, np.ndarray]:
        """The SIFT features of the whole orthophoto, and their site coordinates [n, 3]."""
        grid = self._map.orthophoto_grid
        grid = grid.downsample_by(max(1, round(0.1 / grid.cell_size)))
        grid = grid.limit_cell_count(_CONFIG.landmark_image_side_px**2)
        features = detect_features(cv2.cvtColor(self._map.colours(grid), cv2.COLOR_RGBA2GRAY), "sift", 15_000)
        positions = grid.from_pixels(features.points)
        return features, np.column_stack([positions, self._height_field.sample_heights(positions)])


def _solve_pnp(
    points: np.ndarray, pixels: np.ndarray, intrinsics: CameraIntrinsics, tolerance_px: float
) -> _PoseEstimate | None:
    """Estimate by RANSAC the pose that projects `points` [n, 3] to `pixels` [n, 2], and refine it on the inliers."""
    is_finite = np.isfinite(points).all(axis=1)
    points = points[is_finite]
    pixels = pixels[is_finite]
    if len(points) < _CONFIG.min_inlier_count:
        return None
    centroid = points.mean(axis=0)
    camera_matrix = intrinsics.get_camera_matrix(intrinsics.size)
    is_solved, _, _, inlier_indices = cv2.solvePnPRansac(
        points - centroid,
        pixels - 0.5,
        camera_matrix,
        None,
        iterationsCount=1500,
        reprojectionError=tolerance_px,
        confidence=0.999,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not is_solved or inlier_indices is None or len(inlier_indices) < _CONFIG.min_inlier_count:
        return None
    points = points[inlier_indices.ravel()]
    pixels = pixels[inlier_indices.ravel()]
    is_solved, rotation_vector, translation = cv2.solvePnP(
        points - centroid, pixels - 0.5, camera_matrix, None, flags=cv2.SOLVEPNP_SQPNP
    )
    rotation_vector, translation = cv2.solvePnPRefineLM(
        points - centroid, pixels - 0.5, camera_matrix, None, rotation_vector, translation
    )
    rotation = cv2.Rodrigues(rotation_vector)[0].T
    view = View("", Path(), intrinsics, rotation, centroid - rotation @ translation.ravel())
    estimate = _PoseEstimate(view, points, pixels)
    return estimate if is_solved and _compute_reprojection_error_px(estimate) < tolerance_px else None


def _refine_focal_length(estimate: _PoseEstimate) -> _PoseEstimate:
    """Adopt a focal length that fits clearly better, since video modes crop the sensor in ways that logs omit."""
    intrinsics = estimate.view.intrinsics
    alternatives = (replace(intrinsics, focal_px=intrinsics.focal_px * scale) for scale in _CONFIG.focal_scales)
    candidates = (_solve_pnp(estimate.points, estimate.pixels, alternative, 50.0) for alternative in alternatives)
    best = min(filter(None, candidates), key=_compute_reprojection_error_px, default=estimate)
    max_error_px = _CONFIG.max_focal_error_ratio * _compute_reprojection_error_px(estimate)
    return best if _compute_reprojection_error_px(best) < max_error_px else estimate


def _compute_reprojection_error_px(estimate: _PoseEstimate) -> float:
    return float(np.linalg.norm(estimate.view.project_points(estimate.points) - estimate.pixels, axis=1).mean())
