"""Correct a surface head with clicks: Gaussian process regression of its logits' residuals over cell features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_client.inference.surfaces import CellClassifier, get_logit_scale, get_scale_weights
from skymend_common.model.corrections import SurfaceClick
from skymend_common.model.surface_head import SurfaceHead


@dataclass(frozen=True)
class ClickCorrectionConfig:
    """Chosen with scripted clicks on `whole-scenes/surfaces`. Logits are those of `CellSegmenter`."""

    kernel_sharpness: float = 2
    """The kernel of two cells is exp(sharpness * (cosine similarity - 1))."""
    noise_variance: float = 0.08
    clicked_logit: float = 7.5
    other_logit: float = -2.5
    """Relative to the mean logit, a click sets its class to at least the first, and the rest to the second."""


CLICK_CORRECTION_CONFIG = ClickCorrectionConfig()


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Return `rows` as float32, with unit length along the last axis."""
    rows = rows.astype(np.float32)
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + np.float32(1e-12))


def compute_cell_kernel(cells: np.ndarray, other_cells: np.ndarray) -> np.ndarray:
    """Return the kernel [..., m] of `cells` [..., features] and `other_cells` [m, features], both of unit length."""
    similarity = (cells.reshape(-1, cells.shape[-1]) @ other_cells.T).reshape(*cells.shape[:-1], len(other_cells))
    return np.exp(np.float32(CLICK_CORRECTION_CONFIG.kernel_sharpness) * (similarity - 1))


class ClickedSurfaceHead:
    """`head` corrected by `clicks`. Without a head, the clicks alone classify. See `CellClassifier`."""

    def __init__(self, head: SurfaceHead | None, clicks: Sequence[SurfaceClick]) -> None:
        config = CLICK_CORRECTION_CONFIG
        self.head = head
        self.objects = tuple(dict.fromkeys([*(head.objects if head else ()), *(click.object for click in clicks)]))
        features = np.vstack([click.features for click in clicks]).astype(np.float32)
        self.cells = normalize_rows(features)
        # A click labels the weighted mean of its scales, as that is what the segmenter predicts.
        self.pooling = np.zeros((len(clicks), len(features)), np.float32)
        rows = np.repeat(np.arange(len(clicks)), [len(click.features) for click in clicks])
        self.pooling[rows, np.arange(len(rows))] = np.concatenate([get_scale_weights(len(c.features)) for c in clicks])
        kernel = self.pooling @ compute_cell_kernel(self.cells, self.cells) @ self.pooling.T
        self.precision = np.linalg.inv(kernel.astype(float) + config.noise_variance * np.eye(len(clicks)))
        self.class_indices = np.array([self.objects.index(click.object) for click in clicks])
        self.prior_logits = self.pooling @ self._compute_prior(features)
        centred = self.prior_logits - self.prior_logits.mean(axis=1, keepdims=True)
        is_clicked = self.class_indices[:, None] == np.arange(centred.shape[1])
        targets = np.where(is_clicked, centred.clip(min=config.clicked_logit), centred.clip(max=config.other_logit))
        self._residuals = targets - centred
        self.coefficients = (self.precision @ self._residuals).astype(np.float32)
        """[clicks, objects + 1]: the logits that each click adds, per unit of its kernel."""
        self.cell_coefficients = self.pooling.T @ self.coefficients

    def classify_cells(self, features: np.ndarray) -> np.ndarray:
        correction = compute_cell_kernel(normalize_rows(features), self.cells) @ self.cell_coefficients
        return (self._compute_prior(features) + correction) / np.float32(get_logit_scale())

    def extend_logits(self, head_logits: np.ndarray) -> np.ndarray:
        """Return `head_logits` with a column for each object that only the clicks name, before the background's."""
        novel_count = len(self.objects) + 1 - head_logits.shape[-1]
        other_logit = np.float32(CLICK_CORRECTION_CONFIG.other_logit)
        novel_logits = (head_logits.mean(axis=-1, keepdims=True) + other_logit).repeat(novel_count, axis=-1)
        background_logits = head_logits[..., -1:] if self.head else head_logits + 2 * other_logit
        return np.concatenate([head_logits[..., :-1], novel_logits, background_logits], axis=-1)

    def score_clicks(self) -> tuple[float, float]:
        """Return the fraction of the clicks that the head predicts, and that the other clicks do (leave-one-out)."""
        corrections = self._residuals - self.coefficients / self.precision.diagonal()[:, None]
        before, after = (
            float(np.mean(logits.argmax(axis=1) == self.class_indices))
            for logits in (self.prior_logits, self.prior_logits + corrections)
        )
        return before, after

    def _compute_prior(self, features: np.ndarray) -> np.ndarray:
        return self.extend_logits(compute_head_logits(self.head, features))


def compute_head_logits(head: SurfaceHead | None, features: np.ndarray) -> np.ndarray:
    """Return the logits of `head` as `CellSegmenter` scales them. Without a head there is one column, of zeros."""
    if head is None:
        return np.zeros((*features.shape[:-1], 1), np.float32)
    return np.float32(get_logit_scale()) * head.classify_cells(features)


def apply_clicks(head: SurfaceHead | None, clicks: Sequence[SurfaceClick]) -> CellClassifier | None:
    return ClickedSurfaceHead(head, clicks) if clicks else head
