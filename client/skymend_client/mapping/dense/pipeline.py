"""The stages from registered photos, or from any batches of points, to the map's rasters and point cloud.

Each stage writes its files into the directory of its workspace.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from skymend_client.imaging.images import read_resized_image
from skymend_client.mapping.core import storage
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid, read_heights, write_raster
from skymend_client.mapping.core.site import Site
from skymend_client.mapping.core.workspace import Arrays, Workspace
from skymend_client.mapping.dense import ceiling, surface
from skymend_client.mapping.dense.orthophoto import OrthophotoRenderer, estimate_exposure_gains
from skymend_client.mapping.dense.stereo import compute_dense_points, select_stereo_pairs
from skymend_client.mapping.dense.surface import COLOUR_KEY, POSITION_KEY, PointBatches, load_positions, split_by_tile
from skymend_client.mapping.dense.terrain import compute_terrain_tiles
from skymend_client.mapping.outputs.cloud import write_cloud
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.errors import InputError


@dataclass(frozen=True)
class DetailLevel:
    """The longer side at which photos are read for dense stereo and for the orthophoto."""

    stereo_px: int
    orthophoto_px: int


DETAIL_LEVELS = {"low": DetailLevel(640, 1000), "medium": DetailLevel(1333, 2000), "high": DetailLevel(2000, 8192)}


def get_ground_sample_distance(reconstruction: Reconstruction, side_px: int) -> float:
    """Return the median size of a pixel on the ground when the photos are read at `side_px`."""
    original_side_px = float(np.median([max(view.intrinsics.size) for view in reconstruction.views]))
    return reconstruction.metres_per_pixel * max(1.0, original_side_px / side_px)


def get_cell_size(reconstruction: Reconstruction, detail: DetailLevel) -> float:
    """Return the cell size of the surface model, to two significant digits."""
    return float(f"{surface.CONFIG.cell_size_px * get_ground_sample_distance(reconstruction, detail.stereo_px):.2g}")


def match_stereo_pairs(
    reconstruction: Reconstruction, detail: DetailLevel, workspace: Workspace
) -> dict[tuple[int, int], Path]:
    """Run dense stereo, and return the file of points of each pair of view indices."""
    cell_size = get_cell_size(reconstruction, detail)

    @lru_cache(24)
    def get_image(index: int) -> np.ndarray:
        view = reconstruction.views[index]
        return read_resized_image(view.path, view.intrinsics.fit_size(detail.stereo_px))

    def match_pair(pair: tuple[int, int]) -> Path:
        return workspace.cache_file(
            f"pair-{pair[0]}-{pair[1]}",
            lambda: split_by_tile(*compute_dense_points(reconstruction, pair, get_image), cell_size),
        )

    pairs = select_stereo_pairs(reconstruction)
    return dict(zip(pairs, workspace.map_parallel("Measuring heights", match_pair, pairs), strict=True))


def write_surface(batches: PointBatches, site: Site, workspace: Workspace) -> int:
    """Write the surface model and the point cloud, and return the number of points in the cloud."""

    def get_tile(name: str) -> Arrays:
        return workspace.cache_arrays(f"tile-{name}", lambda: batches.merge_tile(name))

    def get_measured_points(name: str) -> np.ndarray:
        heights = get_tile(name)["heights"]
        return batches.get_tile_grid(name).to_points(heights)[np.isfinite(heights)]

    def iter_cloud_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for name in tile_bounds:
            points = get_tile(name)["points"]
            yield points[POSITION_KEY], points[COLOUR_KEY]

    names = sorted(batches.paths_by_tile)
    merged_tiles = zip(names, workspace.map_parallel("Merging heights", get_measured_points, names), strict=True)
    tile_bounds = {name: (points.min(axis=0), points.max(axis=0)) for name, points in merged_tiles if len(points)}
    if not tile_bounds:
        raise InputError(
            "the photos were registered, but no stereo pair gave heights. Fly slower, with 70% overlap",
            code="stereo_no_heights",
        )
    corners = np.concatenate(list(tile_bounds.values()))
    grid = Grid.from_bounds(corners.min(axis=0), corners.max(axis=0), batches.cell_size)
    workspace.progress("Writing the surface and cloud", 0, 1)
    tiles = ((batches.get_tile_grid(name), get_tile(name)["heights"]) for name in tile_bounds)
    write_raster(workspace.directory / storage.DSM_FILE, site, grid, tiles, is_colour=False)
    point_count = write_cloud(workspace.directory / storage.CLOUD_FILE, site, iter_cloud_batches())
    workspace.progress("Writing the surface and cloud", 1, 1)
    return point_count


def write_terrain(site: Site, workspace: Workspace) -> None:
    """Derive the terrain model from the surface model."""
    workspace.progress("Finding the bare ground", 0, 1)
    dsm_path = workspace.directory / storage.DSM_FILE
    grid = Grid.from_raster(dsm_path, site)
    tiles = compute_terrain_tiles(dsm_path, site)
    write_raster(workspace.directory / storage.DTM_FILE, site, grid, tiles, is_colour=False)
    workspace.progress("Finding the bare ground", 1, 1)


def write_ceiling(
    reconstruction: Reconstruction,
    detail: DetailLevel,
    pair_paths: dict[tuple[int, int], Path],
    site: Site,
    workspace: Workspace,
) -> None:
    """Carve the ceiling with the points in `pair_paths`, the result of `match_stereo_pairs`."""
    views = reconstruction.views
    sides_px = [ceiling.get_range_image_side_px(view.intrinsics, detail.stereo_px) for view in views]

    def get_range_image(index: int) -> np.ndarray:
        points_by_pair = (load_positions(path) for pair, path in pair_paths.items() if index in pair)
        return workspace.cache_arrays(
            f"sight-{index}",
            lambda: {"ranges": ceiling.compute_range_image(views[index], points_by_pair, sides_px[index])},
        )["ranges"]

    # Fill the cache first, so that no two tiles compute the same range image.
    for _ in workspace.map_parallel("Tracing lines of sight", get_range_image, range(len(views))):
        pass
    dsm_path = workspace.directory / storage.DSM_FILE
    cell_size = float(f"{ceiling.CONFIG.voxel_size_px * get_ground_sample_distance(reconstruction, min(sides_px)):.2g}")
    south_west, north_east = np.reshape(Grid.from_raster(dsm_path, site).bounds, (2, 2))
    grid = Grid.from_bounds(south_west, north_east, cell_size)
    ground = HeightField(grid, read_heights(dsm_path, site, grid, "min"))
    max_range_m = 2 * float(np.median(reconstruction.ranges))
    tiles = ceiling.carve_ceiling_tiles(views, get_range_image, ground, max_range_m, workspace)
    write_raster(workspace.directory / storage.CEILING_FILE, site, grid, tiles, is_colour=False)


def write_orthophoto(reconstruction: Reconstruction, detail: DetailLevel, site: Site, workspace: Workspace) -> None:
    """Render the orthophoto on the surface model's grid, upsampled to about the ground sample distance."""
    dsm_path = workspace.directory / storage.DSM_FILE
    grid = Grid.from_raster(dsm_path, site)
    pixel_size = get_ground_sample_distance(reconstruction, detail.orthophoto_px)
    upsampling = int(np.clip(round(grid.cell_size / pixel_size), 1, 16))
    gains = workspace.cache_arrays("gains", lambda: {"gains": estimate_exposure_gains(reconstruction, workspace)})
    renderer = OrthophotoRenderer(
        reconstruction.views, gains["gains"], dsm_path, site, detail.orthophoto_px, upsampling
    )
    path = workspace.directory / storage.ORTHOPHOTO_FILE
    write_raster(path, site, grid.upsample_by(upsampling), renderer.render_tiles(workspace), is_colour=True)
