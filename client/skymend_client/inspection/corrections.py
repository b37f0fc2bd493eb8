"""Build defects from masks that were painted in review. A result takes effect only when `save_review` logs it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from skymend_client.geometry import homography
from skymend_client.imaging.crops import Box, compute_crop_box, compute_max_tile_fraction, encode_jpeg, encode_mask
from skymend_client.imaging.grades import compute_grade
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inspection.results.record import Defect, ImageRecord
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

MAX_COMPONENT_COUNT = 200
_MAX_HIDDEN_FRACTION = 0.02
"""Of an outline's area outside its thumbnail. With more, the editor gets a larger image."""
_MAX_CANVAS_SIDE_PX = 1600
_MAX_CANVAS_VIEW_COUNT = 3
_MAX_GAP_TILE_FRACTION = 0.25
_MAX_GAP_IMAGE_FRACTION = 0.1
"""Painted spots that are farther apart than either fraction are separate defects."""


@dataclass(frozen=True)
class EditingImage:
    """An image that shows a whole defect, and the path of its mask on that image."""

    image: ImageRecord
    mask_path: str


def prepare_editing_image(directory: Path, defect: Defect, views: Sequence[ImageRecord]) -> EditingImage:
    """Return the thumbnail of `defect`, extended with the overview frames `views` if its outline is larger.

    An inspection of release 0.2.0 fused outlines from several frames, so they may extend beyond the thumbnail.
    """
    thumbnail = defect.picture
    hidden_outline = defect.outline.difference(compute_footprint(thumbnail))
    if not defect.outlined or hidden_outline.area <= _MAX_HIDDEN_FRACTION * defect.outline.area:
        return EditingImage(thumbnail, defect.mask)
    to_plane = np.reshape(thumbnail.to_plane, (3, 3))
    points = homography.transform_points(np.linalg.inv(to_plane), shapely.get_coordinates(hidden_outline))
    margin_px = 0.05 * max(thumbnail.size)
    start = np.floor(np.minimum(points.min(axis=0) - margin_px, 0))
    extent = np.maximum(points.max(axis=0) + margin_px, thumbnail.size) - start
    scale = min(1, _MAX_CANVAS_SIDE_PX / extent.max())
    width, height = np.ceil(extent * scale).astype(int).tolist()
    to_canvas = homography.make_scaling(scale, scale) @ homography.make_translation(*-start)
    canvas = thumbnail.model_copy(
        update={
            "size": (width, height),
            "to_plane": tuple((to_plane @ np.linalg.inv(to_canvas)).ravel().tolist()),
            "box_px": _get_frame_box(thumbnail, (*start, *(start + extent))),
            "tile_px": thumbnail.tile_px * scale,
        }
    )
    overlapping_views = sorted(
        (view for view in views if view.located == defect.located and (directory / view.path).is_file()),
        key=lambda view: compute_footprint(view).intersection(hidden_outline).area,
    )
    pixels = np.zeros((height, width, 3), np.uint8)
    for image in (*overlapping_views[-_MAX_CANVAS_VIEW_COUNT:], thumbnail):
        is_covered = warp_mask(np.ones(image.size[::-1], bool), image, canvas)
        warped = homography.warp_image(read_image(directory / image.path), _get_transform(image, canvas), canvas.size)
        pixels[is_covered] = warped[is_covered]
    mask = warp_mask(read_mask(directory / defect.mask), thumbnail, canvas) | draw_outline(hidden_outline, canvas)
    image_path = write_media_file(directory, thumbnail, encode_jpeg(pixels), ".jpg")
    mask_path = write_media_file(directory, thumbnail, encode_mask(mask), ".mask.png")
    return EditingImage(canvas.model_copy(update={"path": image_path}), mask_path)


def replace_defect_mask(
    directory: Path, defect: Defect, mask: NDArray[np.bool_], image: ImageRecord | None = None
) -> Defect:
    """Return `defect` with `mask` as its whole outline, and with the resulting damage ratio.

    `mask` covers `image`, which defaults to the thumbnail. A grade that a user set is kept. The mask file is written to
    the inspection `directory`.
    """
    image = image or defect.picture
    _validate_mask(image, mask)
    thumbnail_mask = mask if image == defect.picture else warp_mask(mask, image, defect.picture)
    thumbnail, thumbnail_mask = (defect.picture, thumbnail_mask) if thumbnail_mask.any() else (image, mask)
    outline = homography.transform_geometry(image.to_plane, homography.trace_outline(mask))
    damage_ratio = compute_max_tile_fraction(mask, (image.tile_px, image.tile_px))
    return defect.model_copy(
        update={
            "outline": homography.repair_polygons(outline),
            "damage_ratio": damage_ratio,
            "grade": defect.grade if defect.grade_reviewed else compute_grade(damage_ratio),
            "mask_reviewed": True,
            "outlined": True,
            "picture": thumbnail,
            "mask": write_media_file(directory, image, encode_mask(thumbnail_mask), ".mask.png"),
            "measurement": None,
        }
    )


def split_mask(mask: NDArray[np.bool_], tile_px: float) -> list[NDArray[np.bool_]]:
    """Return one mask for each group of nearby spots in `mask`, the largest first. A tile has the side `tile_px`."""
    gap_px = min(_MAX_GAP_TILE_FRACTION * tile_px, _MAX_GAP_IMAGE_FRACTION * max(mask.shape))
    is_near = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3) <= gap_px / 2
    count, labels = cv2.connectedComponents(is_near.astype(np.uint8))
    if count - 1 > MAX_COMPONENT_COUNT:
        raise InputError(
            f"a mask may hold {MAX_COMPONENT_COUNT} separate spots, got {count - 1}: save them in several steps",
            code="mask_too_many_spots",
        )
    return sorted((mask & (labels == label) for label in range(1, count)), key=np.count_nonzero, reverse=True)


def compute_footprint(image: ImageRecord) -> shapely.Polygon:
    return shapely.Polygon(homography.transform_points(image.to_plane, homography.get_corners(image.size)))


def draw_outline(outline: shapely.Geometry, image: ImageRecord) -> NDArray[np.bool_]:
    """Return the mask on `image` of `outline`, which lies on its plane."""
    from rasterio.features import rasterize

    visible_outline = homography.repair_polygons(outline.intersection(compute_footprint(image)))
    if visible_outline.is_empty:
        return np.zeros(image.size[::-1], bool)
    outline_px = homography.transform_geometry(np.linalg.inv(np.reshape(image.to_plane, (3, 3))), visible_outline)
    return rasterize([outline_px], image.size[::-1]) > 0


def warp_mask(mask: NDArray[np.bool_], source: ImageRecord, target: ImageRecord) -> NDArray[np.bool_]:
    return homography.warp_image(mask.astype(np.uint8) * 255, _get_transform(source, target), target.size) > 127


def find_crop_box(mask: NDArray[np.bool_], tile_px: float) -> Box:
    """Return the crop that shows `mask` with a margin, and is at least one tile."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return compute_crop_box((x, y, x + width, y + height), (tile_px, tile_px), (mask.shape[1], mask.shape[0]))


def _get_transform(source: ImageRecord, target: ImageRecord) -> homography.Matrix:
    return np.linalg.inv(np.reshape(target.to_plane, (3, 3))) @ np.reshape(source.to_plane, (3, 3))


def _get_frame_box(image: ImageRecord, box: Sequence[float]) -> tuple[int, ...]:
    """Convert `box` from the pixels of `image` to those of its source frame."""
    frame_scale = np.subtract(image.box_px[2:], image.box_px[:2]) / image.size
    return tuple((np.reshape(box, (2, 2)) * frame_scale + image.box_px[:2]).round().astype(int).ravel().tolist())


def create_manual_defect(directory: Path, view: ImageRecord, mask: NDArray[np.bool_], object_name: str) -> Defect:
    """Return a defect that the model missed, from a `mask` over `view`: an overview frame or a defect's thumbnail."""
    _validate_mask(view, mask)
    left, top, right, bottom = box = find_crop_box(mask, view.tile_px)
    crop = read_image(directory / view.path)[top:bottom, left:right]
    to_plane = np.reshape(view.to_plane, (3, 3)) @ homography.make_translation(left, top)
    thumbnail = view.model_copy(
        update={
            "path": write_media_file(directory, view, encode_jpeg(crop), ".jpg"),
            "size": (right - left, bottom - top),
            "to_plane": tuple(to_plane.ravel().tolist()),
            "box_px": _get_frame_box(view, box),
        }
    )
    empty_defect = Defect(
        id=f"A{secrets.token_hex(4)}",
        object=object_name,
        grade=1,
        damage_ratio=0,
        confidence=None,
        outline=shapely.Polygon(),
        picture=thumbnail,
        mask=thumbnail.path,
        uncertainty_m=view.uncertainty_m,
        review="added",
    )
    return replace_defect_mask(directory, empty_defect, mask[top:bottom, left:right])


def _validate_mask(image: ImageRecord, mask: NDArray[np.bool_]) -> None:
    if mask.shape != image.size[::-1]:
        raise InputError(
            f"mask must have its image's size, {image.size[0]} x {image.size[1]}, got shape {mask.shape}",
            code="mask_size_mismatch",
        )
    if not mask.any():
        raise InputError("the mask is empty: paint the damage, or reject the defect", code="mask_empty")


def write_media_file(directory: Path, sibling: ImageRecord, content: bytes, suffix: str) -> str:
    """Write `content` beside `sibling`, and return its path relative to `directory`.

    The name is a content hash, so that an undo finds the earlier file unchanged.
    """
    media_name = sibling.path.partition("/")[0]
    path = f"{media_name}/review-{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
    write_atomic(directory / path, content)
    return path
