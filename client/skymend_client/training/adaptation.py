"""On-device few-shot adaptation of a model to a new object, a new type of damage or a new site."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from skymend_client.imaging.images import Region, read_region_tiles
from skymend_client.inference.embedder import Embedder
from skymend_client.training.dataset import Example
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.surface_adaptation import adapt_surface_head, update_support_cells
from skymend_common.model.config import CLUSTER_NOVEL_CLASS_CONFIG, CLUSTERING_CONFIG, NOVEL_CLASS_CONFIG
from skymend_common.model.fbls import Fbls
from skymend_common.model.head import BroadHead, Head
from skymend_common.model.labels import Label
from skymend_common.model.meta_learner import Prototypes, estimate_variance, fit_novel_classes
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.model.support_set import SupportSet
from skymend_common.model.tensors import as_float32
from skymend_common.training.head_fit import HeadFit
from skymend_common.training.moments import Space, read_moments
from skymend_common.training.release_noise import ReleaseNoise
from skymend_common.training.sealing import build_sealing_request
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

MAX_SUPPORT_IMAGES = 5000


def adapt_model(
    model: Model, examples: Sequence[Example], threads: int | None = None, progress: ProgressCallback = no_op_progress
) -> Model:
    """Return `model` with `examples` added to its support set. An image that is added again takes its new label."""
    if len(examples) > MAX_SUPPORT_IMAGES:
        raise InputError(
            f"adapt takes at most {MAX_SUPPORT_IMAGES} images, got {len(examples)}: use `skymend train`",
            code="adapt_too_many_images",
        )
    embedder = Embedder(model.backbone, threads)
    embedded = embedder.embed_examples(examples, progress).require_nonempty()
    fleet_head = _get_fleet_head(model)
    samples = {}
    rotated_features = {}
    cells = {}
    if previous := model.lessons:
        # The new regions of a scene replace all of its earlier ones, which its edited labels may no longer give.
        scene_keys = {_get_scene_key(example) for example in examples if example.scene_labels}
        for (digest, example), features in zip(get_support_examples(previous).items(), previous.features, strict=True):
            if _get_scene_key(example) not in scene_keys:
                samples[digest] = features, example
        rotated_features = {digest: value for digest, value in previous.rotated_features.items() if digest in samples}
        cells = dict(previous.cells)
    shot_counts = Counter(samples[digest][1].object for digest in rotated_features)
    rotated_regions: dict[Path, dict[str, Region | None]] = defaultdict(dict)
    for index, features, digest_bytes in zip(
        embedded.readable_indices, embedded.features, embedded.digests, strict=True
    ):
        example = examples[index]
        digest = digest_bytes.hex()
        samples[digest] = features, example
        cells.pop(digest, None)
        shot_counts[example.object] += 1
        # A backbone that already averages rotated views gains little from augmentation, and is slow.
        needs_augmentation = model.recipe.views == 1 and example.object not in fleet_head.objects
        if needs_augmentation and shot_counts[example.object] <= NOVEL_CLASS_CONFIG.max_rotated_images_per_object:
            rotated_regions[example.path][digest] = example.region
    for path, regions in rotated_regions.items():
        tiles = read_region_tiles(path, list(regions.values()), model.backbone.tile_px)
        for digest, tile in zip(regions, tiles, strict=True):
            copies = _create_rotated_copies(tile)
            # The transformer is slow, and gains nothing from more than one copy.
            rotated_features[digest] = embedder.embed_tiles(copies[-1:] if model.backbone.pools_cells else copies)
    feature_rows, support_examples = zip(*samples.values(), strict=True)
    support_set = SupportSet(
        fleet_head,
        np.stack(feature_rows),
        tuple(example.label for example in support_examples),
        tuple(samples),
        tuple(str(example.path.absolute()) for example in support_examples),
        rotated_features,
        scene_regions={
            digest: (str(example.scene_labels.absolute()), example.region)
            for digest, (_, example) in samples.items()
            if example.scene_labels and example.region
        },
        cells=cells,
    )
    readable_examples = [examples[index] for index in embedded.readable_indices]
    transformer = model.transformer and adapt_model(model.transformer, readable_examples, threads, progress)
    return _attach_transformer(_apply_support_set(model, support_set, threads, progress), transformer)


def _attach_transformer(model: Model, transformer: Model | None) -> Model:
    """Return `model` with `transformer`, or with none if changed support images gave the two different outputs."""
    outputs = transformer and (transformer.objects, transformer.head.damage_objects)
    return replace(model, transformer=transformer if outputs == (model.objects, model.head.damage_objects) else None)


def get_support_examples(support_set: SupportSet) -> dict[str, Example]:
    """Return the examples that `support_set` was built from, by digest. Their files may no longer exist."""
    examples = {}
    for digest, path, label in zip(support_set.digests, support_set.paths, support_set.labels, strict=True):
        examples[digest] = Example(Path(path), *label)
        if scene_region := support_set.scene_regions.get(digest):
            examples[digest] = replace(examples[digest], scene_labels=Path(scene_region[0]), region=scene_region[1])
    return examples


def _get_scene_key(example: Example) -> tuple[Path, Path] | None:
    return (example.path.absolute(), example.scene_labels.absolute()) if example.scene_labels else None


def _get_fleet_head(model: Model) -> Head:
    return model.lessons.fleet_head if model.lessons else model.head


def _create_rotated_copies(tile: np.ndarray) -> np.ndarray:
    """Return `tile` rotated by 90, 45 and 135 degrees, the last also flipped."""
    size = tile.shape[:2]
    center = [(side - 1) / 2 for side in size]
    diagonal = cv2.warpAffine(tile, cv2.getRotationMatrix2D(center, 45, 1), size, borderMode=cv2.BORDER_REFLECT)
    return np.stack([np.rot90(tile), diagonal, np.rot90(diagonal)[::-1]])


def _apply_support_set(
    model: Model, support_set: SupportSet, threads: int | None = None, progress: ProgressCallback = no_op_progress
) -> Model:
    rotated_features = {
        row: support_set.rotated_features[digest]
        for row, digest in enumerate(support_set.digests)
        if digest in support_set.rotated_features
    }
    head = adapt_head(support_set.fleet_head, support_set.features, support_set.labels, model.recipe, rotated_features)
    for name, damaged in dict.fromkeys(() if model.backbone.pools_cells else support_set.labels):
        if damaged is not None and name not in head.fbls:
            log.warning("%s gets no damage verdict yet: add an image to %s", name, Label(name, not damaged))
    fleet_surface_head = (model.lessons and model.lessons.fleet_surface_head) or model.surface_head
    surface_head = None
    cells = {}
    if fleet_surface_head:
        examples = get_support_examples(support_set)
        cells = update_support_cells(support_set.cells, examples, model.backbone, threads, progress)
        surface_head = adapt_surface_head(fleet_surface_head, list(cells.values()), head.objects)
    support_set = replace(support_set, fleet_surface_head=fleet_surface_head, cells=cells)
    return replace(model, head=head, surface_head=surface_head, lessons=support_set)


def transfer_support_set(source: Model, target: Model) -> Model:
    """Return `target`, a newer fleet model, adapted to the support set of `source`."""
    if source.corrections and target.backbone.cell_network == source.backbone.cell_network:
        target = replace(target, corrections=source.corrections)
    support_set = source.lessons
    if not support_set:
        return target
    old_backbone = source.backbone
    new_backbone = target.backbone
    if new_backbone.feature_network == old_backbone.feature_network and new_backbone.tile_px == old_backbone.tile_px:
        cells = support_set.cells if new_backbone.cell_network == old_backbone.cell_network else {}
        adapted = _apply_support_set(target, replace(support_set, fleet_head=_get_fleet_head(target), cells=cells))
        return _attach_transformer(adapted, _transfer_transformer(source, target))
    if missing_path := next((path for path in support_set.paths if not Path(path).is_file()), None):
        raise InputError(
            f"the new model has another backbone, so it needs the support image {missing_path}: restore that file",
            code="adapt_support_image_missing",
        )
    return adapt_model(target, list(get_support_examples(support_set).values()))


def _transfer_transformer(source: Model, target: Model) -> Model | None:
    """Return `target.transformer` adapted to the support set of `source`, or None if that needs a missing image."""
    if not (target.transformer and source.lessons):
        return None
    if source.transformer and source.transformer.backbone == target.transformer.backbone:
        return transfer_support_set(source.transformer, target.transformer)
    if missing_path := next((path for path in source.lessons.paths if not Path(path).is_file()), None):
        log.warning("the transformer head is dropped, since it needs the missing support image %s", missing_path)
        return None
    return adapt_model(target.transformer, list(get_support_examples(source.lessons).values()))


def adapt_head(
    head: Head,
    features: np.ndarray,
    labels: Sequence[Label],
    recipe: Recipe,
    rotated_features: Mapping[int, np.ndarray] | None = None,
) -> BroadHead:
    """Add prototypes for the support `features` and `labels`, update each FBLS incrementally, and fit novel classes.

    `rotated_features` holds, by row, the features of rotated copies, which make a novel class invariant to heading.
    """
    if not isinstance(head, BroadHead):
        raise InputError(
            "a CNN does not support few-shot adaptation: train a model with --preset fast or accurate",
            code="adapt_cnn_unsupported",
        )
    objects = tuple(dict.fromkeys([*head.objects, *(label.object for label in labels)]))
    prototypes = head.prototypes
    fbls = dict(head.fbls)
    for name in dict.fromkeys(label.object for label in labels):
        rows = [row for row, label in enumerate(labels) if label.object == name]
        new_prototypes = _compute_prototypes(head, features[rows], recipe.rules, objects.index(name))
        prototypes = prototypes.concatenate_with(new_prototypes)
        rows = [row for row in rows if labels[row].damaged is not None]
        if name in fbls and rows:
            expansion = fbls[name].expansion
            design = expansion(head.projection.project_features(features[rows]))
            damaged = np.array([labels[row].damaged for row in rows])
            fbls[name] = Fbls(expansion, fbls[name].readout.add_samples(design, damaged))
    fbls |= _fit_missing_fbls(head, features, labels, recipe)
    adapted = replace(head, objects=objects, prototypes=prototypes, fbls=fbls)

    novel_indices = np.array([objects.index(label.object) for label in labels]) - len(head.objects)
    if rotated_features:
        features = np.vstack([features, *rotated_features.values()])
        copy_indices = [novel_indices[row] for row, copies in rotated_features.items() for _ in copies]
        novel_indices = np.append(novel_indices, copy_indices)
    if not (is_novel := novel_indices >= 0).any():
        return adapted
    negatives = adapted.prototype_embeddings[prototypes.class_indices < len(head.objects)]
    config = NOVEL_CLASS_CONFIG if head.reference_basis is not None else CLUSTER_NOVEL_CLASS_CONFIG
    support = head.embed_features(features[is_novel])
    novel_classes = fit_novel_classes(support, novel_indices[is_novel], negatives, config)
    return replace(adapted, novel_classes=novel_classes)


def _fit_missing_fbls(
    head: BroadHead, features: np.ndarray, labels: Sequence[Label], recipe: Recipe
) -> dict[str, Fbls]:
    """Return a closed-form FBLS for each object that has both conditions in `labels`, and none in `head`."""
    new_labels = [
        label for label in dict.fromkeys(labels) if label.damaged is not None and label.object not in head.fbls
    ]
    if not new_labels:
        return {}
    request = build_sealing_request(recipe.model_copy(update={"held_out": 0}), new_labels, 1)
    sums = FeatureClient(head.projection.project_features(features), labels).handle_request(request)
    fit = HeadFit(read_moments(sums, Space.TILES), head.projection, recipe, ReleaseNoise(None))
    return {name: fit.build_fbls(name, fit.problems[name].solve_closed_form()) for name in fit.expansions}


def _compute_prototypes(head: BroadHead, features: np.ndarray, max_cluster_count: int, class_index: int) -> Prototypes:
    """Return one prototype for each k-means cluster of one object's `features`."""
    standardized = head.projection.standardize_features(features)
    assignments = np.zeros(len(features), int)
    if (cluster_count := min(len(features) // CLUSTERING_CONFIG.samples_per_cluster, max_cluster_count)) > 1:
        from scipy.cluster.vq import kmeans, vq

        centers, _ = kmeans(standardized, cluster_count, iter=2, seed=0)
        assignments, _ = vq(standardized, centers)
    groups = [standardized[assignments == cluster_index] for cluster_index in np.unique(assignments)]
    means = as_float32([group.mean(axis=0) for group in groups])
    counts = as_float32([len(group) for group in groups])
    sample_variances = [estimate_variance(len(group), group.sum(axis=0), float(np.sum(group**2))) for group in groups]
    # Few samples underestimate a cluster's variance, and clusters far from the fleet's mean vary more.
    fleet_variance = np.average(head.prototypes.variances, weights=head.prototypes.sample_counts)
    min_variances = np.maximum(fleet_variance, (means**2).sum(axis=1) / 2)
    variances = np.maximum(sample_variances, min_variances) * (1 + 1 / counts)
    return Prototypes(means, np.full(len(groups), class_index), counts, as_float32(variances))
