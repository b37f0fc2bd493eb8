"""The mask decoders' inputs, computed from images in the same way for training and for inference."""

import cv2
import numpy as np

from skymend_client.inference.runtime import create_inference_session
from skymend_common.model.backbone import Backbone
from skymend_common.model.mask_network import CONTEXT_STRIDE, LOG_PIXEL_TABLE, MAP_STRIDES
from skymend_common.model.tensors import Arrays
from skymend_common.utils.errors import InputError

_MIN_GRAIN = 0.03
"""In the units of `LOG_PIXEL_TABLE`. It keeps the noise of a featureless surface from being amplified."""


class DecoderInputs:
    """Computes the log pixels and the backbone's feature maps, which a decoder of any damage but cracks reads."""

    def __init__(self, backbone: Backbone, threads: int | None = None) -> None:
        self._map_session = create_inference_session(backbone.map_network, threads)

    def __call__(self, images: np.ndarray, shrink: int) -> Arrays:
        """Map `images`, RGB uint8 [n, h, w, 3] with h and w multiples of 32, to channels-first float32 arrays.

        The backbone's input is downscaled by `shrink`.
        """
        image_count, height, width, _ = images.shape
        stacked = images.reshape(image_count * height, width, 3)
        downscaled = cv2.resize(stacked, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
        outputs = self._map_session.run(None, {"pictures": downscaled.reshape(image_count, height // shrink, -1, 3)})
        maps_by_height = {array.shape[2]: array for array in outputs}
        try:
            maps = {key: maps_by_height[height // shrink // stride] for key, stride in MAP_STRIDES.items()}
        except KeyError:
            raise InputError(
                "mask_backbone must have feature maps at strides 4, 8 and 16: choose a convolutional network",
                code="mask_backbone_no_maps",
            ) from None
        pixels = np.stack([cv2.LUT(channel, LOG_PIXEL_TABLE) for channel in cv2.split(stacked)])
        return {"pixels": pixels.reshape(3, image_count, height, width).swapaxes(0, 1), **maps}


def compute_crack_inputs(images: np.ndarray) -> Arrays:
    """Map `images`, RGB uint8 [n, h, w, 3] with h and w multiples of 32, to "contrast" and "context".

    The contrast is the log brightness minus its local mean, over its local mean deviation (the grain). So a faint crack
    in smooth asphalt and a deep one in coarse asphalt give similar values, in sun or in shade.
    """
    image_count, height, width, _ = images.shape
    contrast = np.empty((image_count, 1, height, width), np.float32)
    context = np.empty((image_count, 4, height // CONTEXT_STRIDE, width // CONTEXT_STRIDE), np.float32)
    for index, image in enumerate(images):
        detail = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), LOG_PIXEL_TABLE)
        detail -= _upsample_smoothly(_pool_cells(detail))
        grain = _pool_cells(np.abs(detail)) + _MIN_GRAIN
        np.divide(detail, _upsample_smoothly(grain / 0.7), out=contrast[index, 0])
        context[index, :3] = LOG_PIXEL_TABLE[_pool_cells(image)].transpose(2, 0, 1)
        context[index, 3] = np.log(grain) + 1.9
    return {"contrast": contrast, "context": context}


def _pool_cells(values: np.ndarray) -> np.ndarray:
    """Average `values` over cells of `CONTEXT_STRIDE`, by repeated halving, which OpenCV vectorizes."""
    for _ in range(CONTEXT_STRIDE.bit_length() - 1):
        values = cv2.resize(values, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return values


def _upsample_smoothly(cells: np.ndarray) -> np.ndarray:
    return cv2.resize(
        cv2.blur(cells, (3, 3), borderType=cv2.BORDER_REFLECT), None, fx=CONTEXT_STRIDE, fy=CONTEXT_STRIDE
    )
