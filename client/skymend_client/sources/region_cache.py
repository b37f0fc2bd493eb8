"""Share a value that was computed for a region of one video frame with the near duplicates of that frame."""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np

from skymend_client.geometry.camera import Projection, compute_resolutions

_MAX_SHIFT_FRACTION = 0.15
"""Of a region's side. A region that moved or grew by more is another region."""

T = TypeVar("T")


class RegionCache:
    """The values of one frame, by key and by position on the plane. Only that frame's thread may compute them."""

    def __init__(self) -> None:
        self._entries: list[tuple[Hashable, np.ndarray, float, Any]] = []
        """The key, the centre and the side in plane units, and the value."""
        self._reference: tuple[RegionCache, Future[Any]] | None = None

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    def set_reference(self, cache: "RegionCache", analysis: Future[Any]) -> None:
        """Reuse the values of `cache`, which is complete when `analysis` is. A lookup waits for it."""
        self._reference = cache, analysis

    def get_or_compute(
        self, projection: Projection, key: Hashable, centre_px: np.ndarray, side_px: float, compute: Callable[[], T]
    ) -> T:
        """Return the reference's value for `key` in the square at `centre_px` (x, y), or else `compute()`."""
        pixels = np.array([centre_px], float)
        centre = projection.to_plane(pixels)[0]
        side = side_px * float(compute_resolutions(projection, pixels)[0])
        key = key, projection.is_georeferenced
        if self._reference:
            cache, analysis = self._reference
            wait([analysis])
            for other_key, other_centre, other_side, value in cache._entries:
                shift = max(math.dist(centre, other_centre), abs(side - other_side))
                if key == other_key and shift < _MAX_SHIFT_FRACTION * side:
                    return value
        value = compute()
        self._entries.append((key, centre, side, value))
        return value
