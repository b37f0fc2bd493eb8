"""Homographies between images and planes, and outlines of masks. Pixel (0, 0) spans the corner (0, 0) to (1, 1)."""

from collections.abc import Callable

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

Points = NDArray[np.float64]
"""Shape [n, 2]: x, y."""
Matrix = NDArray[np.float64]
"""Shape [3, 3], acting on (x, y, 1)."""
Size = tuple[int, int]
"""Width, height."""


def transform_points(matrix: ArrayLike, points: ArrayLike) -> Points:
    """Apply the homography `matrix`, [3, 3] or its nine values in row-major order, to `points` [n, 2]."""
    matrix = np.reshape(matrix, (3, 3))
    homogeneous = np.asarray(points, float) @ matrix[:, :2].T + matrix[:, 2]
    return homogeneous[:, :2] / homogeneous[:, 2:]


def transform_geometry(matrix: ArrayLike, geometry: shapely.Geometry) -> shapely.Geometry:
    return shapely.transform(geometry, lambda points: transform_points(matrix, points))


def make_scaling(x: float, y: float) -> Matrix:
    return np.diag([x, y, 1.0])


def make_translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def get_corners(size: tuple[float, float]) -> Points:
    """Return the four corners of an image of `size`, clockwise from the top left."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float) * size


def fit_to_mapping(mapping: Callable[[Points], Points], points: Points) -> Matrix:
    """Return the homography that equals `mapping` at the four `points`."""
    targets = mapping(points)
    centre = targets.mean(axis=0)  # OpenCV takes float32, which is too coarse far from the origin.
    centred_matrix = cv2.getPerspectiveTransform(points.astype(np.float32), (targets - centre).astype(np.float32))
    return make_translation(*centre) @ centred_matrix


def warp_image(
    image: NDArray[np.uint8], matrix: Matrix, size: Size, border_mode: int = cv2.BORDER_CONSTANT
) -> NDArray[np.uint8]:
    """Warp `image` by the homography `matrix` into an image of `size`."""
    # OpenCV has integer coordinates at pixel centres.
    opencv_matrix = make_translation(-0.5, -0.5) @ matrix @ make_translation(0.5, 0.5)
    return np.asarray(cv2.warpPerspective(image, opencv_matrix, size, borderMode=border_mode), np.uint8)


def trace_outline(mask: NDArray[np.bool_], tolerance_px: float = 0.7) -> shapely.Geometry:
    """Return the true pixels of `mask` as polygons with holes, simplified to within `tolerance_px`."""
    # Contours run through pixel centres. Upsampling by two and dilating by one moves them onto the pixel edges.
    upsampled = cv2.resize(mask.astype(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    dilated = cv2.dilate(np.pad(upsampled, ((0, 1), (0, 1))), np.ones((2, 2), np.uint8))
    contours, hierarchy = cv2.findContours(dilated, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    shells: dict[int, Points] = {}
    holes: dict[int, list[Points]] = {}
    for index, contour in enumerate(contours):
        simplified = cv2.approxPolyDP(contour, 2 * tolerance_px, True)
        ring = np.asarray(simplified if len(simplified) >= 8 else contour, np.float64)[:, 0] / 2
        if len(ring) >= 3:
            if (parent_index := hierarchy[0, index, 3]) < 0:
                shells[index] = ring
            else:
                holes.setdefault(parent_index, []).append(ring)
    return repair_polygons(shapely.MultiPolygon([(shell, holes.get(index)) for index, shell in shells.items()]))


def repair_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Repair the self-intersecting rings of `geometry`, and drop its parts that have no area."""
    if geometry.geom_type.endswith("Polygon") and geometry.is_valid:
        return geometry
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(geometry, method="structure")))
    return shapely.MultiPolygon([part for part in parts if part.geom_type == "Polygon" and not part.is_empty])
