"""Change detection between two inspections of the same ground.

The two lists propose each change, and the two flights' images must confirm it, since a model misses weak defects.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import shapely

from skymend_client.geometry.geodesy import compute_geodesic_distance_m
from skymend_client.inspection.results.appearance import Appearance
from skymend_client.inspection.results.flight_index import FlightIndex
from skymend_client.inspection.results.matching import (
    MATCHING_CONFIG,
    DefectGroup,
    estimate_drift,
    find_consensus_offset,
    get_outlines,
    group_defects,
    reproject_geometry,
    translate_geometry,
)
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_client.inspection.results.storage import load_inspection

STATUS_DESCRIPTIONS = {
    "new": "The earlier flight assessed this ground and found nothing, and its images do not show the defect.",
    "grown": "The area is over a quarter larger, and the earlier images do not show all of it.",
    "first seen": "The earlier flight cannot tell whether it was there, so the defect may be old.",
    "unchanged": "Both flights found it at about the same size, or their images show it alike.",
    "shrunk": "The area is over a fifth smaller, and the later images confirm that a part is gone.",
    "uncertain": "The evidence does not decide. Treat the ground as damaged until somebody has looked.",
    "not seen": "The later flight did not see or did not assess this ground. It may still be damaged.",
    "repaired": "The later flight assessed this ground and found nothing, and its images show that the defect is gone.",
    "rejected": "One flight lists it, but it was rejected in the review of the other.",
}
"""In the order in which changes are listed."""
_MAX_DRIFT_SAMPLE_COUNT = 12
_MAX_OVERLAP_SAMPLE_COUNT = 20_000


class Reason(Enum):
    """The evidence for a status. The values are shown to users."""

    SIMILAR_AREA = "Both flights list it, with similar areas"
    NO_AREA = "Both flights list it, but one has no area to compare"
    PARTLY_OBSERVED = "Both flights list it, but one did not assess all of it"
    SAME_IMAGES = "The lists differ, but both flights' images show it alike"
    IMAGES_DIFFER = "The images confirm the change"
    LISTS_DIFFER = "The lists differ; the images could not be compared"
    BLURRED = "One flight's images are too blurred here to compare"
    INCONCLUSIVE_IMAGES = "The lists differ, but the images do not confirm a change"
    UNCONFIRMED_TRACK = "The other flight detected traces of it, but too seldom to list it"
    NOT_ASSESSED = "The other flight did not see or did not assess this ground"
    ADDED_IN_REVIEW = "It was added in review, so the model's silence is no evidence"
    PATCHED = "The later flight lists a repair in its position"
    REJECTED_EARLIER = "It was rejected in the review of the earlier flight"
    REJECTED_LATER = "It was rejected in the review of the later flight"


@dataclass(frozen=True)
class ComparisonConfig:
    """Thresholds of change detection. No tuning data set is recorded; the tests check them on generated flights."""

    min_growth_ratio: float = 1.25
    min_unchanged_fraction: float = 0.85
    """A defect has not changed its size if the other flight's image shows this fraction of the larger outline."""
    min_present_fraction: float = 0.7
    """A defect that one flight does not list is there if that flight's image shows this fraction of it."""
    max_rejected_area_ratio: float = 3.0
    """A rejection does not extend to a defect that is this much larger, unless the images show it alike."""
    min_reported_drift_m: float = 0.5
    min_shared_fraction: float = 0.5
    """Flights that share less of the smaller one's ground give a note."""


_CONFIG = ComparisonConfig()


@dataclass(frozen=True)
class DefectChange:
    """The status of one group of matched defects. A side has several where a defect split, or some merged."""

    status: str
    before: tuple[Defect, ...]
    after: tuple[Defect, ...]
    outline: shapely.Geometry
    """On the later flight's ground plane."""
    reason: str = ""
    """The evidence for `status`, as a sentence."""

    @property
    def object(self) -> str:
        return (self.after or self.before)[0].object


@dataclass(frozen=True)
class Comparison:
    """The changes from the inspection `before` to the inspection `after`."""

    before: Inspection
    after: Inspection
    changes: tuple[DefectChange, ...]
    drift_m: tuple[float, float]
    """The offset, east and north, that aligns the earlier flight's positions with the later one's."""
    notes: tuple[str, ...]
    """Warnings about the comparison, followed by those of the two inspections."""

    @property
    def counts(self) -> dict[str, int]:
        """The number of changes with each status."""
        return {status: sum(change.status == status for change in self.changes) for status in STATUS_DESCRIPTIONS}

    def in_earlier_flight(self, outline: shapely.Geometry) -> shapely.Geometry:
        """Transform `outline` from the later flight's ground plane to the earlier one's."""
        assert self.before.frame and self.after.frame
        outline = translate_geometry(outline, np.negative(self.drift_m))
        return reproject_geometry(outline, self.after.frame, self.before.frame)


def sum_area_m2(defects: Sequence[Defect]) -> float | None:
    """Return the total area of `defects`, or None if there is no defect or one has no area."""
    areas = [defect.area_m2 for defect in defects]
    return sum(filter(None, areas)) if areas and None not in areas else None


def compare_inspections(before_directory: Path, after_directory: Path) -> Comparison:
    """Match the reviewed defects of two inspections, and give each group of matches a status."""
    earlier = FlightIndex(before_directory, load_inspection(before_directory))
    later = FlightIndex(after_directory, load_inspection(after_directory))
    drift_m = _estimate_flight_drift(earlier, later)
    forward = _DefectSearch(earlier, later, drift_m)
    backward = _DefectSearch(later, earlier, -drift_m)
    changes = []
    for group in _match_flights(forward):
        before = group.earlier
        after = group.later
        outline = shapely.union_all(get_outlines(after)) if after else forward.locate_defects(before)
        if before and after:
            status, reason = _classify_match(group, forward, backward)
        elif before:
            after = forward.find_rejections(before[0])
            status, reason = ("rejected", Reason.REJECTED_LATER) if after else _classify_loss(before[0], forward)
        else:
            before = backward.find_rejections(after[0]) if after[0].review == "unreviewed" else ()
            status, reason = ("rejected", Reason.REJECTED_EARLIER) if before else _classify_gain(after[0], backward)
        changes.append(DefectChange(status, before, after, outline, reason.value))
    changes.sort(key=lambda change: (list(STATUS_DESCRIPTIONS).index(change.status), -change.outline.area))
    return Comparison(
        before=earlier.inspection,
        after=later.inspection,
        changes=tuple(changes),
        drift_m=(float(drift_m[0]), float(drift_m[1])),
        notes=tuple(_collect_warnings(forward, backward)),
    )


class _DefectSearch:
    """Looks for defects of `source` in `target`, whose positions are offset by `drift_m`. Results are cached."""

    def __init__(self, source: FlightIndex, target: FlightIndex, drift_m: np.ndarray) -> None:
        self.source = source
        self.target = target
        self.drift_m = drift_m
        self.results: dict[str, tuple[Appearance, np.ndarray | None]] = {}

    def get_result(self, defect: Defect) -> tuple[Appearance, np.ndarray | None]:
        if defect.id not in self.results:
            self.results[defect.id] = self.target.search_defect(defect, self.source, self.drift_m)
        return self.results[defect.id]

    def get_appearance(self, defect: Defect) -> Appearance:
        return self.get_result(defect)[0]

    def is_visible(self, defect: Defect, min_fraction: float) -> bool:
        appearance = self.get_appearance(defect)
        return appearance.is_recognized and (appearance.visible_fraction or 0) >= min_fraction

    def locate_defects(self, defects: Sequence[Defect]) -> shapely.Geometry:
        """Return the outline of `defects` on the target's plane, where its images show their ground if they do."""
        offset_m = self.get_result(defects[0])[1]
        outline = reproject_geometry(shapely.union_all(get_outlines(defects)), self.source.frame, self.target.frame)
        return translate_geometry(outline, self.drift_m if offset_m is None else offset_m)

    def find_rejections(self, defect: Defect) -> tuple[Defect, ...]:
        """Return the target's rejected defects that are the same finding as `defect`."""
        appearance, offset_m = self.get_result(defect)
        radius_m = MATCHING_CONFIG.match_tolerance_m + (0 if offset_m is not None else defect.uncertainty_m or 0)
        rejections = self.target.find_rejected_defects(self.locate_defects([defect]), radius_m)
        max_area = _CONFIG.max_rejected_area_ratio * sum(rejected.outline.area for rejected in rejections)
        is_similar = defect.outline.area <= max_area or self.is_visible(defect, _CONFIG.min_present_fraction)
        return rejections if is_similar and not appearance.is_absent else ()


def _estimate_flight_drift(earlier: FlightIndex, later: FlightIndex) -> np.ndarray:
    """Return the offset on which the defects agree, or else that on which the images around some of them do."""
    outlines = reproject_geometry(get_outlines(earlier.defects), earlier.frame, later.frame)
    if (drift_m := estimate_drift(earlier.defects, outlines, later.defects)) is not None:
        return drift_m
    offsets_m = []
    for source, target, sign in ((earlier, later, 1), (later, earlier, -1)):
        for defect in source.defects[:_MAX_DRIFT_SAMPLE_COUNT]:
            if (offset_m := target.search_defect(defect, source, np.zeros(2))[1]) is not None:
                offsets_m.append(sign * offset_m)
    drift_m = find_consensus_offset(np.array(offsets_m), len(offsets_m) / 2)
    return np.zeros(2) if drift_m is None else drift_m


def _match_flights(forward: _DefectSearch) -> list[DefectGroup]:
    """Match by position. An earlier defect that stays unmatched is matched again where the later images show it."""
    earlier = forward.source
    later = forward.target
    outlines = reproject_geometry(get_outlines(earlier.defects), earlier.frame, later.frame)
    outlines = translate_geometry(outlines, forward.drift_m)
    indices = {defect.id: index for index, defect in enumerate(earlier.defects)}
    unmatched = [
        group.earlier[0] for group in group_defects(earlier.defects, outlines, later.defects) if not group.later
    ]
    # In the order of their frames, so that the cache holds the overviews.
    for defect in sorted(unmatched, key=lambda defect: (defect.picture.time_s or 0, defect.picture.frame)):
        outlines[indices[defect.id]] = forward.locate_defects([defect])
    groups = group_defects(earlier.defects, outlines, later.defects)
    frames = [(group.later or group.earlier)[0].picture for group in groups]
    return [groups[i] for i in sorted(range(len(groups)), key=lambda i: (frames[i].time_s or 0, frames[i].frame))]


def _classify_match(group: DefectGroup, forward: _DefectSearch, backward: _DefectSearch) -> tuple[str, Reason]:
    """Return the status of defects that both flights list."""
    before = group.earlier
    after = group.later
    is_repair = [{defect.damage_type for defect in side} == {"repair"} for side in (before, after)]
    if is_repair == [False, True] and not forward.is_visible(before[0], _CONFIG.min_present_fraction):
        return "uncertain", Reason.PATCHED
    before_m2 = sum_area_m2(before)
    after_m2 = sum_area_m2(after)
    if not (before_m2 and after_m2):
        return "unchanged", Reason.NO_AREA
    if max(before_m2, after_m2) <= _CONFIG.min_growth_ratio * min(before_m2, after_m2):
        return "unchanged", Reason.SIMILAR_AREA
    status, larger, search = ("grown", after, backward) if after_m2 > before_m2 else ("shrunk", before, forward)
    if all(search.is_visible(defect, _CONFIG.min_unchanged_fraction) for defect in larger):
        return "unchanged", Reason.SAME_IMAGES
    if forward.get_appearance(before[0]).is_blurred or backward.get_appearance(after[0]).is_blurred:
        return "uncertain", Reason.BLURRED
    if not search.target.could_detect(larger[0], search.locate_defects(larger), with_margin=False):
        return "unchanged", Reason.PARTLY_OBSERVED
    fractions = [search.get_appearance(defect).visible_fraction for defect in larger]
    if any(fraction is not None and fraction < _CONFIG.min_unchanged_fraction for fraction in fractions):
        return status, Reason.IMAGES_DIFFER
    # Without images, growth counts if both areas were measured alike. A false "shrunk" would hide damage.
    is_comparable = len({defect.mask_reviewed for defect in (*before, *after)}) == 1
    is_comparable &= forward.source.inspection.model_digest == forward.target.inspection.model_digest
    if status == "grown" and is_comparable and set(fractions) == {None}:
        return status, Reason.LISTS_DIFFER
    return "uncertain", Reason.INCONCLUSIVE_IMAGES


def _classify_loss(defect: Defect, forward: _DefectSearch) -> tuple[str, Reason]:
    """Return the status of a `defect` that only the earlier flight lists."""
    outline = forward.locate_defects([defect])
    appearance = forward.get_appearance(defect)
    if defect.review == "added":
        if forward.target.find_cells(shapely.get_coordinates(outline.point_on_surface()))[1].all():
            return "uncertain", Reason.ADDED_IN_REVIEW
        return "not seen", Reason.NOT_ASSESSED
    if forward.is_visible(defect, _CONFIG.min_present_fraction):
        return "unchanged", Reason.SAME_IMAGES
    if forward.target.has_unconfirmed_track(outline):
        return "uncertain", Reason.UNCONFIRMED_TRACK
    if not forward.target.could_detect(defect, outline):
        return "not seen", Reason.NOT_ASSESSED
    if appearance.is_absent:
        return "repaired", Reason.IMAGES_DIFFER
    return "uncertain", Reason.BLURRED if appearance.is_blurred else Reason.INCONCLUSIVE_IMAGES


def _classify_gain(defect: Defect, backward: _DefectSearch) -> tuple[str, Reason]:
    """Return the status of a `defect` that only the later flight lists."""
    outline = backward.locate_defects([defect])
    appearance = backward.get_appearance(defect)
    if defect.review == "added" and not appearance.is_absent:
        return "first seen", Reason.ADDED_IN_REVIEW
    if backward.is_visible(defect, _CONFIG.min_present_fraction):
        return "unchanged", Reason.SAME_IMAGES
    if backward.target.has_unconfirmed_track(outline):
        return "first seen", Reason.UNCONFIRMED_TRACK
    if not backward.target.could_detect(defect, outline):
        return "first seen", Reason.NOT_ASSESSED
    if appearance.is_absent:
        return "new", Reason.IMAGES_DIFFER
    if appearance.is_blurred:
        return "first seen", Reason.BLURRED
    is_same_model = backward.source.inspection.model_digest == backward.target.inspection.model_digest
    if appearance.visible_fraction is None and is_same_model:
        return "new", Reason.LISTS_DIFFER
    return "first seen", Reason.INCONCLUSIVE_IMAGES


def _collect_warnings(forward: _DefectSearch, backward: _DefectSearch) -> Iterable[str]:
    before = forward.source.inspection
    after = forward.target.inspection
    yield from _describe_overlap(forward, backward)
    if before.flown and after.flown and before.flown.replace(tzinfo=None) > after.flown.replace(tzinfo=None):
        yield "The first inspection was flown after the second. Give the earlier one first."
    if not (before.model_digest and after.model_digest):
        yield "An earlier release did not record its model's content, so the two models cannot be compared."
    elif before.model_digest != after.model_digest:
        yield "The two inspections used different models, which may explain some changes."
    if unlocated_count := sum(not defect.located for defect in (*before.repair_list(), *after.repair_list())):
        yield f"Defects without a position could not be compared ({unlocated_count})."
    if (distance_m := np.hypot(*forward.drift_m)) > _CONFIG.min_reported_drift_m:
        yield f"The flights' positions differ by {distance_m:.1f} m throughout, which has been allowed for."
    for name, search in (("earlier", backward), ("later", forward)):
        if blurred_count := sum(appearance.is_blurred for appearance, _ in search.results.values()):
            yield (
                f"The {name} flight's images are blurred, compared with the other's, at {blurred_count} of the "
                f"{len(search.results)} positions that were checked. Its areas are unreliable."
            )
    for name, inspection in (("Earlier", before), ("Later", after)):
        if not inspection.complete:
            yield f"{name} flight: the inspection is incomplete."
    yield from (f"Both flights: {note}" for note in before.notes if note in after.notes)
    yield from (f"Earlier flight: {note}" for note in before.notes if note not in after.notes)
    yield from (f"Later flight: {note}" for note in after.notes if note not in before.notes)


def _describe_overlap(*searches: _DefectSearch) -> Iterable[str]:
    """Yield a warning if neither flight covers most of the other's ground."""
    fractions = []
    for search in searches:
        centres = search.source.coverage.cell_centres
        latitudes, longitudes = search.source.frame.to_degrees(
            centres[:: 1 + len(centres) // _MAX_OVERLAP_SAMPLE_COUNT]
        )
        points = search.target.frame.to_metres(latitudes, longitudes) + search.drift_m
        fractions.append(search.target.find_cells(points)[1].mean())
    if not max(fractions):
        first, second = searches[0].source.frame, searches[0].target.frame
        distance_km = compute_geodesic_distance_m(first.lat, first.lon, second.lat, second.lon) / 1000
        yield (
            f"The two flights share no ground: they are about {float(f'{distance_km:.2g}'):,g} km apart, so nothing "
            "could be compared. Check the two directories."
        )
    elif max(fractions) < _CONFIG.min_shared_fraction:
        yield f"The two flights share only {max(fractions):.0%} of the smaller one's ground."
