"""The town: a flat, georeferenced image, with the object under each pixel and the outline of each defect."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import pyproj
import shapely
from numpy.typing import ArrayLike

from skymend.town.canvas import Canvas
from skymend.town.damage import paint_damage
from skymend.town.scenery import BLOCK_M, paint_town

CRS = "EPSG:32632"
SOUTH_WEST = 500_000.0, 5_316_000.0
"""On the zone's central meridian, where grid north is true north."""
GROUND_ALTITUDE_M = 420.0


@dataclass(frozen=True)
class KnownDefect:
    object: str
    outline_m: shapely.Polygon
    """East and north of the town's south-west corner."""

    @property
    def area_m2(self) -> float:
        return self.outline_m.area

    @property
    def outline_lonlat(self) -> shapely.Polygon:
        return shapely.transform(self.outline_m, Town.to_lonlat)


@dataclass(frozen=True, eq=False)
class Town:
    image: np.ndarray
    """RGB [h, w, 3], north up."""
    intact_image: np.ndarray
    """The image without defects. It repeats beyond the town's edge."""
    object_map: np.ndarray
    """[h, w] indices into `canvas.OBJECTS`."""
    damage_mask: np.ndarray
    """[h, w], 255 on a defect."""
    defects: tuple[KnownDefect, ...]
    resolution_m: float

    @classmethod
    def generate(
        cls,
        seed: int = 0,
        *,
        blocks: tuple[int, int] = (2, 2),
        defects_per_block: int = 6,
        gap_m: float = 6.0,
        solar: bool = False,
        resolution_m: float = 0.05,
    ) -> Self:
        """Generate a town of `blocks` (east, north) blocks of 64 by 48 m, with defects at least `gap_m` apart.

        For one `seed`, a larger `defects_per_block` keeps the earlier defects.
        """
        size_m = blocks[0] * BLOCK_M[0], blocks[1] * BLOCK_M[1]
        canvas = Canvas(size_m, resolution_m, np.random.default_rng(seed))
        paint_town(canvas, blocks, solar)
        intact_image = canvas.image.copy()
        damage_mask = np.zeros_like(canvas.object_map)
        defects = []
        for object_name, outline in paint_damage(canvas, defects_per_block * blocks[0] * blocks[1], gap_m):
            window, alpha_mask = canvas.rasterize_shape(outline)
            damage_mask[window][alpha_mask > 127] = 255
            defects.append(
                KnownDefect(object_name, shapely.transform(outline, lambda xy: xy * (1, -1) + (0, size_m[1])))
            )
        return cls(canvas.image, intact_image, canvas.object_map, damage_mask, tuple(defects), resolution_m)

    @property
    def size_m(self) -> tuple[float, float]:
        return self.image.shape[1] * self.resolution_m, self.image.shape[0] * self.resolution_m

    @property
    def metres_to_pixels(self) -> np.ndarray:
        """The 3 by 3 map from (east, north, 1) to (column, row, 1), with pixel centres at whole numbers."""
        scale = 1 / self.resolution_m
        return np.array([[scale, 0, -0.5], [0, -scale, self.image.shape[0] - 0.5], [0, 0, 1]])

    def repaired(self, defects: Collection[KnownDefect]) -> Self:
        """Return a copy of the town without `defects`."""
        image = self.image.copy()
        damage_mask = self.damage_mask.copy()
        for defect in defects:
            west, south, east, north = defect.outline_m.buffer(0.3).bounds
            corners_px = (self.metres_to_pixels @ [[west, east], [north, south], [1, 1]]).astype(int)
            (left, right), (top, bottom), _ = corners_px
            image[top:bottom, left:right] = self.intact_image[top:bottom, left:right]
            damage_mask[top:bottom, left:right] = 0
        remaining_defects = tuple(defect for defect in self.defects if defect not in defects)
        return replace(self, image=image, damage_mask=damage_mask, defects=remaining_defects)

    @staticmethod
    def to_lonlat(east_north_m: ArrayLike) -> np.ndarray:
        east, north = np.add(east_north_m, SOUTH_WEST).T
        return np.stack(_get_utm_projection()(east, north, inverse=True), axis=-1)

    @staticmethod
    def to_metres(lonlat: ArrayLike) -> np.ndarray:
        return np.stack(_get_utm_projection()(*np.asarray(lonlat).T), axis=-1) - SOUTH_WEST


@cache
def _get_utm_projection() -> pyproj.Proj:
    return pyproj.Proj(CRS)
