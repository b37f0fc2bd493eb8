"""A stored inspection of a drawn site, made without a model: a road, two lawns and two houses, with exact outlines."""

from datetime import UTC, datetime

import cv2
import numpy as np
import shapely
from shapely import affinity

from skymend_client.geometry import homography
from skymend_client.imaging.crops import encode_jpeg, encode_mask
from skymend_client.inspection.results.assets.detection import detect_assets
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Building, Defect, ImageRecord, Inspection
from skymend_client.inspection.results.repair_plan import refresh_inspection
from skymend_client.inspection.results.storage import save_inspection

ORIGIN = 9.1, 48.7
MEDIA = "media-0"
ROAD = shapely.box(-75, -4, 75, 4)
LAWNS = shapely.box(-60, 6, -40, 16), shapely.box(40, 6, 60, 16)
HOUSES = shapely.box(-20, 8, -10, 16), shapely.box(10, 8, 20, 16)


class DrawnSite:
    """Writes to `directory`. Shapes are given in metres along and across the road, which runs at `angle_deg`."""

    def __init__(self, directory, angle_deg=0.0, is_located=True):
        self.directory = directory
        self.defects = []
        self._angle_deg = angle_deg
        self._is_located = is_located
        (directory / MEDIA).mkdir(parents=True)

    def to_plane(self, shape):
        rotated = affinity.rotate(shape, self._angle_deg, (0, 0))
        return rotated if self._is_located else shapely.transform(rotated, lambda points: points * 100)

    def add_crack(self, points, width_m=0.004, metres_per_pixel=0.01):
        """Add a crack along `points`, or along each list in it, under a mask that is 6 px wider."""
        line = shapely.MultiLineString(points if isinstance(points[0], list) else [points])
        mask_shape = line.buffer(width_m / 2 + 3 * metres_per_pixel)
        return self.add_defect("road", mask_shape, line.buffer(width_m / 2), metres_per_pixel)

    def add_defect(self, object_name, shape, dark_shape=None, metres_per_pixel=0.05, texture=None, **fields):
        outline = self.to_plane(shape)
        pixel_size = metres_per_pixel * (1 if self._is_located else 100)
        corner = np.subtract(outline.bounds[:2], 20 * pixel_size)
        size = tuple((np.subtract(outline.bounds[2:], corner) / pixel_size + 20).astype(int).tolist())
        to_plane = homography.make_translation(*corner) @ homography.make_scaling(pixel_size, pixel_size)
        light = np.full(size[::-1], 0.25) if texture is None else cv2.resize(texture, size)
        if dark_shape:
            light *= 1 - 0.9 * _draw_coverage(self.to_plane(dark_shape), to_plane, size)
        defect_id = f"D{len(self.defects) + 1:04}"
        mask_path = f"{MEDIA}/{defect_id}.mask.png"
        (self.directory / mask_path).write_bytes(encode_mask(_draw_coverage(outline, to_plane, size) > 0.5))
        picture = self._write_image(defect_id, light, to_plane)
        values = {"grade": 1, "damage_ratio": 0.05, "confidence": 0.9, **fields}
        self.defects.append(
            Defect(id=defect_id, object=object_name, outline=outline, picture=picture, mask=mask_path, **values)
        )
        return defect_id

    def save_inspection(self):
        """Write the inspection, and return it."""
        unit = 1 if self._is_located else 100
        to_plane = homography.make_scaling(unit / 4, unit / 4) @ homography.make_translation(-320, -320)
        light = 0.1 + 0.15 * _draw_coverage(self.to_plane(ROAD), to_plane, (640, 640), 1)
        cells = np.indices((160, 160)).reshape(2, -1).T - 80
        object_indices = np.zeros(len(cells), np.uint16)
        for index, shapes in enumerate(([ROAD], LAWNS, HOUSES), 1):
            object_indices[shapely.contains_xy(self.to_plane(shapely.union_all(shapes)), (cells + 0.5) * unit)] = index
        names = np.array(["other", "road", "lawn", "roof"])
        resolutions = np.where(object_indices, 0.01, np.inf)
        coverage = Coverage(
            self._is_located, unit, 8 * unit, 25 * unit, names, cells, object_indices, np.zeros(len(cells)), resolutions
        )
        coverage.save(self.directory, MEDIA)
        inspection = Inspection(
            source="site",
            model="none",
            objects=tuple(names),
            created=datetime(2026, 1, 1, tzinfo=UTC),
            media=MEDIA,
            origin=ORIGIN if self._is_located else None,
            frames_analysed=1,
            views=(self._write_image("view-1", light, to_plane),),
            defects=tuple(self.defects),
            assessed_fraction=coverage.assessed_fraction,
            buildings=(Building(object="roof", outline=self.to_plane(HOUSES[0]), located=self._is_located),),
        )
        inspection = inspection.model_copy(update={"assets": detect_assets(inspection, coverage)})
        inspection = refresh_inspection(self.directory, inspection)
        save_inspection(self.directory, inspection)
        return inspection

    def _write_image(self, name, light, to_plane):
        gray = (255 * cv2.GaussianBlur(light, (0, 0), 0.6).clip(0, 1) ** (1 / 2.2)).astype(np.uint8)
        (self.directory / MEDIA / f"{name}.jpg").write_bytes(encode_jpeg(np.dstack([gray] * 3)))
        size = gray.shape[::-1]
        return ImageRecord(
            path=f"{MEDIA}/{name}.jpg",
            size=size,
            to_plane=tuple(to_plane.ravel()),
            located=self._is_located,
            frame="site.jpg",
            box_px=(0, 0, *size),
            tile_px=100,
        )


def _draw_coverage(outline, to_plane, size, supersampling=5):
    """Return the fraction of each pixel of an image of `size` that `outline` covers."""
    from rasterio import Affine, features

    transform = Affine(*(to_plane[:2] / [supersampling, supersampling, 1]).ravel())
    canvas = features.rasterize(
        [(outline, 255)], np.multiply(size[::-1], supersampling).tolist(), transform=transform, dtype=np.uint8
    )
    return cv2.resize(canvas, size, interpolation=cv2.INTER_AREA) / 255
