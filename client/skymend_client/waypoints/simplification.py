"""Reduce a line to few waypoints that keep its order, stay within a tolerance of it, and are never below it."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skymend_client.waypoints.lines import project_onto_segments

_ANGLES = np.linspace(0, 2 * np.pi, 8, endpoint=False)
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES), np.zeros_like(_ANGLES)])
_SEARCH_OFFSETS = np.vstack([[0, 0, 0], 0.4 * _DIRECTIONS, 0.9 * _DIRECTIONS])
"""The horizontal offsets that a waypoint may take from the line, as fractions of the tolerance."""


@dataclass(frozen=True)
class Tolerance:
    horizontal_m: float
    vertical_m: float
    """Half is used for simplification, and half for raising the legs back above the line."""


def simplify_line(
    line: np.ndarray, tolerance: Tolerance, fixed_indices: np.ndarray | None = None, optimize: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the waypoints of the [n, 3] `line`, and the index in `line` that each represents.

    The points at `fixed_indices` remain waypoints. With `optimize`, the others are also moved and merged, which is
    slower.
    """
    tolerance_m = tolerance.horizontal_m
    weights = np.array([1, 1, 2 * tolerance_m / tolerance.vertical_m])
    weighted_line = line * weights
    indices = find_corners(weighted_line, tolerance_m, fixed_indices)
    points = weighted_line[indices]
    if optimize:
        fixed = set([] if fixed_indices is None else fixed_indices.tolist())
        points, indices = _merge_waypoints(weighted_line, indices.tolist(), tolerance_m, fixed)
    points = points / weights
    if len(indices) < 2:
        return points, indices
    legs = np.clip(np.searchsorted(indices, np.arange(len(line)), side="right") - 1, 0, len(indices) - 2)
    fractions, _ = project_onto_segments(line, points[legs], points[legs + 1])
    height_deficits = line[:, 2] - (1 - fractions) * points[legs, 2] - fractions * points[legs + 1, 2]
    leg_deficits = np.maximum.reduceat(height_deficits, indices[:-1])
    points[:, 2] += np.maximum(np.r_[0, leg_deficits], np.r_[leg_deficits, 0]).clip(0)
    return points, indices


def find_corners(line: np.ndarray, tolerance_m: float, fixed_indices: np.ndarray | None = None) -> np.ndarray:
    """Return the Douglas-Peucker vertex indices of `line` for `tolerance_m`, including all `fixed_indices`."""
    indices = sorted({0, len(line) - 1, *([] if fixed_indices is None else fixed_indices.tolist())})
    pending_legs = list(pairwise(indices))
    while pending_legs:
        first, last = pending_legs.pop()
        errors = _compute_leg_errors(line[first : last + 1], line[first], line[last])[1:-1]
        if errors.size and errors.max() > tolerance_m:
            worst = first + 1 + int(errors.argmax())
            indices.append(worst)
            pending_legs += [(first, worst), (worst, last)]
    return np.array(sorted(indices))


def _compute_leg_errors(points: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the [..., n] distances of `points` from a leg.

    Backtracking along the leg also counts as error, or laps along one line would collapse into one.
    """
    fractions, distances = project_onto_segments(points, starts, ends)
    backtracking = (np.maximum.accumulate(fractions, axis=-1) - fractions) * np.linalg.norm(ends - starts, axis=-1)
    return np.maximum(distances, backtracking / 2)


def _merge_waypoints(
    line: np.ndarray, indices: list[int], tolerance_m: float, fixed: set[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Move each waypoint off `line` to where its two legs fit best, and merge two into one wherever that fits.

    Douglas-Peucker vertices lie on the line, so a rounded corner takes two of them and noise takes more.
    """
    points = list(line[indices])
    offset_penalties = 0.05 * tolerance_m * np.linalg.norm(_SEARCH_OFFSETS, axis=1)  # Ties stay on the line.

    def fit_between(before: int, after: int) -> tuple[float, int, np.ndarray]:
        """Return the error, line index and position of the best single waypoint between two waypoints."""
        first = indices[before]
        last = indices[after]
        inner = [indices[before + 1], (indices[before + 1] + indices[after - 1]) // 2, indices[after - 1]]
        fits = []
        for middle in sorted({max(first + 1, inner[0] - 1), *inner, min(last - 1, inner[-1] + 1)}):
            positions = (line[middle] + tolerance_m * _SEARCH_OFFSETS)[:, None]
            errors = offset_penalties + np.maximum(
                _compute_leg_errors(line[first : middle + 1], points[before], positions).max(axis=1),
                _compute_leg_errors(line[middle : last + 1], positions, points[after]).max(axis=1),
            )
            fits.append((float(errors.min()), middle, positions[errors.argmin(), 0]))
        return min(fits, key=lambda fit: fit[0])

    def is_redundant(waypoint: int) -> bool:
        segment = line[indices[waypoint - 1] : indices[waypoint + 1] + 1]
        return bool(_compute_leg_errors(segment, points[waypoint - 1], points[waypoint + 1]).max() <= tolerance_m)

    def may_merge_with_next(waypoint: int) -> bool:
        """A cheap test that excludes fixed waypoints and pairs of distinct corners."""
        if waypoint + 2 >= len(indices) or indices[waypoint + 1] in fixed:
            return False
        before, first, second, after = points[waypoint - 1 : waypoint + 3]
        deviations = project_onto_segments(first, before, second)[1], project_onto_segments(second, first, after)[1]
        return bool(min(deviations) < 6 * tolerance_m)

    for _ in range(2):
        cursor = 1
        while cursor < len(indices) - 1:
            if indices[cursor] in fixed:
                cursor += 1
            elif is_redundant(cursor):
                del indices[cursor], points[cursor]
            elif may_merge_with_next(cursor) and (merged := fit_between(cursor - 1, cursor + 2))[0] <= tolerance_m:
                indices[cursor : cursor + 2] = [merged[1]]
                points[cursor : cursor + 2] = [merged[2]]
            else:
                if (moved := fit_between(cursor - 1, cursor + 1))[0] <= tolerance_m:
                    indices[cursor], points[cursor] = moved[1:]
                cursor += 1
    return np.array(points), np.array(indices)
