"""Crop and encode the images that an inspection stores."""

import cv2
import numpy as np
from numpy.typing import NDArray

from skymend_client.imaging.images import resize_to_tile

Box = tuple[int, int, int, int]
"""Left, top, right, bottom."""


def compute_crop_box(box: Box, tile_size: tuple[float, float], image_size: tuple[int, int]) -> Box:
    """Return a crop inside `image_size` that contains `box` with a margin, and is at least `tile_size`."""
    top_left = np.array(box[:2])
    bottom_right = np.array(box[2:])
    scale = max(1.0, 1.2 * ((bottom_right - top_left) / tile_size).max())
    extent = np.minimum(np.ceil(np.multiply(tile_size, scale)), image_size)
    start = np.clip((top_left + bottom_right - extent) // 2, 0, image_size - extent)
    left, top, right, bottom = map(int, (*start, *(start + extent)))
    return left, top, right, bottom


def compute_max_tile_fraction(mask: NDArray[np.bool_], tile_size: tuple[float, float]) -> float:
    """Return the maximum fraction of a sliding window of `tile_size` (width, height) that `mask` covers."""
    width, height = (max(1, round(side)) for side in tile_size)
    if mask.shape[0] <= height and mask.shape[1] <= width:
        return np.count_nonzero(mask) / (width * height)
    window_sums = cv2.boxFilter(
        mask.astype(np.uint8), cv2.CV_32S, (width, height), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    return float(window_sums.max()) / (width * height)


def extract_crops(image: np.ndarray, centres: np.ndarray, side_px: float, tile_px: int) -> np.ndarray:
    """Return squares of `side_px` at the [n, 2] `centres`, moved inside `image` and resized to `tile_px`."""
    size = np.array(image.shape[1::-1])
    extent = np.minimum(max(1, round(side_px)), size)
    corners = np.clip(np.round(centres - extent / 2), 0, size - extent).astype(int)
    crops = np.empty((len(corners), tile_px, tile_px, 3), np.uint8)
    for crop, (left, top) in zip(crops, corners, strict=True):
        crop[:] = resize_to_tile(image[top : top + extent[1], left : left + extent[0]], tile_px)
    return crops


def encode_jpeg(rgb: NDArray[np.uint8], quality: int = 88) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_mask(mask: NDArray[np.bool_]) -> bytes:
    """Encode `mask` as a 1-bit PNG."""
    return cv2.imencode(".png", mask.astype(np.uint8) * 255, [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes()
