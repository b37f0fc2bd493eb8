"""A client's responses in a private run. Each has an L2 sensitivity of at most 1 per image, for any request."""

import os
from dataclasses import dataclass

import numpy as np

from skymend_common.model.fbls import sigmoid
from skymend_common.model.kmeans import softmax
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.meta_learner import LOGIT_SCALE
from skymend_common.model.tensors import Arrays
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.scores import find_correct_outputs
from skymend_common.training.steps import LabelSettings, ScoreSettings, Step
from skymend_common.utils.errors import FleetError


@dataclass(frozen=True)
class SensitivityConfig:
    """How each response divides its unit sensitivity, on client and server alike. No tuning set is recorded."""

    max_log_norm: float = 4.0
    log_norm_weight: float = 0.2
    bias_input: float = 0.3
    """The constant input of the logistic classifiers."""
    error_clip_norm: float = 0.25
    """Each sample's error vector is clipped to this norm, and then divided by it."""

    @property
    def moment_weight(self) -> float:
        return (1 - 2 * self.log_norm_weight**2) ** 0.5


SENSITIVITY_CONFIG = SensitivityConfig()


def compute_bounded_sums(request: Request, features: np.ndarray, label_indices: np.ndarray) -> Arrays:
    """Return the sums that `request` names over `features`. `label_indices` [n] index the request's "labels"."""
    config = SENSITIVITY_CONFIG
    standardized = (features - request.arrays["mean"]).astype(np.float64) * request.arrays["gain"]
    norms = np.linalg.norm(standardized, axis=1, keepdims=True) + 1e-12
    is_finite = np.isfinite(norms[:, 0])
    norms = norms[is_finite]
    unit_vectors = standardized[is_finite] / norms
    one_hot = np.eye(len(request.get_settings(LabelSettings)["labels"]))[label_indices[is_finite]]
    if request.step == Step.PRIVATE_LABEL_COUNTS:
        return {"counts": one_hot.sum(axis=0)}
    if request.step in (Step.PRIVATE_CENTER, Step.PRIVATE_SCALE):
        log_norms = np.log(norms).clip(-config.max_log_norm, config.max_log_norm) / config.max_log_norm
        moments = unit_vectors if request.step == Step.PRIVATE_CENTER else np.abs(unit_vectors)
        return {
            "moments": config.moment_weight * moments.sum(axis=0),
            "level": config.log_norm_weight * log_norms.sum(axis=0),
        }
    if request.step == Step.PRIVATE_PROTOTYPES:
        return {"sums": one_hot.T @ unit_vectors}
    if request.step == Step.PRIVATE_GRADIENT:
        return _compute_clipped_gradients(request.arrays, unit_vectors, one_hot)
    raise FleetError(
        f"the step {str(request.step)!r} has no bound on the sensitivity to one image, so it cannot be private",
        code="privacy_step_unbounded",
    )


def count_correct_predictions(request: Request, confusion: np.ndarray) -> Arrays:
    """Reduce the `confusion` counts for the score `request` to each label's correct and wrong predictions.

    An image adds 1 to one count, and two counts per label collect far less noise than a row of the matrix.
    """
    settings = request.get_settings(ScoreSettings)
    is_correct = find_correct_outputs(list(map(Label.parse, settings["labels"])), settings["head"]["objects"])
    return {"correct": np.sum(confusion * is_correct, axis=1), "wrong": np.sum(confusion * ~is_correct, axis=1)}


def _compute_clipped_gradients(arrays: Arrays, unit_vectors: np.ndarray, one_hot: np.ndarray) -> Arrays:
    """Return the cross-entropy gradients of the label prototypes and of each object's logistic damage classifier."""
    config = SENSITIVITY_CONFIG
    bias_column = np.full((len(unit_vectors), 1), config.bias_input)
    inputs = np.hstack([unit_vectors, bias_column]) / np.hypot(1, config.bias_input)
    probabilities = softmax(LOGIT_SCALE * unit_vectors @ arrays["prototypes"].T)
    true_object_probabilities = probabilities * (one_hot @ arrays["siblings"])
    targets = true_object_probabilities / (true_object_probabilities.sum(axis=1, keepdims=True) + 1e-30)
    signs = one_hot @ arrays["signs"]
    damage_errors = np.abs(signs) * sigmoid(inputs @ arrays["judges"].T) - (signs > 0)
    errors = np.nan_to_num(np.hstack([probabilities - targets, damage_errors]), posinf=0, neginf=0).clip(-1, 1)
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True), config.error_clip_norm)
    errors *= np.nan_to_num(one_hot @ arrays["weights"]).clip(0, 1)[:, None]
    label_count = probabilities.shape[1]
    return {"prototypes": errors[:, :label_count].T @ unit_vectors, "judges": errors[:, label_count:].T @ inputs}


def add_noise(sums: Arrays, noise_multiplier: float, client_count: int) -> PartialSums:
    """Add this client's part of the noise: the parts of any `client_count` clients sum to `noise_multiplier`.

    The sample count is a constant, so that it reveals nothing.
    """
    std = noise_multiplier / client_count**0.5
    noisy_sums = {key: array + std * _sample_secure_gaussian(array.shape) for key, array in sums.items()}
    return {"all": PartialSum(MIN_SAMPLE_COUNT, noisy_sums)}


def _sample_secure_gaussian(shape: tuple[int, ...]) -> np.ndarray:
    """Apply the Box-Muller transform to the operating system's secure randomness."""
    words = np.frombuffer(os.urandom(16 * int(np.prod(shape))), np.uint64).reshape(2, *shape)
    radius, angle = ((words >> np.uint64(11)) + 1) / 2.0**53
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
