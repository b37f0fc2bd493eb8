"""Run-length encoded (RLE) masks. Those of a whole export fit in memory, and are decoded one window at a time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skymend_client.imaging.images import MAX_IMAGE_PIXELS

Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""


@dataclass(frozen=True)
class RunLengthMask:
    edges: np.ndarray
    """The start offset of each run, then the end of the last. As in COCO, runs are column-major, background first."""
    height: int
    left: int = 0
    top: int = 0

    @classmethod
    def from_coco(cls, counts: list[int] | str, height: int, width: int) -> Self:
        """Parse COCO's plain or compressed `counts`. Raises ValueError unless they sum to `height * width`."""
        lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
        if not 0 < height * width <= MAX_IMAGE_PIXELS or sum(lengths) != height * width or min(lengths) < 0:
            raise ValueError(f"its run lengths do not fill an image of {width} x {height} px")
        return cls(np.cumsum([0, *lengths], dtype=np.int32), height)

    @classmethod
    def from_bitmap(cls, bitmap: np.ndarray, left: int, top: int) -> Self:
        """Encode the boolean `bitmap`, whose top left corner is at (`left`, `top`) in the image."""
        transitions = np.flatnonzero(np.diff(bitmap.ravel("F"), prepend=False))
        return cls(np.array([0, *transitions, bitmap.size], np.int32), len(bitmap), left, top)

    def get_bounds(self) -> Window | None:
        """Return the bounding box of the foreground, or None if it is empty."""
        starts = self.edges[1:-1:2]
        ends = self.edges[2::2]
        if not (is_nonempty := ends > starts).any():
            return None
        x0, y0 = divmod(starts[is_nonempty], self.height)
        x1, y1 = divmod(ends[is_nonempty] - 1, self.height)
        top, bottom = (0, self.height) if (x1 > x0).any() else (y0.min(), y1.max() + 1)
        return self.left + int(x0[0]), self.top + int(top), self.left + int(x1[-1]) + 1, self.top + int(bottom)

    def draw_window(self, canvas: np.ndarray, window: Window) -> None:
        """Set the foreground pixels in `canvas`, a boolean array that covers `window`."""
        x = window[0] - self.left
        y = window[1] - self.top
        left = max(x, 0)
        right = min(x + canvas.shape[1], int(self.edges[-1]) // self.height)
        top = max(y, 0)
        bottom = min(y + canvas.shape[0], self.height)
        if left < right and top < bottom:
            lengths = np.diff(self.edges.clip(left * self.height, right * self.height))
            columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, self.height)
            canvas[top - y : bottom - y, left - x : right - x] |= columns[:, top:bottom].T


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's varints: 5 bits per character, least significant first, with a continuation bit.

    From the fourth on, each value is the signed difference from the length two runs earlier.
    """
    lengths: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32 or shift > 60:
            value -= 1 << shift if bits & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths
