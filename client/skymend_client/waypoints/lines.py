"""Polylines in metres: [n, 2] east and north, or [n, 3] with height."""

import numpy as np


def compute_arc_lengths(line: np.ndarray) -> np.ndarray:
    """Return the [n] distances along `line` to each of its points."""
    return np.r_[0, np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1))]


def interpolate_line(line: np.ndarray, knots: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Interpolate `line`, whose points have the parameter values `knots`, at the values `queries`."""
    return np.column_stack([np.interp(queries, knots, coordinates) for coordinates in line.T])


def sample_at_distances(line: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return interpolate_line(line, compute_arc_lengths(line), distances)


def resample_line(line: np.ndarray, step_m: float) -> np.ndarray:
    """Return evenly spaced points about `step_m` apart, including both ends of `line`."""
    length_m = compute_arc_lengths(line)[-1]
    return sample_at_distances(line, np.linspace(0, length_m, max(2, round(length_m / step_m) + 1)))


def compute_headings(line: np.ndarray, radius: int = 1) -> np.ndarray:
    """Return the [n, 2] horizontal components of the unit tangents, by central differences over `radius` points."""
    indices = np.arange(len(line))
    steps = line[(indices + radius).clip(max=len(line) - 1)] - line[(indices - radius).clip(0)]
    return steps[:, :2] / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-9)


def project_onto_segments(points: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest position on each segment as a fraction of its length, and the distance to it.

    The shapes of `points`, `starts` and `ends` broadcast.
    """
    chords = ends - starts
    offsets = points - starts
    dot_products = np.einsum("...i,...i", offsets, chords)
    squared_lengths = np.einsum("...i,...i", chords, chords)
    fractions = (dot_products / (squared_lengths + 1e-12)).clip(0, 1)
    squared_offsets = np.einsum("...i,...i", offsets, offsets)
    return fractions, np.sqrt(abs(squared_offsets - fractions * (2 * dot_products - fractions * squared_lengths)))
