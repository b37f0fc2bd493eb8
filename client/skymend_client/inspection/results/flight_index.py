"""What one georeferenced flight saw at a position: its coverage, its unconfirmed tracks and its overview frames."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inspection.results.appearance import Appearance, measure_appearance
from skymend_client.inspection.results.coverage import Coverage, pack_cell_indices
from skymend_client.inspection.results.matching import MATCHING_CONFIG, get_outlines, reproject_geometry
from skymend_client.inspection.results.record import Defect, ImageRecord, Inspection
from skymend_common.utils.errors import InputError

_SAMPLES_PER_SIDE = 24
_CACHED_VIEW_COUNT = 16


@dataclass(frozen=True)
class FlightIndexConfig:
    """No tuning data set is recorded; the tests check these on generated flights."""

    max_resolution_ratio: float = 2.0
    """A flight whose ground sample distance is this much coarser than a detection's is no evidence against it."""
    min_observed_fraction: float = 0.9
    """The fraction of sample points on an outline that must have been observed."""
    min_assessed_fraction: float = 0.6
    """The fraction of an outline's area whose cells must have a verdict on its object. Cells straddle its edges."""
    unconfirmed_track_radius_m: float = 0.5
    max_searched_view_count: int = 5


_CONFIG = FlightIndexConfig()


class FlightIndex:
    """The `inspection` in `directory`, with spatial indices. Outlines lie on its own ground plane."""

    def __init__(self, directory: Path, inspection: Inspection) -> None:
        self.directory = directory
        self.inspection = inspection
        coverage = Coverage.load(directory, self.inspection)
        if not (self.inspection.frame and coverage and coverage.is_georeferenced and len(coverage.cell_indices)):
            raise InputError(
                f"{directory} has no positions, so it cannot be compared: inspect it again with its --log",
                code="comparison_no_position",
            )
        self.frame = self.inspection.frame
        self.coverage = coverage
        self.defects = [defect for defect in self.inspection.repair_list() if defect.located]
        self._rejected_defects = [
            defect for defect in self.inspection.defects if defect.located and defect.review == "rejected"
        ]
        self._rejected_outlines = shapely.STRtree(get_outlines(self._rejected_defects))
        self._unconfirmed_tracks = shapely.STRtree(
            [shapely.Point(x, y) for is_georeferenced, x, y in self.inspection.fleeting if is_georeferenced]
        )
        cell_keys = pack_cell_indices(coverage.cell_indices)
        self._cell_order = np.argsort(cell_keys)
        self._sorted_cell_keys = cell_keys[self._cell_order]
        self._views = [view for view in self.inspection.views if view.located]
        self._plane_to_views = np.linalg.inv(np.reshape([view.to_plane for view in self._views], (-1, 3, 3)))
        self._view_sizes = np.reshape([view.size for view in self._views], (-1, 2))
        self.read_view = lru_cache(_CACHED_VIEW_COUNT)(self.read_stored_image)

    def could_detect(self, defect: Defect, outline: shapely.Geometry, with_margin: bool = True) -> bool:
        """Return whether this flight observed `outline`, and assessed it well enough to detect `defect` there.

        `with_margin` extends the area that must have been observed by half a cell.
        """
        coverage = self.coverage
        hull = outline.convex_hull.buffer(coverage.cell_size / 2 if with_margin else 0, quad_segs=1)
        points = shapely.get_coordinates([shapely.segmentize(hull, coverage.cell_size), outline.centroid])
        if self.find_cells(points)[1].mean() < _CONFIG.min_observed_fraction:
            return False
        image = defect.picture
        detection_resolution = np.sqrt(
            _compute_footprint_m2(image) / np.prod(np.subtract(image.box_px[2:], image.box_px[:2]))
        )
        rows, is_observed = self.find_cells(_sample_interior(outline))
        is_resolved = coverage.finest_resolution[rows] <= _CONFIG.max_resolution_ratio * detection_resolution
        is_same_object = coverage.object_names[coverage.object_indices[rows]] == defect.object
        return bool((is_observed & is_resolved & is_same_object).mean() >= _CONFIG.min_assessed_fraction)

    def find_cells(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coverage row of the cell under each of the [n, 2] `points`, and whether that cell was observed."""
        keys = pack_cell_indices(np.floor(points / self.coverage.cell_size))
        positions = np.minimum(np.searchsorted(self._sorted_cell_keys, keys), len(self._sorted_cell_keys) - 1)
        return self._cell_order[positions], self._sorted_cell_keys[positions] == keys

    def has_unconfirmed_track(self, outline: shapely.Geometry) -> bool:
        return bool(len(self._unconfirmed_tracks.query(outline, "dwithin", _CONFIG.unconfirmed_track_radius_m)))

    def find_rejected_defects(self, outline: shapely.Geometry, radius_m: float) -> tuple[Defect, ...]:
        indices = self._rejected_outlines.query(outline, "dwithin", radius_m)
        return tuple(self._rejected_defects[index] for index in sorted(indices))

    def find_views(self, point: np.ndarray) -> list[ImageRecord]:
        """Return the overview frames that show `point`, starting with the one in which it is most central."""
        centres = self._plane_to_views @ [*point, 1]
        eccentricities = np.abs(centres[:, :2] / centres[:, 2:] / self._view_sizes - 0.5).max(axis=1)
        return [self._views[index] for index in eccentricities.argsort() if eccentricities[index] <= 0.5]

    def read_stored_image(self, image: ImageRecord) -> np.ndarray | None:
        """Return `image` as RGB, or None if its file is missing, corrupt or of another size."""
        try:
            pixels = read_image(self.directory / image.path)
        except (InputError, OSError):
            return None
        return pixels if pixels.shape[1::-1] == image.size else None

    def search_defect(
        self, defect: Defect, source: "FlightIndex", drift_m: np.ndarray
    ) -> tuple[Appearance, np.ndarray | None]:
        """Look in this flight's overview frames for `defect`, which the flight `source` found.

        `drift_m` is the expected offset of this flight's positions. Return what the frames show, and the measured
        offset, which is None if the ground was not found.
        """

        def to_own_plane(points_px: np.ndarray) -> np.ndarray:
            points = shapely.multipoints(homography.transform_points(defect.picture.to_plane, points_px))
            return shapely.get_coordinates(reproject_geometry(points, source.frame, self.frame)) + drift_m

        size = defect.picture.size
        to_plane = homography.fit_to_mapping(to_own_plane, homography.get_corners(size))
        centre_px = np.divide([size], 2)
        [centre] = to_own_plane(centre_px)
        views = self.find_views(centre)[: _CONFIG.max_searched_view_count]
        if not views or (thumbnail := source.read_stored_image(defect.picture)) is None:
            return Appearance(), None
        try:
            mask = read_mask(source.directory / defect.mask, thumbnail.shape[:2])
        except (InputError, OSError):
            return Appearance(), None
        search_radius_px = MATCHING_CONFIG.max_drift_m / np.sqrt(_compute_footprint_m2(defect.picture) / mask.size)
        result: tuple[Appearance, np.ndarray | None] = Appearance(), None
        for view in views:
            if (image := self.read_view(view)) is None:
                continue
            to_image = np.linalg.inv(np.reshape(view.to_plane, (3, 3))) @ to_plane
            appearance = measure_appearance(thumbnail, mask | ~mask.any(), image, to_image, search_radius_px)
            is_conclusive = appearance.is_recognized or appearance.is_absent
            if appearance.offset_px and (is_conclusive or result[1] is None):
                offset_m = to_own_plane(centre_px + appearance.offset_px)[0] - centre + drift_m
                result = replace(appearance, is_absent=appearance.is_absent and defect.outlined), offset_m
            if is_conclusive:
                break
        return result


def _compute_footprint_m2(image: ImageRecord) -> float:
    return shapely.Polygon(homography.transform_points(image.to_plane, homography.get_corners(image.size))).area


def _sample_interior(outline: shapely.Geometry) -> np.ndarray:
    """Return [n, 2] points that are spread evenly over `outline`, however thin it is."""
    min_x, min_y, max_x, max_y = outline.bounds
    fractions = (np.indices((_SAMPLES_PER_SIDE,) * 2).reshape(2, -1).T + 0.5) / _SAMPLES_PER_SIDE
    points = fractions * (max_x - min_x, max_y - min_y) + (min_x, min_y)
    points = points[shapely.contains_xy(outline, points)]
    if len(points) >= _SAMPLES_PER_SIDE:
        return points
    boundary_fractions = np.linspace(0, 1, 4 * _SAMPLES_PER_SIDE)
    return shapely.get_coordinates(
        shapely.line_interpolate_point(outline.boundary, boundary_fractions, normalized=True)
    )
