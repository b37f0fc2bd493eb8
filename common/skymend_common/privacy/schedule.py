"""Training under differential privacy.

Any useful noise level dominates the covariances and Gram matrices of the default schedule. This schedule releases a few
vectors per label: it standardizes the features, starts from each label's mean, and takes noisy FedAvg steps on
prototypes and logistic damage classifiers (Abadi et al. 2016, with full batches). The result is an ordinary model
without a mask decoder.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skymend_common.model.backbone import Backbone
from skymend_common.model.config import FBLS_CONFIG
from skymend_common.model.fbls import Expansion, Fbls, Readout
from skymend_common.model.head import BroadHead
from skymend_common.model.labels import Label, enumerate_labels
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.meta_learner import MetricNetwork, Prototypes
from skymend_common.model.model import Model
from skymend_common.model.projection import Projection
from skymend_common.model.recipe import Recipe
from skymend_common.model.reference import load_reference
from skymend_common.model.tensors import Arrays, as_float32
from skymend_common.privacy.statistics import SENSITIVITY_CONFIG
from skymend_common.training.exchange import Federation, PartialSums, Request
from skymend_common.training.schedule import build_score_request
from skymend_common.training.steps import LabelSettings, Step
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass(frozen=True)
class PrivateTrainingConfig:
    """The private schedule. No tuning set is recorded; docs/benchmarks/fleet.md gives its accuracy on real images."""

    round_count: int = 30
    momentum: float = 0.8
    prototype_learning_rate: float = 0.1
    classifier_learning_rate: float = 10.0
    max_prototype_norm: float = 0.5
    novelty_limit_factor: float = 2.2
    target_logit: int = 3
    """The magnitude of the regression targets in later incremental updates."""
    max_score_margin: float = 0.25
    """A score whose 95% interval is wider than this on each side is not reported."""


TRAINING_CONFIG = PrivateTrainingConfig()

_STANDARDIZATION_STEPS = (
    Step.PRIVATE_CENTER,
    Step.PRIVATE_CENTER,
    Step.PRIVATE_SCALE,
    Step.PRIVATE_CENTER,
    Step.PRIVATE_SCALE,
    Step.PRIVATE_CENTER,
)
BUDGET_FRACTIONS: Mapping[str, float] = {
    Step.PRIVATE_LABEL_COUNTS: 0.02,
    Step.PRIVATE_CENTER: 0.10 / _STANDARDIZATION_STEPS.count(Step.PRIVATE_CENTER),
    Step.PRIVATE_SCALE: 0.08 / _STANDARDIZATION_STEPS.count(Step.PRIVATE_SCALE),
    Step.PRIVATE_PROTOTYPES: 0.05,
    Step.PRIVATE_GRADIENT: 0.63 / TRAINING_CONFIG.round_count,
    Step.SCORE: 0.06,
}
"""The fraction of a run's budget that one release of each step spends. The new model and its parent are both scored."""
MIN_SIGNIFICANT_SIGMAS = 3.0
"""A count below this many standard deviations of its noise is treated as zero."""
_NORMAL_QUANTILE_95 = 1.96


def train_private_model(
    federation: Federation,
    backbone: Backbone,
    recipe: Recipe,
    objects: list[str],
    noise_multiplier: float,
    progress: ProgressCallback = no_op_progress,
) -> Model:
    """Train a model. `federation` must add noise of `noise_multiplier / sqrt(BUDGET_FRACTIONS[step])` to each sum."""
    if recipe.cnn:
        raise InputError(
            "the cnn preset cannot be private: choose fast or accurate, or set epsilon to 0",
            code="privacy_cnn_unsupported",
        )
    head, counts = _train_head(federation, backbone.feature_count, recipe, objects, noise_multiplier, progress)
    model = Model(backbone, head, recipe, ground_resolution_m=recipe.tile_m and recipe.tile_m / backbone.tile_px)
    model.metrics.update(pictures={str(label): round(count) for label, count in counts.items()}, curves={})
    model.metrics.update(scores=score_private_model(federation, model, list(counts), noise_multiplier))
    return model


def score_private_model(
    federation: Federation, model: Model, labels: list[Label], noise_multiplier: float
) -> dict[str, Any]:
    """Return the scores of `model` from noisy counts, with the "margin" of their 95% interval.

    No count is rounded or zeroed first, since that would remove the errors. `noise_multiplier` is that of the run.
    """
    sums = federation.aggregate_sums(build_score_request(model, labels))["all"].arrays
    noise_std = noise_multiplier / BUDGET_FRACTIONS[Step.SCORE] ** 0.5
    counts = np.maximum(sums["correct"] + sums["wrong"], max(noise_std, 1))
    recalls = (0.5 + (sums["correct"] - sums["wrong"]) / counts / 2).clip(0, 1)
    sampling_variances = (counts * recalls * (1 - recalls) + 1) / counts**2
    noise_variances = noise_std**2 * (recalls**2 + (1 - recalls) ** 2) / counts**2
    margin = _NORMAL_QUANTILE_95 * float(np.sqrt(np.sum(sampling_variances + noise_variances))) / len(labels)
    summary = {"pictures": round(counts.sum()), "balanced_accuracy": None, "held_out": model.recipe.held_out > 0}
    if margin > TRAINING_CONFIG.max_score_margin:
        return summary
    return summary | {
        "balanced_accuracy": float(recalls.mean()),
        "margin": margin,
        "accuracy": float(np.average(recalls, weights=counts)),
        "recall": dict(zip(map(str, labels), recalls.tolist(), strict=True)),
    }


def _train_head(
    federation: Federation,
    feature_count: int,
    recipe: Recipe,
    objects: list[str],
    noise_multiplier: float,
    progress: ProgressCallback,
) -> tuple[BroadHead, dict[Label, float]]:
    """Return the head, and the noisy sample count of each admitted label."""
    config = TRAINING_CONFIG
    labels = enumerate_labels(objects)
    scaling = {"mean": np.zeros(feature_count), "gain": np.full(feature_count, feature_count**-0.5)}

    def build_request(step: Step, **arrays: np.ndarray) -> Request:
        settings = LabelSettings(labels=list(map(str, labels)), held_out=recipe.held_out)
        return Request(step, settings, {key: as_float32(array) for key, array in (scaling | arrays).items()})

    def aggregate_sums(step: Step) -> Arrays:
        return federation.aggregate_sums(build_request(step))["all"].arrays

    counts = _select_labels(labels, aggregate_sums(Step.PRIVATE_LABEL_COUNTS)["counts"], noise_multiplier)
    labels = list(counts)
    sample_counts = np.array(list(counts.values()))
    for step_number, step in enumerate(_STANDARDIZATION_STEPS, 1):
        scaling = _update_scaling(step, scaling, aggregate_sums(step), sample_counts.sum())
        progress("Standardising the features", step_number, len(_STANDARDIZATION_STEPS))

    names = list(dict.fromkeys(label.object for label in labels))
    damage_objects = [name for name in names if Label(name, False) in counts and Label(name, True) in counts]
    signs = np.array(
        [[(label == Label(name, True)) - (label == Label(name, False)) for name in damage_objects] for label in labels],
        float,
    )
    means = aggregate_sums(Step.PRIVATE_PROTOTYPES)["sums"] / sample_counts[:, None]
    class_indices = np.array([names.index(label.object) for label in labels])
    label_weights = _compute_label_weights(sample_counts, signs)
    request = build_request(
        Step.PRIVATE_GRADIENT, signs=signs, siblings=class_indices[:, None] == class_indices, weights=label_weights
    )
    initial_parameters = {
        "prototypes": as_float32(_normalize_rows(means)),
        "judges": np.zeros((len(damage_objects), feature_count + 1), np.float32),
    }
    weighted_counts = label_weights * sample_counts
    normalizers = {"prototypes": weighted_counts[:, None], "judges": (np.abs(signs).T @ weighted_counts)[:, None]}
    fitted = federation.run_fedavg(request, initial_parameters, config.round_count, _ServerSgd(normalizers, progress))

    classifiers = fitted["judges"]
    projection = Projection(as_float32(scaling["mean"]), as_float32(scaling["gain"]))
    norms = np.linalg.norm(means, axis=1, keepdims=True).clip(max=config.max_prototype_norm)
    prototypes = Prototypes(
        as_float32(fitted["prototypes"] * norms),
        class_indices,
        as_float32(sample_counts),
        as_float32(np.ones(len(labels))),
    )
    rng = np.random.default_rng(recipe.seed)
    basis = load_reference(feature_count).basis
    network = MetricNetwork.initialize_identity(feature_count, basis.shape[1], recipe.meta_hidden, rng)
    whitening = as_float32(np.eye(basis.shape[1]))
    fbls = {
        name: _convert_to_fbls(classifier, counts[Label(name, False)], counts[Label(name, True)], rng)
        for name, classifier in zip(damage_objects, classifiers, strict=True)
    }
    novelty_limit = config.novelty_limit_factor * recipe.novelty_limit
    head = BroadHead(
        tuple(names), projection, network, whitening, prototypes, novelty_limit, fbls, reference_basis=basis
    )
    return head, counts


def _select_labels(labels: list[Label], noisy_counts: np.ndarray, noise_multiplier: float) -> dict[Label, float]:
    """Return the entries of `noisy_counts` that are significant and at least `MIN_SAMPLE_COUNT`."""
    min_count = max(
        MIN_SAMPLE_COUNT, MIN_SIGNIFICANT_SIGMAS * noise_multiplier / BUDGET_FRACTIONS[Step.PRIVATE_LABEL_COUNTS] ** 0.5
    )
    counts = {label: count for label, count in zip(labels, noisy_counts, strict=True) if count >= min_count}
    if not counts:
        raise InputError(
            f"at this epsilon a label needs {min_count:.0f} images: add images, or raise epsilon",
            code="privacy_too_few_images",
        )
    return counts


def _update_scaling(step: Step, scaling: Arrays, sums: Arrays, sample_count: float) -> Arrays:
    """Move the mean towards the spatial median, or equalize the features' deviations, according to `step`.

    Both steps also rescale the typical norm to one.
    """
    config = SENSITIVITY_CONFIG
    norm = np.exp(np.clip(sums["level"][0] / sample_count / config.log_norm_weight, -1, 1) * config.max_log_norm)
    moments = sums["moments"] / sample_count / config.moment_weight
    if step == Step.PRIVATE_CENTER:
        return {"mean": scaling["mean"] + moments * norm / scaling["gain"], "gain": scaling["gain"] / norm}
    deviation = moments.clip(min=0) + 0.5 * np.abs(moments).mean()
    factor = np.linalg.norm(moments) / np.linalg.norm(moments / deviation) / deviation
    return {"mean": scaling["mean"], "gain": scaling["gain"] * factor / norm}


def _compute_label_weights(sample_counts: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Return weights of at most one that balance each object's intact and damaged samples."""
    weights = np.ones(len(sample_counts))
    for pair_mask in signs.T != 0:
        weights[pair_mask] = sample_counts[pair_mask].min() / sample_counts[pair_mask]
    return weights


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class _ServerSgd:
    """Gradient descent with momentum. The learning rate decays linearly over the second half of the rounds."""

    def __init__(self, normalizers: Arrays, progress: ProgressCallback) -> None:
        self._normalizers = normalizers
        self._progress = progress
        self._velocity: Arrays = {key: np.zeros(1) for key in normalizers}

    def __call__(self, round_number: int, parameters: Arrays, means: PartialSums) -> Arrays:
        config = TRAINING_CONFIG
        for key, mean in means["all"].arrays.items():
            gradient = mean * means["all"].sample_count / MIN_SAMPLE_COUNT / self._normalizers[key]
            self._velocity[key] = config.momentum * self._velocity[key] + gradient
        self._progress("Training with noise", round_number, config.round_count)
        decay = min(1, 2 * (1 - (round_number - 1) / config.round_count))
        prototypes = parameters["prototypes"] - decay * config.prototype_learning_rate * self._velocity["prototypes"]
        classifiers = parameters["judges"] - decay * config.classifier_learning_rate * self._velocity["judges"]
        return {"prototypes": as_float32(_normalize_rows(prototypes)), "judges": as_float32(classifiers)}


def _convert_to_fbls(
    classifier: np.ndarray, intact_count: float, damaged_count: float, rng: np.random.Generator
) -> Fbls:
    """Express the logistic `classifier` as an FBLS whose only nonzero weights are on its direct links."""
    config = TRAINING_CONFIG
    bias_input = SENSITIVITY_CONFIG.bias_input
    sample_count = intact_count + damaged_count
    expansion = Expansion.initialize_random(np.zeros(len(classifier) - 1), np.ones(1), np.zeros((1, 1, 1)), 1, 0, rng)
    classifier = classifier / np.hypot(1, bias_input)
    # The classifier was trained on balanced conditions, so the prior log odds are added back.
    offset = classifier[-1] * bias_input + np.log(damaged_count / intact_count)
    readout = Readout(
        as_float32([offset, *classifier[:-1], 0]),
        as_float32([-config.target_logit, config.target_logit]),
        as_float32(damaged_count / sample_count),
        prior_precision=as_float32(1 + FBLS_CONFIG.precision_per_sample * sample_count),
    )
    return Fbls(expansion, readout)
