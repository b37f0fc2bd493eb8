"""Baseline methods: the paper's dense network, k-means, and a two-flight vote. All ignore height."""

from itertools import pairwise

import numpy as np

from skymend_client.waypoints.config import BASELINES
from skymend_client.waypoints.grid import Grid, compute_cell_means
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MAX_DENSE_CELLS = 12_000
"""For N cells, the first layer has N * N / 4 weights, and training with Adam stores three more copies."""


def select_cells_by_vote(flights: list[np.ndarray], grid: Grid) -> np.ndarray:
    """Return the ids of the cells that two or more `flights` visited."""
    images = [np.unique(grid.get_cell_ids(positions)) for positions in flights]
    cell_ids, visit_counts = np.unique(np.concatenate(images), return_counts=True)
    return cell_ids[visit_counts >= min(2, len(flights))]


def select_cells_by_dense_network(
    flights: list[np.ndarray], grid: Grid, step_count: int, seed: int, progress: ProgressCallback
) -> np.ndarray:
    """Return the ids of the visited cells that are also in some flight's reconstruction.

    For N cells, the layer widths are N, N/4, N/16, N/4 and N.
    """
    cell_count = int(np.prod(grid.shape))
    if cell_count > _MAX_DENSE_CELLS:
        raise InputError(
            f"the dense network supports at most {_MAX_DENSE_CELLS:,} cells, and this site has {cell_count:,}. "
            "Pass a larger --cell, or use another --method",
            code="dense_too_many_cells",
        )
    import torch

    flat_indices = [np.ravel_multi_index(tuple(grid.get_indices(positions).T), grid.shape) for positions in flights]
    images = torch.zeros(len(flights), cell_count)
    for image, visited in zip(images, flat_indices, strict=True):
        image[visited] = 1
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        widths = [max(1, cell_count // divisor) for divisor in (1, 4, 16, 4, 1)]
        layers = [(torch.nn.Linear(inputs, outputs), torch.nn.Sigmoid()) for inputs, outputs in pairwise(widths)]
    network = torch.nn.Sequential(*(module for layer in layers for module in layer))
    optimizer = torch.optim.Adam(network.parameters(), BASELINES.dense_learning_rate, fused=True)
    for step in range(step_count):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(images), images).backward()
        optimizer.step()
        progress("Training the dense network", step + 1, step_count)
    is_reconstructed = (network(images) >= BASELINES.dense_threshold).any(dim=0).numpy()
    return np.unique(grid.get_cell_ids(np.vstack(flights))[is_reconstructed[np.concatenate(flat_indices)]])


def fit_k_means(positions: np.ndarray, cluster_count: int, seed: int) -> np.ndarray:
    """Cluster [n, 3] `positions` horizontally. Return the centres, each with its cluster's mean height."""
    from scipy.spatial import KDTree

    # Lloyd's algorithm with a k-d tree. scipy's k-means computes all distances, which is quadratic in the route length.
    centres = np.random.default_rng(seed).choice(positions, min(cluster_count, len(positions)), replace=False)
    for _ in range(BASELINES.lloyd_iterations):
        centres = compute_cell_means(positions, KDTree(centres[:, :2]).query(positions[:, :2])[1])
    return centres
