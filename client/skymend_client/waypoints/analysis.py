"""Analyze a site's flights into candidates, lines that a mission may use, and outliers."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from skymend_client.flight_logs.flights import find_runs
from skymend_client.waypoints import baselines
from skymend_client.waypoints.candidates import compute_lane_means, denoise_flights
from skymend_client.waypoints.consensus import Consensus, find_consensus
from skymend_client.waypoints.grid import Grid
from skymend_client.waypoints.levels import compute_height_offset_m, has_same_take_off
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.resampling import ResampledFlight
from skymend_client.waypoints.site import format_names, get_short_name
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback


@dataclass(frozen=True, eq=False)
class FlightAnalysis:
    candidates: np.ndarray
    """[n, 3]"""
    lines: list[np.ndarray]
    """The common route, then the other flown lines that a mission may use."""
    is_averaged: bool
    """Whether the route is a consensus of several flights. Otherwise each line is a single flight."""
    home: tuple[int, int]
    """The line index and point index above the take-off."""
    home_flight: ResampledFlight
    """The flight that took off there."""
    outlier_masks: list[np.ndarray]
    """For each flight, a mask of the points that were rejected."""
    gap_points: np.ndarray
    """[n, 2] points of the lines that interpolate a gap in a log. No route may use them."""
    warnings: list[str]


def analyze_flights(flights: list[ResampledFlight], options: PlanOptions, progress: ProgressCallback) -> FlightAnalysis:
    cell_m = options.cell_m
    warnings = []
    flight_positions = [flight.positions for flight in flights]
    all_positions = np.vstack(flight_positions)
    grid = Grid.from_points(all_positions[:, :2], cell_m)
    cell_ids = None
    if options.method == "vote":
        cell_ids = baselines.select_cells_by_vote(flight_positions, grid)
    elif options.method == "dense":
        cell_ids = baselines.select_cells_by_dense_network(
            flight_positions, grid, options.dense_steps, options.seed, progress
        )

    consensus = None
    if len(flights) == 1:
        warnings.append("There is only one flight, so pilot errors cannot be detected: all of it is kept")
    elif options.method != "all":
        progress("Finding the common route", 0, None)
        if cell_ids is None:
            inlier_masks = [result.inlier_mask for result in denoise_flights(flights, cell_m, options.seed)]
        else:
            inlier_masks = [np.isin(grid.get_cell_ids(flight.points), cell_ids) for flight in flights]
        consensus = _find_common_route(flights, inlier_masks, options, warnings)

    if consensus:
        lines = [consensus.route, *consensus.approaches, *consensus.branches]
        home_flight = consensus.home_flight
        home = (1, 0)
        candidates = compute_lane_means([consensus.route, *consensus.branches], cell_m)
        outlier_masks = _find_outliers(flights, inlier_masks, np.vstack(lines), home_flight, cell_m)
        gap_points = np.empty((0, 2))
    else:
        ranked_flights = sorted(flights, key=lambda flight: (flight.has_heights, flight.length_m), reverse=True)
        home_flight = ranked_flights[0]
        home = (0, 0)
        usable_flights = [flight for flight in ranked_flights if flight.has_heights == home_flight.has_heights]
        lines = [_get_points_above_home(flight, home_flight) for flight in usable_flights]
        logged_segments = [
            line[start:end]
            for line, flight in zip(lines, usable_flights, strict=True)
            for start, end in find_runs(~flight.gap_mask)
        ]
        candidates = compute_lane_means(logged_segments, cell_m)
        outlier_masks = [flight.gap_mask for flight in flights]
        gap_points = np.vstack([flight.points[flight.gap_mask, :2] for flight in usable_flights])

    if options.method == "kmeans":
        candidates = baselines.fit_k_means(all_positions, len(candidates), options.seed)
    elif cell_ids is not None:
        if not len(cell_ids):
            raise InputError(
                f"--method {options.method} selected no cell of these flights. Use the default method",
                code="route_no_cells",
            )
        candidates = grid.average_in_cells(cell_ids, all_positions)
    if other_tracks := [flight.track for flight in flights if not has_same_take_off(flight, home_flight)]:
        warnings.append(
            f"Home is the take-off point of {get_short_name(home_flight.track)}, and the heights are measured from "
            f"there. Do not launch where these flights did: {format_names(other_tracks)}"
        )
    is_averaged = consensus is not None
    return FlightAnalysis(candidates, lines, is_averaged, home, home_flight, outlier_masks, gap_points, warnings)


def _find_common_route(
    flights: list[ResampledFlight], inlier_masks: list[np.ndarray], options: PlanOptions, warnings: list[str]
) -> Consensus | None:
    """Return the consensus, or None if the flights are to be used unfiltered. Appends to `warnings`."""
    consensus = find_consensus(flights, inlier_masks, options.cell_m)
    outlier_tracks = [flight.track for flight in flights if not consensus or flight not in consensus.inlier_flights]
    if outlier_tracks and (options.via or options.targets):
        warnings.append(
            "These flights follow different routes, so pilot errors cannot be detected: every flown edge may be used"
        )
        return None
    if consensus is None:
        if len({track.name.partition(" (flight")[0] for track in outlier_tracks}) > 1:
            raise InputError(
                f"{format_names(outlier_tracks)}: these flights have no common route, and their average was never "
                "flown. Pass the logs of one route, or a single log",
                code="route_no_consensus",
            )
        name = get_short_name(max(flights, key=lambda flight: flight.length_m).track)
        warnings.append(
            f"The log's flights have no common route, so pilot errors cannot be detected: the route is {name}"
        )
        return None
    if outlier_tracks:
        warnings.append(f"No common route with the other flights, and so left out: {format_names(outlier_tracks)}")
    if consensus.unconfirmed_m:
        warnings.append(
            f"For {consensus.unconfirmed_m:.0f} m no two flights agree, and the route follows the most plausible one. "
            "More flights would confirm it"
        )
    return consensus


def _get_points_above_home(flight: ResampledFlight, home_flight: ResampledFlight) -> np.ndarray:
    return flight.points + np.array([0, 0, compute_height_offset_m(flight, home_flight)])


def _find_outliers(
    flights: list[ResampledFlight],
    inlier_masks: list[np.ndarray],
    line_points: np.ndarray,
    home_flight: ResampledFlight,
    cell_m: float,
) -> list[np.ndarray]:
    """Mark the points two cells from `line_points` horizontally, or one cell in 3D if not in `inlier_masks`."""
    tree_3d = KDTree(line_points)
    tree_2d = KDTree(line_points[:, :2])
    return [
        (~inlier_mask & (tree_3d.query(_get_points_above_home(flight, home_flight))[0] > cell_m))
        | (tree_2d.query(flight.points[:, :2])[0] > 2 * cell_m)
        for flight, inlier_mask in zip(flights, inlier_masks, strict=True)
    ]
