"""Recognise listings that resemble those rejected in review: Gaussian process regression over their descriptors."""

from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.inference.click_correction import normalize_rows
from skymend_client.inference.surfaces import resize_to_cells
from skymend_common.model.corrections import CONFIRMED, REJECTED, UNREVIEWED, ListingSamples
from skymend_common.model.kmeans import compute_squared_distances

_MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class VerdictFilterConfig:
    """Chosen on listings of the `road-cracks` and `roof-collapse` train splits, `road-distress` and `village`.

    A score is 1 for damage and -1 for a false listing. Distances are squared, between descriptors.
    """

    max_side_px: int = 336
    max_short_side_px: int = 224
    mask_weight: float = 0.5
    contrast_weight: float = 0.2
    """Of the features under the mask, and of their difference from the whole thumbnail's."""
    reviewed_noise: float = 0.3
    unreviewed_noise: float = 0.7
    """An unreviewed listing is a weak sample of damage, since most listings are true."""
    max_unreviewed_ratio: float = 8
    """That noise grows once unreviewed listings outnumber the rejected ones by more than this."""
    min_confirmed_count: int = 6
    noise_factor_with_confirmed: float = 4
    max_confirmed_loss: float = 0.06
    """With that many confirmed listings, the others count less, and the threshold is this quantile of their scores."""
    threshold_deviations: float = 2.5
    """With fewer, it lies this many standard deviations under the median of the listings that were not rejected."""
    min_threshold: float = 0
    max_threshold: float = 0.65
    duplicate_distance: float = 0.03
    """A listing this close to a sample is that listing again."""
    min_kept_count: int = 3
    """With fewer samples of damage, only a listing as close to the rejected ones as they are to each other is false."""


VERDICT_FILTER_CONFIG = VerdictFilterConfig()


def describe_listing(embedder: CellEmbedder, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the float16 descriptor of a listing's RGB thumbnail `image` and its bool `mask`, which may be empty."""
    config = VERDICT_FILTER_CONFIG
    scale = min(config.max_side_px / max(mask.shape), config.max_short_side_px / min(mask.shape))
    cells = embedder.embed_image(resize_to_cells(image, scale))
    weights = cv2.resize(mask.astype(np.float32), cells.shape[1::-1], interpolation=cv2.INTER_AREA) + 1e-6
    return pool_cells(cells, weights)


def pool_cells(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the descriptor of `cells` [rows, columns, features], of which the listing covers `weights`."""
    config = VERDICT_FILTER_CONFIG
    masked = np.tensordot(weights, cells, 2) / weights.sum()
    contrast = masked - cells.mean(axis=(0, 1))
    # A mask that fills its thumbnail has no contrast, and normalising it would amplify noise.
    contrast /= max(np.linalg.norm(contrast), 0.05 * np.linalg.norm(masked), 1e-12)
    parts = config.mask_weight**0.5 * normalize_rows(masked), config.contrast_weight**0.5 * contrast
    return np.concatenate(parts).astype(np.float16)


class VerdictFilter:
    """Fitted to the `samples` of one object, of which at least one is rejected."""

    def __init__(self, samples: ListingSamples) -> None:
        config = VERDICT_FILTER_CONFIG
        self._descriptors = samples.descriptors.astype(np.float32)
        self._verdicts = verdicts = samples.verdicts
        unreviewed_ratio = np.sum(verdicts == UNREVIEWED) / np.sum(verdicts == REJECTED)
        unreviewed_noise = config.unreviewed_noise * max(1, unreviewed_ratio / config.max_unreviewed_ratio)
        is_calibrated = np.sum(verdicts == CONFIRMED) >= config.min_confirmed_count
        unreviewed_noise *= config.noise_factor_with_confirmed if is_calibrated else 1
        noise = np.where(verdicts == UNREVIEWED, unreviewed_noise, config.reviewed_noise)
        distances = compute_squared_distances(self._descriptors, self._descriptors)
        precision = np.linalg.inv(np.exp(-distances) + np.diag(noise))
        residuals = np.where(verdicts == REJECTED, -2.0, 0)
        self._coefficients = precision @ residuals
        held_out_scores = 1 + residuals - self._coefficients / precision.diagonal()
        if is_calibrated:
            threshold = np.quantile(held_out_scores[verdicts == CONFIRMED], config.max_confirmed_loss)
        else:
            threshold = max(_estimate_lower_bound(held_out_scores[verdicts != REJECTED]), config.min_threshold)
        self._threshold = min(threshold, config.max_threshold)
        np.fill_diagonal(distances, np.inf)
        self._max_rejected_distance = np.inf
        if np.sum(held_out_scores[verdicts != REJECTED] >= self._threshold) < config.min_kept_count:
            nearest_distances = distances[np.ix_(verdicts == REJECTED, verdicts == REJECTED)].min(axis=1)
            self._max_rejected_distance = float(np.median(nearest_distances)) if len(nearest_distances) > 1 else 0
        self.is_held_out_suppressed = self._select_false(held_out_scores, distances)
        """For each sample, whether the other samples would suppress it."""

    def find_false_listings(self, descriptors: np.ndarray) -> np.ndarray:
        """Return whether each row of `descriptors` is to be suppressed."""
        distances = compute_squared_distances(descriptors.astype(np.float32), self._descriptors)
        is_suppressed = self._select_false(1 + np.exp(-distances) @ self._coefficients, distances)
        # A sample would vote for itself, so it keeps its verdict, or else the one that the others give it.
        nearest = distances.argmin(axis=1)
        is_sample_suppressed = np.where(
            self._verdicts == UNREVIEWED, self.is_held_out_suppressed, self._verdicts != CONFIRMED
        )
        is_duplicate = distances.min(axis=1) < VERDICT_FILTER_CONFIG.duplicate_distance
        return np.where(is_duplicate, is_sample_suppressed[nearest], is_suppressed)

    def _select_false(self, scores: np.ndarray, distances: np.ndarray) -> np.ndarray:
        rejected_distances = distances[:, self._verdicts == REJECTED].min(axis=1)
        return (scores < self._threshold) & (rejected_distances < self._max_rejected_distance)


def _estimate_lower_bound(scores: np.ndarray) -> float:
    """Return a score under those of the true listings, from the upper half of `scores`, which has few false ones."""
    if len(scores) < 4:
        return -np.inf
    median, upper_quartile = np.quantile(scores, [0.5, 0.75])
    return float(median - VERDICT_FILTER_CONFIG.threshold_deviations * _MAD_TO_STD * (upper_quartile - median))
