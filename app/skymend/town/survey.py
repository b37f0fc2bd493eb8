"""Fly a pinhole camera over the town."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from skymend.town.town import Town

_SENSOR_WIDTH_MM = 34.62
"""The width of a 4:3 sensor with the diagonal of 35 mm film, to which drones' equivalent focal lengths refer."""


@dataclass(frozen=True)
class Camera:
    width_px: int = 1280
    height_px: int = 720
    focal_35mm: int = 24

    @property
    def focal_px(self) -> float:
        return self.width_px * self.focal_35mm / _SENSOR_WIDTH_MM


@dataclass(frozen=True)
class Pose:
    time_s: float
    east_m: float
    north_m: float
    height_m: float
    yaw_deg: float
    """Clockwise from north. The top of the image points this way."""
    pitch_deg: float = -90.0
    """Of the gimbal: -90 is nadir."""


def survey(
    town: Town,
    *,
    rate_hz: float = 10.0,
    speed_m_s: float = 10.0,
    height_m: float = 40.0,
    lane_spacing_m: float = 48.0,
    pitch_deg: float = -90.0,
) -> list[Pose]:
    """Return the poses of a lawnmower flight over `town`: east-west lanes at most `lane_spacing_m` apart.

    The camera heads along the path, and the turns are rounded.
    """
    width_m, depth_m = town.size_m
    lane_count = int(np.ceil(depth_m / lane_spacing_m))
    radius_m = depth_m / lane_count / 2
    turn_angles = np.linspace(0, np.pi, 24)
    points: list[tuple[float, float]] = []
    for lane in range(lane_count):
        north_m = (2 * lane + 1) * radius_m
        ends = (6.0, width_m - 6)[:: -1 if lane % 2 else 1]
        points += [(ends[0], north_m), (ends[1], north_m)]
        if lane + 1 < lane_count:
            bulge_m = min(radius_m, 8.0) * np.sign(ends[1] - ends[0])
            points += zip(
                ends[1] + bulge_m * np.sin(turn_angles), north_m + radius_m * (1 - np.cos(turn_angles)), strict=True
            )
    path = shapely.LineString(points)
    times_s = np.arange(0, path.length / speed_m_s, 1 / rate_hz)
    positions, behind, ahead = (
        shapely.get_coordinates(path.interpolate((times_s * speed_m_s + offset_m).clip(0))) for offset_m in (0, -4, 4)
    )
    yaws_deg = np.degrees(np.arctan2(*(ahead - behind).T))
    rows = np.column_stack([times_s, positions, yaws_deg]).tolist()
    return [Pose(time_s, east_m, north_m, height_m, yaw_deg, pitch_deg) for time_s, east_m, north_m, yaw_deg in rows]


def compute_projection_matrix(camera: Camera, pose: Pose) -> np.ndarray:
    """Return the [3, 4] map from (east, north, up, 1) to (column, row, 1), with pixel centres at integers."""
    yaw, pitch = np.radians([pose.yaw_deg, pose.pitch_deg])
    forward = np.array([np.sin(yaw) * np.cos(pitch), np.cos(yaw) * np.cos(pitch), np.sin(pitch)])
    right = np.array([np.cos(yaw), -np.sin(yaw), 0])
    intrinsics = [
        [camera.focal_px, 0, (camera.width_px - 1) / 2],
        [0, camera.focal_px, (camera.height_px - 1) / 2],
        [0, 0, 1],
    ]
    translation = np.column_stack([np.eye(3), [-pose.east_m, -pose.north_m, -pose.height_m]])
    return np.array(intrinsics) @ np.stack([right, np.cross(forward, right), forward]) @ translation


def compute_ground_homography(camera: Camera, pose: Pose) -> np.ndarray:
    """Return the homography from (east, north, 1) on flat ground to (column, row, 1)."""
    return compute_projection_matrix(camera, pose)[:, [0, 1, 3]]


def photograph(town: Town, camera: Camera, pose: Pose) -> np.ndarray:
    """Render the RGB image of `camera` at `pose`. Beyond its edge, `town` repeats without defects."""
    to_town = town.metres_to_pixels @ np.linalg.inv(compute_ground_homography(camera, pose))
    size = camera.width_px, camera.height_px
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    corners = to_town @ [[0, size[0], 0, size[0]], [0, 0, size[1], size[1]], [1, 1, 1, 1]]
    footprint_px = (corners[:2] / corners[2]).T
    if (corners[2] > 0).all() and ((footprint_px >= 0) & (footprint_px < town.image.shape[1::-1])).all():
        return cv2.warpPerspective(town.image, to_town, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    image = cv2.warpPerspective(town.intact_image, to_town, size, flags=flags, borderMode=cv2.BORDER_WRAP)
    cv2.warpPerspective(town.image, to_town, size, image, flags=flags, borderMode=cv2.BORDER_TRANSPARENT)
    above_horizon = to_town[2, 1] * np.arange(size[1]) + to_town[2, 2] <= 0
    image[above_horizon] = 186, 212, 236
    return image
