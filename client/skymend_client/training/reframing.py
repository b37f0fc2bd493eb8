"""Make the damage classifier of buildings tolerate the crops that inspection gives it.

Labelled roofs are framed alike, but a crop around a segmented building is off-centre, differently zoomed, and has other
surroundings. Untrained on that, the classifier takes any such difference as a sign of an intact roof.
"""

import hashlib

import numpy as np

from skymend_client.imaging.crops import extract_crops
from skymend_client.imaging.images import fit_size, read_image, resize_to_tile
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.feature_cache import FeatureCache
from skymend_client.training.augmentation import draw_log_uniform, generate_texture
from skymend_client.training.training_set import TrainingSet
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.errors import InputError

_MIN_SPLIT_VALUE = 0.5
"""Half of the images are reframed. These are never held out, so held-out scores are of unchanged images."""


def reframe_image(image: np.ndarray, tile_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a tile of `image` at a random angle, resolution, offset and zoom, over a generated background.

    The ranges were chosen on the `roof-collapse` train split.
    """
    side_px = min(tile_px, round((image.shape[0] * image.shape[1]) ** 0.5))
    reduced_px, _ = fit_size((side_px, side_px), side_px * draw_log_uniform(0.47, 1.6, rng))
    canvas = generate_texture(2 * side_px, rng.uniform(50, 190) * np.exp(rng.normal(0, 0.2, 3)), 0.2, rng)
    window = slice(side_px // 2, side_px // 2 + side_px)
    canvas[window, window] = np.rot90(resize_to_tile(resize_to_tile(image, reduced_px), side_px), int(rng.integers(4)))
    centre = side_px * rng.normal(1, 0.06, (1, 2))
    return extract_crops(canvas, centre, side_px * draw_log_uniform(0.67, 1.3, rng), tile_px)[0]


def reframe_roof_features(features: np.ndarray, training_set: TrainingSet) -> None:
    """Replace rows of `features` with those of reframed images, for half of the roofs that have a condition.

    Each example still has one row, so counts and privacy bounds stay valid.
    """
    examples = training_set.examples
    backbone = training_set.backbone
    rows = [
        row
        for row, example in enumerate(examples)
        if training_set.index.split_values[row] >= _MIN_SPLIT_VALUE
        and example.damaged is not None
        and not example.region
        and get_surface_type(example.object) == "roof"
    ]
    embedder = Embedder(backbone, 1)
    with FeatureCache(backbone.digest) as cache:

        def embed_row(row: int) -> np.ndarray:
            key = hashlib.sha256(b"reframed" + training_set.digests[row]).digest()
            if (cached := cache.get_features(key)) is not None:
                return cached
            try:
                image = read_image(examples[row].path, 2 * backbone.tile_px)
            except InputError:  # The file was removed after its first reading.
                return features[row]
            tile = reframe_image(image, backbone.tile_px, np.random.default_rng(int.from_bytes(key)))
            [reframed] = embedder.embed_tiles(tile[None])
            cache.put_features(key, reframed)
            return reframed

        results = map_parallel(embed_row, rows, "Reframing roofs", training_set.progress, training_set.thread_count)
        for row, reframed in zip(rows, results, strict=True):
            features[row] = reframed
