"""Convert a labelling tool's export to a new labelled directory."""

import logging
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from PIL import Image

from skymend_client.datasets.annotations import AnnotatedImage
from skymend_client.datasets.cropping import CropConfig, compute_crops
from skymend_client.datasets.damage_types import TypedBox, write_type_file
from skymend_client.datasets.directories import atomic_directory, extract_archive
from skymend_client.datasets.exports import read_export
from skymend_client.datasets.label_mapping import resolve_label_mappings, to_directory_name
from skymend_client.datasets.source_image import SourceImage
from skymend_client.imaging.mask_files import get_mask_path
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


@dataclass(frozen=True)
class ImportResult:
    """The result of `import_data`."""

    format: str
    """COCO, YOLO, DOTA, LabelMe, Pascal VOC, CVAT, Label Studio or masks."""
    labels: dict[str, str]
    """The mapping of each label of the export, in the syntax of `--map`."""
    pictures: dict[str, int]
    """The number of images in each subdirectory of the output."""
    masks: int
    """The number of masks written."""
    skipped: list[str]
    """The reason for each image that produced no example."""


@dataclass(frozen=True)
class _StagedCrop:
    """A crop in the root of the staging directory, not yet moved to the directory of its label."""

    path: Path
    split: str
    label: Label
    is_condition_explicit: bool
    has_mask: bool
    typed_boxes: tuple[TypedBox, ...]


def import_annotations(
    source: Path,
    output_directory: Path,
    *,
    default_object: str | None,
    mapping_overrides: Mapping[str, str],
    as_objects: bool,
    image_directory: Path | None,
    tile_px: int | None,
    fill_boxes: bool,
    progress: ProgressCallback = no_op_progress,
) -> ImportResult:
    """Import `source`, which is a directory, a zip archive, a JSON or XML file or a data.yaml.

    `default_object` is the object of an image in which none is annotated. `mapping_overrides` and `as_objects` go to
    `resolve_label_mappings`, and `tile_px` and `fill_boxes` to `CropConfig`. `image_directory` holds the images if the
    export does not.
    """
    for path in filter(None, (source, image_directory)):
        if not path.exists():
            raise InputError(
                f"{path} does not exist: give an export's directory, zip archive, JSON or XML file or data.yaml",
                code="import_source_missing",
            )
    with atomic_directory(output_directory) as staging_directory, ExitStack() as stack:
        export_path = source
        if source.is_file() and source.suffix.lower() == ".zip":
            export_path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=staging_directory)))
            extract_archive(source, export_path, source)
        format_name, images, unlabelled_reasons = read_export(export_path, image_directory, progress)
        if not images:
            raise InputError(
                f"{source} holds no labels in COCO, YOLO, DOTA, LabelMe, Pascal VOC, CVAT or Label Studio format, "
                "and no masks named like its images: give the directory that the tool exported",
                code="import_no_labels",
            )
        default_object = to_directory_name(default_object) if default_object else None
        labels = {shape.label for image in images for shape in image.shapes}
        if not labels:
            message = f"{source} has no shapes: the {format_name} labels of all its {len(images)} images are empty"
            if not default_object:
                raise InputError(
                    f"{message}. Export it again, or name the object with --object", code="import_labels_empty"
                )
            log.warning("%s, so none becomes damaged or intact. If they were labelled, export another format", message)
        mappings = resolve_label_mappings(labels, mapping_overrides, default_object, as_objects)
        if not default_object and all(mapping.role != "object" for mapping in mappings.values()):
            object_names = {mapping.object for mapping in mappings.values() if mapping.object}
            if not object_names:
                raise InputError(
                    f"{source} marks damage but not what is damaged: name that, as in --object road",
                    code="import_object_required",
                )
            default_object = object_names.pop() if len(object_names) == 1 else None
        config = CropConfig(mappings, default_object, tile_px, fill_boxes)
        crops, skip_reasons = _stage_images(images, config, staging_directory, progress)
        image_counts, mask_count = _move_to_label_directories(crops, staging_directory)
    skip_reasons += unlabelled_reasons
    for reason in skip_reasons[:_MAX_WARNINGS]:
        log.warning("skipped: %s", reason)
    mapping_texts = {label: str(mapping) for label, mapping in mappings.items()}
    return ImportResult(format_name, mapping_texts, image_counts, mask_count, skip_reasons)


def _stage_images(
    images: list[AnnotatedImage], config: CropConfig, staging_directory: Path, progress: ProgressCallback
) -> tuple[list[_StagedCrop], list[str]]:
    """Write the crops of all `images`. Return them, and the reason for each image that was skipped."""

    def try_stage_image(job: tuple[AnnotatedImage, str]) -> list[_StagedCrop] | tuple[str, str]:
        image, stem = job
        try:
            return _stage_image(image, config, staging_directory, stem)
        except InputError as error:
            return str(error), error.code  # The exception's traceback would retain the decoded image.

    jobs = list(zip(images, _assign_stems(images), strict=True))
    results = list(map_parallel(try_stage_image, jobs, "Importing", progress))
    crops = [crop for result in results if isinstance(result, list) for crop in result]
    failures = [result for result in results if isinstance(result, tuple)]
    if not crops and failures:
        message, code = failures[0]
        raise InputError(message, code=code)
    if not crops:
        raise InputError("no tile lies mostly on an outlined object: omit --tile", code="import_no_tiles")
    return crops, [message for message, _ in failures]


def _assign_stems(images: list[AnnotatedImage]) -> list[str]:
    """Return a safe file stem per image, unique even on a case-insensitive file system. `~` precedes any suffix."""
    stem_counts: Counter[str] = Counter()
    stems = []
    for image in images:
        stem = re.sub(r"[^\w-]+", "_", PureWindowsPath(image.name).stem)[:60] or "picture"
        stem_counts[stem.casefold()] += 1
        occurrence = stem_counts[stem.casefold()]
        stems.append(stem if occurrence == 1 else f"{stem}~{occurrence}")
    return stems


def _stage_image(image: AnnotatedImage, config: CropConfig, staging_directory: Path, stem: str) -> list[_StagedCrop]:
    source_image = SourceImage(image)
    crops = compute_crops(image, source_image.size, config)
    staged_crops = []
    for number, crop in enumerate(crops, 1):
        crop_stem = stem if len(crops) == 1 else f"{stem}~part{number}"
        path = source_image.save_crop(crop.window, staging_directory, crop_stem)
        if crop.mask is not None:
            Image.fromarray(crop.mask).save(get_mask_path(path), compress_level=1)
        label = Label(crop.object, crop.damaged)
        staged_crops.append(
            _StagedCrop(path, image.split, label, crop.is_condition_explicit, crop.mask is not None, crop.typed_boxes)
        )
    return staged_crops


def _move_to_label_directories(crops: list[_StagedCrop], staging_directory: Path) -> tuple[dict[str, int], int]:
    """Move `crops` into the directories of their labels. Return the image count per directory, and the mask count.

    The absence of an annotation can only be interpreted over the whole export. A crop without damage is intact only if
    its class has damaged crops, and its empty mask is retained only if some of that damage was outlined.
    """
    damaged_objects = {crop.label.object for crop in crops if crop.label.damaged}
    segmented_objects = {crop.label.object for crop in crops if crop.label.damaged and crop.has_mask}
    has_splits = len({crop.split for crop in crops}) > 1
    image_counts: Counter[str] = Counter()
    mask_count = 0
    typed_boxes: dict[Path, dict[str, tuple[TypedBox, ...]]] = defaultdict(dict)
    for crop in crops:
        has_condition = crop.is_condition_explicit or crop.label.object in damaged_objects
        label = crop.label if has_condition else Label(crop.label.object)
        subdirectory = f"{crop.split or 'train'}/{label}" if has_splits else str(label)
        (staging_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        path = crop.path.rename(staging_directory / subdirectory / crop.path.name)
        image_counts[subdirectory] += 1
        if any(box.damage_type for box in crop.typed_boxes):
            typed_boxes[path.parent][path.name] = crop.typed_boxes
        if crop.has_mask and label.object in segmented_objects:
            get_mask_path(crop.path).rename(get_mask_path(path))
            mask_count += 1
        elif crop.has_mask:
            get_mask_path(crop.path).unlink()
    for directory, boxes_by_name in typed_boxes.items():
        write_type_file(directory, boxes_by_name)
    return dict(sorted(image_counts.items())), mask_count
