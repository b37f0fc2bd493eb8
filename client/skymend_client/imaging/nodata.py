"""Find the pixels of an orthophoto that hold no data, and fill them so that a network sees no false edge."""

import cv2
import numpy as np

_FRINGE_PX = 2
"""Resampling and lossy compression blend the border's colour into this many pixels of data."""
_REFLECTION_COUNT = 2
_NORMAL_SMOOTHING_PX = 31


def find_undeclared_border(image: np.ndarray, min_area_px: float) -> np.ndarray:
    """Return bool [h, w]: the pure black or white regions of at least `min_area_px` that touch the edge of `image`."""
    is_border = np.zeros(image.shape[:2], bool)
    for value in (0, 255):
        if not any((edge == value).all(axis=1).any() for edge in (image[0], image[-1], image[:, 0], image[:, -1])):
            continue
        is_pure = cv2.inRange(image, np.full(3, value), np.full(3, value))
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_pure, connectivity=4)
        is_selected = np.zeros(len(statistics), bool)
        is_selected[np.r_[labels[0], labels[-1], labels[:, 0], labels[:, -1]]] = True
        is_selected &= statistics[:, cv2.CC_STAT_AREA] >= min_area_px
        is_selected[0] = False
        is_border |= is_selected[np.asarray(labels, np.int32)]
    return is_border


def fill_nodata(image: np.ndarray, data_mask: np.ndarray, max_distance_px: float) -> np.ndarray:
    """Return `image` with its data mirrored across the edge of `data_mask`, and its mean beyond `max_distance_px`."""
    is_filled = cv2.erode(data_mask.astype(np.uint8), np.ones((2 * _FRINGE_PX + 1,) * 2, np.uint8)) > 0
    if not is_filled.any():
        return image
    image = image.copy()
    image[~is_filled] = cv2.mean(image, is_filled.view(np.uint8))[:3]
    is_near = None
    for _ in range(_REFLECTION_COUNT):  # A corridor may be narrower than the gap beside it.
        distances = cv2.distanceTransform((~is_filled).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        is_near = distances <= max_distance_px if is_near is None else is_near
        rows, columns = (indices.astype(np.int32) for indices in np.nonzero(is_near & ~is_filled))
        # The smoothed gradient is the edge's normal. The nearest pixel would follow the steps of a diagonal edge.
        smoothed = cv2.blur(distances, (_NORMAL_SMOOTHING_PX,) * 2)
        dx, dy = (cv2.Sobel(smoothed, cv2.CV_32F, *order)[rows, columns] for order in ((1, 0), (0, 1)))
        scales = 2 * distances[rows, columns] / np.maximum(np.hypot(dx, dy), 1e-3)
        source_rows = np.rint(rows - scales * dy).astype(np.int32).clip(0, image.shape[0] - 1)
        source_columns = np.rint(columns - scales * dx).astype(np.int32).clip(0, image.shape[1] - 1)
        is_valid = is_filled[source_rows, source_columns]
        targets = rows[is_valid], columns[is_valid]
        image[targets] = image[source_rows[is_valid], source_columns[is_valid]]
        is_filled[targets] = True
    return image
