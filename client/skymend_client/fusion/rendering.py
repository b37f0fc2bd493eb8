"""Render a map from a camera: the orthophoto, draped over the surface model by ray casting."""

import cv2
import numpy as np

from skymend_client.geometry.camera import View
from skymend_client.imaging.images import sample_bilinear
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid
from skymend_client.mapping.core.storage import Map

_MAX_WINDOW_SIDE_PX = 4096


def render_view(site_map: Map, height_field: HeightField, view: View, stride: int = 2) -> np.ndarray:
    """Return RGBA at the size of `view`, transparent where the map has no imagery. Rays are `stride` pixels apart."""
    width, height = view.intrinsics.size
    column_count = -(-width // stride)
    row_count = -(-height // stride)
    pixels = (np.mgrid[:row_count, :column_count][::-1].reshape(2, -1).T + 0.5) * stride
    points = height_field.intersect_rays(view.position, view.cast_rays(pixels))
    west, south, east, north = site_map.orthophoto_grid.bounds
    mapped_points = points[((points[:, :2] > (west, south)) & (points[:, :2] < (east, north))).all(axis=1)]
    if not len(mapped_points):
        return np.zeros((height, width, 4), np.uint8)
    low = mapped_points.min(axis=0) - 1
    high = mapped_points.max(axis=0) + 1
    near_range_m = float(np.percentile(np.linalg.norm(mapped_points - view.position, axis=1), 25))
    cell_size = max(
        0.8 * near_range_m / view.intrinsics.focal_px,
        site_map.orthophoto_grid.cell_size,
        (high - low).max() / _MAX_WINDOW_SIDE_PX,
    )
    window = Grid.from_bounds(low, high, cell_size)
    texels = np.nan_to_num(window.to_pixels(points), nan=-1e6).reshape(row_count, column_count, 2).astype(np.float32)
    return sample_bilinear(site_map.colours(window), cv2.resize(texels, None, fx=stride, fy=stride)[:height, :width])
