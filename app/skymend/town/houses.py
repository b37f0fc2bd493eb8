"""Extrude the town's houses, with pitched roofs 8 m high, and render them from any direction for mapping."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import shapely

from skymend.town.canvas import OBJECTS
from skymend.town.footage import encode_video, write_srt
from skymend.town.survey import Camera, Pose, compute_projection_matrix, photograph
from skymend.town.town import GROUND_ALTITUDE_M, KnownDefect, Town
from skymend_client.fusion.geotags import write_geotagged_image
from skymend_client.geometry.camera import angles_to_rotation
from skymend_client.mapping.inputs.survey import Shot

EAVES_HEIGHT_M = 5.0
RIDGE_HEIGHT_M = 8.0
RIG_ANGLES_DEG = {"nadir": (0, -90), "front": (0, -45), "right": (90, -45), "back": (180, -45), "left": (270, -45)}
"""The paper's five cameras, each as (yaw relative to the heading, pitch)."""
_WALL_PIXELS_PER_METRE = 20


@dataclass(frozen=True)
class House:
    """In metres from the town's south-west corner. The ridge runs east and west."""

    west: float
    south: float
    east: float
    north: float

    @property
    def footprint(self) -> shapely.Polygon:
        return shapely.box(self.west, self.south, self.east, self.north)

    @property
    def slope_factor(self) -> float:
        return float(np.hypot(1, (RIDGE_HEIGHT_M - EAVES_HEIGHT_M) / ((self.north - self.south) / 2)))

    @property
    def roof_area_m2(self) -> float:
        return self.footprint.area * self.slope_factor

    def get_roof_height(self, north: np.ndarray) -> np.ndarray:
        return np.interp(
            north,
            [self.south, (self.south + self.north) / 2, self.north],
            [EAVES_HEIGHT_M, RIDGE_HEIGHT_M, EAVES_HEIGHT_M],
        )

    def iter_faces(self) -> Iterator[np.ndarray]:
        """Yield the [k, 3] corners of two roof slopes and four walls, anticlockwise from outside."""
        w, s, e, n = astuple(self)
        middle = (s + n) / 2
        yield np.array(
            [(w, s, EAVES_HEIGHT_M), (e, s, EAVES_HEIGHT_M), (e, middle, RIDGE_HEIGHT_M), (w, middle, RIDGE_HEIGHT_M)]
        )
        yield np.array(
            [(e, n, EAVES_HEIGHT_M), (w, n, EAVES_HEIGHT_M), (w, middle, RIDGE_HEIGHT_M), (e, middle, RIDGE_HEIGHT_M)]
        )
        for start, end in ((w, s), (e, s)), ((e, s), (e, n)), ((e, n), (w, n)), ((w, n), (w, s)):
            gable = [(start[0], middle, RIDGE_HEIGHT_M)] if start[0] == end[0] else []
            yield np.array([(*start, 0), (*end, 0), (*end, EAVES_HEIGHT_M), *gable, (*start, EAVES_HEIGHT_M)])


@dataclass(frozen=True, eq=False)
class ExtrudedTown:
    town: Town

    @cached_property
    def houses(self) -> list[House]:
        roofs = (self.town.object_map == OBJECTS.index("roof")).astype(np.uint8)
        boxes = cv2.connectedComponentsWithStats(roofs)[2][1:, :4] * self.town.resolution_m
        top = self.town.size_m[1]
        return [House(x, top - y - depth, x + width, top - y) for x, y, width, depth in boxes.tolist()]

    def get_heights(self, positions_m: np.ndarray) -> np.ndarray:
        """Return the heights above the ground at the [..., 2] `positions_m`."""
        heights = np.zeros(positions_m.shape[:-1])
        for house in self.houses:
            is_inside = ((positions_m > (house.west, house.south)) & (positions_m < (house.east, house.north))).all(
                axis=-1
            )
            heights[is_inside] = house.get_roof_height(positions_m[is_inside][:, 1])
        return heights

    def get_surface_area_m2(self, defect: KnownDefect) -> float:
        """Return the area of `defect`, measured along the slope if it lies on a roof."""
        slope_factors = (
            house.slope_factor for house in self.houses if house.footprint.contains(defect.outline_m.centroid)
        )
        return defect.area_m2 * next(slope_factors, 1.0)

    def render_image(self, camera: Camera, pose: Pose) -> np.ndarray:
        """Render the flat town, then the houses from the farthest to the nearest (painter's algorithm)."""
        image = photograph(self.town, camera, pose)
        camera_position = np.array([pose.east_m, pose.north_m, pose.height_m])
        matrix = compute_projection_matrix(camera, pose)
        for house in sorted(
            self.houses, key=lambda house: -house.footprint.distance(shapely.Point(camera_position[:2]))
        ):
            for face in house.iter_faces():
                along = face[1] - face[0]
                up = face[-1] - face[0]
                projected = np.column_stack([face, np.ones(len(face))]) @ matrix.T
                if np.cross(along, up) @ (camera_position - face[0]) <= 0 or projected[:, 2].min() < 1:
                    continue
                if face[0, 2]:
                    texture = self.town.image
                    texels = np.column_stack([face[:, :2], np.ones(4)]) @ self.town.metres_to_pixels.T
                else:
                    across = (face - face[0]) @ along / np.linalg.norm(along) + face[0, :2].sum() % 7
                    texture = self._wall_texture
                    texels = np.column_stack([across, RIDGE_HEIGHT_M - face[:, 2]]) * _WALL_PIXELS_PER_METRE
                _draw_textured_face(image, projected[:, :2] / projected[:, 2:], texture, texels[:, :2])
        return image

    def write_photos(
        self, poses: Sequence[Pose], output_directory: Path, camera: Camera, gps_error_m: float = 0.4, seed: int = 0
    ) -> Path:
        """Write one JPEG per pose, with a consumer drone's errors in its tags and a varying exposure."""
        rng = np.random.default_rng(seed)
        for number, pose in enumerate(poses, 1):
            east, north, height = rng.normal(
                (pose.east_m, pose.north_m, pose.height_m), np.multiply(gps_error_m, (1, 1, 0.4))
            )
            lon, lat = Town.to_lonlat((east, north))
            attitude = rng.normal((pose.yaw_deg, pose.pitch_deg, 0), (3, 0.3, 0.3))
            size = camera.width_px, camera.height_px
            position = lat, lon, GROUND_ALTITUDE_M + height, height
            shot = Shot(
                "",
                output_directory / f"DJI_{number:04}.JPG",
                size,
                "Generated town",
                camera.focal_35mm,
                *position,
                *attitude,
            )
            write_geotagged_image(
                shot, cv2.convertScaleAbs(self.render_image(camera, pose), alpha=rng.uniform(0.88, 1.08))
            )
        return output_directory

    def write_rig_photos(self, poses: Sequence[Pose], output_directory: Path, camera: Camera) -> Path:
        """Write a subdirectory per camera of `RIG_ANGLES_DEG`, with only the photos that are aimed at the town."""
        for seed, (camera_name, (yaw, pitch)) in enumerate(RIG_ANGLES_DEG.items()):
            camera_poses = (replace(pose, yaw_deg=pose.yaw_deg + yaw, pitch_deg=pitch) for pose in poses)
            self.write_photos(
                [pose for pose in camera_poses if self._is_aimed_at_town(pose)],
                output_directory / camera_name,
                camera,
                seed=seed,
            )
        return output_directory

    def write_video(
        self, poses: Sequence[Pose], path: Path, camera: Camera, gps_offset_m: tuple[float, float] = (0, 0)
    ) -> Path:
        """Write one frame per pose, with subtitles whose positions are off by `gps_offset_m` (east, north)."""
        encode_video(
            (self.render_image(camera, pose) for pose in poses), poses, path, camera, preset="ultrafast", crf="20"
        )
        logged = [
            replace(pose, east_m=pose.east_m + gps_offset_m[0], north_m=pose.north_m + gps_offset_m[1])
            for pose in poses
        ]
        write_srt(logged, path.with_suffix(".srt"), camera)
        return path

    def _is_aimed_at_town(self, pose: Pose) -> bool:
        forward = angles_to_rotation(pose.yaw_deg, pose.pitch_deg, 0)[:, 2]
        target = (pose.east_m, pose.north_m) - forward[:2] / forward[2] * pose.height_m
        return bool(((target > 0) & (target < self.town.size_m)).all())

    @cached_property
    def _wall_texture(self) -> np.ndarray:
        """Rough plaster with windows."""
        rng = np.random.default_rng(0)
        shape = (int(RIDGE_HEIGHT_M * _WALL_PIXELS_PER_METRE) + 1, 26 * _WALL_PIXELS_PER_METRE)
        grain = sum(cv2.GaussianBlur(rng.normal(0, 0.14 * size, shape), (0, 0), size) for size in (1.5, 5))
        wall = np.multiply.outer(1 + grain, (206, 196, 176))
        for left in np.cumsum(rng.integers(50, 80, 7)):
            wall[95:125, left : left + 22] = 58, 72, 92
        return wall.clip(0, 255).astype(np.uint8)


def plan_mapping_flight(
    town: Town, height_m: float = 40.0, photo_spacing_m: float = 12.0, lane_spacing_m: float = 20.0
) -> list[Pose]:
    """Return the poses of east-west lanes over `town`, with a photo every `photo_spacing_m`."""
    easts, norths = (
        np.linspace(8, side - 8, round((side - 16) / spacing_m) + 1)
        for side, spacing_m in zip(town.size_m, (photo_spacing_m, lane_spacing_m), strict=True)
    )
    stops = [
        (east, north, 90 - 180 * (lane % 2))
        for lane, north in enumerate(norths)
        for east in easts[:: 1 - 2 * (lane % 2)]
    ]
    return [Pose(2.0 * number, east, north, height_m, yaw) for number, (east, north, yaw) in enumerate(stops)]


def _draw_textured_face(image: np.ndarray, corners: np.ndarray, texture: np.ndarray, texels: np.ndarray) -> None:
    low = np.clip(np.floor(corners.min(axis=0)), 0, image.shape[1::-1]).astype(int)
    high = np.clip(np.ceil(corners.max(axis=0)) + 1, 0, image.shape[1::-1]).astype(int)
    if (high <= low).any():
        return
    window = image[low[1] : high[1], low[0] : high[0]]
    quad_indices = [0, 1, 2, -1]
    to_texture = cv2.getPerspectiveTransform(
        (corners - low)[quad_indices].astype(np.float32), texels[quad_indices].astype(np.float32)
    )
    warped = cv2.warpPerspective(
        texture, to_texture, window.shape[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )
    face_mask = np.zeros(window.shape[:2], np.uint8)
    cv2.fillConvexPoly(face_mask, np.round((corners - low) * 16).astype(np.int32), 1, cv2.LINE_8, 4)
    window[face_mask > 0] = warped[face_mask > 0]
