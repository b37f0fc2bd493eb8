"""The augmented views that episodes use as queries: an image at another heading, scale and lighting."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from skymend_client.imaging.images import read_region_tiles
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.feature_cache import FeatureCache
from skymend_client.training.dataset import Example
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.backbone import Backbone
from skymend_common.model.config import EPISODE_VIEW_CONFIG
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress


def augment_tile(tile: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the square RGB `tile` randomly flipped, rotated, scaled, shifted and relit."""
    config = EPISODE_VIEW_CONFIG
    side_px = len(tile)
    scale = np.exp(rng.uniform(-config.max_log_scale, config.max_log_scale))
    transform = cv2.getRotationMatrix2D([(side_px - 1) / 2] * 2, rng.uniform(0, 360), scale)
    shift = side_px * rng.uniform(-config.max_shift_fraction, config.max_shift_fraction, 2)
    transform[:, 2] = transform[:, 2] + shift
    flipped = tile[:: rng.choice([1, -1])]
    view = cv2.warpAffine(flipped, transform, (side_px, side_px), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    gamma, contrast = np.exp(rng.normal(0, config.log_contrast_std, 2))
    gains = np.exp(rng.normal(0, config.log_exposure_std) + rng.normal(0, config.log_white_balance_std, 3))
    levels = ((np.linspace(0, 1, 256)[None, :, None] ** gamma - 0.45) * contrast + 0.45) * gains
    return cv2.LUT(view, np.rint(255 * levels.clip(0, 1)).astype(np.uint8))


def embed_augmented_views(
    examples: Sequence[Example],
    digests: Sequence[bytes],
    image_features: np.ndarray,
    backbone: Backbone,
    threads: int | None = None,
    progress: ProgressCallback = no_op_progress,
) -> np.ndarray:
    """Return the features [n, features] of one view of each of `examples`. Its entry of `digests` seeds the view.

    An image that has become unreadable keeps its row of `image_features`.
    """
    keys = [hashlib.sha256(digest + repr(EPISODE_VIEW_CONFIG).encode()).digest() for digest in digests]
    features = image_features.copy()
    embedder = Embedder(backbone, 1)
    with FeatureCache(backbone.digest) as cache:
        missing_indices = defaultdict(list)
        for index, key in enumerate(keys):
            if (cached_features := cache.get_features(key)) is None:
                missing_indices[examples[index].path].append(index)
            else:
                features[index] = cached_features

        def embed_file(path: Path) -> None:
            indices = missing_indices[path]
            try:
                tiles = read_region_tiles(path, [examples[index].region for index in indices], backbone.tile_px)
            except InputError:
                return
            for index, tile in zip(indices, tiles, strict=True):
                view = augment_tile(tile, np.random.default_rng(int.from_bytes(keys[index])))
                features[index] = embedder.embed_tiles(view[None])[0]
                cache.put_features(keys[index], features[index])

        list(map_parallel(embed_file, list(missing_indices), "Embedding episode views", progress, threads))
    return features
