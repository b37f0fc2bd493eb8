"""The surface head: the meta-learner's dense classifier, which names the object of every cell of a scene.

A cell is one patch token of the backbone's vision transformer. The head standardizes its features, and classifies
them with one hidden layer. Its last output is the background class, "none of the objects".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skymend_common.model.config import SURFACE_HEAD_CONFIG
from skymend_common.model.kmeans import softmax
from skymend_common.model.projection import Projection
from skymend_common.model.tensors import Arrays, as_float32, flatten_record, restore_record

CELL_PX = 14
"""The side of a cell in the input of the backbone's cell network."""


@dataclass(frozen=True)
class CellNetwork:
    """A multilayer perceptron from components to one logit per object, and one for the background."""

    hidden_weights: np.ndarray = field(metadata={"key": "hidden_weights"})
    """[components, hidden units]"""
    hidden_bias: np.ndarray = field(metadata={"key": "hidden_bias"})
    output_weights: np.ndarray = field(metadata={"key": "output_weights"})
    """[hidden units, objects + 1]"""
    output_bias: np.ndarray = field(metadata={"key": "output_bias"})

    @classmethod
    def initialize(
        cls, component_count: int, hidden_count: int, class_count: int, rng: np.random.Generator
    ) -> "CellNetwork":
        hidden_weights = rng.normal(0, (3 * component_count) ** -0.5, (component_count, hidden_count))
        output_weights = rng.normal(0, (3 * hidden_count) ** -0.5, (hidden_count, class_count))
        return cls(*map(as_float32, (hidden_weights, np.zeros(hidden_count), output_weights, np.zeros(class_count))))

    def compute_activations(self, components: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map `components` [..., components] to the hidden activations and the logits."""
        hidden = np.maximum(components @ self.hidden_weights + self.hidden_bias, 0)
        return hidden, hidden @ self.output_weights + self.output_bias


def compute_cell_gradient(
    network: CellNetwork, components: np.ndarray, exact_weights: np.ndarray, weak_weights: np.ndarray
) -> tuple[CellNetwork, float, float]:
    """Return the gradient, the loss and the weight of the correct cells, each summed over `components` [n, components].

    `exact_weights` and `weak_weights` [n, classes] weight each cell's labels. An exact label has a smoothed
    cross-entropy loss. A weak label, from a whole image or a box, may be wrong for this cell. Its loss is that of a
    mixture with the uniform distribution, so a cell that clearly shows another object has little gradient.
    """
    config = SURFACE_HEAD_CONFIG
    hidden, logits = network.compute_activations(components)
    probabilities = softmax(logits).clip(min=1e-12)
    class_count = logits.shape[1]
    label_weights = exact_weights + weak_weights
    smoothing = config.label_smoothing / class_count * label_weights.sum(axis=1, keepdims=True)
    certain_targets = (1 - config.label_smoothing) * exact_weights + smoothing
    inlier_likelihoods = (1 - config.weak_label_noise) * probabilities
    weak_likelihoods = inlier_likelihoods + config.weak_label_noise / class_count
    weak_targets = (1 - config.label_smoothing) * weak_weights
    loss = -np.sum(certain_targets * np.log(probabilities) + weak_targets * np.log(weak_likelihoods))

    targets = certain_targets + weak_targets * inlier_likelihoods / weak_likelihoods
    logit_gradient = targets.sum(axis=1, keepdims=True) * probabilities - targets
    hidden_gradient = (logit_gradient @ network.output_weights.T) * (hidden > 0)
    gradient = CellNetwork(
        components.T @ hidden_gradient,
        hidden_gradient.sum(axis=0),
        hidden.T @ logit_gradient,
        logit_gradient.sum(axis=0),
    )
    correct_weight = np.take_along_axis(label_weights, logits.argmax(axis=1)[:, None], axis=1).sum()
    return gradient, float(loss), float(correct_weight)


def project_cells(projection: Projection, features: np.ndarray) -> np.ndarray:
    """Return the components of `features` [..., features], scaled by the square root of their number."""
    components = projection.project_features(features)
    return components * np.float32(components.shape[-1] ** 0.5)


def factorize_network(network: CellNetwork, min_component_count: int) -> tuple[np.ndarray, CellNetwork]:
    """Return an orthonormal basis, and a network of `project_cells` in it that equals `network` of standardized cells.

    The basis spans the hidden weights. Fixed random directions complete it to `min_component_count`.
    """
    feature_count, hidden_count = network.hidden_weights.shape
    weights = network.hidden_weights.astype(np.float64)
    padding = np.random.default_rng(0).standard_normal((feature_count, max(min_component_count - hidden_count, 0)))
    basis = np.linalg.qr(np.hstack([np.linalg.svd(weights, full_matrices=False).U, padding])).Q
    return as_float32(basis), replace(network, hidden_weights=as_float32(basis.T @ weights / basis.shape[1] ** 0.5))


@dataclass(frozen=True)
class SurfaceHead:
    objects: tuple[str, ...]
    projection: Projection
    variances: np.ndarray
    """[components]: the variance of each output of `project_cells` over the training cells."""
    network: CellNetwork
    max_novelty: float = SURFACE_HEAD_CONFIG.max_principal_novelty
    """A cell is unknown beyond this multiple of the training cells' mean squared reconstruction error."""
    is_factorized: bool = False
    """Whether the basis of `projection` comes from `factorize_network`, and is therefore not stored."""

    def classify_cells(self, features: np.ndarray) -> np.ndarray:
        """Map cell `features` [..., features] to logits [..., objects + 1], of which the last is the background's.

        An out-of-distribution cell, which the components reconstruct badly, gets a high background logit.
        """
        config = SURFACE_HEAD_CONFIG
        components = project_cells(self.projection, features)
        _, logits = self.network.compute_activations(components)
        squared_norms = np.square(self.projection.standardize_features(features)).sum(axis=-1)
        residuals = squared_norms - np.square(components).mean(axis=-1)
        novelty = residuals / max(1 - float(self.variances.mean()), config.min_residual_variance)
        novelty_logits = logits.max(axis=-1) + config.novelty_logit_scale * (novelty - self.max_novelty)
        logits[..., -1] = np.maximum(logits[..., -1], novelty_logits)
        return logits

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        projection = self.projection
        network = self.network
        if self.is_factorized:
            hidden_weights = projection.basis @ network.hidden_weights * len(self.variances) ** 0.5
            network = replace(network, hidden_weights=as_float32(hidden_weights))
            projection = replace(projection, basis=None)
        arrays = flatten_record("projection", projection) | flatten_record("network", network)
        return {"objects": self.objects, "max_novelty": self.max_novelty}, arrays | {"variances": self.variances}

    @classmethod
    def from_state(cls, metadata: Mapping[str, Any], arrays: Arrays) -> "SurfaceHead":
        projection = restore_record(Projection, "projection", arrays)
        network = restore_record(CellNetwork, "network", arrays)
        if is_factorized := projection.basis is None:
            basis, network = factorize_network(network, len(arrays["variances"]))
            projection = replace(projection, basis=basis)
        max_novelty = float(metadata.get("max_novelty", cls.max_novelty))
        return cls(tuple(metadata["objects"]), projection, arrays["variances"], network, max_novelty, is_factorized)
