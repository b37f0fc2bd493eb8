from dataclasses import replace

import numpy as np
import pytest
import shapely
from scipy.spatial import KDTree

from skymend.town.flights import ORIGIN, ROUTES, FlightProfile, build_lawnmower_route, generate_flights
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.formats import count_items
from skymend_client.waypoints.autoencoder import PatchAutoencoder, reconstruct_flights
from skymend_client.waypoints.comparison import compare_methods
from skymend_client.waypoints.grid import Grid
from skymend_client.waypoints.lines import compute_arc_lengths, resample_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.planner import plan_route
from skymend_client.waypoints.site import build_site
from tests.support.errors import raises_error

SQUARE = np.array([(0, 0), (120, 0), (120, 120), (0, 120), (0, 0)], float)
LOW_NOISE = FlightProfile(fix_count=600, drift_m=0.5, excursion_count=0)


def make_plan(flights, **options):
    return plan_route(flights, PlanOptions(**options))


def to_generator_frame(result, points, origin=ORIGIN):
    """Convert `points` from the frame of the plan `result` to the frame at `origin`."""
    return LocalFrame(*origin).to_metres(*result.site.frame.to_degrees(points))


def compute_route_distances(points, route):
    return shapely.distance(shapely.points(points[:, :2]), shapely.LineString(route[:, :2]))


def test_grid_shape_matches_paper():
    lat = np.array([37.55699322, 37.56040086])
    lon = np.array([126.9987303, 127.0024913])
    assert Grid.from_points(LocalFrame.from_median(lat, lon).to_metres(lat, lon), 5).shape == (67, 77)


def test_autoencoder_rejects_single_flight_excursions():
    line = np.column_stack([np.arange(0, 500, 2.5), np.zeros((200, 2))])
    sideways = line.copy()
    upwards = line.copy()
    sideways[40:60, 1] = upwards[120:140, 2] = 25
    reconstructions = reconstruct_flights([sideways, upwards, line, line + 1, line - 1], 5)
    assert (~reconstructions[0].inlier_mask).nonzero()[0].tolist() == list(range(40, 60))
    assert (~reconstructions[1].inlier_mask).nonzero()[0].tolist() == list(range(120, 140))
    assert reconstructions[2].inlier_mask.all()


def test_autoencoder_beats_vote():
    site = build_site(generate_flights(ROUTES["loop"], seed=1), PlanOptions())
    route = site.frame.to_metres(*LocalFrame(*ORIGIN).to_degrees(ROUTES["loop"]))
    scores = compare_methods(site.flights, PlanOptions(), include_dense=False)
    distances = {score.method: compute_route_distances(score.candidates, route) for score in scores}
    assert distances["autoencoder alone"].max() < 7.5
    assert distances["autoencoder alone"].mean() < 0.6 * distances["vote"].mean()
    assert scores[0].path_m == pytest.approx(1300, rel=0.05)


@pytest.mark.parametrize("shape", ROUTES)
def test_plan_removes_errors_and_keeps_order(shape):
    route = ROUTES[shape]
    result = make_plan(generate_flights(route, seed=1))
    candidates = to_generator_frame(result, result.candidates)
    assert compute_route_distances(candidates, route).max() < 7.5
    assert compute_route_distances(candidates, route).mean() < 1
    assert (KDTree(candidates).query(resample_line(route, 1))[0] <= 5).mean() >= 0.99
    lines = (shapely.LineString(resample_line(line, 4)) for line in (to_generator_frame(result, result.route), route))
    assert shapely.frechet_distance(*lines) < 10
    assert count_items(result.main_sorties[0].mission) <= (1 - 0.8421) * len(candidates)


def test_plan_separates_close_lanes():
    route = build_lawnmower_route(6, 80, 3)
    result = make_plan(generate_flights(route, profile=replace(LOW_NOISE, drift_m=1, fix_count=1000)))
    candidates = to_generator_frame(result, result.candidates)
    for lane in range(6):
        assert (abs(candidates[:, 1] - 3 * lane) < 1).sum() >= 12
    assert compute_route_distances(resample_line(route, 1), to_generator_frame(result, result.route)).max() < 2.5


def test_plan_rejects_single_flight_climb():
    flights = generate_flights(SQUARE, flight_count=4, profile=LOW_NOISE)
    flights[0].height_m[200:260] += 25 * np.hanning(60)
    flights[1].height_m[350:410] -= 20 * np.hanning(60)
    result = make_plan(flights)
    assert result.route[:, 2] == pytest.approx(30, abs=2)
    assert [mask.any() for mask in result.analysis.outlier_masks] == [True, True, False, False]


def test_plan_does_not_average_levels():
    flights = [
        generate_flights(SQUARE, flight_count=1, seed=height_m, profile=replace(LOW_NOISE, height_m=height_m))[0]
        for height_m in (10, 11, 40, 41)
    ]
    assert make_plan(flights).route[:, 2] == pytest.approx(41, abs=2)


def test_plan_aligns_reversed_and_shifted_flights():
    routes = (SQUARE, SQUARE[::-1], np.vstack([SQUARE[2:], SQUARE[1:3]]))
    result = make_plan(
        [generate_flights(route, flight_count=1, seed=seed, profile=LOW_NOISE)[0] for seed, route in enumerate(routes)]
    )
    assert compute_arc_lengths(result.route)[-1] == pytest.approx(480, rel=0.04)
    assert [note.split()[0] for note in result.notes] == ["Home"], "one flight took off at another corner"


def test_plan_keeps_single_flight():
    result = make_plan(generate_flights(SQUARE, flight_count=1, profile=LOW_NOISE))
    assert compute_route_distances(to_generator_frame(result, result.route), SQUARE).max() < 3
    assert "cannot be detected" in result.notes[0]


def test_plan_counts_duplicate_log_once():
    assert "only one flight" in make_plan(generate_flights(SQUARE, flight_count=1, profile=LOW_NOISE) * 2).notes[1]


def test_plan_needs_common_route():
    rng = np.random.default_rng(0)
    outlier_flights = [
        generate_flights(rng.uniform(0, 120, (9, 2)), flight_count=1, profile=LOW_NOISE)[0] for _ in range(4)
    ]
    outlier_flights = [replace(flight, name=f"stray-{number}") for number, flight in enumerate(outlier_flights)]
    with raises_error("route_no_consensus", "stray-0"):
        make_plan(outlier_flights)
    result = make_plan([*generate_flights(SQUARE, flight_count=3, profile=LOW_NOISE), outlier_flights[0]])
    assert "left out: stray-0" in result.notes[0]
    assert compute_route_distances(to_generator_frame(result, result.candidates), SQUARE).max() < 3


def test_plan_rejects_multiple_sites():
    distant_flight = replace(generate_flights(SQUARE, (48.5, 9), 1, profile=LOW_NOISE)[0], name="elsewhere.csv")
    with raises_error(
        "route_multiple_sites", "2 different sites: flight-1, flight-2 at 47.998", "elsewhere.csv at 48.500"
    ):
        make_plan([*generate_flights(SQUARE, flight_count=2, profile=LOW_NOISE), distant_flight])


@pytest.mark.parametrize("origin", [(-33.9, -70.5), (-16.8, 179.9995), (69.6, -179.9995)])
def test_plan_at_any_origin(origin):
    result = make_plan(generate_flights(SQUARE - 60, origin, 3, profile=LOW_NOISE))
    assert compute_route_distances(to_generator_frame(result, result.candidates, origin), SQUARE - 60).max() < 3
    assert all(abs(waypoint.lon) <= 180 for waypoint in result.main_sorties[0].mission.waypoints)


@pytest.mark.parametrize(
    ("method", "keeps_errors"), [("vote", False), ("kmeans", True), ("dense", True), ("all", True)]
)
def test_baseline_methods(method, keeps_errors):
    """The dense network converges on so small a site, and then it has memorised the excursion."""
    flights = generate_flights(SQUARE / 3, flight_count=3, profile=LOW_NOISE)
    flights[0].lon[210:250] += 3e-4 * np.hanning(40)
    result = make_plan(flights, method=method)
    distance = compute_route_distances(to_generator_frame(result, result.candidates), SQUARE / 3)
    assert np.median(distance) < 2
    assert (distance.max() > 7.5) == keeps_errors


def test_dense_network_rejects_large_site():
    with raises_error("dense_too_many_cells", "--cell"):
        make_plan(generate_flights(SQUARE * 6, flight_count=2, profile=LOW_NOISE), method="dense")


def test_autoencoder_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    inputs = rng.random((6, 9))
    targets = rng.random((6, 9)) < 0.4
    network = PatchAutoencoder(rng.normal(0, 0.5, (9, 4)), rng.normal(0.5, 1, (4, 9)))
    cell_weights = np.array([1, 1, 1, 1, 9, 1, 1, 1, 1]) / 9

    def compute_loss():
        _, probabilities = network(inputs)
        return (-np.log(np.where(targets, probabilities, 1 - probabilities)) @ cell_weights).mean()

    gradients = network.compute_gradients(inputs, targets)
    for weights, gradient in zip((network.encoder, network.decoder), gradients, strict=True):
        expected = np.empty_like(weights)
        for index, value in np.ndenumerate(weights.copy()):
            weights[index] = value + 1e-6
            upper_loss = compute_loss()
            weights[index] = value - 1e-6
            expected[index] = (upper_loss - compute_loss()) / 2e-6
            weights[index] = value
        assert abs(expected).max() > 0.01
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-8)
