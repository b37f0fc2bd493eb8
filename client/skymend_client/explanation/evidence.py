"""Decompose the damage classifier's log odds exactly: over its fuzzy rules, and over the parts of the image."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.imaging.images import resize_to_tile
from skymend_client.inference.embedder import Embedder
from skymend_common.model.backbone import Backbone
from skymend_common.model.config import TRANSFORMER_HEAD_CONFIG
from skymend_common.model.fbls import Fbls
from skymend_common.model.head import BroadHead
from skymend_common.model.model import Model

_GRID_SIDE = 3
_PERMUTATION_PAIR_COUNT = 2
_BLUR_SIGMA_FRACTION = 0.08


@dataclass(frozen=True)
class DamageClassifier:
    """One head's FBLS for one object. A model's evidence is the sum of its classifiers' evidence."""

    backbone: Backbone
    head: BroadHead
    fbls: Fbls
    weight: float

    @property
    def prior_log_odds(self) -> float:
        return compute_log_odds(self.fbls.readout.threshold.item())

    def compute_rule_evidence(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each rule's firing strength and its evidence, both [n, subsystems, rules], for the [n] `features`.

        The evidence of all rules sums to `weight` times the log odds relative to the prior. This is the FBLS in
        Takagi-Sugeno form: the strengths of a subsystem sum to 1, so the terms that the rules share, which are the
        direct links and the enhancement nodes, can be moved into every rule's consequent.
        """
        components = self.head.projection.project_features(features)
        strengths = self.fbls.expansion.compute_firing_strengths(components).astype(np.float64)
        terms = self.fbls.expansion(components).astype(np.float64) * self.fbls.readout.weights
        start = 1 + components.shape[1]
        rule_terms = terms[:, start : start + strengths[0].size].reshape(strengths.shape)
        shared_terms = terms.sum(axis=1) - rule_terms.sum(axis=(1, 2)) - self.prior_log_odds
        return strengths, self.weight * (rule_terms + strengths / strengths.shape[1] * shared_terms[:, None, None])


def compute_log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))


def list_damage_classifiers(model: Model, object_name: str) -> list[DamageClassifier]:
    """Return the classifiers that `predict` averages for `object_name`: the small network's, then the transformer's."""
    weight = TRANSFORMER_HEAD_CONFIG.damage_weight
    parts = [(model, 1 - weight), (model.transformer, weight)] if model.transformer else [(model, 1.0)]
    return [
        DamageClassifier(part.backbone, part.head, part.head.fbls[object_name], part_weight)
        for part, part_weight in parts
        if isinstance(part.head, BroadHead) and object_name in part.head.fbls
    ]


def attribute_to_cells(classifiers: list[DamageClassifier], image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the evidence in the detail of each cell of a grid over `image`, and that of the blurred image.

    They are Shapley values, estimated by sharpening the cells of the blurred image in a few orders and their reverses.
    Each order's increments sum to the whole difference, so the estimate does too.
    """
    cell_count = _GRID_SIDE**2
    rng = np.random.default_rng(0)
    ranks = np.array([rng.permutation(cell_count) for _ in range(_PERMUTATION_PAIR_COUNT)])
    ranks = np.vstack([ranks, cell_count - 1 - ranks])
    is_sharp = ranks[:, None, :] < np.arange(cell_count + 1)[:, None]
    cell_masks, inverse = np.unique(is_sharp.reshape(-1, cell_count), axis=0, return_inverse=True)
    evidence = np.zeros(len(cell_masks))
    for classifier in classifiers:
        side_px = classifier.backbone.tile_px
        tile = resize_to_tile(image, side_px)
        blurred = cv2.GaussianBlur(tile, (0, 0), _BLUR_SIGMA_FRACTION * side_px)
        positions = np.arange(side_px) * _GRID_SIDE // side_px
        pixel_masks = cell_masks[:, positions[:, None] * _GRID_SIDE + positions]
        features = Embedder(classifier.backbone).embed_tiles(np.where(pixel_masks[..., None], tile, blurred))
        evidence += classifier.compute_rule_evidence(features)[1].sum(axis=(1, 2))
    paths = evidence[inverse.ravel()].reshape(len(ranks), cell_count + 1)
    values = np.take_along_axis(np.diff(paths), ranks, axis=1).mean(axis=0)
    return values.reshape(_GRID_SIDE, _GRID_SIDE), float(paths[0, 0])
