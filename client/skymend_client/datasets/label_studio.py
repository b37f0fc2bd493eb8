"""Read Label Studio's own JSON and JSON-MIN. Its coordinates are percentages of the image's sides."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely

from skymend_client.datasets.annotations import (
    LINE_WIDTH_PX,
    MAX_COORDINATE_PX,
    AnnotatedImage,
    ImageResolver,
    Shape,
    build_box,
    build_ellipse,
    build_polygon,
)
from skymend_client.datasets.run_length import RunLengthMask
from skymend_client.imaging.file_names import IMAGE_SUFFIXES
from skymend_client.imaging.images import MAX_IMAGE_PIXELS
from skymend_client.imaging.metadata import read_header
from skymend_common.utils.errors import InputError

_LABEL_KEYS = "rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels", "choices"
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_Region = dict[str, Any]


def is_label_studio(content: object) -> bool:
    task = content[0] if isinstance(content, list) and content else content
    return isinstance(task, dict) and ({"data", "annotations"} <= task.keys() or "annotation_id" in task)


def read_label_studio(path: Path, content: Any, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Parse `content`, the decoded JSON of `path`. A task without a submitted annotation is left out."""
    images = {}
    for index, task in enumerate(content if isinstance(content, list) else [content]):
        try:
            if (regions := _list_regions(task)) is None:
                continue
            name = _find_image_name(task.get("data", task))
            # Label Studio prefixes the name of an uploaded file.
            names = name, _UPLOAD_PREFIX.sub("", PureWindowsPath(name).name)
            image_path = next(filter(None, (resolver.resolve_path(item, path.parent, split) for item in names)), None)
            sizes = [
                (int(item["original_width"]), int(item["original_height"]))
                for item in regions
                if item.get("original_width")
            ]
            header = read_header(image_path) if image_path and not sizes else None
            size = sizes[0] if sizes else header.upright_size if header else None
            shapes = tuple(shape for region in regions for shape in _parse_shapes(region, size)) if size else ()
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise InputError(
                f"{path}: task {index + 1} is not valid for Label Studio ({error}); correct it or export it again",
                code="label_studio_annotation_invalid",
            ) from error
        # JSON-MIN has one entry per annotation, of which the last is used.
        images[name] = AnnotatedImage(image_path.name if image_path else name, image_path, shapes, size, split=split)
    return list(images.values())


def _find_image_name(data: dict[str, Any]) -> str:
    """The key of the image is the project's choice. Its value is a path or a URL, which is never fetched."""
    for value in data.values():
        name = unquote(re.sub(r".*\?d=", "", str(value)).partition("?")[0])
        if PureWindowsPath(name).suffix.lower() in IMAGE_SUFFIXES:
            return name.lstrip("/")
    raise ValueError("its data names no image file")


def _list_regions(task: dict[str, Any]) -> list[_Region] | None:
    """Return the regions of the ground truth or else the last annotation of `task`, or None if it has none."""
    if "data" not in task:
        if not task.get("annotation_id"):
            return None
        regions = [
            item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)
        ]
        return [*regions, {"choices": [task["choice"]]}] if isinstance(task.get("choice"), str) else regions
    annotations = [item for item in task.get("annotations") or () if not item.get("was_cancelled")]
    if not annotations:
        return None
    annotation = max(reversed(annotations), key=lambda item: bool(item.get("ground_truth")))
    # A region's shape, its labels and its choices may be separate results with one id.
    regions_by_id: dict[object, _Region] = {}
    for index, result in enumerate(annotation["result"]):
        regions_by_id.setdefault(result.get("id", index), {}).update(result | result.get("value", {}))
    return list(regions_by_id.values())


def _parse_shapes(region: _Region, size: tuple[int, int]) -> list[Shape]:
    def to_pixels(*percentages: Any) -> np.ndarray:
        points = np.array(percentages, float) * size / 100
        if not (abs(points) <= MAX_COORDINATE_PX).all():
            raise ValueError(f"coordinates must be percentages, got {percentages!r:.60}")
        return points

    labels = list(map(str, next((region[key] for key in _LABEL_KEYS if region.get(key)), ())))
    rotation_deg = float(region.get("rotation") or 0)
    if "rle" in region:
        mask = RunLengthMask.from_bitmap(_decode_brush(region["rle"], size), 0, 0)
        return [Shape.from_rle_mask(label, mask) for label in labels or ["damage"]]
    if "points" in region:
        geometry = build_polygon(to_pixels(*region["points"]))
    elif "radiusX" in region:
        centre, radii = to_pixels((region["x"], region["y"]), (region["radiusX"], region["radiusY"]))
        geometry = build_ellipse(centre, radii, rotation_deg)
    elif "height" in region:
        corner, sides = to_pixels((region["x"], region["y"]), (region["width"], region["height"]))
        geometry = build_box([*corner, *corner + sides], rotation_deg, origin=tuple(corner))
    elif "x" in region:
        geometry = shapely.Point(to_pixels((region["x"], region["y"]))[0]).buffer(LINE_WIDTH_PX / 2)
    else:
        return [Shape.from_image_label(label) for label in labels]
    return [Shape(label, (geometry,), "points" in region or "radiusX" in region) for label in labels or ["damage"]]


def _decode_brush(rle: list[int], size: tuple[int, int]) -> np.ndarray:
    """Decode a brush stroke to bool [h, w]. It is a stream of bits with repeated and literal runs of RGBA values."""
    bits = "".join(f"{byte:08b}" for byte in bytes(rle))
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    value_count = read_bits(32)
    if value_count != 4 * size[0] * size[1] or value_count > 4 * MAX_IMAGE_PIXELS:
        raise ValueError(f"a brush stroke does not fill an image of {size[0]} x {size[1]} px")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    is_set = np.zeros(value_count, bool)
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        stop = start + read_bits(length_bits[read_bits(2)]) + 1
        is_set[start:stop] = [read_bits(value_bits) > 127 for _ in range(1 if is_repeated else stop - start)]
        start = stop
    return is_set.reshape(size[1], size[0], 4)[..., 3]
