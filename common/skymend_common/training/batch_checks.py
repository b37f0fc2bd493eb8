"""Checks of models and batches from sealed totals alone, so that they also cover batches whose drones are offline."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from skymend_common.model.head import BroadHead
from skymend_common.model.labels import Label
from skymend_common.model.mask_network import MaskDecoder
from skymend_common.model.model import Model
from skymend_common.model.projection import Projection
from skymend_common.model.tensors import as_float32
from skymend_common.training.discriminant_analysis import DiscriminantProblem
from skymend_common.training.exchange import PartialSums
from skymend_common.training.head_fit import add_variance_floor
from skymend_common.training.moments import (
    ClassMoments,
    Moments,
    Space,
    get_classes,
    get_variance_inflation,
    load_moments,
    merge_classes,
    merge_moments,
    read_class_moments,
    read_moments,
    standardize_moments,
)
from skymend_common.training.release_noise import ReleaseNoise

BatchId = TypeVar("BatchId")


@dataclass(frozen=True)
class BatchCheckConfig:
    """Chosen on the train splits of `objects`, `roof-collapse`, `roof-collapse-town2`, `roof-rust` and `road-tiles`."""

    samples_per_label: int = 400
    min_tolerance: float = 0.05
    """The typical error of an estimated score, however many images there are."""
    max_agreement: float = -0.05
    """A batch contradicts a pair of labels if it separates them by this multiple of the others' separation, or less."""
    min_sigmas: float = 1.0
    max_distance_ratio: float = 0.3
    """A mean contradicts if its squared distance from another label is under this multiple of that from its own."""
    min_relative_variance: float = 0.1
    ridge_penalty: float = 2.0


_CONFIG = BatchCheckConfig()


@dataclass(frozen=True)
class BatchScore:
    balanced_accuracy: float
    tolerance: float
    """Two models whose scores on this batch differ by less are not distinguishable."""
    recalls: dict[str, float]
    is_held_out: bool
    """Whether every label's mean was that of its held-out images."""


class Capability(NamedTuple):
    object: str
    kind: Literal["object", "verdict", "decoder", "surface"]

    def __str__(self) -> str:
        prefixes = {"verdict": "the damage verdict of ", "decoder": "the mask decoder of ", "surface": "the surface "}
        return prefixes.get(self.kind, "the object ") + self.object


def score_batch(model: Model, totals: PartialSums) -> BatchScore | None:
    """Estimate the balanced accuracy of `model.head` on the batch `totals`, or return None if their features differ.

    It classifies Gaussian samples with the batch's covariance, around each label's held-out mean where one was
    released. That detects a regression, but is not a measurement.
    """
    moments = read_moments(totals, Space.TILES) if isinstance(model.head, BroadHead) else {}
    if not moments or any(
        group.scatter.layout.feature_count != model.backbone.feature_count for group in moments.values()
    ):
        return None
    held_out = read_class_moments(totals, Space.HELD_OUT)
    rng = np.random.default_rng(0)
    recalls = {}
    variances = []
    for _, group in sorted(moments.items()):
        root = (group.scatter * (1 / group.count)).compute_square_root()
        offsets = (root @ rng.standard_normal((model.backbone.feature_count, _CONFIG.samples_per_label // 2))).T
        for name, training_moments in group.classes.items():
            scored = held_out.get(name, training_moments)
            predictions = model.head.predict_features(as_float32(scored.mean + np.vstack([offsets, -offsets])))
            label = Label.parse(name)
            is_correct = predictions.object == label.object
            if label.damaged is not None:
                is_correct &= ~np.isnan(predictions.damage_probability) & (predictions.damaged == label.damaged)
            recalls[name] = float(is_correct.mean())
            variances.append(recalls[name] * (1 - recalls[name]) / scored.count)
    tolerance = _CONFIG.min_tolerance + 2 * sum(variances) ** 0.5 / len(variances)
    return BatchScore(float(np.mean(list(recalls.values()))), tolerance, recalls, recalls.keys() <= held_out.keys())


def find_contradicting_batches(
    totals_by_id: Mapping[BatchId, PartialSums], trusted_ids: Collection[BatchId] = ()
) -> dict[BatchId, str]:
    """Return the reason why each contradicting batch of `totals_by_id`, which is in sealing order, contradicts.

    A batch is compared with those of `trusted_ids`, and with the earlier ones that passed. Size gives it no vote.
    """
    accepted = load_moments((totals_by_id[key] for key in totals_by_id if key in trusted_ids), Space.TILES)
    reasons = {}
    for batch_id, totals in totals_by_id.items():
        if batch_id not in trusted_ids:
            moments = read_moments(totals, Space.TILES)
            if reason := accepted and moments and _find_contradiction(moments, accepted):
                reasons[batch_id] = reason
            else:
                accepted = merge_moments([accepted, moments])
    return reasons


def _find_contradiction(moments: Moments, accepted: Moments) -> str:
    """Return how the labels of `moments` contradict those of `accepted`, or an empty string.

    Another site moves the means away from all accepted ones, which is no contradiction. Flipped labels move a mean onto
    that of another label, or reverse the difference between two.
    """
    pooled = merge_classes(list(get_classes(accepted).values()))
    scale = (add_variance_floor(pooled.variance, _CONFIG.min_relative_variance) * len(pooled.mean)) ** -0.5
    projection = Projection(pooled.mean, scale)
    accepted = standardize_moments(accepted, projection)
    problem = DiscriminantProblem(standardize_moments(moments, projection), ReleaseNoise(None), 0)
    reference = DiscriminantProblem(accepted, ReleaseNoise(None), _CONFIG.ridge_penalty)
    whitened_means = dict(zip(reference.classes, (reference.inverse @ reference.targets).T, strict=True))
    exclusive_pairs = [pair for pair in combinations(reference.classes, 2) if _are_mutually_exclusive(*pair)]
    exclusive_pairs = [pair for pair in exclusive_pairs if problem.classes.keys() & set(pair)]
    for pair in exclusive_pairs:
        # Along this direction, the accepted means of the pair are at 0 and 1.
        origin, end = (reference.classes[name].mean for name in pair)
        direction = whitened_means[pair[1]] - whitened_means[pair[0]]
        direction /= max(direction @ (end - origin), 1e-12)
        variance = direction @ (problem.scatter @ direction[:, None])[:, 0] / problem.count
        variance *= get_variance_inflation(problem.block_count)
        positions = {
            name: direction @ (problem.classes[name].mean - origin) for name in pair if name in problem.classes
        }
        errors = {name: _CONFIG.min_sigmas * np.sqrt(variance / problem.classes[name].count) for name in positions}
        # An object can look wholly different at another site, so only conditions must keep their order.
        if len(positions) == 2 and Label.parse(pair[0]).object == Label.parse(pair[1]).object:
            if positions[pair[1]] - positions[pair[0]] < min(_CONFIG.max_agreement, -math.hypot(*errors.values())):
                return f"its {pair[0]} and {pair[1]} differ in the opposite way from those of the other batches"
            continue
        for name, position in positions.items():
            other_name = pair[name == pair[0]]
            is_past_midpoint = (position if name == pair[0] else 1 - position) > 0.5 + errors[name]
            if is_past_midpoint and _is_nearer(problem.classes[name], reference, other_name, name):
                return f"its {name} looks like the {other_name} of the other batches"
    return ""


def _is_nearer(moments: ClassMoments, reference: DiscriminantProblem, other_name: str, own_name: str) -> bool:
    """Return whether the mean of `moments` is far nearer to `other_name` in `reference` than to `own_name`."""
    other_distance, own_distance = (
        np.sum((moments.mean - other.mean) ** 2) - sum(value.variance.sum() / value.count for value in (moments, other))
        for other in (reference.classes[other_name], reference.classes[own_name])
    )
    return bool(other_distance < _CONFIG.max_distance_ratio * own_distance)


def _are_mutually_exclusive(first_name: str, second_name: str) -> bool:
    """Return whether no image can have both labels."""
    first, second = Label.parse(first_name), Label.parse(second_name)
    return first.object != second.object or {first.damaged, second.damaged} == {False, True}


def find_lost_capabilities(parent: Model, model: Model) -> list[Capability]:
    """Return what `parent` can do and `model` cannot. A lost object is listed once, without its verdict or decoder."""
    capabilities = set(_list_capabilities(model))
    return [
        capability
        for capability in _list_capabilities(parent)
        if capability not in capabilities and (capability.kind == "object" or capability.object in model.objects)
    ]


def _list_capabilities(model: Model) -> list[Capability]:
    return [
        *(Capability(name, "object") for name in model.objects),
        *(Capability(name, "verdict") for name in model.head.damage_objects),
        *(Capability(name, "decoder") for name in (model.masks.objects if model.masks else ())),
        *(Capability(name, "surface") for name in (model.surface_head.objects if model.surface_head else ())),
    ]


def inherit_missing_parts(model: Model, parent: Model) -> Model:
    """Return `model`, with the mask decoder of `parent` if batches that it was trained on were offline for `model`.

    Both must have the same backbone, and `parent` must have been trained on no batch that has since been dropped.
    """
    if not parent.masks or not model.recipe.masks.steps or not set(parent.masks.objects) <= set(model.objects):
        return model
    counts = _get_mask_counts(model.masks) if model.masks else {}
    is_complete = all(counts.get(name, -1) >= count for name, count in _get_mask_counts(parent.masks).items())
    return model if is_complete else replace(model, masks=parent.masks)


def _get_mask_counts(decoder: MaskDecoder) -> dict[str, int]:
    """Return the number of masks that each object was trained on, or 0 if `decoder` predates that record."""
    metrics = decoder.settings.get("metrics", {})
    return {name: metrics.get(name, {}).get("mask_count", 0) for name in decoder.objects}
