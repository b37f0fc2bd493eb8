"""The generated town that the mapping tests share, and its ground truth."""

from functools import cache
from pathlib import Path

import numpy as np

from skymend.town import Camera, Pose, Town
from skymend.town.houses import ExtrudedTown
from skymend.town.town import GROUND_ALTITUDE_M, SOUTH_WEST

CAMERA = Camera(640, 480)
SMALL_CAMERA = Camera(400, 300)
TREE = 32, 24, 14, 2.5
"""East, north, height and radius, in metres."""
SAMPLES_DIRECTORY = Path(__file__).parents[1] / "client" / "mapping" / "samples"


@cache
def get_raised_town():
    """Return one town block with extruded houses."""
    return ExtrudedTown(Town.generate(1, blocks=(1, 1)))


def make_lane_poses(count=4, north_m=24.0, first_m=14.0, step_m=9.0):
    """Return `count` nadir poses at a height of 34 m, `step_m` apart and eastwards from `first_m`."""
    return [Pose(2.0 * index, first_m + step_m * index, north_m, 34.0, 90.0) for index in range(count)]


def to_town_coordinates(site_map, points):
    """Convert [..., 3] `points` from the coordinates of `site_map` to those of the town."""
    return points + np.append(np.subtract(site_map.site.origin, SOUTH_WEST), -GROUND_ALTITUDE_M)


def compute_height_errors(site_map):
    """Return the mapped minus the true height of each surface cell inside the town; NaN in holes."""
    surface = site_map.relief()
    points = to_town_coordinates(site_map, surface.grid.to_points(surface.measured_heights))
    is_inside = ((points[..., :2] > 0) & (points[..., :2] < get_raised_town().town.size_m)).all(axis=-1)
    return (points[..., 2] - get_raised_town().get_heights(points[..., :2]))[is_inside]
