"""Conversion between degrees and local metres, for sites up to some tens of kilometres across."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

_EQUATORIAL_RADIUS_M = 6378137.0
_ECCENTRICITY_SQUARED = 6.69437999014e-3


def wrap_degrees(degrees: ArrayLike) -> np.ndarray:
    """Wrap `degrees` into [-180, 180]. Values in that range are returned exactly."""
    degrees = np.asarray(degrees, float)
    return degrees - 360 * np.round(degrees / 360)


def _compute_metres_per_degree(lat: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the metres per degree of longitude and of latitude at `lat`, on the WGS 84 ellipsoid."""
    lat_rad = np.radians(lat)
    curvature_term = 1 - _ECCENTRICITY_SQUARED * np.sin(lat_rad) ** 2
    prime_vertical_scale = np.radians(_EQUATORIAL_RADIUS_M) / np.sqrt(curvature_term)
    return prime_vertical_scale * np.cos(lat_rad), prime_vertical_scale * (1 - _ECCENTRICITY_SQUARED) / curvature_term


def compute_distance_m(lat1: ArrayLike, lon1: ArrayLike, lat2: ArrayLike, lon2: ArrayLike) -> np.ndarray:
    """Return the distance between two positions, by an equirectangular projection at their mean latitude."""
    east_scale, north_scale = _compute_metres_per_degree(np.add(lat1, lat2) / 2)
    return np.hypot(wrap_degrees(np.subtract(lon2, lon1)) * east_scale, np.subtract(lat2, lat1) * north_scale)


def compute_geodesic_distance_m(lat1: ArrayLike, lon1: ArrayLike, lat2: ArrayLike, lon2: ArrayLike) -> np.ndarray:
    """Return the distance between two positions, however far apart. It is NaN for a latitude beyond the poles."""
    from pyproj import Geod

    lon1, lat1, lon2, lat2 = np.broadcast_arrays(lon1, lat1, lon2, lat2)
    return np.asarray(Geod(ellps="WGS84").inv(lon1, lat1, lon2, lat2)[2])


@dataclass(frozen=True)
class LocalFrame:
    """Coordinates in metres east and north of the origin `lat`, `lon`. They are continuous across the antimeridian."""

    lat: float
    lon: float

    @classmethod
    def from_median(cls, lat: np.ndarray, lon: np.ndarray) -> Self:
        """Return the frame whose origin is the median of the positions `lat` [n] and `lon` [n]."""
        return cls(float(np.median(lat)), float(wrap_degrees(lon[0] + np.median(wrap_degrees(lon - lon[0])))))

    def to_metres(self, lat: ArrayLike, lon: ArrayLike) -> np.ndarray:
        """Return [..., 2]: east, north."""
        east_scale, north_scale = _compute_metres_per_degree(self.lat)
        east_m = wrap_degrees(np.subtract(lon, self.lon)) * east_scale
        return np.stack([east_m, np.subtract(lat, self.lat) * north_scale], axis=-1)

    def to_degrees(self, metres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the latitude and the longitude of the points `metres` [..., 2 or more]."""
        east_scale, north_scale = _compute_metres_per_degree(self.lat)
        return self.lat + metres[..., 1] / north_scale, wrap_degrees(self.lon + metres[..., 0] / east_scale)
