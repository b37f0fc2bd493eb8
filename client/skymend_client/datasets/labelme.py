"""Read a LabelMe export, which has one JSON file per image."""

import base64
import math
from pathlib import Path, PureWindowsPath

import numpy as np
import shapely
from pydantic import BaseModel, Field

from skymend_client.datasets.annotations import (
    LINE_WIDTH_PX,
    AnnotatedImage,
    Coordinate,
    ImageResolver,
    Shape,
    append_condition,
    build_polygon,
    open_embedded_image,
    validate_schema,
)
from skymend_client.datasets.run_length import RunLengthMask
from skymend_common.utils.errors import InputError


class _Shape(BaseModel):
    label: str
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1)
    shape_type: str | None = None
    mask: str | None = None
    flags: object = None


class _Document(BaseModel):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    image_path: str = Field(alias="imagePath")
    image_data: str | None = Field(None, alias="imageData")
    width: int | None = Field(None, alias="imageWidth")
    height: int | None = Field(None, alias="imageHeight")


def is_labelme(content: object) -> bool:
    return isinstance(content, dict) and "shapes" in content and "imagePath" in content


def read_labelme(path: Path, content: object, resolver: ImageResolver, split: str) -> list[AnnotatedImage]:
    """Parse `content`, the decoded JSON of `path`. An image-level flag becomes a box that covers the image."""
    document = validate_schema(_Document, content, path)
    flags = [Shape.from_image_label(label) for label, is_set in (document.flags or {}).items() if is_set]
    try:
        shapes = (*map(_parse_shape, document.shapes), *flags)
        # After both files are renamed, imagePath is stale and may name another image, so the sibling has priority.
        sibling_path = path.with_suffix(PureWindowsPath(document.image_path).suffix)
        has_sibling = sibling_path.is_file() and sibling_path != path
        image_path = sibling_path if has_sibling else resolver.resolve_path(document.image_path, path.parent, split)
        source = image_path or (base64.b64decode(document.image_data) if document.image_data else None)
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: {error}; correct it in LabelMe", code="labelme_annotation_invalid") from error
    size = (document.width, document.height) if document.width and document.height else None
    name = image_path.name if image_path else document.image_path
    return [AnnotatedImage(name, source, shapes, size=size, split=split)]


def _parse_shape(shape: _Shape) -> Shape:
    label = append_condition(shape.label, shape.flags)
    points = shape.points
    match shape.shape_type or "polygon", len(points):
        case "polygon", _:
            return Shape(label, (build_polygon(points),))
        case "line" | "linestrip", point_count if point_count > 1:
            return Shape(label, (shapely.LineString(points).buffer(LINE_WIDTH_PX / 2),))
        case "circle", 2:
            return Shape(label, (shapely.Point(points[0]).buffer(math.dist(*points)),))
        case "mask", _ if shape.mask:
            bitmap = np.asarray(open_embedded_image(base64.b64decode(shape.mask)).convert("L")) > 0
            return Shape.from_rle_mask(label, RunLengthMask.from_bitmap(bitmap, *map(int, points[0])))
        case "rectangle" | "oriented_rectangle" | "rotation", point_count:
            corners = shapely.MultiPoint(points)
            return Shape(label, (corners.envelope if point_count == 2 else corners.convex_hull,), is_outline=False)
        case "point" | "points", _:
            return Shape(label, (shapely.MultiPoint(points).buffer(LINE_WIDTH_PX / 2),), is_outline=False)
    raise ValueError(f"{shape.label!r} is a {shape.shape_type!r} of {len(points)} points, which cannot be rasterised")
