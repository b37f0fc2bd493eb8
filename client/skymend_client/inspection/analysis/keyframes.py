"""Segment a video on keyframes only, and warp their probabilities into the other frames."""

import math
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import Projection
from skymend_client.inspection.analysis.view_alignment import (
    GrayView,
    compute_edge_distances,
    predict_alignment,
    refine_alignment,
)
from skymend_client.sources.frame import Frame

RelativeBox = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of a frame."""


@dataclass(frozen=True)
class KeyframeConfig:
    """Fractions are of a frame's valid region. Checked on `whole-scenes/village` and on generated flights."""

    max_uncovered_fraction: float = 0.3
    """A recorded frame becomes a keyframe at this fraction, so that most of the frames over a point analyse it."""
    max_live_uncovered_fraction: float = 0.1
    """Lower, because a live keyframe serves only the frames that arrive after it has been segmented."""
    max_lost_fraction: float = 0.04
    """A frame also becomes a keyframe before this much ground has left the view without being segmented."""
    min_new_fraction: float = 0.01
    """At the end of the source, or after `max_interval_s`, this much new ground suffices."""
    max_interval_s: float = 10.0
    min_box_density: float = 0.45
    """The segmented box grows over any row or column of which this fraction is uncovered."""
    leaving_weight: float = 8
    """The weight, in the choice of that box, of ground that is about to leave the view."""
    context_fraction: float = 0.07
    """The margin around that box, as a fraction of the frame's shorter side."""
    min_box_fraction: float = 0.35
    """The smallest side of that box, in the same unit."""
    extrapolation_px: float = 2
    """A keyframe extends this far beyond its box, in pixels of a `GrayView`, to cover a hovering camera's jitter."""
    feather_px: float = 12
    min_gain_fraction: float = 0.005
    """A keyframe that would cover less of the remaining ground is not warped."""
    max_warp_count: int = 8
    max_keyframe_count: int = 256
    """The least recently used keyframes are evicted. Each takes about 200 kB."""


_CONFIG = KeyframeConfig()
_BOX_SEARCH_SIDE = 16
_LIVE_NICE_INCREMENT = 15


class BoxSegmenter(Protocol):
    """The interface of `FrameSegmenter` that keyframes use."""

    def warm_up(self) -> None: ...
    def segment_frame(self, frame: Frame, grid: tuple[int, int], box: RelativeBox, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class _Keyframe:
    view: GrayView
    box: RelativeBox
    probabilities: Future[np.ndarray] = field(default_factory=Future)
    """Resolves to uint8 [classes, h, w] spanning `box`."""

    @property
    def box_px(self) -> tuple[float, float, float, float]:
        width, height = self.view.size
        return self.box[0] * width, self.box[1] * height, self.box[2] * width, self.box[3] * height

    def compute_weights(self, pixels: np.ndarray) -> np.ndarray:
        """Return blending weights [h, w] for `pixels` of `view`, which fall to zero just outside `box`."""
        distances = compute_edge_distances(pixels, self.box_px) + np.float32(_CONFIG.extrapolation_px)
        return np.clip(distances / np.float32(_CONFIG.feather_px), 0, 1) ** 2

    def sample_probabilities(self, pixels: np.ndarray) -> np.ndarray:
        """Return uint8 [classes, h, w] at `pixels` of `view`. It blocks until the keyframe has been segmented."""
        planes = self.probabilities.result()
        left, top, right, bottom = self.box_px
        x = (pixels[..., 0] - left) * (planes.shape[2] / (right - left)) - 0.5
        y = (pixels[..., 1] - top) * (planes.shape[1] / (bottom - top)) - 0.5
        return np.stack([cv2.remap(plane, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for plane in planes])


@dataclass(frozen=True, eq=False)
class _Warp:
    keyframe: _Keyframe
    pixels: np.ndarray
    """Float32 [h, w, 2]: the position in the keyframe's view of each pixel of a frame's view."""
    weights: np.ndarray


class KeyframeSegmenter:
    """Gives each frame of a continuous source the probabilities [h, w, `class_count`] of the keyframes that overlap it.

    One thread calls `plan_frame` on the frames in order, which fixes the keyframes of each. Any thread may then call
    `segment_frame`. So the result for a recording does not depend on timing. If `is_live`, a frame never waits: it uses
    only the keyframes that are complete. Keyframes are segmented on `worker_count` threads until `close`.
    """

    is_dense = True

    def __init__(self, segmenter: BoxSegmenter, class_count: int, worker_count: int = 1, is_live: bool = False) -> None:
        self.keyframe_count = 0
        self._segmenter = segmenter
        self._class_count = class_count
        self._is_live = is_live
        self._pool = ThreadPoolExecutor(worker_count, "keyframe", _lower_thread_priority if is_live else None)
        self._keyframes: list[_Keyframe] = []
        """The most recently used is last."""
        self._plans: WeakKeyDictionary[Frame, tuple[tuple[int, ...], list[_Warp]]] = WeakKeyDictionary()
        self._deferred_job: tuple[_Keyframe, Frame, tuple[int, int]] | None = None
        self._last_keyframe_s = -math.inf
        self._lost_fraction = 0.0

    def warm_up(self) -> None:
        """Load the network on a keyframe thread, so that the network's own threads inherit its priority."""
        self._pool.submit(self._segmenter.warm_up).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def plan_frame(
        self, frame: Frame, grid: tuple[int, int], next_projection: Projection | None = None, is_final: bool = False
    ) -> np.ndarray:
        """Choose the keyframes of `frame`, which may become one itself, and return the bool [h, w] that they cover.

        `next_projection` is that of the next planned frame, if known. `is_final` marks the source's last frame.
        """
        self.start_deferred_keyframe()
        is_blocking = is_final or not self._is_live
        is_busy = not is_blocking and not all(keyframe.probabilities.done() for keyframe in self._keyframes)
        view = GrayView.from_frame(frame)
        is_valid = view.compute_valid_mask()
        warps, is_uncovered, is_new = self._warp_keyframes(view, is_valid, is_blocking)
        is_leaving = is_new & is_final
        if next_projection and is_new.any():
            is_leaving = is_new & ~view.compute_valid_mask(next_projection)
        valid_count = max(1, int(np.count_nonzero(is_valid)))
        uncovered_fraction, new_fraction, leaving_fraction = (
            np.count_nonzero(mask) / valid_count for mask in (is_uncovered, is_new, is_leaving)
        )
        self._lost_fraction += leaving_fraction
        time_s = frame.time_s or 0.0
        is_due = is_final or abs(time_s - self._last_keyframe_s) > _CONFIG.max_interval_s
        if not is_busy and (
            uncovered_fraction
            > (_CONFIG.max_uncovered_fraction if is_blocking else _CONFIG.max_live_uncovered_fraction)
            or self._lost_fraction > _CONFIG.max_lost_fraction
            or (is_due and new_fraction > _CONFIG.min_new_fraction)
        ):
            demand = (is_new if is_due else is_uncovered) + _CONFIG.leaving_weight * is_leaving
            keyframe = self._add_keyframe(view, _choose_box(demand), time_s)
            self._deferred_job = keyframe, frame, grid
            if is_blocking:
                self.start_deferred_keyframe()
                pixels = np.indices(view.size, np.float32).T + np.float32(0.5)
                warps.append(_Warp(keyframe, pixels, keyframe.compute_weights(pixels)))
                is_uncovered &= warps[-1].weights == 0
        self._plans[frame] = view.image.shape, warps
        return ~is_uncovered

    def start_deferred_keyframe(self) -> None:
        """Start on the newest keyframe. A live one is deferred until its frame has been analysed, to limit latency."""
        if self._deferred_job:
            self._pool.submit(self._segment_keyframe, *self._deferred_job)
            self._deferred_job = None

    def segment_frame(self, frame: Frame, grid: tuple[int, int]) -> np.ndarray:
        """Return float32 [h, w, classes] spanning the planned `frame`: all zero where no keyframe covers it."""
        shape, warps = self._plans.pop(frame)
        totals = np.zeros((self._class_count, *shape), np.float32)
        for warp in warps:
            totals += warp.weights * warp.keyframe.sample_probabilities(warp.pixels)
        totals /= np.maximum(totals.sum(axis=0), np.finfo(np.float32).tiny)
        return np.ascontiguousarray(totals.transpose(1, 2, 0))

    def _warp_keyframes(
        self, view: GrayView, is_valid: np.ndarray, is_blocking: bool
    ) -> tuple[list[_Warp], np.ndarray, np.ndarray]:
        """Return the warps that cover `view`, the valid pixels that remain uncovered, and those that are new ground.

        Ground is uncovered but not new where it differs from its keyframe, as under a moving car.
        """
        is_uncovered = is_valid.copy()
        is_new = is_valid.copy()
        min_gain = _CONFIG.min_gain_fraction * is_valid.size
        overlaps = shapely.intersects(view.footprint, [keyframe.view.footprint for keyframe in self._keyframes])
        warps = []
        attempt_count = 0
        for index in np.flatnonzero(overlaps)[::-1]:
            if attempt_count == _CONFIG.max_warp_count or np.count_nonzero(is_uncovered) < min_gain:
                break
            keyframe = self._keyframes[index]
            if (
                keyframe.view.projection.is_georeferenced != view.projection.is_georeferenced
                or not (is_blocking or keyframe.probabilities.done())
                or not (alignment := predict_alignment(view, keyframe.view))
                or np.count_nonzero(keyframe.compute_weights(alignment.pixels)[is_uncovered]) < min_gain
            ):
                continue
            attempt_count += 1
            if refinement := refine_alignment(view, keyframe.view, alignment):
                pixels, is_mismatched = refinement
                weights = keyframe.compute_weights(pixels)
                is_new &= weights == 0
                weights[is_mismatched] = 0
                is_uncovered &= weights == 0
                warps.append(_Warp(keyframe, pixels, weights))
        for warp in reversed(warps):
            self._keyframes.remove(warp.keyframe)
            self._keyframes.append(warp.keyframe)
        return warps, is_uncovered, is_new

    def _add_keyframe(self, view: GrayView, box: RelativeBox, time_s: float) -> _Keyframe:
        self._keyframes = [*self._keyframes, _Keyframe(view, box)][-_CONFIG.max_keyframe_count :]
        self.keyframe_count += 1
        self._last_keyframe_s = time_s
        self._lost_fraction = 0.0
        return self._keyframes[-1]

    def _segment_keyframe(self, keyframe: _Keyframe, frame: Frame, grid: tuple[int, int]) -> None:
        try:
            probabilities = self._segmenter.segment_frame(frame, grid, keyframe.box)
            planes = np.ascontiguousarray(np.rint(255 * probabilities.transpose(2, 0, 1)), np.uint8)
        except Exception as error:  # It is raised again for each frame that uses the keyframe.
            keyframe.probabilities.set_exception(error)
        else:
            keyframe.probabilities.set_result(planes)


def _lower_thread_priority() -> None:
    """Let the analysis of a live frame preempt the calling thread. Only Linux has a nice value per thread."""
    if sys.platform == "linux":
        os.nice(_LIVE_NICE_INCREMENT)


def _choose_box(demand: np.ndarray) -> RelativeBox:
    """Return the box with the largest total `demand` [h, w] in excess of `min_box_density`, with context around it."""
    side = _BOX_SEARCH_SIDE
    cells = cv2.resize(demand.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    sums = cv2.integral(cells - min(_CONFIG.min_box_density, cells.max() / 2))
    row_sums = sums[None] - sums[:, None]
    gains = row_sums[:, :, None] - row_sums[..., None]
    is_ordered = np.triu(np.ones((side + 1, side + 1), bool), 1)
    gains[~(is_ordered[:, :, None, None] & is_ordered)] = -np.inf
    top, bottom, left, right = np.divide(np.unravel_index(gains.argmax(), gains.shape), side)
    units = min(demand.shape) / np.array(demand.shape[::-1])
    starts = np.maximum(0, [left, top] - _CONFIG.context_fraction * units)
    stops = np.minimum(1, [right, bottom] + _CONFIG.context_fraction * units)
    lengths = np.maximum(stops - starts, _CONFIG.min_box_fraction * units)
    starts = np.clip((starts + stops - lengths) / 2, 0, 1 - lengths)
    stops = np.minimum(1, starts + lengths)
    return float(starts[0]), float(starts[1]), float(stops[0]), float(stops[1])
