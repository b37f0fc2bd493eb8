"""The fuzzy broad learning system (Feng and Chen 2018), with direct links from its input."""

from dataclasses import dataclass, field, replace

import numpy as np

from skymend_common.model import kmeans
from skymend_common.model.config import FBLS_CONFIG
from skymend_common.model.tensors import as_float32, pack_lower_triangle, unpack_lower_triangle


@dataclass(frozen=True)
class Expansion:
    """The fixed part: it maps components x to the design row A = [1, x, rule outputs Z, enhancement nodes H]."""

    mean: np.ndarray = field(metadata={"key": "mean"})
    """[components]"""
    scale: np.ndarray = field(metadata={"key": "gain"})
    """[components], or [1] up to model format 2: gives the training samples a mean squared norm of one."""
    centers: np.ndarray = field(metadata={"key": "centres"})
    """[subsystems, rules, leading components]"""
    rule_width: np.ndarray = field(metadata={"key": "width"})
    """[1]: sigma squared."""
    consequents: np.ndarray = field(metadata={"key": "consequents"})
    """[1 + components, subsystems * rules]: each rule's random first-order coefficients."""
    enhancement_weights: np.ndarray = field(metadata={"key": "enhancers"})
    """[1 + subsystems * rules, nodes]"""

    @classmethod
    def initialize_random(
        cls,
        mean: np.ndarray,
        scale: np.ndarray,
        centers: np.ndarray,
        rule_width: float,
        node_count: int,
        rng: np.random.Generator,
    ) -> "Expansion":
        """Sample the consequents of the rules at `centers`, and the weights of `node_count` enhancement nodes."""
        subsystem_count, rule_count, _ = centers.shape
        total_rule_count = subsystem_count * rule_count
        consequents = rng.standard_normal((1 + len(mean), total_rule_count)) / np.sqrt(2 * subsystem_count)
        enhancement_weights = rng.standard_normal((1 + total_rule_count, node_count))
        enhancement_weights[0] *= 0.5
        return cls(*map(as_float32, (mean, scale, centers, rule_width, consequents, enhancement_weights)))

    @property
    def node_count(self) -> int:
        """The number of rule outputs and enhancement nodes, which are the last columns of the design matrix."""
        return self.consequents.shape[1] + self.enhancement_weights.shape[1]

    def compute_firing_strengths(self, components: np.ndarray) -> np.ndarray:
        """Map `components` [n, components] to firing strengths [n, subsystems, rules]."""
        return kmeans.compute_memberships(components, self.centers, self.rule_width)

    def __call__(self, components: np.ndarray) -> np.ndarray:
        inputs = _prepend_ones((components - self.mean) * self.scale)
        strengths = self.compute_firing_strengths(components).reshape(len(inputs), self.consequents.shape[1])
        rule_outputs = strengths * (inputs @ self.consequents)
        node_count = max(self.enhancement_weights.shape[1], 1)
        nodes = np.tanh(_prepend_ones(2 * rule_outputs) @ self.enhancement_weights) * node_count**-0.5
        return np.hstack([inputs, FBLS_CONFIG.node_scale * rule_outputs, FBLS_CONFIG.node_scale * nodes])


def _prepend_ones(values: np.ndarray) -> np.ndarray:
    return np.hstack([np.ones((len(values), 1), values.dtype), values])


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


@dataclass(frozen=True)
class Readout:
    """The trained part: the damage logit is A . weights."""

    weights: np.ndarray = field(metadata={"key": "weights"})
    target_logits: np.ndarray = field(metadata={"key": "targets"})
    """[2]: the regression targets for intact and for damaged, as logits."""
    threshold: np.ndarray = field(metadata={"key": "threshold"})
    """[1]: the fraction of damaged training samples. As a decision threshold it balances both conditions."""
    regularized_gram: np.ndarray | None = field(default=None, metadata={"key": "curvature"})
    """Up to model format 2: the lower triangle of A'A plus the ridge penalty."""
    prior_precision: np.ndarray | None = field(default=None, metadata={"key": "precision"})
    """[1]: from model format 3, this multiple of the identity stands in for A'A, which reveals the training images."""

    def add_samples(
        self, design: np.ndarray, damaged: np.ndarray, weight: float = FBLS_CONFIG.support_weight
    ) -> "Readout":
        """Return the ridge solution around `weights` for the rows of `design`, each with the sample weight `weight`."""
        design = design.astype(np.float64)
        residuals = self.target_logits[damaged.astype(int)] - design @ self.weights
        if self.regularized_gram is None:
            assert self.prior_precision is not None
            kernel = design @ design.T + self.prior_precision * np.eye(len(design)) / weight
            return replace(self, weights=as_float32(self.weights + design.T @ np.linalg.solve(kernel, residuals)))
        gram = unpack_lower_triangle(self.regularized_gram) + weight * design.T @ design
        weights = self.weights + np.linalg.solve(gram, weight * design.T @ residuals)
        return replace(self, weights=as_float32(weights), regularized_gram=as_float32(pack_lower_triangle(gram)))


@dataclass(frozen=True)
class Fbls:
    expansion: Expansion
    readout: Readout

    def predict_probability(self, components: np.ndarray) -> np.ndarray:
        """Map `components` [n, components] to damage probabilities [n]."""
        return sigmoid(self.expansion(components) @ self.readout.weights)
