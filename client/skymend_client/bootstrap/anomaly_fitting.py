"""Learn the usual appearance of each surface from frames that may contain defects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_client.bootstrap.pseudo_labels import PseudoLabels, fit_kmeans
from skymend_client.bootstrap.sampling import SampledFrame
from skymend_client.imaging.images import fit_size, resize_image
from skymend_client.inference.patch_embedder import COLOUR_FEATURE_COUNT, PatchEmbedder, choose_patch_scale
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.anomaly_model import AnomalyModel, MemoryBank
from skymend_common.model.backbone import Backbone
from skymend_common.model.tensors import as_float32
from skymend_common.utils.progress import ProgressCallback


@dataclass(frozen=True)
class MemoryBankConfig:
    """Chosen on generated towns, and by the false listings on `whole-scenes/surfaces` and `survey`."""

    max_patch_count: int = 16_000
    min_patch_count: int = 100
    max_cluster_count: int = 48
    patches_per_cluster: int = 100
    kmeans_iterations: int = 8
    inlier_fraction: float = 0.93
    """The centres are fitted again without the other patches, so that a defect does not get a centre of its own."""
    colour_weight: float = 3
    min_colour_deviation: float = 0.04
    typical_quantile: float = 0.9


_CONFIG = MemoryBankConfig()


def fit_anomaly_model(
    frames: Sequence[SampledFrame],
    labels: PseudoLabels,
    objects: Sequence[str],
    backbone: Backbone,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> AnomalyModel | None:
    """Return a memory bank for each of `objects` that has enough patches in `frames`, or None if none has."""
    embedder = PatchEmbedder(backbone, 1)
    frame_rngs = rng.spawn(len(frames))

    def sample_patches(index: int) -> list[np.ndarray]:
        frame = frames[index]
        side_px = choose_patch_scale(frame.full_size, frame.is_window) * max(frame.full_size)
        features = embedder.embed_image(resize_image(frame.image, fit_size(frame.full_size, side_px)))
        patches = [features[labels.get_object_mask(index, name, features.shape[1::-1])] for name in objects]
        max_count = 4 * _CONFIG.max_patch_count // len(frames)
        return [rows[frame_rngs[index].permutation(len(rows))[:max_count]] for rows in patches]

    samples = list(map_parallel(sample_patches, range(len(frames)), "Learning the usual appearance", progress))
    banks = {}
    for name, parts in zip(objects, zip(*samples, strict=True), strict=True):
        patches = np.vstack(parts)
        if len(patches) >= _CONFIG.min_patch_count:
            banks[name] = fit_memory_bank(patches[rng.permutation(len(patches))[: _CONFIG.max_patch_count]], rng)
    return AnomalyModel(banks) if banks else None


def fit_memory_bank(features: np.ndarray, rng: np.random.Generator) -> MemoryBank:
    """Fit trimmed k-means to `features` [n, features], which are those of `PatchEmbedder`."""
    deviations = features.std(axis=0)
    scale = 1 / (deviations + 0.2 * np.median(deviations) + 1e-6)
    colour_deviations = deviations[-COLOUR_FEATURE_COUNT:].clip(min=_CONFIG.min_colour_deviation)
    scale[-COLOUR_FEATURE_COUNT:] = _CONFIG.colour_weight / colour_deviations
    max_cluster_count = int(np.clip(len(features) // _CONFIG.patches_per_cluster, 1, _CONFIG.max_cluster_count))
    inliers = features
    for cluster_count in (1 + max_cluster_count // 6, max_cluster_count):
        centres, indices = fit_kmeans(inliers * scale, cluster_count, _CONFIG.kmeans_iterations, rng)
        is_common = np.bincount(indices, minlength=cluster_count) >= len(inliers) / cluster_count / 3
        bank = MemoryBank(scale, centres[is_common])
        distances = bank.compute_distances(features)
        inliers = features[distances <= np.quantile(distances, _CONFIG.inlier_fraction)]
    typical_distance = max(float(np.quantile(distances, _CONFIG.typical_quantile)), 1)
    return MemoryBank(as_float32(scale / typical_distance), as_float32(bank.centres / typical_distance))
