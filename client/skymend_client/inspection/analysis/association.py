"""Data association: assign each frame's detections to tracks.

Defects are static, so there is no motion model. A frame is associated in three stages:

1. Gating finds the tracks whose bounding boxes are within each observation's search radius.
2. Matching assigns an observation to a track that it overlaps, and merges the tracks that it bridges.
3. An unmatched observation re-identifies a track that GPS drift has displaced, or else starts a new track.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import shapely

from skymend_client.inspection.analysis.config import TRACKER_CONFIG
from skymend_client.inspection.analysis.defect_track import DefectTrack, GroundDetection


@dataclass(frozen=True, eq=False)
class Observation:
    """A detection with its confidence and, where parallax gave one, its height."""

    detection: GroundDetection
    confidence: float
    height_m: float | None = None


class TrackAssociator:
    """Owns the tracks of one plane. New tracks take their ids from `track_ids`."""

    def __init__(self, track_ids: Iterator[int] | None = None) -> None:
        self.tracks: dict[int, DefectTrack] = {}
        self._track_ids = track_ids or itertools.count(1)
        self._track_bounds = np.full((64, 4), np.nan)
        """Indexed by track id. NaN where there is no track."""

    def associate_observations(
        self, observations: list[Observation], gate_distance: float, frame_weight: float, time_s: float | None
    ) -> tuple[dict[DefectTrack, list[int]], dict[int, int]]:
        """Update the tracks with one frame's `observations`. `gate_distance` is in plane units.

        Return each updated track with the indices of its observations, and a map from each merged track's id to the id
        of the surviving track.
        """
        if not observations:
            return {}, {}
        candidate_ids = self._gate_observations(observations, gate_distance)
        assignments, merged_ids = self._match_overlapping_tracks(observations, candidate_ids)
        self._assign_unmatched_observations(observations, candidate_ids, assignments, gate_distance, time_s)

        indices_by_track: dict[DefectTrack, list[int]] = {}
        for index, track_id in assignments.items():
            indices_by_track.setdefault(self.tracks[track_id], []).append(index)
        for track, indices in indices_by_track.items():
            assigned = [observations[index] for index in indices]
            track.add_detections(
                [observation.detection for observation in assigned],
                max(observation.confidence for observation in assigned),
                frame_weight,
                [observation.height_m for observation in assigned if observation.height_m is not None],
            )
            track.last_seen_time_s = time_s
            self._update_bounds(track)
        return indices_by_track, merged_ids

    def _gate_observations(self, observations: list[Observation], gate_distance: float) -> list[list[int]]:
        """Return the ids of each observation's candidate tracks."""
        search_boxes = shapely.bounds([observation.detection.outline for observation in observations])
        radii = np.array([gate_distance + _compute_search_radius(observation) for observation in observations])[:, None]
        search_boxes += np.hstack([-radii, -radii, radii, radii])
        frame_box = np.r_[search_boxes[:, :2].min(axis=0), search_boxes[:, 2:].max(axis=0)]
        nearby_ids = self._find_tracks_in_box(frame_box, np.arange(len(self._track_bounds)))
        return [self._find_tracks_in_box(box, nearby_ids).tolist() for box in search_boxes]

    def _match_overlapping_tracks(
        self, observations: list[Observation], candidate_ids: list[list[int]]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """Return the track id for each matched observation's index, and the surviving id for each merged id."""
        assignments: dict[int, int] = {}
        merged_ids: dict[int, int] = {}
        for index, observation in enumerate(observations):
            current_ids = sorted({merged_ids.get(track_id, track_id) for track_id in candidate_ids[index]})
            matches = [
                self.tracks[track_id] for track_id in current_ids if _is_match(self.tracks[track_id], observation)
            ]
            if not matches:
                continue
            primary = matches[0]
            for other in matches[1:]:
                # A detection without a mask is a whole tile, which is too coarse to merge tracks. Tracks of different
                # objects stay separate, as where a roof meets a lawn, and so do adjacent buildings.
                is_building = primary.is_building or other.is_building or observation.detection.is_building
                if observation.detection.has_mask and other.object_name == primary.object_name and not is_building:
                    primary.merge_track(self.tracks.pop(other.track_id))
                    self._track_bounds[other.track_id] = np.nan
                    merged_ids = {
                        merged_id: primary.track_id if surviving_id == other.track_id else surviving_id
                        for merged_id, surviving_id in merged_ids.items()
                    }
                    merged_ids[other.track_id] = primary.track_id
                elif other.object_name == observation.detection.object_name != primary.object_name:
                    primary = other
            assignments[index] = primary.track_id
        return {index: merged_ids.get(track_id, track_id) for index, track_id in assignments.items()}, merged_ids

    def _assign_unmatched_observations(
        self,
        observations: list[Observation],
        candidate_ids: list[list[int]],
        assignments: dict[int, int],
        gate_distance: float,
        time_s: float | None,
    ) -> None:
        """Complete `assignments` by re-identifying an unmatched track, or by starting a new one."""
        new_tracks: list[DefectTrack] = []
        for index, observation in enumerate(observations):
            if index in assignments:
                continue
            unmatched_tracks = [
                self.tracks[track_id]
                for track_id in candidate_ids[index]
                if track_id in self.tracks and track_id not in assignments.values()
            ]
            # The masks of two objects may both cover one defect.
            duplicates = (
                track
                for track in new_tracks
                if track.object_name != observation.detection.object_name and _is_match(track, observation)
            )
            track = _reidentify_track(observation, unmatched_tracks, time_s) or next(duplicates, None)
            if track is None:
                track = DefectTrack(next(self._track_ids), gate_distance, observation.detection)
                self.tracks[track.track_id] = track
                new_tracks.append(track)
            assignments[index] = track.track_id

    def _find_tracks_in_box(self, box: np.ndarray, track_ids: np.ndarray) -> np.ndarray:
        bounds = self._track_bounds[track_ids]
        return track_ids[(bounds[:, :2] <= box[2:]).all(axis=1) & (bounds[:, 2:] >= box[:2]).all(axis=1)]

    def _update_bounds(self, track: DefectTrack) -> None:
        while track.track_id >= len(self._track_bounds):
            self._track_bounds = np.vstack([self._track_bounds, np.full_like(self._track_bounds, np.nan)])
        outlines = [track.state_estimate.outline, track.last_detection.outline]
        self._track_bounds[track.track_id] = shapely.total_bounds(outlines)


def _compute_max_drift_m(detection: GroundDetection) -> float:
    return min(TRACKER_CONFIG.max_drift_m, 2 * (detection.uncertainty_m or 0))


def _compute_search_radius(observation: Observation) -> float:
    """Return how far GPS drift and parallax may have displaced `observation` from its defect."""
    detection = observation.detection
    if detection.camera_position_m is None:
        return _compute_max_drift_m(detection)
    nadir_distance_m = detection.outline.distance(shapely.Point(detection.camera_position_m[:2]))
    return (
        TRACKER_CONFIG.max_drift_m
        + TRACKER_CONFIG.parallax_per_nadir_distance * nadir_distance_m
        + TRACKER_CONFIG.parallax_per_camera_height * detection.camera_position_m[2]
    )


def _is_match(track: DefectTrack, observation: Observation) -> bool:
    """Return whether `observation` overlaps the estimate or the last detection of `track`, at the track's height."""
    detection = observation.detection
    if track.is_building != detection.is_building:
        return False
    estimate = track.state_estimate
    height_m = track.height_m if track.height_m is not None else observation.height_m or 0.0
    outline = detection.project_outline(height_m)
    is_comparable = track.object_name == detection.object_name and detection.has_mask and estimate.has_mask
    is_comparable &= not detection.is_building  # Buildings adjoin, so only an overlap identifies one.
    for track_outline in (estimate.outline, track.last_detection.project_outline(height_m)):
        if is_comparable:
            if shapely.dwithin(track_outline, outline, track.gate_distance / 2):
                return True
        elif track_outline.intersects(outline):
            min_overlap_area = TRACKER_CONFIG.min_overlap_fraction * min(track_outline.area, outline.area)
            if track_outline.intersection(outline).area > min_overlap_area:
                return True
    return False


def _reidentify_track(
    observation: Observation, unmatched_tracks: list[DefectTrack], time_s: float | None
) -> DefectTrack | None:
    """Return the nearest similar track from an earlier pass that GPS drift could have displaced to `observation`."""
    detection = observation.detection
    min_area_ratio, max_area_ratio = TRACKER_CONFIG.reidentification_area_ratios
    best_track = None
    best_cost = _compute_max_drift_m(detection)
    for track in unmatched_tracks:
        is_same_pass = (
            time_s is not None
            and track.last_seen_time_s is not None
            and time_s - track.last_seen_time_s < TRACKER_CONFIG.min_pass_interval_s
        )
        if track.object_name != detection.object_name or track.is_building != detection.is_building or is_same_pass:
            continue
        outline = detection.project_outline(track.height_m or observation.height_m or 0.0)
        estimate = track.state_estimate
        if detection.is_truncated or estimate.is_truncated:
            cost = 2 * outline.distance(estimate.outline)
        elif min_area_ratio < outline.area / estimate.outline.area < max_area_ratio:
            cost = outline.centroid.distance(estimate.outline.centroid)
        else:
            continue
        if cost < best_cost:
            best_track = track
            best_cost = cost
    return best_track
