"""Score every method's candidates for the same flights by the paper's two metrics."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from skymend_client.waypoints import baselines
from skymend_client.waypoints.analysis import FlightAnalysis, analyze_flights
from skymend_client.waypoints.candidates import denoise_flights
from skymend_client.waypoints.grid import Grid, compute_cell_means
from skymend_client.waypoints.lines import compute_arc_lengths, resample_line
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.resampling import ResampledFlight
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class MethodScore:
    method: str
    candidates: np.ndarray
    """[n, 2] metres."""
    summed_distance_m: float
    """From every logged position to its nearest candidate. It also rewards candidates on pilot errors."""
    path_m: float
    """The length of the path through the candidates, in the order of the common route."""


def compare_methods(
    flights: list[ResampledFlight],
    options: PlanOptions,
    progress: ProgressCallback = no_op_progress,
    include_dense: bool = True,
) -> list[MethodScore]:
    if len(flights) < 2:
        raise InputError(
            f"comparing the methods needs at least 2 flights, got {len(flights)}. Pass two logs or more",
            code="comparison_too_few_flights",
        )
    analysis = analyze_flights(flights, PlanOptions(cell_m=options.cell_m, seed=options.seed), progress)
    return [
        score_candidates(method, candidates, flights, analysis.lines[0])
        for method, candidates in _generate_candidates(flights, analysis, options, progress, include_dense)
        if len(candidates)
    ]


def score_candidates(
    method: str, candidates: np.ndarray, flights: list[ResampledFlight], route: np.ndarray
) -> MethodScore:
    """Score `candidates` horizontally against the logged positions of `flights`, ordering them along `route`."""
    candidates = candidates[:, :2]
    summed_distance_m = KDTree(candidates).query(np.vstack([flight.positions[:, :2] for flight in flights]))[0].sum()
    order = np.argsort(KDTree(resample_line(route, 0.5)[:, :2]).query(candidates)[1], kind="stable")
    return MethodScore(method, candidates, float(summed_distance_m), float(compute_arc_lengths(candidates[order])[-1]))


def _generate_candidates(
    flights: list[ResampledFlight],
    default_analysis: FlightAnalysis,
    options: PlanOptions,
    progress: ProgressCallback,
    include_dense: bool,
) -> Iterator[tuple[str, np.ndarray]]:
    flight_positions = [flight.positions for flight in flights]
    all_positions = np.vstack(flight_positions)
    grid = Grid.from_points(all_positions[:, :2], options.cell_m)
    yield "autoencoder", default_analysis.candidates
    reconstructions = denoise_flights(flights, options.cell_m, options.seed)
    denoised = np.vstack([result.positions[result.inlier_mask] for result in reconstructions])
    yield "autoencoder alone", compute_cell_means(denoised, grid.get_cell_ids(denoised))
    if include_dense:
        try:
            cell_ids = baselines.select_cells_by_dense_network(
                flight_positions, grid, options.dense_steps, options.seed, progress
            )
            yield "dense", grid.average_in_cells(cell_ids, all_positions)
        except InputError as error:
            logger.warning("The paper's network is left out: %s", error)
    yield "kmeans", baselines.fit_k_means(all_positions, len(default_analysis.candidates), options.seed)
    yield "vote", grid.average_in_cells(baselines.select_cells_by_vote(flight_positions, grid), all_positions)
