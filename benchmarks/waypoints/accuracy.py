"""Score each method's candidates against the true route, on generated and on real flights.

python -m benchmarks.waypoints.accuracy generated [--seeds 10] [--drift 2.5] [--dense]
python -m benchmarks.waypoints.accuracy real [--dense]
"""

import argparse
import json
import logging
from collections import defaultdict

import numpy as np
import shapely
from pymavlink import mavutil
from scipy.spatial import KDTree

from benchmarks.measure import DATA_DIRECTORY
from skymend.town.flights import ORIGIN, ROUTES, FlightProfile, generate_flights
from skymend_client.flight_logs.reading import read_log
from skymend_client.flight_logs.track import Track
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.formats import count_items
from skymend_client.waypoints.candidates import compute_lane_means
from skymend_client.waypoints.comparison import MethodScore, compare_methods, score_candidates
from skymend_client.waypoints.consensus import find_consensus
from skymend_client.waypoints.lines import resample_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.planner import plan_route
from skymend_common.utils.errors import InputError

FIRST_SEED = 200
"""Lower seeds are development data."""
COLUMNS = {
    "Candidates": "{:.0f}",
    "Over 7.5 m off": "{:.1f}",
    "Mean distance, m": "{:.2f}",
    "Route covered, %": "{:.2f}",
    "Summed distance, km": "{:.1f}",
    "Path, km": "{:.2f}",
}


def compute_metrics(score: MethodScore, truth: list[np.ndarray]) -> list[float]:
    distances = shapely.distance(shapely.points(score.candidates), shapely.MultiLineString(truth))
    coverage = KDTree(score.candidates).query(np.vstack([resample_line(line, 1) for line in truth]))[0] <= 5
    paper_metrics = score.summed_distance_m / 1000, score.path_m / 1000
    return [len(distances), (distances > 7.5).sum(), distances.mean(), 100 * coverage.mean(), *paper_metrics]


def evaluate_methods(
    logs: list[Track], truth: list[tuple], dense: bool = False
) -> tuple[dict[str, list[float]], float]:
    """Return each method's metrics, and the reduction in percent from candidates to mission items."""
    plan = plan_route(logs, PlanOptions())
    flights = plan.site.flights
    cell_m = plan.options.cell_m
    scores = compare_methods(flights, plan.options, include_dense=dense)
    if aligned := find_consensus(flights, [np.ones(len(flight.points), bool) for flight in flights], cell_m):
        means = compute_lane_means([aligned.route, *aligned.branches], cell_m)
        scores.append(score_candidates("alignment alone", means, flights, plan.route))
    scores.append(
        score_candidates("every position", np.vstack([flight.positions for flight in flights]), flights, plan.route)
    )
    lines = [plan.site.frame.to_metres(*line) for line in truth]
    items = sum(count_items(sortie.mission) for sortie in plan.main_sorties)
    return {score.method: compute_metrics(score, lines) for score in scores}, 100 * (1 - items / len(plan.candidates))


def print_rows(title: str, rows: dict[str, list[list[float]]], columns: dict[str, str] = COLUMNS) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, runs in rows.items():
        cells = (pattern.format(value) for pattern, value in zip(columns.values(), np.mean(runs, axis=0), strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


def evaluate_generated(seed_count: int, drift_m: float, dense: bool, shapes: list[str]) -> None:
    by_method = defaultdict(list)
    by_shape = {}
    for shape in shapes:
        runs = []
        for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
            flights = generate_flights(ROUTES[shape], seed=seed, profile=FlightProfile(drift_m=drift_m))
            scores, reduction_percent = evaluate_methods(
                flights, [LocalFrame(*ORIGIN).to_degrees(ROUTES[shape])], dense
            )
            for name, values in scores.items():
                by_method[name].append(values)
            runs.append([*scores["autoencoder"][1:4], reduction_percent])
        distances, distance, coverage, reduction_percent = np.transpose(runs)
        by_shape[shape] = [
            [(distances > 0).sum(), distance.mean(), distance.max(), coverage.min(), reduction_percent.min()]
        ]
    print_rows("Method", by_method)
    print("\nRuns with a candidate over 7.5 m off:")
    print({name: int((np.array(runs)[:, 1] > 0).sum()) for name, runs in by_method.items()})
    shape_columns = ("Mean distance, m", "Worst run, m", "Minimum covered, %", "Fewer items, at least, %")
    print_rows("Shape", by_shape, {"Runs with one over 7.5 m off": "{:.0f}"} | dict.fromkeys(shape_columns, "{:.2f}"))


def read_commanded_waypoints(path: str) -> tuple[np.ndarray, ...]:
    log = mavutil.mavlink_connection(path)
    items = {}
    while item := log.recv_match(type="MISSION_ITEM_INT"):
        if item.seq and item.x:  # Item 0 is home.
            items[item.seq] = (item.x / 1e7, item.y / 1e7)
    return tuple(np.transpose([items[seq] for seq in sorted(items)]))


def evaluate_real(dense: bool) -> None:
    directory = DATA_DIRECTORY / "flight-logs"
    expected = json.loads((directory / "expected.json").read_text())
    ubc = [
        read_commanded_waypoints(str(min(directory.glob("repeated-ubc-tlog/*.tlog"))))
    ]  # The runs were cut from the tlogs.
    for site in sorted(directory.glob("repeated-*")):
        names = [name for name in expected if name.startswith(f"{site.name}/")]
        commanded = [expected[name].get("commanded_waypoints", []) for name in names]
        truth = ubc if "ubc" in site.name else [tuple(np.transpose(max(commanded, key=len)))]
        try:
            scores, reduction_percent = evaluate_methods([read_log(directory / name) for name in names], truth, dense)
        except InputError as error:
            print(f"\n{site.name}: {error}")
        else:
            print_rows(site.name, {name: [values] for name, values in scores.items()})
            print(f"Mission items against candidates: {reduction_percent:.1f}% fewer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flights", choices=["generated", "real"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--drift", type=float, default=2.5)
    parser.add_argument("--shapes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--dense", action="store_true", help="Also train the dense network, which is slow.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.flights == "real":
        evaluate_real(arguments.dense)
    else:
        evaluate_generated(arguments.seeds, arguments.drift, arguments.dense, arguments.shapes)
