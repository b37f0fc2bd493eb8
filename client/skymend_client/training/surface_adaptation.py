"""Few-shot adaptation of the surface head, so that scenes are also segmented into the objects that `adapt` adds."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from skymend_client.datasets.scenes import read_scene
from skymend_client.inference.cell_embedder import CellEmbedder, evict_cached_views
from skymend_client.training.dataset import Example
from skymend_client.training.surface_views import View, ViewComposer
from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_common.model.backbone import Backbone
from skymend_common.model.support_set import SupportCells
from skymend_common.model.surface_head import CellNetwork, SurfaceHead, compute_cell_gradient, project_cells
from skymend_common.model.tensors import Arrays, as_float32
from skymend_common.training.surface_rounds import TOTAL_CELL_WEIGHT, AdamW
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SurfaceAdaptationConfig:
    """Chosen on the generated town's solar arrays, and on five classes of the `scenes` train split."""

    max_views: int = 32
    """It is divided evenly among the objects."""
    min_views_per_object: int = 5
    pastes_per_view: int = 4
    """An image that fills its view would teach the head to recognize whole images of its source instead."""
    max_paste_side_px: int = 200
    labelled_cells_per_view: int = 96
    context_cells_per_view: int = 32
    min_cell_weight: float = 0.05

    components_per_object: int = 8
    """The number of principal components that are added, so that the support cells are no longer novel."""
    max_added_components: int = 64
    added_variance_factor: float = 4
    """The variance of the fleet's cells along an added component, relative to that along a random direction."""
    added_hidden_units: int = 16
    steps: int = 40
    learning_rate: float = 0.03
    input_noise: float = 2
    novel_exact_fraction: float = 0.5
    """This fraction of a novel object's weak labels counts as exact, since an untrained output would reject them."""
    known_object_prior_cell_count: int = 300
    """An object of the fleet gets half of its weight from this many support cells, so that one image cannot move it."""
    context_weight: float = 1
    rehearsal_count: int = 2000
    """The number of samples per step."""
    rehearsal_scale: float = 1.5
    """It multiplies their standard deviation, since real cells have heavier tails than a Gaussian."""
    max_rehearsal_mix: float = 0.5
    """Up to this multiple of a support cell is added to each, which keeps the boundary close to the support cells."""


_CONFIG = SurfaceAdaptationConfig()


def update_support_cells(
    cells: Mapping[str, SupportCells],
    examples: Mapping[str, Example],
    backbone: Backbone,
    threads: int | None = None,
    progress: ProgressCallback = no_op_progress,
) -> dict[str, SupportCells]:
    """Return the cells of a bounded sample of `examples`, by digest. Those that are not in `cells` are embedded."""
    digests_by_object = defaultdict(list)
    for digest, example in sorted(examples.items()):  # The lowest digests are a sample that additions change little.
        if digest in cells or example.path.is_file():
            digests_by_object[example.object].append(digest)
    max_count = max(_CONFIG.max_views // max(len(digests_by_object), 1), _CONFIG.min_views_per_object)
    view_counts = {
        digest: math.ceil(_CONFIG.min_views_per_object / len(digests))
        for digests in digests_by_object.values()
        for digest in digests[:max_count]
    }
    thread_count = threads or get_cpu_count()
    embedder = CellEmbedder(backbone, 1)
    load_scene = lru_cache(thread_count)(read_scene)

    def embed_example(digest: str) -> SupportCells | None:
        example = examples[digest]
        rng = np.random.default_rng(int(digest, 16))
        try:
            if example.scene_labels:
                scene = load_scene(example.path, example.scene_labels)
                objects = scene.objects
                composer = ViewComposer(objects, [], np.empty(0))
                style_indices = rng.integers(1 << 16, size=view_counts[digest]).tolist()
                views = [composer.compose_scene_view(scene, style_index, rng) for style_index in style_indices]
            else:
                objects = (example.object,)
                composer = ViewComposer(objects, [example], np.ones(1))
                views = [
                    composer.compose_pasted_view(_CONFIG.pastes_per_view, _CONFIG.max_paste_side_px, rng)
                    for _ in range(view_counts[digest])
                ]
                for view in views:  # Every other pixel is a generated background.
                    is_background = view.class_indices != 0
                    view.class_indices[is_background] = view.weights[is_background] = 1
        except InputError as error:
            log.warning("%s", error)
            return None
        return _sample_cells(views, objects, embedder, rng)

    missing_digests = sorted(view_counts.keys() - cells.keys(), key=lambda digest: examples[digest].path)
    results = map_parallel(embed_example, missing_digests, "Embedding views", progress, thread_count)
    cells = {**cells, **{digest: result for digest, result in zip(missing_digests, results, strict=True) if result}}
    evict_cached_views()
    return {digest: cells[digest] for digest in view_counts if digest in cells}


def _sample_cells(
    views: Sequence[View], objects: tuple[str, ...], embedder: CellEmbedder, rng: np.random.Generator
) -> SupportCells:
    """Return a sample of the cells of `views`, balanced over `objects`, each with its main label."""
    features = np.vstack([embedder.embed_view(view.image) for view in views])
    labels = np.vstack([view.compute_cell_labels(len(objects) + 1) for view in views])
    class_weights = labels.sum(axis=1)
    class_indices = class_weights[:, :-1].argmax(axis=1)
    weights = class_weights[:, :-1].max(axis=1)
    priorities = weights / np.bincount(class_indices, weights).clip(min=1e-6)[class_indices]
    # Exponential keys give a weighted sample without replacement (Efraimidis and Spirakis 2006).
    order = np.argsort(rng.exponential(size=len(weights)) / priorities.clip(min=1e-12))
    labelled_rows = order[weights[order] > _CONFIG.min_cell_weight][: _CONFIG.labelled_cells_per_view * len(views)]
    is_context = (weights == 0) & (class_weights[:, -1] > 0)
    context_rows = rng.permutation(np.flatnonzero(is_context))[: _CONFIG.context_cells_per_view * len(views)]
    return SupportCells(
        objects,
        features[labelled_rows],
        class_indices[labelled_rows].astype(np.int32),
        labels[labelled_rows, :, class_indices[labelled_rows]],
        features[context_rows],
    )


def adapt_surface_head(head: SurfaceHead, cells: Sequence[SupportCells], objects: Sequence[str]) -> SurfaceHead:
    """Return the fleet's `head`, fine-tuned on those of `cells` that show one of `objects`.

    The fleet's weights are frozen, and added hidden units and outputs are trained. The fleet's cells are not available,
    so they are rehearsed by Gaussian samples with their variances, which `head` labels.
    """
    names = [sample.objects[index] for sample in cells for index in sample.class_indices]
    cell_counts = Counter(name for name in names if name in objects)
    novel_objects = [name for name in objects if name not in head.objects]
    if missing_objects := [name for name in novel_objects if name not in cell_counts]:
        log.warning(
            "`inspect` and `segment` cannot find %s, for lack of readable support images: run `adapt` on them again",
            ", ".join(missing_objects),
        )
    if not cell_counts:
        return head
    adapted_objects = *head.objects, *(name for name in novel_objects if name in cell_counts)
    rows = [row for row, name in enumerate(names) if name in cell_counts]
    features = as_float32(np.vstack([sample.features for sample in cells])[rows])
    labels = np.zeros((len(rows), 2, len(adapted_objects) + 1), np.float32)
    class_indices = [adapted_objects.index(names[row]) for row in rows]
    labels[np.arange(len(rows)), :, class_indices] = np.sqrt(np.vstack([sample.weights for sample in cells])[rows])
    labels /= labels.sum(axis=(0, 1)).clip(min=1e-9)
    known_counts = np.array([cell_counts[name] for name in head.objects])
    labels[:, :, : len(head.objects)] *= known_counts / (known_counts + _CONFIG.known_object_prior_cell_count)
    novel_labels = labels[:, :, len(head.objects) :]
    novel_labels[:, 0] += _CONFIG.novel_exact_fraction * novel_labels[:, 1]
    novel_labels[:, 1] *= 1 - _CONFIG.novel_exact_fraction

    rng = np.random.default_rng(0)
    head = _add_components(head, features, _CONFIG.components_per_object * len(cell_counts))
    components = project_cells(head.projection, features)
    context = project_cells(head.projection, as_float32(np.vstack([sample.context_features for sample in cells])))
    return replace(head, objects=adapted_objects, network=_train_network(head, components, labels, context, rng))


def _add_components(head: SurfaceHead, features: np.ndarray, count: int) -> SurfaceHead:
    """Return `head` with up to `count` principal components of the residuals of `features`. Its logits are equal."""
    basis = head.projection.basis
    assert basis is not None
    feature_count, old_count = basis.shape
    count = min(count, _CONFIG.max_added_components, feature_count - old_count, len(features))
    residuals = head.projection.standardize_features(features)
    residuals -= residuals @ basis @ basis.T
    directions = np.linalg.eigh(residuals.T @ residuals).eigenvectors[:, ::-1][:, :count]
    variance_gain = (old_count + count) / old_count  # `project_cells` scales by the number of components.
    mean_residual_variance = max(1 - float(head.variances.mean()), 0) / max(feature_count - old_count, 1)
    added_variance = _CONFIG.added_variance_factor * mean_residual_variance * (old_count + count)
    hidden_weights = np.pad(head.network.hidden_weights / variance_gain**0.5, ((0, count), (0, 0)))
    return replace(
        head,
        projection=replace(head.projection, basis=as_float32(np.hstack([basis, directions]))),
        variances=as_float32(np.append(variance_gain * head.variances, [added_variance] * count)),
        network=replace(head.network, hidden_weights=as_float32(hidden_weights)),
        is_factorized=False,
    )


def _train_network(
    head: SurfaceHead, components: np.ndarray, labels: np.ndarray, context: np.ndarray, rng: np.random.Generator
) -> CellNetwork:
    """Train an extension of `head.network` on `components` with `labels` [n, 2, classes]. `head` labels `context`."""
    class_count = labels.shape[2]
    fleet_columns = np.array([*range(len(head.objects)), class_count - 1])
    initial_parameters, is_trainable = _extend_network(head.network, fleet_columns, rng)
    is_trainable["output_weights"][-_CONFIG.added_hidden_units :] |= labels.any(axis=(0, 1))

    def label_by_fleet(inputs: np.ndarray, total_weight: float) -> np.ndarray:
        weights = np.zeros((len(inputs), 2, class_count), np.float32)
        _, logits = head.network.compute_activations(inputs)
        weights[np.arange(len(inputs)), 0, fleet_columns[logits.argmax(axis=1)]] = total_weight / max(len(inputs), 1)
        return weights

    observed = np.vstack([components, context])
    observed_labels = np.vstack([labels, label_by_fleet(context, _CONFIG.context_weight)])
    deviations = as_float32(_CONFIG.rehearsal_scale * np.sqrt(head.variances))
    optimizer = AdamW(_CONFIG.learning_rate, _CONFIG.steps)
    parameters = initial_parameters
    for _ in range(_CONFIG.steps):
        rehearsed = deviations * rng.standard_normal((_CONFIG.rehearsal_count, len(deviations)), np.float32)
        mix = _CONFIG.max_rehearsal_mix * rng.random((len(rehearsed), 1), np.float32)
        rehearsed += mix * rng.choice(components, len(rehearsed))
        noise = _CONFIG.input_noise * 12**0.5 * (rng.random(observed.shape, np.float32) - 0.5)
        weights = TOTAL_CELL_WEIGHT * np.vstack([observed_labels, label_by_fleet(rehearsed, len(head.objects))])
        inputs = np.vstack([observed + noise, rehearsed])
        gradient, _, _ = compute_cell_gradient(CellNetwork(**parameters), inputs, weights[:, 0], weights[:, 1])
        updated = optimizer.update_parameters(parameters, vars(gradient))
        parameters = {key: np.where(is_trainable[key], updated[key], initial_parameters[key]) for key in updated}
    return CellNetwork(**parameters)


def _extend_network(network: CellNetwork, fleet_columns: np.ndarray, rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    """Add hidden units to `network`, and move its outputs to `fleet_columns`. The other columns are novel objects.

    Return the parameters, and masks of those that affect only the added units and the novel objects.
    """
    component_count, hidden_count = network.hidden_weights.shape
    class_count = fleet_columns[-1] + 1
    extended = CellNetwork.initialize(component_count, hidden_count + _CONFIG.added_hidden_units, class_count, rng)
    extended.hidden_weights[:, :hidden_count] = network.hidden_weights
    extended.hidden_bias[:hidden_count] = network.hidden_bias
    extended.output_weights[:hidden_count] = extended.output_weights[:, fleet_columns] = 0
    extended.output_weights[:hidden_count, fleet_columns] = network.output_weights
    extended.output_bias[fleet_columns] = network.output_bias
    is_added_unit = np.arange(len(extended.hidden_bias)) >= hidden_count
    is_novel = ~np.isin(np.arange(class_count), fleet_columns)
    output_mask = np.tile(is_novel, (len(is_added_unit), 1))
    return vars(extended), vars(CellNetwork(is_added_unit, is_added_unit, output_mask, is_novel))
