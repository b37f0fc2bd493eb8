"""Read mask files in any PNG colour mode, and write them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError

MASK_SUFFIX = ".mask.png"


def get_mask_path(image_path: Path) -> Path:
    return image_path.with_name(image_path.stem + MASK_SUFFIX)


def read_mask(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return bool [h, w], true where the file is not zero. It must match `shape`, the upright image's, if given."""
    try:
        with Image.open(path) as image:
            mask = binarize_image(ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path}: this mask cannot be read ({error}); save it again as a PNG", code="mask_unreadable"
        ) from error
    if shape is not None and mask.shape != tuple(shape[:2]):
        raise InputError(
            f"{path}: the mask is {mask.shape[1]} x {mask.shape[0]} px but its image is {shape[1]} x {shape[0]} px;"
            " save it at the image's size",
            code="mask_size_mismatch",
        )
    return mask


def write_mask(path: Path, mask: np.ndarray) -> None:
    """Write `mask`, bool [h, w], as a PNG of 0 and 255."""
    with atomic_path(path) as temporary_path:
        Image.fromarray(mask.astype(np.uint8) * 255).save(temporary_path, "PNG", compress_level=1)


def binarize_image(image: Image.Image) -> np.ndarray:
    if image.mode == "P":
        return _binarize_palette_image(image)
    if image.mode not in ("RGB", "RGBA", "LA"):
        return np.asarray(image) != 0
    pixels = np.asarray(image.convert("RGBA"))
    is_coloured = (pixels[..., 0] | pixels[..., 1] | pixels[..., 2]) != 0
    is_visible = pixels[..., 3] != 0
    if is_visible.all() or (is_coloured & is_visible).any():
        return is_coloured & is_visible
    return is_visible  # Black strokes on a transparent layer.


def _binarize_palette_image(image: Image.Image) -> np.ndarray:
    """Labelling tools use index 0 for background in any colour, but a PNG optimizer may move black to any index."""
    indices = np.asarray(image)
    colours = np.asarray(image.convert("RGBA"))
    is_blank = ~colours[..., :3].any(axis=2) | (colours[..., 3] == 0)
    if indices.min() == indices.max():
        # A uniform image at index 0 is foreground only if a channel is saturated.
        return ~is_blank & (indices.any() or colours[0, 0, :3].max() == 255)
    return ~is_blank if is_blank.any() and not is_blank.all() else indices != 0
