"""Align a reconstruction to known positions by a similarity transform, using gravity where they are collinear."""

from dataclasses import dataclass

import numpy as np

from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.mapping.poses.reconstruction import Reconstruction

DOWN = np.array([0.0, 0.0, -1.0])
LOCAL_MEDIAN_RANGE = 100.0
"""The median distance from camera to ground, in the units of a map that has no scale."""


@dataclass(frozen=True)
class AlignmentConfig:
    """The assumed errors of the two estimates of gravity. No tuning set is recorded."""

    gimbal_error_deg: float = 1.0
    ground_slope_deg: float = 8.0


CONFIG = AlignmentConfig()


def fit_rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return Kabsch's rotation of the [n, 3] vectors `source` onto `target`. Longer vectors have more weight."""
    left, _, right = np.linalg.svd(target.T @ source)
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right


def fit_similarity(
    source: np.ndarray, target: np.ndarray, gravity: np.ndarray, gravity_error_deg: float = CONFIG.gimbal_error_deg
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the scale, rotation and translation from [n, 3] `source` to `target`, with Cauchy-weighted outliers.

    `gravity` is a unit vector in the source's coordinates, with an error of about `gravity_error_deg`.
    """
    weights = np.full(len(source), 1 / len(source))
    median_residual = 0.0
    for _ in range(6):
        source_mean = weights @ source
        target_mean = weights @ target
        centred_source = (source - source_mean) * np.sqrt(weights)[:, None]
        centred_target = (target - target_mean) * np.sqrt(weights)[:, None]
        scale = float(np.linalg.norm(centred_target) / (np.linalg.norm(centred_source) + 1e-12))
        # Positions that lie this far from a common line constrain the tilt as much as `gravity` does.
        lever_arm = max(2.0, median_residual / np.sqrt(3 * len(source)) / np.radians(gravity_error_deg))
        rotation = fit_rotation(
            np.vstack([scale * centred_source, lever_arm * gravity]), np.vstack([centred_target, lever_arm * DOWN])
        )
        translation = target_mean - scale * rotation @ source_mean
        residuals = np.linalg.norm(scale * source @ rotation.T + translation - target, axis=1)
        median_residual = float(np.median(residuals))
        weights = 1 / (1 + (residuals / (3 * median_residual + 1e-9)) ** 2)
        weights /= weights.sum()
    return scale, rotation, translation


def estimate_gravity(reconstruction: Reconstruction, gimbal_gravity: np.ndarray) -> np.ndarray:
    """Return the direction of gravity in `reconstruction`.

    It comes from `gimbal_gravity`, [views, 3] in the camera frames, or if that is all NaN from the ground plane.
    """
    view_indices = np.flatnonzero(np.isfinite(gimbal_gravity[:, 0])).tolist()
    if view_indices:
        directions = [reconstruction.views[index].rotation @ gimbal_gravity[index] for index in view_indices]
        return normalize_vectors(np.median(directions, axis=0))
    inliers = reconstruction.points
    for _ in range(5):
        centre = inliers.mean(axis=0)
        normal = np.linalg.eigh(np.cov(inliers.T))[1][:, 0]
        residuals = np.abs((reconstruction.points - centre) @ normal)
        inliers = reconstruction.points[residuals <= np.median(residuals)]
    return normal * np.sign(normal @ (centre - reconstruction.positions.mean(axis=0)))


def align_reconstruction(
    reconstruction: Reconstruction, gps_positions: np.ndarray, gimbal_gravity: np.ndarray
) -> Reconstruction:
    """Transform `reconstruction` onto [views, 3] `gps_positions`.

    With fewer than two finite positions it is only levelled, with the ground at 0 and the first photo's x axis east.
    """
    has_gps = np.isfinite(gps_positions[:, 0])
    gravity = estimate_gravity(reconstruction, gimbal_gravity)
    if has_gps.sum() >= 2:
        error_deg = CONFIG.gimbal_error_deg if np.isfinite(gimbal_gravity).any() else CONFIG.ground_slope_deg
        similarity = fit_similarity(reconstruction.positions[has_gps], gps_positions[has_gps], gravity, error_deg)
        return reconstruction.apply_similarity(*similarity)
    first_x_axis = reconstruction.views[0].rotation[:, 0]
    rotation = fit_rotation(np.array([100 * gravity, first_x_axis]), np.array([DOWN, (1, 0, 0)]))
    scale = LOCAL_MEDIAN_RANGE / float(np.median(reconstruction.ranges))
    translation = -scale * np.median(reconstruction.points @ rotation.T, axis=0)
    return reconstruction.apply_similarity(scale, rotation, translation)
