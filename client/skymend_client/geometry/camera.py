"""The camera model, and the projection of a frame onto a plane by a camera or by a homography."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import ArrayLike

from skymend_client.geometry import homography
from skymend_client.geometry.homography import Matrix, Points, Size
from skymend_client.geometry.intrinsics import NO_DISTORTION, CameraIntrinsics
from skymend_client.geometry.surface import FlatGround, Surface

MIN_DEPRESSION_DEG = 12.0
"""Closer to the horizon, one degree of attitude error moves a ground point by a tenth of its range."""
MIN_HEIGHT_M = 1.5
DEFAULT_FOCAL_35MM = 24.0
_FULL_FRAME_DIAGONAL_MM = 43.27


@dataclass(frozen=True)
class PoseAccuracy:
    """Standard errors of a pose. The defaults describe a consumer drone without RTK."""

    position_m: float = 1.5
    tilt_deg: float = 1.0
    heading_deg: float = 2.0
    scale: float = 0.03


def compute_focal_px(focal_35mm: float, size: Size) -> float:
    """Convert a 35 mm equivalent focal length to pixels of an image of `size`.

    The equivalent refers to the sensor's diagonal. An image wider than 3:2 is taken to be a crop of a 4:3 sensor.
    """
    long_side = max(size)
    short_side = min(size) if long_side < 1.55 * min(size) else 0.75 * long_side
    return focal_35mm / _FULL_FRAME_DIAGONAL_MM * math.hypot(long_side, short_side)


def angles_to_rotation(yaw_deg: ArrayLike, pitch_deg: ArrayLike, roll_deg: ArrayLike) -> np.ndarray:
    """Return rotations [..., 3, 3] from the camera frame (right, down, forward) to east, north and up."""
    yaw, pitch, roll = np.radians(np.broadcast_arrays(yaw_deg, pitch_deg, roll_deg))
    forward = np.stack([np.sin(yaw) * np.cos(pitch), np.cos(yaw) * np.cos(pitch), np.sin(pitch)], axis=-1)
    right = np.stack([np.cos(yaw), -np.sin(yaw), np.zeros_like(yaw)], axis=-1)
    down = np.stack([np.sin(yaw) * np.sin(pitch), np.cos(yaw) * np.sin(pitch), -np.cos(pitch)], axis=-1)
    cos_roll = np.cos(roll)[..., None]
    sin_roll = np.sin(roll)[..., None]
    return np.stack([cos_roll * right + sin_roll * down, cos_roll * down - sin_roll * right, forward], axis=-1)


def rotation_to_angles(matrix: np.ndarray) -> tuple[float, float, float]:
    """Return yaw, pitch and roll in degrees. At nadir, where yaw and roll coincide (gimbal lock), roll is zero."""
    right, down, forward = matrix.T
    horizontal_norm = math.hypot(forward[0], forward[1])
    pitch = math.degrees(math.atan2(forward[2], horizontal_norm))
    if horizontal_norm < 1e-6:
        return math.degrees(math.atan2(-right[1], right[0])), pitch, 0.0
    return math.degrees(math.atan2(forward[0], forward[1])), pitch, math.degrees(math.atan2(-right[2], -down[2]))


class PosedCamera:
    """Intrinsics with a pose: the projection that mapping's `View` and inspection's `Camera` share."""

    intrinsics: CameraIntrinsics
    rotation: np.ndarray
    """[3, 3], from the camera frame (right, down, forward) to east, north and up."""
    position: np.ndarray
    """[3], in metres east, north and up."""

    def to_camera_frame(self, points: np.ndarray) -> np.ndarray:
        """Transform world `points` [..., 3] to the camera frame, keeping their floating-point dtype."""
        return (points - self.position.astype(points.dtype)) @ self.rotation.astype(points.dtype)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the pixels [..., 2] of world `points` [..., 3]: NaN behind the camera and far outside the image."""
        return self.intrinsics.project_points(self.to_camera_frame(points))

    def cast_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return the unit world directions [n, 3] of `pixels` [n, 2]."""
        return self.intrinsics.cast_rays(pixels) @ self.rotation.T


@dataclass(frozen=True, eq=False)
class View(PosedCamera):
    """An image file with its pose on a map. Pixels are as the sensor recorded them, without the EXIF orientation."""

    name: str
    path: Path
    intrinsics: CameraIntrinsics
    rotation: np.ndarray
    position: np.ndarray


@dataclass(frozen=True)
class Camera(PosedCamera):
    """A pose as telemetry states it, with its accuracy and the surface below it.

    Yaw is clockwise from north, a pitch of -90 is nadir, and a positive roll lowers the right side.
    """

    position_m: tuple[float, float, float]
    yaw_deg: float
    pitch_deg: float
    roll_deg: float
    focal_px: float
    size: Size
    accuracy: PoseAccuracy = field(default_factory=PoseAccuracy)
    surface: Surface = field(default_factory=FlatGround)
    centre_offset_px: tuple[float, float] = (0.0, 0.0)
    """From the image centre to the principal point."""
    distortion: tuple[float, ...] = NO_DISTORTION

    is_georeferenced = True

    @cached_property
    def intrinsics(self) -> CameraIntrinsics:  # type: ignore[override]
        centre_px = self.size[0] / 2 + self.centre_offset_px[0], self.size[1] / 2 + self.centre_offset_px[1]
        return CameraIntrinsics("", self.size, self.focal_px, centre_px, self.distortion)

    @cached_property
    def rotation(self) -> Matrix:  # type: ignore[override]
        return angles_to_rotation(self.yaw_deg, self.pitch_deg, self.roll_deg)

    @cached_property
    def position(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self.position_m, float)

    @property
    def sees_ground(self) -> bool:
        """Whether the camera is airborne, and its optical axis is steep enough to georeference the frame."""
        clearance_m = self.position_m[2] - self.surface.heights(np.array([self.position_m[:2]]))[0]
        is_steep = self.rotation[2, 2] <= -math.sin(math.radians(MIN_DEPRESSION_DEG + 1))
        return bool(is_steep and clearance_m >= MIN_HEIGHT_M)

    def to_plane(self, pixels: Points) -> Points:
        """Return east and north of the surface points at `pixels`, or NaN above the horizon."""
        return self.surface.intersect(np.array(self.position_m), self.cast_rays(pixels))[:, :2]

    def to_pixels(self, points: Points, height_m: float | None = None) -> Points:
        """Return the pixels of `points` on the surface, or at `height_m` if given. They are NaN behind the camera."""
        heights = self.surface.heights(points) if height_m is None else np.full(len(points), height_m)
        world_points = np.column_stack([points, heights]).astype(float, copy=False)
        return self.intrinsics.project_unbounded(self.to_camera_frame(world_points))

    @cached_property
    def valid_region(self) -> shapely.Polygon:
        """The part of the frame that is at least `MIN_DEPRESSION_DEG` below the horizon, in pixels."""
        min_descent = math.sin(math.radians(MIN_DEPRESSION_DEG))
        corners = homography.get_corners(self.size)
        if (self.cast_rays(corners)[:, 2] <= -min_descent).all():
            return shapely.Polygon(corners)
        lattice = np.mgrid[0:1:33j, 0:1:33j].reshape(2, -1).T * self.size
        return shapely.multipoints(lattice[self.cast_rays(lattice)[:, 2] <= -min_descent]).convex_hull

    def estimate_uncertainty_m(self, point: ArrayLike) -> float:
        """Return the standard error of the ground position `point` (east, north), propagated from `accuracy`."""
        range_m = math.dist(np.asarray(point), self.position_m[:2])
        height_m = max(self.position_m[2], MIN_HEIGHT_M)
        tilt_error_m = math.radians(self.accuracy.tilt_deg) * (height_m + range_m**2 / height_m)
        heading_error_m = math.radians(self.accuracy.heading_deg) * range_m
        return math.hypot(self.accuracy.position_m, tilt_error_m, heading_error_m, self.accuracy.scale * range_m)


@dataclass(frozen=True, eq=False)
class PlanarProjection:
    """A homography from an orthophoto's window to the ground, or from a frame without telemetry to the mosaic plane."""

    matrix: Matrix
    size: Size
    is_georeferenced: bool = False

    def to_plane(self, pixels: Points) -> Points:
        return homography.transform_points(self.matrix, pixels)

    def to_pixels(self, points: Points) -> Points:
        return homography.transform_points(np.linalg.inv(self.matrix), points)

    @cached_property
    def valid_region(self) -> shapely.Polygon:
        return shapely.box(0, 0, *self.size)

    def estimate_uncertainty_m(self, point: ArrayLike) -> float | None:
        """Return the size of two pixels, since an orthophoto does not state the accuracy of its georeferencing."""
        return 2 * compute_center_resolution(self) if self.is_georeferenced else None


Projection = Camera | PlanarProjection


def compute_center_resolution(projection: Projection) -> float:
    """Return the plane units per pixel at the frame's centre: the ground sample distance, if georeferenced."""
    return float(compute_resolutions(projection, np.array([projection.size]) / 2)[0])


def compute_resolutions(projection: Projection, pixels: Points) -> np.ndarray:
    """Return the plane units per pixel [n] at `pixels`: the square root of the Jacobian's determinant."""
    samples = np.concatenate([pixels, *(pixels + step for step in np.eye(2))])
    points, right_points, lower_points = np.split(projection.to_plane(samples), 3)
    dx_du, dy_du = (right_points - points).T
    dx_dv, dy_dv = (lower_points - points).T
    return np.sqrt(np.abs(dx_du * dy_dv - dy_du * dx_dv))


def compute_footprint(projection: Projection) -> shapely.Polygon:
    """Return the convex hull, on the plane, of the frame's valid region."""
    points = projection.to_plane(shapely.get_coordinates(projection.valid_region))
    return shapely.multipoints(points[np.isfinite(points).all(axis=1)]).convex_hull


def fit_homography(projection: Projection, box: tuple[float, float, float, float]) -> Matrix:
    """Return the homography from pixels to the plane. It is fitted within `box`, and exact for a pinhole."""
    if isinstance(projection, PlanarProjection):
        return projection.matrix
    centre = shapely.get_coordinates(shapely.box(*box).intersection(projection.valid_region).centroid)
    half_side_px = max(2.0, min(box[2] - box[0], box[3] - box[1]) / 8)
    if any(projection.distortion) and projection.valid_region.covers(shapely.box(*box)):
        # Points near the corners spread the error of a distorted lens over the box.
        offsets_px = (homography.get_corners((2, 2)) - 1) * np.maximum(2.0, 0.35 * np.subtract(box[2:], box[:2]))
        return homography.fit_to_mapping(projection.to_plane, centre + offsets_px)
    return homography.fit_to_mapping(projection.to_plane, centre + (homography.get_corners((2, 2)) - 1) * half_side_px)
