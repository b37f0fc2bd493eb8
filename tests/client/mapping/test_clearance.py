import re
import shutil

import numpy as np
import pytest

from skymend.api.mapping import Map
from skymend.api.waypoints import PlanOptions, waypoints
from skymend.town import Pose, Town, write_srt
from skymend.town.houses import RIDGE_HEIGHT_M
from skymend.town.town import GROUND_ALTITUDE_M
from skymend_client.fusion.clearance import check_missions
from skymend_client.missions.mission import Mission, Waypoint
from tests.support.errors import raises_error
from tests.support.mapping_scene import SAMPLES_DIRECTORY, TREE, to_town_coordinates

TREE_ROUTE = (22, 24), (24, 24), (36, 24)


def measure_clearance(site_map, height_m, *positions, min_clearance_m=0, tallest_m=None):
    route = tuple(Waypoint(lat, lon, height_m) for lon, lat in Town.to_lonlat(positions))
    return check_missions(site_map, [Mission("north", route, 5)], min_clearance_m, tallest_m)[0]


def parse_suggested_height(error):
    return int(re.findall(r"--height (\d+)", str(error))[0])


def test_clearance_includes_roofs_between_and_beside_waypoints(town_map):
    for route in [(32, 24), (32, 15), (16, 15)], [(25, 10), (25, 20)]:
        assert 0 <= 14 - RIDGE_HEIGHT_M - measure_clearance(town_map, 14, *route) < 2.5
    assert 0 <= 14 - measure_clearance(town_map, 14, (32, 20), (32, 30)) < 2.5


def test_clearance_includes_tree_missing_from_surface(lane_map):
    height_field = lane_map.relief()
    points = to_town_coordinates(lane_map, height_field.grid.to_points(height_field.measured_heights))
    assert np.nanmedian(points[np.linalg.norm(points[..., :2] - TREE[:2], axis=-1) < TREE[3], 2]) < 1

    for tallest_m in None, 0:
        with raises_error("clearance_ceiling", "of north", "m below") as raised:
            measure_clearance(lane_map, 12, *TREE_ROUTE, min_clearance_m=2, tallest_m=tallest_m)
    height_m = parse_suggested_height(raised.value)
    assert TREE[2] + 2 <= height_m < 34
    assert measure_clearance(lane_map, height_m, *TREE_ROUTE, min_clearance_m=2) >= 2


def test_clearance_requires_tallest_outside_map(lane_map):
    route = (22, 24), (24, 24), (24, 524)
    with raises_error("clearance_unmapped", "leg 2 of north", "--tallest"):
        measure_clearance(lane_map, 100, *route)
    assert measure_clearance(lane_map, 100, *route, tallest_m=30) == 70
    with raises_error("clearance_tallest", "below --tallest", "--height 35"):
        measure_clearance(lane_map, 20, *route, min_clearance_m=5, tallest_m=30)
    with raises_error("clearance_other_site"):
        measure_clearance(lane_map, 100, (90_000, 0), (90_100, 0), tallest_m=30)
    with raises_error("option_out_of_range", "--tallest", "nan"):
        measure_clearance(lane_map, 100, *route, tallest_m=float("nan"))


def test_clearance_assumes_flight_level_without_ceiling(tmp_path):
    directory = shutil.copytree(SAMPLES_DIRECTORY / "map-1", tmp_path / "map")
    shutil.copy(SAMPLES_DIRECTORY / "map-1-ceiling" / "ceiling.tif", directory)  # left by a map that this one replaced
    site_map = Map.load(directory)
    with raises_error("clearance_flight_level", "map the photos") as raised:
        measure_clearance(site_map, 30, *TREE_ROUTE, min_clearance_m=5)
    assert parse_suggested_height(raised.value) in (39, 40)
    assert measure_clearance(site_map, 40, *TREE_ROUTE) == pytest.approx(6, abs=0.5)
    assert measure_clearance(site_map, 30, *TREE_ROUTE, tallest_m=20) == 10


def test_clearance_uses_stored_ceiling():
    site_map = Map.load(SAMPLES_DIRECTORY / "map-1-ceiling")
    assert np.nanmin(site_map.ceiling(site_map.grid)) == pytest.approx(GROUND_ALTITUDE_M, abs=3)
    assert 10 < measure_clearance(site_map, 40, *TREE_ROUTE) < 40 - TREE[2]


def test_waypoints_suggests_height_that_clears_roof(town_map, tmp_path):
    log_path = write_srt(
        [Pose(time, 32 - 2 * time, 15, 11, 270) for time in np.arange(0, 8, 0.5)], tmp_path / "low.srt"
    )
    with raises_error("clearance_surface") as raised:
        waypoints(log_path, tmp_path / "plan", PlanOptions(method="all"), site_map=town_map.folder)
    assert re.search(r"only \d\.\d m above", str(raised.value))
    assert 13 <= parse_suggested_height(raised.value) <= 16
    assert not (tmp_path / "plan").exists()
    options = PlanOptions(method="all", height_m=parse_suggested_height(raised.value))
    assert 5 <= waypoints(log_path, tmp_path / "plan", options, site_map=town_map.folder)["clearance_m"] <= 6
