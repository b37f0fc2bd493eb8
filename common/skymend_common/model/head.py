"""The classification heads, which map backbone features to an object and a damage prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from skymend_common.model.config import META_LEARNER_CONFIG
from skymend_common.model.fbls import Expansion, Fbls, Readout
from skymend_common.model.kmeans import compute_squared_distances, softmax
from skymend_common.model.labels import UNKNOWN, Label
from skymend_common.model.meta_learner import (
    LOGIT_SCALE,
    Discriminants,
    MetricNetwork,
    NovelClasses,
    Prototypes,
    compute_embeddings,
    compute_shot_correction,
)
from skymend_common.model.projection import Projection
from skymend_common.model.tensors import Arrays, flatten_record, restore_record


@dataclass(frozen=True)
class TilePredictions:
    """Arrays with one entry per tile."""

    object: np.ndarray
    """Object names, with "unknown" for out-of-distribution tiles."""
    object_probability: np.ndarray
    damage_probability: np.ndarray
    """NaN where the object is unknown, or was trained without conditions."""
    damaged: np.ndarray
    """False where `damage_probability` is NaN."""

    def get_damaged(self, index: int) -> bool | None:
        """Return whether tile `index` is damaged, or None if it has no damage probability."""
        return None if np.isnan(self.damage_probability[index]) else bool(self.damaged[index])


@dataclass(frozen=True)
class BroadHead:
    """The meta-learner classifies the object, and that object's FBLS classifies its condition."""

    objects: tuple[str, ...]
    projection: Projection
    network: MetricNetwork
    whitening: np.ndarray
    prototypes: Prototypes
    novelty_limit: float
    """A sample is out-of-distribution if its novelty score exceeds this."""
    fbls: Mapping[str, Fbls]
    novel_classes: NovelClasses | None = None
    """Scores the last entries of `objects`, which adaptation added."""
    discriminants: Discriminants | None = None
    """From model format 3. Without them, the most similar prototype decides the object."""
    reference_basis: np.ndarray | None = None
    """[features, directions]: from model format 3, the public basis of `network` and `whitening`."""

    @property
    def metric_basis(self) -> np.ndarray:
        basis = self.projection.basis if self.reference_basis is None else self.reference_basis
        assert basis is not None
        return basis

    @property
    def damage_objects(self) -> tuple[str, ...]:
        """The objects that have a damage classifier."""
        return tuple(self.fbls)

    @cached_property
    def prototype_embeddings(self) -> np.ndarray:
        embeddings = compute_embeddings(self.network, self.whitening, self.metric_basis, self.prototypes.means)
        return embeddings * compute_shot_correction(self.prototypes.sample_counts)[:, None]

    def embed_features(self, features: np.ndarray) -> np.ndarray:
        """Map `features` [n, features] to unit vectors whose dot product is the learned similarity."""
        standardized = self.projection.standardize_features(features)
        return compute_embeddings(self.network, self.whitening, self.metric_basis, standardized)

    def classify_objects(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the object probabilities [n, objects] and the novelty scores [n] of `features`.

        The novelty score is the squared distance to the nearest prototype over that prototype's variance, discounted by
        the margin over the second-best object.
        """
        config = META_LEARNER_CONFIG
        embeddings = self.embed_features(features)
        cosines = embeddings @ self.prototype_embeddings.T
        prototype_masks = self.prototypes.class_indices == np.arange(len(self.objects))[:, None]
        object_scores = np.stack([cosines[:, mask].max(axis=1) for mask in prototype_masks], axis=1)
        if novel := self.novel_classes:
            object_scores[:, -len(novel.offsets) :] = embeddings @ novel.directions.T + novel.offsets
        sorted_scores = np.sort(object_scores, axis=1)
        margin = sorted_scores[:, -1] - sorted_scores[:, -2] if len(self.objects) > 1 else config.single_object_margin
        standardized = self.projection.standardize_features(features)
        distances = compute_squared_distances(standardized, self.prototypes.means) / self.prototypes.variances
        if self.discriminants:
            most_similar = object_scores.argmax(axis=1)
            self._apply_discriminants(standardized, cosines, object_scores)
            margin = np.where(object_scores.argmax(axis=1) == most_similar, margin, 0).clip(max=config.max_label_margin)
            distance = distances.min(axis=1)  # A rare kind of a label can lie nearer to the mean of another.
        else:
            nearest = np.where(prototype_masks[object_scores.argmax(axis=1)], cosines, -np.inf).argmax(axis=1)
            distance = distances[np.arange(len(features)), nearest]
        return softmax(LOGIT_SCALE * object_scores), distance * np.exp(-config.margin_weight * margin)

    def _apply_discriminants(self, standardized: np.ndarray, cosines: np.ndarray, object_scores: np.ndarray) -> None:
        """Rank the fleet's objects in `object_scores` by their discriminants, in place.

        The best one scores the highest cosine to a prototype of the fleet, so that support images can compete with it.
        """
        assert self.discriminants
        logits = standardized @ self.discriminants.weights + self.discriminants.offsets
        logits -= logits.max(axis=1, keepdims=True)
        class_indices = self.prototypes.class_indices[: logits.shape[1]]
        best_cosines = cosines[:, : logits.shape[1]].max(axis=1)
        for index in np.unique(class_indices):
            logit_scores = logits[:, class_indices == index].max(axis=1) / LOGIT_SCALE
            object_scores[:, index] = np.maximum(object_scores[:, index], best_cosines) + logit_scores

    def predict_features(self, features: np.ndarray) -> TilePredictions:
        probabilities, novelty = self.classify_objects(features)
        in_distribution = novelty <= self.novelty_limit
        names = np.where(in_distribution, np.array(self.objects)[probabilities.argmax(axis=1)], UNKNOWN)
        damage_probability = np.full(len(features), np.nan)
        damaged = np.zeros(len(features), bool)
        for name, fbls in self.fbls.items():
            if (mask := names == name).any():
                damage_probability[mask] = fbls.predict_probability(self.projection.project_features(features[mask]))
                damaged[mask] = damage_probability[mask] > fbls.readout.threshold
        object_probability = np.where(in_distribution, probabilities.max(axis=1), 0)
        return TilePredictions(names, object_probability, damage_probability, damaged)

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        """Return the JSON metadata and the tensors that `restore_head` takes."""
        metadata = {"kind": "broad", "objects": self.objects, "novelty_limit": self.novelty_limit, "fbls": [*self.fbls]}
        arrays = flatten_record("projection", self.projection) | flatten_record("network", self.network)
        arrays |= flatten_record("prototypes", self.prototypes) | {"whitening": self.whitening}
        if self.novel_classes:
            arrays |= flatten_record("newcomers", self.novel_classes)
        if self.discriminants:
            arrays |= flatten_record("discriminants", self.discriminants)
        if self.reference_basis is not None:
            arrays["reference_basis"] = self.reference_basis
        for index, fbls in enumerate(self.fbls.values()):
            arrays |= flatten_record(f"expansion{index}", fbls.expansion)
            arrays |= flatten_record(f"readout{index}", fbls.readout)
        return metadata, arrays


@dataclass(frozen=True)
class LabelHead:
    """The head of a CNN trained end to end, whose features are already the logits of `labels`."""

    labels: tuple[Label, ...]

    @property
    def objects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(label.object for label in self.labels))

    @property
    def damage_objects(self) -> tuple[str, ...]:
        """The objects that have both an intact and a damaged label."""
        return tuple(name for name in self.objects if {Label(name, False), Label(name, True)} <= set(self.labels))

    def predict_features(self, features: np.ndarray) -> TilePredictions:
        label_to_object = np.array([[label.object == name for name in self.objects] for label in self.labels])
        probabilities = softmax(features) @ label_to_object
        names = np.array(self.objects)[probabilities.argmax(axis=1)]
        damage_probability = np.full(len(features), np.nan)
        for name in self.damage_objects:
            columns = [self.labels.index(Label(name, damaged)) for damaged in (False, True)]
            damage_probability[names == name] = softmax(features[names == name][:, columns])[:, 1]
        return TilePredictions(names, probabilities.max(axis=1), damage_probability, damage_probability > 0.5)

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        """Return the JSON metadata and the tensors that `restore_head` takes."""
        return {"kind": "labels", "labels": [str(label) for label in self.labels]}, {}


Head = BroadHead | LabelHead


def restore_head(metadata: Mapping[str, Any], arrays: Arrays) -> Head:
    if metadata["kind"] == "labels":
        return LabelHead(tuple(map(Label.parse, metadata["labels"])))
    fbls = {
        name: Fbls(
            restore_record(Expansion, f"expansion{index}", arrays), restore_record(Readout, f"readout{index}", arrays)
        )
        for index, name in enumerate(metadata["fbls"])
    }
    return BroadHead(
        tuple(metadata["objects"]),
        restore_record(Projection, "projection", arrays),
        restore_record(MetricNetwork, "network", arrays),
        arrays["whitening"],
        restore_record(Prototypes, "prototypes", arrays),
        metadata["novelty_limit"],
        fbls,
        restore_record(NovelClasses, "newcomers", arrays) if "newcomers.offsets" in arrays else None,
        restore_record(Discriminants, "discriminants", arrays) if "discriminants.offsets" in arrays else None,
        arrays["reference_basis"] if "projection.basis" not in arrays else None,
    )
