"""Propose the outline of the damage at a click, and refine a mask with further clicks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from skymend_client.inspection.analysis.scene import fill_holes
from skymend_client.review.crack_tracing import (
    compute_line_scores,
    create_grid_graph,
    describe_ground,
    fit_stroke_width,
    restrict_line_scores,
    trace_cracks,
)

Shape = Literal["auto", "crack", "area"]
Point = tuple[float, float]


@dataclass(frozen=True)
class ProposalConfig:
    """Checked on the train split of `road-cracks`, and on generated towns."""

    window_px: int = 720
    """One click outlines damage within a window of this side."""
    blur_stds_px: tuple[float, ...] = (1.2, 3.5)
    colour_tolerances: tuple[float, ...] = tuple(3 * 1.25**step for step in range(15))
    """In 8-bit Lab units. The area is the one that changes least as the tolerance grows, as in MSER."""
    stability_steps: int = 3
    min_area_px: int = 30
    max_area_fraction: float = 0.5
    default_radius_px: int = 8
    """Of the disc that is proposed where no area is distinct."""
    max_distinct_growth: float = 1.45
    min_area_radius_px: float = 7
    max_automatic_area_fraction: float = 0.15
    """With the shape "auto", an area that is distinct, this wide and no larger than this wins over a crack."""
    min_crack_area_px: int = 150
    removal_bias: float = 0.6
    """A removing click takes the pixels whose distance to it is under this multiple of that to an adding click."""


_CONFIG = ProposalConfig()


class OutlineProposer:
    """Edits masks over one RGB `image`."""

    def __init__(self, image: np.ndarray) -> None:
        self._image = image

    @cached_property
    def _line_features(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_line_scores(self._image), describe_ground(self._image)

    def prepare_clicks(self) -> None:
        """Do the work that all clicks share, so that the first one is as fast as the others."""
        self.add_damage(np.zeros(self._image.shape[:2], bool), (0, 0), "crack")

    def add_damage(self, mask: np.ndarray, point: Point, shape: Shape) -> np.ndarray:
        """Return `mask` with the crack or the area at `point` (x, y) added."""
        window, point = self._select_window(point)
        area, growth = (None, np.inf) if shape == "crack" else _grow_area(self._image[window], point)
        if shape == "area" or (area is not None and _is_distinct_area(area, growth)):
            proposal = area
        else:
            rows, columns = (slice(part.start // 2, max(part.stop // 2, 1)) for part in window)
            scores, ground = (values[rows, columns] for values in self._line_features)
            proposal = trace_cracks(restrict_line_scores(scores, ground, point), point, mask[window])
            proposal = fit_stroke_width(self._image[window], proposal)
            is_small = np.count_nonzero(proposal) < _CONFIG.min_crack_area_px
            if area is not None and is_small and growth < _CONFIG.max_distinct_growth:
                proposal = area
        mask = mask.copy()
        mask[window] |= proposal
        return mask

    def _select_window(self, point: Point) -> tuple[tuple[slice, slice], Point]:
        """Return the rows and columns of a window around `point`, and `point` within it. Its corner is even."""
        size = np.array(self._image.shape[1::-1])
        extent = np.minimum(_CONFIG.window_px, size)
        left, top = corner = np.clip(np.array(point) - extent / 2, 0, size - extent).astype(int) // 2 * 2
        x, y = np.clip(point - corner, 0, extent - 1).tolist()
        return np.s_[top : top + extent[1], left : left + extent[0]], (x, y)


def remove_damage(mask: np.ndarray, point: Point, positive_points: Sequence[Point]) -> np.ndarray:
    """Return `mask` without the part at `point`, up to where its distance along the mask favours `positive_points`."""
    from scipy.sparse.csgraph import dijkstra

    step = 2
    coarse = cv2.dilate(mask.astype(np.uint8), np.ones((step, step), np.uint8), anchor=(0, 0))[::step, ::step]
    rows, columns = np.nonzero(coarse)
    if not len(rows):
        return mask

    def find_nodes(points: Sequence[Point]) -> list[int]:
        distances = [np.hypot(columns * step - x, rows * step - y) for x, y in points]
        return [int(values.argmin()) for values in distances if values.min() <= 2 * _CONFIG.default_radius_px]

    if not (sources := find_nodes([point])):
        return mask
    nodes = np.flatnonzero(coarse)
    graph = create_grid_graph(np.ones(coarse.shape))[nodes][:, nodes]
    positive_sources = find_nodes(positive_points)
    positive_distances = dijkstra(graph, indices=positive_sources, min_only=True) if positive_sources else np.inf
    is_removed = np.zeros(coarse.shape, bool)
    distances = dijkstra(graph, indices=sources, min_only=True)
    is_removed[rows, columns] = np.isfinite(distances) & (distances <= _CONFIG.removal_bias * positive_distances)
    return mask & ~is_removed.repeat(step, axis=0).repeat(step, axis=1)[: mask.shape[0], : mask.shape[1]]


def _grow_area(image: np.ndarray, point: Point) -> tuple[np.ndarray, float]:
    """Return the most stable region of similar colour around `point`, and its growth over `stability_steps`."""
    seed = int(point[0]), int(point[1])
    best_area = cv2.circle(np.zeros(image.shape[:2], np.uint8), seed, _CONFIG.default_radius_px, (1,), cv2.FILLED) > 0
    best_growth = np.inf
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    for std_px in _CONFIG.blur_stds_px:
        colours = cv2.GaussianBlur(lab, (0, 0), std_px)
        differences = cv2.absdiff(colours, np.tile(colours[seed[::-1]], (*colours.shape[:2], 1)))
        distances = cv2.transform(differences, np.array([[0.5, 0.8, 0.8]]))
        areas = []
        counts = []
        for tolerance in _CONFIG.colour_tolerances:
            filled = np.zeros((len(image) + 2, image.shape[1] + 2), np.uint8)
            flags = 4 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
            counts.append(cv2.floodFill(distances, filled, seed, (0,), (0,), (tolerance,), flags)[0])
            areas.append(filled[1:-1, 1:-1])
            if counts[-1] > _CONFIG.max_area_fraction * distances.size:
                break
        for area, count, later_count in zip(areas[1:], counts, counts[_CONFIG.stability_steps :], strict=False):
            if count >= _CONFIG.min_area_px and later_count / count <= best_growth:
                best_area = area > 0
                best_growth = later_count / count
    return fill_holes(best_area, np.count_nonzero(best_area) / 4), best_growth


def _is_distinct_area(area: np.ndarray, growth: float) -> bool:
    return bool(
        growth < _CONFIG.max_distinct_growth
        and area.mean() < _CONFIG.max_automatic_area_fraction
        and cv2.distanceTransform(area.astype(np.uint8), cv2.DIST_L2, 3).max() >= _CONFIG.min_area_radius_px
    )
