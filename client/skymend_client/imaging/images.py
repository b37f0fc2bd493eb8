"""Find, decode and resample images. Every image file is decoded here, except masks and orthophotos."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from skymend_client.imaging.file_names import IMAGE_SUFFIXES, INDEX_MASK_SUFFIX, OVERLAY_SUFFIX, drop_raw_duplicates
from skymend_client.imaging.image_files import open_image_file
from skymend_common.utils.errors import InputError

MAX_IMAGE_PIXELS = 160_000_000
Image.MAX_IMAGE_PIXELS = None  # `_open_image` applies the limit above, with a clearer message.


Region = tuple[int, int, int, int]
"""Left, top, right and bottom in the pixels of the upright image. Right and bottom are exclusive."""


class ImageGeometry(NamedTuple):
    size: tuple[int, int]
    """The width and the height after the EXIF orientation is applied."""
    orientation: int
    """The EXIF orientation: 1 is upright, and 5 to 8 swap the sides."""

    @property
    def is_transposed(self) -> bool:
        return self.orientation >= 5


def is_mask(path: Path) -> bool:
    """Return whether `path` names a damage mask, an index mask or an overlay, none of which is an input image."""
    return is_damage_mask(path) or is_segmentation_file(path)


def is_damage_mask(path: Path) -> bool:
    return path.stem.lower().endswith(".mask")


def is_segmentation_file(path: Path) -> bool:
    return path.name.lower().endswith((INDEX_MASK_SUFFIX, OVERLAY_SUFFIX))


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the images and masks that `walk_files` finds, without the raw duplicates of other images."""
    for paths in walk_files(directory):
        yield from drop_raw_duplicates(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


def walk_files(directory: Path) -> Iterator[list[Path]]:
    """Yield the sorted files of `directory` and of each one below it, without hidden files and archive metadata."""
    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX", "@eaDir")))
        yield [Path(parent, name) for name in sorted(file_names) if not name.startswith(".")]


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths`, with each directory expanded to the images below it, without masks."""
    image_paths = []
    for path in paths:
        if not path.exists():
            raise InputError(
                f"{path} does not exist: give an image or a directory of images", code="image_path_missing"
            )
        expanded = [child for child in walk_images(path) if not is_mask(child)] if path.is_dir() else [path]
        if not expanded:
            raise InputError(
                f"{path} contains no images: add JPEG, PNG, TIFF, HEIC, DNG, WebP or BMP files",
                code="image_directory_empty",
            )
        image_paths += expanded
    # A shell pattern such as `scenes/*.png` also matches these.
    input_paths = [path for path in image_paths if not is_segmentation_file(path)]
    if image_paths and not input_paths:
        raise create_segmentation_file_error(image_paths[0])
    return input_paths


def create_segmentation_file_error(path: Path) -> InputError:
    return InputError(
        f"{path} is an index mask or its overlay, not an input image: give the image that it labels",
        code="image_is_index_mask",
    )


def read_image(
    path: Path,
    min_side_px: int | None = None,
    *,
    reduction: int = 1,
    grayscale: bool = False,
    apply_orientation: bool = True,
) -> np.ndarray:
    """Decode `path` to uint8: RGB [h, w, 3], or [h, w] with `grayscale`.

    A JPEG decodes several times faster at a reduced size. It is reduced as far as keeps both sides at least
    `min_side_px`, which leaves other formats at full size. Alternatively, `reduction` (2, 4 or 8) divides the size of
    any format. `apply_orientation` applies the EXIF orientation.
    """
    with _open_image(path) as image:
        if min_side_px:
            min_size = min_side_px, min_side_px
        else:
            min_size = max(1, image.width // reduction), max(1, image.height // reduction)
        pixels = _decode_image(image, min_size, grayscale, apply_orientation)
        if reduction == 1 or image.format in ("JPEG", "MPO"):
            return pixels
        height, width = (max(1, side // reduction) for side in pixels.shape[:2])
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR_EXACT)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and the height in the header of `path`, without its EXIF orientation."""
    with _open_image(path) as image:
        return image.size


def read_image_geometry(path: Path) -> ImageGeometry:
    with _open_image(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        geometry = ImageGeometry(image.size, orientation if orientation in range(1, 9) else 1)
        # Pillow already reports the upright size of a TIFF.
        is_swapped = geometry.is_transposed and image.format != "TIFF"
        return geometry._replace(size=(image.height, image.width)) if is_swapped else geometry


def read_resized_image(path: Path, size: tuple[int, int], grayscale: bool = False) -> np.ndarray:
    """Decode `path` like `read_image`, but at exactly `size` (width, height) and without its EXIF orientation."""
    with _open_image(path) as image:
        return resize_image(_decode_image(image, size, grayscale, apply_orientation=False), size)


def read_tile(path: Path, tile_px: int) -> np.ndarray:
    """Decode `path` to a square tile. A large JPEG is decoded at twice `tile_px`, which suffices and is much faster."""
    return resize_to_tile(read_image(path, 2 * tile_px), tile_px)


def read_region_tiles(path: Path, regions: Sequence[Region | None], tile_px: int) -> list[np.ndarray]:
    """Return a square tile for each of `regions`, which share one decoding of `path`. None is the whole image."""
    if not any(regions):
        return [read_tile(path, tile_px) for _ in regions]
    image = read_image(path)
    crops = [crop_region(image, region) if region else None for region in regions]
    if any(crop is not None and not crop.size for crop in crops):
        raise InputError(f"{path} has become smaller than its labels: label it again", code="image_region_outside")
    return [read_tile(path, tile_px) if crop is None else resize_to_tile(crop, tile_px) for crop in crops]


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` and validate its header. A decoding error inside the block becomes an `InputError`."""
    try:
        with open_image_file(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(
                    f"{path} has over {MAX_IMAGE_PIXELS:,} pixels: split it, or inspect it as a GeoTIFF",
                    code="image_too_large",
                )
            if image.mode in ("I", "F"):  # Such samples have no defined white level.
                raise InputError(
                    f"{path} contains 32-bit measurements, not colours: save it with 8 or 16 bits",
                    code="image_bit_depth",
                )
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not an image, or is corrupt: replace or remove it", code="image_unknown_format"
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}): replace or remove it", code="image_unreadable") from error


def _decode_image(
    image: Image.Image, min_size: tuple[int, int], grayscale: bool, apply_orientation: bool
) -> np.ndarray:
    """Return uint8 pixels. A JPEG is decoded at the smallest DCT scale that is at least `min_size`."""
    mode = "L" if grayscale else "RGB"
    image.draft(mode, min_size)
    if apply_orientation:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's conversion would clip 16-bit values instead of scaling them.
        gray_image = (np.asarray(image) >> 8).astype(np.uint8)
        return gray_image if grayscale else cv2.cvtColor(gray_image, cv2.COLOR_GRAY2RGB)
    if image.mode == "P":  # Pillow warns when a palette with transparency is converted directly.
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == mode else image.convert(mode))


def crop_region(image: np.ndarray, region: Region | None) -> np.ndarray:
    """Return a view of `region` of `image`. None is the whole image."""
    return image[region[1] : region[3], region[0] : region[2]] if region else image


def resize_to_tile(image: np.ndarray, tile_px: int) -> np.ndarray:
    """Resize all of `image` to a square of `tile_px`, whatever its aspect ratio."""
    is_downscaled = image.shape[0] * image.shape[1] > tile_px**2
    return cv2.resize(image, (tile_px, tile_px), interpolation=cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR)


def fit_size(size: tuple[int, int], side_px: float) -> tuple[int, int]:
    """Scale `size` down so that its longer side is at most `side_px`."""
    scale = min(1.0, side_px / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size` (width, height). An image of that size is returned without a copy."""
    if image.shape[1::-1] == tuple(size):
        return image
    # Area averaging is fast only at integer factors. After repeated halving, the remaining factor does not alias.
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1] and min(image.shape[:2]) > 64:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def sample_bilinear(image: np.ndarray, pixels: np.ndarray, border_value: float = 0) -> np.ndarray:
    """Interpolate `image` at `pixels` [rows, columns, 2], with `border_value` outside it and for NaN.

    OpenCV requires rows and columns below 32,767.
    """
    coordinates = np.fmax(pixels.astype(np.float32) - 0.5, -9)
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderValue=(border_value,) * 3)
