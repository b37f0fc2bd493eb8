"""Estimate the height of a defect from its parallax between two frames.

Projected onto flat ground from 40 m, damage on an 8 m roof has its area overstated by 56%, and has a different
position in every frame.
"""

import math
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.camera import Camera, compute_resolutions, fit_homography


@dataclass(frozen=True)
class ParallaxConfig:
    """Thresholds of the height search. A `fraction` is relative to the camera's height.

    No tuning set is recorded. They are tested on generated data.
    """

    patch_side_px: int = 40
    max_search_side_px: int = 800
    viewpoint_count: int = 8
    min_viewpoint_spacing_fraction: float = 0.06
    min_height_fraction: float = -0.3
    max_height_fraction: float = 0.55
    height_step_count: int = 171
    min_baseline_fraction: float = 0.1
    preferred_baseline_fraction: float = 0.3
    max_baseline_fraction: float = 0.7
    epipolar_margin_fraction: float = 0.02
    max_ray_gap_fraction: float = 0.01
    ground_tolerance_fraction: float = 0.03
    """A smaller height is within the error of a pose, and is reported as zero."""
    min_patch_std: float = 3
    """In gray levels."""
    min_correlation: float = 0.7
    min_correlation_margin: float = 0.08
    """Between the highest correlation peak and the second highest."""


_CONFIG = ParallaxConfig()


@dataclass(frozen=True, eq=False)
class Viewpoint:
    """A camera with its frame, which may be downscaled."""

    camera: Camera
    gray_image: np.ndarray

    def contains_patches(self, centres: np.ndarray, half_side_m: float) -> np.ndarray:
        """Return [n]: whether the ground square around each of `centres` [n, 2] is inside the valid region."""
        corners = (centres[:, None] + (homography.get_corners((2, 2)) - 1) * half_side_m).reshape(-1, 2)
        return shapely.contains_xy(self.camera.valid_region, self.camera.to_pixels(corners)).reshape(-1, 4).all(axis=1)

    def rectify_patch(self, centre: np.ndarray, metres_per_pixel: float, side_px: int) -> np.ndarray:
        """Return an orthorectified square of the ground around `centre`."""
        if any(self.camera.distortion):  # No homography maps the frame to the ground.
            offsets_px = np.indices((side_px, side_px)).T.reshape(-1, 2) + 0.5 - side_px / 2
            pixels = self.camera.to_pixels(centre + offsets_px * metres_per_pixel)
            pixels = pixels * np.divide(self.gray_image.shape[::-1], self.camera.size) - 0.5
            coordinates = np.nan_to_num(pixels, nan=-1).astype(np.float32).reshape(side_px, side_px, 2)
            return cv2.remap(self.gray_image, coordinates, None, cv2.INTER_LINEAR)
        scaling = homography.make_scaling(1 / metres_per_pixel, 1 / metres_per_pixel)
        to_patch = homography.make_translation(side_px / 2, side_px / 2) @ scaling
        to_ground = fit_homography(self.camera, (0, 0, *self.camera.size))
        to_frame = homography.make_scaling(*np.divide(self.camera.size, self.gray_image.shape[::-1]))
        matrix = to_patch @ homography.make_translation(*-centre) @ to_ground @ to_frame
        return homography.warp_image(self.gray_image, matrix, (side_px, side_px))


class ParallaxEstimator:
    """Stores recent viewpoints, and triangulates a defect against the one with the best baseline."""

    def __init__(self) -> None:
        self._viewpoints: deque[Viewpoint] = deque(maxlen=_CONFIG.viewpoint_count)

    def needs_viewpoint(self, camera: Camera) -> bool:
        """Return whether `camera` is over unmeasured ground and far enough from the last viewpoint to be stored."""
        if camera.surface.measured:
            return False
        last_position = self._viewpoints[-1].camera.position_m if self._viewpoints else (math.inf,) * 3
        min_spacing_m = _CONFIG.min_viewpoint_spacing_fraction * camera.position_m[2]
        return math.dist(last_position, camera.position_m) > min_spacing_m

    def add_viewpoint(self, viewpoint: Viewpoint) -> None:
        self._viewpoints.append(viewpoint)

    def estimate_height_m(self, current: Viewpoint, outline: shapely.Geometry) -> float | None:
        """Return the height of `outline`, which `current` projected onto flat ground, or None without a clear match."""
        centre = shapely.get_coordinates(outline.centroid)
        camera_height_m = current.camera.position_m[2]
        candidates: list[tuple[float, int, Viewpoint]] = []
        for previous in self._viewpoints:
            baseline = math.dist(previous.camera.position_m[:2], current.camera.position_m[:2]) / camera_height_m
            is_in_range = _CONFIG.min_baseline_fraction < baseline < _CONFIG.max_baseline_fraction
            if is_in_range and previous.contains_patches(centre, 0.08 * camera_height_m)[0]:
                candidates.append((abs(baseline - _CONFIG.preferred_baseline_fraction), len(candidates), previous))
        if not candidates:
            return None
        return _search_epipolar_line(current, min(candidates)[2], centre[0], math.sqrt(outline.envelope.area))


def _search_epipolar_line(current: Viewpoint, previous: Viewpoint, centre: np.ndarray, extent_m: float) -> float | None:
    """Return the height at which the patch of `current` around `centre` correlates best with `previous`."""
    patch_side_px = _CONFIG.patch_side_px
    position = current.camera.position
    previous_position = previous.camera.position
    frame_resolution_m = compute_resolutions(current.camera, current.camera.to_pixels(centre[None]))[0]
    image_resolution_m = frame_resolution_m * current.camera.size[0] / current.gray_image.shape[1]
    metres_per_pixel = max(image_resolution_m, min(1.3 * extent_m, 0.2 * position[2]) / patch_side_px)
    patch_half_side_m = patch_side_px / 2 * metres_per_pixel

    # The epipolar line: where `previous` projects the point onto flat ground, for each candidate height.
    fractions = np.linspace(_CONFIG.min_height_fraction, _CONFIG.max_height_fraction, _CONFIG.height_step_count)
    heights = fractions * min(position[2], previous_position[2])
    ray_points = position[:2] + (centre - position[:2]) * (1 - heights / position[2])[:, None]
    line = previous_position[:2] + (ray_points - previous_position[:2]) / (1 - heights / previous_position[2])[:, None]
    search_centre = (line[0] + line[-1]) / 2
    margin_m = _CONFIG.epipolar_margin_fraction * position[2]
    search_side_px = round((np.abs(line[0] - line[-1]).max() + 2 * margin_m) / metres_per_pixel) + patch_side_px

    patch = current.rectify_patch(centre, metres_per_pixel, patch_side_px)
    if (
        search_side_px > _CONFIG.max_search_side_px
        or patch.std() < _CONFIG.min_patch_std
        or not current.contains_patches(centre[None], patch_half_side_m)[0]
    ):
        return None
    search_image = previous.rectify_patch(search_centre, metres_per_pixel, search_side_px)
    correlations = cv2.matchTemplate(search_image, patch, cv2.TM_CCOEFF_NORMED)
    is_visible = previous.contains_patches(line, patch_half_side_m)
    line = line[is_visible]
    if len(line) < 10:
        return None

    line_px = (line - search_centre) / metres_per_pixel + (search_side_px - patch_side_px) / 2
    search_mask = np.zeros(correlations.shape, np.uint8)
    thickness_px = max(1, round(2 * margin_m / metres_per_pixel))
    cv2.polylines(search_mask, [line_px.round().astype(np.int32)], False, 1, thickness_px)
    _, peak_correlation, _, peak = cv2.minMaxLoc(correlations, search_mask)
    second_correlation = cv2.minMaxLoc(correlations, cv2.circle(search_mask, peak, patch_side_px // 4, 0, -1))[1]
    peak_index = np.linalg.norm(line_px - peak, axis=1).argmin()
    if (
        peak_correlation < _CONFIG.min_correlation
        or second_correlation > peak_correlation - _CONFIG.min_correlation_margin
        or peak_index in (0, len(line) - 1)
    ):
        return None
    return _snap_to_ground(float(heights[is_visible][peak_index]), position[2])


def triangulate_height_m(camera_positions: np.ndarray, ground_points: np.ndarray) -> float | None:
    """Return the height of a point that the cameras at `camera_positions` [2, 3] project to `ground_points` [2, 2].

    Return None if the rays are nearly parallel, do not meet, or meet at an implausible height.
    """
    camera_height_m = camera_positions[:, 2].min()
    ray_offsets = (ground_points - camera_positions[:, :2]) / camera_positions[:, 2:]  # per metre of descent
    convergence = ray_offsets[0] - ray_offsets[1]
    disparity = ground_points[0] - ground_points[1]
    if np.linalg.norm(convergence) < 2 * _CONFIG.min_baseline_fraction:
        return None
    height_m = float(disparity @ convergence / (convergence @ convergence))
    rays_meet = np.linalg.norm(disparity - height_m * convergence) < _CONFIG.max_ray_gap_fraction * camera_height_m
    if rays_meet and _CONFIG.min_height_fraction < height_m / camera_height_m < _CONFIG.max_height_fraction:
        return _snap_to_ground(height_m, camera_height_m)
    return None


def _snap_to_ground(height_m: float, camera_height_m: float) -> float:
    return 0.0 if abs(height_m) < _CONFIG.ground_tolerance_fraction * camera_height_m else height_m
