"""A tile head as a pure function of the labels' moments: its prototypes, object discriminants and FBLS."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skymend_common.model.config import (
    CLUSTERING_CONFIG,
    DISCRIMINANT_CONFIG,
    FBLS_CONFIG,
    META_LEARNER_CONFIG,
    RELEASE_NOISE_CONFIG,
    DiscriminantConfig,
)
from skymend_common.model.fbls import Expansion, Fbls, Readout
from skymend_common.model.head import BroadHead
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.meta_learner import Discriminants, MetricNetwork, Prototypes
from skymend_common.model.projection import Projection
from skymend_common.model.recipe import Recipe
from skymend_common.model.reference import load_reference
from skymend_common.model.tensors import as_float32
from skymend_common.training.discriminant_analysis import DiscriminantProblem, Solution
from skymend_common.training.moments import (
    UNCONDITIONED_GROUP,
    ClassMoments,
    Moments,
    get_classes,
    merge_classes,
    standardize_moments,
)
from skymend_common.training.release_noise import ReleaseNoise

OBJECT_PROBLEM = ""
"""The key of the object discriminants among a head's problems. The others are keyed by the object of their FBLS."""


@dataclass(frozen=True)
class HeadFit:
    """The parts of a head that follow from `moments` alone, and the problems whose solutions complete it."""

    moments: Moments
    """Of the features that `projection` standardizes."""
    projection: Projection
    recipe: Recipe
    noise: ReleaseNoise
    config: DiscriminantConfig = DISCRIMINANT_CONFIG

    @classmethod
    def from_moments(
        cls, moments: Moments, recipe: Recipe, noise: ReleaseNoise, config: DiscriminantConfig
    ) -> "HeadFit":
        """Standardize the raw `moments`. The mean is that of the noisy prototypes, so it reveals nothing more."""
        classes = get_classes(moments)
        pooled = merge_classes(list(classes.values()))
        scale = load_reference(len(pooled.mean)).scale
        if scale is None:
            variances = add_variance_floor(pooled.variance, CLUSTERING_CONFIG.min_relative_variance)
            count = max(pooled.count, RELEASE_NOISE_CONFIG.min_scale_count)
            scale = noise.perturb_variances(variances, count, "scale") ** -0.5
        scale = as_float32(scale / np.sqrt(max(pooled.variance @ scale**2, 1)))
        scaled = {
            name: ClassMoments(value.count, value.mean * scale, value.variance * scale**2)
            for name, value in classes.items()
        }
        noisy_means = [noise.perturb_mean(value, name)[0] for name, value in scaled.items()]
        mean = np.average(noisy_means, axis=0, weights=[value.count for value in scaled.values()]) / scale
        projection = Projection(as_float32(mean), scale)
        return cls(standardize_moments(moments, projection), projection, recipe, noise, config)

    @cached_property
    def classes(self) -> dict[str, ClassMoments]:
        return get_classes(self.moments)

    @property
    def objects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(Label.parse(name).object for name in self.classes))

    @cached_property
    def problems(self) -> dict[str, DiscriminantProblem]:
        """That of the objects if there are several, and one for each object that has both conditions."""
        problems = {}
        penalty = self.config.ridge_penalty
        if len(self.objects) > 1:
            problems[OBJECT_PROBLEM] = DiscriminantProblem(self.moments, self.noise, penalty)
        for name, group in sorted(self.moments.items()):
            if name != UNCONDITIONED_GROUP and len(group.classes) == 2:
                problems[name] = DiscriminantProblem({name: group}, self.noise, penalty, is_contrast=True)
        return problems

    @cached_property
    def prototypes(self) -> Prototypes:
        """One per label, in the order of `classes`."""
        exact_means = np.stack([value.mean for value in self.classes.values()])
        means = np.stack([self._release_mean(name) for name in self.classes])
        counts = np.array([value.count for value in self.classes.values()])
        variances = np.array([value.variance.sum() for value in self.classes.values()])
        variances *= (counts + 1) / np.maximum(counts - 1, 1)
        # Shrink towards the mean variance, which regularizes small or uniform labels.
        mean_variance = max(float(np.average(variances, weights=counts)), META_LEARNER_CONFIG.min_mean_variance)
        variances = np.maximum(variances, mean_variance / 2)
        variances = (counts * variances + MIN_SAMPLE_COUNT * mean_variance) / (counts + MIN_SAMPLE_COUNT)
        variances += np.sum((means - exact_means) ** 2, axis=1)
        class_indices = np.array([self.objects.index(Label.parse(name).object) for name in self.classes], np.int64)
        return Prototypes(as_float32(means), class_indices, as_float32(counts), as_float32(variances))

    @cached_property
    def expansions(self) -> dict[str, Expansion]:
        return {name: self._create_expansion(name) for name in self.problems if name != OBJECT_PROBLEM}

    def solve_closed_form(self) -> dict[str, Solution]:
        return {name: problem.solve_closed_form() for name, problem in self.problems.items()}

    def build_head(self, solutions: Mapping[str, Solution]) -> BroadHead:
        """Return the head with the `solutions` of `problems`, and with the metric of the public reference."""
        reference = load_reference(len(self.projection.mean))
        rng = np.random.default_rng([self.recipe.seed, 1])
        feature_count, direction_count = reference.basis.shape
        network = MetricNetwork.initialize_identity(feature_count, direction_count, self.recipe.meta_hidden, rng)
        whitening = np.diag((1 + reference.variance_fractions / self.recipe.shrinkage) ** -0.5)
        discriminants = None
        if problem := self.problems.get(OBJECT_PROBLEM):
            classifier = problem.build_classifier(solutions[OBJECT_PROBLEM], self.config.max_object_logit_gap)
            discriminants = Discriminants(*map(as_float32, classifier))
        sample_count = sum(value.count for value in self.classes.values())
        return BroadHead(
            self.objects,
            self.projection,
            network,
            as_float32(whitening),
            self.prototypes,
            self.recipe.novelty_limit * (1 + META_LEARNER_CONFIG.novelty_prior_count / sample_count),
            {name: self.build_fbls(name, solutions[name]) for name in self.expansions},
            discriminants=discriminants,
            reference_basis=reference.basis,
        )

    def calibrate_logits(self, object_name: str, solution: Solution, noise_ratio: float = 0) -> tuple[float, float]:
        """Return the scale and the offset that map the score of `solution` to the damage logit of `object_name`.

        They are those of two Gaussians of equal variance. `noise_ratio` is that of the noise on the weights.
        """
        config = self.config
        problem = self.problems[object_name]
        weights = solution.weights[:, 0]
        gap = max(float(weights @ solution.targets[:, 0]), 1e-12)
        variance = solution.variances[0] + noise_ratio * np.mean(weights**2) * problem.within_variance
        scale = gap / max(variance, 1e-24) * (1 - problem.estimate_leverage()) ** config.leverage_exponent
        scale = min(scale, 2 * config.max_logit_per_log_count * np.log1p(problem.count) / gap)
        intact, damaged = problem.classes.values()
        midpoint = problem.center @ weights[: len(problem.center)] + solution.node_offset
        return scale, np.log(damaged.count / intact.count) - scale * midpoint

    def build_fbls(self, object_name: str, solution: Solution) -> Fbls:
        problem = self.problems[object_name]
        expansion = self.expansions[object_name]
        scale, offset = self.calibrate_logits(object_name, solution, problem.noise_ratio)
        weights = scale * problem.release_weights(solution, object_name)[:, 0]
        direct_weights, node_weights = np.split(weights, [len(problem.center)])
        offset -= problem.center @ (direct_weights - scale * solution.weights[: len(problem.center), 0])
        design_weights = np.zeros(1 + len(direct_weights) + expansion.node_count)
        design_weights[0] = offset + expansion.mean @ direct_weights
        design_weights[1 : 1 + len(weights)] = np.concatenate([direct_weights / expansion.scale, node_weights])
        intact, damaged = problem.classes.values()
        half_gap = weights @ solution.targets[:, 0] / 2
        readout = Readout(
            as_float32(design_weights),
            as_float32(np.log(damaged.count / intact.count) + np.array([-half_gap, half_gap])),
            as_float32(damaged.count / problem.count),
            prior_precision=as_float32(1 + FBLS_CONFIG.precision_per_sample * problem.count),
        )
        return Fbls(expansion, readout)

    def _release_mean(self, label_name: str) -> np.ndarray:
        """Return the noisy mean of a label, with a Wiener filter within the public basis and another outside it."""
        moments = self.classes[label_name]
        basis = load_reference(len(moments.mean)).basis
        noisy_mean, noise_variance = self.noise.perturb_mean(moments, label_name)
        inside, noisy_inside = np.stack([moments.mean, noisy_mean]) @ basis @ basis.T
        signals = np.array([np.sum(inside**2), np.sum((moments.mean - inside) ** 2)]) + 1e-12
        gains = signals / (signals + noise_variance * np.array([basis.shape[1], len(basis) - basis.shape[1]]))
        return gains[0] * noisy_inside + gains[1] * (noisy_mean - noisy_inside)

    def _create_expansion(self, object_name: str) -> Expansion:
        """Center the rules near the prototypes of both conditions, at random offsets along the public directions."""
        config = FBLS_CONFIG
        problem = self.problems[object_name]
        rng = np.random.default_rng([self.recipe.seed, 2, *object_name.encode()])
        condition_means = self.prototypes.means[[list(self.classes).index(name) for name in problem.classes]]
        pooled = merge_classes(list(problem.classes.values()))
        mean = np.average(condition_means, axis=0, weights=[value.count for value in problem.classes.values()])
        variances = add_variance_floor(pooled.variance, config.min_relative_variance)
        scale = self.noise.perturb_variances(variances, pooled.count, object_name) ** -0.5
        squared_offsets = pooled.variance * (pooled.count + 1) / max(pooled.count - 1, 1) + (pooled.mean - mean) ** 2
        min_squared_offset = DISCRIMINANT_CONFIG.min_within_variance / len(mean)
        scale /= np.sqrt(max(squared_offsets @ scale**2, min_squared_offset * scale @ scale))

        directions = load_reference(len(mean)).basis[:, : config.rule_direction_count]
        offsets = rng.standard_normal((self.recipe.subsystems, self.recipe.rules, directions.shape[1]))
        offsets *= np.sqrt(config.relative_rule_offset * problem.within_variance / directions.shape[1])
        centers = condition_means[np.arange(self.recipe.rules) % 2] + offsets @ directions.T
        rule_width = config.relative_rule_width * problem.within_variance
        return Expansion.initialize_random(mean, scale, centers, rule_width, self.recipe.enhancement_nodes, rng)


def add_variance_floor(variances: np.ndarray, relative_floor: float) -> np.ndarray:
    """Return `variances` plus `relative_floor` times their median, and positive even for constant features."""
    return variances + relative_floor * np.median(variances) + 1e-9
