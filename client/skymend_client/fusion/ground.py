"""A map as the terrain of an inspection.

An inspection's coordinates are relative to true north, its own origin and take-off height. The map's are the site's.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import Camera, PoseAccuracy, View, rotation_to_angles
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid
from skymend_client.mapping.core.storage import Map

_MAX_WINDOW_CELLS = 1e6


@dataclass(frozen=True)
class MapSurfaceConfig:
    """Thresholds of slope measurement. No tuning set is recorded. They are tested on a generated town."""

    min_edge_step_m: float = 1.5
    """A height step of this size within two cells is an edge, such as an eave."""
    max_roof_slope_deg: float = 62.0
    slope_radius_m: float = 0.3
    min_valid_fraction: float = 0.2


_CONFIG = MapSurfaceConfig()


@dataclass(frozen=True, eq=False)
class MapSurface:
    """A `Surface` backed by the `height_field` of `site_map`, in the coordinates of the inspection's `origin`."""

    site_map: Map
    height_field: HeightField
    origin: LocalFrame

    measured = True

    @cached_property
    def reference_altitude_m(self) -> float:
        """The altitude of the map's take-off point, or else an estimate of its ground level."""
        if (take_off_altitude_m := self.site_map.record.take_off_altitude_m) is not None:
            return take_off_altitude_m
        return float(np.nanpercentile(self.height_field.measured_heights[::4, ::4], 30))

    @cached_property
    def _site_transform(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the translation from inspection to site coordinates, linearized at the map's centre."""
        grid = self.height_field.grid
        site_centre = grid.from_pixels(np.array(grid.shape[::-1]) / 2)
        samples = site_centre + np.array([[0, 0], [50, 0], [0, 50]])
        centre, east, north = self.origin.to_metres(*self.site_map.site.to_degrees(samples))
        matrix = np.eye(3)
        matrix[:2, :2] = np.linalg.inv(np.column_stack([east - centre, north - centre]) / 50)
        return matrix, np.append(site_centre - matrix[:2, :2] @ centre, self.reference_altitude_m)

    @cached_property
    def _site_rotation(self) -> np.ndarray:
        """The rotation that is closest to the matrix of `_site_transform`."""
        u, _, vt = np.linalg.svd(self._site_transform[0])
        return u @ vt

    @cached_property
    def _dilated_height_field(self) -> HeightField:
        """The heights with edges moved outwards. A ray that just missed an eave would hit the ground metres away."""
        heights = self.height_field.filled_heights
        dilated = cv2.dilate(heights, np.ones((5, 5), np.uint8))
        is_edge = dilated - heights > _CONFIG.min_edge_step_m
        return HeightField(self.height_field.grid, np.where(is_edge, dilated, heights))

    def to_site(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` [..., 2 or 3] from inspection to site coordinates."""
        matrix, translation = self._site_transform
        dimensions = points.shape[-1]
        return points @ matrix[:dimensions, :dimensions].T + translation[:dimensions]

    def from_site(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` [..., 3] from site to inspection coordinates."""
        matrix, translation = self._site_transform
        return (points - translation) @ np.linalg.inv(matrix).T

    def intersect(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        site_directions = directions @ self._site_transform[0].T
        return self.from_site(self._dilated_height_field.intersect_rays(self.to_site(origin), site_directions))

    def heights(self, points: np.ndarray) -> np.ndarray:
        site_points = self.to_site(np.asarray(points, float))
        return self._dilated_height_field.sample_heights(site_points) - self.reference_altitude_m

    def camera_to_view(self, camera: Camera) -> View:
        return View("", Path(), camera.intrinsics, self._site_rotation @ camera.rotation, self.to_site(camera.position))

    def view_to_camera(self, view: View, accuracy: PoseAccuracy) -> Camera:
        east, north, up = self.from_site(view.position).tolist()
        attitude = rotation_to_angles(self._site_rotation.T @ view.rotation)
        lens = view.intrinsics
        centre_offset_px = lens.centre_px[0] - lens.size[0] / 2, lens.centre_px[1] - lens.size[1] / 2
        return Camera(
            (east, north, up), *attitude, lens.focal_px, lens.size, accuracy, self, centre_offset_px, lens.distortion
        )

    def measure_slope_and_height(self, outline: shapely.Geometry) -> tuple[float, float] | None:
        """Return the ratio of surface area to plan area inside `outline`, and its height, or None without data."""
        cell_size = self.site_map.grid.cell_size
        region = shapely.transform(outline, self.to_site)
        if region.area < 16 * cell_size**2:
            region = region.buffer(2 * cell_size)
        radius = max(2, round(_CONFIG.slope_radius_m / cell_size))
        grid = Grid.from_bounds(np.array(region.bounds[:2]), np.array(region.bounds[2:]), cell_size)
        grid = grid.limit_cell_count(_MAX_WINDOW_CELLS).add_margin(radius + 1)
        # Align the window with the surface model's cells, which need not start at a multiple of their size.
        row, column = self.site_map.grid.get_offset(grid)
        grid = replace(self.site_map.grid.get_window(row, column, *grid.shape), cell_size=grid.cell_size)
        heights = self.site_map.heights(grid, "nearest")
        is_inside = shapely.contains_xy(region, *grid.to_points(heights)[..., :2].transpose(2, 0, 1))
        offsets = np.arange(-radius, radius + 1, dtype=np.float32)
        derivative_kernel = offsets / (offsets @ offsets) / grid.cell_size
        mean_kernel = np.full(len(offsets), 1 / len(offsets), np.float32)
        gradient_x = cv2.sepFilter2D(heights, -1, derivative_kernel, mean_kernel)
        gradient_y = cv2.sepFilter2D(heights, -1, mean_kernel, derivative_kernel)
        slope_factors = np.sqrt(1 + gradient_x**2 + gradient_y**2)
        is_valid = is_inside & (slope_factors < 1 / np.cos(np.radians(_CONFIG.max_roof_slope_deg)))
        if is_valid.sum() < max(1, _CONFIG.min_valid_fraction * is_inside.sum()):
            return None
        # Winsorize, since the slope is underestimated at ridges and overestimated at eaves.
        slope_factors = np.clip(slope_factors[is_valid], *np.percentile(slope_factors[is_valid], [25, 75]))
        return float(slope_factors.mean()), float(np.median(heights[is_valid])) - self.reference_altitude_m
