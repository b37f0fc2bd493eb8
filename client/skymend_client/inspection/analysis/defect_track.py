"""The state of one tracked defect, and the estimate of its outline from many detections."""

import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.homography import Matrix
from skymend_client.geometry.parallax import triangulate_height_m
from skymend_client.inspection.analysis.config import TRACKER_CONFIG


@dataclass(frozen=True, eq=False)
class GroundDetection:
    """A detection projected onto the plane, on the assumption that it lies on the terrain surface."""

    outline: shapely.Geometry
    object_name: str
    damage_ratio: float
    frame_number: int
    is_truncated: bool
    has_mask: bool
    quality: float
    """Higher by 1 at the frame's centre than at its corner, and by 1 for each halving of the ground sample distance."""
    camera_position_m: tuple[float, float, float] | None = None
    """Set only while parallax may still show that the detection lies above the surface."""
    uncertainty_m: float | None = None
    cumulative_weight: float = 0.0
    """The total weight of the frames up to this one, which serves as a clock."""
    is_building: bool = False
    is_suspected: bool = False

    def compute_parallax_correction(self, height_m: float) -> Matrix:
        """Return the homography to where the same rays meet the level `height_m`: a scaling about the nadir."""
        if not height_m or self.camera_position_m is None:
            return np.eye(3)
        east_m, north_m, camera_height_m = self.camera_position_m
        scale = max(TRACKER_CONFIG.min_parallax_scale, 1 - height_m / camera_height_m)
        return (
            homography.make_translation(east_m, north_m)
            @ homography.make_scaling(scale, scale)
            @ homography.make_translation(-east_m, -north_m)
        )

    def project_outline(self, height_m: float) -> shapely.Geometry:
        """Return the outline of this detection if it lies `height_m` above the surface."""
        if not (height_m and self.camera_position_m):
            return self.outline
        return homography.transform_geometry(self.compute_parallax_correction(height_m), self.outline)

    def merge_detection(self, other: "GroundDetection") -> "GroundDetection":
        """Return the union with `other`, which comes from the same frame."""
        return replace(
            self,
            outline=self.outline.union(other.outline),
            damage_ratio=max(self.damage_ratio, other.damage_ratio),
            is_truncated=self.is_truncated or other.is_truncated,
        )


@dataclass(eq=False)
class DefectTrack:
    """One static defect: detection counts, class votes, and a bounded sample of its outlines and heights."""

    track_id: int
    gate_distance: float
    """In plane units. Outlines that are closer than this belong to the same defect."""
    last_detection: GroundDetection
    last_seen_time_s: float | None = None
    """None for photos and orthophotos."""
    detection_count: int = 0
    """The number of frames in which it was detected."""
    weighted_detection_count: float = 0.0
    max_frame_weight: float = 0.0
    weighted_confidence_sum: float = 0.0
    object_votes: Counter[str] = field(default_factory=Counter)
    height_samples_m: list[float] = field(default_factory=list)
    complete_samples: list[GroundDetection] = field(default_factory=list)
    partial_samples: list[GroundDetection] = field(default_factory=list)
    best_views: list[tuple[float, float]] = field(default_factory=list)
    """For a building: the quality and the probability of damage of each of its best views."""
    is_suspected: bool = True
    """Whether all of its detections are."""
    _count_at_last_sample: float = -1.0

    def add_detections(
        self, detections: list[GroundDetection], confidence: float, frame_weight: float, heights_m: list[float]
    ) -> None:
        """Update the track with its `detections` in one frame, and with any `heights_m` measured by parallax."""
        if detections[0].is_building:
            frame_weight = 1.0  # Buildings are classified only in independent frames.
        self.is_suspected &= all(detection.is_suspected for detection in detections)
        self.detection_count += 1
        self.weighted_detection_count += frame_weight
        self.max_frame_weight = max(self.max_frame_weight, frame_weight)
        self.weighted_confidence_sum += confidence * frame_weight
        if self.is_building:
            quality = max(detection.quality - 3 * detection.is_truncated for detection in detections)
            views = sorted([*self.best_views, (quality, confidence)], reverse=True)
            # A view that is far worse than the best, such as one cut by the frame's edge, does not vote.
            self.best_views = [view for view in views if view[0] > views[0][0] - 1.5][
                : TRACKER_CONFIG.building_view_count
            ]
        if heights_m:
            self.height_samples_m = [*self.height_samples_m, *heights_m][-TRACKER_CONFIG.max_height_samples :]
            self._invalidate_estimate()
        detections_by_object: dict[str, list[GroundDetection]] = {}
        for detection in [detection for detection in detections if detection.has_mask] or detections:
            detections_by_object.setdefault(detection.object_name, []).append(detection)
        is_sample_due = self.weighted_detection_count - self._count_at_last_sample >= TRACKER_CONFIG.sample_interval
        for object_name, fragments in detections_by_object.items():
            self.last_detection = max(fragments, key=lambda fragment: fragment.outline.area)
            self.object_votes[object_name] += frame_weight * confidence  # type: ignore[assignment]
            if is_sample_due or not (self.complete_samples or self.last_detection.is_truncated):
                self._count_at_last_sample = self.weighted_detection_count
                sample = replace(
                    self.last_detection,
                    outline=shapely.union_all([fragment.outline for fragment in fragments]),
                    is_truncated=any(fragment.is_truncated for fragment in fragments),
                )
                self._triangulate_height(sample)
                self._add_sample(sample)

    def merge_track(self, other: "DefectTrack") -> None:
        """Merge `other`, which is a fragment of the same defect.

        Fragments are mostly detected in the same frames, so the larger count is taken, not the sum.
        """
        if other.weighted_detection_count > self.weighted_detection_count:
            self.detection_count = other.detection_count
            self.weighted_detection_count = other.weighted_detection_count
            self.weighted_confidence_sum = other.weighted_confidence_sum
        self.max_frame_weight = max(self.max_frame_weight, other.max_frame_weight)
        self.is_suspected &= other.is_suspected
        self.object_votes += other.object_votes
        self.height_samples_m += other.height_samples_m
        for sample in (*other.complete_samples, *other.partial_samples):
            for own_sample in self.complete_samples:
                if (own_sample.frame_number, own_sample.object_name) == (sample.frame_number, sample.object_name):
                    self.complete_samples.remove(own_sample)
                    self._add_sample(own_sample.merge_detection(sample))
                    break
            else:
                self._add_sample(sample)

    def is_confirmed(self, observation_count: float) -> bool:
        """Return whether the track was detected in enough of the `observation_count` frames that covered it.

        Video is subsampled, so a video track is allowed one missed detection, and an image track half of one.
        """
        is_video = self.last_seen_time_s is not None
        miss_allowance = self.max_frame_weight if is_video else self.max_frame_weight / 2
        counted_observations = min(observation_count, TRACKER_CONFIG.max_counted_observations)
        required_count = TRACKER_CONFIG.min_detection_rate * counted_observations
        return self.weighted_detection_count + miss_allowance >= required_count

    @property
    def object_name(self) -> str:
        return self.object_votes.most_common(1)[0][0] if self.object_votes else self.last_detection.object_name

    @property
    def is_building(self) -> bool:
        return self.last_detection.is_building

    @property
    def is_damaged(self) -> bool:
        """Every building is tracked, and its best views decide. Any other track is a defect."""
        return not self.is_building or self.mean_confidence > 0.5

    @property
    def mean_confidence(self) -> float:
        if self.best_views:
            return statistics.fmean(probability for _, probability in self.best_views)
        return self.weighted_confidence_sum / self.weighted_detection_count

    @property
    def height_m(self) -> float | None:
        """The median height sample. Of two middle samples, it is the one nearer the surface."""
        if not self.height_samples_m:
            return None
        return min(statistics.median_low(self.height_samples_m), statistics.median_high(self.height_samples_m), key=abs)

    @cached_property
    def state_estimate(self) -> GroundDetection:
        """The defect, corrected for parallax: the median complete sample, or else the union of all samples."""
        height_m = self.height_m or 0.0
        samples = [*self.complete_samples, *self.partial_samples] or [self.last_detection]
        samples = [sample for sample in samples if sample.has_mask] or samples
        samples = [sample for sample in samples if sample.object_name == self.object_name] or samples
        samples = [
            replace(sample, outline=sample.project_outline(height_m), camera_position_m=None) for sample in samples
        ]
        if len(samples) == 1:
            return samples[0]
        uncertainty_m = min(
            (sample.uncertainty_m for sample in samples if sample.uncertainty_m is not None), default=None
        )
        if median_sample := _estimate_median_sample(samples, self.gate_distance + (uncertainty_m or 0)):
            return replace(median_sample, uncertainty_m=uncertainty_m)
        return replace(
            samples[0],
            outline=homography.repair_polygons(shapely.union_all([sample.outline for sample in samples])),
            damage_ratio=max(sample.damage_ratio for sample in samples),
            is_truncated=True,
            uncertainty_m=uncertainty_m,
        )

    def _triangulate_height(self, sample: GroundDetection) -> None:
        """Add a height from `sample` and an earlier complete sample of the same pass.

        This works where the images have too little texture for patch matching.
        """
        if not sample.camera_position_m or not sample.has_mask or sample.is_truncated:
            return
        min_area_ratio, max_area_ratio = TRACKER_CONFIG.triangulation_area_ratios
        for earlier in sorted(self.complete_samples, key=lambda earlier: earlier.frame_number):
            if (
                earlier.camera_position_m
                and sample.cumulative_weight - earlier.cumulative_weight < TRACKER_CONFIG.max_triangulation_interval
                and min_area_ratio < earlier.outline.area / sample.outline.area < max_area_ratio
            ):
                camera_positions_m = np.array([sample.camera_position_m, earlier.camera_position_m])
                centres_m = shapely.get_coordinates(shapely.centroid([sample.outline, earlier.outline]))
                if (height_m := triangulate_height_m(camera_positions_m, centres_m)) is not None:
                    self.height_samples_m.append(height_m)
                    return

    def _add_sample(self, sample: GroundDetection) -> None:
        if sample.is_truncated:
            self._add_partial_sample(sample)
            return
        ranked = sorted([*self.complete_samples, sample], key=lambda other: (not other.has_mask, -other.quality))
        self.complete_samples = ranked[: TRACKER_CONFIG.max_complete_samples]
        self._invalidate_estimate()

    def _add_partial_sample(self, sample: GroundDetection) -> None:
        """Store the truncated `sample` if it extends the earlier ones. Too many are collapsed into their union."""
        height_m = self.height_m or 0.0
        new_region = sample.project_outline(height_m)
        min_new_area = min(TRACKER_CONFIG.min_new_area_fraction * new_region.area, 4 * self.gate_distance**2)
        for other in self.partial_samples:
            if other.has_mask >= sample.has_mask and other.object_name == sample.object_name:
                new_region = new_region.difference(other.project_outline(height_m))
        # A sliver is edge jitter. Storing it would make the union grow with every frame.
        is_sliver = new_region.area < 0.1 * self.gate_distance * new_region.length
        if self.partial_samples and (new_region.area < min_new_area or is_sliver):
            return
        self.partial_samples.append(sample)
        same_object = [other for other in self.partial_samples if other.object_name == sample.object_name]
        if len(same_object) > TRACKER_CONFIG.max_partial_samples:
            union = replace(
                sample,
                outline=shapely.union_all([other.project_outline(height_m) for other in same_object]),
                damage_ratio=max(other.damage_ratio for other in same_object),
                camera_position_m=None,
            )
            self.partial_samples = [*(other for other in self.partial_samples if other not in same_object), union]
        self._invalidate_estimate()

    def _invalidate_estimate(self) -> None:
        vars(self).pop("state_estimate", None)


def _estimate_median_sample(samples: list[GroundDetection], tolerance: float) -> GroundDetection | None:
    """Return the complete sample of median area, moved to the quality-weighted mean position of the similar ones.

    Return None if no sample is complete, or if over a third of `samples` lie well outside it by more than `tolerance`.
    """
    complete = sorted((sample for sample in samples if not sample.is_truncated), key=lambda sample: sample.outline.area)
    if not complete:
        return None
    max_quality = max(sample.quality for sample in complete)
    complete = [sample for sample in complete if sample.quality > max_quality - 1]
    median = complete[len(complete) // 2]
    min_area_ratio, max_area_ratio = TRACKER_CONFIG.averaging_area_ratios
    similar = [
        sample for sample in complete if min_area_ratio < sample.outline.area / median.outline.area < max_area_ratio
    ]
    offsets = shapely.get_coordinates(shapely.centroid([sample.outline for sample in similar]))
    offsets -= shapely.get_coordinates(median.outline.centroid)
    inlier_mask = np.linalg.norm(offsets, axis=1) < 2 * tolerance
    weights = np.exp2([2 * sample.quality for sample in similar])
    mean_offset = np.average(offsets[inlier_mask], axis=0, weights=weights[inlier_mask])
    outline = shapely.transform(median.outline, lambda points: points + mean_offset)
    neighbourhood = outline.convex_hull.buffer(tolerance, quad_segs=2)
    outlier_count = sum(
        sample.outline.difference(neighbourhood).area > TRACKER_CONFIG.max_outside_fraction * sample.outline.area
        for sample in samples
    )
    return replace(median, outline=outline) if outlier_count <= len(samples) / 3 or not median.has_mask else None
