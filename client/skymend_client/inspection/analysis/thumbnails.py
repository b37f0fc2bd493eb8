"""The images that an inspection stores: the thumbnails of the tracks, and overview frames that cover the ground."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.camera import fit_homography
from skymend_client.geometry.homography import Matrix
from skymend_client.imaging.crops import Box, compute_crop_box, encode_jpeg, encode_mask
from skymend_client.imaging.images import fit_size, resize_image
from skymend_client.inspection.analysis.defect_track import GroundDetection
from skymend_client.inspection.analysis.frame_selection import SelectedFrame
from skymend_client.inspection.analysis.scene import Detection, resize_mask
from skymend_client.inspection.results.record import ImageRecord

_THUMBNAIL_SIDE_RANGE_PX = 1024, 2048
_MAX_CONTEXT_SIDE_PX = 400
_MAX_OVERVIEW_SIDE_PX = 1600
_OVERVIEW_JPEG_QUALITY = 80


@dataclass(frozen=True, eq=False)
class Thumbnail:
    image: ImageRecord
    mask_path: str
    detection: GroundDetection
    score: float
    is_orthophoto: bool

    @cached_property
    def footprint(self) -> shapely.Geometry:
        corners = homography.transform_points(self.image.to_plane, homography.get_corners(self.image.size))
        return shapely.MultiPoint(corners).convex_hull


class ThumbnailStore:
    """Stores images in the subdirectory `media_name` of `directory`.

    Files are buffered in memory until `flush_files`, since most thumbnails are soon replaced by better ones.
    """

    def __init__(self, directory: Path, media_name: str) -> None:
        self.overviews: list[ImageRecord] = []
        self._directory = directory
        self._media_name = media_name
        self._derived_file_numbers = itertools.count(1)
        self._pending_files: dict[str, bytes] = {}
        self._cached_image: tuple[SelectedFrame, np.ndarray] | None = None

    def create_thumbnail(
        self,
        track_id: int,
        selected: SelectedFrame,
        detections: list[Detection],
        ground_detection: GroundDetection,
        score: float,
    ) -> Thumbnail:
        """Store a crop around `detections`, whose union on the plane is `ground_detection`."""
        frame_size = selected.frame.size
        image_size = max(detection.image_size for detection in detections)
        boxes = np.array([_scale_box(detection, image_size) for detection in detections])
        tile_size = image_size[0] / selected.grid[0], image_size[1] / selected.grid[1]
        left, top, right, bottom = compute_crop_box(
            (*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)), _limit_tile_size(tile_size), image_size
        )
        mask = np.zeros((bottom - top, right - left), np.uint8)
        for detection, (x0, y0, x1, y1) in zip(detections, boxes, strict=True):
            mask[y0 - top : y1 - top, x0 - left : x1 - left] |= resize_mask(detection.mask, (x1 - x0, y1 - y0))

        image = self._read_crop_source(selected, fit_size(frame_size, 2 * max(image_size)))
        mask_to_image = np.divide(image.shape[1::-1], image_size)
        x0, y0, x1, y1 = (np.array([[left, top], [right, bottom]]) * mask_to_image).round().astype(int).ravel()
        crop = image[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
        side_px = np.clip(max(mask.shape), *_THUMBNAIL_SIDE_RANGE_PX)  # Thin cracks need the mask's own resolution.
        size = fit_size((crop.shape[1], crop.shape[0]), side_px)
        corners_px = np.array([[x0, y0], [x1, y1]]) * np.divide(frame_size, image.shape[1::-1])
        stem = f"{self._media_name}/{track_id}-{ground_detection.frame_number}"
        image_path = f"{stem}.jpg"
        mask_path = f"{stem}.mask.png"
        self._pending_files[image_path] = encode_jpeg(resize_image(crop, size))
        self._pending_files[mask_path] = encode_mask(resize_image(mask * 255, size) > 127)
        record = _build_image_record(image_path, size, selected, corners_px)
        return Thumbnail(record, mask_path, ground_detection, score, selected.frame.grid is not None)

    def remove_thumbnail(self, thumbnail: Thumbnail) -> None:
        self._pending_files.pop(thumbnail.image.path, None)
        self._pending_files.pop(thumbnail.mask_path, None)

    def cut_mask(self, thumbnail: Thumbnail, to_plane: Matrix, excluded_region: shapely.Geometry) -> str:
        """Store the mask of `thumbnail` without `excluded_region` of the plane, and return its path."""
        mask = self._read_image(thumbnail.mask_path)[..., 0] > 0
        points = homography.transform_points(to_plane, np.argwhere(mask)[:, ::-1] + 0.5)
        mask[mask] = ~shapely.contains_xy(excluded_region, *points.T)
        return self._add_derived_file(encode_mask(mask), ".mask.png")

    def compose_mosaic(self, parts: Sequence[tuple[ImageRecord, str]]) -> tuple[ImageRecord, str]:
        """Join `parts`, each an image with the path of its mask, into one image in the frame of the first."""
        base = parts[0][0]
        base_to_plane = np.reshape(base.to_plane, (3, 3))
        to_base = [np.linalg.solve(base_to_plane, np.reshape(image.to_plane, (3, 3))) for image, _ in parts]
        corners = np.concatenate(
            [
                homography.transform_points(matrix, homography.get_corners(image.size))
                for matrix, (image, _) in zip(to_base, parts, strict=True)
            ]
        )
        bounds = np.array([corners.min(axis=0), corners.max(axis=0)])
        extent = bounds[1] - bounds[0]
        size = fit_size((round(extent[0]), round(extent[1])), _THUMBNAIL_SIDE_RANGE_PX[1])
        to_mosaic = homography.make_scaling(*(size / extent)) @ homography.make_translation(*-bounds[0])
        mosaic = np.zeros((*size[::-1], 3), np.uint8)
        mask = np.zeros(size[::-1], bool)
        for matrix, (image, mask_path) in reversed(list(zip(to_base, parts, strict=True))):
            part_mask = self._read_image(mask_path)[..., 0]
            layers = np.dstack([self._read_image(image.path), np.full_like(part_mask, 255)])
            warped = homography.warp_image(layers, to_mosaic @ matrix, size)
            np.copyto(mosaic, warped[..., :3], where=warped[..., 3:] == 255)
            mask |= homography.warp_image(part_mask, to_mosaic @ matrix, size) > 127
        box_px = bounds * np.subtract(base.box_px[2:], base.box_px[:2]) / base.size + base.box_px[:2]
        update = {
            "path": self._add_derived_file(encode_jpeg(mosaic), ".jpg"),
            "size": size,
            "to_plane": tuple((base_to_plane @ np.linalg.inv(to_mosaic)).ravel().tolist()),
            "box_px": tuple(box_px.round().astype(int).ravel().tolist()),
            "tile_px": base.tile_px * size[0] / extent[0],
        }
        return base.model_copy(update=update), self._add_derived_file(encode_mask(mask), ".mask.png")

    def add_overview(self, selected: SelectedFrame) -> None:
        size = fit_size(selected.frame.size, _MAX_OVERVIEW_SIDE_PX)
        path = f"{self._media_name}/view-{len(self.overviews) + 1}.jpg"
        self._pending_files[path] = encode_jpeg(selected.frame.read_rgb(size), _OVERVIEW_JPEG_QUALITY)
        self.overviews.append(_build_image_record(path, size, selected, np.array([(0, 0), selected.frame.size])))

    def flush_files(self) -> None:
        # The writes need not be atomic: each name is new, and no saved record refers to it yet.
        (self._directory / self._media_name).mkdir(parents=True, exist_ok=True)
        while self._pending_files:
            path, content = self._pending_files.popitem()
            (self._directory / path).write_bytes(content)

    def _add_derived_file(self, content: bytes, suffix: str) -> str:
        path = f"{self._media_name}/0-{next(self._derived_file_numbers)}{suffix}"
        self._pending_files[path] = content
        return path

    def _read_image(self, path: str) -> np.ndarray:
        content = self._pending_files.get(path) or (self._directory / path).read_bytes()
        return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))

    def _read_crop_source(self, selected: SelectedFrame, size: tuple[int, int]) -> np.ndarray:
        """Return the frame at `size`. It is decoded once for consecutive tracks."""
        if (
            not self._cached_image
            or self._cached_image[0] is not selected
            or self._cached_image[1].shape[1::-1] != size
        ):
            self._cached_image = selected, selected.frame.read_rgb(size)
        return self._cached_image[1]


def _scale_box(detection: Detection, image_size: tuple[int, int]) -> np.ndarray:
    """Return the box of `detection` in the frame resized to `image_size`, which is no smaller than its own."""
    return (np.array(detection.box) * np.tile(np.divide(image_size, detection.image_size), 2)).round().astype(int)


def _limit_tile_size(tile_size: tuple[float, float]) -> tuple[float, float]:
    """Return `tile_size`, reduced so that a thumbnail of a small defect keeps the resolution of its mask."""
    scale = min(1, _MAX_CONTEXT_SIDE_PX / max(tile_size))
    return tile_size[0] * scale, tile_size[1] * scale


def _build_image_record(
    path: str, size: tuple[int, int], selected: SelectedFrame, corners_px: np.ndarray
) -> ImageRecord:
    """Describe an image of `size` that shows the frame between the [2, 2] `corners_px`."""
    frame = selected.frame
    projection = selected.projection
    (left, top), (right, bottom) = corners_px.tolist()
    box: Box = round(left), round(top), round(right), round(bottom)
    scale = (right - left) / size[0], (bottom - top) / size[1]
    to_plane = (
        fit_homography(projection, box) @ homography.make_translation(left, top) @ homography.make_scaling(*scale)
    )
    centre = projection.to_plane(corners_px.mean(axis=0, keepdims=True))[0]
    return ImageRecord(
        path=path,
        size=size,
        to_plane=tuple(to_plane.ravel().tolist()),
        located=projection.is_georeferenced,
        frame=frame.name,
        time_s=frame.time_s,
        box_px=box,
        tile_px=math.sqrt(math.prod(frame.size) / math.prod(selected.grid) / math.prod(scale)),
        uncertainty_m=projection.estimate_uncertainty_m(centre) if np.isfinite(centre).all() else None,
    )
