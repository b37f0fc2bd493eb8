"""Choose the scale at which to assess a surface: from the ground sample distance, or else by a search."""

import math
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from skymend_client.imaging.crops import extract_crops
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.detector import DamageSupport
from skymend_client.inspection.analysis.config import SCENE_CONFIG as CONFIG
from skymend_client.inspection.analysis.scene import (
    Scene,
    SceneDetector,
    fill_holes,
    get_learned_side_px,
    get_metres_per_pixel,
)

_MAX_IGNORED_HOLE_MAP_PX = 64


@dataclass(frozen=True, eq=False)
class WorkingScale:
    scale: float
    """The factor by which the frame is resized."""
    side_px: float
    """The side of a training image in the resized frame."""
    surface_mask: np.ndarray
    """The part of the surface that can be assessed at this scale."""


def choose_known_scale(
    detector: SceneDetector, name: str, surface_mask: np.ndarray, tile_side_px: float, is_forced: bool
) -> WorkingScale | None:
    """Return the scale for a training image that spans `tile_side_px`, or None if too coarse and not `is_forced`.

    A decoder works at the resolution of its training images, and morphology at that of the classifier's.
    """
    support = detector.get_damage_support(name)
    side_px = support.mask_side_px or get_learned_side_px(detector, name)
    if side_px / tile_side_px > CONFIG.max_upscaling and not is_forced:
        return None
    return _limit_crack_scale(support, WorkingScale(side_px / tile_side_px, side_px, surface_mask))


def search_scale(detector: SceneDetector, scene: Scene, name: str, surface_mask: np.ndarray) -> WorkingScale | None:
    """Return the scale at which the surface looks most like its training images. Near duplicates of a frame keep it.

    Training images are filled by their object, so a surface that is much narrower than one is seen too coarsely.
    """
    support = detector.get_damage_support(name)
    side_px = get_learned_side_px(detector, name)
    metres_per_pixel = get_metres_per_pixel(scene.frame) or 0
    min_scale = side_px * metres_per_pixel / CONFIG.max_road_crop_m if get_surface_type(name) == "road" else 0
    filled = fill_holes(surface_mask, _MAX_IGNORED_HOLE_MAP_PX).astype(np.uint8)
    half_widths = cv2.distanceTransform(filled, cv2.DIST_C, 3)
    min_width_px = CONFIG.min_cracked_width_px if support.is_crack_decoder else CONFIG.min_surface_width * side_px
    min_half_width = min(min_width_px, *scene.frame.size) / 2 / scene.map_pixel_px
    widths = half_widths / min_half_width
    if min_scale > 1 or widths.max() < 1:
        return None
    kernel = np.ones((2 * math.ceil(2 * min_half_width) + 1,) * 2, np.uint8)
    wide_mask = surface_mask & (cv2.dilate((widths >= 1).astype(np.uint8), kernel) > 0)

    search = partial(_find_familiar_scale, detector, scene, name, widths, min_scale)
    scale = scene.frame.compute_once(("scale", name), np.divide(scene.frame.size, 2), max(scene.frame.size), search)
    if scale is None and support.is_crack_decoder and wide_mask.mean() >= CONFIG.close_view_fraction:
        scale = 1
    return None if scale is None else _limit_crack_scale(support, WorkingScale(scale, side_px, wide_mask))


def _find_familiar_scale(
    detector: SceneDetector, scene: Scene, name: str, widths: np.ndarray, min_scale: float
) -> float | None:
    """Return the scale whose crops have the lowest novelty, or None if they are out-of-distribution at all scales.

    `widths` holds the surface's width at each pixel of the map, relative to the least that can be assessed.
    """
    support = detector.get_damage_support(name)
    side_px = support.crop_side_px or support.mask_side_px or detector.tile_px
    min_side_px = CONFIG.min_reduced_crack_side_px if support.is_crack_decoder else 3 * side_px
    min_scale = min(1, max(min_scale, min_side_px / max(scene.frame.size)))
    map_to_frame = np.divide(scene.frame.size, widths.shape[::-1])
    quantiles = (np.arange(CONFIG.search_crop_count) + 0.5) / CONFIG.search_crop_count
    costs = {}
    for scale in CONFIG.search_scales:
        points = np.argwhere(widths * scale >= 1)[:, ::-1]
        if scale < min_scale or not len(points):
            break
        centres = (points[(quantiles * len(points)).astype(int)] + 0.5) * map_to_frame * scale
        crops = extract_crops(scene.read_image(scale), centres, side_px, detector.tile_px)
        assessment = detector.assess_crops(crops, name)
        is_familiar = assessment.novelty <= CONFIG.max_surface_novelty
        if (is_familiar & (assessment.leverage <= CONFIG.max_surface_leverage)).mean() >= 0.5:
            penalties = np.where(assessment.is_object, 1, CONFIG.mismatch_penalty)
            costs[scale] = np.median(assessment.novelty * penalties) * scale**-CONFIG.downscaling_penalty
    return min(costs, key=costs.__getitem__, default=None)


def _limit_crack_scale(support: DamageSupport, choice: WorkingScale) -> WorkingScale:
    """A crack decoder's training covers reduced images, so enlarging them would add only cost."""
    if not support.is_crack_decoder:
        return choice
    side_px = min(choice.side_px / max(choice.scale, 1), CONFIG.max_crack_tile_px)
    return WorkingScale(min(choice.scale, 1), side_px, choice.surface_mask)
