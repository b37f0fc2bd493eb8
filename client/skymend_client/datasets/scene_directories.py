"""Find the scenes below a directory, and pair each image with the files that label it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skymend_client.datasets.index_masks import OBJECT_LIST_NAME, get_index_mask_name
from skymend_client.datasets.scene_annotations import BOXES_NAME, CLICKS_NAME, IMAGE_DIRECTORY_NAME
from skymend_client.datasets.scene_regions import LabelledRegion
from skymend_client.datasets.scenes import get_annotations, list_file_keys, summarize_scene
from skymend_client.imaging.file_names import INDEX_MASK_SUFFIX
from skymend_client.imaging.images import is_mask
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SceneFiles:
    image_path: Path
    labels_path: Path
    regions: Sequence[LabelledRegion]


def find_scenes(root: Path, paths: Sequence[Path]) -> tuple[list[SceneFiles], set[Path]]:
    """Return the scenes among `paths`, which are all the images and masks below `root`, and the scenes' directories.

    The name of such a directory is not an object, so its other images are skipped with a warning.
    """
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    ancestors = {root} | {
        ancestor
        for directory in paths_by_directory
        for ancestor in (directory, *directory.parents)
        if ancestor.is_relative_to(root)
    }
    pairs = []
    scene_directories = set()
    for directory in sorted(ancestors):
        directory_paths = paths_by_directory.get(directory, [])
        masks = [path for path in directory_paths if path.name.lower().endswith(INDEX_MASK_SUFFIX)]
        if masks or (directory / OBJECT_LIST_NAME).is_file():
            pairs += _pair_index_masks(directory_paths, masks)
            scene_directories.add(directory)
        for labels_path in (directory / BOXES_NAME, directory / CLICKS_NAME):
            if labels_path.is_file():
                groups = (group for parent, group in paths_by_directory.items() if parent.is_relative_to(directory))
                pairs += _pair_annotations([path for group in groups for path in group], labels_path)
                scene_directories |= {directory, directory / IMAGE_DIRECTORY_NAME}
    scenes = _read_regions(pairs)
    image_paths = {
        path for directory in scene_directories for path in paths_by_directory.get(directory, ()) if not is_mask(path)
    }
    if unlabelled_paths := image_paths - {scene.image_path for scene in scenes}:
        log.warning(
            "skipped %d images without labels in a directory of scenes, such as %s",
            len(unlabelled_paths),
            min(unlabelled_paths),
        )
    return scenes, scene_directories


def _pair_index_masks(paths: Sequence[Path], mask_paths: Sequence[Path]) -> list[tuple[Path, Path]]:
    masks_by_name = {path.name.lower(): path for path in mask_paths}
    pairs = [
        (path, mask_path)
        for path in paths
        if not is_mask(path) and (mask_path := masks_by_name.get(get_index_mask_name(path).lower()))
    ]
    for mask_path in sorted(set(mask_paths) - {mask_path for _, mask_path in pairs}):
        log.warning("%s is an index mask without an image, and is skipped: put its image beside it", mask_path)
    return pairs


def _pair_annotations(paths: Sequence[Path], labels_path: Path) -> list[tuple[Path, Path]]:
    annotations_by_key = get_annotations(labels_path)
    paths_by_key: dict[str, Path] = {}
    for path in paths:
        for key in list_file_keys(path, labels_path.parent):
            if key in annotations_by_key and not is_mask(path) and paths_by_key.setdefault(key, path) != path:
                raise InputError(
                    f"{labels_path} names {key!r}, which is both {paths_by_key[key]} and {path}: rename one of them",
                    code="scene_image_ambiguous",
                )
    if missing_keys := annotations_by_key.keys() - paths_by_key.keys():
        log.warning(
            "%s labels %d images that are neither beside it nor in %s/, such as %r: they are skipped",
            labels_path,
            len(missing_keys),
            IMAGE_DIRECTORY_NAME,
            min(missing_keys),
        )
    return [(path, labels_path) for path in dict.fromkeys(paths_by_key.values())]


def _read_regions(pairs: Sequence[tuple[Path, Path]]) -> list[SceneFiles]:
    """Return the scenes that have labels. An invalid label file is an error, and an unreadable image is skipped."""
    scenes = []
    rotated_paths = []
    for image_path, labels_path in pairs:
        try:
            summary = summarize_scene(image_path, labels_path)
        except InputError as error:
            if not error.code.startswith("image_"):
                raise
            log.warning("%s", error)
            continue
        if summary.regions:
            scenes.append(SceneFiles(image_path, labels_path, summary.regions))
            rotated_paths += [image_path] * summary.has_unverified_orientation
    if rotated_paths:
        log.warning(
            "%d scenes have an EXIF rotation, such as %s: check that their labels were drawn on the upright image",
            len(rotated_paths),
            rotated_paths[0],
        )
    return scenes
