"""Segment image files, and write the results in the layout of labelled scenes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from skymend_client.datasets.index_masks import (
    OBJECT_LIST_NAME,
    get_index_mask_name,
    is_unedited_prediction,
    read_object_list,
    write_object_list,
    write_predicted_index_mask,
)
from skymend_client.imaging.file_names import INDEX_MASK_SUFFIX, OVERLAY_SUFFIX
from skymend_client.imaging.images import read_image, read_image_geometry
from skymend_client.imaging.overlays import draw_object_overlay
from skymend_client.inference.detector import Detector
from skymend_common.model.labels import UNKNOWN
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

MAX_DECODED_PIXELS = 25_000_000
"""A larger image is segmented at a reduced size, which is still finer than the cells, to bound memory."""


@dataclass(frozen=True)
class Segmentation:
    """The files that `segment` wrote for one image."""

    path: Path
    mask: Path
    """The index mask: 0 is unknown, and `i` is name `i - 1` of the `objects.json` beside it."""
    overlay: Path
    fractions: dict[str, float]
    """The fraction of the image that each object covers, and then the fraction that is "unknown"."""


def segment_files(
    detector: Detector, paths: Sequence[Path], output_directory: Path, progress: ProgressCallback = no_op_progress
) -> list[Segmentation]:
    """Segment the readable images in `paths` one at a time, and write the results into `output_directory`."""
    paths = _deduplicate_paths(paths)
    objects = tuple(detector.surface_objects)
    stale_paths = _validate_output_directory(output_directory, paths, objects)
    segmentations: list[Segmentation] = []
    for completed_count, path in enumerate(paths):
        progress("Segmenting images", completed_count, len(paths))
        try:
            size = read_image_geometry(path).size
            reduction = next(factor for factor in (1, 2, 4) if size[0] * size[1] <= MAX_DECODED_PIXELS * factor**2)
            image = read_image(path, reduction=reduction)
        except InputError as error:
            log.warning("%s", error)
            continue
        indices = detector.segment_image(image)
        if not segmentations:
            for stale_path in stale_paths:
                stale_path.unlink()
            write_object_list(output_directory / OBJECT_LIST_NAME, objects)
        segmentations.append(_write_segmentation(path, size, image, indices, objects, output_directory))
    progress("Segmenting images", len(paths), len(paths))
    if not segmentations:
        raise InputError("none of the images could be read: replace them", code="images_all_unreadable")
    if skipped_count := len(paths) - len(segmentations):
        log.warning("skipped %d of %d images that could not be read", skipped_count, len(paths))
    if any(path.parent.samefile(output_directory) for path in paths):
        log.warning("the index masks in %s are beside their images, so training reads them as labels", output_directory)
    return segmentations


def _write_segmentation(
    path: Path,
    size: tuple[int, int],
    image: np.ndarray,
    indices: np.ndarray,
    objects: Sequence[str],
    output_directory: Path,
) -> Segmentation:
    mask_path = output_directory / get_index_mask_name(path)
    write_predicted_index_mask(mask_path, cv2.resize(indices, size, interpolation=cv2.INTER_NEAREST))
    overlay_path = output_directory / (path.stem + OVERLAY_SUFFIX)
    with atomic_path(overlay_path) as temporary_path:
        Image.fromarray(draw_object_overlay(image, indices, (UNKNOWN, *objects))).save(temporary_path, quality=88)
    unknown_count, *pixel_counts = Image.fromarray(indices).histogram()
    counts = dict(zip(objects, pixel_counts, strict=False)) | {UNKNOWN: unknown_count}
    return Segmentation(path, mask_path, overlay_path, {name: count / indices.size for name, count in counts.items()})


def _deduplicate_paths(paths: Sequence[Path]) -> list[Path]:
    """Return each file in `paths` once. Different files with one stem are an error."""
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        if not (first_path := paths_by_stem.setdefault(path.stem.casefold(), path)).samefile(path):
            raise InputError(
                f"{first_path} and {path} would share {get_index_mask_name(path)}: "
                "segment them separately, each with its own --out",
                code="segment_name_clash",
            )
    return list(paths_by_stem.values())


def _validate_output_directory(directory: Path, paths: Sequence[Path], objects: tuple[str, ...]) -> list[Path]:
    """Raise unless every label in `directory` stays valid. Return the predictions that another object list indexes."""
    if not directory.exists():
        return []
    if not directory.is_dir():
        raise InputError(f"{directory} is a file: give --out a directory", code="segment_output_not_directory")
    output_names = {get_index_mask_name(path).casefold() for path in paths}
    mask_paths = sorted(path for path in directory.iterdir() if path.name.lower().endswith(INDEX_MASK_SUFFIX))
    replaced_paths = [path for path in mask_paths if path.name.casefold() in output_names]
    if label_path := next((path for path in replaced_paths if not is_unedited_prediction(path)), None):
        raise InputError(
            f"{label_path} was drawn or edited by someone, and would be overwritten: give --out another directory",
            code="segment_overwrites_labels",
        )
    list_path = directory / OBJECT_LIST_NAME
    if (read_object_list(list_path) == objects) if list_path.exists() else not mask_paths:
        return []
    if not mask_paths or mask_paths != replaced_paths:
        raise InputError(
            f"{list_path} must list this model's objects ({', '.join(objects)}), which would change the meaning of "
            f"the labels in {directory}: give --out another directory",
            code="segment_object_list_differs",
        )
    return replaced_paths
