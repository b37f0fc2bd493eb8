"""Learn the damage types that labelled images name, by shrinkage LDA. It runs on one computer, never in a fleet."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from skymend_client.datasets.damage_types import TYPES_NAME, TypedBox, normalize_damage_type, read_type_file
from skymend_client.datasets.scene_annotations import BOXES_NAME, normalize_file_key
from skymend_client.datasets.scenes import get_annotations, list_file_keys
from skymend_client.imaging.images import Region, read_image
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.type_crops import extract_type_crop
from skymend_client.training.dataset import Example
from skymend_common.model.damage_types import DamageTypes
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

_SHAPE_TYPES = ("longitudinal crack", "transverse crack", "oblique crack", "alligator crack")
"""A crop does not show the road's direction, so these are left to the centre line."""

Sample = tuple[Path, Region | None]


@dataclass(frozen=True)
class DamageTypeConfig:
    """None is tuned on data."""

    min_sample_count: int = 3
    max_sample_count: int = 150
    """Per type. More are thinned evenly."""
    shrinkage: float = 0.5
    """The weight of the identity in the covariance of the standardised features."""


DAMAGE_TYPE_CONFIG = DamageTypeConfig()


def learn_damage_types(
    model: Model, examples: Iterable[Example], progress: ProgressCallback = no_op_progress, *, is_adapting: bool = False
) -> Model:
    """Return `model` with a type classifier for each object of which `examples` name types, or else `model` itself.

    `is_adapting` means that `model` also finds damage that `examples` do not show, which must not all get one type.
    """
    names = dict(model.damage_types.names) if model.damage_types else {}
    weights = dict(model.damage_types.weights) if model.damage_types else {}
    is_changed = False
    for object_name, samples_by_type in collect_typed_samples(examples).items():
        if not any(samples_by_type):
            continue
        missing_types = set(names.get(object_name, ())) - samples_by_type.keys()
        if is_adapting and (len(samples_by_type) == 1 or get_surface_type(object_name) == "road"):
            missing_types |= {""} - samples_by_type.keys()
        if missing_types:
            log.warning(
                "the damage types of %s are unchanged: to learn them, also give images of %s",
                object_name,
                ", ".join(name or "its other damage" for name in sorted(missing_types)),
            )
            continue
        features_by_type = {
            name: features
            for name, samples in sorted(samples_by_type.items())
            if len(features := _embed_samples(model, samples, progress))
        }
        if features_by_type:
            names[object_name] = tuple(features_by_type)
            weights[object_name] = fit_linear_discriminant(list(features_by_type.values()))
            is_changed = True
    return replace(model, damage_types=DamageTypes(names, weights)) if is_changed else model


def collect_typed_samples(examples: Iterable[Example]) -> dict[str, dict[str, list[Sample]]]:
    """Return the damage in `examples` by object and type. Damage without a type, or of a rare one, has the type ""."""
    read_types = cache(lambda path: read_type_file(path) if path.is_file() else {})
    samples: dict[str, dict[str, dict[Sample, None]]] = defaultdict(lambda: defaultdict(dict))
    for example in examples:
        if not example.damaged:
            continue
        boxes = _list_scene_boxes(example)
        if not example.scene_labels:
            boxes = read_types(example.path.parent / TYPES_NAME).get(normalize_file_key(example.path.name), [])
        for name, region in boxes or [TypedBox("", example.region)]:
            samples[example.object]["" if name in _SHAPE_TYPES else name][example.path, region] = None
    result: dict[str, dict[str, list[Sample]]] = defaultdict(dict)
    for object_name, samples_by_type in samples.items():
        for name, typed_samples in samples_by_type.items():
            is_rare = len(typed_samples) < DAMAGE_TYPE_CONFIG.min_sample_count
            if name and is_rare:
                log.warning(
                    "the damage type %r is not learned: it has %d labels, and needs 3", name, len(typed_samples)
                )
            result[object_name].setdefault("" if is_rare else name, []).extend(typed_samples)
    return result


def fit_linear_discriminant(features_by_class: Sequence[np.ndarray]) -> np.ndarray:
    """Return weights [feature_count + 1, class_count] for equal priors, from each class's [n, feature_count]."""
    shrinkage = DAMAGE_TYPE_CONFIG.shrinkage
    means = np.array([features.mean(axis=0, dtype=float) for features in features_by_class])
    residuals = np.vstack([features - mean for features, mean in zip(features_by_class, means, strict=True)])
    variances = residuals.var(axis=0)
    scales = np.sqrt(variances + 0.1 * variances.mean() + 1e-12)
    residuals /= scales
    covariance = (1 - shrinkage) * residuals.T @ residuals / len(residuals) + shrinkage * np.eye(len(scales))
    centre = means.mean(axis=0)
    weights = np.linalg.solve(covariance, ((means - centre) / scales).T) / scales[:, None]
    return np.vstack([weights, -((means + centre).T * weights).sum(axis=0) / 2]).astype(np.float32)


def _list_scene_boxes(example: Example) -> list[TypedBox]:
    """Return the boxes of damage to the object of `example` in its scene."""
    labels_path = example.scene_labels
    if not labels_path or labels_path.name != BOXES_NAME:
        return []
    annotations = get_annotations(labels_path)
    return [
        TypedBox(
            normalize_damage_type(box.name),
            (round(box.box[0]), round(box.box[1]), round(box.box[2]), round(box.box[3])),
        )
        for key in list_file_keys(example.path, labels_path.parent)
        for box in annotations.get(key, ())
        if box.is_defect and box.label.object == example.object
    ]


def _embed_samples(model: Model, samples: Sequence[Sample], progress: ProgressCallback) -> np.ndarray:
    """Return the features of `samples`, upright and turned by a quarter."""
    samples = sorted(samples, key=str)[:: -(-len(samples) // DAMAGE_TYPE_CONFIG.max_sample_count)]
    read_last_image = lru_cache(1)(read_image)
    tiles = []
    for index, (path, region) in enumerate(samples):
        progress("Learning damage types", index + 1, len(samples))
        try:
            tile = extract_type_crop(read_last_image(path), region, model.backbone.tile_px)
        except InputError:  # Training has already named the unreadable image.
            continue
        tiles += [tile, np.rot90(tile)]
    return Embedder(model.backbone).embed_tiles(np.stack(tiles)) if tiles else np.empty((0, 0))
