"""A finished map on disk. `map.json` is written last, so a directory that has it holds a complete map."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from skymend_client.geometry.camera import View
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.rasters import Grid, read_colours, read_heights
from skymend_client.mapping.core.serialization import StoredIntrinsics, StoredSite
from skymend_client.mapping.core.site import Site
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import locate_decoded_path

FORMAT_VERSION = 1
RECORD_FILE = "map.json"
DSM_FILE = "dsm.tif"
DTM_FILE = "dtm.tif"
CEILING_FILE = "ceiling.tif"
ORTHOPHOTO_FILE = "orthophoto.tif"
CLOUD_FILE = "cloud.laz"
CAMERAS_FILE = "cameras.geojson"
MESH_FILE = "mesh.glb"
REPORT_FILE = "report.html"
VIEW_FILE = "view.html"
MAP_FILES = (
    RECORD_FILE,
    DSM_FILE,
    DTM_FILE,
    CEILING_FILE,
    ORTHOPHOTO_FILE,
    CLOUD_FILE,
    CAMERAS_FILE,
    MESH_FILE,
    REPORT_FILE,
    VIEW_FILE,
)

Vector = tuple[float, float, float]


class NewerMapError(InputError):
    """The map's format version is newer than this release supports."""


class _StoredModel(BaseModel):
    """A part of `map.json`. Its field names are the stored keys and belong to the public API."""

    model_config = ConfigDict(frozen=True)


class PhotoRecord(_StoredModel):
    """The pose of a registered photo, and how well it fits."""

    name: str
    path: str
    """Relative to the map's directory."""
    lens: int
    """An index into `MapRecord.lenses`."""
    rotation: tuple[Vector, Vector, Vector]
    position: Vector
    tie_points: int | None = None
    reprojection_error_px: float | None = None
    gps_offset_m: float | None = None


class ControlResult(_StoredModel):
    """The residual at a ground control point, and the number of `photos` that mark it."""

    name: str
    photos: int
    error_m: Vector
    """The mapped minus the surveyed position: east, north and up."""


class MapQuality(_StoredModel):
    """Quality figures. `placed` counts the registered photos among all `photos`."""

    photos: int
    placed: int
    reprojection_error_px: float | None = None
    """The mean over all observations, in pixels of the original photos."""
    tie_points: int | None = None
    median_overlap: float | None = None
    """The median number of photos that cover a surface cell."""
    area: float = 0.0
    """The area that has heights, in square metres if the map has a scale."""
    cloud_points: int = 0
    control: tuple[ControlResult, ...] = ()
    left_out: dict[str, str] = {}
    """The reason for each excluded photo, by its name."""
    notes: tuple[str, ...] = ()
    """The warnings of the run."""


class MapRecord(_StoredModel):
    """The content of `map.json`."""

    version: int = FORMAT_VERSION
    source: str
    site: StoredSite
    take_off_altitude_m: float | None
    quality: MapQuality
    lenses: tuple[StoredIntrinsics, ...]
    photos: tuple[PhotoRecord, ...]
    ceiling: bool = False
    """Whether `ceiling.tif` belongs to this map. Only Skymend's own dense stereo produces one."""


@dataclass(frozen=True)
class Map:
    """A finished map: its directory `folder` and the content of its `map.json`. Rasters are read on demand."""

    folder: Path
    record: MapRecord

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """Open the map in the directory `folder`. Raise `InputError` if it is missing, corrupt or too new."""
        path = Path(folder, RECORD_FILE)
        if not path.is_file():
            raise InputError(
                f"{folder} contains no finished map: make or finish it with `skymend map PHOTOS --out {folder}`",
                code="map_not_found",
            )
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise NewerMapError(
                    f"{path} has format version {stored['version']}, from a newer Skymend: upgrade to open it",
                    code="map_newer_format",
                )
            return cls(Path(folder), MapRecord.model_validate(stored))
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{path} is corrupt: run `skymend map` again", code="map_corrupt") from error

    def save(self) -> None:
        """Write `map.json`, which marks the map as complete."""
        write_atomic(self.folder / RECORD_FILE, self.record.model_dump_json())

    @property
    def site(self) -> Site:
        """The coordinate system and its origin."""
        return self.record.site

    @property
    def quality(self) -> MapQuality:
        """The photo counts, errors and warnings of the reconstruction."""
        return self.record.quality

    @cached_property
    def grid(self) -> Grid:
        """The grid of the surface model."""
        return Grid.from_raster(self.folder / DSM_FILE, self.site)

    @cached_property
    def orthophoto_grid(self) -> Grid:
        """The grid of the orthophoto."""
        return Grid.from_raster(self.folder / ORTHOPHOTO_FILE, self.site)

    @cached_property
    def views(self) -> Sequence[View]:
        """The registered photos with their intrinsics and poses."""
        directory = self.folder.resolve()
        return [
            View(
                photo.name,
                Path(os.path.normpath(locate_decoded_path(directory, photo.path))),
                self.record.lenses[photo.lens],
                np.array(photo.rotation),
                np.array(photo.position),
            )
            for photo in self.record.photos
        ]

    def require_scale(self, purpose: str) -> None:
        """Raise an `InputError` that names `purpose` unless the map is georeferenced."""
        if not self.site.epsg:
            raise InputError(
                f"{self.folder} has no scale or georeference, which {purpose} needs: map it with GPS tags or --gcp",
                code="map_no_scale",
            )

    def heights(self, grid: Grid, resampling: str = "average") -> np.ndarray:
        """Return the surface model on `grid`, with NaN for no data. `resampling` names a GDAL method."""
        return read_heights(self.folder / DSM_FILE, self.site, grid, resampling)

    @property
    def has_ceiling(self) -> bool:
        """Whether the map has its own `ceiling.tif`."""
        return self.record.ceiling and (self.folder / CEILING_FILE).is_file()

    def ceiling(self, grid: Grid) -> np.ndarray:
        """Return, on `grid`, the altitude above which the photos show free space; NaN where they show none."""
        if not self.has_ceiling:
            return np.full(grid.shape, np.nan, np.float32)
        stored_grid = Grid.from_raster(self.folder / CEILING_FILE, self.site)
        # Resampling would replace an unknown altitude with that of a neighbour.
        altitudes = np.nan_to_num(read_heights(self.folder / CEILING_FILE, self.site, stored_grid, "nearest"), nan=1e9)
        # Dilate by one more stored cell, since photos see through the thin edge of a tree crown.
        kernel_size = 2 * int(np.ceil(grid.cell_size / stored_grid.cell_size / 2 + 0.5)) + 1
        altitudes = np.pad(cv2.dilate(altitudes, np.ones((kernel_size, kernel_size), np.uint8)), 1, constant_values=1e9)
        cells = np.floor(stored_grid.to_pixels(grid.to_points(np.zeros(grid.shape)))).astype(int) + 1
        sampled = altitudes[cells[..., 1].clip(0, stored_grid.rows + 1), cells[..., 0].clip(0, stored_grid.columns + 1)]
        return np.where(sampled < 1e8, sampled, np.float32(np.nan))

    def relief(self, cells: float = 25e6) -> HeightField:
        """Return the whole surface model as a height field, downsampled to at most about `cells` cells."""
        grid = self.grid.limit_cell_count(cells)
        return HeightField(grid, self.heights(grid, "nearest" if grid == self.grid else "average"))

    def terrain(self) -> HeightField:
        """Return the terrain model (the bare ground), downsampled to at most about 250,000 cells."""
        grid = self.grid.limit_cell_count(250_000)
        return HeightField(grid, read_heights(self.folder / DTM_FILE, self.site, grid))

    def colours(self, grid: Grid) -> np.ndarray:
        """Return the orthophoto on `grid`, as RGBA."""
        return read_colours(self.folder / ORTHOPHOTO_FILE, self.site, grid)

    def texture(self, grid: Grid, side_px: int) -> np.ndarray:
        """Return the orthophoto over the extent of `grid` as RGBA, at most `side_px` long and never upsampled."""
        scale = min(side_px / max(grid.shape), grid.cell_size / self.orthophoto_grid.cell_size)
        rows, columns = (max(1, round(side * scale)) for side in grid.shape)
        return self.colours(replace(grid, cell_size=grid.cell_size / scale, rows=rows, columns=columns))
