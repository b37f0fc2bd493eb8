"""The crop on which a defect's type is learned and predicted."""

import numpy as np

from skymend_client.imaging.crops import extract_crops
from skymend_client.imaging.images import Region

_MARGIN_RATIO = 1.3
_MIN_SIDE_PX = 48


def extract_type_crop(image: np.ndarray, region: Region | None, tile_px: int) -> np.ndarray:
    """Return a tile of `tile_px` that shows `region` of the RGB `image` with a margin. None is the whole image."""
    left, top, right, bottom = region or (0, 0, *image.shape[1::-1])
    side_px = max(_MIN_SIDE_PX, _MARGIN_RATIO * max(right - left, bottom - top))
    return extract_crops(image, np.array([[left + right, top + bottom]]) / 2, side_px, tile_px)[0]
