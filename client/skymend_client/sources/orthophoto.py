"""An orthophoto of any size as a source, read one window at a time."""

import math
import random
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import rasterio.warp
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import RasterioError
from rasterio.windows import Window

from skymend_client.geometry import homography
from skymend_client.geometry.camera import PlanarProjection
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.homography import Points
from skymend_client.imaging.file_names import MOSAIC_SUFFIX, find_world_file
from skymend_client.imaging.images import resize_image
from skymend_client.imaging.nodata import find_undeclared_border
from skymend_client.sources.frame import Frame, Source
from skymend_client.sources.raster_files import open_raster, read_georeference, validate_mosaic
from skymend_client.sources.tiling import DEFAULT_TILE_M, Tiling
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_file_name

MAX_TILE_COUNT = 5_000_000
_MAX_NODATA_ALPHA = 127
_MIN_BORDER_TILES = 0.1
"""A smaller region of pure black or white is a shadow or a highlight, and not a border."""
_MAX_WINDOW_SIDE_PX = 2400
"""Of a square window, both as it is read and as it is analysed. It bounds the memory of each worker."""
_OVERLAP_M = 20.0
"""Windows overlap by this much, so that a building or a defect of this size on a seam is whole in one of them."""
_MIN_WINDOW_OVERLAPS = 3
"""The overlap is reduced to this fraction of a window that memory limits."""
_WINDOW_OVERLAPS = (7, 7)
"""The preferred width and height of a window, as multiples of the overlap."""
_STRIPED_WINDOW_OVERLAPS = (12, 3)
"""A striped TIFF decodes whole rows, so its windows have few enough rows to fit GDAL's cache."""
_RGB_BAND_NAMES = "red", "green", "blue"
_GDAL_CACHE_BYTES = 144 * 2**20


class OrthophotoSource(Source):
    """Yields overlapping windows of whole tiles, with all the detail that analysis uses according to `tiling`."""

    def __init__(self, path: Path, tiling: Tiling, quiet: bool = False) -> None:
        super().__init__(quiet=quiet)
        self._path = path
        if path.suffix.lower() == MOSAIC_SUFFIX:
            validate_mosaic(path)
        try:
            with open_raster(path) as dataset:
                transform, self._crs = read_georeference(path, dataset)
                self._geotransform = np.array(transform).reshape(3, 3)
                self._size = dataset.width, dataset.height
                self._bands = self._find_rgb_bands(dataset)
                self._white_level = _estimate_white_level(dataset, self._bands)
                is_striped = dataset.block_shapes[0][1] == dataset.width
        except RasterioError as error:
            raise InputError(
                f"{path} cannot be read ({error}): export it again", code="orthophoto_unreadable"
            ) from error
        metres_per_pixel = None
        if self._crs and (self._crs.is_geographic or self._crs.is_projected):
            lon, lat = self._to_lonlat(np.array([self._size]) / 2)
            self.origin = LocalFrame(float(lat[0]), float(lon[0]))
            corners = self._to_ground(np.divide(self._size, 2) + homography.get_corners((1, 1)))
            self.radius_m = float(np.linalg.norm(self._to_ground(homography.get_corners(self._size)), axis=1).max())
            metres_per_pixel = math.sqrt(abs(np.linalg.det([corners[1] - corners[0], corners[3] - corners[0]])))
        elif find_world_file(path):
            self.add_position_warning(
                f"The world file of {path.name} names no coordinate system, so defects are given in pixels. "
                f"Put {path.stem}.prj beside it."
            )
        else:
            self.add_position_warning(f"{path.name} is not georeferenced, so defects are given in pixels.")
        working_scale = tiling.compute_working_scale(metres_per_pixel)
        self._reduction = max(1, int(1 / working_scale))  # GDAL is fastest at integer factors.
        max_window_px = _MAX_WINDOW_SIDE_PX / max(working_scale, 1 / self._reduction)
        tile_side_px = min(tiling.compute_side_px(metres_per_pixel), max_window_px / _MIN_WINDOW_OVERLAPS)
        self._tile_counts = [max(1, round(side / tile_side_px)) for side in self._size]
        if math.prod(self._tile_counts) > MAX_TILE_COUNT:
            raise InputError(
                f"{path} would be cut into over {MAX_TILE_COUNT:,} tiles: split it, or give a larger --tile-m",
                code="orthophoto_too_many_tiles",
            )
        tile_m = tile_side_px * metres_per_pixel if metres_per_pixel else DEFAULT_TILE_M
        window_tiles, self._overlap = _choose_window_tiles(tile_m, max_window_px / tile_side_px, is_striped)
        column_ranges, row_ranges = (
            [
                (start, min(count, start + span))
                for start in range(0, max(1, count - self._overlap), span - self._overlap)
            ]
            for count, span in zip(self._tile_counts, window_tiles, strict=True)
        )
        self._windows = [(columns, rows) for rows in row_ranges for columns in column_ranges]
        self.total_count = len(self._windows)
        self.frames = self._read_frames()

    def shuffle_windows(self, seed: int = 0) -> None:
        """Randomize the order of `frames` before it is consumed, so that its first items are a sample of the site."""
        random.Random(seed).shuffle(self._windows)

    def _to_lonlat(self, pixels: Points) -> tuple[np.ndarray, np.ndarray]:
        with suppress(CPLE_BaseError):
            x, y = homography.transform_points(self._geotransform, pixels).T
            lon, lat = np.array(rasterio.warp.transform(self._crs, "EPSG:4326", x, y))
            if (np.abs(lat) < 90).all() and (np.abs(lon) <= 360).all():
                return lon, lat
        raise InputError(
            f"{self._path} has coordinates outside the domain of its projection: export it again with the right one",
            code="orthophoto_outside_crs",
        )

    def _find_rgb_bands(self, dataset: rasterio.DatasetReader) -> list[int]:
        """Return the 1-based indices of the RGB bands. A multispectral file may name them only in descriptions."""
        descriptions = [(description or "").lower() for description in dataset.descriptions]
        for names in (descriptions, [interpretation.name for interpretation in dataset.colorinterp]):
            if {*_RGB_BAND_NAMES} <= {*names}:
                return [names.index(name) + 1 for name in _RGB_BAND_NAMES]
        if dataset.count > 4 or ColorInterp.cyan in dataset.colorinterp:
            raise InputError(
                f"{self._path} does not declare which bands are red, green and blue: export it as RGB",
                code="orthophoto_bands_unknown",
            )
        if dataset.count < 3 and (dataset.dtypes[0] != "uint8" or ColorInterp.palette in dataset.colorinterp):
            raise InputError(
                f"{self._path} is a height model or a palette map, not a colour image. Give the orthophoto",
                code="orthophoto_not_colour",
            )
        return [1, 2, 3] if dataset.count >= 3 else [1, 1, 1]

    def _to_ground(self, pixels: Points) -> Points:
        if not self.origin:
            return pixels
        lon, lat = self._to_lonlat(pixels)
        return self.origin.to_metres(lat, lon)

    def _read_frames(self) -> Generator[Frame, None, None]:
        tile_size = np.divide(self._size, self._tile_counts)
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES), open_raster(self._path) as dataset:
            for columns, rows in self._windows:
                self.completed_count += 1
                (left, right), (top, bottom) = (np.array([columns, rows]) * tile_size[:, None]).round()
                window = Window(int(left), int(top), int(right - left), int(bottom - top))
                try:
                    frame = self._read_window(dataset, window, (columns[1] - columns[0], rows[1] - rows[0]))
                except RasterioError:
                    self.is_complete = False
                    self.add_warning(
                        f"{self._path.name} is truncated or damaged. The findings cover what could be read."
                    )
                    continue
                if frame:
                    yield frame

    def _read_window(self, dataset: rasterio.DatasetReader, window: Window, grid: tuple[int, int]) -> Frame | None:
        """Return `window` as a frame with `grid` columns and rows of tiles, or None if it is all nodata."""
        height, width = (max(1, side // self._reduction) for side in (window.height, window.width))
        data_mask = np.ones((height, width), bool)
        if MaskFlags.all_valid not in dataset.mask_flag_enums[0]:
            data_mask = dataset.dataset_mask(window=window, out_shape=(height, width)) > _MAX_NODATA_ALPHA
        if not data_mask.any():
            return None
        image = np.empty((height, width, 3), dataset.dtypes[0])
        dataset.read(self._bands, window=window, out=image.transpose(2, 0, 1), resampling=Resampling.average)
        if self._white_level:
            gain = np.float32(255 / self._white_level)
            strips = np.array_split(image, 16)  # A float copy of the whole window would be too large.
            image = np.concatenate([np.clip(np.nan_to_num(strip) * gain, 0, 255).astype(np.uint8) for strip in strips])
        data_mask &= ~find_undeclared_border(image, _MIN_BORDER_TILES * height * width / math.prod(grid))
        offset = window.col_off, window.row_off
        size = window.width, window.height
        matrix = homography.fit_to_mapping(
            lambda pixels: self._to_ground(pixels + offset), homography.get_corners(size)
        )
        return Frame(
            f"{decode_file_name(self._path.name)} at {offset[0]},{offset[1]}",
            size,
            partial(resize_image, image),
            projection=PlanarProjection(matrix, size, is_georeferenced=self.origin is not None),
            grid=grid,
            data_mask=None if data_mask.all() else data_mask,
            overlap_tiles=(self._overlap * (offset[0] > 0), self._overlap * (offset[1] > 0)),
        )


def _choose_window_tiles(tile_m: float, max_side_tiles: float, is_striped: bool) -> tuple[tuple[int, int], int]:
    """Return a window's columns and rows of tiles, at most `max_side_tiles` squared in all, and their overlap."""
    max_side = max(_MIN_WINDOW_OVERLAPS, int(max_side_tiles))
    overlap = min(math.ceil(_OVERLAP_M / tile_m), max_side // _MIN_WINDOW_OVERLAPS)
    width, height = _STRIPED_WINDOW_OVERLAPS if is_striped else _WINDOW_OVERLAPS
    row_count = min(max_side, height * max(2, overlap))
    column_count = min(max_side**2 // row_count if is_striped else max_side, width * max(2, overlap))
    return (column_count, row_count), overlap


def _estimate_white_level(dataset: rasterio.DatasetReader, bands: list[int]) -> float | None:
    """Return the sample value of white, or None for 8-bit data. Sensors seldom use all bits of a 16-bit file."""
    if dataset.dtypes[0] == "uint8":
        return None
    with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        samples = dataset.read(bands, out_shape=(3, 32, 32), masked=True).compressed()
    max_value = float(np.nanmax(samples, initial=1))
    return next((level for level in (1, 255, 1023, 4095, 16383, 65535) if max_value <= level), max_value)
