"""Estimate the route that the flights have in common, in flown order.

The flight that the autoencoder reconstructs best is the reference. Its outlier segments are replaced by what another
flight flew there, so that it consists entirely of flown segments. Each of its points then moves to the mean of the
flights that pass it, which cancels their GPS drift.

Several functions take *penalized points*: [n, 4] arrays of east, north, height and a penalty. The penalty is 1 for an
outlier of the autoencoder, plus 10 in a gap in the log.
"""

from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
from scipy.spatial import KDTree

from skymend_client.flight_logs.flights import find_runs
from skymend_client.waypoints.alignment import align_flight, refine_matches, smooth_matches
from skymend_client.waypoints.averaging import average_positions, sharpen_corners
from skymend_client.waypoints.config import ALIGNMENT, CONSENSUS
from skymend_client.waypoints.levels import has_same_take_off, select_route_heights
from skymend_client.waypoints.lines import compute_arc_lengths, compute_headings, resample_line
from skymend_client.waypoints.resampling import ResampledFlight
from skymend_client.waypoints.simplification import find_corners


@dataclass(frozen=True, eq=False)
class Consensus:
    route: np.ndarray
    """[n, 3] evenly spaced."""
    home_flight: ResampledFlight
    """Of the flights from the most used take-off point, the one that began nearest to the route. That is home."""
    approaches: list[np.ndarray]
    """The path from home to the route, and a flown path from the route's end to a landing if a valid one exists."""
    branches: list[np.ndarray]
    """Other paths that several flights have in common."""
    inlier_flights: list[ResampledFlight]
    unconfirmed_m: float
    """The length of route on which no two flights agree."""


@dataclass(frozen=True, eq=False)
class _Matches:
    indices: np.ndarray
    """[flights, n] fractional indices into each flight's points, or NaN."""
    positions: np.ndarray
    """[flights, n, 3]"""
    is_near: np.ndarray
    """[flights, n] whether the flight runs along the line at that point."""


def find_consensus(flights: list[ResampledFlight], inlier_masks: list[np.ndarray], cell_m: float) -> Consensus | None:
    """Return the common route of `flights`, or None. `inlier_masks` mark the points that the autoencoder kept."""

    def score_reference(index: int) -> float:
        covered_cells = np.unique(np.round(flights[index].points[inlier_masks[index], :2] / cell_m), axis=0)
        return len(covered_cells) - (~inlier_masks[index]).sum() / 8

    for reference_index in sorted(range(len(flights)), key=score_reference, reverse=True)[: CONSENSUS.reference_count]:
        reference = flights[reference_index].points
        matches = _match_flights(reference, flights, cell_m)
        is_inlier = _find_inlier_flights(reference, matches, flights)
        if is_inlier.sum() >= 2:
            matches = _Matches(matches.indices[is_inlier], matches.positions[is_inlier], matches.is_near[is_inlier])
            inlier_flights = list(compress(flights, is_inlier))
            point_masks = list(compress(inlier_masks, is_inlier))
            if consensus := _refine_reference(reference, inlier_flights, point_masks, matches, flights, cell_m):
                return consensus
    return None


def _match_flights(line: np.ndarray, flights: list[ResampledFlight], cell_m: float) -> _Matches:
    search_radius_m = CONSENSUS.search_radius_cells * cell_m
    refined = [
        refine_matches(line, flight.points, align_flight(line, flight.points, search_radius_m)) for flight in flights
    ]
    indices, positions = (np.array(values) for values in zip(*refined, strict=True))
    distances = np.linalg.norm(positions[..., :2] - line[:, :2], axis=-1)
    median_distance = np.median(distances[distances > 1e-6]) if (distances > 1e-6).any() else 0.0
    is_near = distances <= np.clip(5 * median_distance, cell_m, search_radius_m)
    return _Matches(indices, positions, np.array([_drop_short_runs(row) for row in is_near]))


def _drop_short_runs(mask: np.ndarray, min_length: int = CONSENSUS.min_run_points) -> np.ndarray:
    mask = mask.copy()
    for start, end in find_runs(mask):
        mask[start:end] = end - start >= min(min_length, len(mask) / 2)
    return mask


def _find_inlier_flights(reference: np.ndarray, matches: _Matches, flights: list[ResampledFlight]) -> np.ndarray:
    """Return a mask of the `flights` that run parallel to `reference` for long segments.

    Manually flown flights meet it often, but only briefly.
    """
    max_sine = np.sin(np.radians(CONSENSUS.max_parallel_angle_deg))
    reference_headings = compute_headings(reference, 4)
    overlaps = []
    for flight, indices, is_near in zip(flights, matches.indices, matches.is_near, strict=True):
        headings = compute_headings(flight.points, 4)[np.nan_to_num(indices).astype(int)]
        sines = abs(headings[:, 0] * reference_headings[:, 1] - headings[:, 1] * reference_headings[:, 0])
        in_long_run = _drop_short_runs(is_near, 5 * CONSENSUS.min_run_points)
        is_parallel = in_long_run.any() and np.median(sines[in_long_run]) < max_sine
        overlaps.append(in_long_run.sum() * (is_parallel and in_long_run.sum() >= len(flight.points) / 5))
    is_inlier = np.array(overlaps) >= 0.5 * np.minimum([len(flight.points) for flight in flights], len(reference))
    return is_inlier & (np.sort(overlaps * is_inlier)[-2] >= 0.3 * len(reference))


def _refine_reference(
    line: np.ndarray,
    inlier_flights: list[ResampledFlight],
    inlier_masks: list[np.ndarray],
    matches: _Matches,
    all_flights: list[ResampledFlight],
    cell_m: float,
) -> Consensus | None:
    step_m = cell_m / 2
    is_agreed = _find_agreed_points(matches, step_m)
    penalized_flights = [
        np.column_stack([flight.points, ~inlier_mask + 10 * flight.gap_mask])
        for flight, inlier_mask in zip(inlier_flights, inlier_masks, strict=True)
    ]
    for max_margin in CONSENSUS.cut_margins_points:
        if is_agreed.all() or is_agreed.sum() < 2:
            break
        line = resample_line(_replace_outlier_segments(line, is_agreed, matches, penalized_flights, max_margin), step_m)
        matches = _match_flights(line, inlier_flights, cell_m)
        is_agreed = _find_agreed_points(matches, step_m)
    is_unconfirmed = _drop_short_runs(matches.is_near.sum(axis=0) < 2)
    if is_agreed.sum() < 2 or is_unconfirmed.mean() > 0.5:
        return None
    is_shared = np.array([[has_same_take_off(flight, other) for other in inlier_flights] for flight in inlier_flights])
    has_heights = np.array([flight.has_heights for flight in inlier_flights])
    home_ranks = (is_shared & has_heights).sum(axis=1) * has_heights
    home_index, _ = _find_ground_path(line[0], penalized_flights, matches, 0, home_ranks)
    home_flight = inlier_flights[home_index]
    route = _average_line(line, matches, inlier_flights, home_flight, cell_m)
    _, take_off_path = _find_ground_path(route[0], penalized_flights, matches, 0, home_ranks)
    _, landing_path = _find_ground_path(route[-1], penalized_flights, matches, -1, is_shared[home_index].astype(int))
    approaches = [take_off_path[::-1, :3]]
    if landing_path[:, 3].sum() <= CONSENSUS.min_run_points:
        approaches.append(landing_path[:, :3])
    branches = _find_branches(route, all_flights, home_flight, cell_m)
    unconfirmed_m = float(is_unconfirmed.sum() * step_m)
    return Consensus(route, home_flight, approaches, branches, inlier_flights, unconfirmed_m)


def _find_ground_path(
    endpoint: np.ndarray, penalized_flights: list[np.ndarray], matches: _Matches, end: int, ranks: np.ndarray
) -> tuple[int, np.ndarray]:
    """Return the flight index and penalized points of the cheapest flown path from `endpoint` to a flight's end.

    `end` is 0 for the start of the route and -1 for its end. Flights with higher `ranks` are preferred.
    """
    paths = {}
    for flight_index, (flight, indices) in enumerate(zip(penalized_flights, matches.indices, strict=True)):
        if np.isfinite(indices[end]):
            is_forward = (np.nanmedian(np.diff(indices)) >= 0) == (end == -1)
            path = flight[round(indices[end]) :: 1 if is_forward else -1][1:]
            # The route may be at another flight's level.
            height_offset = max(0, endpoint[2] - flight[round(indices[end]), 2])
            paths[flight_index] = np.vstack([[*endpoint, 0], path + np.array([0, 0, height_offset, 0])])
    default = (0, np.array([[*endpoint, 0]]))
    return min(paths.items(), key=lambda item: (-ranks[item[0]], len(item[1]) + item[1][:, 3].sum()), default=default)


def _find_agreed_points(matches: _Matches, step_m: float) -> np.ndarray:
    """Return an [n] mask of the points where at least two flights, and a majority of the voting ones, are near."""
    is_voting = matches.is_near.copy()
    for flight_votes, is_near, indices in zip(is_voting, matches.is_near, matches.indices, strict=True):
        for start, end in find_runs(~is_near):
            if start > 0 and end < len(is_near):
                is_long = (end - start) * step_m > CONSENSUS.min_omission_m
                is_omitted = is_long and abs(indices[end] - indices[start - 1]) < (end - start) / 2
                flight_votes[start:end] = not is_omitted
    voter_counts = is_voting.sum(axis=0)
    support_counts = matches.is_near.sum(axis=0)
    # A discontinuity in a flight's matches means that it flew a segment there which the line lacks.
    jump_counts = np.r_[0, (abs(np.diff(matches.indices)) > ALIGNMENT.max_index_step).sum(axis=0)]
    nearby_jump_counts = np.convolve(jump_counts, np.ones(9))[4:-4]
    return _drop_short_runs(
        (support_counts >= 2) & (2 * support_counts > voter_counts) & (2 * nearby_jump_counts <= voter_counts)
    )


def _replace_outlier_segments(
    line: np.ndarray, is_agreed: np.ndarray, matches: _Matches, penalized_flights: list[np.ndarray], max_margin: int
) -> np.ndarray:
    """Trim the ends of `line` that are not agreed, and replace each other such segment by the best flown one."""
    first, last = np.flatnonzero(is_agreed)[[0, -1]]
    support_counts = matches.is_near.sum(axis=0)
    outlier_mask = np.zeros(len(line), bool)
    for start, end in find_runs(~is_agreed):
        if first < start and end <= last:
            # Cutting at the maximum support gives the largest choice of replacements.
            earlier = (start - np.arange(3, max_margin)).clip(first)
            later = (end + np.arange(3, max_margin)).clip(max=last)
            outlier_mask[earlier[support_counts[earlier].argmax()] + 1 : later[support_counts[later].argmax()]] = True
    segments = []
    resume_index = first
    for start, end in find_runs(outlier_mask):
        replacements = []
        for flight, indices, is_near in zip(penalized_flights, matches.indices, matches.is_near, strict=True):
            if is_near[start - 1] and is_near[end]:
                exit_index, rejoin_index = np.round(indices[[start - 1, end]]).astype(int)
                point_count = abs(rejoin_index - exit_index) + 1
                segment = flight[np.linspace(exit_index, rejoin_index, point_count).round().astype(int)]
                replacements.append(segment + np.array([0, 0, line[start - 1, 2] - segment[0, 2], 0]))
        if replacements:
            replacement = _select_replacement(replacements, compute_arc_lengths(line[:2])[-1])
            segments += [line[resume_index:start], replacement[1:-1, :3]]
            resume_index = end
    return np.vstack([*segments, line[resume_index : last + 1]])


def _select_replacement(segments: list[np.ndarray], step_m: float) -> np.ndarray:
    """Select from penalized `segments` one that three flights agree on, if there is one.

    The remaining cost increases with length, turning and penalties, and decreases with support from other flights.
    """
    trees = [KDTree(segment[:, :2]) for segment in segments]
    distances = [np.array([tree.query(segment[:, :2])[0] for tree in trees]) for segment in segments]
    hausdorff = np.array([segment_distances.max(axis=1) for segment_distances in distances])
    similar_counts = (np.maximum(hausdorff, hausdorff.T) < 3 * step_m).sum(axis=1)
    min_confirmed_length = min(map(len, compress(segments, similar_counts > 1)), default=0)

    def compute_cost(index: int) -> tuple[bool, float]:
        segment = segments[index]
        support_counts = (distances[index] < 3 * step_m).sum(axis=0)
        legs = np.diff(segment[find_corners(segment[:, :2], 1.6 * step_m), :2], axis=0)
        turning_rad = abs(np.diff(np.unwrap(np.arctan2(*legs.T)))).sum()
        is_outvoted = similar_counts.max() >= 3 and similar_counts[index] < max(3, similar_counts.max() - 1)
        shortcut = max(0, min_confirmed_length - len(segment))  # One pilot's shortcut must not win by being short.
        point_cost = (1 / np.sqrt(support_counts) + segment[:, 3]).sum()
        return is_outvoted, float(point_cost + CONSENSUS.turn_cost * turning_rad + 2 * shortcut)

    return segments[min(range(len(segments)), key=compute_cost)]


def _average_line(
    line: np.ndarray, matches: _Matches, flights: list[ResampledFlight], home_flight: ResampledFlight, cell_m: float
) -> np.ndarray:
    """Move each point of `line` to the mean of `flights`, and resample between the corners."""
    line = line.copy()
    indices = matches.indices
    flight_points = [flight.points for flight in flights]
    for _ in range(3):
        indices = np.array([refine_matches(line, *pair)[0] for pair in zip(flight_points, indices, strict=True)])
        positions = np.array([smooth_matches(*pair) for pair in zip(flight_points, indices, strict=True)])
        line[:, :2], inlier_mask = average_positions(line[:, :2], positions[..., :2], cell_m)
    if any(has_heights := [flight.has_heights for flight in flights]):
        heights = np.where(inlier_mask, positions[..., 2], np.nan)[has_heights]
        line[:, 2] = select_route_heights(
            heights, list(compress(flights, has_heights)), home_flight, line[:, 2], cell_m / 2
        )
    corner_indices = sharpen_corners(line, flight_points, np.where(inlier_mask, indices, np.nan))
    legs = pairwise([0, *corner_indices, len(line) - 1])
    return np.vstack([line[:1], *(resample_line(line[start : end + 1], cell_m / 2)[1:] for start, end in legs)])


def _find_branches(
    route: np.ndarray, flights: list[ResampledFlight], home_flight: ResampledFlight, cell_m: float
) -> list[np.ndarray]:
    """Return the segments away from `route` that three flights have in common, or two for a long distance.

    Each branch ends on the route or on an earlier branch.
    """
    branches: list[np.ndarray] = []
    tree = KDTree(route[:, :2])
    off_route_trees = [
        KDTree(flight.points[tree.query(flight.points[:, :2])[0] > 2 * cell_m, :2]) for flight in flights
    ]
    for flight in flights:
        distances = tree.query(flight.points[:, :2])[0]
        for start, end in find_runs(distances > 0.5 * cell_m):
            segment = flight.points[max(0, start - 1) : end + 1]
            is_far = distances[max(0, start - 1) : end + 1] > 2 * cell_m
            if is_far.sum() < 3 * CONSENSUS.min_run_points:
                continue
            is_long = is_far.sum() * cell_m / 2 > CONSENSUS.min_omission_m
            min_support = 2 if is_long else max(3, len(flights) / 3)
            support_counts = sum(other.query(segment[is_far, :2])[0] < 2 * cell_m for other in off_route_trees)
            if np.mean(support_counts >= min_support) < 0.7:
                continue
            matches = _match_flights(segment, flights, cell_m)
            offsets = matches.positions[:, is_far, :2] - segment[is_far, :2]
            close_fractions = (np.linalg.norm(offsets, axis=-1) < 1.6 * cell_m).mean(axis=1)
            is_supporting = close_fractions > 0.85 if is_long else (close_fractions > 0.9) & matches.is_near.all(axis=1)
            if is_supporting.sum() < min_support:
                continue
            supporters = list(compress(flights, is_supporting))
            matches = _match_flights(segment, supporters, cell_m)
            branches.append(_average_line(segment, matches, supporters, home_flight, cell_m))
            tree = KDTree(np.vstack([route, *branches])[:, :2])
    return branches
