from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import floyd_warshall
from scipy.spatial import KDTree

from skymend.town.flights import ORIGIN, FlightProfile, build_lawnmower_route, generate_flights
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.formats import count_items
from skymend_client.missions.mavlink import Command, build_mission_items, expand_jumps
from skymend_client.missions.mission import Target
from skymend_client.waypoints.graph import RouteGraph
from skymend_client.waypoints.lines import compute_arc_lengths, project_onto_segments, resample_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.planner import plan_route
from skymend_client.waypoints.routes import solve_round_trip
from skymend_client.waypoints.simplification import Tolerance, simplify_line
from tests.support.errors import raises_error

FRAME = LocalFrame(*ORIGIN)
LOW_NOISE = FlightProfile(fix_count=700, drift_m=0.5, excursion_count=0)
LOOP = np.array([(0, 0, 20), (200, 0, 20), (200, 100, 45), (0, 100, 20), (0, 0, 20)], float)
FLIGHTS = generate_flights(LOOP, flight_count=3, profile=LOW_NOISE)
MAX_HEIGHT_DEFICIT_M = 1.5
OPEN_ROUTE = build_lawnmower_route(3, 100, 30)


def make_plan(flights=FLIGHTS, **options):
    return plan_route(flights, PlanOptions(**options))


def to_position(east, north):
    return tuple(map(float, FRAME.to_degrees(np.array([east, north], float))))


def make_zone(*bounds):
    return (tuple(to_position(*corner) for corner in shapely.box(*bounds).exterior.coords[:-1]),)


def sample_mission(sortie):
    waypoints = sortie.mission.waypoints
    return resample_line(
        np.array([(*FRAME.to_metres(waypoint.lat, waypoint.lon), waypoint.height_m) for waypoint in waypoints]), 1
    )


def assert_flyable(sorties, route=LOOP):
    """Assert that each sortie starts and ends at home, follows `route`, and stays above it within the drift."""
    true_line = resample_line(route if route.shape[1] == 3 else np.column_stack([route, np.full(len(route), 30)]), 0.5)
    for sortie in sorties:
        points = sample_mission(sortie)
        distance, nearest = KDTree(true_line[:, :2]).query(points[:, :2])
        assert distance.max() < 4
        assert (points[:, 2] - true_line[nearest, 2]).min() > -MAX_HEIGHT_DEFICIT_M  # The logged heights drift too.
        assert np.linalg.norm(points[[0, -1], :2], axis=1).max() < 5


def assert_covered(sorties, route=LOOP):
    assert (
        KDTree(np.vstack([sample_mission(sortie) for sortie in sorties])[:, :2])
        .query(resample_line(route[:, :2], 1))[0]
        .max()
        < 5
    )


POLYLINES = st.lists(st.tuples(st.floats(-50, 50), st.floats(-50, 50), st.floats(5, 40)), min_size=2, max_size=6)


@given(POLYLINES, st.floats(0.5, 4))
def test_simplify_keeps_tolerance_order_and_height(corners, tolerance):
    line = resample_line(np.array(corners), 2.5)
    points, index = simplify_line(line, Tolerance(tolerance, tolerance))
    assert (index[0], index[-1]) == (0, len(line) - 1)
    for (first, last), (start, end) in zip(pairwise(index), pairwise(points), strict=True):
        segment = line[first : last + 1]
        assert project_onto_segments(segment[:, :2], start[:2], end[:2])[1].max() <= tolerance + 1e-4
        assert max(start[2], end[2]) >= segment[:, 2].max() - tolerance
    assert (points[:, 2] >= line[index, 2] - 1e-9).all()


def test_simplify_keeps_collinear_laps():
    line = resample_line(np.array([(0, 0, 9), (100, 0, 9)] * 3, float), 2.5)
    assert compute_arc_lengths(simplify_line(line, Tolerance(2, 2))[0])[-1] == pytest.approx(500, abs=15)


@given(POLYLINES, st.floats(0, 1), st.floats(0, 1))
def test_shortest_path_matches_floyd_warshall(corners, start_fraction, goal_fraction):
    graph = RouteGraph([resample_line(np.array(corners), 2.5)], (0, 0), 5, shapely.Polygon())
    ends = (np.array([start_fraction, goal_fraction]) * (len(graph.points) - 1)).astype(int)
    path = graph.find_shortest_path(*ends.tolist())
    assert compute_arc_lengths(graph.points[path])[-1] == pytest.approx(
        graph.compute_distance_matrix(ends)[0, 1], abs=0.2
    )
    assert [path[0], path[-1]] == ends.tolist()
    assert graph.compute_distance_matrix(ends)[0, 1] == pytest.approx(floyd_warshall(graph.adjacency)[*ends])


@given(st.integers(0, 10**6))
def test_round_trip_is_near_optimal(seed):
    positions = np.random.default_rng(seed).uniform(size=(7, 2))
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    trips = np.array([solve_round_trip(distances), *((0, *rest) for rest in permutations(range(1, 7)))])
    costs = distances[trips, np.roll(trips, 1, axis=1)].sum(axis=1)
    assert sorted(trips[0]) == list(range(7))
    assert costs[0] <= 1.15 * costs.min()


def test_open_route_returns_or_lands():
    flights = generate_flights(OPEN_ROUTE, flight_count=2, profile=LOW_NOISE)
    (sortie,) = make_plan(flights).main_sorties
    assert_flyable([sortie], OPEN_ROUTE)
    (one_way,) = make_plan(flights, land_at_end=True).main_sorties
    assert one_way.mission.lands_at_end
    assert one_way.length_m == pytest.approx(sortie.length_m / 2, rel=0.05)
    with raises_error("route_no_landing", "--land-at-end"):
        make_plan([flight.select(slice(600)) for flight in flights], land_at_end=True)


def test_via_follows_shortest_flown_path():
    result = make_plan(via=(to_position(20, 100), to_position(100, 0)))
    assert compute_arc_lengths(result.route)[-1] == pytest.approx(220, abs=8)
    assert_flyable(result.main_sorties)
    with raises_error("targets_out_of_reach", "--reach"):
        make_plan(via=(to_position(100, 50),))


def test_via_detours_around_zone():
    result = make_plan(via=(to_position(20, 100), to_position(100, 0)), no_fly=make_zone(-10, 40, 10, 60))
    assert compute_arc_lengths(result.route)[-1] == pytest.approx(385, abs=10)
    assert_flyable(result.main_sorties)
    assert shapely.LineString(sample_mission(result.main_sorties[0])).distance(shapely.box(-10, 40, 10, 60)) > 2


def test_route_detours_by_flown_branch():
    north, south = ([(0, 0), (60, 0), (100, side), (200, side), (240, 0), (400, 0)] for side in (40, -40))
    flights = [
        flight
        for seed, path in enumerate((north, south))
        for flight in generate_flights(np.array(path), flight_count=3, seed=seed, profile=LOW_NOISE)
    ]
    for side in (40, -40):
        points = sample_mission(make_plan(flights, no_fly=make_zone(140, side - 9, 160, side + 9)).main_sorties[0])
        assert points[:, 0].max() > 395
        assert points[abs(points[:, 0] - 150) < 9, 1] == pytest.approx(-side, abs=3)


def test_zone_blocks_route_or_home():
    assert (
        "no-fly zone"
        in make_plan(
            generate_flights(OPEN_ROUTE, flight_count=2, profile=LOW_NOISE), no_fly=make_zone(40, 20, 60, 40)
        ).notes[0]
    )
    with raises_error("no_fly_covers_home", "--no-fly"):
        make_plan(no_fly=make_zone(-9, -9, 9, 9))


def test_tour_visits_each_target_once():
    offsets = {"c": (150, 110), "a": (50, 5), "d": (-8, 60), "b": (195, 40), "far": (900, 0)}
    offsets |= {f"b{number}": (195, 40) for number in range(4)}
    result = make_plan(targets=tuple(Target(name, *to_position(*offset)) for name, offset in offsets.items()))
    visited = [target.name for waypoint in result.main_sorties[0].mission.waypoints for target in waypoint.targets]
    assert "".join(name[0] for name in visited) in ("abbbbbcd", "dcbbbbba")
    assert "far (70" in result.notes[0]
    assert_flyable(result.main_sorties)


def test_sorties_keep_battery_reserve():
    laps = np.vstack([LOOP, LOOP[1:], LOOP[1:]])
    flights = generate_flights(
        laps, flight_count=2, profile=replace(LOW_NOISE, fix_count=1500, battery_percent_per_minute=12)
    )
    result = make_plan(flights, reserve_percent=40)
    assert 60 * result.performance.drain_percent_per_s == pytest.approx(12, rel=0.02)
    assert len(result.main_sorties) == 2
    assert all(12 * sortie.length_m / sortie.mission.speed_m_s / 60 < 60 for sortie in result.main_sorties)
    assert sum(sortie.length_m for sortie in result.main_sorties) > 0.98 * compute_arc_lengths(laps)[-1]
    assert_flyable(result.main_sorties)
    with raises_error("battery_range_exceeded", "--endurance"):
        make_plan(endurance_min=1)


def test_drones_partition_route():
    laps = np.vstack([LOOP, LOOP[1:], LOOP[1:]])
    sorties = make_plan(
        generate_flights(laps, flight_count=2, profile=replace(LOW_NOISE, fix_count=1500)), drones=3
    ).main_sorties
    assert [sortie.mission.name for sortie in sorties] == ["mission", "mission-drone2", "mission-drone3"]
    assert [sortie.length_m for sortie in sorties] == pytest.approx([605] * 3, rel=0.1)
    assert [sortie.points[:, 2].min() for sortie in sorties] == pytest.approx([20, 25, 30], abs=1.5)
    from_home = [replace(sortie.mission, waypoints=sortie.mission.waypoints[1:-1]) for sortie in sorties[1:]]
    assert_flyable([sorties[0], *(replace(sorties[0], mission=mission) for mission in from_home)])


def test_formats_split_at_their_limits():
    route = np.array([(0, 0), *[(40, 0), (20, 35), (0, 0)] * 36], float)
    result = make_plan(
        generate_flights(route, flight_count=1, profile=replace(LOW_NOISE, fix_count=4000)), endurance_min=60
    )
    assert {
        mission_format.suffix: len(sorties) for mission_format, sorties in result.sorties.items() if len(sorties) > 1
    } == {
        ".kmz": 2,
        ".litchi.csv": 2,
    }
    for mission_format, sorties in result.sorties.items():
        assert all(
            mission_format.item_counter(sortie.mission) <= mission_format.default_item_limit for sortie in sorties
        )
        assert sum(sortie.length_m for sortie in sorties) > 0.9 * compute_arc_lengths(route)[-1]
        assert_flyable(sorties, route)


def test_max_items_splits_route():
    laps = np.vstack([LOOP, LOOP[1:], LOOP[1:]])
    sorties = make_plan(
        generate_flights(laps, flight_count=1, profile=replace(LOW_NOISE, fix_count=1500)), max_items=10
    ).main_sorties
    assert len(sorties) > 1
    assert all(count_items(sortie.mission) <= 10 for sortie in sorties)
    assert_covered(sorties)


def test_height_option_only_raises():
    flights_without_heights = [replace(flight, height_m=None) for flight in FLIGHTS]
    with raises_error("route_no_heights", "--height"):
        make_plan(flights_without_heights)
    assert make_plan(flights_without_heights, height_m=35).route[:, 2] == pytest.approx(35)
    assert make_plan([replace(FLIGHTS[0], height_m=FLIGHTS[0].height_m - 26)]).route[:, 2].min() >= 3
    raised = make_plan(height_m=30)
    assert (raised.route[:, 2].min(), raised.route[:, 2].max()) == pytest.approx((30, 45), abs=1.5)


def test_airborne_altitudes_are_not_heights():
    def make_airborne_flights(reference):
        segments = [flight.select(slice(100, 600)) for flight in FLIGHTS]
        references = {"height_reference": "first fix", "altitude_reference": reference}
        return [
            replace(
                flight, altitude_m=flight.height_m + 420, height_m=flight.height_m - flight.height_m[0], **references
            )
            for flight in segments
        ]

    result = make_plan(make_airborne_flights("sea level"))
    assert result.main_sorties[0].mission.heights_above == "sea level"
    assert result.route[:, 2].min() > 438 + 15
    assert ".kmz" not in [mission_format.suffix for mission_format in result.sorties]
    with raises_error("route_unknown_datum", "--home-altitude"):
        make_plan(make_airborne_flights("unknown"))
    with raises_error("route_unknown_datum", "--home-altitude"):
        make_plan([replace(flight, format="GPX") for flight in make_airborne_flights("sea level")])
    assert make_plan(make_airborne_flights("unknown"), height_m=20).route[:, 2].max() > 43, (
        "the logs climbed 25 m on the way"
    )


def test_log_gap_is_not_bridged():
    gapped_flight = FLIGHTS[0].select(np.r_[:170, 290:700])
    single_plan = make_plan([gapped_flight])
    assert "gap in the log" in " ".join(single_plan.notes)
    assert_flyable(single_plan.main_sorties)
    combined_sorties = make_plan([gapped_flight, FLIGHTS[1]]).main_sorties
    assert_flyable(combined_sorties)
    assert_covered(combined_sorties)
    assert sample_mission(combined_sorties[0])[abs(sample_mission(combined_sorties[0])[:, 1]) < 3, 2] == pytest.approx(
        20, abs=2
    )


def test_laps_are_written_out_where_they_fit():
    route = np.array([(0, 0), *[(60, 0), (30, 50), (0, 0)] * 9], float)
    (sortie,) = make_plan(
        generate_flights(route, flight_count=2, profile=replace(LOW_NOISE, fix_count=1500))
    ).main_sorties
    waypoints = [(waypoint.lat, waypoint.lon, waypoint.height_m) for waypoint in sortie.mission.waypoints]
    for max_item_count, jump_count in ((500, 0), (16, 1)):
        items = build_mission_items(replace(sortie.mission, max_item_count=max_item_count))
        positions = [items[index].position for index in expand_jumps(items) if items[index].command == Command.WAYPOINT]
        assert np.array(positions) == pytest.approx(np.array(waypoints), abs=0.006)
        assert sum(item.command == Command.JUMP for item in items) == jump_count
        assert len(items) <= max_item_count
    assert sortie.length_m == pytest.approx(compute_arc_lengths(route)[-1], rel=0.05)
    assert_flyable([sortie], route)


def test_unknown_endurance_limits_range():
    route = np.array([(0, 0), (5000, 0)], float)
    flights = [replace(generate_flights(route, flight_count=1, profile=LOW_NOISE)[0], battery_percent=None)]
    result = make_plan(flights)
    assert max(sortie.duration_s for sortie in result.main_sorties) < 1.25 * flights[0].duration_s
    assert "--endurance" in " ".join(result.notes)
    assert compute_arc_lengths(result.route)[-1] > 4990
    assert make_plan(flights, endurance_min=60).main_sorties[0].length_m > 9980
    (tour,) = make_plan(
        flights, targets=(Target("near", *to_position(900, 0)), Target("far", *to_position(4900, 0)))
    ).main_sorties
    assert [target.name for waypoint in tour.mission.waypoints for target in waypoint.targets] == ["near"]


def test_speed_is_capped_per_format():
    laps = np.vstack([LOOP, LOOP[1:], LOOP[1:]]) * (4, 4, 1)
    flights = generate_flights(laps, flight_count=1, profile=replace(LOW_NOISE, speed_m_s=25))
    assert make_plan(flights).performance.speed_m_s == 15
    result = make_plan(flights, speed_m_s=25, endurance_min=10)
    by_suffix = {mission_format.suffix: sorties for mission_format, sorties in result.sorties.items()}
    assert (len(by_suffix[".plan"]), len(by_suffix[".kmz"])) == (1, 2)
    assert all(sortie.length_m / sortie.mission.speed_m_s < 480 for sortie in by_suffix[".kmz"])
    assert by_suffix[".kmz"][0].mission.speed_m_s == 15


def test_ambiguous_heights_are_rejected():
    with raises_error("route_ambiguous_heights", "--units"):
        make_plan([replace(FLIGHTS[0], height_doubt="Pass --units")])
    valley, hill = (
        replace(flight, altitude_m=flight.height_m + altitude_m)
        for flight, altitude_m in zip(FLIGHTS, (400, 450), strict=False)
    )
    with raises_error("route_take_off_mismatch", "50 m higher"):
        make_plan([valley, replace(hill, lat=hill.lat + 0.001)])
    with raises_error("mission_above_height_limit", "--drones"):
        make_plan(height_m=118, drones=2)


def test_geofence_has_only_nearby_zones():
    near = make_zone(90, 40, 110, 60)
    antipodal = (((47.9, -171.1), (47.9, -170.9), (48.1, -170.9), (48.1, -171.1)),)
    assert make_plan(no_fly=near + make_zone(9000, 0, 9100, 99) + antipodal).main_sorties[0].mission.no_fly == near
    with raises_error("no_fly_swapped_coordinates", "--no-fly"):
        make_plan(no_fly=(tuple(corner[::-1] for corner in near[0]),))


def test_single_flight_gets_height_margin():
    level_flights = [replace(flight, height_m=np.minimum(flight.height_m, 15)) for flight in FLIGHTS]
    assert make_plan(level_flights[:1]).route[1:-1, 2].min() == pytest.approx(15.5, abs=0.1)
    assert make_plan(level_flights).route[1:-1, 2].min() == pytest.approx(15, abs=0.1)
