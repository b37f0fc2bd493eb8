"""Select the frames to analyse, and weight each by how independent an observation it is.

Consecutive video frames are near duplicates. A frame therefore has weight 1 only once the view has shifted by a sixth
of the frame, or a second has passed. By default only such frames are selected. With `every_frame`, each frame has a
fractional weight.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from skymend_client.geometry.camera import Camera, Projection, compute_center_resolution, compute_resolutions
from skymend_client.inspection.analysis.config import FRAME_SELECTION_CONFIG as CONFIG
from skymend_client.inspection.analysis.keyframes import KeyframeSegmenter
from skymend_client.inspection.analysis.registration import FrameRegistrar
from skymend_client.inspection.analysis.sparse_grid import SparseGrid, VisibleCells
from skymend_client.sources.frame import Frame, Source
from skymend_client.sources.tiling import Tiling

_MAX_HEIGHT_CELLS = 300
"""Ten times the cruise height, in cell sides. One frame from higher up would span millions of cells."""


@dataclass(frozen=True, eq=False)
class SelectedFrame:
    frame: Frame
    projection: Projection
    grid: tuple[int, int]
    """The number of tile columns and rows."""
    weight: float
    visible_cells: VisibleCells
    cell_size: float


@dataclass(frozen=True, eq=False)
class _Selection:
    selected: SelectedFrame
    cell_weights: np.ndarray
    """[n]: what the frame added to the observation count of each of its visible cells."""


class FrameSelector:
    """Counts the observations of each plane cell, and selects the frames that add to them.

    With `keyframes`, each selected frame is planned, and ground that its keyframes do not cover is not counted.
    """

    def __init__(
        self,
        source: Source,
        tiling: Tiling,
        every_frame: bool,
        keep_mosaic_placements: bool = False,
        keyframes: KeyframeSegmenter | None = None,
    ) -> None:
        self.mosaic_placements: dict[float, Projection] = {}
        """With `keep_mosaic_placements`, the projection of each registered video frame, by its time in seconds."""
        self._source = source
        self._tiling = tiling
        self._every_frame = every_frame
        self._keep_mosaic_placements = keep_mosaic_placements
        self._keyframes = keyframes
        self._unplanned: _Selection | None = None
        self._is_last_frame_covered = True
        self._registrar = FrameRegistrar(is_continuous=source.is_continuous)
        self._observation_grids: dict[bool, SparseGrid] = {}
        """Keyed by is_georeferenced. The channels are the observation count and the finest resolution."""
        self._reference_frame: Frame | None = None
        self._skipped_frame: Frame | None = None
        self._last_registration_s = -math.inf
        self._last_selection_s = -math.inf

    def select_frame(self, frame: Frame) -> SelectedFrame | None:
        """Take the source's next `frame`, and return a frame to analyse, if there is one.

        With keyframes, a recording's frames are returned one selection late. Their successor shows which ground is
        about to leave the view.
        """
        if self._keyframes:
            self._keyframes.start_deferred_keyframe()
        if not (selection := self._observe_frame(frame)):
            return None
        if self._source.is_live or not self._keyframes:
            return self._plan_selection(selection)
        previous = self._unplanned
        self._unplanned = selection
        return self._plan_selection(previous, selection.selected.projection) if previous else None

    def select_final_frames(self) -> list[SelectedFrame]:
        """Return the frames that remain to be analysed when the source has ended, or has been stopped."""
        final = self._observe_final_frame()
        frames = []
        if self._unplanned:
            next_projection = final.selected.projection if final else None
            frames.append(self._plan_selection(self._unplanned, next_projection, is_final=not final))
        if final:
            frames.append(self._plan_selection(final, is_final=True))
        return frames

    def get_observation_count(self, is_georeferenced: bool, x: float, y: float) -> float:
        """Return the total weight of the selected frames that covered the plane point (`x`, `y`)."""
        return float(self._observation_grids[is_georeferenced].read_point(x, y)[0])

    def _plan_selection(
        self, selection: _Selection, next_projection: Projection | None = None, is_final: bool = False
    ) -> SelectedFrame:
        """Choose the keyframes of `selection`, and undo its observation of the cells that they do not cover."""
        selected = selection.selected
        if not self._keyframes:
            return selected
        is_covered = self._keyframes.plan_frame(selected.frame, selected.grid, next_projection, is_final)
        self._is_last_frame_covered = bool(is_covered.all())
        if not self._is_last_frame_covered:
            cells = selected.visible_cells
            columns, rows = (cells.pixels / selected.frame.size * is_covered.shape[::-1]).astype(int).T
            observation_grid = self._observation_grids[selected.projection.is_georeferenced]
            values = observation_grid.read_cells(cells)
            values[:, 0] = np.maximum(0, values[:, 0] - selection.cell_weights * ~is_covered[rows, columns])
            observation_grid.write_cells(cells, values)
        return selected

    def _observe_frame(self, frame: Frame) -> _Selection | None:
        """Return `frame` with its weight and tile grid, or None if it should be skipped."""
        is_subsampling = self._source.is_continuous and not self._every_frame
        ground_grid = self._observation_grids.get(True)
        max_height_m = _MAX_HEIGHT_CELLS * ground_grid.cell_size if ground_grid else math.inf
        if isinstance(frame.projection, Camera) and frame.projection.position_m[2] > max_height_m:
            self._source.add_position_warning("Frames from far above the rest of the flight get no position.")
            frame = replace(frame, projection=None)
        if frame.projection is None:
            elapsed_s = abs((frame.time_s or 0.0) - self._last_registration_s)
            if is_subsampling and elapsed_s < CONFIG.registration_interval_s:
                self._skipped_frame = frame
                return None
            frame = self._register_frame(frame)
        weight = self._compute_weight(frame)
        if is_subsampling and weight < 1 and self._reference_frame:
            self._skipped_frame = frame
            return None
        return self._record_observation(frame, weight)

    def _observe_final_frame(self) -> _Selection | None:
        """Return the source's last frame if it was skipped, and differs enough from the frame before.

        A live source's last frame is also returned if keyframes have yet to cover it, even if it has been analysed.
        """
        is_required = self._source.is_live and not self._is_last_frame_covered
        if not (frame := self._skipped_frame or (self._reference_frame if is_required else None)):
            return None
        frame = replace(frame) if frame.projection else self._register_frame(frame)
        weight = self._compute_weight(frame)
        if weight <= CONFIG.min_final_frame_weight and not is_required:
            return None
        return self._record_observation(frame, max(weight, CONFIG.min_final_frame_weight))

    def _register_frame(self, frame: Frame) -> Frame:
        projection = self._registrar.register_frame(frame)
        self._last_registration_s = frame.time_s or 0.0
        if self._keep_mosaic_placements:
            self.mosaic_placements[self._last_registration_s] = projection
        return replace(frame, projection=projection)

    def _compute_weight(self, frame: Frame) -> float:
        """Return a weight from 0 to 1, which grows with the shift and the time since the reference frame."""
        if not self._source.is_continuous:
            return 1.0
        reference = self._reference_frame
        if not reference:
            return CONFIG.first_frame_weight if self._every_frame else 1.0
        assert frame.projection and reference.projection
        if frame.projection.is_georeferenced != reference.projection.is_georeferenced:
            return 1.0
        probes_px = np.array([[0.2, 0.6], [0.8, 0.6]]) * frame.size
        reference_px = reference.projection.to_pixels(frame.projection.to_plane(probes_px))
        shift = np.abs((reference_px - probes_px) / frame.size).max()
        if not np.isfinite(shift):
            return 1.0
        elapsed_s = abs((frame.time_s or 0) - (reference.time_s or 0))
        return float(np.fmin(1.0, max(shift / CONFIG.step_frame_fraction, elapsed_s / CONFIG.step_interval_s)))

    def _record_observation(self, frame: Frame, weight: float) -> _Selection | None:
        """Add `weight` to the cells of `frame`. Return None if they have all been observed often enough."""
        projection = frame.projection
        assert projection
        tile_grid = self._tiling.choose_grid(frame)
        self._reference_frame = frame
        self._skipped_frame = None
        self._warn_if_too_coarse(projection, frame.size[0], tile_grid[0])
        if projection.is_georeferenced not in self._observation_grids:
            cell_size = self._choose_cell_size(projection, tile_grid)
            self._observation_grids[projection.is_georeferenced] = SparseGrid(cell_size, 2)
        observation_grid = self._observation_grids[projection.is_georeferenced]
        cells = VisibleCells.from_projection(projection, observation_grid.cell_size)
        counts, finest_resolutions = observation_grid.read_cells(cells).T
        resolutions = compute_resolutions(projection, cells.pixels)
        is_reset = (counts == 0) | (resolutions * CONFIG.resolution_change_ratio < finest_resolutions)
        counts = np.where(is_reset, 0, counts)
        finest_resolutions = np.where(is_reset, resolutions, finest_resolutions)
        is_counted = resolutions < finest_resolutions * CONFIG.resolution_change_ratio

        time_s = frame.time_s or 0.0
        max_interval_s = CONFIG.step_interval_s if self._source.is_live else CONFIG.recheck_interval_s
        is_due = self._source.is_continuous and time_s - self._last_selection_s >= max_interval_s
        if len(counts) and not (self._every_frame or is_due):
            is_underobserved = is_counted & (counts < CONFIG.target_observation_count)
            if is_underobserved.mean() < CONFIG.min_underobserved_fraction:
                return None
        self._last_selection_s = time_s
        cell_weights = weight * is_counted
        observation_grid.write_cells(cells, np.column_stack([counts + cell_weights, finest_resolutions]))
        selected = SelectedFrame(frame, projection, tile_grid, weight, cells, observation_grid.cell_size)
        return _Selection(selected, cell_weights)

    def _warn_if_too_coarse(self, projection: Projection, width_px: int, column_count: int) -> None:
        if not (projection.is_georeferenced and self._tiling.tile_m) or self._tiling.grid:
            return
        actual_tile_m = compute_center_resolution(projection) * width_px / column_count
        if actual_tile_m > CONFIG.max_tile_size_ratio * self._tiling.tile_m:
            self._source.add_warning(
                "Some ground was seen too coarsely for the model's tiles, so damage may be missed there."
            )

    def _choose_cell_size(self, projection: Projection, tile_grid: tuple[int, int]) -> float:
        if not isinstance(projection, Camera):
            tile_px = math.sqrt(math.prod(projection.size) / math.prod(tile_grid))
            return compute_center_resolution(projection) * max(CONFIG.min_planar_cell_px, tile_px / 4)
        # The first frame may be taken just after take-off, so its height alone is too low.
        cruise_height_m = self._source.cruise_height_m or CONFIG.default_height_m
        return max(projection.position_m[2], cruise_height_m, CONFIG.min_height_m) / CONFIG.cells_per_height
