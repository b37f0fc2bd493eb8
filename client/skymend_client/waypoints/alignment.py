"""Match a flight to a line in flown order.

Nearest-neighbour matching would confuse lanes that are closer together than the GPS error, and one lap with the next.
This is a local sequence alignment instead, in which each point of the flight is used once and gaps are allowed.
"""

from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

from skymend_client.waypoints.config import ALIGNMENT
from skymend_client.waypoints.lines import compute_headings, interpolate_line, project_onto_segments

_GAP_MOVE = 3
"""Moves 0 to 2 extend a chain from the previous row. This move follows a gap or starts a chain."""


def align_flight(line: np.ndarray, flight: np.ndarray, search_radius_m: float) -> np.ndarray:
    """Return for each point of `line` the index of its match in `flight`, or NaN.

    `line` is [n, 3] and `flight` is [m, 3], sampled at the same spacing.
    """
    stride = ALIGNMENT.stride
    row_points = line[::stride]
    column_points = flight[::stride]
    pairs = KDTree(row_points[:, :2]).sparse_distance_matrix(
        KDTree(column_points[:, :2]), search_radius_m, output_type="ndarray"
    )
    pairs = pairs[np.argsort(pairs["i"] * len(column_points) + pairs["j"])]
    rows = pairs["i"]
    columns = pairs["j"]
    match_indices = np.full(len(line), np.nan)
    if not len(pairs):
        return match_indices
    height_offsets = row_points[rows, 2] - column_points[columns, 2]
    height_penalty = 0.2 * np.minimum(abs(height_offsets - np.median(height_offsets)) / search_radius_m, 1)
    similarity = 1 - (pairs["v"] / search_radius_m) ** 2 - height_penalty
    line_headings = compute_headings(line)[::stride][rows]
    flight_headings = compute_headings(flight)[::stride][columns]

    is_free = np.ones(len(pairs), bool)
    for attempt in range(4):
        chains = []
        for direction in (1, -1):
            gains = similarity - ((line_headings - direction * flight_headings) ** 2).sum(axis=1) / 4
            usable = np.flatnonzero(is_free & (gains > -0.3))
            directed_columns = columns[usable] if direction == 1 else len(column_points) - 1 - columns[usable]
            score, chain = _find_best_chain(rows[usable], directed_columns, gains[usable])
            chains.append((score, direction, usable[chain]))
            if len(chain) > 0.7 * min(len(row_points), len(column_points)):
                break
        score, direction, chain = max(chains, key=lambda candidate: candidate[0])
        if not len(chain) or (attempt and score < ALIGNMENT.min_extra_chain_score):
            break
        for offset in range(stride):
            line_indices = (rows[chain] * stride + offset).clip(max=len(line) - 1)
            match_indices[line_indices] = columns[chain] * stride + direction * offset
        used_columns = (columns[chain][:, None] + (-1, 0, 1)).ravel()
        is_free &= ~np.isin(rows, rows[chain], kind="table") & ~np.isin(columns, used_columns, kind="table")
        free_count = min(np.count_nonzero(np.bincount(indices[is_free])) for indices in (rows, columns))
        if free_count < 2 * ALIGNMENT.min_extra_chain_score:
            break
    return match_indices.clip(0, len(flight) - 1)


def _find_best_chain(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the score and pair indices of the chain with the maximum total of `gains`, by dynamic programming.

    Pairs must be sorted by row. Along a chain, `rows` increase and `columns` never decrease.
    """
    if not len(rows):
        return 0.0, np.empty(0, int)
    columns = columns + 2
    scores = np.empty(len(rows))
    scores_before_gap = np.empty(len(rows))
    moves = np.empty(len(rows), np.int8)
    previous_row_scores = np.full(columns.max() + 1, -np.inf)
    best_column_scores = np.zeros(columns.max() + 1)
    column_steps = np.array([[1], [0], [2]])
    move_costs = np.array([[0], [ALIGNMENT.stretch_cost], [ALIGNMENT.stretch_cost]])
    row_bounds = np.searchsorted(rows, np.arange(rows[-1] + 2)).tolist()
    previous_columns = columns[:0]
    for start, end in pairwise(row_bounds):
        if start == end and not previous_columns.size:
            continue
        row_columns = columns[start:end]
        if end > start:
            prefix_scores = np.maximum.accumulate(best_column_scores[: row_columns.max()])
            scores_before_gap[start:end] = prefix_scores[row_columns - 1]
            gap_scores = np.maximum(scores_before_gap[start:end] - ALIGNMENT.gap_cost, 0)
            move_scores = np.vstack([previous_row_scores[row_columns - column_steps] - move_costs, gap_scores])
            moves[start:end] = move_scores.argmax(axis=0)
            scores[start:end] = move_scores.max(axis=0) + gains[start:end]
            best_column_scores[row_columns] = np.maximum(best_column_scores[row_columns], scores[start:end])
        previous_row_scores[previous_columns] = -np.inf
        previous_row_scores[row_columns] = scores[start:end]
        previous_columns = row_columns

    chain = [int(scores.argmax())]
    while moves[pair := chain[-1]] < _GAP_MOVE or scores_before_gap[pair] > ALIGNMENT.gap_cost:
        end = row_bounds[rows[pair]]
        if moves[pair] < _GAP_MOVE:
            start = row_bounds[rows[pair] - 1]
            chain.append(start + int((columns[start:end] == columns[pair] - column_steps[moves[pair], 0]).argmax()))
        else:
            is_predecessor = (scores[:end] == scores_before_gap[pair]) & (columns[:end] < columns[pair])
            chain.append(int(np.flatnonzero(is_predecessor)[-1]))
    return float(scores.max()), np.array(chain[::-1])


def refine_matches(line: np.ndarray, flight: np.ndarray, match_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move each of `match_indices` to the nearest point of the adjacent segments of `flight`.

    Returns the [n] fractional indices and the [n, 3] positions, which are NaN where `line` has no match.
    """
    is_matched = np.isfinite(match_indices)
    segments = (match_indices[is_matched].astype(int)[:, None] + np.arange(-3, 3)).clip(0, len(flight) - 2)
    # Height only breaks ties, so that a vertical leg keeps its order.
    height_offset = np.median(line[is_matched, 2] - flight[segments[:, 3], 2]) if is_matched.any() else 0.0
    weighted = (flight + np.array([0, 0, height_offset])) * (1, 1, 0.1)
    fractions, distances = project_onto_segments(
        line[is_matched, None] * (1, 1, 0.1), weighted[segments], weighted[segments + 1]
    )
    nearest = np.arange(len(segments)), distances.argmin(axis=1)
    segments = segments[nearest]
    fractions = fractions[nearest]
    refined_indices = match_indices.copy()
    refined_indices[is_matched] = segments + fractions
    positions = np.full((len(line), 3), np.nan)
    positions[is_matched] = flight[segments] + fractions[:, None] * (flight[segments + 1] - flight[segments])
    return refined_indices, positions


def smooth_matches(flight: np.ndarray, match_indices: np.ndarray) -> np.ndarray:
    """Return the [n, 3] positions on `flight` at the smoothed `match_indices`.

    The point of a flight nearest to a corner is on its inside, so a mean of nearest points would cut every corner.
    Evenly spaced indices match apex to apex.
    """
    match_indices = match_indices.copy()
    sigma = ALIGNMENT.smoothing_sigma_points
    discontinuities = np.flatnonzero(~(abs(np.diff(match_indices)) <= ALIGNMENT.max_index_step)) + 1
    for run in np.split(np.arange(len(match_indices)), discontinuities):
        if len(run) > 2:
            padded = np.pad(match_indices[run], 3 * sigma, "reflect", reflect_type="odd")
            match_indices[run] = gaussian_filter1d(padded, sigma)[3 * sigma : -3 * sigma]
    return interpolate_line(flight, np.arange(len(flight)), match_indices)
