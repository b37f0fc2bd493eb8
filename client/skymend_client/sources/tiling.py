"""Choose the grid of tiles into which a frame is cut."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import compute_center_resolution
from skymend_client.sources.frame import Frame
from skymend_client.utils.validation import validate_range
from skymend_common.model.model import Model

PAPER_GRID = (4, 4)
DEFAULT_TILE_M = 11.0
"""The ground that one of the paper's 16 tiles spans from a height of 40 m."""
MIN_SAMPLE_DATA_FRACTION = 0.97
"""A tile with less data is analysed, but does not become a training sample."""
_MAX_TILES_PER_SIDE = 24
_MIN_TILE_PX = 48


@dataclass(frozen=True)
class Tiling:
    """Tile sizes for a model whose input is `tile_px` square."""

    tile_px: int
    tile_m: float | None = None
    """The side of a training tile on the ground, if known."""
    grid: tuple[int, int] | None = None
    """Columns and rows, which override `tile_m`."""
    working_tile_px: float | None = None
    """The largest side at which analysis reads a tile. The default is `tile_px`, which suffices to classify it."""

    def __post_init__(self) -> None:
        validate_range("--tile-m", self.tile_m, ge=0.05, le=2000)
        for count in self.grid or ():
            validate_range("each side of --grid, as in 4x4,", count, ge=1, le=_MAX_TILES_PER_SIDE)

    def choose_grid(self, frame: Frame) -> tuple[int, int]:
        """Return the columns and rows of tiles for `frame`."""
        if grid := frame.grid or self.grid:
            return grid
        if not (self.tile_m and frame.projection and frame.projection.is_georeferenced):
            return PAPER_GRID
        side_px = self.compute_side_px(compute_center_resolution(frame.projection))
        side_px = max(side_px, max(frame.size) / _MAX_TILES_PER_SIDE)
        return max(1, round(frame.size[0] / side_px)), max(1, round(frame.size[1] / side_px))

    def compute_side_px(self, metres_per_pixel: float | None) -> float:
        """Return a tile's side in an image whose ground sample distance is `metres_per_pixel`, or None if unknown."""
        if not metres_per_pixel:
            return self.tile_px
        return max(_MIN_TILE_PX, (self.tile_m or DEFAULT_TILE_M) / metres_per_pixel)

    def compute_working_scale(self, metres_per_pixel: float | None) -> float:
        """Return the largest factor by which analysis resizes an image. At an unknown scale it reads every pixel."""
        if self.working_tile_px and not (self.tile_m and metres_per_pixel):
            return 1.0
        return (self.working_tile_px or self.tile_px) / self.compute_side_px(metres_per_pixel)


def get_model_tile_m(model: Model) -> float | None:
    """Return the ground side of the tiles that `model` was trained on, if it records one."""
    return model.ground_resolution_m and round(model.ground_resolution_m * model.backbone.tile_px, 6)


def compute_valid_tiles(frame: Frame, grid: tuple[int, int], min_data_fraction: float = 0.0) -> np.ndarray:
    """Return bool [rows, columns]: the tiles with over `min_data_fraction` of data, centred in the valid region."""
    is_valid = np.ones(grid[::-1], bool)
    if frame.data_mask is not None:
        data_levels = cv2.resize(frame.data_mask.astype(np.uint8) * 255, grid, interpolation=cv2.INTER_AREA)
        is_valid = data_levels > 255 * min_data_fraction
    if frame.projection and frame.projection.valid_region.area < 0.999 * frame.size[0] * frame.size[1]:
        rows, columns = np.indices(is_valid.shape) + 0.5
        is_valid &= shapely.contains_xy(
            frame.projection.valid_region, columns * frame.size[0] / grid[0], rows * frame.size[1] / grid[1]
        )
    return is_valid
