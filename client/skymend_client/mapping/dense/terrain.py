"""The terrain model (the bare ground) under a surface model, by Pingel's simple morphological filter."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid, read_heights
from skymend_client.mapping.core.site import Site

_MAX_CELL_COUNT = 4e6


@dataclass(frozen=True)
class GroundFilterConfig:
    """No tuning set is recorded. Checked on generated towns."""

    cell_size_m: float = 0.8
    max_object_width_m: float = 60.0
    max_slope: float = 0.15
    max_drop_m: float = 2.5
    """The limit of what `max_slope` allows over a wide window."""
    roughness_m: float = 0.35
    """A surface that lies less than this above the ground is ground."""


CONFIG = GroundFilterConfig()


def compute_terrain_tiles(dsm_path: Path, site: Site) -> Iterator[tuple[Grid, np.ndarray]]:
    """Yield the surface where it is ground, interpolated under buildings and trees, and NaN where it has no data."""
    grid = Grid.from_raster(dsm_path, site)
    factor = max(1, round(CONFIG.cell_size_m / grid.cell_size))
    coarse_grid = grid.downsample_by(factor).limit_cell_count(_MAX_CELL_COUNT)
    ground = filter_ground(HeightField(coarse_grid, read_heights(dsm_path, site, coarse_grid, "med")))
    for tile in grid.split_tiles(512):
        surface_heights = read_heights(dsm_path, site, tile, "nearest")
        ground_heights = ground.sample_heights(tile.to_points(surface_heights))
        yield tile, np.where(surface_heights > ground_heights + CONFIG.roughness_m, ground_heights, surface_heights)


def filter_ground(surface: HeightField) -> HeightField:
    """Return `surface` with NaN on objects: cells that successive openings lower by more than a slope explains."""
    cell_size = surface.grid.cell_size
    previous = cv2.medianBlur(surface.filled_heights, 3)
    is_object = np.abs(surface.filled_heights - previous) > 3 * CONFIG.roughness_m + cell_size
    max_radius = max(1.0, CONFIG.max_object_width_m / 2 / cell_size)
    for radius in np.unique(np.geomspace(1, max_radius, 14).round().astype(int)):
        # Edge padding keeps the opening from cutting a hillside that continues beyond the map.
        padded = np.pad(previous, radius, "edge")
        opened = cv2.morphologyEx(padded, cv2.MORPH_OPEN, np.ones((2 * radius + 1,) * 2, np.uint8))
        opened = opened[radius:-radius, radius:-radius]
        slope_drop_m = min(CONFIG.max_slope * radius * cell_size, CONFIG.max_drop_m)
        is_object |= previous - opened > CONFIG.roughness_m / 2 + slope_drop_m
        previous = opened
    is_object = cv2.dilate(is_object.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    ground_heights = np.where(is_object, np.float32(np.nan), surface.measured_heights)
    return HeightField(surface.grid, ground_heights if np.isfinite(ground_heights).any() else previous)
