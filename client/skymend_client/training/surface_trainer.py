"""A client's responses to the steps that train the surface head."""

import hashlib
import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from skymend_client.datasets.scenes import read_scene
from skymend_client.inference.cell_embedder import CellEmbedder, evict_cached_views
from skymend_client.training.surface_views import ViewComposer
from skymend_client.training.training_set import TrainingSet
from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_common.model.config import SURFACE_HEAD_CONFIG
from skymend_common.model.labels import Label
from skymend_common.model.projection import Projection
from skymend_common.model.recipe import SurfaceRecipe
from skymend_common.model.surface_head import CellNetwork
from skymend_common.model.tensors import Arrays, flatten_record, restore_record
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.moments import Space, sum_moments
from skymend_common.training.steps import CellGradientSettings, CellSettings, SealSettings, Step
from skymend_common.training.surface_rounds import BACKGROUND_CLASS, compute_noisy_gradient
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)

_MAX_CHUNK_ROWS = 2048
_MIN_CELL_WEIGHT = 0.05
"""Cells with less label weight are dropped, which saves memory."""
_IMAGES_PER_VIEW = 4
_EXTRA_VIEW_COUNT = 8
_MIN_BALANCED_IMAGE_COUNT = 20
"""A label with fewer images on this client is drawn less often, since its images would repeat."""
_VIEWS_PER_SCENE_REGION = 4


@dataclass(frozen=True)
class LabelledCells:
    features: np.ndarray
    """float16 [n, features]."""
    labels: np.ndarray
    """[n, 2, classes]: the weight of each class, by exact and then by weak labels."""


class SurfaceTrainer:
    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        self._cached_cells: tuple[object, LabelledCells] | None = None

    def handle_request(self, request: Request) -> PartialSums:
        settings = request.get_settings(CellSettings)
        rows = self._training_set.select_rows(settings)
        objects = list(dict.fromkeys(Label.parse(text).object for text in settings["labels"]))
        cache_key = rows.tolist(), objects, settings["seed"], settings["client_count"], settings["recipe"]
        if not self._cached_cells or self._cached_cells[0] != cache_key:
            self._cached_cells = None
            self._cached_cells = cache_key, self._embed_views(rows, objects, settings)
        cells = self._cached_cells[1]
        index = self._training_set.index
        if request.step != Step.SEAL:
            return {"all": _average_gradient(cells, len(index.get_files(rows)), request)}
        # Scenes and whole images share each sum, since a batch often has too few scenes for a sum of their own.
        row_objects = np.array([index.labels[row].object for row in rows], str)
        files = {name: index.get_files(rows[row_objects == name]) for name in objects}
        files[BACKGROUND_CLASS] = index.get_files(rows)
        block_size = request.get_settings(SealSettings)["block_size"]
        return sum_moments(Space.CELLS, cells.features, cells.labels.sum(axis=1), files, block_size)

    def _embed_views(self, rows: np.ndarray, objects: list[str], settings: CellSettings) -> LabelledCells:
        """Compose and embed this client's part of its batch's views."""
        training_set = self._training_set
        recipe = SurfaceRecipe(**settings["recipe"])
        client_count = max(settings["client_count"], 1)
        examples = [training_set.examples[row] for row in rows]
        images = [example for example in examples if not example.scene_labels]
        image_counts = Counter(image.label for image in images)
        labels_per_object = Counter(label.object for label in image_counts)
        # An object with several labels gets more views than one with a single label, but fewer for each.
        weights = [
            1 / max(image_counts[image.label], _MIN_BALANCED_IMAGE_COUNT) / labels_per_object[image.object] ** 0.5
            for image in images
        ]
        composer = ViewComposer(objects, images, np.array(weights))
        view_count = min(recipe.views / client_count, len(images) / _IMAGES_PER_VIEW + _EXTRA_VIEW_COUNT / client_count)
        view_scenes: list[tuple | None] = [None] * (math.ceil(view_count) if images else 0)

        regions_by_scene = Counter((example.path, example.scene_labels) for example in examples if example.scene_labels)
        max_scene_views = recipe.scene_views / client_count**0.5
        views_per_region = min(_VIEWS_PER_SCENE_REGION, max_scene_views / max(regions_by_scene.total(), 1))
        for scene_paths, region_count in regions_by_scene.items():
            view_scenes += [scene_paths] * math.ceil(views_per_region * region_count)

        # The seed depends on the images, so the server cannot reproduce the views, but the cache can. It also
        # depends on the view counts, so that two runs never differ by a single view.
        content_seed = int.from_bytes(hashlib.sha256(b"".join(training_set.digests[row] for row in rows)).digest())
        seed = settings["seed"], content_seed, recipe.views, recipe.scene_views, client_count
        thread_count = training_set.thread_count or get_cpu_count()
        embedder = CellEmbedder(training_set.backbone, 1)
        load_scene = lru_cache(thread_count)(read_scene)

        def embed_view(view_index: int) -> tuple[np.ndarray, np.ndarray] | None:
            rng = np.random.default_rng([*seed, view_index])
            try:
                if scene_paths := view_scenes[view_index]:
                    view = composer.compose_scene_view(load_scene(*scene_paths), view_index, rng)
                else:
                    view = composer.compose_image_view(rng)
            except InputError as error:  # The file was changed or deleted during the run.
                log.warning("%s", error)
                return None
            cell_labels = view.compute_cell_labels(len(objects) + 1)
            is_labelled = cell_labels.sum(axis=(1, 2)) > _MIN_CELL_WEIGHT
            return embedder.embed_view(view.image)[is_labelled], cell_labels[is_labelled]

        views = map_parallel(
            embed_view, range(len(view_scenes)), "Embedding views", training_set.progress, thread_count
        )
        results = [result for result in views if result]
        evict_cached_views()
        if not results:
            features = np.empty((0, training_set.backbone.cell_feature_count), np.float16)
            return LabelledCells(features, np.empty((0, 2, len(objects) + 1), np.float32))
        return LabelledCells(*map(np.concatenate, zip(*results, strict=True)))


def _average_gradient(cells: LabelledCells, file_count: int, request: Request) -> PartialSum:
    """Return an estimate from a sample of `cells` of their weighted gradient, divided by `file_count`.

    FedAvg multiplies by `file_count` again, so its total is the gradient of the pooled cells.
    """
    settings = request.get_settings(CellGradientSettings)
    projection = restore_record(Projection, "projection", request.arrays)
    network = restore_record(CellNetwork, "network", request.arrays)
    rng = np.random.default_rng([settings["seed"], settings["round"], len(cells.features)])
    max_cell_count = math.ceil(SURFACE_HEAD_CONFIG.max_cells_per_round / max(settings["client_count"], 1))
    sampled_rows = np.sort(rng.permutation(len(cells.features))[:max_cell_count])
    class_weights = request.arrays["class_weights"] * np.float32(len(cells.features) / max(len(sampled_rows), 1))
    sums: Arrays = {}
    scores = np.zeros((3, 1))
    for rows in np.array_split(sampled_rows, 1 + len(sampled_rows) // _MAX_CHUNK_ROWS):
        standardized = projection.standardize_features(cells.features[rows].astype(np.float32))
        label_weights = cells.labels[rows] * class_weights
        gradient, loss, correct_weight = compute_noisy_gradient(network, standardized, label_weights, rng)
        sums = {key: sums.get(key, 0) + value for key, value in flatten_record("network", gradient).items()}
        scores[:, 0] += loss, correct_weight, label_weights.sum()
    means = {key: value / max(file_count, 1) for key, value in sums.items()}
    loss, accuracy = scores[:2] / max(scores[2, 0], 1e-9)
    return PartialSum(file_count, means | {"loss": loss, "accuracy": accuracy})
