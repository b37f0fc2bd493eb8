"""Zero-shot semantic segmentation: cluster the cells of the sampled frames, and name each cluster with SigLIP.

DINOv2 separates surfaces sharply but knows no names, and SigLIP knows names but localizes poorly. So SigLIP pools each
crop over the patches of one cluster at a time, and a cluster takes the mean over all of its regions.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.cluster.vq import kmeans2

from skymend_client.bootstrap.siglip import INPUT_PX, PATCH_PX, Siglip
from skymend_client.bootstrap.vocabulary import PROMPT_TEMPLATE, Vocabulary
from skymend_client.imaging.images import resize_image
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.inference.surfaces import (
    blend_windows,
    find_blank_pixels,
    get_map_size,
    resize_channels,
    resize_to_cells,
    smooth_probabilities,
)
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.backbone import Backbone
from skymend_common.model.kmeans import softmax
from skymend_common.model.projection import compute_moments, fit_projection
from skymend_common.model.surface_head import CELL_PX
from skymend_common.utils.progress import ProgressCallback


@dataclass(frozen=True)
class PseudoLabelConfig:
    """Chosen with `whole-scenes/surfaces`, half of the survey's points and half of `road-distress` in view."""

    total_cell_count: int = 24_000
    max_cells_per_frame: int = 4800
    component_count: int = 64
    clusterings: tuple[tuple[int, float], ...] = ((40, 0.35), (40, 0), (24, 0.35), (32, 0), (56, 0.35), (80, 0.35))
    """The cluster count and the weight of colour, for each clustering of the ensemble. The first selects the crops."""
    colour_scales: tuple[float, float, float] = (120, 25, 25)
    """The units of lightness and of the two chroma axes, in 8-bit Lab."""
    kmeans_iterations: int = 12
    min_cells_per_cluster: int = 20

    crop_count: int = 40
    crop_sides: tuple[int, ...] = (14, 21)
    """In cells."""
    crop_stride: int = 5
    purity_exponent: float = 1.3
    """A crop covers a cluster by its fraction of the crop to this power, which favours crops with few clusters."""
    context_weight: float = 0.15
    """This multiple of a whole crop's similarities is subtracted from its regions', which their context biases."""
    logit_scale: float = 100

    min_relative_probability: float = 0.65
    """A pixel stays unlabelled below this multiple of the probability of its object's most certain pixels."""
    min_object_cells: int = 25
    """An object with fewer cells in the whole sample is absent."""


_CONFIG = PseudoLabelConfig()


class _Crop(NamedTuple):
    frame_index: int
    top: int
    left: int
    side: int

    def cut_cells(self, grids: Sequence[np.ndarray]) -> np.ndarray:
        return grids[self.frame_index][self.top : self.top + self.side, self.left : self.left + self.side]


@dataclass(frozen=True)
class PseudoLabels:
    objects: tuple[str, ...]
    """Those that were found."""
    index_masks: list[np.ndarray]
    """For each frame, uint8 on a reduced grid: 0 where uncertain, and otherwise 1 + an index into `objects`."""

    def compute_fractions(self) -> dict[str, float]:
        """Return each object's fraction of the labelled pixels."""
        areas = np.bincount(np.concatenate([mask.ravel() for mask in self.index_masks]))[1:]
        return dict(zip(self.objects, np.round(areas / areas.sum(), 4).tolist(), strict=True))

    def get_object_mask(self, frame_index: int, name: str, size: tuple[int, int]) -> np.ndarray:
        """Return bool [h, w] of `size`: where the frame at `frame_index` shows the object `name`."""
        mask = (self.index_masks[frame_index] == self.objects.index(name) + 1).view(np.uint8)
        return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT) > 0


def compute_pseudo_labels(
    images: Sequence[np.ndarray],
    vocabulary: Vocabulary,
    backbone: Backbone,
    siglip: Siglip,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> PseudoLabels:
    """Segment the RGB `images` into the objects of `vocabulary`."""
    embedder = CellEmbedder(backbone, 1)
    cell_count = min(_CONFIG.max_cells_per_frame, _CONFIG.total_cell_count / len(images))
    cells = list(
        map_parallel(lambda image: _embed_frame(image, cell_count, embedder), images, "Embedding frames", progress)
    )
    clusterings = _cluster_cells(images, cells, rng)
    crops = _select_crops(clusterings[0])
    tokens = siglip.encode_images([_cut_crop(images, cells, crop) for crop in crops], progress)
    prompts = [PROMPT_TEMPLATE.format(text) for texts in vocabulary.values() for text in texts]
    text_embeddings = siglip.embed_texts(prompts)
    object_starts = np.cumsum([0, *map(len, vocabulary.values())])[:-1]

    totals = [np.zeros((*grid.shape[:2], len(vocabulary)), np.float32) for grid in cells]
    for cluster_maps in clusterings:
        embeddings = _embed_clusters(cluster_maps, crops, tokens, siglip)
        logits = _CONFIG.logit_scale * np.maximum.reduceat(embeddings @ text_embeddings.T, object_starts, axis=1)
        for total, cluster_map in zip(totals, cluster_maps, strict=True):
            total += softmax(logits)[cluster_map] / len(clusterings)
    probabilities = []
    for image, total in zip(images, totals, strict=True):
        guide = resize_image(image, get_map_size(total.shape))
        probabilities.append(smooth_probabilities(resize_channels(total, guide.shape[1::-1]), guide))
        probabilities[-1][find_blank_pixels(guide)] = 0
    return select_confident_labels(probabilities, list(vocabulary))


def select_confident_labels(probabilities: Sequence[np.ndarray], names: Sequence[str]) -> PseudoLabels:
    """Threshold `probabilities` [h, w, names] per object, so that an object that is hard to name keeps its core.

    A pixel whose probabilities are all zero stays unlabelled.
    """
    best_indices = [frame.argmax(axis=2) for frame in probabilities]
    confidences = [frame.max(axis=2) for frame in probabilities]
    thresholds = np.full(len(names), np.inf)
    for index in range(len(names)):
        values = np.concatenate([frame[best == index] for frame, best in zip(confidences, best_indices, strict=True)])
        values = values[values > 0]
        if len(values) >= _CONFIG.min_object_cells * math.prod(get_map_size((1, 1))):
            thresholds[index] = _CONFIG.min_relative_probability * np.quantile(values, 0.9)
    is_present = np.isfinite(thresholds)
    mask_values = is_present.cumsum().astype(np.uint8)
    masks = [
        mask_values[best] * (frame >= thresholds[best]) for frame, best in zip(confidences, best_indices, strict=True)
    ]
    return PseudoLabels(tuple(name for index, name in enumerate(names) if is_present[index]), masks)


def _embed_frame(image: np.ndarray, cell_count: float, embedder: CellEmbedder) -> np.ndarray:
    """Return the features [rows, columns, features] of `image`, reduced to at most about `cell_count` cells."""
    scale = min(1, CELL_PX * math.sqrt(cell_count / math.prod(image.shape[:2])))
    return blend_windows(resize_to_cells(image, scale), lambda pixels, _: embedder.embed_image(pixels))


def _cluster_cells(
    images: Sequence[np.ndarray], cells: Sequence[np.ndarray], rng: np.random.Generator
) -> list[list[np.ndarray]]:
    """Return, for each clustering and each frame, the cluster indices [rows, columns] of its `cells`."""
    features = np.vstack([grid.reshape(-1, grid.shape[2]) for grid in cells])
    sample = features[:: math.ceil(len(features) / 6000)]
    components = fit_projection(len(sample), compute_moments(sample), _CONFIG.component_count).project_features(
        features
    )
    components /= np.linalg.norm(components, axis=1, keepdims=True) + 1e-6
    colours = np.vstack(
        [
            cv2.cvtColor(resize_image(image, grid.shape[1::-1]), cv2.COLOR_RGB2LAB).reshape(-1, 3)
            for image, grid in zip(images, cells, strict=True)
        ]
    ) / np.array(_CONFIG.colour_scales, np.float32)
    frame_stops = np.cumsum([math.prod(grid.shape[:2]) for grid in cells])
    clusterings = []
    for cluster_count, colour_weight in _CONFIG.clusterings:
        cluster_count = max(1, min(cluster_count, len(features) // _CONFIG.min_cells_per_cluster))
        points = np.hstack([components, colour_weight * colours])
        _, indices = fit_kmeans(points, cluster_count, _CONFIG.kmeans_iterations, rng)
        parts = np.split(indices.astype(np.uint8), frame_stops[:-1])
        clusterings.append([part.reshape(grid.shape[:2]) for part, grid in zip(parts, cells, strict=True)])
    return clusterings


def fit_kmeans(
    points: np.ndarray, cluster_count: int, iteration_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and the cluster index of each of `points`. A cluster may be empty."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return kmeans2(points, cluster_count, iteration_count, minit="points", seed=rng)


def _select_crops(cluster_maps: Sequence[np.ndarray]) -> list[_Crop]:
    """Greedily select the crops that cover all clusters most evenly, since SigLIP is too slow for whole frames."""

    def list_offsets(length: int, side: int) -> list[int]:
        return np.linspace(0, length - side, round((length - side) / _CONFIG.crop_stride) + 1).astype(int).tolist()

    candidates = [
        _Crop(index, top, left, side)
        for index, grid in enumerate(cluster_maps)
        for side in sorted({min(side, *grid.shape) for side in _CONFIG.crop_sides})
        for top in list_offsets(grid.shape[0], side)
        for left in list_offsets(grid.shape[1], side)
    ]
    counts = np.array([np.bincount(crop.cut_cells(cluster_maps).ravel(), minlength=256) for crop in candidates])
    coverages = (counts / counts.sum(axis=1, keepdims=True))[:, counts.any(axis=0)] ** _CONFIG.purity_exponent
    positions = np.array(candidates)[:, :3]
    total_coverage = np.full(coverages.shape[1], 0.01)
    is_available = np.ones(len(candidates), bool)
    crops: list[_Crop] = []
    while len(crops) < _CONFIG.crop_count and is_available.any():
        best = int((np.sqrt(total_coverage + coverages).sum(axis=1) * is_available).argmax())
        crops.append(candidates[best])
        total_coverage += coverages[best]
        min_distance = _CONFIG.crop_sides[0] / 2
        is_available &= (np.abs(positions - positions[best]) >= (1, min_distance, min_distance)).any(axis=1)
    return crops


def _cut_crop(images: Sequence[np.ndarray], cells: Sequence[np.ndarray], crop: _Crop) -> np.ndarray:
    image = images[crop.frame_index]
    cell_size = np.divide(image.shape[:2], cells[crop.frame_index].shape[:2])
    top, left = np.round(cell_size * (crop.top, crop.left)).astype(int)
    height, width = np.round(cell_size * crop.side).astype(int)
    return resize_image(image[top : top + height, left : left + width], (INPUT_PX, INPUT_PX))


def _embed_clusters(
    cluster_maps: Sequence[np.ndarray], crops: Sequence[_Crop], tokens: Sequence[np.ndarray], siglip: Siglip
) -> np.ndarray:
    """Return the mean embedding [clusters, channels] of each cluster's regions in `crops`, or 0 if it has none."""
    cluster_count = max(int(grid.max()) for grid in cluster_maps) + 1
    sums = np.zeros((cluster_count, tokens[0].shape[1]), np.float32)
    total_weights = np.zeros((cluster_count, 1), np.float32)
    for crop, crop_tokens in zip(crops, tokens, strict=True):
        size = (INPUT_PX // PATCH_PX,) * 2
        patch_clusters = cv2.resize(crop.cut_cells(cluster_maps), size, interpolation=cv2.INTER_NEAREST_EXACT).ravel()
        clusters, patch_counts = np.unique(patch_clusters.astype(np.intp), return_counts=True)
        regions = np.vstack([patch_clusters == clusters[:, None], np.ones(len(patch_clusters), np.float32)])
        embeddings = siglip.embed_regions(crop_tokens, regions)
        weights = np.sqrt(patch_counts[:, None])
        sums[clusters] += weights * (embeddings[:-1] - _CONFIG.context_weight * embeddings[-1])
        total_weights[clusters] += weights
    return sums / total_weights.clip(min=1)
