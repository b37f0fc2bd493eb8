"""Write the public reference of the fast preset's networks, which ships in `skymend_common/model/reference`.

python -m benchmarks.reference_features

It uses generated images only, so it reveals nothing of any fleet or data set.
"""

import cv2
import numpy as np
import safetensors.numpy

from skymend_client.inference.embedder import Embedder
from skymend_client.training.augmentation import draw_log_uniform, generate_texture, to_uint8
from skymend_client.training.episode_views import augment_tile
from skymend_common.model.backbone import load_backbone
from skymend_common.model.recipe import Recipe
from skymend_common.model.reference import DIRECTION_COUNT, get_reference_path

SMALL_NETWORK_IMAGE_COUNT = 1500
TRANSFORMER_IMAGE_COUNT = 400
MIN_RELATIVE_VARIANCE = 0.3
"""Relative to the median. Generated images leave some features inactive that real images activate."""
MAX_SHAPE_COUNT = 300


def generate_image(side_px, rng):
    """Return a dead-leaves image: occluding ellipses, rectangles and strips on a textured background."""
    base_colour = rng.uniform(70, 150) * np.exp(rng.normal(0, 0.12, 3))
    background, *palette = (
        base_colour * np.exp(rng.normal(0, 0.45) + rng.normal(0, 0.1, 3)) for _ in range(rng.integers(3, 10))
    )
    image = generate_texture(side_px, background, 0.15, rng)
    relative_size = draw_log_uniform(0.017, 0.34, rng)
    heading_deg = rng.uniform(0, 180)
    heading_range_deg = rng.choice([0, 90])
    ellipse_probability = rng.random()
    for _ in range(int(min(MAX_SHAPE_COUNT, draw_log_uniform(0.05, 1.35, rng) / relative_size**2))):
        colour = (palette[rng.integers(len(palette))] * np.exp(rng.normal(0, 0.1))).clip(0, 255).tolist()
        centre = tuple(rng.uniform(0, side_px, 2))
        size = tuple(side_px * relative_size * np.exp(rng.normal(0, 0.5, 2)))
        if rng.random() < 0.07:
            size = 2.5 * side_px, size[1] / 3
        if rng.random() < ellipse_probability:
            cv2.ellipse(image, (centre, size, rng.uniform(0, 180)), colour, cv2.FILLED, cv2.LINE_AA)
        else:
            corners = cv2.boxPoints((centre, size, heading_deg + rng.uniform(0, heading_range_deg)))
            cv2.fillConvexPoly(image, corners.astype(np.int32), colour, cv2.LINE_AA)
    image = to_uint8(image * (generate_texture(side_px, np.full(3, 100.0), 0.1, rng) / 100))
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.2))


def write_reference(backbone, image_count):
    rng = np.random.default_rng(0)
    embedder = Embedder(backbone, 1)
    images = (generate_image(backbone.tile_px, rng) for _ in range(image_count))
    pairs = np.stack([embedder.embed_tiles(np.stack([image, augment_tile(image, rng)])) for image in images])
    variances = pairs[:, 0].var(axis=0)
    scale = (variances + MIN_RELATIVE_VARIANCE * np.median(variances)) ** -0.5
    _, singular_values, directions = np.linalg.svd((pairs[:, 0] - pairs[:, 1]) * scale, full_matrices=False)
    arrays = {
        "scale": scale,
        "basis": np.ascontiguousarray(directions[:DIRECTION_COUNT].T, np.float16),
        "variance_fractions": singular_values[:DIRECTION_COUNT] ** 2 / np.sum(singular_values**2),
    }
    safetensors.numpy.save_file(arrays, get_reference_path(backbone.feature_count))


def main():
    backbone = load_backbone(Recipe.preset("fast"))
    write_reference(backbone, SMALL_NETWORK_IMAGE_COUNT)
    write_reference(backbone.create_pooled_cell_backbone(backbone.cell_feature_count), TRANSFORMER_IMAGE_COUNT)


if __name__ == "__main__":
    main()
