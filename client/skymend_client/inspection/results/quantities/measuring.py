"""Measure defects from their stored outlines and thumbnails, so that a run, a review and an old inspection agree."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.imaging.images import read_resized_image
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.quantities.centre_lines import (
    describe_pattern,
    rasterize_outline,
    trace_centre_line,
)
from skymend_client.inspection.results.quantities.crack_width import measure_crack_width
from skymend_client.inspection.results.quantities.road_direction import RoadDirectionEstimator
from skymend_client.inspection.results.quantities.roof_damage import RUBBLE_CONFIG, compute_rubble_fraction
from skymend_client.inspection.results.quantities.severity import get_metres_per_unit
from skymend_client.inspection.results.record import Defect, Inspection, Measurement
from skymend_common.utils.errors import InputError


@dataclass(frozen=True)
class PatternConfig:
    """Tells the patterns of road damage apart. Chosen on drawn shapes, with `road-distress` in view."""

    max_blob_elongation: float = 3.0
    """An outline is a blob if its area is under this multiple of its largest inscribed circle's."""
    min_blob_diameter_px: float = 7
    """A smaller blob is a short piece of a crack."""
    min_patch_width_m: float = 0.3
    """A line that is this wide in the image is a strip of repair."""
    min_patch_rectangularity: float = 0.88
    """A repair is cut square, so it fills its bounding rectangle. An ellipse fills 79%."""
    max_pothole_area_m2: float = 2.5
    smoothing_widths: float = 1.5
    """Directions are measured after smoothing by this many widths of the mask."""
    min_network_complexity: float = 2.3
    """Alligator cracks are this many times longer than the diameter of their area."""
    min_looped_complexity: float = 1.8
    """The same if they enclose `min_network_loops` pieces."""
    min_network_loops: int = 2
    max_network_alignment: float = 0.4
    """Cracks that enclose nothing and mostly run one way are a single crack with branches."""
    envelope_radius_widths: float = 8.0
    """A network's area is its outline, closed with this radius or with `envelope_radius_m` if that is larger."""
    envelope_radius_m: float = 0.3


PATTERN_CONFIG = PatternConfig()


def measure_defects(directory: Path, inspection: Inspection) -> list[Defect]:
    """Return the defects of `inspection`, each with a measurement of its current mask and object."""
    directions = RoadDirectionEstimator(directory, inspection)
    return [
        defect if is_measured(defect) else _measure_defect(directory, defect, directions)
        for defect in inspection.defects
    ]


def is_measured(defect: Defect) -> bool:
    measurement = defect.measurement
    return measurement is not None and (measurement.mask, measurement.object) == (defect.mask, defect.object)


def _measure_defect(directory: Path, defect: Defect, directions: RoadDirectionEstimator) -> Defect:
    values: dict[str, Any] = {"pattern": "area"}
    surface_type = get_surface_type(defect.object)
    if defect.outlined and surface_type == "road":
        values = _measure_road_damage(directory, defect)
        if "centre_line" in values:
            values["road_direction_deg"] = directions.estimate_direction_deg(defect)
    elif defect.outlined and defect.whole_building and surface_type == "roof":
        values = _measure_building(directory, defect)
    measurement = Measurement(mask=defect.mask, object=defect.object, **values)
    is_other_object = defect.measurement and defect.measurement.object != defect.object
    return defect.model_copy(
        update={"measurement": measurement, "learned_type": None if is_other_object else defect.learned_type}
    )


def _measure_building(directory: Path, defect: Defect) -> dict[str, Any]:
    gray = _read_gray(directory, defect, defect.picture.path)
    mask = _read_gray(directory, defect, defect.mask)
    rubble_fraction = 0.0 if gray is None or mask is None else compute_rubble_fraction(gray, mask > 127)
    if defect.mask_reviewed:  # The outline is now the damage. The plan calls it a collapse only if it is extensive.
        return {"pattern": "collapse" if rubble_fraction >= RUBBLE_CONFIG.min_collapse_fraction else "area"}
    if rubble_fraction >= RUBBLE_CONFIG.min_collapse_fraction:
        return {"pattern": "collapse"}
    fraction = min(1.0, max(rubble_fraction - RUBBLE_CONFIG.baseline_fraction, defect.damage_ratio, 0.01))
    return {"pattern": "area", "affected_area": fraction * defect.outline.area}


def _measure_road_damage(directory: Path, defect: Defect) -> dict[str, Any]:
    config = PATTERN_CONFIG
    outline = defect.outline
    to_plane = np.reshape(defect.picture.to_plane, (3, 3))
    outline_px = homography.transform_geometry(np.linalg.inv(to_plane), outline)
    if not 0 < outline_px.area < math.inf:
        return {"pattern": "area"}
    pixel_size = math.sqrt(outline.area / outline_px.area)
    metres_per_unit = get_metres_per_unit(defect.located)
    centre_line_px, radius_px = trace_centre_line(outline_px, is_predicted=not defect.mask_reviewed)
    is_blob = outline_px.area < config.max_blob_elongation * math.pi * radius_px**2
    if centre_line_px.is_empty or (is_blob and 2 * radius_px >= config.min_blob_diameter_px):
        is_patch = outline.area > config.min_patch_rectangularity * outline.oriented_envelope.area
        is_patch |= outline.area * metres_per_unit**2 > config.max_pothole_area_m2
        return {"pattern": "patch" if is_patch else "hole"}

    mask_width_px = min(outline_px.area / centre_line_px.length, 2 * radius_px)
    gray = _read_gray(directory, defect, defect.picture.path)
    width_px, min_width_px = (None, 0.0) if gray is None else measure_crack_width(gray, centre_line_px, mask_width_px)
    if width_px and width_px * pixel_size * metres_per_unit > config.min_patch_width_m:
        return {"pattern": "patch"}
    centre_line = homography.transform_geometry(to_plane, centre_line_px)
    mask_width = max(mask_width_px, 2) * pixel_size
    pattern = describe_pattern(centre_line, config.smoothing_widths * mask_width)
    complexity = pattern.length / pattern.diameter
    is_looped = pattern.loop_count >= config.min_network_loops
    is_network = is_looped and complexity > config.min_looped_complexity
    is_network |= complexity > config.min_network_complexity and pattern.alignment < config.max_network_alignment
    envelope_radius = max(config.envelope_radius_widths * mask_width, config.envelope_radius_m / metres_per_unit)
    return {
        "pattern": "network" if is_network else "line",
        "centre_line": centre_line,
        "width": width_px and width_px * pixel_size,
        "min_width": max(0.0, min_width_px * pixel_size),
        "affected_area": _compute_envelope_area(outline, envelope_radius) if is_network else None,
        "branch_fraction": max(0.0, 1 - 1 / max(complexity, 1)),
        "loop_count": pattern.loop_count,
        "direction_deg": pattern.direction_deg,
    }


def _compute_envelope_area(outline: shapely.Geometry, radius: float) -> float:
    """Return the area of the morphological closing of `outline` by a disc of `radius`."""
    pixel_size = max(radius / 12, math.sqrt(outline.envelope.area) / 1000)
    radius_px = radius / pixel_size
    mask = np.pad(rasterize_outline(outline, pixel_size, min_coverage=0)[0], math.ceil(radius_px))
    is_near = cv2.distanceTransform(1 - mask, cv2.DIST_L2, 5) <= radius_px
    is_enclosed = cv2.distanceTransform(is_near.view(np.uint8), cv2.DIST_L2, 5) > radius_px + 0.5
    return max(outline.area, np.count_nonzero(is_enclosed) * pixel_size**2)


def _read_gray(directory: Path, defect: Defect, path: str) -> np.ndarray | None:
    """Return the image at `path` at the thumbnail's size. A list must open without its images, so it may be None."""
    try:
        return read_resized_image(directory / path, defect.picture.size, grayscale=True)
    except (InputError, OSError):
        return None
