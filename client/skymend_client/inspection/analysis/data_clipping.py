"""Analyse an orthophoto's edge with the ground mirrored across it, and clip the result to the real ground."""

import math
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from skymend_client.imaging.images import resize_image
from skymend_client.imaging.nodata import fill_nodata
from skymend_client.inspection.analysis.scene import NO_DATA, Detection, FrameResult, Scene
from skymend_client.sources.frame import Frame

_MIN_CELLS_PER_TILE_SIDE = 16


def fill_frame(frame: Frame, grid: tuple[int, int]) -> Frame:
    """Return `frame` with one tile of `grid` mirrored across the edge of its data. Only the models may see that."""
    if (data_mask := frame.data_mask) is None:
        return frame
    image = frame.read_rgb((data_mask.shape[1], data_mask.shape[0]))
    filled_image = fill_nodata(image, data_mask, math.sqrt(data_mask.size / math.prod(grid)))
    return replace(frame, read_rgb=partial(resize_image, filled_image))


def clip_to_data(result: FrameResult, scene: Scene, data_mask: np.ndarray) -> FrameResult:
    """Return `result` without the ground and the damage outside `data_mask`, a raster that spans the frame."""
    row_count, column_count = result.object_indices.shape
    factor = -(-_MIN_CELLS_PER_TILE_SIDE * scene.grid[0] // column_count)
    object_indices, is_assessed = (
        raster.repeat(factor, axis=0).repeat(factor, axis=1) for raster in (result.object_indices, result.is_assessed)
    )
    size = factor * column_count, factor * row_count
    has_data = cv2.resize(data_mask.astype(np.uint8) * 255, size, interpolation=cv2.INTER_AREA) > 127
    detections = (_clip_detection(detection, scene, data_mask) for detection in result.detections)
    return replace(
        result,
        object_indices=np.where(has_data, object_indices, NO_DATA),
        is_assessed=is_assessed & has_data,
        detections=[detection for detection in detections if detection],
    )


def _clip_detection(detection: Detection, scene: Scene, data_mask: np.ndarray) -> Detection | None:
    left, top = detection.box[:2]
    rows, columns = (
        ((start + np.arange(length) + 0.5) * mask_side / image_side).astype(int).clip(0, mask_side - 1)
        for start, length, mask_side, image_side in zip(
            (top, left), detection.mask.shape, data_mask.shape, detection.image_size[::-1], strict=True
        )
    )
    mask = detection.mask & data_mask[np.ix_(rows, columns)]
    if np.array_equal(mask, detection.mask):
        return detection
    if not mask.any():
        return None
    outline_px = scene.build_detection(detection.object, 0, 0, mask, (left, top), detection.image_size).outline_px
    return replace(detection, mask=mask, outline_px=outline_px, is_truncated=True) if outline_px.area else None
