"""Find damage of which a model has no labels: bare ground in a lawn, and anomalies on any other surface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from skymend_client.imaging.anomaly_outlines import is_rectangular, outline_anomaly
from skymend_client.imaging.bare_ground import segment_bare_ground
from skymend_client.imaging.components import Window, group_components
from skymend_client.imaging.crops import compute_max_tile_fraction
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.patch_embedder import PATCH_PX, choose_patch_scale
from skymend_client.inspection.analysis.scene import (
    NO_DATA,
    Detection,
    Scene,
    SceneDetector,
    fill_holes,
    get_metres_per_pixel,
    resize_mask,
)


@dataclass(frozen=True)
class LabelFreeDamageConfig:
    """Chosen on a generated town, and by the false listings on `survey` and `whole-scenes/surfaces`.

    Pixels are those of the frame at `choose_patch_scale`. A score is relative to that of the surface's usual patches.
    """

    default_metres_per_pixel: float = 0.045
    """For a frame without a position."""
    max_hole_m2: float = 50
    """Damage may be segmented as another object, so holes in a surface are searched too."""
    max_road_hole_m2: float = 3
    """Less than a car."""
    merge_distance_px: int = 12
    tile_px: int = 160
    """The side of the tile whose damaged fraction gives the grade."""

    max_lawn_gap_m: float = 4
    """Bare ground may adjoin a tree or a pond, so gaps in a lawn of up to this width are searched too."""
    min_bare_area_m2: float = 1
    bare_ground_confidence: float = 0.7

    edge_margin_px: int = 16
    """Patches this near a surface's edge also show its surroundings."""
    min_patch_count: int = 40
    min_peak_score: float = 1.8
    min_outline_score: float = 1.4
    min_anomaly_area_m2: float = 0.3
    max_fixture_area_m2: float = 4
    """A smaller rectangle is not listed."""
    max_edge_fraction: float = 0.25
    """With more of its outline on the surface's edge, it is a neighbour such as a guard rail or a verge."""
    max_anomaly_confidence: float = 0.65


_CONFIG = LabelFreeDamageConfig()


def find_label_free_damage(
    detector: SceneDetector, scene: Scene, object_index: int, existing_detections: Sequence[Detection]
) -> tuple[list[Detection], np.ndarray]:
    """Return the detections on the object `object_index`, and the part of the surface map that was assessed.

    A detection that touches one of the object's `existing_detections`, such as its cracks, is left out.
    """
    name = detector.surface_objects[object_index]
    finder = _LabelFreeFinder(scene, name, scene.object_indices == object_index)
    detections = finder.find_bare_ground() if get_surface_type(name) == "lawn" else finder.find_anomalies(detector)
    new_detections = [
        detection
        for detection in detections or ()
        if not any(detection.outline_px.intersects(other.outline_px) for other in existing_detections)
    ]
    return new_detections, finder.surface_mask & (detections is not None)


@dataclass(frozen=True, eq=False)
class _LabelFreeFinder:
    scene: Scene
    object_name: str
    surface_mask: np.ndarray
    """On the scene's surface map."""

    def find_bare_ground(self) -> list[Detection] | None:
        """Return None if the lawn is not green."""
        radius = int(min(_CONFIG.max_lawn_gap_m / self._map_pixel_m, *self.surface_mask.shape) / 2)
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        closed = cv2.morphologyEx(self.surface_mask.view(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
        search_mask = self._fill_holes(closed, _CONFIG.max_hole_m2)
        damage_mask = segment_bare_ground(self._image, resize_mask(self.surface_mask, self._size), search_mask)
        if damage_mask is None:
            return None
        groups = group_components(damage_mask, _CONFIG.merge_distance_px, _CONFIG.min_bare_area_m2 / self._pixel_m2)
        return [self._build_detection(mask, window, _CONFIG.bare_ground_confidence) for mask, window in groups]

    def find_anomalies(self, detector: SceneDetector) -> list[Detection] | None:
        """Return None if too little of the surface is away from its edge."""
        is_road = get_surface_type(self.object_name) == "road"
        search_mask = self._fill_holes(self.surface_mask, _CONFIG.max_road_hole_m2 if is_road else _CONFIG.max_hole_m2)
        kernel = np.ones((2 * _CONFIG.edge_margin_px + 1,) * 2, np.uint8)
        is_interior = cv2.erode(search_mask.view(np.uint8), kernel)
        if cv2.countNonZero(is_interior) < _CONFIG.min_patch_count * PATCH_PX**2:
            return None
        scores = cv2.resize(detector.compute_anomaly_scores(self._image, self.object_name), self._size)
        scores = _normalize_by_component(scores, is_interior)
        min_area_px = _CONFIG.min_anomaly_area_m2 / self._pixel_m2
        is_edge = cv2.erode(is_interior, np.ones((5, 5), np.uint8)) == 0
        detections = []
        for coarse_mask, window in group_components(scores > _CONFIG.min_outline_score, PATCH_PX, min_area_px):
            if (peak_score := float(scores[window][coarse_mask].max())) < _CONFIG.min_peak_score:
                continue
            canvas = np.zeros(scores.shape, bool)
            canvas[window] = coarse_mask
            padded = tuple(slice(max(0, part.start - PATCH_PX), part.stop + PATCH_PX) for part in window)
            canvas[padded] = outline_anomaly(self._image[padded], canvas[padded].copy(), may_be_paint=is_road)
            confidence = 0.5 + (_CONFIG.max_anomaly_confidence - 0.5) * (1 - _CONFIG.min_peak_score / peak_score)
            for mask, mask_window in group_components(canvas, _CONFIG.merge_distance_px, min_area_px):
                is_fixture = mask.sum() * self._pixel_m2 <= _CONFIG.max_fixture_area_m2 and is_rectangular(mask)
                if not is_fixture and _is_enclosed(mask, is_edge[mask_window]):
                    detections.append(replace(self._build_detection(mask, mask_window, confidence), is_suspected=True))
        return detections

    @cached_property
    def _image(self) -> np.ndarray:
        frame = self.scene.frame
        return self.scene.read_image(choose_patch_scale(frame.size, is_window=frame.grid is not None))

    @property
    def _size(self) -> tuple[int, int]:
        return self._image.shape[1], self._image.shape[0]

    @cached_property
    def _pixel_m2(self) -> float:
        """The ground area of one pixel of `_image`."""
        if metres_per_pixel := get_metres_per_pixel(self.scene.frame):
            return (metres_per_pixel * self.scene.frame.size[0] / self._size[0]) ** 2
        return _CONFIG.default_metres_per_pixel**2

    @property
    def _map_pixel_m(self) -> float:
        return self._pixel_m2**0.5 * self._size[0] / self.surface_mask.shape[1]

    def _fill_holes(self, mask: np.ndarray, max_area_m2: float) -> np.ndarray:
        """Return the surface map's `mask` with its holes filled, at the size of `_image`."""
        filled = fill_holes(mask, max_area_m2 / self._map_pixel_m**2) & (self.scene.object_indices != NO_DATA)
        return resize_mask(filled, self._size)

    def _build_detection(self, mask: np.ndarray, window: Window, confidence: float) -> Detection:
        ratio = compute_max_tile_fraction(mask, (_CONFIG.tile_px, _CONFIG.tile_px))
        corner = window[1].start, window[0].start
        return self.scene.build_detection(self.object_name, confidence, ratio, mask, corner, self._size)


def _is_enclosed(mask: np.ndarray, is_edge: np.ndarray) -> bool:
    """Return whether little of the outline of `mask` lies on `is_edge`, which has the same shape."""
    is_outline = mask & (cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8), borderValue=0) == 0)
    return bool(is_edge[is_outline].mean() <= _CONFIG.max_edge_fraction)


def _normalize_by_component(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `scores` inside the uint8 `mask`, with a median of at most 1 in each of its connected components.

    A whole surface may differ from the training footage, by its material or by the light.
    """
    scores = scores * mask
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    for label in range(1, count):
        left, top, width, height = statistics[label, :4]
        window = np.s_[top : top + height, left : left + width]
        is_component = labels[window] == label
        scores[window][is_component] /= max(1, np.median(scores[window][is_component]))
    return scores
