"""The surface head: a closed form from the sealed moments of cells, and FedAvg on cross-entropy gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skymend_common.model.config import CLUSTERING_CONFIG, SURFACE_HEAD_CONFIG
from skymend_common.model.labels import UNKNOWN
from skymend_common.model.projection import Projection
from skymend_common.model.recipe import SurfaceRecipe
from skymend_common.model.surface_head import CellNetwork, SurfaceHead, compute_cell_gradient, factorize_network
from skymend_common.model.tensors import Arrays, as_float32, flatten_record, restore_record
from skymend_common.training.context import TrainingContext
from skymend_common.training.discriminant_analysis import DiscriminantProblem
from skymend_common.training.exchange import PartialSums
from skymend_common.training.head_fit import add_variance_floor
from skymend_common.training.moments import (
    Moments,
    Space,
    get_classes,
    get_variance_inflation,
    load_moments,
    merge_classes,
    standardize_moments,
)
from skymend_common.training.release_noise import ReleaseNoise
from skymend_common.training.steps import Step

TOTAL_CELL_WEIGHT = 10_000
"""The sum of the cell weights over a federation. It keeps the sums well above their fixed-point resolution."""
BACKGROUND_CLASS = UNKNOWN

_LINEAR_UNIT_BIAS = 20
"""A hidden unit with this bias stays active, so it passes a logit on. An absent class gets its negative."""
_MAX_EXPLAINED_VARIANCE = 0.9
_MAX_REPLAY_INFLATION = 4


@dataclass(frozen=True)
class SurfaceFit:
    """The sealed statistics of the cells of `objects` and of the background."""

    objects: tuple[str, ...]
    recipe: SurfaceRecipe
    projection: Projection
    moments: Moments
    """Of the features that `projection` standardizes."""
    class_weights: np.ndarray
    """[objects + 1]: the weight of one cell."""

    @classmethod
    def from_moments(cls, moments: Moments, objects: Sequence[str], recipe: SurfaceRecipe) -> "SurfaceFit":
        classes = get_classes(moments)
        names = [*objects, BACKGROUND_CLASS]
        class_weights = compute_class_weights(
            np.array([classes[name].count if name in classes else 0 for name in names])
        )
        weights = dict(zip(names, class_weights.tolist(), strict=True))
        pooled = merge_classes([replace(value, count=value.count * weights[name]) for name, value in classes.items()])
        scale = add_variance_floor(pooled.variance, CLUSTERING_CONFIG.min_relative_variance) ** -0.5
        scale /= np.sqrt(max(pooled.variance @ scale**2, 1))
        projection = Projection(as_float32(pooled.mean), as_float32(scale))
        return cls(tuple(objects), recipe, projection, standardize_moments(moments, projection), class_weights)

    @property
    def class_names(self) -> list[str]:
        return [*self.objects, BACKGROUND_CLASS]

    def solve_closed_form(self) -> CellNetwork:
        """Return the linear discriminants of the classes, as a network of the standardized features.

        The ridge penalty equals the input noise of the FedAvg rounds.
        """
        config = SURFACE_HEAD_CONFIG
        problem = DiscriminantProblem(self.moments, ReleaseNoise(None), 1)
        noise_variance = (config.input_noise / config.input_scale) ** 2
        problem = replace(problem, relative_penalty=noise_variance * problem.count / problem.within_variance)
        columns = [self.class_names.index(name) for name in problem.classes]
        weights = np.zeros((len(self.projection.mean), len(self.class_names)))
        offsets = np.full(len(self.class_names), -float(_LINEAR_UNIT_BIAS))
        solution = problem.solve_closed_form()
        weights[:, columns], offsets[columns] = problem.build_classifier(solution, config.closed_form_logit_gap)
        totals = self.class_weights[columns] * [value.count for value in problem.classes.values()]
        offsets[columns] += np.log(totals / totals.max())
        bias = np.full(len(offsets), _LINEAR_UNIT_BIAS)
        return CellNetwork(*map(as_float32, (weights, offsets + bias, np.eye(len(offsets)), -bias)))

    def build_head(self, network: CellNetwork) -> SurfaceHead:
        """Return the head of `network`, which reads the standardized features."""
        basis, factorized = factorize_network(network, self.recipe.components)
        [group] = self.moments.values()
        weights = [
            value.count * self.class_weights[self.class_names.index(name)] for name, value in group.classes.items()
        ]
        means = np.stack([value.mean for value in group.classes.values()])
        within_variances = np.sum(basis * (group.scatter @ basis), axis=0) / group.count
        variances = np.average((means @ basis) ** 2, axis=0, weights=weights) + within_variances
        variances *= len(variances) * min(1, _MAX_EXPLAINED_VARIANCE / max(variances.sum(), 1e-9))
        projection = replace(self.projection, basis=basis)
        max_novelty = SURFACE_HEAD_CONFIG.max_novelty
        return SurfaceHead(self.objects, projection, as_float32(variances), factorized, max_novelty, is_factorized=True)


def train_surface_network(
    context: TrainingContext, fit: SurfaceFit, absent_batches: Sequence[PartialSums]
) -> CellNetwork:
    """Train a network of the standardized cells on the online drones' views, and on a replay of `absent_batches`."""
    config = SURFACE_HEAD_CONFIG
    recipe = fit.recipe
    rng = context.create_rng(3)
    network = CellNetwork.initialize(len(fit.projection.mean), recipe.hidden, len(fit.class_names), rng)
    absent_moments = standardize_moments(load_moments(absent_batches, Space.CELLS), fit.projection)
    replay = _CellReplay(absent_moments, fit, rng) if absent_moments else None
    network = replace(network, hidden_weights=config.initial_weight_scale * network.hidden_weights)
    hidden_optimizer = AdamW(recipe.rate, recipe.rounds, is_elementwise=False)
    output_optimizer = AdamW(config.output_rate_factor * recipe.rate, recipe.rounds)
    completed_rounds = []

    def apply_gradient(parameters: Arrays, means: PartialSums) -> Arrays:
        if "all" not in means:
            return parameters
        gradients = {key: mean * means["all"].sample_count for key, mean in means["all"].arrays.items()}
        if replay:
            replayed = replay.compute_gradient(restore_record(CellNetwork, "network", parameters))
            gradients = {key: gradients[key] + value for key, value in flatten_record("network", replayed).items()}
        completed_rounds.append(True)
        hidden_weights = {"network.hidden_weights": parameters["network.hidden_weights"]}
        updated = output_optimizer.update_parameters(parameters, gradients)
        return updated | hidden_optimizer.update_parameters(hidden_weights, gradients)

    arrays = flatten_record("projection", fit.projection) | {"class_weights": fit.class_weights}
    request = context.build_batch_request(Step.CELL_GRADIENT, arrays, recipe=recipe.model_dump(exclude={"backbone"}))
    parameters = context.run_fedavg(request, flatten_record("network", network), recipe.rounds, apply_gradient)
    if len(completed_rounds) < recipe.rounds:
        return fit.solve_closed_form()
    network = restore_record(CellNetwork, "network", parameters)
    return replace(network, hidden_weights=config.input_scale * network.hidden_weights)


def compute_noisy_gradient(
    network: CellNetwork, standardized: np.ndarray, label_weights: np.ndarray, rng: np.random.Generator
) -> tuple[CellNetwork, float, float]:
    """Return `compute_cell_gradient` of the `standardized` cells, with their exact and weak `label_weights` [n, 2, c].

    Input noise stops the head from relying on directions of low variance. Only its part within the span of the hidden
    weights has an effect, so only that is drawn.
    """
    config = SURFACE_HEAD_CONFIG
    span = np.linalg.qr(network.hidden_weights).Q
    noise = rng.random((len(standardized), span.shape[1]), np.float32) - np.float32(0.5)
    inputs = noise @ (np.float32(config.input_noise * 12**0.5) * span.T)
    inputs += np.float32(config.input_scale) * standardized
    return compute_cell_gradient(network, inputs, label_weights[:, 0], label_weights[:, 1])


def compute_class_weights(cell_counts: np.ndarray) -> np.ndarray:
    """Return the weight of one cell of each class, from their `cell_counts`. The last class is the background.

    Every object has the same total weight, however rare it is.
    """
    config = SURFACE_HEAD_CONFIG
    totals = cell_counts / (cell_counts + config.class_prior_cell_count)
    totals[-1] *= config.background_weight
    return as_float32(TOTAL_CELL_WEIGHT * totals / max(totals.sum(), 1e-9) / np.maximum(cell_counts, 1e-3))


class _CellReplay:
    """Gaussian cells with the standardized `moments` of absent batches, and with the weight of their real cells."""

    def __init__(self, moments: Moments, fit: SurfaceFit, rng: np.random.Generator) -> None:
        [group] = moments.values()
        inflation = min(get_variance_inflation(group.block_count), _MAX_REPLAY_INFLATION)
        self._root = (group.scatter * (inflation / group.count)).compute_square_root()
        class_indices = np.array([fit.class_names.index(name) for name in group.classes])
        repeat_count = SURFACE_HEAD_CONFIG.replay_cell_count // len(class_indices) + 1
        self._means = np.stack([value.mean for value in group.classes.values()]).repeat(repeat_count, axis=0)
        totals = fit.class_weights[class_indices] * [value.count for value in group.classes.values()]
        self._label_weights = np.zeros((len(self._means), 2, len(fit.class_names)), np.float32)
        rows = np.arange(len(self._means))
        self._label_weights[rows, 0, class_indices.repeat(repeat_count)] = totals.repeat(repeat_count) / repeat_count
        self._rng = rng

    def compute_gradient(self, network: CellNetwork) -> CellNetwork:
        cells = self._means + (self._root @ self._rng.standard_normal(self._means.shape[::-1])).T
        return compute_noisy_gradient(network, as_float32(cells), self._label_weights, self._rng)[0]


class AdamW:
    """Adam with decoupled weight decay, and a `learning_rate` that falls linearly to zero over `step_count` steps.

    Unless `is_elementwise`, each array has one second moment. Its steps then stay in the directions along which the
    inputs vary, which regularizes like principal components do.
    """

    def __init__(self, learning_rate: float, step_count: int, is_elementwise: bool = True) -> None:
        self._is_elementwise = is_elementwise
        self._learning_rate = learning_rate
        self._step_count = step_count
        self._step_index = 0
        self._first_moments: Arrays = {}
        self._second_moments: Arrays = {}

    def update_parameters(self, parameters: Arrays, gradients: Arrays) -> Arrays:
        beta1, beta2 = SURFACE_HEAD_CONFIG.adam_betas
        learning_rate = self._learning_rate * (1 - self._step_index / self._step_count)
        self._step_index += 1
        updated = {}
        for key, value in parameters.items():
            self._first_moments[key] = beta1 * self._first_moments.get(key, 0) + (1 - beta1) * gradients[key]
            squares = gradients[key] ** 2 if self._is_elementwise else np.mean(gradients[key] ** 2)
            self._second_moments[key] = beta2 * self._second_moments.get(key, 0) + (1 - beta2) * squares
            mean = self._first_moments[key] / (1 - beta1**self._step_index)
            rms = np.sqrt(self._second_moments[key] / (1 - beta2**self._step_index))
            step = mean / (rms + 1e-6) + SURFACE_HEAD_CONFIG.weight_decay * value
            updated[key] = as_float32(value - learning_rate * step)
        return updated
