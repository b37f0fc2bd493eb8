"""Fit no-fly zones into an autopilot's geofence: few vertices, which cover the zones and leave the missions outside."""

from bisect import bisect_left

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.waypoints.zones import MAX_ZONE_DISTANCE_M, Zones, project_zones

MAX_FENCE_VERTICES = 60
"""PX4 stores 64 fence items. Four are left for the inclusion fence that the vehicle may have."""
_TOLERANCES_M = 0.25 * 1.5 ** np.arange(17)
_MAX_CORRIDOR_RADIUS_M = 15.0


def fit_fence(zones: Zones, frame: LocalFrame, paths: list[np.ndarray]) -> tuple[Zones, int]:
    """Return exclusion polygons for `zones`, and the number of zones that are left out of them.

    The polygons only grow, and never reach the [n, 3] `paths`. If that is not enough, the farthest zones are left out.
    """
    if sum(map(len, zones)) <= MAX_FENCE_VERTICES:
        return zones, 0
    route = shapely.union_all([shapely.LineString(path[:, :2]).simplify(0.1) for path in paths])
    polygons = shapely.intersection(
        project_zones(zones, frame), route.envelope.buffer(MAX_ZONE_DISTANCE_M, quad_segs=1)
    )
    distances_m = shapely.distance(route, polygons)
    polygons = polygons[distances_m.argsort()]
    corridor_radius_m = min(0.75 * np.nanmin(distances_m), _MAX_CORRIDOR_RADIUS_M)
    corridor = route.buffer(corridor_radius_m, quad_segs=1, join_style="mitre", mitre_limit=1.3)

    def cover_nearest(zone_count: int) -> list[np.ndarray] | None:
        return _cover_area(shapely.union_all(polygons[:zone_count]), corridor)

    zone_count = len(polygons)
    if (rings := cover_nearest(zone_count)) is None:
        zone_count = bisect_left(range(1, zone_count), True, key=lambda count: cover_nearest(count) is None)
        rings = (cover_nearest(zone_count) if zone_count else None) or []
    fence = tuple(tuple(zip(*(values.tolist() for values in frame.to_degrees(ring)), strict=True)) for ring in rings)
    return fence, len(zones) - zone_count


def _cover_area(area: shapely.Geometry, corridor: shapely.Geometry) -> list[np.ndarray] | None:
    """Return the tightest rings within the vertex limit that cover `area` and stay outside `corridor`, or None."""
    corridor_core = corridor.buffer(-0.05)
    for tolerance_m in _TOLERANCES_M:
        simplified = area.simplify(tolerance_m)
        for grown in (simplified.buffer(1.05 * tolerance_m, join_style="mitre"), _enclose_parts(area, tolerance_m)):
            parts = shapely.get_parts(grown.difference(corridor))
            rings = shapely.get_exterior_ring(parts[shapely.intersects(parts, area)])
            if (shapely.get_num_coordinates(rings) - 1).sum() > MAX_FENCE_VERTICES:
                continue
            fence = shapely.union_all(shapely.polygons(rings))
            if fence.buffer(0.01).covers(area) and not fence.intersects(corridor_core):
                return [shapely.get_coordinates(ring)[:-1] for ring in rings]
    return None


def _enclose_parts(area: shapely.Geometry, tolerance_m: float) -> shapely.Geometry:
    """Return a rectangle around each cluster of the parts of `area` that are within twice `tolerance_m`."""
    clusters = shapely.get_parts(area.buffer(tolerance_m, quad_segs=1))
    return shapely.union_all(shapely.oriented_envelope(shapely.intersection(clusters, area)))
