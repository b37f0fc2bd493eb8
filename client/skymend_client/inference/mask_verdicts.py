"""Decide from an image's damage mask whether it is damaged, alone or together with the damage classifier."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from skymend_client.inference.detector import Detector
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.fbls import sigmoid
from skymend_common.model.head import BroadHead, TilePredictions
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass(frozen=True)
class MaskVerdictConfig:
    """Chosen on held-out source photos of the train split of `road-tiles`."""

    neutral_area_fraction: float = 0.01
    max_neutral_area_px: int = 200
    """A mask alone means damage if it exceeds that fraction of the image, or this area."""
    log_area_weight: float = 1.5
    max_mask_logit: float = 2
    """Bounds the mask's log odds, so that a confident classifier can report damage that is not a crack."""


MASK_VERDICT_CONFIG = MaskVerdictConfig()


def uses_mask_verdict(detector: Detector, object_name: str) -> bool:
    """Return whether the mask decides the condition of `object_name`, which it never does in a format 1 model."""
    support = detector.get_damage_support(object_name)
    is_sole_evidence = support.mask_side_px is not None and not support.has_classifier
    return is_sole_evidence or detector.segmenter.has_crack_decoder(object_name)


def compute_mask_verdict(
    detector: Detector, object_name: str, mask: np.ndarray, classifier_probability: float
) -> tuple[bool, float]:
    """Return whether an image with the damage `mask` is damaged, and the probability of that.

    `classifier_probability` is NaN if `object_name` has no damage classifier.
    """
    config = MASK_VERDICT_CONFIG
    neutral_area_px = min(config.neutral_area_fraction * mask.size, config.max_neutral_area_px)
    logit = config.log_area_weight * math.log(max(np.count_nonzero(mask) / neutral_area_px, 1e-9))
    logit = float(np.clip(logit, -config.max_mask_logit, config.max_mask_logit))
    threshold = 0.5
    if not math.isnan(classifier_probability):
        clipped = float(np.clip(classifier_probability, 1e-4, 1 - 1e-4))
        logit += math.log(clipped / (1 - clipped))
        if isinstance(head := detector.model.head, BroadHead):
            threshold = head.fbls[object_name].readout.threshold.item()
    probability = float(sigmoid(np.asarray(logit)))
    return probability > threshold, probability


def apply_mask_verdicts(
    detector: Detector,
    predictions: TilePredictions,
    load_image: Callable[[int], np.ndarray],
    progress: ProgressCallback = no_op_progress,
) -> TilePredictions:
    """Return `predictions` with the conditions that `predict` reports. `load_image` maps a row to its RGB image."""

    def compute_verdict(index: int) -> tuple[bool, float]:
        name = str(predictions.object[index])
        mask = detector.predict_mask(load_image(index), name)
        return compute_mask_verdict(detector, name, mask, float(predictions.damage_probability[index]))

    indices = [index for index, name in enumerate(predictions.object) if uses_mask_verdict(detector, str(name))]
    damaged = predictions.damaged.copy()
    probabilities = predictions.damage_probability.copy()
    for index, verdict in zip(
        indices, map_parallel(compute_verdict, indices, "Measuring damage", progress), strict=True
    ):
        damaged[index], probabilities[index] = verdict
    return replace(predictions, damaged=damaged, damage_probability=probabilities)
