"""Give each further drone a launch point of its own, so that no drone climbs through another's path."""

import numpy as np
import shapely

from skymend_common.utils.errors import InputError

LAUNCH_SEPARATION_M = 10.0
"""The horizontal distance of a climb from the other drones' paths. It allows for the GPS error of both."""
_SEARCH_RADII_M = np.arange(LAUNCH_SEPARATION_M + 1, 150, 3)
_SEARCH_BEARINGS = np.radians(np.arange(0, 360, 10))


def choose_launch_points(
    home: np.ndarray, flown_points: np.ndarray, no_fly: shapely.Geometry, count: int
) -> np.ndarray:
    """Return [count, 2] launch points: the nearest to `home` that are clear of [n, 2] `flown_points` and each other.

    The leg from each to `home` avoids `no_fly`. It may pass over an earlier point, whose drone flies lower.
    """
    directions = np.column_stack([np.sin(_SEARCH_BEARINGS), np.cos(_SEARCH_BEARINGS)])
    candidates = (home + _SEARCH_RADII_M[:, None, None] * directions).reshape(-1, 2)
    points = shapely.points(candidates)
    legs = shapely.linestrings(np.stack([candidates, np.broadcast_to(home, candidates.shape)], axis=1))
    _, distances_m = shapely.STRtree(shapely.points(flown_points)).query_nearest(
        points, return_distance=True, all_matches=False
    )
    is_free = (distances_m >= LAUNCH_SEPARATION_M) & ~shapely.intersects(no_fly, legs)
    indices: list[int] = []
    for _ in range(count):
        if not is_free.any():
            raise InputError(
                f"within {_SEARCH_RADII_M[-1]:.0f} m of home, only {len(indices) + 1} drones can launch "
                f"{LAUNCH_SEPARATION_M:g} m from the others' paths and outside the no-fly zones. Pass fewer --drones",
                code="mission_no_launch_point",
            )
        indices.append(int(is_free.argmax()))
        is_free &= shapely.distance(points, legs[indices[-1]]) >= LAUNCH_SEPARATION_M
    return candidates[indices]
