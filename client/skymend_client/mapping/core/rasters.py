"""North-up grids in a site's coordinates, and the cloud-optimised GeoTIFFs that store them."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import Resampling
from rasterio.fill import fillnodata
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from skymend_client.mapping.core.site import Site
from skymend_common.utils.atomic import atomic_path

NO_DATA = -9999.0
TILE_SIZE = 256
"""The side of a tile, in cells."""
_GDAL_CACHE_MB = 96


@dataclass(frozen=True)
class Grid:
    """A north-up grid of square cells. `west`, `north` and `cell_size` are in the site's coordinates."""

    west: float
    north: float
    cell_size: float
    rows: int
    columns: int

    @classmethod
    def from_raster(cls, path: Path, site: Site) -> Self:
        """Read the grid of the GeoTIFF at `path`."""
        with rasterio.open(path) as file:
            west = file.transform.c - site.origin[0]
            north = file.transform.f - site.origin[1]
            return cls(west, north, file.transform.a, file.height, file.width)

    @classmethod
    def from_bounds(cls, south_west: np.ndarray, north_east: np.ndarray, cell_size: float) -> Self:
        """Return the grid that covers both corners, aligned to multiples of `cell_size`."""
        left, bottom = np.floor(south_west[:2] / cell_size)
        right, top = np.floor(north_east[:2] / cell_size) + 1
        return cls(float(left * cell_size), float(top * cell_size), cell_size, int(top - bottom), int(right - left))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north."""
        return self.west, self.north - self.rows * self.cell_size, self.west + self.columns * self.cell_size, self.north

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Return the column and row [..., 2] of [..., 2 or 3] `points`. The first cell spans (0, 0) to (1, 1)."""
        return np.stack([points[..., 0] - self.west, self.north - points[..., 1]], axis=-1) / self.cell_size

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the east and north [..., 2] of [..., 2] `pixels`."""
        return pixels * (self.cell_size, -self.cell_size) + (self.west, self.north)

    def to_points(self, heights: np.ndarray) -> np.ndarray:
        """Return the cell centres [rows, columns, 3] at [rows, columns] `heights`."""
        columns, rows = np.meshgrid(np.arange(self.columns) + 0.5, np.arange(self.rows) + 0.5)
        return np.dstack([self.west + columns * self.cell_size, self.north - rows * self.cell_size, heights])

    def get_window(self, row: int, column: int, rows: int, columns: int) -> Self:
        """Return the grid of `rows` by `columns` cells that starts at `row` and `column`, which may lie outside."""
        west = self.west + column * self.cell_size
        north = self.north - row * self.cell_size
        return replace(self, west=west, north=north, rows=rows, columns=columns)

    def add_margin(self, cell_count: int) -> Self:
        return self.get_window(-cell_count, -cell_count, self.rows + 2 * cell_count, self.columns + 2 * cell_count)

    def upsample_by(self, factor: int) -> Self:
        return replace(self, cell_size=self.cell_size / factor, rows=self.rows * factor, columns=self.columns * factor)

    def downsample_by(self, factor: int) -> Self:
        rows = -(-self.rows // factor)
        columns = -(-self.columns // factor)
        return replace(self, cell_size=self.cell_size * factor, rows=rows, columns=columns)

    def limit_cell_count(self, max_cell_count: float) -> Self:
        """Downsample by the smallest integer factor that leaves about `max_cell_count` cells or fewer."""
        return self.downsample_by(max(1, int(np.ceil((self.rows * self.columns / max_cell_count) ** 0.5))))

    def split_tiles(self, side: int = TILE_SIZE) -> list[Self]:
        """Return windows of at most `side` by `side` cells that cover the grid, in row-major order."""
        return [
            self.get_window(row, column, min(side, self.rows - row), min(side, self.columns - column))
            for row in range(0, self.rows, side)
            for column in range(0, self.columns, side)
        ]

    def get_offset(self, other: "Grid") -> tuple[int, int]:
        """Return the row and column of this grid at which `other` starts."""
        return round((self.north - other.north) / self.cell_size), round((other.west - self.west) / self.cell_size)

    def get_transform(self, site: Site) -> rasterio.Affine:
        """Return the affine transform from pixels to the coordinate system of `site`."""
        west = self.west + site.origin[0]
        north = self.north + site.origin[1]
        return rasterio.Affine(self.cell_size, 0, west, 0, -self.cell_size, north)


def write_raster(path: Path, site: Site, grid: Grid, tiles: Iterable[tuple[Grid, np.ndarray]], is_colour: bool) -> None:
    """Write `tiles` as one cloud-optimised GeoTIFF on `grid`, and crop those that extend past it.

    The tiles hold RGBA if `is_colour`, and otherwise heights with NaN for no data.
    """
    colour_layout = {"count": 4, "dtype": "uint8", "photometric": "rgb", "alpha": "yes"}
    layout = colour_layout if is_colour else {"count": 1, "dtype": "float32", "nodata": NO_DATA}
    extent = {"width": grid.columns, "height": grid.rows, "crs": site.crs, "transform": grid.get_transform(site)}
    with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_MB), atomic_path(path) as temporary_path:
        uncompressed_path = path.with_name(f".{path.stem}-plain.tif")
        try:
            with rasterio.open(uncompressed_path, "w", "GTiff", tiled=True, sparse_ok=True, **extent, **layout) as file:
                if not site.epsg:
                    file.update_tags(SKYMEND_SCALE="none: local coordinates in arbitrary units")
                for tile, values in tiles:
                    row, column = grid.get_offset(tile)
                    values = values[max(0, -row) : grid.rows - row, max(0, -column) : grid.columns - column]
                    bands = values.transpose(2, 0, 1) if is_colour else np.nan_to_num(values, nan=NO_DATA)[None]
                    file.write(bands, window=Window(max(0, column), max(0, row), bands.shape[2], bands.shape[1]))
            options = {"compress": "deflate", "level": 1, "predictor": "yes", "bigtiff": "if_safer"}
            rasterio.shutil.copy(
                uncompressed_path,
                temporary_path,
                "COG",
                overview_resampling="average",
                num_threads="all_cpus",
                **options,
            )
        finally:
            uncompressed_path.unlink(missing_ok=True)


def read_heights(path: Path, site: Site, grid: Grid, resampling: str = "average") -> np.ndarray:
    """Resample the first band of the raster at `path` onto `grid`, as float32 with NaN for no data."""
    with (
        rasterio.open(path) as file,
        _open_warped(file, site, grid, resampling, dtype="float32", nodata=np.nan) as warped,
    ):
        return warped.read(1)


def read_colours(path: Path, site: Site, grid: Grid) -> np.ndarray:
    """Resample the colour raster at `path` onto `grid`, as RGBA, from the coarsest overview that is fine enough."""
    with rasterio.open(path) as file:
        levels = [
            level for level, factor in enumerate(file.overviews(1)) if factor * file.res[0] <= grid.cell_size * 1.01
        ]
        overview = {"overview_level": levels[-1]} if levels and file.crs == site.crs else {}
        add_alpha = rasterio.enums.ColorInterp.alpha not in file.colorinterp
    with (
        rasterio.open(path, **overview) as file,
        _open_warped(file, site, grid, "bilinear", add_alpha=add_alpha) as warped,
    ):
        bands = [min(band, warped.count - 1) for band in (1, 2, 3)]
        return cv2.merge(list(warped.read([*bands, warped.count])))


def _open_warped(file: rasterio.DatasetReader, site: Site, grid: Grid, resampling: str, **options: object) -> WarpedVRT:
    # GDAL requires a coordinate system, so a map without one uses the same arbitrary one on both sides.
    crs = site.crs or "EPSG:3857"
    extent = {"transform": grid.get_transform(site), "width": grid.columns, "height": grid.rows}
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return WarpedVRT(file, src_crs=file.crs or crs, crs=crs, resampling=Resampling[resampling], **extent, **options)


def fill_holes(heights: np.ndarray, max_distance: int | None = None) -> np.ndarray:
    """Interpolate the NaN cells of `heights` from the edges of each hole, up to `max_distance` cells away."""
    is_finite = np.isfinite(heights)
    if is_finite.all() or not is_finite.any():
        return heights
    filled = fillnodata(np.nan_to_num(heights, nan=NO_DATA), is_finite, max_distance or sum(heights.shape))
    return np.where(filled == NO_DATA, np.float32(np.nan), filled)
