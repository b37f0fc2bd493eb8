"""A sparse convolutional autoencoder that cannot memorise pilot errors.

The paper's network reconstructs each flight from itself, so it keeps every error once it converges. This one
reconstructs each flight's occupancy image from the images of the *other* flights. An excursion by one flight is not in
the input, and is therefore never in the output. The network processes one small patch of cells at a time, with shared
weights and only where a drone flew, so its cost is proportional to the flown length and not to the area.

The flights drift independently, so the best prediction of one flight is the mean of the others. The centre of mass of
the decoded patch therefore estimates the flight's position without most of its drift.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from skymend_client.waypoints.config import AUTOENCODER
from skymend_client.waypoints.grid import Grid, build_neighbourhood, look_up_cells

_PATCH_STEPS = build_neighbourhood(*AUTOENCODER.patch_radius_cells)


@dataclass(frozen=True, eq=False)
class Reconstruction:
    inlier_mask: np.ndarray
    """[n] whether each point of the flight is in the reconstructed image."""
    positions: np.ndarray
    """[n, 2] the denoised horizontal positions."""


@dataclass(frozen=True)
class PatchAutoencoder:
    """It has no trainable biases, so an empty patch decodes to an empty patch for any weights."""

    encoder: np.ndarray
    """[patch cells, latent size]"""
    decoder: np.ndarray
    """[latent size, patch cells]"""

    def __call__(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the latent codes and the occupancy probabilities of [n, patch cells] `patches`."""
        latents = np.tanh(patches @ self.encoder)
        return latents, expit(latents @ self.decoder + AUTOENCODER.empty_logit)

    def compute_gradients(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients, for `encoder` and `decoder`, of the binary cross-entropy averaged over the batch.

        The centre cell decides which points are inliers, so it has weight 1. The others have 1 / (patch cells) each.
        """
        batch_size, cell_count = inputs.shape
        cell_weights = np.where(np.arange(cell_count) == cell_count // 2, 1, 1 / cell_count)
        latents, probabilities = self(inputs)
        logit_gradients = (probabilities - targets) * cell_weights / batch_size
        return inputs.T @ (logit_gradients @ self.decoder.T * (1 - latents**2)), latents.T @ logit_gradients


def reconstruct_flights(flights: list[np.ndarray], cell_m: float, seed: int = 0) -> list[Reconstruction]:
    """Train on two or more `flights` of [n, 3] points, and reconstruct each from the others."""
    rng = np.random.default_rng(seed)
    grid = Grid.from_points(np.vstack(flights), cell_m)
    patch_offsets = _PATCH_STEPS @ grid.strides
    vertical_offsets = build_neighbourhood(0, 0, 1) @ grid.strides  # Targets tolerate a height error of one cell.
    images = [np.unique(grid.get_cell_ids(points)) for points in flights]
    cell_ids, visit_counts = np.unique(np.concatenate(images), return_counts=True)

    def extract_other_patches(image: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Return the mean occupancy of all flights except `image` in the patches around `centres`."""
        patch_ids = centres[:, None] + patch_offsets
        return (look_up_cells(cell_ids, visit_counts, patch_ids) - np.isin(patch_ids, image)) / (len(flights) - 1)

    inputs = []
    targets = []
    sample_count = AUTOENCODER.sample_count // len(flights) + 1
    for image in images:
        # The sampled centres must not depend on this flight, or an empty input patch would leak its presence.
        other_cell_ids = cell_ids[visit_counts > np.isin(cell_ids, image)]
        centres = rng.choice(other_cell_ids, sample_count)
        centres += rng.choice(patch_offsets, sample_count) * (rng.random(sample_count) < 0.5)
        inputs.append(extract_other_patches(image, centres))
        targets.append(np.isin(centres[:, None] + patch_offsets, image[:, None] + vertical_offsets))
    network = _train_network(np.vstack(inputs), np.vstack(targets), rng)

    reconstructions = []
    for points, image in zip(flights, images, strict=True):
        _, patches = network(extract_other_patches(image, image))
        shifts = cell_m * patches @ _PATCH_STEPS / (patches.sum(axis=1, keepdims=True) + 1e-9)
        patch_indices = np.searchsorted(image, grid.get_cell_ids(points))
        positions = (grid.get_centres(points) + shifts[patch_indices])[:, :2]
        inlier_mask = patches[patch_indices, len(patch_offsets) // 2] >= AUTOENCODER.inlier_threshold
        reconstructions.append(Reconstruction(inlier_mask, positions))
    return reconstructions


def _train_network(inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> PatchAutoencoder:
    """Train with Adam on minibatches of `inputs` and `targets`, which are both [n, patch cells]."""
    cell_count = inputs.shape[1]
    network = PatchAutoencoder(
        rng.normal(0.1, 0.3, (cell_count, AUTOENCODER.latent_size)),
        rng.normal(0.3, 0.3, (AUTOENCODER.latent_size, cell_count)),
    )
    weights = (network.encoder, network.decoder)
    gradient_means = [np.zeros_like(matrix) for matrix in weights]
    squared_gradient_means = [np.zeros_like(matrix) for matrix in weights]
    for step in range(1, AUTOENCODER.step_count + 1):
        batch = rng.integers(len(inputs), size=AUTOENCODER.batch_size)
        gradients = network.compute_gradients(inputs[batch], targets[batch])
        for matrix, gradient, mean, square in zip(
            weights, gradients, gradient_means, squared_gradient_means, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            matrix -= AUTOENCODER.learning_rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-9)
    return network
