"""A multi-object tracker for static defects, which works on the ground plane (tracking by detection)."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.camera import Camera, Projection, compute_center_resolution
from skymend_client.geometry.parallax import ParallaxEstimator, Viewpoint
from skymend_client.imaging.grades import compute_grade
from skymend_client.inspection.analysis.association import Observation, TrackAssociator
from skymend_client.inspection.analysis.config import TRACKER_CONFIG
from skymend_client.inspection.analysis.coverage_accumulator import CoverageAccumulator
from skymend_client.inspection.analysis.defect_track import DefectTrack, GroundDetection
from skymend_client.inspection.analysis.frame_selection import SelectedFrame
from skymend_client.inspection.analysis.scene import Detection, FrameResult
from skymend_client.inspection.analysis.thumbnails import Thumbnail, ThumbnailStore
from skymend_client.inspection.analysis.track_views import (
    align_best_view,
    find_redundant_views,
    is_view_needed,
    partition_track,
    score_view,
)
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Defect

_PARALLAX_IMAGE_SIDE_PX = 960
_MIN_CAMERA_PATH_STEP_M = 1
_MAX_MOSAIC_SIDE_PX = 4096


@dataclass(frozen=True)
class TrackerUpdate:
    """The effect of one frame on the tracks."""

    updated_tracks: list[tuple[bool, DefectTrack]]
    """The tracks that were detected in the frame, each as (is_georeferenced, track)."""
    merged_ids: dict[str, str]
    """The surviving defect id for each id that was merged away."""


def format_defect_id(track_id: int) -> str:
    return f"D{track_id:04}"


def _fits_orthophoto_mosaic(track: DefectTrack, thumbnail: Thumbnail) -> bool:
    left, top, right, bottom = thumbnail.image.box_px
    pixel_size = math.sqrt(thumbnail.footprint.area / (right - left) / (bottom - top))
    extent = np.ptp(np.reshape(track.state_estimate.outline.bounds, (2, 2)), axis=0).max()
    return thumbnail.is_orthophoto and extent < _MAX_MOSAIC_SIDE_PX * pixel_size


class DefectTracker:
    """Tracks defects on the ground plane and on the mosaic plane, and accumulates the coverage of both.

    `get_observation_count(is_georeferenced, x, y)` returns the total weight of the frames that covered a point.
    """

    def __init__(
        self, thumbnails: ThumbnailStore, get_observation_count: Callable[[bool, float, float], float]
    ) -> None:
        self.frame_count = 0
        self.camera_path_m: list[tuple[float, float]] = []
        self._thumbnails = thumbnails
        self._get_observation_count = get_observation_count
        self._views: defaultdict[int, list[Thumbnail]] = defaultdict(list)
        self._listings: dict[int, list[Defect]] = {}
        """The defects of each track that has not changed since the last `build_results`."""
        self._cumulative_weight = 0.0
        self._parallax = ParallaxEstimator()
        track_ids = itertools.count(1)
        # Both maps are keyed by is_georeferenced.
        self._associators = {True: TrackAssociator(track_ids), False: TrackAssociator(track_ids)}
        self._coverages: dict[bool, CoverageAccumulator] = {}

    def update_tracks(self, selected: SelectedFrame, result: FrameResult) -> TrackerUpdate:
        """Associate the detections in `result` with the tracks. Frames must arrive in order."""
        projection = selected.projection
        is_georeferenced = projection.is_georeferenced
        self.frame_count += 1
        self._cumulative_weight += selected.weight
        if isinstance(projection, Camera):
            self._extend_camera_path(projection)

        detections, observations = self._build_observations(selected, result)
        tile_px = math.sqrt(math.prod(projection.size) / math.prod(selected.grid))
        gate_distance = TRACKER_CONFIG.gate_tile_fraction * compute_center_resolution(projection) * tile_px
        indices_by_track, merged_ids = self._associators[is_georeferenced].associate_observations(
            observations, gate_distance, selected.weight, selected.frame.time_s
        )

        for merged_id, surviving_id in merged_ids.items():
            self._views[surviving_id] += self._views.pop(merged_id, [])
            self._listings.pop(merged_id, None)
        for track, indices in indices_by_track.items():
            self._listings.pop(track.track_id, None)
            indices = [index for index in indices if detections[index].object == track.object_name] or indices
            # A listed building has at least one view that shows its damage.
            if not track.is_building or max(detections[index].confidence for index in indices) > 0.5:
                fragments = [observations[index].detection for index in indices]
                self._add_view(track, selected, [detections[index] for index in indices], fragments)
        return TrackerUpdate(
            [(is_georeferenced, track) for track in indices_by_track if track.is_damaged],
            {format_defect_id(merged): format_defect_id(surviving) for merged, surviving in merged_ids.items()},
        )

    def update_coverage(self, selected: SelectedFrame, result: FrameResult) -> None:
        """Add the frame's surfaces to the coverage, and store it as an overview if it shows new ground."""
        is_georeferenced = selected.projection.is_georeferenced
        if is_georeferenced not in self._coverages:
            self._coverages[is_georeferenced] = CoverageAccumulator(is_georeferenced, selected.cell_size)
        if self._coverages[is_georeferenced].add_frame(selected, result):
            self._thumbnails.add_overview(selected)

    def list_tracks(self) -> list[tuple[bool, DefectTrack]]:
        """Return every track, confirmed or not, as (is_georeferenced, track)."""
        return [
            (is_georeferenced, track)
            for is_georeferenced, associator in self._associators.items()
            for track in associator.tracks.values()
        ]

    def is_confirmed(self, is_georeferenced: bool, track: DefectTrack) -> bool:
        centre = track.state_estimate.outline.centroid
        return track.is_damaged and track.is_confirmed(
            self._get_observation_count(is_georeferenced, centre.x, centre.y)
        )

    def build_results(self) -> tuple[list[Defect], list[tuple[bool, float, float]]]:
        """Return the defects of the confirmed tracks, and (is_georeferenced, x, y) for each unconfirmed track."""
        defects = []
        unconfirmed_tracks = []
        for is_georeferenced, track in self.list_tracks():
            if self.is_confirmed(is_georeferenced, track):
                if track.track_id not in self._listings:
                    self._listings[track.track_id] = self._build_listings(track)
                defects += self._listings[track.track_id]
            elif track.is_damaged:
                centre = track.state_estimate.outline.centroid
                unconfirmed_tracks.append((is_georeferenced, centre.x, centre.y))
        return defects, unconfirmed_tracks

    def build_defect(self, track: DefectTrack) -> Defect:
        """Return the whole of `track` as one defect, with its best thumbnail."""
        estimate = track.state_estimate
        part = align_best_view(track, self._views[track.track_id])
        return Defect(
            id=format_defect_id(track.track_id),
            object=track.object_name,
            grade=compute_grade(estimate.damage_ratio),
            damage_ratio=estimate.damage_ratio,
            confidence=track.mean_confidence,
            outline=estimate.outline,
            outlined=estimate.has_mask,
            picture=part.image,
            mask=part.thumbnail.mask_path,
            sightings=track.detection_count,
            uncertainty_m=estimate.uncertainty_m,
            height_m=track.height_m,
            suspected=track.is_suspected,
            whole_building=track.is_building,
        )

    def build_coverage(self) -> Coverage | None:
        """Return the ground plane's coverage if any frame was georeferenced, else the mosaic plane's."""
        accumulator = self._coverages.get(True) or self._coverages.get(False)
        return accumulator.build_coverage() if accumulator else None

    def _add_view(
        self, track: DefectTrack, selected: SelectedFrame, detections: list[Detection], fragments: list[GroundDetection]
    ) -> None:
        """Store a thumbnail of `detections`, which project to `fragments`, if `track` needs it."""
        union = reduce(GroundDetection.merge_detection, sorted(fragments, key=lambda fragment: -fragment.outline.area))
        score = score_view(union, sum(detection.outline_px.area for detection in detections))
        views = self._views[track.track_id]
        if is_view_needed(track, views, union, score):
            views.append(self._thumbnails.create_thumbnail(track.track_id, selected, detections, union, score))
            for view in find_redundant_views(track, views):
                views.remove(view)
                self._thumbnails.remove_thumbnail(view)

    def _build_listings(self, track: DefectTrack) -> list[Defect]:
        """Return `track` as defects whose outlines are their masks. A building or a window's seam divides none."""
        views = self._views[track.track_id]
        is_joined = track.is_building or _fits_orthophoto_mosaic(track, views[0])
        parts = partition_track(track, views, is_joined)
        images = [
            (part.image, self._thumbnails.cut_mask(part.thumbnail, part.to_plane, part.excluded_region))
            if part.excluded_region
            else (part.image, part.thumbnail.mask_path)
            for part in parts
        ]
        outlines = [part.outline for part in parts]
        if is_joined and len(parts) > 1:
            images = [self._thumbnails.compose_mosaic(images)]
            outlines = [homography.repair_polygons(shapely.union_all(outlines))]
        defect = self.build_defect(track)
        return [
            defect.model_copy(
                update={
                    "id": f"{defect.id}-{number}" if number > 1 else defect.id,
                    "outline": outline,
                    "picture": image,
                    "mask": mask_path,
                }
            )
            for number, (outline, (image, mask_path)) in enumerate(zip(outlines, images, strict=True), 1)
        ]

    def _extend_camera_path(self, camera: Camera) -> None:
        east_m, north_m = camera.position_m[:2]
        if not self.camera_path_m or math.dist(self.camera_path_m[-1], (east_m, north_m)) > _MIN_CAMERA_PATH_STEP_M:
            self.camera_path_m.append((round(east_m, 2), round(north_m, 2)))

    def _build_observations(
        self, selected: SelectedFrame, result: FrameResult
    ) -> tuple[list[Detection], list[Observation]]:
        """Return the detections of `result` that project onto the plane, and an observation for each."""
        projection = selected.projection
        viewpoint = None
        if isinstance(projection, Camera) and self._parallax.needs_viewpoint(projection):
            viewpoint = Viewpoint(projection, selected.frame.read_gray(_PARALLAX_IMAGE_SIDE_PX))
        detections = []
        observations = []
        for detection in result.detections:
            if ground_detection := self._project_detection(detection, projection):
                height_m = self._parallax.estimate_height_m(viewpoint, ground_detection.outline) if viewpoint else None
                detections.append(detection)
                observations.append(Observation(ground_detection, detection.confidence, height_m))
        if viewpoint:
            self._parallax.add_viewpoint(viewpoint)
        return detections, observations

    def _project_detection(self, detection: Detection, projection: Projection) -> GroundDetection | None:
        """Project `detection` onto the plane. Return None if no valid area remains."""
        outline_px = detection.outline_px
        is_truncated = detection.is_truncated
        camera = projection if isinstance(projection, Camera) else None
        if camera and not camera.valid_region.covers(outline_px.envelope):
            outline_px = homography.repair_polygons(outline_px.intersection(camera.valid_region))
            is_truncated |= outline_px.area < TRACKER_CONFIG.min_valid_area_fraction * detection.outline_px.area
        if outline_px.is_empty:
            return None
        outline = shapely.transform(outline_px, projection.to_plane)
        if not np.isfinite(shapely.get_coordinates(outline)).all():
            return None
        outline = homography.repair_polygons(outline)
        if outline.is_empty:
            return None
        centre_offset = shapely.get_coordinates(outline_px.centroid) / projection.size - 0.5
        eccentricity = float(np.linalg.norm(centre_offset) / math.sqrt(0.5))
        return GroundDetection(
            outline=outline,
            object_name=detection.object,
            damage_ratio=detection.damage_ratio,
            frame_number=self.frame_count,
            is_truncated=is_truncated,
            has_mask=detection.has_mask,
            quality=1 - eccentricity - math.log2(outline.area / detection.outline_px.area) / 2,
            camera_position_m=camera.position_m if camera and not camera.surface.measured else None,
            uncertainty_m=projection.estimate_uncertainty_m(shapely.get_coordinates(outline.centroid)[0]),
            cumulative_weight=self._cumulative_weight,
            is_building=detection.is_building,
            is_suspected=detection.is_suspected,
        )
