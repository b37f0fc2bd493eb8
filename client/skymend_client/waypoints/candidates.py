"""Candidate waypoints: the inlier cells of the flights, and the mean position in each."""

from itertools import pairwise

import numpy as np

from skymend_client.waypoints.autoencoder import Reconstruction, reconstruct_flights
from skymend_client.waypoints.config import AUTOENCODER, CONSENSUS
from skymend_client.waypoints.grid import Grid
from skymend_client.waypoints.lines import compute_headings, project_onto_segments, resample_line
from skymend_client.waypoints.resampling import ResampledFlight


def denoise_flights(flights: list[ResampledFlight], cell_m: float, seed: int) -> list[Reconstruction]:
    """Reconstruct `flights` in three dimensions, or in two if they agree on the ground track but not on the heights."""

    def reconstruct_scaled(height_scale: float) -> tuple[list[Reconstruction], float]:
        # One route may be flown at 10 m and at 40 m, so each flight's heights are relative to their median.
        centred = [
            (flight.points - (0, 0, np.median(flight.points[:, 2]))) * (1, 1, height_scale) for flight in flights
        ]
        reconstructions = reconstruct_flights(centred, cell_m, seed)
        return reconstructions, float(np.concatenate([result.inlier_mask for result in reconstructions]).mean())

    reconstructions_3d, inlier_fraction_3d = reconstruct_scaled(float(all(flight.has_heights for flight in flights)))
    if inlier_fraction_3d > AUTOENCODER.min_inlier_fraction_3d:
        return reconstructions_3d
    reconstructions_2d, inlier_fraction_2d = reconstruct_scaled(0)
    if inlier_fraction_2d > AUTOENCODER.min_inlier_ratio_2d * inlier_fraction_3d:
        return reconstructions_2d
    return reconstructions_3d


def compute_lane_means(lines: list[np.ndarray], cell_m: float) -> np.ndarray:
    """Return the [n, 3] mean positions of `lines` in each cell, in flown order.

    Each lane in a cell has its own mean, and laps over the same lane have one. The endpoints of the first line replace
    the means of their cells, which would shorten the route.
    """
    lines = [resample_line(line, cell_m / 10) for line in lines]
    grid = Grid.from_points(np.vstack(lines)[:, :2], cell_m)
    lane_segments: list[list[np.ndarray]] = []
    lanes_by_cell: dict[int, list[tuple[int, np.ndarray, np.ndarray]]] = {}
    for line in lines:
        cell_ids = grid.get_cell_ids(line)
        directions = np.column_stack([compute_headings(line), np.zeros(len(line))]) * cell_m
        levels = np.round((line[:, 2] - np.median(line[:, 2])) / cell_m)
        boundaries = np.flatnonzero((np.diff(cell_ids) != 0) | (np.diff(levels) != 0)) + 1
        for start, end in pairwise([0, *boundaries, len(line)]):
            mean = line[start:end].mean(axis=0)
            lanes = lanes_by_cell.setdefault(int(cell_ids[start]), [])
            for lane_index, lane_start, lane_end in lanes:
                if project_onto_segments(mean, lane_start, lane_end)[1] <= CONSENSUS.same_lane_cells * cell_m:
                    lane_segments[lane_index].append(line[start:end])
                    break
            else:
                direction = directions[(start + end) // 2]
                lanes.append((len(lane_segments), mean - direction, mean + direction))
                lane_segments.append([line[start:end]])
    means = np.array([np.vstack(segments).mean(axis=0) for segments in lane_segments])
    for endpoint in lines[0][[0, -1]]:
        means[np.linalg.norm(means - endpoint, axis=1).argmin()] = endpoint
    return means
