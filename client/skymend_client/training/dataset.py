"""Read a labelled directory: `DATA/<object>/[intact|damaged/]x.jpg` with an optional `x.mask.png`, and scenes."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from skymend_client.datasets.reviewed_files import REVIEWED_STEM
from skymend_client.datasets.scene_directories import find_scenes
from skymend_client.imaging.images import Region, is_damage_mask, is_mask, read_image_size, walk_images
from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.labels import CONDITIONS, UNKNOWN, Label
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)
LAYOUT = "DATA/<object>/x.jpg or DATA/<object>/intact|damaged/x.jpg"
_MISNAMED_MASK = re.compile(r"(.+?)(?:\.(?:jpe?g|png|tiff?)\.mask|[ _-](?:mask|label|gt))")
_SPLIT_NAMES = ("train", "test", "val", "valid", "validation")


@dataclass(frozen=True)
class Example:
    """One labelled image, and its mask file if it has one. `damaged` is None where the condition is not labelled."""

    path: Path
    object: str
    damaged: bool | None = None
    mask: Path | None = None
    scene_labels: Path | None = None
    """For a region of a scene: the file that labels the scene's pixels. `object` is the region's main object."""
    region: Region | None = None
    """The part of the image that this example shows, as left, top, right and bottom. None is the whole image."""

    @property
    def label(self) -> Label:
        """The object and the condition."""
        return Label(self.object, self.damaged)

    def read_size(self) -> tuple[int, int]:
        """Return the width and the height of the region, or else of the image."""
        if self.region is None:
            return read_image_size(self.path)
        left, top, right, bottom = self.region
        return right - left, bottom - top


def scan(folders: Iterable[Path]) -> list[Example]:
    """Return the examples in the directories `folders`. A file that is in two of them is returned once."""
    resolve_path = cache(Path.resolve)
    examples = {
        (resolve_path(example.path), example.region and (example.region, example.label)): example
        for directory in folders
        for example in _scan_directory(Path(directory))
    }
    return list(examples.values())


def _scan_directory(directory: Path) -> list[Example]:
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory: give a directory laid out as {LAYOUT}", code="dataset_not_directory"
        )
    paths = list(walk_images(directory))
    masks = {(path.parent, path.stem.lower().removesuffix(".mask")): path for path in paths if is_damage_mask(path)}
    image_paths = [path for path in paths if not is_mask(path)]
    image_keys = {(path.parent, path.stem.lower()) for path in image_paths}
    for path in paths:
        if (match := _MISNAMED_MASK.fullmatch(path.stem.lower())) and (path.parent, match[1]) in image_keys:
            raise InputError(
                f"{path} appears to be the mask of the image beside it: name each mask <stem>.mask.png",
                code="dataset_mask_misnamed",
            )
    for key in masks.keys() - image_keys:
        log.warning("%s is a mask without an image, and is skipped: put its image beside it", masks[key])
    scenes, scene_directories = find_scenes(directory, paths)
    if unused_masks := [path for path in masks.values() if path.parent in scene_directories]:
        log.warning("%s is skipped: a damage mask and its image belong in DATA/<object>/", unused_masks[0])

    if not image_paths:
        raise InputError(f"{directory} contains no images: lay images out as {LAYOUT}", code="dataset_empty")
    image_paths = [path for path in image_paths if path.parent not in scene_directories]
    if not image_paths and not scenes:
        raise InputError(
            f"no scene in {directory} has labels: add x.objects.png beside x.jpg, or boxes.json or clicks.json",
            code="dataset_scenes_unlabelled",
        )
    unlabelled_paths = [path for path in image_paths if path.parent == directory]
    if len(unlabelled_paths) == len(image_paths) and not scenes:
        raise InputError(
            f"{directory} has no object directories: lay images out as {LAYOUT}", code="dataset_no_object_directories"
        )
    if unlabelled_paths:
        log.warning(
            "skipped %d images outside any object directory, such as %s", len(unlabelled_paths), unlabelled_paths[0]
        )
    scene_examples = [
        Example(scene.image_path, *label, scene_labels=scene.labels_path, region=region)
        for scene in scenes
        for region, label in scene.regions
    ]
    return scene_examples + [
        Example(path, *_parse_label(directory, path), masks.get((path.parent, path.stem.lower())))
        for path in image_paths
        if path.parent != directory
    ]


def _parse_label(directory: Path, path: Path) -> Label:
    name, *subdirectories = map(normalize_class_name, path.parent.relative_to(directory).parts)
    if name in CONDITIONS:
        raise InputError(
            f"{directory} contains '{name}' where an object is expected: give its parent directory, as in {LAYOUT}",
            code="dataset_condition_as_object",
        )
    if name in _SPLIT_NAMES and subdirectories:
        raise InputError(
            f"{directory} is divided into splits: give one of them, such as {directory / name}",
            code="dataset_has_splits",
        )
    if name == UNKNOWN:
        raise InputError(
            f"{path.parent}: '{UNKNOWN}' is reserved for out-of-distribution images, so name the directory 'other'",
            code="dataset_reserved_name",
        )
    conditions = {CONDITIONS[subdirectory] for subdirectory in subdirectories if subdirectory in CONDITIONS}
    if len(conditions) > 1:
        raise InputError(
            f"{path} is under both intact and damaged: move it to one of them", code="dataset_conflicting_conditions"
        )
    return Label(name, conditions.pop() if conditions else None)


def check_conditions(examples: Sequence[Example]) -> None:
    """Reject an object whose `examples` have only one condition, since no damage classifier can be trained on them.

    Images that review labelled intact are exempt: the user saw no damage, so the object is trained without a verdict.
    So are the regions of scenes, which have no directory to move.
    """
    labels = {example.label for example in examples}
    paths_by_label = {
        example.label: example.path for example in examples if example.damaged is not None and not example.region
    }
    for label, path in paths_by_label.items():
        opposite_label = Label(label.object, not label.damaged)
        if opposite_label not in labels and (label.damaged or not REVIEWED_STEM.fullmatch(path.stem)):
            directory = next(parent for parent in path.parents if normalize_class_name(parent.name) in CONDITIONS)
            raise InputError(
                f"{directory} is the only condition of {label.object}, and a verdict needs both intact and damaged: "
                f"add images to {opposite_label}, or move these up into {label.object}/",
                code="dataset_single_condition",
            )
