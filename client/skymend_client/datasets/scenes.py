"""Read a scene: an image in which several objects are labelled, by an index mask, by boxes or by clicks."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from skymend_client.datasets.index_masks import OBJECT_LIST_NAME, read_index_mask, read_object_list
from skymend_client.datasets.scene_annotations import (
    BOXES_NAME,
    CLICKS_NAME,
    IMAGE_DIRECTORY_NAME,
    Annotation,
    clip_annotations,
    normalize_file_key,
    read_annotation_file,
)
from skymend_client.datasets.scene_regions import (
    LabelledRegion,
    cut_box_regions,
    cut_click_regions,
    cut_mask_regions,
)
from skymend_client.imaging.images import ImageGeometry, read_image, read_image_geometry

CLICK_RADIUS_FRACTION = 0.0075
"""Of the image's longer side. The disc then covers about one cell of a training view."""
_MIN_CLICK_RADIUS_PX = 2
_MAX_CACHED_SUMMARIES = 1 << 15
_MAX_CACHED_ANNOTATION_FILES = 1024

_FileSignature = tuple[int, ...]


@dataclass(frozen=True)
class Scene:
    image: np.ndarray
    """RGB uint8 [h, w, 3]."""
    indices: np.ndarray
    """uint8 [h, w]: 0 where unlabelled, and otherwise 1 + the index into `objects`."""
    objects: tuple[str, ...]
    is_exact: bool = True
    """False for boxes, which also cover some ground that is not the object."""


@dataclass(frozen=True)
class SceneSummary:
    regions: Sequence[LabelledRegion]
    digest: bytes
    """The SHA-256 of this scene's labels. It does not depend on the other scenes in a shared file."""
    has_unverified_orientation: bool
    """Whether the image has an EXIF rotation, and its labels would also fit it without that."""


def read_scene(image_path: Path, labels_path: Path) -> Scene:
    """Decode the image at `image_path`, and its labels in `labels_path`: an index mask, or a file of annotations."""
    geometry = read_image_geometry(image_path)
    if labels_path.name not in (BOXES_NAME, CLICKS_NAME):
        objects = read_object_list(labels_path.with_name(OBJECT_LIST_NAME))
        return Scene(read_image(image_path), read_index_mask(labels_path, geometry, len(objects)), objects)
    annotations = _get_scene_annotations(image_path, labels_path, geometry)
    objects = tuple(dict.fromkeys(annotation.label.object for annotation in annotations))
    is_exact = has_exact_labels(labels_path)
    indices = np.zeros(geometry.size[::-1], np.uint8)
    (_draw_clicks if is_exact else _draw_boxes)(indices, annotations, objects)
    return Scene(read_image(image_path), indices, objects, is_exact)


def has_exact_labels(labels_path: Path) -> bool:
    return labels_path.name != BOXES_NAME


def summarize_scene(image_path: Path, labels_path: Path) -> SceneSummary:
    """Validate a scene's labels without decoding its image. The result is cached until one of its files changes."""
    signatures = tuple(map(_get_file_signature, (image_path, labels_path, labels_path.with_name(OBJECT_LIST_NAME))))
    return _compute_summary(image_path, labels_path, signatures)


def get_annotations(labels_path: Path) -> dict[str, list[Annotation]]:
    """Return the annotations in `labels_path` by `normalize_file_key`. They are cached until the file changes."""
    return _index_annotations(labels_path, _get_file_signature(labels_path))


def list_file_keys(image_path: Path, directory: Path) -> list[str]:
    """Return the keys by which a file of annotations in `directory` can name `image_path`, which is below it."""
    key = normalize_file_key(image_path.relative_to(directory).as_posix())
    return list(dict.fromkeys([key, key.removeprefix(f"{IMAGE_DIRECTORY_NAME}/")]))


def _get_file_signature(path: Path) -> _FileSignature:
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(_MAX_CACHED_ANNOTATION_FILES)
def _index_annotations(labels_path: Path, signature: _FileSignature) -> dict[str, list[Annotation]]:
    annotations_by_key: dict[str, list[Annotation]] = {}
    for name, annotations in read_annotation_file(labels_path).items():
        annotations_by_key.setdefault(normalize_file_key(name), []).extend(annotations)
    return annotations_by_key


def _get_scene_annotations(image_path: Path, labels_path: Path, geometry: ImageGeometry) -> list[Annotation]:
    annotations_by_key = get_annotations(labels_path)
    keys = list_file_keys(image_path, labels_path.parent)
    annotations = [annotation for key in keys for annotation in annotations_by_key.get(key, ())]
    return clip_annotations(annotations, geometry, f"{labels_path}, {image_path.name!r}")


@lru_cache(_MAX_CACHED_SUMMARIES)
def _compute_summary(image_path: Path, labels_path: Path, signatures: tuple[_FileSignature, ...]) -> SceneSummary:
    geometry = read_image_geometry(image_path)
    is_rotated = geometry.orientation != 1
    if labels_path.name in (BOXES_NAME, CLICKS_NAME):
        annotations = _get_scene_annotations(image_path, labels_path, geometry)
        cut_regions = cut_box_regions if labels_path.name == BOXES_NAME else cut_click_regions
        content = repr([(str(annotation.label), annotation.box, annotation.is_defect) for annotation in annotations])
        return SceneSummary(
            cut_regions(annotations, geometry.size), hashlib.sha256(content.encode()).digest(), is_rotated
        )
    objects = read_object_list(labels_path.with_name(OBJECT_LIST_NAME))
    indices = read_index_mask(labels_path, geometry, len(objects))
    digest = hashlib.sha256(labels_path.read_bytes() + "\n".join(objects).encode()).digest()
    is_verified = geometry.is_transposed and geometry.size[0] != geometry.size[1]
    return SceneSummary(cut_mask_regions(indices, objects), digest, is_rotated and not is_verified)


def _draw_boxes(indices: np.ndarray, boxes: Sequence[Annotation], objects: Sequence[str]) -> None:
    """Fill `boxes` into `indices`. Where they overlap, the smaller one wins."""
    for annotation in sorted(boxes, key=lambda annotation: -annotation.area):
        left, top, right, bottom = annotation.box
        indices[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = objects.index(annotation.label.object) + 1


def _draw_clicks(indices: np.ndarray, clicks: Sequence[Annotation], objects: Sequence[str]) -> None:
    """Draw a disc into `indices` for each of `clicks`. Where they overlap, the nearer click wins."""
    height, width = indices.shape
    max_radius_px = max(round(CLICK_RADIUS_FRACTION * max(height, width)), _MIN_CLICK_RADIUS_PX)
    for radius_px in range(max_radius_px, -1, -1):
        for click in clicks:
            centre = min(int(click.box[0]), width - 1), min(int(click.box[1]), height - 1)
            cv2.circle(indices, centre, radius_px, (objects.index(click.label.object) + 1,), cv2.FILLED)
