"""Structureless bundle adjustment: refine geotagged poses so that overlapping images agree.

With geotags alone, a point's positions in two images are metres apart, and much further if the heading is missing or
a viewer has rotated the image. The residual is the coplanarity of ray directions, which needs no terrain model, so
tie points on trees and roofs are as useful as those on the ground.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import shapely
from numpy.typing import ArrayLike

from skymend_client.geometry.camera import Camera, compute_footprint, rotation_to_angles
from skymend_client.geometry.features import Features, estimate_similarity
from skymend_client.geometry.homography import Points, transform_points

_BATCH_SIZE = 64
_FINITE_DIFFERENCE_STEP = 1e-4


@dataclass(frozen=True)
class PoseAdjustmentConfig:
    """Thresholds of the adjustment. A `fraction` is relative to the camera's height.

    No tuning set is recorded. docs/benchmarks/inspection.md evaluates them on the Brighton Beach survey and on
    generated towns.
    """

    tie_points_per_pair: int = 30
    match_tolerance_fraction: float = 0.025
    baseline_tolerance_fraction: float = 0.05
    height_scale_range: tuple[float, float] = (0.2, 5.0)
    """The factors by which a tagged height may be wrong."""
    max_pair_scale_ratio: float = 1.4
    """The factor by which a pair's scale may differ from the median, as it does over trees."""
    max_heading_error_deg: float = 15
    """A tagged heading with a larger error is replaced."""
    estimated_heading_accuracy_deg: float = 4.0
    heading_vote_tolerance: float = 0.4
    """The chord between two votes, as unit complex numbers, below which they agree."""
    min_heading_consensus: float = 0.55
    height_accuracy_m: float = 0.3
    ray_accuracy_rad: float = 0.003
    cauchy_scales: tuple[float, ...] = (30, 10, 4, 2, 2)
    """The scale of the robust loss in each Gauss-Newton iteration, in standard errors."""
    max_correction_sigma: float = 6
    ground_percentile: float = 15
    ground_tolerance_fraction: float = 0.04


_CONFIG = PoseAdjustmentConfig()


@dataclass(frozen=True, eq=False)
class TiePoints:
    """Corresponding pixels in the images with the indices `first` and `second`."""

    first: int
    second: int
    first_px: Points
    second_px: Points


def detect_ground_features(camera: Camera, gray_image: np.ndarray, count: int) -> Features:
    """Return the ORB features of the downscaled `gray_image` in the valid region of `camera`, in its pixels."""
    features = Features.detect_orb(gray_image, count)
    features = Features(features.points * camera.size / gray_image.shape[::-1], features.descriptors)
    return features.select_subset(shapely.contains_xy(camera.valid_region, features.points))


def find_tie_points(
    cameras: Sequence[Camera],
    get_features: Callable[[int], Features | None],
    pool: Executor,
    neighbour_count: int = 6,
) -> list[TiePoints]:
    """Match each image with its `neighbour_count` nearest neighbours.

    `get_features` takes an index into `cameras`, and returns None for an unreadable image.
    """

    def match_pair(pair: tuple[int, int]) -> TiePoints | None:
        first_features, second_features = (features[index] for index in pair)
        if first_features is None or second_features is None:
            return None
        first_px, second_px = first_features.match_points(second_features)
        first, second = (cameras[index] for index in pair)
        tolerance_m = _CONFIG.match_tolerance_fraction * first.position_m[2]
        estimate = estimate_similarity(second.to_plane(second_px), first.to_plane(first_px), tolerance_m)
        if not estimate:
            return None
        indices = np.random.default_rng(0).permutation(np.flatnonzero(estimate[1]))[: _CONFIG.tie_points_per_pair]
        return TiePoints(*pair, first_px[indices], second_px[indices])

    features: dict[int, Features | None] = {}
    ties: list[TiePoints] = []
    pending_pairs = _select_pairs(cameras, neighbour_count)
    for start in range(0, len(cameras), _BATCH_SIZE):
        batch = range(start, min(start + _BATCH_SIZE, len(cameras)))
        features |= zip(batch, pool.map(get_features, batch), strict=True)
        ties += filter(None, pool.map(match_pair, [pair for pair in pending_pairs if pair[1] in batch]))
        pending_pairs = [pair for pair in pending_pairs if pair[1] >= batch.stop]
        # To bound memory, retain only the features that a pending pair needs.
        features = {first: features[first] for first, _ in pending_pairs if first in features}
    return ties


def adjust_poses(
    cameras: Sequence[Camera], ties: Sequence[TiePoints], error_correlation: ArrayLike = 0.0
) -> tuple[list[Camera], list[TiePoints], list[int]]:
    """Return the adjusted cameras, the consistent `ties`, and the indices of the cameras with a wrong tagged heading.

    `error_correlation`, a scalar or [len(cameras) - 1], is the correlation between the errors of consecutive poses.
    """
    heading_errors = _estimate_heading_errors(cameras, ties)
    cameras = list(cameras)
    rotated_indices = []
    for index, error_deg in heading_errors.items():
        camera = cameras[index]
        has_tagged_heading = camera.accuracy.heading_deg < _CONFIG.max_heading_error_deg
        if not has_tagged_heading or abs(error_deg) > _CONFIG.max_heading_error_deg:
            accuracy = replace(camera.accuracy, heading_deg=_CONFIG.estimated_heading_accuracy_deg)
            cameras[index] = replace(camera, yaw_deg=camera.yaw_deg + error_deg, accuracy=accuracy)
            if has_tagged_heading:
                rotated_indices.append(index)
    ties = _select_consistent_ties(cameras, ties)
    if ties:
        cameras = _refine_poses(cameras, ties, np.broadcast_to(error_correlation, len(cameras) - 1))
    return cameras, ties, rotated_indices


def estimate_ground_levels(cameras: Sequence[Camera], ties: Sequence[TiePoints]) -> np.ndarray:
    """Return the height of the ground around each camera, or NaN where it has too few tie points.

    A tagged height is relative to the take-off point. Trees and roofs are above the ground, so the estimate uses the
    lowest triangulated points.
    """
    from scipy.spatial import KDTree

    triangulated = [np.empty((0, 3))]
    for tie in ties:
        first = cameras[tie.first]
        second = cameras[tie.second]
        first_rays = first.cast_rays(tie.first_px)
        second_rays = second.cast_rays(tie.second_px)
        normals = np.cross(first_rays, second_rays)
        baseline = second.position - first.position
        sine_squared = (normals**2).sum(axis=1)
        ranges = (np.cross(baseline, second_rays) * normals).sum(axis=1) / np.maximum(sine_squared, 1e-9)
        triangulated.append((first.position + first_rays * ranges[:, None])[(sine_squared > 0.1**2) & (ranges > 0)])
    points = np.concatenate(triangulated)
    tree = KDTree(points[:, :2])
    levels = np.full(len(cameras), np.nan)
    for index, camera in enumerate(cameras):
        heights = points[tree.query_ball_point(camera.position_m[:2], 2 * camera.position_m[2]), 2]
        if len(heights) >= _CONFIG.tie_points_per_pair:
            low_m = np.percentile(heights, _CONFIG.ground_percentile)
            is_ground = np.abs(heights - low_m) <= _CONFIG.ground_tolerance_fraction * (camera.position_m[2] - low_m)
            levels[index] = np.median(heights[is_ground].tolist() or [low_m])
    return levels


def _select_pairs(cameras: Sequence[Camera], neighbour_count: int) -> list[tuple[int, int]]:
    """Return the sorted index pairs of cameras whose footprints are nearest neighbours and may overlap."""
    from scipy.spatial import KDTree

    footprints = [compute_footprint(camera) for camera in cameras]
    centres = shapely.get_coordinates(shapely.centroid(footprints))
    ranks = list(range(1, min(len(cameras), neighbour_count + 1) + 1))
    distances, neighbours = KDTree(centres).query(centres, k=ranks)
    is_close = distances < np.sqrt(shapely.area(footprints))[:, None]
    return sorted({(min(i, j), max(i, j)) for i, row in enumerate(neighbours) for j in row[is_close[i]] if i != j})


def _measure_baseline(
    camera: Camera, pixels: Points, other_camera: Camera, other_pixels: Points
) -> tuple[complex, complex, complex] | None:
    """Return the baseline to `other_camera` by the tie points, the same by GPS, and the relative rotation and scale.

    A baseline is east + i north.
    """
    tolerance_m = _CONFIG.baseline_tolerance_fraction * camera.position_m[2]
    estimate = estimate_similarity(other_camera.to_plane(other_pixels), camera.to_plane(pixels), tolerance_m)
    if not estimate:
        return None
    matrix = estimate[0]
    visual_baseline = complex(*(transform_points(matrix, [other_camera.position_m[:2]])[0] - camera.position_m[:2]))
    gps_baseline = complex(*np.subtract(other_camera.position_m[:2], camera.position_m[:2]))
    return visual_baseline, gps_baseline, complex(*matrix[:2, 0])


def _select_consistent_ties(cameras: Sequence[Camera], ties: Sequence[TiePoints]) -> list[TiePoints]:
    """Drop the ties that contradict the poses or the median scale, as false matches on rows of houses or panels do."""
    measurements = {
        tie: measurement
        for tie in ties
        if (measurement := _measure_baseline(cameras[tie.first], tie.first_px, cameras[tie.second], tie.second_px))
    }
    if not measurements:
        return []
    visual_baselines, gps_baselines, rotations = np.array(list(measurements.values())).T
    tolerances_m = np.array([4 * cameras[tie.first].accuracy.position_m for tie in measurements])
    scales = (visual_baselines * gps_baselines.conj()).real / (abs(gps_baselines) ** 2 + 1e-9)
    reliable_scales = scales[abs(gps_baselines) > tolerances_m].tolist()
    median_scale = np.clip(np.median(reliable_scales or [1.0]), *_CONFIG.height_scale_range)
    max_ratio = _CONFIG.max_pair_scale_ratio
    expected_baselines = np.clip(scales, median_scale / max_ratio, median_scale * max_ratio) * gps_baselines
    is_close = abs(visual_baselines - expected_baselines) < tolerances_m + 0.1 * abs(expected_baselines)
    is_aligned = abs(np.angle(rotations, deg=True)) < 2 * _CONFIG.max_heading_error_deg
    return list(compress(measurements, is_close & is_aligned))


def _estimate_heading_errors(cameras: Sequence[Camera], ties: Sequence[TiePoints]) -> dict[int, float]:
    """Return degrees by camera index: the angle between visual and GPS baselines, which is independent of height."""
    min_scale, max_scale = _CONFIG.height_scale_range
    votes_by_camera: dict[int, list[complex]] = {}
    for tie in ties:
        ends = (tie.first, tie.first_px), (tie.second, tie.second_px)
        for (index, pixels), (other_index, other_pixels) in (ends, ends[::-1]):
            measurement = _measure_baseline(cameras[index], pixels, cameras[other_index], other_pixels)
            visual_baseline, gps_baseline, _ = measurement or (0, 0, 0)
            if abs(gps_baseline) > 3 * cameras[index].accuracy.position_m:
                ratio = visual_baseline / gps_baseline
                if min_scale < abs(ratio) < max_scale:
                    votes_by_camera.setdefault(index, []).append(ratio / abs(ratio))
    errors_deg = {}
    for index, votes in votes_by_camera.items():
        agreement = np.abs(np.subtract.outer(votes, votes)) < _CONFIG.heading_vote_tolerance
        inlier_mask = agreement[agreement.sum(axis=1).argmax()]
        if inlier_mask.mean() > _CONFIG.min_heading_consensus:
            errors_deg[index] = float(np.angle(np.mean(votes, where=inlier_mask), deg=True))
    return errors_deg


def _refine_poses(cameras: list[Camera], ties: Sequence[TiePoints], error_correlation: np.ndarray) -> list[Camera]:
    """Minimize the coplanarity residuals of `ties` by Gauss-Newton, with the tagged poses as a prior."""
    from scipy import sparse
    from scipy.sparse.linalg import spsolve
    from scipy.spatial.transform import Rotation

    first_indices = np.concatenate([np.full(len(tie.first_px), tie.first) for tie in ties])
    second_indices = np.concatenate([np.full(len(tie.second_px), tie.second) for tie in ties])
    first_rays = np.concatenate([cameras[tie.first].cast_rays(tie.first_px) for tie in ties])
    second_rays = np.concatenate([cameras[tie.second].cast_rays(tie.second_px) for tie in ties])
    # A pose is a position, and a rotation vector in degrees about east, north and up, relative to the tagged attitude.
    tagged_poses = np.array([(*camera.position_m, 0, 0, 0) for camera in cameras])
    standard_errors = np.array([_get_standard_errors(camera) for camera in cameras])

    def get_rotations(poses: np.ndarray) -> np.ndarray:
        return Rotation.from_rotvec(poses[:, 3:], degrees=True).as_matrix()

    def compute_residuals(first_poses: np.ndarray, second_poses: np.ndarray) -> np.ndarray:
        first_directions = np.einsum("nij,nj->ni", get_rotations(first_poses)[first_indices], first_rays)
        second_directions = np.einsum("nij,nj->ni", get_rotations(second_poses)[second_indices], second_rays)
        baselines = second_poses[second_indices, :3] - first_poses[first_indices, :3]
        triple_products = np.einsum("ni,ni->n", np.cross(first_directions, second_directions), baselines)
        return triple_products / np.hypot(np.linalg.norm(baselines, axis=1), 0.5) / _CONFIG.ray_accuracy_rad

    corrections = np.zeros_like(tagged_poses)  # in standard errors
    rows = np.arange(len(first_indices))
    # The errors of consecutive poses are a Gauss-Markov process, which this bidiagonal matrix whitens.
    innovation_scale = 1 / np.sqrt(1 - error_correlation**2)
    diagonals = [np.r_[1, innovation_scale], -error_correlation * innovation_scale]
    whitening = sparse.kron(sparse.diags_array(diagonals, offsets=[0, -1]), sparse.eye_array(6))
    prior = whitening.T @ whitening
    for cauchy_scale in _CONFIG.cauchy_scales:
        poses = tagged_poses + corrections * standard_errors
        residuals = compute_residuals(poses, poses)
        weights = 1 / np.sqrt(1 + (residuals / cauchy_scale) ** 2)
        derivatives = []
        columns = []
        for parameter_index, step in enumerate(np.eye(6) * _FINITE_DIFFERENCE_STEP):
            perturbed = poses + step * standard_errors
            for pose_pair, indices in (((perturbed, poses), first_indices), ((poses, perturbed), second_indices)):
                derivatives.append((compute_residuals(*pose_pair) - residuals) / _FINITE_DIFFERENCE_STEP * weights)
                columns.append(indices * 6 + parameter_index)
        entries = np.concatenate(derivatives), (np.tile(rows, 12), np.concatenate(columns))
        jacobian = sparse.csc_array(entries, shape=(len(rows), corrections.size))
        normal_matrix = (jacobian.T @ jacobian + prior).tocsc()
        gradient = jacobian.T @ (residuals * weights) + prior @ corrections.ravel()
        corrections -= spsolve(normal_matrix, gradient).reshape(corrections.shape)
    # No geotag has so large an error, so a false match caused the correction.
    corrections[~(np.abs(corrections) < _CONFIG.max_correction_sigma).all(axis=1)] = 0

    poses = tagged_poses + corrections * standard_errors
    refined_cameras = []
    for camera, (east, north, up), rotation in zip(cameras, poses[:, :3].tolist(), get_rotations(poses), strict=True):
        yaw, pitch, roll = rotation_to_angles(rotation @ camera.rotation)
        refined = replace(camera, position_m=(east, north, up), yaw_deg=yaw, pitch_deg=pitch, roll_deg=roll)
        refined_cameras.append(refined if refined.sees_ground else camera)
    return refined_cameras


def _get_standard_errors(camera: Camera) -> tuple[float, ...]:
    """Return the prior's standard errors: three of position in metres, then three of rotation in degrees."""
    accuracy = camera.accuracy
    position_errors_m = accuracy.position_m, accuracy.position_m, _CONFIG.height_accuracy_m
    return *position_errors_m, accuracy.tilt_deg, accuracy.tilt_deg, accuracy.heading_deg
