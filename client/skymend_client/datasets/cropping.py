"""Compute the labelled crops of an annotated image: the whole image, tiles, or one crop per annotated object."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import shapely

from skymend_client.datasets.annotations import AnnotatedImage, Shape
from skymend_client.datasets.damage_types import TypedBox, normalize_damage_type
from skymend_client.datasets.label_mapping import LabelMapping
from skymend_client.datasets.run_length import Window
from skymend_common.utils.errors import InputError

MIN_CROP_PX = 16
_MIN_TILE_OBJECT_FRACTION = 0.5

_RASTERIZE_LOCK = threading.Lock()
"""rasterio suppresses one of its own warnings in a way that is not thread-safe."""


@dataclass(frozen=True)
class CropConfig:
    label_mappings: Mapping[str, LabelMapping]
    default_object: str | None
    """The object of an image in which no object is annotated."""
    tile_px: int | None = None
    fill_boxes: bool = False
    """Whether a bounding box of damage is rasterised into the mask."""


@dataclass(frozen=True)
class Crop:
    object: str
    damaged: bool
    is_condition_explicit: bool
    """Whether `damaged` comes from a label, rather than from the absence of one."""
    window: Window
    mask: np.ndarray | None
    typed_boxes: tuple[TypedBox, ...] = ()
    """The damage in it, in its own pixels."""


def compute_crops(annotated_image: AnnotatedImage, size: tuple[int, int], config: CropConfig) -> list[Crop]:
    """Return the crops of an image whose width and height are `size`. Raises InputError if it has no usable object."""
    shapes = annotated_image.shapes
    if annotated_image.is_normalized:
        shapes = tuple(
            Shape(shape.label, tuple(shapely.transform(shape.geometries, lambda xy: xy * size)), shape.is_outline)
            for shape in shapes
        )
    mappings = config.label_mappings
    damage_shapes = [shape for shape in shapes if mappings[shape.label].role == "damage" and shape.geometries]
    object_shapes = [shape for shape in shapes if mappings[shape.label].role == "object" and shape.geometries]
    regions: list[tuple[LabelMapping, Shape | None, Window]] = [
        (mappings[shape.label], shape, window)
        for shape in object_shapes
        if (window := _compute_window(shape, size)) is not None
    ]
    if not object_shapes:
        object_names = {mappings[shape.label].object for shape in damage_shapes} - {None} or {config.default_object}
        if len(object_names) > 1 or None in object_names:
            raise InputError(
                f"{annotated_image.name} has no outlined object, and its labels name no single object: add --object",
                code="import_image_no_object",
            )
        regions = [(LabelMapping("object", object_names.pop()), None, (0, 0, *size))]
    if not regions:
        raise InputError(
            f"{annotated_image.name} has only objects under {MIN_CROP_PX} px or outside the image",
            code="import_objects_too_small",
        )

    crops = []
    for mapping, object_shape, region_window in regions:
        object_damage = [shape for shape in damage_shapes if mappings[shape.label].object in (None, mapping.object)]
        outlines = [shape for shape in object_damage if shape.is_outline or config.fill_boxes]
        boxes = [shape for shape in object_damage if not (shape.is_outline or config.fill_boxes)]
        # An object that is labelled damaged is not tiled, because the location of its damage is unknown.
        for window in _split_window(region_window, None if mapping.damaged else config.tile_px):
            object_mask = _draw_shapes([object_shape] if object_shape else None, window)
            if window != region_window and object_mask.mean() < _MIN_TILE_OBJECT_FRACTION:
                continue
            damage_mask = _draw_shapes(outlines, window) & object_mask
            has_box = (_draw_shapes(boxes, window, all_touched=True) & object_mask).any()
            has_damage = bool(has_box or damage_mask.any())
            assert mapping.object
            crops.append(
                Crop(
                    mapping.object,
                    damaged=has_damage or bool(mapping.damaged),
                    is_condition_explicit=has_damage or mapping.damaged is not None,
                    window=window,
                    mask=None if has_box or (mapping.damaged and not has_damage) else damage_mask,
                    typed_boxes=tuple(_list_typed_boxes(object_damage, window)) if has_damage else (),
                )
            )
    return crops


def _list_typed_boxes(shapes: Sequence[Shape], window: Window) -> Iterator[TypedBox]:
    """Yield the type and the bounding box of each of `shapes` that touches `window`, relative to its corner."""
    corner = window[:2] * 2
    for shape in shapes:
        if shapely.intersects(shapely.envelope(shape.geometries), shapely.box(*window)).any():
            bounds = np.clip(shapely.total_bounds(shape.geometries), corner, window[2:] * 2) - corner
            left, top, right, bottom = map(round, bounds.tolist())
            yield TypedBox(normalize_damage_type(shape.label), (left, top, right, bottom))


def _compute_window(shape: Shape, size: tuple[int, int]) -> Window | None:
    """Return the bounding box of `shape`, clipped to `size`, or None if a side is under `MIN_CROP_PX`."""
    bounds = np.clip(shapely.total_bounds(shape.geometries), 0, size * 2)
    left, top, right, bottom = map(round, bounds.tolist())
    return (left, top, right, bottom) if min(right - left, bottom - top) >= MIN_CROP_PX else None


def _split_window(window: Window, tile_px: int | None) -> Iterator[Window]:
    """Partition `window` into equal tiles whose sides are as close to `tile_px` as possible. None gives one tile."""
    left, top, right, bottom = window
    rows, columns = (
        pairwise(map(round, np.linspace(low, high, max(1, round((high - low) / (tile_px or math.inf))) + 1).tolist()))
        for low, high in ((top, bottom), (left, right))
    )
    return ((x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(rows, columns))


def _draw_shapes(shapes: Sequence[Shape] | None, window: Window, all_touched: bool = False) -> np.ndarray:
    """Return the boolean mask of the pixels of `window` whose centres `shapes` cover. None covers every pixel.

    With `all_touched`, any overlap with a pixel counts.
    """
    left, top, right, bottom = window
    vector_shapes = [shape for shape in shapes or () if not shape.rle_mask]
    geometries = np.array([geometry for shape in vector_shapes for geometry in shape.geometries], object)
    if len(geometries):
        geometries = geometries[shapely.intersects(shapely.envelope(geometries), shapely.box(*window))]
    if len(geometries):
        mask = _rasterize_geometries(geometries, window, all_touched)
    else:
        mask = np.full((bottom - top, right - left), shapes is None)
    for shape in shapes or ():
        if shape.rle_mask:
            shape.rle_mask.draw_window(mask, window)
    return mask


def _rasterize_geometries(geometries: np.ndarray, window: Window, all_touched: bool) -> np.ndarray:
    from rasterio import Affine, features

    left, top, right, bottom = window
    transform = Affine.translation(left, top)
    with _RASTERIZE_LOCK:
        return features.rasterize(
            geometries, (bottom - top, right - left), transform=transform, all_touched=all_touched, dtype=np.uint8
        ).view(bool)
