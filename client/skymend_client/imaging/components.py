"""Group the connected components of a damage mask into defects."""

from collections.abc import Iterator

import cv2
import numpy as np

_CELL_PX = 4

Window = tuple[slice, slice]


def group_components(
    mask: np.ndarray, merge_distance_px: float, min_area_px: float
) -> Iterator[tuple[np.ndarray, Window]]:
    """Yield the mask and the window of each group of components of the bool `mask` that has `min_area_px`.

    Components within `merge_distance_px` of each other are one group.
    """
    cell = _CELL_PX
    coarse = cv2.dilate(mask.view(np.uint8), np.ones((cell, cell), np.uint8), anchor=(0, 0))[::cell, ::cell]
    kernel = np.ones((max(1, round(merge_distance_px / cell)),) * 2, np.uint8)
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(cv2.dilate(coarse, kernel))
    for label in range(1, count):
        x, y, width, height = statistics[label, :4].tolist()
        is_group = (labels[y : y + height, x : x + width] == label).repeat(cell, axis=0).repeat(cell, axis=1)
        group = mask[y * cell : (y + height) * cell, x * cell : (x + width) * cell]
        group = group & is_group[: group.shape[0], : group.shape[1]]
        if np.count_nonzero(group) >= min_area_px:
            left, top, width, height = cv2.boundingRect(group.view(np.uint8))
            window = np.s_[y * cell + top : y * cell + top + height, x * cell + left : x * cell + left + width]
            yield group[top : top + height, left : left + width], window
