"""Read and write an index mask `x.objects.png`, whose value `i` is name `i - 1` of the `objects.json` beside it."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from skymend_client.datasets.label_files import MAX_SCENE_OBJECTS, read_json_file, validate_object_name
from skymend_client.imaging.file_names import INDEX_MASK_SUFFIX
from skymend_client.imaging.images import ImageGeometry
from skymend_common.utils.atomic import atomic_path, write_atomic
from skymend_common.utils.errors import InputError

OBJECT_LIST_NAME = "objects.json"
_OBJECT_LIST_EXAMPLE = '["roof", "road", "lawn", "other"]'
_MAX_LISTED_VALUES = 5
_PREDICTION_KEY = "skymend-prediction"
"""A PNG text chunk with the digest of the pixels that a model predicted. It no longer matches after an edit."""


def get_index_mask_name(image_path: Path) -> str:
    return image_path.stem + INDEX_MASK_SUFFIX


def read_object_list(path: Path) -> tuple[str, ...]:
    """Return the normalized object names in the file `path`."""
    if not path.is_file():
        raise InputError(
            f"{path} is missing: it must name the values of the index masks beside it, as in {_OBJECT_LIST_EXAMPLE}",
            code="scene_object_list_missing",
        )
    names = read_json_file(path)
    if not isinstance(names, list) or not 1 <= len(names) <= MAX_SCENE_OBJECTS:
        raise InputError(
            f"{path} must be a list of 1 to {MAX_SCENE_OBJECTS} names, as in {_OBJECT_LIST_EXAMPLE}",
            code="scene_object_list_invalid",
        )
    objects = tuple(validate_object_name(name, str(path)) for name in names)
    if duplicate := next((name for name in objects if objects.count(name) > 1), None):
        raise InputError(f"{path} lists {duplicate!r} twice: list each object once", code="scene_object_list_invalid")
    return objects


def read_index_mask(path: Path, geometry: ImageGeometry, object_count: int) -> np.ndarray:
    """Return uint8 [h, w]. It must have the upright size in `geometry`, and no value above `object_count`."""
    try:
        with Image.open(path) as image:
            _validate_mode(path, image.mode)
            if sorted(image.size) != sorted(geometry.size):  # This is checked before the pixels are decoded.
                raise _create_size_error(path, image.size, geometry)
            upright_image = ImageOps.exif_transpose(image)
            if upright_image.size != geometry.size:
                raise _create_size_error(path, upright_image.size, geometry)
            indices = np.asarray(upright_image).astype(np.uint8, copy=False)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read ({error}): save it again as a PNG", code="scene_mask_unreadable"
        ) from error
    if indices.max() > object_count:
        values = np.unique(indices[indices > object_count]).tolist()
        listed_values = ", ".join(map(str, values[:_MAX_LISTED_VALUES])) + ", ..." * (len(values) > _MAX_LISTED_VALUES)
        raise InputError(
            f"{path} contains the value {listed_values}, but {OBJECT_LIST_NAME} lists only {object_count} objects: "
            f"use 1 to {object_count}, and 0 for unlabelled pixels",
            code="scene_mask_unlisted_value",
        )
    return indices


def write_predicted_index_mask(path: Path, indices: np.ndarray) -> None:
    """Write `indices`, uint8 [h, w], so that `is_unedited_prediction` can tell the file from a person's labels."""
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(_PREDICTION_KEY, hashlib.sha256(indices.data).hexdigest())
    with atomic_path(path) as temporary_path:
        Image.fromarray(indices).save(temporary_path, "PNG", pnginfo=png_info, compress_level=3)


def is_unedited_prediction(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            digest = image.info.get(_PREDICTION_KEY)
            return digest is not None and digest == hashlib.sha256(image.tobytes()).hexdigest()
    except (OSError, SyntaxError, ValueError):
        return False


def write_object_list(path: Path, objects: Sequence[str]) -> None:
    write_atomic(path, json.dumps(list(objects)) + "\n")


def _validate_mode(path: Path, mode: str) -> None:
    if mode in ("L", "P", "1"):
        return
    is_16_bit = mode.startswith("I")
    raise InputError(
        f"{path} is {'a 16-bit' if is_16_bit else f'an {mode}'} image, but an index mask has one 8-bit channel: "
        f"save it as greyscale or with a palette, with each pixel an index into {OBJECT_LIST_NAME}",
        code="scene_mask_bit_depth" if is_16_bit else "scene_mask_colour",
    )


def _create_size_error(path: Path, size: tuple[int, int], geometry: ImageGeometry) -> InputError:
    sizes = f"{path} is {size[0]} x {size[1]} px, but its image is {geometry.size[0]} x {geometry.size[1]} px"
    if geometry.is_transposed and size == geometry.size[::-1]:
        return InputError(
            f"{sizes} after its EXIF rotation (orientation {geometry.orientation}): rotate the mask in the same way",
            code="scene_mask_exif_rotation",
        )
    return InputError(f"{sizes}: save it at the image's size", code="scene_mask_size_mismatch")
