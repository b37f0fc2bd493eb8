"""Read a COCO export: polygons, run-length encoded masks and bounding boxes."""

import math
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from skymend_client.datasets.annotations import (
    AnnotatedImage,
    Coordinate,
    ImageResolver,
    Shape,
    append_condition,
    build_box,
    build_polygon,
    validate_schema,
)
from skymend_client.datasets.run_length import RunLengthMask
from skymend_common.utils.errors import InputError


class _Rle(BaseModel):
    size: tuple[NonNegativeInt, NonNegativeInt]
    counts: list[int] | str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    segmentation: list[list[Coordinate]] | list[Coordinate] | _Rle | None = None
    bbox: list[Coordinate] | None = None
    attributes: object = None


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(BaseModel):
    id: int | str
    name: str


class _Export(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def is_coco(content: object) -> bool:
    """Return whether `content` is annotated COCO. A file without annotations, such as a test split, has no labels."""
    return isinstance(content, dict) and "images" in content and bool(content.get("annotations"))


def read_coco(path: Path, content: object, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Parse `content`, the decoded JSON of `path`."""
    export = validate_schema(_Export, content, path)
    category_names = {str(category.id): category.name for category in export.categories}
    images_by_id = {str(image.id): image for image in export.images}
    if len(images_by_id) < len(export.images):
        raise InputError(
            f"{path}: two images have the same id, so their annotations are ambiguous; renumber them",
            code="coco_duplicate_image_id",
        )
    shapes_by_image_id = defaultdict(list)
    for index, annotation in enumerate(export.annotations):
        category_id = str(annotation.category_id)
        image_id = str(annotation.image_id)
        try:
            if category_id not in category_names:
                raise ValueError(f"category {category_id} is not listed")
            if image_id not in images_by_id:
                raise ValueError(f"image {image_id} is not listed")
            label = append_condition(category_names[category_id], annotation.attributes)
            shapes_by_image_id[image_id].append(_parse_shape(annotation, label, images_by_id[image_id]))
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{path}: annotations.{index}: {error}; correct it or export it again", code="coco_annotation_invalid"
            ) from error
    return [
        AnnotatedImage(
            image.file_name,
            resolver.resolve_path(image.file_name, path.parent, split),
            tuple(shapes_by_image_id[str(image.id)]),
            size=(image.width, image.height) if image.width and image.height else None,
            split=split,
        )
        for image in export.images
    ]


def _parse_shape(annotation: _Annotation, label: str, image: _Image) -> Shape:
    segmentation = annotation.segmentation
    if isinstance(segmentation, _Rle):
        if image.width and image.height and segmentation.size != (image.height, image.width):
            rows, columns = segmentation.size
            raise ValueError(f"its mask is {columns} x {rows} px, and its image {image.width} x {image.height}")
        return Shape.from_rle_mask(label, RunLengthMask.from_coco(segmentation.counts, *segmentation.size))
    if segmentation and any(segmentation):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return Shape(label, tuple(build_polygon(ring) for ring in rings if ring))
    if not annotation.bbox or len(annotation.bbox) != 4:
        raise ValueError("it has neither a segmentation nor a bbox of four numbers")
    left, top, width, height = annotation.bbox
    # CVAT exports a rotated box as it was before its rotation.
    rotation_deg = (
        float(str(annotation.attributes.get("rotation") or 0)) if isinstance(annotation.attributes, dict) else 0
    )
    if not math.isfinite(rotation_deg):
        raise ValueError(f"its rotation must be in degrees, got {rotation_deg}")
    return Shape(label, (build_box((left, top, left + width, top + height), rotation_deg),), is_outline=False)
