"""FedAvg on the least-squares gradients of each FBLS and of the object discriminants.

The closed form knows the scatter only within blocks. In each round the online batches supply the exact gradient of
their part of it, and the server adds that of the absent batches from their sealed blocks. So every batch stays in the
objective. The server's optimizer minimizes over all directions so far, as block conjugate gradients do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from skymend_common.model.config import FBLS_CONFIG
from skymend_common.model.fbls import Expansion
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.tensors import Arrays, as_float32, flatten_record
from skymend_common.training.context import TrainingContext
from skymend_common.training.discriminant_analysis import DiscriminantProblem, Solution
from skymend_common.training.exchange import PartialSums
from skymend_common.training.head_fit import OBJECT_PROBLEM, HeadFit
from skymend_common.training.moments import (
    SAMPLES_PER_DIMENSION,
    Moments,
    Space,
    get_classes,
    get_file_count,
    get_variance_inflation,
    load_moments,
    standardize_moments,
)
from skymend_common.training.steps import Step

_MIN_RELATIVE_STEP = 1e-5
"""The gradient along a smaller step is within the rounding error of an aggregation, so its direction is dropped."""


def get_sum_name(space: Space, problem_name: str) -> str:
    """Return the name of a problem's partial sum. That of a tile head's FBLS is its object, as its curve shows."""
    return problem_name if space == Space.TILES and problem_name != OBJECT_PROBLEM else f"{space}/{problem_name}"


def parse_sum_name(name: str) -> tuple[Space, str]:
    """Invert `get_sum_name`."""
    space, _, problem_name = name.rpartition("/")
    return Space(space or Space.TILES), problem_name


def get_min_file_count(column_count: int, round_count: int) -> int:
    """Return the files that a batch needs, since the gradients of all rounds together form one matrix."""
    return max(SAMPLES_PER_DIMENSION * column_count * round_count, MIN_SAMPLE_COUNT)


def refine_solutions(
    context: TrainingContext,
    fits: Mapping[Space, HeadFit],
    online_batches: Sequence[PartialSums],
    enforces_minimums: bool,
) -> dict[Space, dict[str, Solution]]:
    """Return the solutions of the problems of `fits`, refined over the drones of `online_batches`."""
    round_count = context.recipe.fbls_rounds
    solutions = {space: fit.solve_closed_form() for space, fit in fits.items()}
    solvers: dict[str, _SubspaceSolver] = {}
    arrays: Arrays = {}
    for space, fit in fits.items():
        arrays |= flatten_record(f"{space}.projection", fit.projection)
        for name, problem in fit.problems.items():
            min_file_count = get_min_file_count(problem.targets.shape[1], round_count) if enforces_minimums else 1
            group = None if name == OBJECT_PROBLEM else name
            batches = [totals for totals in online_batches if get_file_count(totals, space, group) >= min_file_count]
            online = {key: value for key, value in load_moments(batches, space).items() if key in problem.moments}
            if online:
                expansion = fit.expansions.get(name)
                solver = _SubspaceSolver(problem, standardize_moments(online, fit.projection), expansion)
                solvers[get_sum_name(space, name)] = solver
                arrays |= flatten_record(f"{get_sum_name(space, name)}.expansion", expansion) if expansion else {}
    if not solvers:
        return solutions

    def build_parameters() -> Arrays:
        parameters = {}
        for sum_name, solver in solvers.items():
            parameters[f"{sum_name}.weights"] = as_float32(solver.next_weights)
            space, name = parse_sum_name(sum_name)
            if name != OBJECT_PROBLEM:
                parameters[f"{sum_name}.calibration"] = as_float32(fits[space].calibrate_logits(name, solver.solution))
        return parameters

    def update_parameters(parameters: Arrays, means: PartialSums) -> Arrays:
        for name in solvers.keys() & means.keys():
            sums = {key: mean * means[name].sample_count for key, mean in means[name].arrays.items()}
            solvers[name].add_gradient(parameters[f"{name}.weights"].astype(np.float64), sums)
        return build_parameters()

    problems = {name: dict(solver.label_weights) for name, solver in solvers.items()}
    request = context.build_batch_request(Step.LEAST_SQUARES, arrays, problems=problems, rounds=round_count)
    context.run_fedavg(request, build_parameters(), round_count, update_parameters)
    for sum_name, solver in solvers.items():
        space, name = parse_sum_name(sum_name)
        solutions[space][name] = solver.solution
    return solutions


class _SubspaceSolver:
    """Solves `problem` from gradients of the batches with the moments `online`. The nodes of `expansion` join it."""

    def __init__(self, problem: DiscriminantProblem, online: Moments, expansion: Expansion | None) -> None:
        self._problem = problem
        self._online_classes = get_classes(online)
        absent_scatter = problem.scatter + problem.sum_scatters(online) * -1
        self._absent_scatter = absent_scatter * get_variance_inflation(problem.block_count)
        online_count = sum(problem.group_weights[name] * group.count for name, group in online.items())
        self._online_fraction = online_count / problem.count
        self._feature_count = len(problem.center)
        self._visited_weights: list[np.ndarray] = []
        self._scatter_products: list[np.ndarray] = []
        weights = problem.get_label_weights()
        self.label_weights = {name: weights[name] for name in problem.classes}
        closed_form = problem.solve_closed_form()
        padding = (0, expansion.node_count if expansion else 0), (0, 0)
        self.solution = replace(
            closed_form, weights=np.pad(closed_form.weights, padding), targets=np.pad(closed_form.targets, padding)
        )
        self.next_weights = self.solution.weights

    def add_gradient(self, weights: np.ndarray, sums: Arrays) -> None:
        """Update `solution` and `next_weights` with the drones' `sums` at `weights`, unless a batch is missing."""
        problem = self._problem
        means = np.zeros((len(weights), len(problem.classes)))
        counts = np.zeros(len(problem.classes))
        for index, name in enumerate(problem.classes):
            if moments := self._online_classes.get(name):
                means[: self._feature_count, index] = moments.mean
                counts[index] = moments.count
        if not np.allclose(sums["counts"], counts, rtol=0, atol=0.5):
            return
        targets = self.solution.targets.copy()
        node_means = means[self._feature_count :]
        if len(node_means):
            node_means[:] = sums["node_sums"].T / np.maximum(counts, 1)
            # The nodes of absent batches are unknown, so only the online ones argue for them.
            targets[self._feature_count :] = counts.all() * self._online_fraction * np.diff(node_means)
        products = sums["gradient"] - (means * counts * list(self.label_weights.values())) @ (means.T @ weights)
        products[: self._feature_count] += self._absent_scatter @ weights[: self._feature_count]
        norms = np.linalg.norm(weights, axis=0) + 1e-30
        self._visited_weights.append(weights / norms)
        self._scatter_products.append(products / norms)

        best_weights, best_products = self._minimize_over_directions(targets)
        node_weights = best_weights[self._feature_count :]
        variances = np.sum(best_weights * best_products, axis=0)
        node_offset = float(np.sum(node_means.mean(axis=1) @ node_weights))
        self.solution = Solution(best_weights, targets, variances / problem.count, node_offset)

        residuals = targets - best_products - problem.penalty * best_weights
        node_curvature = problem.penalty + problem.count * FBLS_CONFIG.node_curvature
        step = np.vstack([problem.inverse @ residuals[: self._feature_count], residuals[self._feature_count :]])
        step[self._feature_count :] /= node_curvature
        self.next_weights = best_weights + step

    def _minimize_over_directions(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best weights in the span of the visited ones, and the scatter of all batches times those."""
        basis, singular_values, mixing = np.linalg.svd(np.hstack(self._visited_weights), full_matrices=False)
        is_reliable = singular_values > _MIN_RELATIVE_STEP
        basis = basis[:, is_reliable]
        products = np.hstack(self._scatter_products) @ (mixing[is_reliable].T / singular_values[is_reliable])
        curvatures = basis.T @ products + self._problem.penalty * np.eye(basis.shape[1])
        coefficients = np.linalg.solve((curvatures + curvatures.T) / 2, basis.T @ targets)
        return basis @ coefficients, products @ coefficients
