"""Stitch an inspection's overview frames into a mosaic, since an offline map has no other base layer."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skymend_client.geometry import homography
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import fit_size, read_image, resize_image
from skymend_client.inspection.results.record import ImageRecord, Inspection
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

_MAX_PIXEL_COUNT = 3_000_000
_MAX_SIDE_PX = 8000
_JPEG_QUALITY = 78
_BACKGROUND_RGB = (233, 237, 240)


@dataclass(frozen=True)
class Mosaic:
    path: str
    """Relative to the inspection directory."""
    bounds: tuple[float, float, float, float]
    """Minimum x and y, then maximum x and y. y points north on the ground plane, and down on the mosaic plane."""
    is_georeferenced: bool


def get_or_create_mosaic(directory: Path, inspection: Inspection) -> Mosaic | None:
    """Return the mosaic of `inspection`, or None if it has no overview. The image is cached in `directory`."""
    is_georeferenced = any(view.located for view in inspection.views)
    views = [view for view in inspection.views if view.located == is_georeferenced]
    if not views:
        return None
    footprints = [_compute_footprint(view) for view in views]
    min_corner = np.concatenate(footprints).min(axis=0)
    max_corner = np.concatenate(footprints).max(axis=0)
    path = f"{inspection.media}/mosaic-{len(views)}.jpg"
    if not (directory / path).exists():
        extent = max_corner - min_corner
        native_scale = max(
            np.hypot(*view.size) / np.hypot(*np.ptp(footprint, axis=0))
            for view, footprint in zip(views, footprints, strict=True)
        )
        scale = min(native_scale, np.sqrt(_MAX_PIXEL_COUNT / np.prod(extent)), _MAX_SIDE_PX / extent.max())
        size = np.maximum(1, (extent * scale).round()).astype(int)
        to_canvas = homography.make_scaling(*size / extent) @ homography.make_translation(*-min_corner)
        if is_georeferenced:
            to_canvas = homography.make_translation(0, size[1]) @ homography.make_scaling(1, -1) @ to_canvas
        canvas = np.full((size[1], size[0], 3), _BACKGROUND_RGB, np.uint8)
        max_weights = np.zeros(size[::-1], np.uint8)
        for view, footprint in zip(views, footprints, strict=True):
            _composite_view(
                canvas,
                max_weights,
                directory / view.path,
                to_canvas @ np.reshape(view.to_plane, (3, 3)),
                homography.transform_points(to_canvas, footprint),
                view.size,
            )
        write_atomic(directory / path, encode_jpeg(canvas, _JPEG_QUALITY))
    bounds = float(min_corner[0]), float(min_corner[1]), float(max_corner[0]), float(max_corner[1])
    return Mosaic(path, bounds, is_georeferenced)


def read_overview(path: Path, side_px: float, size: tuple[int, int]) -> np.ndarray | None:
    """Return the image of `size` at `path` as RGB, with a longer side of about `side_px`. None if it is unreadable."""
    if not path.is_file():
        return None
    try:
        image = read_image(path, reduction=4 if side_px <= max(size) / 4 else 1)
    except InputError:
        return None
    return resize_image(image, fit_size(size, side_px))


def _compute_footprint(view: ImageRecord) -> np.ndarray:
    """Return the [n, 2] convex outline of `view` on the plane, without the far field of an oblique view."""
    samples_px = np.mgrid[0:1:9j, 0:1:9j].reshape(2, -1).T * view.size
    inverse_depths = np.column_stack([samples_px, np.ones(len(samples_px))]) @ view.to_plane[6:]
    is_near = inverse_depths / inverse_depths[len(inverse_depths) // 2] > 0.4
    points = homography.transform_points(view.to_plane, samples_px[is_near])
    return points[cv2.convexHull((points - points[0]).astype(np.float32), returnPoints=False).ravel()]


def _composite_view(
    canvas: np.ndarray,
    max_weights: np.ndarray,
    path: Path,
    view_to_canvas: np.ndarray,
    footprint_px: np.ndarray,
    view_size: tuple[int, int],
) -> None:
    """Warp the view at `path` onto `canvas` wherever its weight, which peaks at its centre, exceeds `max_weights`."""
    left, top = np.maximum(0, np.floor(footprint_px.min(axis=0))).astype(int)
    right, bottom = np.minimum(max_weights.shape[::-1], np.ceil(footprint_px.max(axis=0))).astype(int)
    window_size = int(right - left), int(bottom - top)
    if min(window_size) < 1 or (image := read_overview(path, max(8, *window_size), view_size)) is None:
        return
    to_window = (
        homography.make_translation(-left, -top)
        @ view_to_canvas
        @ homography.make_scaling(*np.divide(view_size, image.shape[1::-1]))
    )
    ramps = [np.sin(np.linspace(0.02, np.pi - 0.02, side, dtype=np.float32)) for side in image.shape[:2]]
    centrality = np.pad((1 + 254 * np.outer(*ramps)).astype(np.uint8)[1:-1, 1:-1], 1)
    polygon = (footprint_px - (left, top)).round().astype(np.int32)
    footprint_mask = cv2.fillConvexPoly(np.zeros(window_size[::-1], np.uint8), polygon, 255)
    weights = np.minimum(homography.warp_image(centrality, to_window, window_size), footprint_mask)
    window = slice(top, bottom), slice(left, right)
    copy_mask = (weights > max_weights[window]).view(np.uint8)
    canvas[window] = cv2.copyTo(homography.warp_image(image, to_window, window_size), copy_mask, canvas[window].copy())
    np.maximum(max_weights[window], weights, out=max_weights[window])
