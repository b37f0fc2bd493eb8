"""The records and the interface that the stages of frame analysis share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import cv2
import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.camera import compute_center_resolution
from skymend_client.geometry.homography import Size
from skymend_client.imaging.crops import Box
from skymend_client.inference.detector import CropAssessment, DamageSupport
from skymend_client.sources.frame import Frame
from skymend_common.model.head import TilePredictions

NO_DATA = -1


class SceneDetector(Protocol):
    """The interface of `Detector` that inspection uses."""

    @property
    def tile_px(self) -> int: ...
    @property
    def surface_objects(self) -> tuple[str, ...]: ...
    @property
    def has_surface_head(self) -> bool: ...
    def segment_surfaces(self, image: np.ndarray, scales: Sequence[float], /) -> np.ndarray: ...
    def predict(self, tiles: np.ndarray, /) -> TilePredictions: ...
    def get_damage_support(self, object_name: str, /) -> DamageSupport: ...
    def assess_crops(self, crops: np.ndarray, object_name: str, /) -> CropAssessment: ...
    def predict_mask(self, image: np.ndarray, object_name: str, /) -> np.ndarray: ...
    def compute_damage_logits(self, image: np.ndarray, object_name: str, /) -> np.ndarray: ...
    def compute_anomaly_scores(self, image: np.ndarray, object_name: str, /) -> np.ndarray: ...
    def extract_damage_mask(self, logits: np.ndarray, object_name: str, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Detection:
    """One defect, or one building with its verdict, in one frame."""

    object: str
    confidence: float
    """The probability of damage."""
    damage_ratio: float
    outline_px: shapely.Geometry
    """In the frame's own pixels."""
    mask: np.ndarray
    box: Box
    """The position of `mask` in the frame, resized to `image_size`."""
    image_size: Size
    is_truncated: bool
    """Whether it may extend beyond the part of the frame that was analysed."""
    has_mask: bool = True
    is_building: bool = False
    """Whether it outlines a whole building, which may be intact."""
    is_suspected: bool = False
    """Whether it is merely unusual for its surface, to a model without damage labels."""


@dataclass(frozen=True, eq=False)
class FrameResult:
    frame: Frame
    object_names: tuple[str, ...]
    """The last is "unknown"."""
    object_indices: np.ndarray
    """[h, w] indices into `object_names` on a raster that spans the frame, or `NO_DATA`."""
    is_assessed: np.ndarray
    """[h, w] on the same raster: whether the ground got a damage verdict."""
    vegetation_fraction: np.ndarray
    """The fractions of vegetation cover, on a raster that spans the frame."""
    detections: list[Detection]


@dataclass(frozen=True, eq=False)
class Scene:
    """A frame with its surfaces. It caches the frame's pixels at each size that is read."""

    frame: Frame
    grid: tuple[int, int]
    probabilities: np.ndarray
    object_indices: np.ndarray
    _images: dict[Size, np.ndarray] = field(default_factory=dict)

    @property
    def map_pixel_px(self) -> float:
        """The side of one pixel of the surface map, in the frame's pixels."""
        return (self.frame.size[0] * self.frame.size[1] / self.object_indices.size) ** 0.5

    @property
    def grid_tile_px(self) -> float:
        """The side of one tile of `grid`, in the frame's pixels."""
        return (self.frame.size[0] * self.frame.size[1] / self.grid[0] / self.grid[1]) ** 0.5

    def read_image(self, scale: float) -> np.ndarray:
        """Return the frame resized by `scale`."""
        size = max(1, round(self.frame.size[0] * scale)), max(1, round(self.frame.size[1] * scale))
        if size not in self._images:
            self._images[size] = self.frame.read_rgb(size)
        return self._images[size]

    def build_detection(
        self, name: str, confidence: float, ratio: float, mask: np.ndarray, corner: tuple[int, int], image_size: Size
    ) -> Detection:
        """Describe `mask`, whose top left `corner` is in the frame resized to `image_size`."""
        box = *corner, corner[0] + mask.shape[1], corner[1] + mask.shape[0]
        to_frame = np.divide(self.frame.size, image_size)
        outline = shapely.transform(homography.trace_outline(mask, 1.0), lambda points: (points + corner) * to_frame)
        return Detection(name, confidence, ratio, outline, mask, box, image_size, self._is_truncated(outline))

    def _is_truncated(self, outline_px: shapely.Geometry) -> bool:
        """Return whether `outline_px` touches the frame's edge, or a part of it that has no data."""
        has_data = np.pad(self.object_indices != NO_DATA, 1)
        to_map = np.divide(self.object_indices.shape[::-1], self.frame.size)
        margin_px = max(3, max(self.frame.size) / 400)
        shifts = margin_px * np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
        points = (shapely.get_coordinates(outline_px)[:, None] + shifts).reshape(-1, 2) * to_map + 1
        columns, rows = points.clip(0, np.array(has_data.shape[::-1]) - 1).astype(int).T
        return not has_data[rows, columns].all()


def get_metres_per_pixel(frame: Frame) -> float | None:
    """Return the ground sample distance at the centre of `frame`, or None if it is not georeferenced."""
    projection = frame.projection
    return compute_center_resolution(projection) if projection and projection.is_georeferenced else None


def get_learned_side_px(detector: SceneDetector, object_name: str) -> float:
    """Return the typical side of the images that trained the classifier of `object_name`."""
    return detector.get_damage_support(object_name).crop_side_px or detector.tile_px


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(mask.astype(np.uint8) * 255, size, interpolation=cv2.INTER_LINEAR) > 127


def fill_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    """Return `mask` with its enclosed holes of up to `max_area` pixels filled."""
    background = np.pad(~mask, 1, constant_values=True).astype(np.uint8)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(background, connectivity=4)
    is_hole = statistics[:, cv2.CC_STAT_AREA] <= max_area
    is_hole[labels[0, 0]] = False
    return mask | is_hole[labels[1:-1, 1:-1].astype(np.intp)]
