"""Read an OpenDroneMap project directory, or WebODM's unpacked download of one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import laspy
import numpy as np
import rasterio
from pydantic import BaseModel, PositiveFloat, PositiveInt, TypeAdapter

from skymend_client.geometry.camera import View
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.core.rasters import Grid, read_colours, read_heights
from skymend_client.mapping.core.site import Site
from skymend_common.utils.errors import InputError

_BATCH_POINT_COUNT = 1_000_000
_SUPPORTED_PROJECTIONS = "perspective", "brown"


@dataclass(frozen=True)
class OdmProject:
    """The outputs of a project. It has a surface model, a point cloud or both."""

    directory: Path
    orthophoto_path: Path
    dsm_path: Path | None
    dtm_path: Path | None
    cloud_path: Path | None

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Return the project in `directory`, or None if there is none. Raise `InputError` if it is incomplete."""
        patterns = (
            "odm_orthophoto/odm_orthophoto.tif",
            "odm_dem/dsm.tif",
            "odm_dem/dtm.tif",
            "odm_georeferencing/odm_georeferenced_model.la[sz]",
        )
        paths = [next(directory.glob(pattern), None) for pattern in patterns]
        if not any(paths) and not (directory / "opensfm").is_dir():
            return None
        orthophoto_path, dsm_path, dtm_path, cloud_path = paths
        if not orthophoto_path or not (dsm_path or cloud_path):
            raise InputError(
                f"{directory} lacks OpenDroneMap's orthophoto, or both its surface model and its point cloud. "
                "Let it finish, with --dsm, or map its images directory instead",
                code="odm_incomplete_project",
            )
        return cls(directory, orthophoto_path, dsm_path, dtm_path, cloud_path)

    def read_site(self) -> Site:
        """Return the orthophoto's UTM zone, with the origin at its centre."""
        path = self.orthophoto_path
        try:
            with rasterio.open(path) as file:
                epsg = file.crs and file.crs.to_epsg()
                west, south, east, north = file.bounds
                dtype = file.dtypes[0]
        except rasterio.RasterioIOError as error:
            raise InputError(
                f"{path} is not a readable GeoTIFF. Copy it again", code="odm_unreadable_orthophoto"
            ) from error
        if dtype != "uint8":
            raise InputError(
                f"{path} must have uint8 bands, got {dtype}, as from a multispectral camera. Map colour photos",
                code="odm_orthophoto_dtype",
            )
        # Without GPS, OpenDroneMap writes a placeholder UTM zone and puts the corner at 0, 0.
        if not epsg or epsg // 100 not in (326, 327) or abs(west) < 10_000:
            raise InputError(
                f"{path} is not georeferenced in a UTM zone. Map the directory of photos instead",
                code="odm_not_georeferenced",
            )
        return Site(epsg, (float(round((west + east) / 2)), float(round((south + north) / 2))))

    def read_cell_size(self, site: Site) -> float:
        """Return the cell size of the surface model, or without one four times that of the orthophoto."""
        return Grid.from_raster(self.dsm_path or self.orthophoto_path, site).cell_size * (1 if self.dsm_path else 4)

    def read_point_batches(self, site: Site) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield [n, 3] positions and colours from the point cloud, or else from the surface model and orthophoto."""
        extent = Grid.from_raster(self.orthophoto_path, site)
        if self.cloud_path is None:
            assert self.dsm_path
            for tile in Grid.from_raster(self.dsm_path, site).split_tiles(1000):
                heights = read_heights(self.dsm_path, site, tile, "nearest")
                is_finite = np.isfinite(heights)
                yield tile.to_points(heights)[is_finite], read_colours(self.orthophoto_path, site, tile)[is_finite, :3]
            return
        try:
            with laspy.open(self.cloud_path) as file:
                for batch in file.chunk_iterator(_BATCH_POINT_COUNT):
                    positions = np.column_stack([batch.x, batch.y, batch.z]) - (*site.origin, 0)
                    colours = np.column_stack([batch.red, batch.green, batch.blue])
                    relative_positions = extent.to_pixels(positions) / (extent.columns, extent.rows)
                    is_inside = (np.abs(relative_positions - 0.5) < 0.6).all(axis=1)
                    yield positions[is_inside], (colours >> 8 if colours.max() > 255 else colours)[is_inside]
        except (laspy.LaspyException, ValueError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{self.cloud_path} is not a readable coloured point cloud ({error}). Copy it again",
                code="odm_unreadable_cloud",
            ) from error

    def read_views(self, site: Site, photo_directory: Path | None) -> list[View]:
        """Return the cameras of `shots.geojson`, if it exists. `photo_directory` defaults to the project's images."""
        shots_path = self.directory / "odm_report" / "shots.geojson"
        cameras_path = self.directory / "cameras.json"
        if not shots_path.is_file():
            return []
        try:
            stored_cameras = json.loads(cameras_path.read_bytes()) if cameras_path.is_file() else {}
            cameras = TypeAdapter(dict[str, _OdmCamera]).validate_python(stored_cameras)
            features = json.loads(shots_path.read_bytes())["features"]
            shots = [_OdmShot.model_validate(feature["properties"]) for feature in features]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{shots_path} or cameras.json is corrupt: copy it again, or remove it", code="odm_corrupt_cameras"
            ) from error
        return [shot.to_view(cameras, site, photo_directory or self.directory / "images") for shot in shots]


class _OdmCamera(BaseModel, allow_inf_nan=False):
    """An entry of `cameras.json`. OpenSfM measures from the image centre, in units of the longer side."""

    projection_type: str = "perspective"
    width: int = 0
    height: int = 0
    c_x: float = 0
    c_y: float = 0
    k1: float = 0
    k2: float = 0
    p1: float = 0
    p2: float = 0
    k3: float = 0


class _OdmShot(BaseModel, allow_inf_nan=False):
    """The properties of a feature of `shots.geojson`."""

    filename: str
    camera: str = "camera"
    """Older releases omit it."""
    focal: PositiveFloat
    width: PositiveInt
    height: PositiveInt
    translation: tuple[float, float, float]
    """The camera's position, in spite of the name."""
    rotation: tuple[float, float, float]

    def to_view(self, cameras: dict[str, _OdmCamera], site: Site, photo_directory: Path) -> View:
        size = self.width, self.height
        camera_name = self.camera.removeprefix("v2 ")
        same_size_cameras = (camera for camera in cameras.values() if (camera.width, camera.height) == size)
        camera = cameras.get(camera_name) or next(same_size_cameras, _OdmCamera())
        if camera.projection_type not in _SUPPORTED_PROJECTIONS:
            raise InputError(
                f"{camera_name} has the unsupported projection {camera.projection_type}: "
                "remove shots.geojson to import the rest",
                code="odm_unsupported_camera",
            )
        centre_px = size[0] / 2 + camera.c_x * max(size), size[1] / 2 + camera.c_y * max(size)
        distortion = camera.k1, camera.k2, camera.p1, camera.p2, camera.k3
        intrinsics = CameraIntrinsics(camera_name, size, self.focal * max(size), centre_px, distortion)
        rotation = cv2.Rodrigues(np.array(self.rotation))[0].T
        position = np.subtract(self.translation, (*site.origin, 0))
        file_name = Path(self.filename).name
        return View(file_name, (photo_directory / file_name).absolute(), intrinsics, rotation, position)
