"""Separate a frame's roofs into buildings, and classify each one on crops that are centred on it."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from skymend_client.imaging.crops import extract_crops
from skymend_client.inspection.analysis.config import BUILDING_CONFIG as CONFIG
from skymend_client.inspection.analysis.scene import (
    Detection,
    Scene,
    SceneDetector,
    fill_holes,
    get_learned_side_px,
    get_metres_per_pixel,
    resize_mask,
)
from skymend_common.model.fbls import sigmoid


def separate_buildings(roof_mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the mask and the top left corner (x, y) of each building in `roof_mask`.

    A connected component is split where it narrows to less than `neck_fraction` of its greatest width.
    """
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(roof_mask.astype(np.uint8), connectivity=4)
    for label in range(1, count):
        left, top, width, height, area = statistics[label]
        window = np.s_[top : top + height, left : left + width]
        if area < CONFIG.min_area_map_px:
            continue
        component = fill_holes(labels[window] == label, area / 2)
        distances = cv2.distanceTransform(np.pad(component, 1).astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
        _, cores = cv2.connectedComponents((distances > CONFIG.neck_fraction * distances.max()).astype(np.uint8))
        wide_cores = cores[distances >= CONFIG.min_part_width_fraction * distances.max()]
        is_outside_core = np.isin(cores, wide_cores, invert=True).astype(np.uint8)
        _, nearest_cores = cv2.distanceTransformWithLabels(is_outside_core, cv2.DIST_L2, 5)
        for core in np.unique(nearest_cores[component]):
            part = component & (nearest_cores == core)
            if np.count_nonzero(part) >= CONFIG.min_area_map_px:
                x, y, part_width, part_height = cv2.boundingRect(part.astype(np.uint8))
                yield part[y : y + part_height, x : x + part_width], np.array([left + x, top + y])


def select_confident_roofs(roof_mask: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the part of `roof_mask` whose `probabilities` are near the peak of a confident connected component.

    Bare soil resembles rubble, but has no confident peak. The fringe of a roof is its yard, which joins it to others.
    """
    count, labels = cv2.connectedComponents(roof_mask.astype(np.uint8), connectivity=4)
    peaks = np.zeros(count, np.float32)
    np.maximum.at(peaks, labels[roof_mask], probabilities[roof_mask])
    peaks = peaks[labels.astype(np.intp)]
    return (peaks >= CONFIG.min_peak_probability) & (probabilities >= CONFIG.min_peak_fraction * peaks)


def assess_buildings(
    detector: SceneDetector, scene: Scene, object_index: int, tile_side_px: float | None
) -> tuple[list[Detection], np.ndarray, np.ndarray]:
    """Classify each building of the object `object_index`.

    `tile_side_px` is the side of a training image in the frame's pixels, if that is known. Otherwise a crop's scale
    follows from its building's size. Return one detection per classified building, the mask of those buildings, and
    the mask of the buildings that are too large for one crop.
    """
    name = detector.surface_objects[object_index]
    learned_side_px = get_learned_side_px(detector, name)
    map_to_frame = np.divide(scene.frame.size, scene.object_indices.shape[::-1])
    metres_per_pixel = get_metres_per_pixel(scene.frame)
    is_assessed = np.zeros(scene.object_indices.shape, bool)
    is_oversized = np.zeros_like(is_assessed)
    detections: list[Detection] = []
    if scene.frame.is_near_duplicate and not tile_side_px:
        return detections, is_assessed, is_oversized
    probabilities = scene.probabilities[..., object_index]
    roof_mask = select_confident_roofs(scene.object_indices == object_index, probabilities)
    for mask, corner in separate_buildings(roof_mask):
        window = np.s_[corner[1] : corner[1] + mask.shape[0], corner[0] : corner[0] + mask.shape[1]]
        side_px = np.count_nonzero(mask) ** 0.5 * scene.map_pixel_px
        if tile_side_px and side_px > CONFIG.max_side_tiles * tile_side_px:
            is_oversized[window] |= mask
            continue
        if scene.frame.is_near_duplicate:  # It adds nothing to a building's best views.
            continue
        crop_sides_px = tile_side_px * np.ones(1) if tile_side_px else side_px * np.array(CONFIG.crop_side_ratios)
        side_m = side_px * metres_per_pixel if metres_per_pixel else None
        if (
            crop_sides_px.max() < CONFIG.min_resolution_ratio * learned_side_px
            or (side_m and not CONFIG.side_range_m[0] <= side_m <= CONFIG.side_range_m[1])
            or _compute_solidity(mask) < CONFIG.min_solidity
            or probabilities[window][mask].max() < CONFIG.min_peak_probability
        ):
            continue
        if scene.frame.time_s is not None:  # In video, the building's other views take the place of the other crops.
            crop_sides_px = np.median(crop_sides_px, keepdims=True)
        # A power of two, so that few sizes of the frame are decoded.
        scale = min(1, 2 ** np.ceil(np.log2(learned_side_px / crop_sides_px.min())))
        image = scene.read_image(scale)
        centre = (np.argwhere(mask).mean(axis=0)[::-1] + 0.5 + corner) * map_to_frame * scale
        crops = np.concatenate(
            [
                _limit_resolution(image, centre, crop_side_px * scale, learned_side_px, detector.tile_px)
                for crop_side_px in crop_sides_px
            ]
        )
        assessment = detector.assess_crops(crops, name)
        is_recognized = assessment.is_object & (assessment.novelty < CONFIG.max_novelty)
        is_recognized &= assessment.leverage < CONFIG.max_leverage
        if is_recognized.mean() < CONFIG.min_recognized_fraction:
            continue
        probability = float(sigmoid(assessment.damage_logits[is_recognized].mean() - CONFIG.damage_logit_offset))
        box = np.round(np.array([corner, corner + mask.shape[::-1]]) * map_to_frame * scale).astype(int)
        (left, top), (right, bottom) = box.tolist()
        outline_mask = resize_mask(mask, (max(1, right - left), max(1, bottom - top)))
        ratio = 0.0
        if probability > 0.5:
            damage_mask = detector.predict_mask(image[top:bottom, left:right], name)
            ratio = float(damage_mask[outline_mask].mean())
        detection = scene.build_detection(name, probability, ratio, outline_mask, (left, top), image.shape[1::-1])
        # Without its whole outline, a heap of rocks or soil at the frame's edge passes for a collapsed building.
        if detection.is_truncated and probabilities[window][mask].mean() < CONFIG.min_truncated_probability:
            continue
        is_assessed[window] |= mask
        detections.append(replace(detection, is_building=True))
    # The fringes belong to their buildings.
    kernel = np.ones((CONFIG.fringe_map_px * 2 + 1,) * 2, np.uint8)
    is_assessed, is_oversized = (
        (cv2.dilate(mask.astype(np.uint8), kernel) > 0) & (scene.object_indices == object_index)
        for mask in (is_assessed, is_oversized)
    )
    return detections, is_assessed, is_oversized


def _compute_solidity(mask: np.ndarray) -> float:
    points = np.argwhere(mask).astype(np.int32)
    return len(points) / max(cv2.contourArea(cv2.convexHull(points)), 1)


def _limit_resolution(
    image: np.ndarray, centre: np.ndarray, side_px: float, learned_side_px: float, tile_px: int
) -> np.ndarray:
    """Return a crop [1, tile_px, tile_px, 3] with the detail of the training images. More would read as rubble."""
    reduced_px = round(min(side_px, learned_side_px, tile_px))
    reduced = extract_crops(image, centre[None], side_px, reduced_px)[0]
    return extract_crops(reduced, np.zeros((1, 2)), reduced_px, tile_px)
