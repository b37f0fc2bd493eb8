"""Detect ORB or SIFT features in survey photos, after Wallis filtering."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from skymend_client.geometry import homography
from skymend_client.geometry.features import Features
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.imaging.wallis import normalize_contrast

FeatureType = Literal["orb", "sift"]

DETECTION_SIDE_PX = 1000


@dataclass(frozen=True)
class FeatureDetectionConfig:
    """Feature counts, tuned on the 18 nadir photos of the Brighton Beach survey, and the limits of rectification.

    No tuning set is recorded for those limits, which only oblique photos reach.
    """

    max_feature_count: int = 3000
    pixels_per_feature: int = 180
    min_rectified_tilt_deg: float = 20
    max_rectified_tilt_deg: float = 62
    max_ray_tilt_deg: float = 66
    """Rays further from nadir are left out of a rectified image."""
    border_margin_px: float = 8


_CONFIG = FeatureDetectionConfig()


def detect_features(gray_image: np.ndarray, feature_type: FeatureType, count: int) -> Features:
    """Detect up to `count` ORB features, or twice as many SIFT features, after normalizing the local contrast."""
    image = normalize_contrast(gray_image)
    return Features.detect_orb(image, count) if feature_type == "orb" else Features.detect_sift(image, 2 * count)


def detect_photo_features(
    gray_image: np.ndarray, intrinsics: CameraIntrinsics, gravity_direction: np.ndarray, feature_type: FeatureType
) -> Features:
    """Return the features of the downscaled `gray_image`, in the pixels of `intrinsics`.

    An oblique photo is first rectified to nadir by `gravity_direction`, a unit vector in the camera frame, so that
    its descriptors match those of photos from any other direction.
    """
    size = gray_image.shape[1], gray_image.shape[0]
    count = min(_CONFIG.max_feature_count, gray_image.size // _CONFIG.pixels_per_feature)
    to_photo = homography.make_scaling(*np.divide(intrinsics.size, size))
    tilt_deg = np.degrees(np.arccos(gravity_direction[2]))
    if not _CONFIG.min_rectified_tilt_deg < tilt_deg < _CONFIG.max_rectified_tilt_deg:
        features = detect_features(gray_image, feature_type, count)
        return Features(homography.transform_points(to_photo, features.points), features.descriptors)
    matrix, rectified_size = _compute_rectification(intrinsics, size, gravity_direction)
    rectified_image = homography.warp_image(gray_image, matrix, rectified_size, cv2.BORDER_REPLICATE)
    features = detect_features(rectified_image, feature_type, count * 4 // 3)
    pixels = homography.transform_points(to_photo @ np.linalg.inv(matrix), features.points)
    is_inside = intrinsics.compute_border_distance_px(pixels) > _CONFIG.border_margin_px * to_photo[0, 0]
    return Features(pixels, features.descriptors).select_subset(is_inside)


def _compute_rectification(
    intrinsics: CameraIntrinsics, size: homography.Size, down: np.ndarray
) -> tuple[homography.Matrix, homography.Size]:
    """Return the homography from an image of `size` to a camera that points along `down`, and the rectified size."""
    right = normalize_vectors(np.array([1, 0, 0]) - down[0] * down)
    rotation = np.stack([right, np.cross(down, right), down])
    camera_matrix = homography.make_translation(0.5, 0.5) @ intrinsics.get_camera_matrix(size)
    scale = camera_matrix[0, 0] * np.sqrt(down[2])
    matrix = homography.make_scaling(scale, scale) @ rotation @ np.linalg.inv(camera_matrix)
    lattice = np.mgrid[0:1:17j, 0:1:17j].reshape(2, -1).T
    is_steep = intrinsics.cast_rays(lattice * intrinsics.size) @ down > np.cos(np.radians(_CONFIG.max_ray_tilt_deg))
    rectified_points = homography.transform_points(matrix, lattice[is_steep] * size)
    width, height = np.ptp(rectified_points, axis=0).astype(int).tolist()
    return homography.make_translation(*-rectified_points.min(axis=0)) @ matrix, (width, height)
