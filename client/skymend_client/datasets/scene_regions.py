"""Cut a scene into labelled regions, which count as its images wherever training needs one label per image."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from skymend_client.datasets.scene_annotations import Annotation
from skymend_client.imaging.images import Region
from skymend_client.imaging.morphology import get_surface_type
from skymend_common.model.labels import Label

GRID_REGION_COUNT = 20
MIN_REGIONS_PER_OBJECT = 5
"""With this many, two scenes reach the sample count at which a fleet releases a label."""
_MIN_REGION_PX = 32
_SEARCH_SIDE_PX = 256
"""The longer side of the reduced mask on which the interior of an object is searched."""
_MAX_INTACT_DISTANCE = 0.8
"""From the centre of an intact region to the convex hull of the defects, in sides. Farther ground may be any object."""
_LATTICE_STEPS_PER_SIDE = 4


class LabelledRegion(NamedTuple):
    region: Region
    label: Label


def cut_mask_regions(indices: np.ndarray, objects: Sequence[str]) -> list[LabelledRegion]:
    """Return each labelled region of a grid over `indices` [h, w], with its main object.

    An object that is the main one of few regions gets additional, smaller ones, which are centred on it.
    """
    height, width = indices.shape
    side_px = get_grid_side((width, height))
    column_edges, row_edges = (
        np.linspace(0, length, max(1, round(length / side_px)) + 1).round().astype(int).tolist()
        for length in (width, height)
    )
    regions = []
    total_counts = np.zeros(len(objects), np.int64)
    for (top, bottom), (left, right) in product(pairwise(row_edges), pairwise(column_edges)):
        pixel_counts = np.bincount(indices[top:bottom, left:right].ravel(), minlength=len(objects) + 1)[1:]
        total_counts += pixel_counts
        if pixel_counts.any():
            regions.append(LabelledRegion((left, top, right, bottom), Label(objects[int(pixel_counts.argmax())])))
    region_counts = Counter(label.object for _, label in regions)
    for index in np.flatnonzero(total_counts).tolist():
        if (missing_count := MIN_REGIONS_PER_OBJECT - region_counts[objects[index]]) > 0:
            interior_regions = _find_interior_regions(indices == index + 1, side_px, missing_count)
            regions += [LabelledRegion(region, Label(objects[index])) for region in interior_regions]
    return list(dict.fromkeys(regions))


def cut_click_regions(clicks: Sequence[Annotation], size: tuple[int, int]) -> list[LabelledRegion]:
    """Return a region around the first click of each label in each grid region of an image of `size`."""
    side_px = get_grid_side(size)
    regions: dict[tuple, LabelledRegion] = {}
    for click in clicks:
        x, y = click.centre
        region = LabelledRegion(centre_square(x, y, side_px / 2, size), click.label)
        regions.setdefault((x // side_px, y // side_px, click.label), region)
    return list(dict.fromkeys(regions.values()))


def cut_box_regions(boxes: Sequence[Annotation], size: tuple[int, int]) -> list[LabelledRegion]:
    """Return a region around each of `boxes`, and up to one intact region for each defect, in an image of `size`."""
    grid_side_px = get_grid_side(size)
    regions = []
    defects_by_object = defaultdict(list)
    for box in boxes:
        if box.is_defect:
            defects_by_object[box.label.object].append(box)
        else:  # A square around all of an elongated box would mostly show other objects.
            side_px = min(max(box.size), 2 * min(box.size))
            regions.append(LabelledRegion(centre_square(*box.centre, side_px, size), box.label))
    for name, defects in defects_by_object.items():
        # Both conditions get one side, so that the scale does not reveal the condition.
        side_px = min(max(2 * statistics.median(max(box.size) for box in defects), grid_side_px / 2), grid_side_px)
        regions += [LabelledRegion(centre_square(*box.centre, side_px, size), box.label) for box in defects]
        intact_regions = _find_intact_regions(defects, boxes, side_px, size)
        regions += [LabelledRegion(region, Label(name, False)) for region in intact_regions]
    return list(dict.fromkeys(regions))


def get_grid_side(size: tuple[int, int]) -> float:
    """Return the side in pixels of a grid region of an image of `size` (width, height)."""
    return max(math.sqrt(size[0] * size[1] / GRID_REGION_COUNT), _MIN_REGION_PX)


def centre_square(x: float, y: float, side_px: float, size: tuple[int, int]) -> Region:
    """Return the square of `side_px` around (`x`, `y`), moved and shrunk as needed to fit an image of `size`."""
    side = min(max(round(side_px), _MIN_REGION_PX), *size)
    left, top = (
        min(max(round(centre - side / 2), 0), length - side) for centre, length in zip((x, y), size, strict=True)
    )
    return left, top, left + side, top + side


def _find_interior_regions(mask: np.ndarray, max_side_px: float, max_count: int) -> list[Region]:
    """Return 1 to `max_count` squares around the points of `mask` that are farthest from its edge and each other."""
    size = mask.shape[1], mask.shape[0]
    step = math.ceil(max(size) / _SEARCH_SIDE_PX)
    first_row, first_column = divmod(int(mask.argmax()), size[0])
    row_offset, column_offset = first_row % step, first_column % step  # The sample then includes a pixel of `mask`.
    padded_mask = np.pad(mask[row_offset::step, column_offset::step], 1).astype(np.uint8)
    distances = cv2.distanceTransform(padded_mask, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]
    regions: list[Region] = []
    while len(regions) < max_count and distances.any():
        row, column = divmod(int(distances.argmax()), distances.shape[1])
        side_px = min(max(2.5 * step * float(distances[row, column]), max_side_px / 4), max_side_px)
        x, y = column * step + column_offset + 0.5, row * step + row_offset + 0.5
        regions.append(centre_square(x, y, side_px, size))
        radius = math.ceil(side_px / step / 2)
        distances[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1] = 0
    return regions


def _find_intact_regions(
    defects: Sequence[Annotation], boxes: Sequence[Annotation], side_px: float, size: tuple[int, int]
) -> list[Region]:
    """Return disjoint squares between or beside `defects`, which belong to one object, that touch no other box.

    Where the object has boxes of its own, the squares are inside them. Otherwise only a road or a lawn is assumed to
    continue between its defects.
    """
    name = defects[0].label.object
    own_boxes = [box for box in boxes if box.label.object == name and not box.is_defect]
    if not own_boxes and get_surface_type(name) not in ("road", "lawn"):
        return []
    side = centre_square(0, 0, side_px, size)[2]
    lefts, tops = (np.linspace(0, length - side, 1 + _LATTICE_STEPS_PER_SIDE * length // side) for length in size)
    corners = np.array(list(product(lefts, tops))).round()

    def find_overlaps(box: Sequence[float]) -> np.ndarray:
        return ((corners < box[2:]) & (corners + side > box[:2])).all(axis=1)

    is_free = np.full(len(corners), not own_boxes)
    for box in own_boxes:
        is_free |= ((corners >= box.box[:2]) & (corners + side <= box.box[2:])).all(axis=1)
    for box in boxes:
        if box.is_defect or box.label.object != name:
            is_free &= ~find_overlaps(box.box)
    hull = cv2.convexHull(np.array([xy for box in defects for xy in product(box.box[::2], box.box[1::2])], np.float32))
    distances = np.array([-cv2.pointPolygonTest(hull, centre, True) for centre in (corners + side / 2).tolist()])
    is_free &= distances <= _MAX_INTACT_DISTANCE * side
    regions: list[Region] = []
    while len(regions) < len(defects) and is_free.any():
        left, top = map(int, corners[np.where(is_free, distances, np.inf).argmin()])
        regions.append((left, top, left + side, top + side))
        is_free &= ~find_overlaps(regions[-1])
    return regions
