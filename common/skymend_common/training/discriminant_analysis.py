"""Regularized linear discriminant analysis: the weights W that solve (scatter + penalty) W = class means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np

from skymend_common.model.config import DISCRIMINANT_CONFIG
from skymend_common.model.labels import Label
from skymend_common.training.covariance_blocks import BlockMatrix
from skymend_common.training.moments import ClassMoments, Moments, get_classes, get_variance_inflation
from skymend_common.training.release_noise import ReleaseNoise


@dataclass(frozen=True)
class Solution:
    weights: np.ndarray
    """[features + nodes, columns]. Only a refined FBLS has nodes."""
    targets: np.ndarray
    """The right-hand sides, of the same shape."""
    variances: np.ndarray
    """[columns]: the variance of each score within a class."""
    node_offset: float = 0
    """The score of the nodes, midway between the two conditions."""


@dataclass(frozen=True)
class DiscriminantProblem:
    """The analysis of the classes in `moments`. With `is_contrast`, one column separates its two classes."""

    moments: Moments
    noise: ReleaseNoise
    relative_penalty: float
    is_contrast: bool = False

    @cached_property
    def classes(self) -> dict[str, ClassMoments]:
        return get_classes(self.moments)

    @cached_property
    def group_weights(self) -> dict[str, float]:
        """The sample weight in each group. Groups count by their number of classes, and the weights sum to `count`."""
        fractions = {name: len(group.classes) / len(self.classes) for name, group in self.moments.items()}
        count = 1 / sum(fractions[name] ** 2 / group.count for name, group in self.moments.items())
        return {name: count * fractions[name] / group.count for name, group in self.moments.items()}

    @property
    def count(self) -> float:
        """The effective number of samples."""
        return sum(self.group_weights[name] * group.count for name, group in self.moments.items())

    @property
    def block_count(self) -> float:
        return sum(len(group.classes) * group.block_count for group in self.moments.values()) / len(self.classes)

    @cached_property
    def center(self) -> np.ndarray:
        return np.mean([value.mean for value in self.classes.values()], axis=0)

    @cached_property
    def targets(self) -> np.ndarray:
        """[features, columns]: each class's offset from `center`, or for a contrast the difference of both."""
        offsets = np.column_stack([value.mean - self.center for value in self.classes.values()])
        return np.diff(offsets) if self.is_contrast else offsets

    @cached_property
    def scatter(self) -> BlockMatrix:
        return self.sum_scatters(self.moments)

    @property
    def within_variance(self) -> float:
        """The mean squared distance of a sample from its class's mean."""
        return max(self.scatter.compute_trace() / self.count, DISCRIMINANT_CONFIG.min_within_variance)

    @property
    def noise_ratio(self) -> float:
        balanced_count = len(self.classes) ** 2 / sum(1 / value.count for value in self.classes.values())
        return self.noise.get_weight_noise_ratio(balanced_count, len(self.classes) - 1)

    @property
    def penalty(self) -> float:
        noise_factor = 1 + DISCRIMINANT_CONFIG.penalty_per_noise_ratio * self.noise_ratio
        return self.relative_penalty * noise_factor * self.within_variance

    @cached_property
    def inverse(self) -> BlockMatrix:
        """The inverse of an upper bound on the penalized scatter, which is at most `block_count` times its blocks."""
        return (self.scatter * self.block_count).invert_regularized(self.penalty)

    def sum_scatters(self, moments: Moments) -> BlockMatrix:
        """Return the weighted scatter of `moments`, which cover some or all of this problem's samples."""
        return reduce(add, (moments[name].scatter * self.group_weights[name] for name in sorted(moments)))

    def solve_closed_form(self) -> Solution:
        """Solve with the released blocks in place of the whole scatter."""
        weights = self.inverse @ self.targets
        variances = np.sum(weights * (self.scatter @ weights), axis=0) / self.count
        return Solution(weights, self.targets, variances * get_variance_inflation(self.block_count))

    def estimate_leverage(self) -> float:
        """Return the mean leverage of a training sample. Blocks repeat each other's directions, which is discounted."""
        degrees_of_freedom = self.block_count**0.5 * float(np.sum(self.inverse.blocks * self.scatter.blocks))
        return degrees_of_freedom / (self.count + degrees_of_freedom)

    def release_weights(self, solution: Solution, name: str) -> np.ndarray:
        """Return the weights of `solution` with the release noise of the tensor `name`."""
        return self.noise.perturb_weights(solution.weights, self.noise_ratio, solution.targets, name)

    def build_classifier(self, solution: Solution, max_logit_gap: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights [features, classes] and the offsets [classes] of the classes' logits at equal priors.

        At the mean of a typical class, its logit leads that of any other object by at most `max_logit_gap`.
        """
        mean_scores = self.targets.T @ solution.weights
        offsets = -mean_scores.diagonal() / 2
        logits = mean_scores + offsets
        objects = np.array([Label.parse(name).object for name in self.classes])
        gaps = logits.diagonal() - np.where(objects[:, None] != objects, logits, -np.inf).max(axis=1)
        calibrated_scale = np.trace(mean_scores) / max(solution.variances.sum(), 1e-12)
        scale = min(calibrated_scale, max_logit_gap / max(np.median(gaps), 1e-12))
        weights = self.release_weights(solution, "discriminants")
        return scale * weights, scale * (offsets - self.center @ weights)

    def get_label_weights(self) -> Mapping[str, float]:
        return {label: self.group_weights[name] for name, group in self.moments.items() for label in group.classes}
