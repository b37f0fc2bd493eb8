"""Estimate the road's direction at a defect, from the road's shape and from the straight lines on it.

Kerbs, markings and wheel tracks run along a road, so they dominate the angular power spectrum of an overview frame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.imaging.images import read_image
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Defect, ImageRecord, Inspection
from skymend_common.utils.errors import InputError

_WINDOW_PX = 128
_ANGLES = np.radians(np.arange(0, 180, 2))
_CACHED_VIEW_COUNT = 16


@dataclass(frozen=True)
class RoadDirectionConfig:
    """Chosen on `road-distress`, upright and rotated, and on `survey`."""

    window_m: float = 40.0
    """The side of the ground that is analysed around a defect, unless the frame is smaller."""
    shape_weight: float = 6.0
    """The log power that is worth a line which lies on the road throughout, against one that lies off it."""
    max_gradient_ratio: float = 6.0
    """Gradients saturate at this multiple of their median, so that a long, faint line outweighs a short, bright one."""
    heading_weight: float = 0.5
    """The log power added along the frame's vertical axis, since a drone usually follows the road that it surveys."""


ROAD_DIRECTION_CONFIG = RoadDirectionConfig()


class RoadDirectionEstimator:
    """Reads the overview frames and the coverage of `inspection` from `directory`, when they are first needed."""

    def __init__(self, directory: Path, inspection: Inspection) -> None:
        self._directory = directory
        self._inspection = inspection
        self._read_view = lru_cache(_CACHED_VIEW_COUNT)(self._read_gray)

    def estimate_direction_deg(self, defect: Defect) -> float | None:
        """Return the direction on the plane of `defect`, from 0 to 180, or None if no image of it can be read."""
        centre = shapely.get_coordinates(defect.outline.centroid)[0]
        for view in filter(None, (self._find_view(defect, centre), defect.picture)):
            if (gray := self._read_view(view)) is not None:
                return self._estimate_in_view(view, gray, defect, centre)
        return None

    def _estimate_in_view(self, view: ImageRecord, gray: np.ndarray, defect: Defect, centre: np.ndarray) -> float:
        config = ROAD_DIRECTION_CONFIG
        to_plane = np.reshape(view.to_plane, (3, 3)) @ homography.make_scaling(*np.divide(view.size, gray.shape[::-1]))
        size = np.array(gray.shape[::-1])
        centre_px = homography.transform_points(np.linalg.inv(to_plane), centre[None])[0].clip(0, size)
        origin, *axes = homography.transform_points(to_plane, centre_px + np.array([[0, 0], [1, 0], [0, 1]]))
        across, up = axes - origin
        pixel_size = math.sqrt(abs(across[0] * up[1] - across[1] * up[0]))
        side = min(size.max() * pixel_size, config.window_m if defect.located else math.inf)
        margin_px = np.minimum(side / pixel_size, size) / 2
        window_centre = homography.transform_points(to_plane, centre_px.clip(margin_px, size - margin_px)[None])[0]
        to_window = homography.make_scaling(_WINDOW_PX / side, _WINDOW_PX / side)
        to_window = to_window @ homography.make_translation(*(side / 2 - window_centre))

        blurred = cv2.blur(gray, (2 * round(side / pixel_size / _WINDOW_PX / 2) + 1,) * 2)
        window = homography.warp_image(np.asarray(blurred, np.uint8), to_window @ to_plane, (_WINDOW_PX,) * 2)
        is_usable = (window > 0).view(np.uint8)
        for outline in self._list_outlines(defect, shapely.box(*window_centre - side / 2, *window_centre + side / 2)):
            rings = shapely.get_exterior_ring(shapely.get_parts(homography.transform_geometry(to_window, outline)))
            cv2.polylines(is_usable, [shapely.get_coordinates(ring).astype(np.int32) for ring in rings], True, (0,))
        scores = _compute_log_power(window, cv2.erode(is_usable, np.ones((5, 5), np.uint8)))
        scores += config.shape_weight * self._compute_road_fractions(defect, centre, side / 2)
        scores += config.heading_weight * np.cos(_ANGLES - math.atan2(up[1], up[0])) ** 2
        return round(math.degrees(_ANGLES[scores.argmax()]), 1)

    def _compute_road_fractions(self, defect: Defect, centre: np.ndarray, radius: float) -> np.ndarray:
        """Return, for each angle, the fraction of road along a band through `centre`. Unseen ground is ignored."""
        coverage = self._coverage
        if not coverage or coverage.is_georeferenced != defect.located:
            return np.zeros(len(_ANGLES))
        directions = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
        points = centre + np.linspace(-radius, radius, 32)[:, None, None] * directions
        rows = coverage.find_cells(np.floor(points / coverage.cell_size).reshape(-1, 2)).reshape(points.shape[:2])
        is_road_object = np.array([get_surface_type(name) == "road" for name in coverage.object_names.tolist()])
        is_off_road = (rows >= 0) & ~is_road_object[coverage.object_indices[rows]]
        fractions = 1 - is_off_road.sum(axis=0) / np.maximum(1, (rows >= 0).sum(axis=0))
        return _smooth_circularly(fractions, 3)

    def _find_view(self, defect: Defect, centre: np.ndarray) -> ImageRecord | None:
        """Return the overview frame that contains `centre`, nearest to its own centre."""
        views = self._inspection.views
        indices = self._view_tree.query(shapely.points(centre), "within")
        return min(
            (views[index] for index in indices if views[index].located == defect.located),
            key=lambda view: math.dist(
                homography.transform_points(view.to_plane, [np.divide(view.size, 2)])[0], centre
            ),
            default=None,
        )

    def _list_outlines(self, defect: Defect, box: shapely.Polygon) -> Sequence[shapely.Geometry]:
        """Return the outlines in `box`. A crack is a straight line too, and must not vote for its own direction."""
        return [defect.outline, *self._outline_tree.geometries[self._outline_tree.query(box)[:50]]]

    def _read_gray(self, view: ImageRecord) -> np.ndarray | None:
        try:
            return read_image(self._directory / view.path, 3 * _WINDOW_PX, grayscale=True).clip(1)
        except (InputError, OSError):
            return None

    @cached_property
    def _view_tree(self) -> shapely.STRtree:
        return shapely.STRtree(
            [
                shapely.multipoints(
                    homography.transform_points(view.to_plane, homography.get_corners(view.size))
                ).convex_hull
                for view in self._inspection.views
            ]
        )

    @cached_property
    def _outline_tree(self) -> shapely.STRtree:
        return shapely.STRtree([defect.outline for defect in self._inspection.defects])

    @cached_property
    def _coverage(self) -> Coverage | None:
        try:
            coverage = Coverage.load(self._directory, self._inspection)
        except InputError:
            return None
        return coverage if coverage and len(coverage.cell_indices) else None


def _compute_log_power(window: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each angle, the log power of the lines of `window` that run in that direction."""
    image = cv2.GaussianBlur(np.log(window + np.float32(10)), (0, 0), 0.8)
    gradients = cv2.Scharr(image, cv2.CV_32F, 1, 0) + 1j * cv2.Scharr(image, cv2.CV_32F, 0, 1)
    magnitudes = abs(gradients)
    limit = ROAD_DIRECTION_CONFIG.max_gradient_ratio * np.median(magnitudes[weights > 0]) if weights.any() else 0
    taper = np.sqrt(np.hanning(_WINDOW_PX))
    gradients *= weights * np.outer(taper, taper) / (magnitudes + limit + 0.02)
    power = abs(np.fft.fftshift(np.fft.fft2(gradients))).astype(np.float32) ** 2
    # A line's spectrum lies along its normal.
    radii = np.arange(3, _WINDOW_PX // 4)
    x, y = (
        np.outer(values, radii).astype(np.float32) + _WINDOW_PX // 2 for values in (-np.sin(_ANGLES), np.cos(_ANGLES))
    )
    return np.log(_smooth_circularly(cv2.remap(power, x, y, cv2.INTER_LINEAR).mean(axis=1), 1) + 1)


def _smooth_circularly(values: np.ndarray, radius: int) -> np.ndarray:
    return np.convolve(np.pad(values, radius, "wrap"), np.ones(2 * radius + 1) / (2 * radius + 1), "valid")
