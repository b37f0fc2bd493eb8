"""Combine the head of the small network with the transformer head, by averaging their logits."""

from dataclasses import dataclass

import numpy as np

from skymend_common.model.config import TRANSFORMER_HEAD_CONFIG
from skymend_common.model.fbls import sigmoid
from skymend_common.model.head import BroadHead, TilePredictions
from skymend_common.model.kmeans import softmax
from skymend_common.model.labels import UNKNOWN

_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class HeadEnsemble:
    """Two heads of the same objects. Each row of `features` holds those of `head`, then those of `transformer_head`."""

    head: BroadHead
    transformer_head: BroadHead

    def classify_objects(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the object probabilities [n, objects], and the novelty scores [n] on the scale of `head`'s."""
        logits = []
        relative_novelty = []
        for head, head_features in self._split_features(features):
            probabilities, novelty = head.classify_objects(head_features)
            logits.append(np.log(probabilities.clip(min=_MIN_PROBABILITY)))
            relative_novelty.append(novelty / head.novelty_limit)
        weight = TRANSFORMER_HEAD_CONFIG.object_weight
        novelty = self.head.novelty_limit * np.sqrt(relative_novelty[0] * relative_novelty[1])
        return softmax((1 - weight) * logits[0] + weight * logits[1]), novelty

    def predict_features(self, features: np.ndarray) -> TilePredictions:
        probabilities, novelty = self.classify_objects(features)
        in_distribution = novelty <= self.head.novelty_limit
        names = np.where(in_distribution, np.array(self.head.objects)[probabilities.argmax(axis=1)], UNKNOWN)
        damage_probability = np.full(len(names), np.nan)
        damaged = np.zeros(len(names), bool)
        for name in self.head.fbls:
            if (mask := names == name).any():
                evidence = self._compute_damage_evidence(features[mask], name)
                damage_probability[mask] = sigmoid(evidence + _compute_prior_logit(self.head, name))
                damaged[mask] = evidence > 0
        object_probability = np.where(in_distribution, probabilities.max(axis=1), 0)
        return TilePredictions(names, object_probability, damage_probability, damaged)

    def _split_features(self, features: np.ndarray) -> list[tuple[BroadHead, np.ndarray]]:
        feature_count = len(self.head.projection.mean)
        return [(self.head, features[:, :feature_count]), (self.transformer_head, features[:, feature_count:])]

    def _compute_damage_evidence(self, features: np.ndarray, object_name: str) -> np.ndarray:
        """Return the mean log-likelihood ratio of damage. Each FBLS has its own prior, which is subtracted."""
        evidence = []
        for head, head_features in self._split_features(features):
            fbls = head.fbls[object_name]
            logits = fbls.expansion(head.projection.project_features(head_features)) @ fbls.readout.weights
            evidence.append(logits - _compute_prior_logit(head, object_name))
        weight = TRANSFORMER_HEAD_CONFIG.damage_weight
        return (1 - weight) * evidence[0] + weight * evidence[1]


def _compute_prior_logit(head: BroadHead, object_name: str) -> np.ndarray:
    damaged_fraction = head.fbls[object_name].readout.threshold
    return np.log(damaged_fraction / (1 - damaged_fraction))
