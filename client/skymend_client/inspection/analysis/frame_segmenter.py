"""Name the object at every position of a frame, at a scale that suits its source and its ground sample distance."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from skymend_client.imaging.images import fit_size
from skymend_client.inference.surfaces import choose_still_scales, segment_tiles
from skymend_client.inspection.analysis.config import SCENE_CONFIG as CONFIG
from skymend_client.inspection.analysis.scene import SceneDetector, get_metres_per_pixel
from skymend_client.sources.frame import Frame
from skymend_client.sources.tiling import Tiling, compute_valid_tiles


class SurfaceSource(Protocol):
    @property
    def is_dense(self) -> bool:
        """Whether the surface head names cells, rather than the tile head whole tiles."""
        ...

    def warm_up(self) -> None:
        """Load the network now."""
        ...

    def segment_frame(self, frame: Frame, grid: tuple[int, int]) -> np.ndarray:
        """Return probabilities [h, w, objects + 1] on a raster that spans `frame`. The last class is "unknown".

        They are all zero where the frame was not segmented. `grid` holds the frame's tile columns and rows.
        """
        ...


@dataclass(frozen=True)
class FrameSegmenter:
    """Segments each frame on its own. With `tiling.grid`, or without a surface head, a cell is a whole tile."""

    detector: SceneDetector
    tiling: Tiling

    @property
    def is_dense(self) -> bool:
        return self.detector.has_surface_head and not self.tiling.grid

    def warm_up(self) -> None:
        if self.is_dense:
            self.detector.segment_surfaces(np.zeros((self.detector.tile_px,) * 2 + (3,), np.uint8), [1])

    def segment_frame(
        self, frame: Frame, grid: tuple[int, int], box: tuple[float, float, float, float] = (0, 0, 1, 1)
    ) -> np.ndarray:
        """See `SurfaceSource`. If `is_dense`, the result spans `box`: left, top, right, bottom, as fractions."""
        detector = self.detector
        if not self.is_dense:
            image = frame.read_rgb((grid[0] * detector.tile_px, grid[1] * detector.tile_px))
            is_valid = compute_valid_tiles(frame, grid)
            return segment_tiles(image, detector.tile_px, detector.predict, detector.surface_objects, is_valid)
        scales = self._choose_scales(frame)
        image = frame.read_rgb(fit_size(frame.size, scales[-1] * max(frame.size)))
        left, top, right, bottom = np.round(np.multiply(box, image.shape[1::-1] * 2)).astype(int)
        return detector.segment_surfaces(image[top:bottom, left:right], [scale / scales[-1] for scale in scales])

    def _choose_scales(self, frame: Frame) -> tuple[float, ...]:
        """Return the increasing factors by which `frame` is resized. Video gets one, since its keyframes overlap."""
        long_side_px = max(frame.size)
        metres_per_pixel = get_metres_per_pixel(frame)
        scale = None
        if metres_per_pixel:
            tile_m = self.tiling.tile_m
            scale = metres_per_pixel / (tile_m / CONFIG.surface_tile_px if tile_m else CONFIG.surface_metres_per_pixel)
        if frame.grid:  # A window of an orthophoto.
            return (min(1, scale or 1, CONFIG.max_window_side_px / long_side_px),)
        if frame.time_s is None:
            return choose_still_scales(frame.size, scale)
        min_side_px, max_side_px = CONFIG.video_side_px
        side_px = np.clip(scale * long_side_px, min_side_px, max_side_px) if scale else (min_side_px + max_side_px) / 2
        return (min(1, float(side_px) / long_side_px),)
