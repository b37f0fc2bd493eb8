"""Detect the format of an export, and parse it into annotated images."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from skymend_client.datasets import coco, cvat, label_studio, labelme, voc
from skymend_client.datasets.annotations import AnnotatedImage, ImageResolver, infer_split, read_json
from skymend_client.datasets.mask_pairs import is_paired_mask, read_mask_pairs
from skymend_client.datasets.xml_files import read_annotation_xml
from skymend_client.datasets.yolo import read_yolo
from skymend_client.imaging.images import is_mask, walk_images
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MISSING_LABEL_REASONS = {
    "LabelMe": "has no LabelMe file: if it shows no damage, save an empty one",
    "Pascal VOC": "has no Pascal VOC file: if it shows no damage, save one without objects",
    "Label Studio": "has no submitted annotation in Label Studio",
    "masks": "has no mask: if it shows no damage, save a black one",
}
"""These formats omit an image that nobody has examined."""
_ImagesByFormat = dict[str, list[AnnotatedImage]]


def read_export(
    source: Path, image_directory: Path | None, progress: ProgressCallback
) -> tuple[str, list[AnnotatedImage], list[str]]:
    """Return the format's name, the annotated images, and a skip reason for each image without a label file."""
    source = source.resolve()
    image_directory = image_directory and image_directory.resolve()
    directory = source if source.is_dir() else source.parent
    export_root = directory.parent if directory.name.lower() in ("annotations", "ann", "labels") else directory
    resolver = ImageResolver(image_directory or export_root)
    is_label_file = source.is_file() and source.suffix.lower() in (".json", ".xml")
    images_by_format = _read_json_files(source, directory, resolver)
    if not (images_by_format or is_label_file) and (images := read_yolo(directory, image_directory)):
        images_by_format = {"YOLO" if all(image.is_normalized for image in images) else "DOTA": images}
    images_by_format = images_by_format or _read_xml_files(source, directory, resolver)
    if len(images_by_format) > 1:
        raise InputError(
            f"{source} holds both {' and '.join(sorted(images_by_format))} files: give only one format's",
            code="import_mixed_formats",
        )
    format_name, images = images_by_format.popitem() if images_by_format else ("masks", [])
    path_counts = Counter(image.source for image in images if isinstance(image.source, Path))
    if duplicates := [path for path, count in path_counts.items() if count > 1]:
        raise InputError(
            f"{duplicates[0]} is labelled twice in {source}: give one annotation file, or remove the copy",
            code="import_image_labelled_twice",
        )
    if format_name in ("masks", "Pascal VOC") and not is_label_file:
        images = _merge_masks(images, read_mask_pairs(directory, image_directory, progress))
        splits = voc.read_image_sets(directory)
        images = [replace(image, split=image.split or splits.get(Path(image.name).stem, "")) for image in images]
    if format_name not in _MISSING_LABEL_REASONS or not source.is_dir():
        return format_name, images, []
    labelled_paths = {image.source for image in images}
    unlabelled_paths = [path for path in walk_images(resolver.root) if path not in labelled_paths and not is_mask(path)]
    reason = _MISSING_LABEL_REASONS[format_name]
    return (
        format_name,
        images,
        [f"{path.name} {reason}" for path in unlabelled_paths if not is_paired_mask(path, resolver.root)],
    )


def _list_files(source: Path, suffix: str) -> list[Path]:
    """Return the files with `suffix` among `source` or below it, without hidden ones."""
    if not source.is_dir():
        return [source] if source.suffix.lower() == suffix else []
    paths = (path for path in source.rglob("*") if path.suffix.lower() == suffix and path.is_file())
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(source).parts))


def _read_json_files(source: Path, directory: Path, resolver: ImageResolver) -> _ImagesByFormat:
    images_by_format: _ImagesByFormat = defaultdict(list)
    for path in _list_files(source, ".json"):
        relative_path = path.relative_to(directory)
        directory_split = infer_split(relative_path.parent)
        content = read_json(path)
        if coco.is_coco(content):
            images_by_format["COCO"] += coco.read_coco(path, content, resolver, infer_split(relative_path))
        elif labelme.is_labelme(content):
            images_by_format["LabelMe"] += labelme.read_labelme(path, content, resolver, directory_split)
        elif label_studio.is_label_studio(content):
            images_by_format["Label Studio"] += label_studio.read_label_studio(
                path, content, resolver, infer_split(relative_path)
            )
    return images_by_format


def _read_xml_files(source: Path, directory: Path, resolver: ImageResolver) -> _ImagesByFormat:
    images_by_format: _ImagesByFormat = defaultdict(list)
    for path in _list_files(source, ".xml"):
        relative_path = path.relative_to(directory)
        if (root := read_annotation_xml(path)) is None:
            continue
        if root.tag == "annotation":
            images_by_format["Pascal VOC"] += voc.read_voc(path, root, resolver, infer_split(relative_path.parent))
        else:
            images_by_format["CVAT"] += cvat.read_cvat(path, root, resolver, infer_split(relative_path))
    return images_by_format


def _merge_masks(images: list[AnnotatedImage], masked_images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Add the shapes of `masked_images` to `images`. Where both have a label, its boxes give way to its mask."""
    masked_by_source = {image.source: image for image in masked_images}
    merged = []
    for image in images:
        mask_shapes = masked.shapes if (masked := masked_by_source.pop(image.source, None)) else ()
        mask_labels = {shape.label for shape in mask_shapes}
        shapes = (*mask_shapes, *(shape for shape in image.shapes if shape.label not in mask_labels))
        merged.append(replace(image, shapes=shapes))
    return [*merged, *masked_by_source.values()]
