"""Compute the local texture and colour features in which anomalies are detected."""

from functools import cached_property
from typing import Any

import cv2
import numpy as np

from skymend_client.imaging.images import resize_image
from skymend_client.inference.runtime import create_inference_session
from skymend_common.model.backbone import Backbone
from skymend_common.model.mask_network import MAX_STRIDE

PATCH_PX = 8
COLOUR_FEATURE_COUNT = 2
_MAX_SIDE_PX = 1344
_WINDOW_SCALE = 0.56
"""That of a whole window of an orthophoto, which the smaller windows at its edges share."""


def choose_patch_scale(size: tuple[int, int], is_window: bool) -> float:
    """Return the factor by which a frame of `size` is resized for `PatchEmbedder`, in training and in inference."""
    return min(_WINDOW_SCALE if is_window else 1, _MAX_SIDE_PX / max(size))


class PatchEmbedder:
    """Runs a backbone's map network. It is thread-safe."""

    def __init__(self, backbone: Backbone, threads: int | None = None) -> None:
        self._backbone = backbone
        self._thread_count = threads

    def embed_image(self, image: np.ndarray) -> np.ndarray:
        """Map `image`, RGB uint8, to float32 [rows, columns, features] on a grid of about `PATCH_PX` that spans it.

        The last `COLOUR_FEATURE_COUNT` features are log colour ratios, which shade changes little.
        """
        width, height = (MAX_STRIDE * max(1, round(side / MAX_STRIDE)) for side in image.shape[1::-1])
        image = resize_image(image, (width, height))
        size = width // PATCH_PX, height // PATCH_PX
        maps = self._inference_session.run(None, {"pictures": np.ascontiguousarray(image[None])})
        planes = [cv2.resize(plane, size) for stage in maps if stage.shape[2] <= size[1] for plane in stage[0]]
        red, green, blue = np.log(resize_image(image, size).astype(np.float32) + 16).transpose(2, 0, 1)
        planes += [red - blue, green - (red + blue) / 2]
        return np.stack([cv2.blur(plane, (3, 3)) for plane in planes], axis=2)

    @cached_property
    def _inference_session(self) -> Any:
        return create_inference_session(self._backbone.map_network, self._thread_count)
