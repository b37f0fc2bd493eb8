"""The coordinates of a map: metres east and north of an origin in the local UTM zone, and altitude."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import pyproj
from numpy.typing import ArrayLike

from skymend_client.geometry.geodesy import LocalFrame


@dataclass(frozen=True)
class Site:
    """A coordinate system given by its EPSG code, and the easting and northing of the map's origin in it."""

    epsg: int | None = None
    """None without GPS or ground control: the coordinates are then local, and have no scale."""
    origin: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def from_coordinates(cls, lat: np.ndarray, lon: np.ndarray) -> Self:
        """Return the site in the UTM zone of the median of `lat` and `lon`, with its origin there."""
        centre = LocalFrame.from_median(lat, lon)
        epsg = (32600 if centre.lat >= 0 else 32700) + int((centre.lon + 180) // 6) % 60 + 1
        east, north = _get_projection(epsg)(centre.lon, centre.lat)
        return cls(epsg, (float(round(east)), float(round(north))))

    @property
    def crs(self) -> str | None:
        return f"EPSG:{self.epsg}" if self.epsg else None

    def to_metres(self, lat: ArrayLike, lon: ArrayLike) -> np.ndarray:
        """Return the east and north [..., 2] of `lat` and `lon`, relative to the origin."""
        return np.stack(_get_projection(self.epsg)(lon, lat), axis=-1) - self.origin

    def to_degrees(self, metres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the latitude and longitude of the [..., 2 or more] points `metres`."""
        east = metres[..., 0] + self.origin[0]
        north = metres[..., 1] + self.origin[1]
        lon, lat = _get_projection(self.epsg)(east, north, inverse=True)
        return lat, lon

    @property
    def true_north_deg(self) -> float:
        """The bearing of true north on the grid, clockwise."""
        if not self.epsg:
            return 0.0
        lat, lon = self.to_degrees(np.zeros(2))
        return float(np.degrees(np.arctan2(*self.to_metres(lat + 1e-3, lon))))


@cache
def _get_projection(epsg: int) -> pyproj.Proj:
    return pyproj.Proj(f"EPSG:{epsg}")
