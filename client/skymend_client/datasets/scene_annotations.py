"""Parse `boxes.json` and `clicks.json`, which map the file name of each scene to a list of its annotations."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from skymend_client.datasets.label_files import MAX_SCENE_OBJECTS, read_json_file, validate_object_name
from skymend_client.datasets.label_mapping import LabelMapping, get_default_damaged_object, infer_scene_mapping
from skymend_client.imaging.images import ImageGeometry
from skymend_client.imaging.morphology import get_surface_type
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError

BOXES_NAME = "boxes.json"
CLICKS_NAME = "clicks.json"
IMAGE_DIRECTORY_NAME = "images"
_ROW_FORMS = {BOXES_NAME: "[name, left, top, right, bottom]", CLICKS_NAME: "[name, x, y]"}
_MAX_OVERHANG = 0.05
"""The fraction of the image's side by which a box may extend beyond it. More suggests coordinates of another image."""
_MAX_COORDINATE_PX = 1e9

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Annotation:
    label: Label
    box: Box
    """Left, top, right and bottom in the pixels of the upright image. A click has no extent."""
    is_defect: bool = False
    """Whether it marks damage on the object, as "crack" does, and not the object, as "collapsed roof" does."""
    name: str = ""
    """A defect's label as it was written, which may name its type."""

    @property
    def centre(self) -> tuple[float, float]:
        return (self.box[0] + self.box[2]) / 2, (self.box[1] + self.box[3]) / 2

    @property
    def size(self) -> tuple[float, float]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]

    @property
    def area(self) -> float:
        return self.size[0] * self.size[1]

    def contains_point(self, x: float, y: float) -> bool:
        return self.box[0] <= x <= self.box[2] and self.box[1] <= y <= self.box[3]


def normalize_file_key(name: str) -> str:
    """Return the relative path `name` in a form that is equal on every operating system."""
    return unicodedata.normalize("NFC", name).strip().replace("\\", "/").removeprefix("./").casefold()


def read_annotation_file(path: Path) -> dict[str, list[Annotation]]:
    """Return the annotations in `path`, a file named `BOXES_NAME` or `CLICKS_NAME`, by the image's name in it."""
    document = read_json_file(path)
    if not isinstance(document, dict) or not all(isinstance(rows, list) for rows in document.values()):
        raise InputError(
            f'{path} must map each image to a list, as in {{"x.jpg": [{_ROW_FORMS[path.name]}]}}',
            code="scene_annotations_invalid",
        )
    return {name: _parse_rows(rows, path.name, f"{path}, {name!r:.80}") for name, rows in document.items()}


def clip_annotations(annotations: Sequence[Annotation], geometry: ImageGeometry, location: str) -> list[Annotation]:
    """Return `annotations` clipped to the image of `geometry`. `location` names both files in an error message."""
    width, height = geometry.size
    clipped = []
    for annotation in annotations:
        left, top, right, bottom = annotation.box
        x, y = annotation.centre
        overhang = max(-left / width, -top / height, right / width - 1, bottom / height - 1)
        if overhang > _MAX_OVERHANG or not (0 <= x <= width and 0 <= y <= height):
            coordinates = ", ".join(f"{value:g}" for value in (annotation.box if annotation.area else (x, y)))
            rotation = f" after its EXIF rotation (orientation {geometry.orientation})" * geometry.is_transposed
            raise InputError(
                f"{location}: {annotation.label.object} at [{coordinates}] is outside the image, which is "
                f"{width} x {height} px{rotation}: give pixels from its top left corner",
                code="scene_annotation_outside",
            )
        clipped.append(replace(annotation, box=(max(left, 0), max(top, 0), min(right, width), min(bottom, height))))
    return clipped


def _parse_rows(rows: list[Any], file_name: str, location: str) -> list[Annotation]:
    boxes = [_parse_box(row, file_name, location) for row in rows]
    coordinates = [value for box in boxes for value in box]
    if any(0 < value < 1 for value in coordinates) and max(coordinates) <= 1:
        raise InputError(
            f"{location}: no coordinate exceeds 1, so they appear to be fractions of the image: give pixels",
            code="scene_annotation_normalized",
        )
    mappings = [_infer_mapping(row[0]) for row in rows]
    annotations = [
        Annotation(Label(validate_object_name(mapping.object, location), mapping.damaged), box)
        for mapping, box in zip(mappings, boxes, strict=True)
        if mapping.role == "object"
    ]
    annotations += [
        _create_defect(row[0], mapping, box, annotations, location)
        for row, mapping, box in zip(rows, mappings, boxes, strict=True)
        if mapping.role == "damage"
    ]
    if (object_count := len({annotation.label.object for annotation in annotations})) > MAX_SCENE_OBJECTS:
        raise InputError(
            f"{location}: a scene has at most {MAX_SCENE_OBJECTS} objects, got {object_count}: merge some",
            code="scene_too_many_objects",
        )
    return annotations


_infer_mapping = lru_cache(1024)(infer_scene_mapping)


def _parse_box(row: Any, file_name: str, location: str) -> Box:
    is_box = file_name == BOXES_NAME
    if not (
        isinstance(row, list)
        and len(row) == (5 if is_box else 3)
        and isinstance(row[0], str)
        and all(type(value) in (int, float) and abs(value) < _MAX_COORDINATE_PX for value in row[1:])
    ):
        raise InputError(
            f"{location}: expected {_ROW_FORMS[file_name]} with numbers in pixels, got {json.dumps(row):.80}",
            code="scene_annotation_invalid",
        )
    left, top, right, bottom = map(float, row[1:] if is_box else row[1:] * 2)
    if is_box and (left >= right or top >= bottom):
        raise InputError(
            f"{location}: a box needs left < right and top < bottom, got {json.dumps(row):.80}: "
            "give its corners, not its width and height",
            code="scene_box_empty",
        )
    return left, top, right, bottom


def _create_defect(
    name: str, mapping: LabelMapping, box: Box, object_annotations: Sequence[Annotation], location: str
) -> Annotation:
    """Return damage of the smallest object box around `box` that `name` allows, or else of the default for `name`."""
    centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    enclosing = [
        annotation
        for annotation in object_annotations
        if annotation.contains_point(*centre) and mapping.object in (None, get_surface_type(annotation.label.object))
    ]
    if enclosing:
        return Annotation(Label(min(enclosing, key=lambda other: other.area).label.object, True), box, True, name)
    if object_name := mapping.object or get_default_damaged_object(name):
        return Annotation(Label(object_name, True), box, True, name)
    raise InputError(
        f"{location}: {name!r:.60} names damage but not its object: write it as in 'roof damage', or box the object",
        code="scene_damage_without_object",
    )
