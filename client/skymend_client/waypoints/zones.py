"""No-fly zones: select those near a site, and build the area that routes must avoid."""

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame, wrap_degrees
from skymend_common.utils.errors import InputError

Zones = tuple[tuple[tuple[float, float], ...], ...]
"""Polygons, as latitude and longitude."""
MAX_ZONE_DISTANCE_M = 2000.0
_MAX_REGION_DISTANCE_M = 100_000.0


def select_nearby_zones(zones: Zones, frame: LocalFrame, flown_points: np.ndarray) -> Zones:
    """Return the `zones` near `flown_points`. A national file has thousands, and an autopilot's geofence only a few."""
    bounds = shapely.box(*flown_points[:, :2].min(axis=0), *flown_points[:, :2].max(axis=0))
    distances_m = shapely.distance(bounds, project_zones(zones, frame))
    if zones and distances_m.min() > _MAX_REGION_DISTANCE_M:
        swapped_zones = tuple(tuple(vertex[::-1] for vertex in zone) for zone in zones)
        if shapely.distance(bounds, project_zones(swapped_zones, frame)).min() < _MAX_REGION_DISTANCE_M:
            raise InputError(
                f"the no-fly zones are {distances_m.min() / 1000:,.0f} km from the flights, but near them if latitude "
                "and longitude are swapped. Put the longitude first in the --no-fly file, as GeoJSON requires",
                code="no_fly_swapped_coordinates",
            )
    return tuple(zone for zone, distance in zip(zones, distances_m, strict=True) if distance < MAX_ZONE_DISTANCE_M)


def build_exclusion_area(zones: Zones, frame: LocalFrame, margin_m: float) -> shapely.Geometry:
    """Return the union of `zones` in `frame`, buffered by `margin_m`."""
    return shapely.union_all(shapely.buffer(project_zones(zones, frame), margin_m))


def project_zones(zones: Zones, frame: LocalFrame) -> np.ndarray:
    def project_zone(zone: np.ndarray) -> shapely.Polygon:
        # Longitudes are unwrapped from the first vertex, so that an antipodal zone does not span the globe.
        lat, lon = zone.T
        metres_per_degree = frame.to_metres(frame.lat, frame.lon + 1)[0]
        east = (wrap_degrees(lon[0] - frame.lon) + wrap_degrees(lon - lon[0])) * metres_per_degree
        return shapely.Polygon(np.column_stack([east, frame.to_metres(lat, lon)[:, 1]]))

    # The default repair method would leave a hole where a ring overlaps itself.
    return shapely.make_valid(np.array([project_zone(np.array(zone)) for zone in zones], object), method="structure")
