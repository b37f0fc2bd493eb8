"""Read images that are paired by name with mask images, as in segmentation data sets and Pascal VOC's masks."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from skymend_client.datasets.annotations import AnnotatedImage, Shape, infer_split, is_mask_directory
from skymend_client.datasets.run_length import RunLengthMask
from skymend_client.imaging.images import MAX_IMAGE_PIXELS, walk_images
from skymend_client.imaging.mask_files import binarize_image
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback
from skymend_common.utils.text import decode_text

_MASK_STEM_SUFFIX = re.compile(r"[._ -](masks?|gt|labels?|lab|seg|ann|annotation)$", re.IGNORECASE)
_IMAGE_STEM_SUFFIX = re.compile(r"[._ -](image|img|rgb|sat)$", re.IGNORECASE)
_STEM_PREFIX = re.compile(r"^(masks?|gt|labels?|image|img)[._ -]?(?=\d)", re.IGNORECASE)
_DERIVED_DIRECTORY = re.compile(r"SegmentationObject.*|.*Visualization")
"""Pascal VOC's instance masks, and LabelMe's previews."""
_CLASS_LIST_NAMES = "labelmap.txt", "class_names.txt", "classes.txt", "labels.txt", "_classes.csv"
_BINARY_LABEL = "damage"
_VOID_INDEX = 255
_MAX_UNNAMED_CLASSES = 24
"""A mask with more values is a binary one with lossy compression or antialiasing."""


def read_mask_pairs(directory: Path, image_directory: Path | None, progress: ProgressCallback) -> list[AnnotatedImage]:
    """Read the masks below `directory` with their images. Empty if no image has a mask."""
    pairs = _find_pairs(directory, image_directory)
    names_by_directory = {parent: _read_class_names(parent, directory) for parent in {mask.parent for _, mask in pairs}}

    def read_pair(pair: tuple[Path, Path]) -> tuple[tuple[int, int], dict[str, RunLengthMask]]:
        return _read_classes(pair[1], names_by_directory[pair[1].parent])

    results = list(map_parallel(read_pair, pairs, "Reading masks", progress)) if pairs else []
    values = {value for _, masks in results for value in masks}
    # A single class without a name, in any value or colour, is just the foreground.
    is_binary = len(values - {_BINARY_LABEL}) == 1 and not any(names_by_directory.values())
    return [
        AnnotatedImage(
            image_path.name,
            image_path,
            tuple(Shape.from_rle_mask(_BINARY_LABEL if is_binary else label, mask) for label, mask in masks.items()),
            size=size,
            split=infer_split(image_path.parent.relative_to(image_directory or directory)),
        )
        for (image_path, _), (size, masks) in zip(pairs, results, strict=True)
    ]


def is_paired_mask(path: Path, root: Path) -> bool:
    """Return whether the name of `path`, or of a directory from `root` down to it, marks it as a mask."""
    directory_names = path.parent.relative_to(root).parts
    has_mask_name = _MASK_STEM_SUFFIX.search(path.stem) or re.match(r"(mask|gt|label)s?[._ -]?\d", path.stem.lower())
    return bool(has_mask_name) or any(
        is_mask_directory(name) or _DERIVED_DIRECTORY.fullmatch(name) for name in directory_names
    )


def _find_pairs(directory: Path, image_directory: Path | None) -> list[tuple[Path, Path]]:
    """Return each image with its mask. Of several masks with its name, it gets the one with the most similar path."""
    mask_paths = defaultdict(list)
    for path in walk_images(directory):
        is_separate = image_directory and not path.is_relative_to(image_directory)
        if (is_separate or is_paired_mask(path, directory)) and not _DERIVED_DIRECTORY.fullmatch(path.parent.name):
            mask_paths[_get_key(path, _MASK_STEM_SUFFIX)].append(path)
    pairs = []
    for path in walk_images(image_directory or directory):
        if is_paired_mask(path, image_directory or directory):
            continue
        candidates = mask_paths.get(_get_key(path, _IMAGE_STEM_SUFFIX), [])
        split = infer_split(path.parent.relative_to(image_directory or directory))
        scores = {
            candidate: (
                mask_split == split,
                len({*candidate.parent.parts} & {*path.parent.parts}),
                candidate.suffix == ".png",
            )
            for candidate in candidates
            if (mask_split := infer_split(candidate.parent.relative_to(directory))) == split
            or not (split and mask_split)
        }
        best_paths = [candidate for candidate, score in scores.items() if score == max(scores.values())]
        if len(best_paths) > 1:
            raise InputError(
                f"the mask of {path} could be {best_paths[0]} or {best_paths[1]}: give the directory of the right "
                "masks as the source, and that of the images with --pictures",
                code="import_mask_ambiguous",
            )
        pairs += [(path, mask_path) for mask_path in best_paths]
    return pairs


def _get_key(path: Path, suffix_pattern: re.Pattern[str]) -> str:
    return _STEM_PREFIX.sub("", suffix_pattern.sub("", path.stem)).casefold()


def _read_class_names(mask_directory: Path, root: Path) -> dict[str, str]:
    """Return names by index and by colour, such as "#800000", from the class list nearest to `mask_directory`."""
    directories = [parent for parent in (mask_directory, *mask_directory.parents) if parent.is_relative_to(root)]
    path = next(filter(Path.is_file, (parent / name for parent in directories for name in _CLASS_LIST_NAMES)), None)
    lines = [line.strip() for line in decode_text(path.read_bytes(), path).splitlines()] if path else []
    lines = [line for line in lines if line and not line.startswith("#") and line != "__ignore__"]
    if path and path.suffix == ".csv":  # Roboflow's rows are a pixel value and a name.
        return {row[0].strip(): row[1].strip() for row in csv.reader(lines) if len(row) > 1}
    names = {}
    for index, line in enumerate(lines):
        names[str(index)] = line.partition(":")[0]
        if colour := re.search(r":(\d+),(\d+),(\d+)", line):  # CVAT's rows are `name:r,g,b::`.
            names["#{:02x}{:02x}{:02x}".format(*map(int, colour.groups()))] = names[str(index)]
    if names and not re.fullmatch(r"_*(background|bg|unlabell?ed|void|none)_*", names["0"], re.IGNORECASE):
        return {str(int(key) + 1) if key.isdigit() else key: name for key, name in names.items()}
    return names


def _read_classes(path: Path, names: dict[str, str]) -> tuple[tuple[int, int], dict[str, RunLengthMask]]:
    """Return the size of the mask at `path`, and its foreground by label. A value without a name is its own label."""
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has over {MAX_IMAGE_PIXELS:,} pixels")
            is_lossy = file.format == "JPEG"
            image = ImageOps.exif_transpose(file)
            values = _read_values(image, names)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path}: this mask cannot be read ({error}); save it again as a PNG", code="mask_unreadable"
        ) from error
    unique_values = np.unique(values[values != 0]).tolist()
    keys = {value: str(value) if value > 0 else f"#{-value:06x}" for value in unique_values}
    class_names = [name for key, name in names.items() if key.isdigit() and key != "0"]
    if is_lossy or (len(unique_values) > _MAX_UNNAMED_CLASSES and not {*keys.values()} <= {*names, str(_VOID_INDEX)}):
        bitmaps = {
            class_names[0] if len(class_names) == 1 else _BINARY_LABEL: np.asarray(image.convert("RGB")).max(axis=2)
            > 127
        }
    elif unique_values == [_VOID_INDEX] and str(_VOID_INDEX) not in names:
        bitmaps = {class_names[0] if len(class_names) == 1 else _BINARY_LABEL: values != 0}
    else:
        # Beside small indices, 255 marks unlabelled pixels.
        has_void = bool(names) or image.mode == "P" or 0 < min(unique_values, default=0) <= _MAX_UNNAMED_CLASSES
        bitmaps = {
            names.get(key, key): values == value
            for value, key in keys.items()
            if key in names or not (has_void and value == _VOID_INDEX)
        }
    return image.size, {
        label: RunLengthMask.from_bitmap(bitmap, 0, 0) for label, bitmap in bitmaps.items() if bitmap.any()
    }


def _read_values(image: Image.Image, names: dict[str, str]) -> np.ndarray:
    """Return int32 [h, w]: 0 for the background, a positive index or grey level, or a negated 24-bit colour."""
    if image.mode == "P" and (names or len(image.getcolors() or ()) > 2):
        return np.asarray(image).astype(np.int32)
    if image.mode not in ("1", "P", "RGB", "RGBA", "LA"):
        return np.asarray(image).astype(np.int32)
    is_foreground = binarize_image(image)
    if image.mode == "P":
        return np.where(is_foreground, np.maximum(1, np.asarray(image)), 0).astype(np.int32)
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB")).astype(np.int32), 2, 0)
    is_gray = (red == green).all() and (red == blue).all() and not any(key.startswith("#") for key in names)
    values = red if is_gray else -(red << 16 | green << 8 | blue)
    return np.where(is_foreground, np.where(values == 0, _VOID_INDEX, values), 0)
