"""Defaults that made a mission unsafe, or that an autopilot or a ground station did not accept."""

import json
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from skymend.api import waypoints as api
from skymend.town.flights import ORIGIN, FlightProfile, build_lawnmower_route, generate_flights
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.mavlink import serialize_plan
from skymend_client.waypoints.fence import fit_fence
from skymend_client.waypoints.lines import resample_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.planner import plan_route
from skymend_client.waypoints.zones import project_zones
from tests.support.errors import raises_error

FRAME = LocalFrame(*ORIGIN)
PROFILE = FlightProfile(fix_count=600, drift_m=0.5, excursion_count=0)
LOOP = np.array([(0, 0), (200, 0), (200, 100), (0, 100), (0, 0)], float)
STREET_ALTITUDE_M = 400
ROOF_ALTITUDE_M = 425


def fly_route(route, height_m, flight_count=1, seed=0, take_off_altitude_m=None):
    line = np.column_stack([route, np.full(len(route), height_m)])
    flights = generate_flights(line, flight_count=flight_count, seed=seed, profile=PROFILE)
    if take_off_altitude_m is None:
        return flights
    return [
        replace(flight, altitude_m=flight.height_m + take_off_altitude_m, altitude_reference="sea level")
        for flight in flights
    ]


def to_zone(polygon):
    return tuple(
        zip(*(values.tolist() for values in FRAME.to_degrees(np.array(polygon.exterior.coords)[:-1])), strict=True)
    )


def read_page_data(directory):
    text = (directory / "map.html").read_text()
    return json.loads(text.partition('id="data">')[2].partition("</script>")[0])


@pytest.mark.parametrize(("street_count", "roof_count"), [(1, 1), (1, 3), (3, 1), (2, 2)])
@pytest.mark.parametrize("has_altitudes", [True, False])
def test_heights_are_measured_from_home(street_count, roof_count, has_altitudes):
    street = fly_route(LOOP, 55, street_count, 1, STREET_ALTITUDE_M if has_altitudes else None)
    roof = fly_route(
        np.vstack([(-38, 0), LOOP, (-38, 0)]), 30, roof_count, 2, ROOF_ALTITUDE_M if has_altitudes else None
    )
    mission = plan_route(street + roof, PlanOptions()).main_sorties[0].mission
    is_on_roof = FRAME.to_metres(mission.waypoints[0].lat, mission.waypoints[0].lon)[0] < -19
    home_altitude_m = ROOF_ALTITUDE_M if is_on_roof else STREET_ALTITUDE_M
    assert [home_altitude_m + point.height_m for point in mission.waypoints] == pytest.approx(
        [455] * len(mission.waypoints), abs=2.5
    )
    assert mission.home_altitude_m == (pytest.approx(home_altitude_m) if has_altitudes else None)


@pytest.mark.parametrize("heights_m", [(10, 20, 40), (10, 10, 20, 40), (10, 10, 10, 20, 20, 40)])
def test_mission_is_not_below_median_level(heights_m):
    flights = [fly_route(LOOP, height_m, seed=seed)[0] for seed, height_m in enumerate(heights_m)]
    assert plan_route(flights, PlanOptions()).route[:, 2] == pytest.approx(20, abs=1.5)


def test_real_flights_at_three_levels_give_median(real_data, tmp_path):
    summary = api.waypoints(real_data / "flight-logs/repeated-amovfly-triangle", tmp_path)
    assert 19 < summary["min_height_m"] <= summary["max_height_m"] < 23


def test_height_limit_needs_explicit_override():
    flights = fly_route(LOOP, 30)
    with raises_error("mission_above_height_limit", "120", "150", "--max-height"):
        plan_route(flights, PlanOptions(height_m=150))
    assert plan_route(flights, PlanOptions(height_m=150, max_height_m=150)).route[:, 2] == pytest.approx(150)
    assert "over the limit of 120 m" in " ".join(plan_route(fly_route(LOOP, 130), PlanOptions()).notes)


@pytest.mark.parametrize("route", [LOOP, build_lawnmower_route(6, 100, 12)], ids=["loop", "close lanes"])
def test_drones_do_not_climb_through_other_paths(route):
    zone = shapely.box(-40, -40, 40, -12)
    sorties = plan_route(fly_route(route, 30), PlanOptions(drones=4, no_fly=(to_zone(zone),))).main_sorties
    assert len(sorties) == 4
    for sortie, other in permutations(sorties, 2):
        path = resample_line(other.points, 0.5)
        for top in sortie.points[[0, -1]]:
            is_near_column = np.linalg.norm(path[:, :2] - top[:2], axis=1) < 7.5
            assert (path[is_near_column, 2] > top[2] + 4).all()
    for sortie in sorties:
        points = [FRAME.to_metres(waypoint.lat, waypoint.lon) for waypoint in sortie.mission.waypoints]
        assert not shapely.LineString(points).intersects(zone)


@pytest.mark.parametrize(
    ("logged_by", "option", "expected"), [(None, None, 12), ("ardupilot", None, 3), ("px4", "ardupilot", 3)]
)
def test_plan_names_firmware(logged_by, option, expected):
    flights = [replace(flight, autopilot=logged_by) for flight in fly_route(LOOP, 30)]
    mission = plan_route(flights, PlanOptions(autopilot=option)).main_sorties[0].mission
    assert json.loads(serialize_plan(mission))["mission"]["firmwareType"] == expected


def test_fence_fits_px4():
    circle = shapely.Point(100, 50).buffer(42, quad_segs=32)
    plan = plan_route(fly_route(LOOP, 30), PlanOptions(no_fly=(to_zone(circle),)))
    (polygon,) = json.loads(serialize_plan(plan.main_sorties[0].mission))["geoFence"]["polygons"]
    fence = shapely.Polygon(FRAME.to_metres(*np.transpose(polygon["polygon"])))
    assert len(polygon["polygon"]) <= 64
    assert fence.covers(circle)
    assert fence.area < 1.1 * circle.area


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(1, 40))
def test_fence_covers_nearest_zones_and_avoids_route(seed, zone_count):
    generator = np.random.default_rng(seed)
    route = shapely.LineString(LOOP)
    circles = shapely.buffer(shapely.points(generator.uniform(-300, 500, (zone_count, 2))), 25, quad_segs=16)
    circles = sorted((circle for circle in circles if circle.distance(route) > 3), key=route.distance)
    fence, omitted_count = fit_fence(tuple(map(to_zone, circles)), FRAME, [LOOP])
    area = shapely.union_all(project_zones(fence, FRAME))
    assert sum(map(len, fence)) <= 64
    assert not area.intersects(route.buffer(1))
    assert omitted_count <= max(0, len(circles) - 10)
    assert all(area.buffer(0.05).covers(circle) for circle in circles[: len(circles) - omitted_count])


def test_rejected_plan_deletes_only_missions_that_enter_zone(tmp_path):
    flights = fly_route(LOOP, 30)
    api.waypoints(flights, tmp_path)
    with raises_error("mission_above_height_limit"):
        api.waypoints(flights, tmp_path, PlanOptions(height_m=150, no_fly=(to_zone(shapely.box(90, 40, 110, 60)),)))
    assert (tmp_path / "mission.plan").exists()
    with raises_error("no_fly_covers_home"):
        api.waypoints(flights, tmp_path, PlanOptions(no_fly=(to_zone(shapely.box(-9, -9, 9, 9)),)))
    assert not [*tmp_path.glob("mission*"), *tmp_path.glob("*.html")]
    assert api.waypoints(flights, tmp_path)["sorties"]


def test_map_draws_logged_altitudes_without_margin(tmp_path):
    (flight,) = fly_route(LOOP, 30, take_off_altitude_m=400)
    airborne = replace(flight, height_m=flight.height_m - 30, height_reference="first fix").select(slice(100, 500))
    api.waypoints([airborne], tmp_path)
    data = read_page_data(tmp_path)
    assert np.array(data["flights"][0]["points"])[:, 2] == pytest.approx(430, abs=2)
    assert np.array(data["missions"][0]["points"])[:, 2] == pytest.approx(445, abs=2)


def test_map_shows_items_laps_landing_and_prints_whole(tmp_path, page):
    route = np.array([(0, 0), *[(80, 0), (40, 60), (0, 0)] * 5, (-90, 0)], float)
    api.waypoints(fly_route(route, 30), tmp_path, PlanOptions(land_at_end=True))
    items = json.loads((tmp_path / "mission.plan").read_text())["mission"]["items"]
    stops = read_page_data(tmp_path)["missions"][0]["stops"]
    assert sorted(number for stop in stops for number in stop["numbers"]) == [
        item["doJumpId"] for item in items if item["command"] in (16, 22)
    ]
    page.goto((tmp_path / "map.html").as_uri())
    expect(page.locator(".ending")).to_contain_text("5 laps, and lands at the route's end")
    expect(page.get_by_text("Landing", exact=True)).to_be_visible()
    assert page.locator(".direction").count() >= 4
    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    page.wait_for_function("""() => {
        const map = document.getElementById("map").getBoundingClientRect();
        return [...document.querySelectorAll(".item-label")].map((label) => label.getBoundingClientRect())
            .every((box) => box.left > map.left && box.left < map.right && box.bottom < map.bottom);
    }""")
