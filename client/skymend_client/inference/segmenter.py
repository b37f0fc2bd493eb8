"""Damage segmentation: the trained decoder for objects that have one, and morphology for the others."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from skymend_client.imaging import morphology
from skymend_client.imaging.crack_masks import extract_crack_mask
from skymend_client.inference.decoder_inputs import DecoderInputs, compute_crack_inputs
from skymend_client.inference.runtime import create_inference_session
from skymend_common.model.backbone import Backbone
from skymend_common.model.mask_network import DECODER_FORMAT, MAX_STRIDE, MaskDecoder
from skymend_common.utils.errors import InputError

_WINDOW_PX = 1024
_MARGIN_PX = 64
_FLIP_AXES = ((), (0, 1), (0,), (1,))


def compute_image_logits(
    decode_batch: Callable[[np.ndarray], np.ndarray], image: np.ndarray, view_count: int = 1
) -> np.ndarray:
    """Return the logits [h, w] of an `image` of any size, averaged over `view_count` flips.

    `decode_batch` maps [1, h, w, 3] to [1, 1, h, w]. It runs on overlapping windows, which bounds its memory use.
    """
    height, width = image.shape[:2]
    logits = np.zeros((height, width), np.float32)
    for rows, inner_rows in _split_into_windows(height):
        for columns, inner_columns in _split_into_windows(width):
            window = image[rows, columns]
            padding = [-side % MAX_STRIDE for side in window.shape[:2]]
            window = cv2.copyMakeBorder(window, 0, padding[0], 0, padding[1], cv2.BORDER_REFLECT)
            for axes in _FLIP_AXES[:view_count]:
                output = np.flip(decode_batch(np.ascontiguousarray(np.flip(window, axes))[None])[0, 0], axes)
                logits[rows, columns][inner_rows, inner_columns] += output[inner_rows, inner_columns]
    return np.divide(logits, view_count, out=logits)


def _split_into_windows(length: int) -> list[tuple[slice, slice]]:
    """Return, along one axis, each window with its margins, and the slice of that window without them."""
    windows = []
    for start in range(0, length, _WINDOW_PX):
        outer_start = max(0, start - _MARGIN_PX)
        stop = min(length, start + _WINDOW_PX)
        windows.append((slice(outer_start, stop + _MARGIN_PX), slice(start - outer_start, stop - outer_start)))
    return windows


class Segmenter:
    """Thread-safe. Images are not rescaled, so their resolution should be near that of the training masks."""

    def __init__(self, backbone: Backbone, decoder: MaskDecoder | None, threads: int | None = None) -> None:
        if decoder and decoder.settings["format"] > DECODER_FORMAT:
            raise InputError(
                f"the mask decoder has format {decoder.settings['format']}, from a newer Skymend: upgrade to use it",
                code="mask_decoder_format_newer",
            )
        self._backbone = backbone
        self._decoder = decoder
        self._thread_count = threads

    def has_decoder(self, object_name: str) -> bool:
        """Return whether the decoder, rather than morphology, segments `object_name`."""
        return self._decoder is not None and object_name in self._decoder.objects

    def has_crack_decoder(self, object_name: str) -> bool:
        """Return whether the masks that trained the decoder of `object_name` were of cracks."""
        return bool(self._get_object_setting("cracks", object_name))

    def segment_damage(self, image: np.ndarray, object_name: str) -> np.ndarray:
        """Map `image`, RGB uint8 [h, w, 3], to its damage mask, bool [h, w]."""
        return self.extract_damage_mask(self.compute_damage_logits(image, object_name), object_name)

    def compute_damage_logits(self, image: np.ndarray, object_name: str) -> np.ndarray:
        """Map `image`, RGB uint8 [h, w, 3], to float32 [h, w] logits minus the threshold of `object_name`.

        Damage is positive. Morphology has no confidence, so it gives 1 on damage and -1 elsewhere.
        """
        if self._decoder is None or not self.has_decoder(object_name):
            return np.where(morphology.segment_damage(image, object_name), np.float32(1), np.float32(-1))
        index = self._decoder.objects.index(object_name)
        settings = self._decoder.settings
        session = self._decoder_session
        # The network declares the inputs of all its decoders, and runs only one of them.
        placeholders = {declared.name: np.zeros((1, 1, 1, 1), np.float32) for declared in session.get_inputs()}
        is_crack = self.has_crack_decoder(object_name)

        def decode_batch(images: np.ndarray) -> np.ndarray:
            inputs = compute_crack_inputs(images) if is_crack else self._decoder_inputs(images, settings["shrink"])
            return session.run(None, {**placeholders, "object": np.array(index, np.int64), **inputs})[0]

        logits = compute_image_logits(decode_batch, image, settings["views"])
        logits -= settings["thresholds"][index]
        return logits

    def extract_damage_mask(self, logits: np.ndarray, object_name: str) -> np.ndarray:
        """Map `logits` [h, w], from `compute_damage_logits`, to the damage mask of `object_name`, bool [h, w]."""
        return extract_crack_mask(logits) if self.has_crack_decoder(object_name) else logits > 0

    def get_mask_side_px(self, object_name: str) -> float | None:
        """Return the square root of the mean area of the images that trained the decoder of `object_name`.

        It is None without a decoder, and for a decoder of format 1.
        """
        return self._get_object_setting("sides_px", object_name)

    def _get_object_setting(self, key: str, object_name: str) -> Any:
        """Return the entry of `object_name` in the decoder's list `key`, or None if either is absent."""
        if self._decoder is None or not self.has_decoder(object_name) or key not in self._decoder.settings:
            return None
        return self._decoder.settings[key][self._decoder.objects.index(object_name)]

    @cached_property
    def _decoder_inputs(self) -> DecoderInputs:
        return DecoderInputs(self._backbone, self._thread_count)

    @cached_property
    def _decoder_session(self) -> Any:
        assert self._decoder
        return create_inference_session(self._decoder.network, self._thread_count)
