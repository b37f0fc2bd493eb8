"""The meta-learner: a small network learns a metric, and a closed-form inner step fits a class from few shots."""

from dataclasses import dataclass, field

import numpy as np

from skymend_common.model.config import META_LEARNER_CONFIG, NovelClassConfig
from skymend_common.model.tensors import as_float32

LOGIT_SCALE = 30.0
"""Converts cosine similarities to logits at inference."""


@dataclass(frozen=True)
class MetricNetwork:
    """Scales each feature, and adds a residual to its components in a basis through one hidden layer."""

    feature_scale: np.ndarray = field(metadata={"key": "emphasis"})
    """[features]: each feature is multiplied by one plus this."""
    hidden_weights: np.ndarray = field(metadata={"key": "hidden"})
    """[components, hidden]"""
    hidden_bias: np.ndarray = field(metadata={"key": "bias"})
    """[hidden]"""
    output_weights: np.ndarray = field(metadata={"key": "output"})
    """[hidden, components]"""

    @classmethod
    def initialize_identity(
        cls, feature_count: int, component_count: int, hidden_size: int, rng: np.random.Generator
    ) -> "MetricNetwork":
        """Return a network that computes the identity, with a random hidden layer."""
        hidden_weights = rng.standard_normal((component_count, hidden_size))
        output_weights = np.zeros((hidden_size, component_count))
        return cls(*map(as_float32, (np.zeros(feature_count), hidden_weights, np.zeros(hidden_size), output_weights)))

    def __call__(self, standardized: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Map `standardized` [n, features] to scaled features, their components, and those plus the residual."""
        scaled = standardized * (1 + self.feature_scale)
        components = scaled @ basis
        residual = (components @ self.hidden_weights + self.hidden_bias).clip(min=0) @ self.output_weights
        return scaled, components, components + META_LEARNER_CONFIG.residual_scale * residual


def compute_embeddings(
    network: MetricNetwork, whitening: np.ndarray | None, basis: np.ndarray, standardized: np.ndarray
) -> np.ndarray:
    """Map `standardized` to unit vectors [n, features].

    The orthogonal complement of `basis` passes through unchanged, since a class added later may differ only there.
    """
    if whitening is None:
        *_, embeddings = _forward_unwhitened(network, basis, standardized)
    else:
        scaled, components, transformed = network(standardized, basis)
        embeddings = scaled + (transformed @ whitening - components) @ basis.T
    return embeddings / ((embeddings * embeddings).sum(1)[:, None] + 1e-12) ** 0.5


def _forward_unwhitened(network: MetricNetwork, basis: np.ndarray, standardized: np.ndarray) -> tuple[np.ndarray, ...]:
    """Run the forward pass with `basis` folded into the narrow hidden layer, which avoids computing the components."""
    scaled = standardized * (1 + network.feature_scale)
    input_weights = basis @ network.hidden_weights
    output_weights = network.output_weights @ basis.T
    activations = (scaled @ input_weights + network.hidden_bias).clip(min=0)
    embeddings = scaled + (META_LEARNER_CONFIG.residual_scale * activations) @ output_weights
    return scaled, input_weights, activations, output_weights, embeddings


def compute_embedding_gradient(
    network: MetricNetwork, basis: np.ndarray, standardized: np.ndarray, upstream: np.ndarray
) -> MetricNetwork:
    """Backpropagate `upstream`, the gradient with respect to the unwhitened embeddings, to the weights of `network`.

    It is derived by hand and tested against autograd, because importing torch would triple a drone's memory use.
    """
    residual_scale = META_LEARNER_CONFIG.residual_scale
    scaled, input_weights, activations, output_weights, embeddings = _forward_unwhitened(network, basis, standardized)
    squared_norms = (embeddings * embeddings).sum(axis=1, keepdims=True) + 1e-12
    radial_gradient = embeddings * (upstream * embeddings).sum(axis=1, keepdims=True) / squared_norms
    embedding_gradient = (upstream - radial_gradient) / squared_norms**0.5
    hidden_gradient = residual_scale * (embedding_gradient @ output_weights.T) * (activations > 0)
    return MetricNetwork(
        feature_scale=((embedding_gradient + hidden_gradient @ input_weights.T) * standardized).sum(axis=0),
        hidden_weights=basis.T @ (scaled.T @ hidden_gradient),
        hidden_bias=hidden_gradient.sum(axis=0),
        output_weights=residual_scale * (activations.T @ embedding_gradient) @ basis,
    )


@dataclass(frozen=True)
class Discriminants:
    """One linear score per label that the fleet trained on. Among those objects, the highest score decides."""

    weights: np.ndarray = field(metadata={"key": "weights"})
    """[features, labels]. The labels are those of the first prototypes, in order."""
    offsets: np.ndarray = field(metadata={"key": "offsets"})
    """[labels]"""


@dataclass(frozen=True)
class Prototypes:
    """One prototype per cluster, which is a label of the fleet or a group of support images."""

    means: np.ndarray = field(metadata={"key": "means"})
    """[prototypes, features], standardized."""
    class_indices: np.ndarray = field(metadata={"key": "owners"})
    """[prototypes]: the index of each prototype's object."""
    sample_counts: np.ndarray = field(metadata={"key": "counts"})
    """[prototypes]"""
    variances: np.ndarray = field(metadata={"key": "spreads"})
    """[prototypes]: the expected squared distance of a new sample of the cluster from its prototype."""

    def concatenate_with(self, other: "Prototypes") -> "Prototypes":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Prototypes(*(np.concatenate(pair) for pair in pairs))


def estimate_variance(count: float, total: np.ndarray, sum_of_squares: float) -> float:
    """Return the expected squared distance of a new sample from the mean of `count` samples that sum to `total`."""
    return max(sum_of_squares / count - float(total @ total) / count**2, 0) * (count + 1) / max(count - 1, 1)


def compute_shot_correction(sample_counts: np.ndarray) -> np.ndarray:
    """Return the factor by which sampling noise lowers every cosine to a mean of `sample_counts` samples."""
    return (1 + (1 / META_LEARNER_CONFIG.within_cluster_cosine - 1) / sample_counts) ** 0.5


@dataclass(frozen=True)
class NovelClasses:
    """Linear scores for the objects that adaptation added. They replace the cosines to those objects' prototypes."""

    directions: np.ndarray = field(metadata={"key": "directions"})
    """[objects, features]"""
    offsets: np.ndarray = field(metadata={"key": "offsets"})
    """[objects]"""


def fit_novel_classes(
    support: np.ndarray, class_indices: np.ndarray, negatives: np.ndarray, config: NovelClassConfig
) -> NovelClasses:
    """Fit a ridge regression (Bertinetto et al. 2019) from embeddings to one-hot novel classes.

    `support` [n, features] has the targets `class_indices`. The negative prototypes `negatives` have the target zero.
    """
    design = np.vstack([support, negatives]).astype(np.float64)
    one_hot = np.eye(class_indices.max() + 1)[class_indices]
    shot_counts = one_hot.sum(axis=0)
    class_count = one_hot.shape[1]
    penalties = np.repeat([config.support_penalty, config.negative_penalty], [len(support), len(negatives)])
    targets = np.vstack([one_hot, np.zeros((len(negatives), class_count))])
    weights = np.linalg.solve(design @ design.T + np.diag(penalties), targets).T @ design
    weights /= max(np.mean(np.sum(support @ weights.T * one_hot, axis=1)), 0.1)
    weights = (1 - config.shared_score_fraction) * weights + config.shared_score_fraction * weights.sum(axis=0)
    thresholds = (
        config.min_threshold
        + config.threshold_per_log_shot * np.log(shot_counts)
        + config.threshold_per_log_class * np.log(class_count)
    ).clip(max=config.max_threshold)
    noise_floor = config.min_threshold_sigmas * np.linalg.norm(weights, axis=1) / np.sqrt(design.shape[1])
    offsets = -np.maximum(thresholds, noise_floor.clip(max=config.max_noise_floor))
    return NovelClasses(
        as_float32(weights / config.base_cosine_weight), as_float32(offsets / config.base_cosine_weight)
    )
