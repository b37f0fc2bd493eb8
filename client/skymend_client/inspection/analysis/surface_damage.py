"""Find the damage inside one object's surface: with its decoder, or with its classifier and morphology."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import cv2
import numpy as np

from skymend_client.imaging.components import Window, group_components
from skymend_client.imaging.crops import compute_max_tile_fraction, extract_crops
from skymend_client.imaging.grades import RatioRule
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.analysis.config import SURFACE_DAMAGE_CONFIG as CONFIG
from skymend_client.inspection.analysis.crack_distractors import find_foliage, is_straight_boundary
from skymend_client.inspection.analysis.scene import Detection, Scene, SceneDetector, resize_mask
from skymend_common.model.fbls import sigmoid

_BLOCK_PX = 32
_OUTSIDE_LOGIT = -20
_MAX_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class SurfaceDamageFinder:
    """Works on the frame resized by `scale`, in which a training image of `object_name` has the side `crop_side_px`."""

    detector: SceneDetector
    scene: Scene
    object_name: str
    surface_mask: np.ndarray
    """On the scene's surface map."""
    scale: float
    crop_side_px: float

    def find_with_decoder(self, rule: RatioRule | None) -> list[Detection]:
        """Segment the whole surface. The `rule`, or else the decoder and the classifier together, accept each part."""
        logits = np.full(self._image.shape[:2], _OUTSIDE_LOGIT, np.float32)
        support = self.detector.get_damage_support(self.object_name)
        for window in _cover_with_windows(self._full_surface_mask):
            padded = tuple(slice(max(0, part.start - _BLOCK_PX), part.stop + _BLOCK_PX) for part in window)
            inner = tuple(
                slice(part.start - outer.start, part.stop - outer.start)
                for part, outer in zip(window, padded, strict=True)
            )
            logits[window] = self.detector.compute_damage_logits(self._image[padded], self.object_name)[inner]
            if support.is_crack_decoder:
                self._suppress_distractors(logits[window], window)
        logits[~self._full_surface_mask] = _OUTSIDE_LOGIT
        damage_mask = self.detector.extract_damage_mask(logits, self.object_name) & self._full_surface_mask
        if rule:
            return self._apply_rule(damage_mask, rule, CONFIG.decoder_merge_fraction)
        detections = []
        for mask, window in self._group_components(damage_mask, CONFIG.decoder_merge_fraction):
            score_component = self._score_crack if support.is_crack_decoder else self._score_patch
            if (evidence := score_component(logits[window][mask], mask, window)) > 0:
                detections.append(self._build_detection(mask, window, float(sigmoid(np.asarray(evidence)))))
        return detections

    def find_with_morphology(self, rule: RatioRule | None) -> list[Detection]:
        """Segment the tiles that the classifier calls damaged, or with a `rule` every tile of the surface."""
        windows = [window for window in self._list_tiles() if self._full_surface_mask[window].mean() > 0.3]
        logits = np.ones(len(windows))
        for start in range(0, 0 if rule else len(windows), _MAX_BATCH_SIZE):
            batch = windows[start : start + _MAX_BATCH_SIZE]
            centres = np.array([[(part.start + part.stop) / 2 for part in window[::-1]] for window in batch])
            logits[start : start + len(batch)] = self._classify_crops(centres)
        damage_mask = np.zeros(self._image.shape[:2], bool)
        confidences = np.zeros(damage_mask.shape, np.float16)
        detections = []
        for window, logit in zip(windows, logits, strict=True):
            if logit <= 0:
                continue
            confidences[window] = confidence = float(sigmoid(np.asarray(logit)))
            surface_mask = self._full_surface_mask[window]
            damage_mask[window] = self.detector.predict_mask(self._image[window], self.object_name) & surface_mask
            if not rule and damage_mask[window].mean() < CONFIG.min_area_fraction:
                tile = self._build_detection(surface_mask, window, confidence)
                empty_mask = np.zeros_like(surface_mask)
                detections.append(replace(tile, mask=empty_mask, damage_ratio=0.0, has_mask=False, is_truncated=False))
        if rule:
            return self._apply_rule(damage_mask, rule, CONFIG.morphology_merge_fraction)
        return detections + [
            self._build_detection(mask, window, float(confidences[window][mask].max()))
            for mask, window in self._group_components(damage_mask, CONFIG.morphology_merge_fraction)
        ]

    @cached_property
    def _image(self) -> np.ndarray:
        return self.scene.read_image(self.scale)

    @cached_property
    def _full_surface_mask(self) -> np.ndarray:
        return resize_mask(self.surface_mask, self._image.shape[1::-1])

    def _list_tiles(self) -> list[Window]:
        """Return tiles of about `crop_side_px` that partition the image."""
        row_edges, column_edges = (
            np.linspace(0, side, max(1, round(side / self.crop_side_px)) + 1).round().astype(int).tolist()
            for side in self._image.shape[:2]
        )
        return [
            (rows, columns)
            for rows in map(slice, row_edges, row_edges[1:])
            for columns in map(slice, column_edges, column_edges[1:])
        ]

    def _apply_rule(self, damage_mask: np.ndarray, rule: RatioRule, merge_fraction: float) -> list[Detection]:
        """Return the components of `damage_mask` that touch a tile whose damage ratio `rule` calls damaged."""
        is_damaged = np.zeros_like(damage_mask)
        for window in self._list_tiles():
            is_damaged[window] = rule.damaged(self.object_name, float(damage_mask[window].mean()))
        return [
            self._build_detection(mask, window, 0.5)
            for mask, window in self._group_components(damage_mask, merge_fraction)
            if is_damaged[window][mask].any()
        ]

    def _suppress_distractors(self, logits: np.ndarray, window: Window) -> None:
        """Lower the crack `logits` of `window` in place, under foliage and where the surface is uncertain.

        This precedes grouping, so that a kerb or a twig neither joins the cracks beside it nor discredits them.
        """
        if get_surface_type(self.object_name) == "road":
            logits[find_foliage(self._image[window])] = _OUTSIDE_LOGIT
        if self.detector.has_surface_head:
            logits -= self._surface_penalties[window]

    @cached_property
    def _surface_penalties(self) -> np.ndarray:
        probabilities = self._surface_probabilities.clip(0.01, 0.99)
        surface_logits = np.log(probabilities / (1 - probabilities))
        # An unfamiliar pavement is uncertain everywhere, so only the parts that are less certain than the rest count.
        typical_logit = float(np.median(surface_logits[self.surface_mask])) - CONFIG.crack_surface_tolerance
        deficits = np.maximum(0, min(CONFIG.certain_crack_surface_logit, typical_logit) - surface_logits)
        return cv2.resize(np.float32(CONFIG.crack_surface_weight) * deficits, self._image.shape[1::-1])

    @cached_property
    def _surface_probabilities(self) -> np.ndarray:
        object_index = self.detector.surface_objects.index(self.object_name)
        return np.ascontiguousarray(self.scene.probabilities[..., object_index])

    def _score_crack(self, logits: np.ndarray, mask: np.ndarray, window: Window) -> float:
        """Return the evidence for a crack. Its decoder is more reliable on other sites than the classifier."""
        if is_straight_boundary(self._image, np.argwhere(mask) + np.array([window[0].start, window[1].start])):
            return -math.inf
        return float(logits.clip(min=0).mean())

    def _score_patch(self, logits: np.ndarray, mask: np.ndarray, window: Window) -> float:
        """Return the evidence for damage other than a crack, from its `logits`, surface, area and classification."""
        surface_deficit = max(0, CONFIG.certain_surface_logit - self._compute_surface_logit(mask, window))
        evidence = float(logits.mean()) - CONFIG.surface_logit_weight * surface_deficit
        evidence += math.log(mask.sum() / self.crop_side_px**2 / CONFIG.neutral_area)
        if self.detector.get_damage_support(self.object_name).has_classifier:
            evidence += CONFIG.classifier_logit_weight * self._classify_component(mask, window)
        return evidence

    def _classify_crops(self, centres: np.ndarray) -> np.ndarray:
        crops = extract_crops(self._image, centres, self.crop_side_px, self.detector.tile_px)
        return self.detector.assess_crops(crops, self.object_name).damage_logits

    def _compute_surface_logit(self, mask: np.ndarray, window: Window) -> float:
        """Return the log odds that the ground along `mask` is this object. They are low at the surface's edge."""
        if not self.detector.has_surface_head:
            return math.inf
        probabilities = self._surface_probabilities
        points = np.argwhere(mask) + np.array([window[0].start, window[1].start])
        rows, columns = (points * np.divide(probabilities.shape, self._image.shape[:2])).astype(int).T
        # Damage itself lowers the probability, so the best value within the size of the damage counts.
        half_width = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_C, 3).max()
        radius = int(2 * half_width / self.scale / self.scene.map_pixel_px)
        nearby = cv2.dilate(probabilities, np.ones((2 * radius + 1,) * 2, np.uint8))
        probability = np.clip(nearby[rows, columns].mean(), 0.01, 0.99)
        return math.log(probability / (1 - probability))

    def _classify_component(self, mask: np.ndarray, window: Window) -> float:
        """Return the greatest damage logit of a few crops that are centred on points spread over `mask`."""
        points = np.argwhere(mask)[:, ::-1] + (window[1].start, window[0].start)
        crop_count = min(CONFIG.max_crops_per_component, math.ceil(max(mask.shape) / self.crop_side_px))
        ordered = points[np.argsort(points[:, int(mask.shape[0] > mask.shape[1])], kind="stable")]
        centres = ordered[((np.arange(crop_count) + 0.5) / crop_count * len(points)).astype(int)]
        logits = self.scene.frame.compute_once(
            ("damage", self.object_name, crop_count),
            centres.mean(axis=0) / self.scale,
            self.crop_side_px / self.scale,
            partial(self._classify_crops, centres),
        )
        return float(logits.max())

    def _group_components(self, damage_mask: np.ndarray, merge_fraction: float) -> Iterator[tuple[np.ndarray, Window]]:
        """Yield the mask and the window of each group of components that are within `merge_fraction` of a crop."""
        side_px = self.crop_side_px
        return group_components(damage_mask, merge_fraction * side_px, CONFIG.min_area_fraction * side_px**2)

    def _build_detection(self, mask: np.ndarray, window: Window, confidence: float) -> Detection:
        ratio = compute_max_tile_fraction(mask, (self.crop_side_px, self.crop_side_px))
        corner = window[1].start, window[0].start
        return self.scene.build_detection(self.object_name, confidence, ratio, mask, corner, self._image.shape[1::-1])


def _cover_with_windows(mask: np.ndarray) -> Iterator[Window]:
    """Yield disjoint windows of blocks that cover `mask`. One is split while that saves area, margins included."""
    bands = np.array([mask[top : top + _BLOCK_PX].any(axis=0) for top in range(0, len(mask), _BLOCK_PX)])
    blocks = np.logical_or.reduceat(bands, np.arange(0, mask.shape[1], _BLOCK_PX), axis=1)
    pending = [np.argwhere(blocks)] if blocks.any() else []
    while pending:
        points = pending.pop()
        best_cost = _compute_prefix_costs(points)[-1]
        best_parts = None
        for axis in (0, 1):
            ordered = points[np.argsort(points[:, axis], kind="stable")]
            cuts = np.flatnonzero(np.diff(ordered[:, axis])) + 1
            costs = _compute_prefix_costs(ordered)[cuts - 1] + _compute_prefix_costs(ordered[::-1])[-cuts - 1]
            if len(cuts) and costs.min() < best_cost:
                best_cost = costs.min()
                best_parts = np.split(ordered, [cuts[costs.argmin()]])
        if best_parts:
            pending += best_parts
        else:
            top, left = (points.min(axis=0) * _BLOCK_PX).tolist()
            bottom, right = np.minimum((points.max(axis=0) + 1) * _BLOCK_PX, mask.shape).tolist()
            yield slice(top, bottom), slice(left, right)


def _compute_prefix_costs(points: np.ndarray) -> np.ndarray:
    """Return, for each prefix of the [n, 2] block indices `points`, its bounding window's area with margins."""
    return (np.maximum.accumulate(points) - np.minimum.accumulate(points) + 3).prod(axis=1)
