"""Reduce the outline of cracks to their centre lines, and describe the pattern that those form."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

_MAX_RASTER_SIDE_PX = 3000
_SUBPIXEL_BITS = 4
_SIMPLIFICATION_PX = 1.0
"""It removes the staircase of pixels, which would add up to 8% to a length."""


@dataclass(frozen=True)
class CentreLineConfig:
    """Which lines with a free end are noise. Chosen on the train split of `road-cracks`."""

    min_spur_widths: float = 2.5
    min_fragment_widths: float = 1.0
    """The shortest branch, and the shortest separate line, in mean widths of the mask."""
    min_radius_ratio: float = 0.6
    """A decoder marks a doubtful crack thinly. A line is doubtful where its mask is this much thinner than the mean."""
    min_doubtful_length_px: float = 60


CENTRE_LINE_CONFIG = CentreLineConfig()


@dataclass(frozen=True)
class CrackPattern:
    length: float
    """Without the wiggles that are smaller than the smoothing tolerance."""
    diameter: float
    direction_deg: float
    alignment: float
    """1 if all cracks are parallel, and 0 if they have no main direction."""
    loop_count: int


def rasterize_outline(
    outline: shapely.Geometry, pixel_size: float, min_coverage: float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 mask, with an empty margin, of the pixels that `outline` covers by over `min_coverage`.

    The second value is the position of the mask's top left corner.
    """
    corner = (np.floor(np.divide(outline.bounds[:2], pixel_size)) - 2) * pixel_size
    width, height = np.ceil((outline.bounds[2:] - corner) / pixel_size).astype(int) + 2
    # OpenCV fills every pixel that an edge touches, so the polygon is drawn at twice the size and sampled.
    canvas = np.zeros((2 * height, 2 * width), np.uint8)
    points, ring_indices = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(outline)), return_index=True)
    fixed_points = ((2 * (points - corner) / pixel_size - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    cv2.fillPoly(canvas, np.split(fixed_points, np.flatnonzero(np.diff(ring_indices)) + 1), (4,), shift=_SUBPIXEL_BITS)
    return (cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA) > 4 * min_coverage).view(np.uint8), corner


def trace_centre_line(outline_px: shapely.Geometry, is_predicted: bool = False) -> tuple[shapely.Geometry, float]:
    """Return the medial axis of `outline_px` in the same pixels, and the radius of its largest inscribed circle.

    If `is_predicted`, the outline comes from a model and not from a brush, and its short, thin branches are removed.
    """
    from skimage.morphology import skeletonize

    config = CENTRE_LINE_CONFIG
    left, top, right, bottom = outline_px.bounds
    pixel_size = max(1.0, max(right - left, bottom - top) / _MAX_RASTER_SIDE_PX)
    mask, corner = rasterize_outline(outline_px, pixel_size, 0.25)
    # Closing fills pinholes, which would become loops, and joins the dots of a faint crack.
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8), borderValue=(0,))
    lines = _vectorize_skeleton(skeletonize(mask.view(bool)))
    distances = cv2.distanceTransform(mask, cv2.DIST_L2, 3)
    if len(lines) > 1:
        mean_width = np.count_nonzero(mask) / shapely.length(lines).sum()
        degrees = _count_end_degrees(lines)
        lengths = shapely.length(lines)
        min_lengths = mean_width * np.where(degrees.max(axis=1) > 2, config.min_spur_widths, config.min_fragment_widths)
        is_noise = (degrees.min(axis=1) == 1) & (lengths < np.minimum(min_lengths, lengths.max() / 2))
        lines = _merge_lines(lines[~is_noise])
    if is_predicted and len(lines) > 1:
        points, line_indices = shapely.get_coordinates(lines, return_index=True)
        radii = cv2.dilate(distances, np.ones((3, 3), np.uint8))[tuple(points.astype(int).T[::-1])]
        is_thin = np.bincount(line_indices, radii) / np.bincount(line_indices) < config.min_radius_ratio * radii.mean()
        is_short = shapely.length(lines) < config.min_doubtful_length_px
        lines = _merge_lines(lines[~(is_thin & is_short & (_count_end_degrees(lines).min(axis=1) == 1))])
    simplified = shapely.multilinestrings(shapely.simplify(lines, _SIMPLIFICATION_PX)) or shapely.MultiLineString()
    radius_px = float(distances.max() - 0.5) * pixel_size
    return shapely.transform(simplified, lambda points: (points + 0.5) * pixel_size + corner), radius_px


def describe_pattern(centre_line: shapely.Geometry, tolerance: float) -> CrackPattern:
    """Describe `centre_line`, smoothed by `tolerance`."""
    lines = shapely.get_parts(centre_line)
    _, steps = list_segments(shapely.simplify(lines, tolerance))
    lengths = np.hypot(*steps.T)
    # Doubling the angles makes opposite directions equal.
    doubled_angles = np.exp(2j * np.arctan2(steps[:, 1], steps[:, 0]))
    rings = shapely.get_parts(shapely.polygonize(lines))
    return CrackPattern(
        length=float(lengths.sum()),
        diameter=2 * float(shapely.minimum_bounding_radius(centre_line)),
        direction_deg=math.degrees(np.angle(lengths @ doubled_angles)) / 2 % 180,
        alignment=float(abs(lengths @ doubled_angles) / lengths.sum()),
        loop_count=int((shapely.area(rings) > 4 * tolerance**2).sum()),
    )


def list_segments(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n, 2] start points and the [n, 2] vectors of the segments of the array `lines`."""
    points, line_indices = shapely.get_coordinates(lines, return_index=True)
    is_segment = np.diff(line_indices) == 0
    return points[:-1][is_segment], np.diff(points, axis=0)[is_segment]


def _vectorize_skeleton(skeleton: np.ndarray) -> np.ndarray:
    """Return the lines between the ends and the junctions of `skeleton`, which has an empty margin."""
    rows, columns = np.nonzero(skeleton)
    segments = []
    for dx, dy in (1, 0), (0, 1), (1, 1), (-1, 1):
        is_linked = skeleton[rows + dy, columns + dx]
        if dx and dy:  # A diagonal beside two straight links would close a triangle.
            is_linked &= ~skeleton[rows, columns + dx] & ~skeleton[rows + dy, columns]
        starts = np.column_stack([columns[is_linked], rows[is_linked]])
        segments.append(np.stack([starts, starts + np.array([dx, dy])], axis=1))
    return _merge_lines(shapely.linestrings(np.concatenate(segments).astype(float)))


def _merge_lines(lines: np.ndarray) -> np.ndarray:
    return shapely.get_parts(shapely.line_merge(shapely.multilinestrings(lines))) if len(lines) else lines


def _count_end_degrees(lines: np.ndarray) -> np.ndarray:
    """Return [n, 2]: how many line ends meet at each end of `lines`."""
    ends = shapely.get_coordinates(shapely.get_point(lines[:, None], [0, -1])) @ [1, 1j]
    _, node_indices, counts = np.unique(ends, return_inverse=True, return_counts=True)
    return counts[node_indices].reshape(-1, 2)
