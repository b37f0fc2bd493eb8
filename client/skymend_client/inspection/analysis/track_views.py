"""Choose the thumbnails that show a track, so that every listed outline lies within its own thumbnail.

Most tracks need one. A defect that no frame showed whole, such as a long crack, is partitioned among several.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.homography import Matrix
from skymend_client.inspection.analysis.config import TRACKER_CONFIG
from skymend_client.inspection.analysis.defect_track import DefectTrack, GroundDetection
from skymend_client.inspection.analysis.thumbnails import Thumbnail
from skymend_client.inspection.results.record import ImageRecord


@dataclass(frozen=True, eq=False)
class TrackPart:
    """The part of a track that `thumbnail` shows, and that no earlier part does."""

    thumbnail: Thumbnail
    to_plane: Matrix
    """From the thumbnail's pixels to the plane, corrected for the track's height and position."""
    outline: shapely.Geometry
    excluded_region: shapely.Geometry | None = None
    """The region of the plane that earlier parts show, if it cuts the thumbnail's outline."""

    @property
    def image(self) -> ImageRecord:
        return self.thumbnail.image.model_copy(update={"to_plane": tuple(self.to_plane.ravel().tolist())})


def score_view(detection: GroundDetection, area_px: float) -> float:
    """Prefer a mask, then a complete outline, then a central, fine and large view."""
    return 10 * detection.has_mask + 2 * (not detection.is_truncated) + detection.quality + 0.5 * math.log(area_px)


def is_view_needed(
    track: DefectTrack, thumbnails: Sequence[Thumbnail], detection: GroundDetection, score: float
) -> bool:
    """Return whether `detection` is a clearly better view of `track` than `thumbnails`, or shows more of it."""
    min_score = max((thumbnail.score for thumbnail in thumbnails), default=-math.inf)
    if score >= min_score + TRACKER_CONFIG.min_thumbnail_score_gain:
        return True
    return _extends_views(track, detection, thumbnails)


def find_redundant_views(track: DefectTrack, thumbnails: Sequence[Thumbnail]) -> list[Thumbnail]:
    """Return the `thumbnails` that the last one makes redundant. The best is never among them."""
    newest_footprint = thumbnails[-1].footprint
    remaining = sorted(thumbnails, key=lambda thumbnail: thumbnail.score)
    redundant = []
    for thumbnail in remaining[:-1]:
        if thumbnail is not thumbnails[-1] and thumbnail.footprint.intersects(newest_footprint):
            others = [other for other in remaining if other is not thumbnail]
            if not _extends_views(track, thumbnail.detection, others):
                remaining = others
                redundant.append(thumbnail)
    return redundant


def align_best_view(track: DefectTrack, thumbnails: Sequence[Thumbnail]) -> TrackPart:
    """Return the best of `thumbnails`, moved to the position that all views of `track` give."""
    thumbnail = max(thumbnails, key=lambda thumbnail: thumbnail.score)
    estimate = track.state_estimate
    alignment = thumbnail.detection.compute_parallax_correction(track.height_m or 0.0)
    if not (estimate.is_truncated or thumbnail.detection.is_truncated):
        centre = shapely.get_coordinates(thumbnail.detection.outline.centroid)
        offset = shapely.get_coordinates(estimate.outline.centroid) - homography.transform_points(alignment, centre)
        alignment = homography.make_translation(*offset[0]) @ alignment
    return _create_part(thumbnail, alignment)


def partition_track(track: DefectTrack, thumbnails: Sequence[Thumbnail], is_contiguous: bool) -> list[TrackPart]:
    """Return the parts of `track`, largest first.

    Unless they must be contiguous, they are kept apart by the position uncertainty, so that none repeats another.
    """
    best_part = align_best_view(track, thumbnails)
    estimate = track.state_estimate
    min_area = TRACKER_CONFIG.min_whole_view_fraction * estimate.outline.area
    if not estimate.is_truncated and best_part.outline.area >= min_area:
        return [best_part]
    candidates = [
        _create_part(thumbnail, thumbnail.detection.compute_parallax_correction(track.height_m or 0.0))
        for thumbnail in [other for other in thumbnails if _is_comparable(other.detection, estimate)] or thumbnails
    ]
    parts: list[TrackPart] = []
    for part in sorted(candidates, key=lambda part: -part.outline.area):
        detection = part.thumbnail.detection
        shown_region = _unite_footprints(track, detection, [earlier.thumbnail for earlier in parts], not is_contiguous)
        remainder = homography.repair_polygons(part.outline.difference(shown_region))
        if not parts or _is_significant(track, remainder):
            is_cut = shown_region.intersects(part.outline)
            parts.append(TrackPart(part.thumbnail, part.to_plane, remainder, shown_region if is_cut else None))
    return parts


def _create_part(thumbnail: Thumbnail, alignment: Matrix) -> TrackPart:
    outline = homography.repair_polygons(homography.transform_geometry(alignment, thumbnail.detection.outline))
    return TrackPart(thumbnail, alignment @ np.reshape(thumbnail.image.to_plane, (3, 3)), outline)


def _extends_views(track: DefectTrack, detection: GroundDetection, thumbnails: Sequence[Thumbnail]) -> bool:
    if detection.has_mask < any(thumbnail.detection.has_mask for thumbnail in thumbnails):
        return False
    comparable = [thumbnail for thumbnail in thumbnails if _is_comparable(thumbnail.detection, detection)]
    shown_region = _unite_footprints(track, detection, comparable, False)
    outline = detection.project_outline(track.height_m or 0.0)
    return not shown_region.covers(outline.envelope) and _is_significant(track, outline.difference(shown_region))


def _unite_footprints(
    track: DefectTrack, detection: GroundDetection, thumbnails: Sequence[Thumbnail], has_margin: bool
) -> shapely.Geometry:
    """Return the ground that `thumbnails` show near `detection`. Those of its own frame show other fragments."""
    height_m = track.height_m or 0.0
    margin = (detection.uncertainty_m or 0) * has_margin
    footprints = [
        homography.transform_geometry(thumbnail.detection.compute_parallax_correction(height_m), thumbnail.footprint)
        for thumbnail in thumbnails
        if thumbnail.detection.frame_number != detection.frame_number
    ]
    is_near = shapely.dwithin(footprints, detection.project_outline(height_m).envelope, margin)
    region = shapely.union_all(np.array(footprints, object)[is_near])
    return region.buffer(margin, join_style="mitre") if margin else region


def _is_comparable(first: GroundDetection, second: GroundDetection) -> bool:
    return (first.has_mask, first.object_name) == (second.has_mask, second.object_name)


def _is_significant(track: DefectTrack, region: shapely.Geometry) -> bool:
    """Return whether `region` has more outline than the jitter at a thumbnail's edge explains."""
    return region.length > TRACKER_CONFIG.min_part_perimeter_gates * track.gate_distance
