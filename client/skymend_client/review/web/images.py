"""Encode the images and decode the masks that the page exchanges."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import read_image
from skymend_client.review.footage import TILE_JPEG_QUALITY
from skymend_common.utils.errors import InputError


def read_as_jpeg(path: Path) -> bytes:
    is_jpeg = path.suffix.lower() in (".jpg", ".jpeg")
    return path.read_bytes() if is_jpeg else encode_jpeg(read_image(path), TILE_JPEG_QUALITY)


def format_png_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def decode_mask(png: bytes, size: tuple[int, int]) -> np.ndarray:
    """Decode `png` to a boolean mask. It must have `size`, which is checked before decoding."""
    try:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            if image.size == size:
                return np.asarray(image.convert("L")) > 127
    except (OSError, SyntaxError, ValueError):
        pass
    raise InputError(f"A mask must be a PNG of its image's size, {size[0]} x {size[1]}", code="review_mask_invalid")


def encode_runs(mask: np.ndarray) -> list[int]:
    """Return the flat indices at which the bool `mask` changes, starting from false. This is far faster than a PNG."""
    return np.flatnonzero(np.diff(mask.ravel(), prepend=False)).tolist()


def decode_runs(indices: Sequence[int], size: tuple[int, int]) -> np.ndarray:
    """Invert `encode_runs` for a mask of `size`."""
    bounds = [0, *indices, size[0] * size[1]]
    if bounds != sorted(bounds):
        raise InputError(f"runs must be increasing indices into {size[0]} x {size[1]} px", code="review_mask_invalid")
    return (np.arange(len(bounds) - 1) % 2 == 1).repeat(np.diff(bounds)).reshape(size[::-1])
