"""Analyse one frame: segment its surfaces, then assess each object at the scale that the model learned it at."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.imaging.grades import RatioRule
from skymend_client.imaging.morphology import get_surface_type, segment_vegetation
from skymend_client.inspection.analysis.buildings import assess_buildings
from skymend_client.inspection.analysis.config import SCENE_CONFIG as CONFIG
from skymend_client.inspection.analysis.data_clipping import clip_to_data, fill_frame
from skymend_client.inspection.analysis.frame_segmenter import SurfaceSource
from skymend_client.inspection.analysis.label_free_damage import find_label_free_damage
from skymend_client.inspection.analysis.scale_search import WorkingScale, choose_known_scale, search_scale
from skymend_client.inspection.analysis.scene import (
    NO_DATA,
    Detection,
    FrameResult,
    Scene,
    SceneDetector,
    fill_holes,
    get_learned_side_px,
    get_metres_per_pixel,
)
from skymend_client.inspection.analysis.surface_damage import SurfaceDamageFinder
from skymend_client.inspection.results.coverage import NON_SURFACE_OBJECTS
from skymend_client.sources.frame import Frame
from skymend_client.sources.tiling import Tiling, compute_valid_tiles
from skymend_common.model.labels import UNKNOWN

_VEGETATION_SIDE_PX = 320


@dataclass(frozen=True)
class FrameAnalyzer:
    """It is thread-safe."""

    detector: SceneDetector
    segmenter: SurfaceSource
    tiling: Tiling
    rule: RatioRule | None = None
    """The paper's damage ratio rule, which replaces the learned verdict."""
    thread_count: int = 1
    """The objects of one frame that are assessed at once. Their networks are too small to fill several cores."""

    @property
    def learned_mask_objects(self) -> frozenset[str]:
        objects = self.detector.surface_objects
        return frozenset(name for name in objects if self.detector.get_damage_support(name).has_decoder)

    @property
    def assessable_objects(self) -> tuple[str, ...]:
        """The objects that can get a verdict."""
        if self.rule:
            return tuple(name for name in self.detector.surface_objects if name not in NON_SURFACE_OBJECTS)
        supports = {name: self.detector.get_damage_support(name) for name in self.detector.surface_objects}
        return tuple(
            name
            for name, support in supports.items()
            if support.has_classifier or support.has_decoder or support.has_anomaly_model
        )

    def warm_up(self) -> None:
        """Load the networks now, so that the first live frame does not wait for them."""
        tiles = np.zeros((4, self.detector.tile_px, self.detector.tile_px, 3), np.uint8)
        self.detector.predict(tiles)
        self.segmenter.warm_up()
        for object_name in self.assessable_objects:
            self.detector.predict_mask(tiles[0], object_name)

    def analyze_frame(self, frame: Frame, grid: tuple[int, int]) -> FrameResult:
        filled_frame = fill_frame(frame, grid)
        probabilities = self.segmenter.segment_frame(filled_frame, grid)
        has_data = probabilities.any(axis=2) & compute_valid_tiles(frame, probabilities.shape[1::-1])
        scene = Scene(filled_frame, grid, probabilities, np.where(has_data, probabilities.argmax(axis=2), NO_DATA))
        is_assessed = np.zeros(has_data.shape, bool)
        detections: list[Detection] = []
        areas = np.bincount(scene.object_indices[has_data], minlength=probabilities.shape[2])
        indices = [index for index in map(self.detector.surface_objects.index, self.assessable_objects) if areas[index]]
        with ThreadPoolExecutor(self.thread_count, "object") as pool:
            indices_by_area = sorted(indices, key=lambda index: -areas[index])
            futures = {index: pool.submit(self._assess_object, scene, index) for index in indices_by_area}
        for index in indices:
            object_detections, is_object_assessed = futures[index].result()
            detections += object_detections
            is_assessed |= is_object_assessed
        small_image = scene.read_image(min(1, _VEGETATION_SIDE_PX / max(frame.size)))
        vegetation = cv2.resize(
            segment_vegetation(small_image).astype(np.float32), (4 * grid[0], 4 * grid[1]), interpolation=cv2.INTER_AREA
        )
        object_names = *self.detector.surface_objects, UNKNOWN
        result = FrameResult(frame, object_names, scene.object_indices, is_assessed & has_data, vegetation, detections)
        return result if frame.data_mask is None else clip_to_data(result, scene, frame.data_mask)

    def _assess_object(self, scene: Scene, object_index: int) -> tuple[list[Detection], np.ndarray]:
        """Return the detections of one object, and the part of the surface map that was assessed."""
        support = self.detector.get_damage_support(self.detector.surface_objects[object_index])
        detections: list[Detection] = []
        is_assessed = np.zeros(scene.object_indices.shape, bool)
        if self.rule or support.has_classifier or support.has_decoder:
            detections, is_assessed = self._find_learned_damage(scene, object_index)
        if support.has_anomaly_model and not self.rule:
            anomalies, is_searched = find_label_free_damage(self.detector, scene, object_index, detections)
            return detections + anomalies, is_assessed | is_searched
        return detections, is_assessed

    def _find_learned_damage(self, scene: Scene, object_index: int) -> tuple[list[Detection], np.ndarray]:
        name = self.detector.surface_objects[object_index]
        support = self.detector.get_damage_support(name)
        tile_side_px = self._get_tile_side_px(scene)
        surface_mask = scene.object_indices == object_index
        is_assessed = np.zeros_like(surface_mask)
        detections: list[Detection] = []
        is_dense = self.segmenter.is_dense
        if is_dense and get_surface_type(name) == "roof" and not (support.has_decoder or self.rule):
            detections, is_assessed, surface_mask = assess_buildings(self.detector, scene, object_index, tile_side_px)

        if tile_side_px:
            choice = choose_known_scale(self.detector, name, surface_mask, tile_side_px, bool(self.tiling.grid))
        elif is_dense or support.has_decoder:
            choice = search_scale(self.detector, scene, name, surface_mask)
        else:
            side_px = get_learned_side_px(self.detector, name)
            choice = WorkingScale(side_px / scene.grid_tile_px, side_px, surface_mask)
        if not (choice and choice.surface_mask.any()):
            return detections, is_assessed

        search_mask = self._extend_surface(scene, object_index, choice.surface_mask, choice.side_px / choice.scale)
        finder = SurfaceDamageFinder(self.detector, scene, name, search_mask, choice.scale, choice.side_px)
        find_damage = finder.find_with_decoder if support.has_decoder else finder.find_with_morphology
        return detections + find_damage(self.rule), is_assessed | choice.surface_mask

    def _get_tile_side_px(self, scene: Scene) -> float | None:
        """Return the side that a training image would have in the frame, if the options or the model determine it."""
        if self.tiling.grid:
            return scene.grid_tile_px
        metres_per_pixel = get_metres_per_pixel(scene.frame)
        return self.tiling.tile_m / metres_per_pixel if self.tiling.tile_m and metres_per_pixel else None

    def _extend_surface(
        self, scene: Scene, object_index: int, surface_mask: np.ndarray, tile_side_px: float
    ) -> np.ndarray:
        """Return where the object's damage may lie. Damage changes a surface's look, so may be segmented as another."""
        tile_side = tile_side_px / scene.map_pixel_px
        if self.segmenter.is_dense:
            is_plausible = scene.probabilities[..., object_index] > CONFIG.min_surface_probability
            radius = CONFIG.surface_margin_tiles * tile_side
        else:  # A tile has one label, so its object also covers parts of its neighbours.
            is_plausible = np.full(
                surface_mask.shape,
                self.detector.get_damage_support(self.detector.surface_objects[object_index]).has_decoder,
            )
            radius = tile_side / 2
        kernel = np.ones((2 * round(radius) + 1,) * 2, np.uint8)
        extended = surface_mask | (is_plausible & (cv2.dilate(surface_mask.astype(np.uint8), kernel) > 0))
        return fill_holes(extended, CONFIG.max_hole_tiles * tile_side**2) & (scene.object_indices != NO_DATA)
