"""Apply earlier reviews to a new inspection: their decisions by position, and their rejections by appearance."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from skymend_client.inspection.corrections import (
    compute_footprint,
    create_manual_defect,
    draw_outline,
    write_media_file,
)
from skymend_client.inspection.results import matching
from skymend_client.inspection.results.record import Defect, Inspection
from skymend_client.inspection.results.storage import load_inspection
from skymend_client.review.labels import compute_content_key
from skymend_client.review.listings import suppress_false_listings
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)

_DECISION_FIELDS = "object", "reviewed_type", "label_key"
_MEASUREMENT_FIELDS = "reviewed_severity", "grade_reviewed"


@dataclass(frozen=True)
class CarryOverConfig:
    """No tuning data set is recorded. The tests check these on generated flights and on `survey`."""

    same_footage_tolerance_m: float = 0.5
    same_footage_tolerance_px: float = 4
    min_covered_fraction: float = 0.6
    """Of a listing, that must lie within the tolerance of the outlines that were decided on."""
    max_growth_ratio: float = 2
    """On another flight, a listing this much larger than a rejected one may be new damage, and is reviewed again."""
    max_building_logit_gain: float = 1.5
    """So is a building whose log odds of damage have risen by this, since its outline does not grow."""


_CONFIG = CarryOverConfig()


def create_reviser(directory: Path, model: Model, previous: Sequence[Path]) -> Callable[[Inspection], Inspection]:
    """Return the last step of an inspection into `directory`: apply the reviews of `model` and those in `previous`."""
    for path in previous:
        load_inspection(path, reviewed=False)
    paths = [*previous, *map(Path, model.corrections.inspections if model.corrections else ())]

    def revise_inspection(inspection: Inspection) -> Inspection:
        inspection = suppress_false_listings(directory, inspection, model)
        reviews = load_reviews(paths, directory)
        decided = {defect.id: defect for defect in carry_decisions(directory, inspection, reviews)}
        defects = [*decided.values(), *(defect for defect in inspection.defects if defect.id not in decided)]
        suppressed = [defect for defect in inspection.suppressed if defect.id not in decided]
        suppressed += [defect for defect in defects if defect.review == "rejected"]
        note = (
            f"Not listed, since earlier reviews rejected them or listings like them: {len(suppressed)}. "
            "`skymend review` shows them under Suppressed."
        )
        return inspection.model_copy(
            update={
                "defects": tuple(sorted((d for d in defects if d.review != "rejected"), key=lambda d: d.id)),
                "suppressed": tuple(suppressed),
                "previous": tuple(map(str, reviews)),
                "notes": (*inspection.notes, note) if suppressed else inspection.notes,
            }
        )

    return revise_inspection if paths or model.corrections else lambda inspection: inspection


def load_reviews(paths: Sequence[Path], excluded_directory: Path) -> dict[Path, Inspection]:
    """Return the reviewed inspections at `paths` and their own predecessors, newest first, if they can be read."""
    reviews = {}
    pending = list(paths)
    visited = {excluded_directory.resolve()}
    while pending:
        if (path := pending.pop().resolve()) not in visited:
            visited.add(path)
            try:
                reviews[path] = load_inspection(path)
                pending += map(Path, reviews[path].previous)
            except InputError:
                log.warning("%s cannot be read, so its review does not carry over: give --previous its path", path)
    return dict(sorted(reviews.items(), key=lambda item: item[1].created, reverse=True))


def carry_decisions(directory: Path, inspection: Inspection, reviews: dict[Path, Inspection]) -> list[Defect]:
    """Return the defects of `inspection` that the decisions in `reviews`, newest first, change or add.

    A defect that is reviewed already keeps its decision. New images are written to `directory`.
    """
    current = {defect.id: defect for defect in (*inspection.suppressed, *inspection.defects)}
    changed: dict[str, Defect] = {}
    superseded: dict[bool, list[shapely.Geometry]] = {True: [], False: []}
    for earlier_directory, earlier in reviews.items():
        transfer = _Transfer(earlier_directory, earlier, directory, inspection)
        for is_georeferenced, newer_outlines in superseded.items():
            later = [defect for defect in (current | changed).values() if defect.located == is_georeferenced]
            aligned = transfer.align_defects(is_georeferenced, later)
            superseding = shapely.STRtree(newer_outlines)
            changed |= {defect.id: defect for defect in transfer.apply_decisions(aligned, later, superseding)}
            newer_outlines += [defect.outline for defect in aligned if defect.review != "unreviewed"]
    return list(changed.values())


@dataclass(frozen=True)
class _Transfer:
    """From the inspection `earlier` to `later`."""

    earlier_directory: Path
    earlier: Inspection
    later_directory: Path
    later: Inspection

    @property
    def is_same_footage(self) -> bool:
        if self.earlier.footage and self.later.footage:
            return self.earlier.footage == self.later.footage
        return self.earlier.source == self.later.source and self.earlier.flown == self.later.flown

    @cached_property
    def _earlier_defects(self) -> dict[str, Defect]:
        return {defect.id: defect for defect in (*self.earlier.suppressed, *self.earlier.defects)}

    def align_defects(self, is_georeferenced: bool, later: list[Defect]) -> list[Defect]:
        """Return the earlier defects of one plane, with their outlines on the later inspection's.

        A repainted outline includes the model's own, since that is where the listing would return.
        """
        defects = [defect for defect in self._earlier_defects.values() if defect.located == is_georeferenced]
        if all(defect.review == "unreviewed" for defect in defects):
            return []
        if any(defect.mask_reviewed for defect in defects):
            original = load_inspection(self.earlier_directory, reviewed=False)
            outlines_by_id = {defect.id: defect.outline for defect in (*original.suppressed, *original.defects)}
            defects = [
                defect.model_copy(update={"outline": defect.outline.union(outlines_by_id[defect.id])})
                if defect.mask_reviewed and defect.id in outlines_by_id
                else defect
                for defect in defects
            ]
        if not is_georeferenced:
            return defects if self.is_same_footage else []
        if not (self.earlier.frame and self.later.frame):
            return []
        outlines = matching.reproject_geometry(matching.get_outlines(defects), self.earlier.frame, self.later.frame)
        is_valid = np.isfinite(shapely.area(outlines))  # Another site may be beyond the range of the projection.
        defects = [defect for defect, flag in zip(defects, is_valid, strict=True) if flag]
        outlines = outlines[is_valid]
        if not self.is_same_footage and (drift_m := matching.estimate_drift(defects, outlines, later)) is not None:
            outlines = matching.translate_geometry(outlines, drift_m)
        return [defect.model_copy(update={"outline": shape}) for defect, shape in zip(defects, outlines, strict=True)]

    def apply_decisions(self, aligned: list[Defect], later: list[Defect], newer: shapely.STRtree) -> Iterator[Defect]:
        """Yield those of `later` that the decisions on `aligned` change, and the damage that `later` lacks.

        Damage is not added again where `newer` holds the outline of a more recent decision.
        """
        for group in matching.group_defects(aligned, matching.get_outlines(aligned), later) if aligned else ():
            represented_ids: set[str] = set()
            for defect in sorted(group.later, key=lambda defect: defect.review == "unreviewed"):
                if match := self._find_decision(defect, group.earlier):
                    if defect.review == "unreviewed":
                        yield self._apply_decision(match, defect, match.id in represented_ids)
                    represented_ids.add(match.id)
            for source in group.earlier:
                if source.id in represented_ids or len(newer.query(source.outline, "intersects")):
                    continue
                missing = None
                if self.is_same_footage and source.review in ("confirmed", "added"):
                    is_copied = any(defect.id == self._derive_id(source) for defect in group.later)
                    missing = None if is_copied else self._copy_defect(source, self._derive_id(source))
                elif source.review == "added" and not group.later:
                    missing = self._recreate_defect(source)
                if missing:
                    yield missing

    def _apply_decision(self, source: Defect, defect: Defect, is_represented: bool) -> Defect:
        """On the same footage, a painted mask replaces the model's, and further fragments of it are duplicates."""
        if self.is_same_footage and source.review != "rejected" and source.mask_reviewed:
            if is_represented:
                return defect.model_copy(update={"review": "rejected"})
            if painted := self._copy_defect(source, defect.id):
                return painted
        return _copy_decision(source, defect, self.is_same_footage)

    def _find_decision(self, defect: Defect, earlier: Sequence[Defect]) -> Defect | None:
        """Return the defect of `earlier` whose decision applies to `defect`, if any."""
        zones = [source.outline.buffer(self._get_tolerance(source, defect), quad_segs=2) for source in earlier]
        if not zones:
            return None
        overlaps = [
            (source.outline.intersection(defect.outline).area / source.outline.union(defect.outline).area)
            + 0.1 * zone.intersection(defect.outline).area / defect.outline.area
            + 0.01 * (source.review != "rejected")
            for source, zone in zip(earlier, zones, strict=True)
        ]
        source = earlier[int(np.argmax(overlaps))]
        if source.review == "unreviewed":
            return None
        if source.review != "rejected":
            return source if source.outline.dwithin(defect.outline, self._get_tolerance(source, defect)) else None
        rejected = [index for index, other in enumerate(earlier) if other.review == "rejected"]
        covered_area = shapely.union_all([zones[index] for index in rejected]).intersection(defect.outline).area
        if covered_area < _CONFIG.min_covered_fraction * defect.outline.area:
            return None
        if self.is_same_footage:
            return source
        has_grown = defect.outline.area > _CONFIG.max_growth_ratio * sum(earlier[i].outline.area for i in rejected)
        gain = _compute_logit(defect.confidence) - _compute_logit(source.confidence)
        return None if has_grown or (defect.whole_building and gain > _CONFIG.max_building_logit_gain) else source

    def _get_tolerance(self, source: Defect, defect: Defect) -> float:
        if self.is_same_footage:
            return _CONFIG.same_footage_tolerance_m if defect.located else _CONFIG.same_footage_tolerance_px
        uncertainty_m = math.hypot(source.uncertainty_m or 0, defect.uncertainty_m or 0)
        return matching.MATCHING_CONFIG.match_tolerance_m + uncertainty_m

    def _derive_id(self, source: Defect) -> str:
        return f"A{compute_content_key(f'{self.earlier.media}/{source.id}'.encode())[:8]}"

    def _copy_defect(self, source: Defect, defect_id: str) -> Defect | None:
        """Return `source` with copies of its images, or None if they are missing."""
        source = self._earlier_defects[source.id]
        paths = [self.earlier_directory / name for name in (source.picture.path, source.mask)]
        if not all(path.is_file() and not path.is_symlink() for path in paths):
            return None
        sibling = source.picture.model_copy(update={"path": f"{self.later.media}/"})
        image_path, mask_path = (
            write_media_file(self.later_directory, sibling, path.read_bytes(), suffix)
            for path, suffix in zip(paths, (".jpg", ".mask.png"), strict=True)
        )
        thumbnail = source.picture.model_copy(update={"path": image_path})
        return source.model_copy(update={"id": defect_id, "picture": thumbnail, "mask": mask_path, "measurement": None})

    def _recreate_defect(self, source: Defect) -> Defect | None:
        """Return a defect that a user added, on the later flight's image. It may be repaired, so it is unreviewed."""
        views = [view for view in self.later.views if view.located and compute_footprint(view).covers(source.outline)]
        if not views or any(defect.id == self._derive_id(source) for defect in self.later.defects):
            return None
        view = min(views, key=lambda view: compute_footprint(view).centroid.distance(source.outline))
        if not (mask := draw_outline(source.outline, view)).any():
            return None
        defect = create_manual_defect(self.later_directory, view, mask, source.object)
        changes = {"id": self._derive_id(source), "review": "unreviewed", "mask_reviewed": False}
        return defect.model_copy(update={**changes, "reviewed_type": source.reviewed_type})


def _copy_decision(source: Defect, defect: Defect, is_same_footage: bool) -> Defect:
    """Return `defect` with the decision on `source`. On another flight, a grade lapses once the damage has grown."""
    changes = {name: getattr(source, name) for name in _DECISION_FIELDS}
    changes["review"] = "rejected" if source.review == "rejected" else "confirmed"
    if not is_same_footage:
        changes["label_key"] = None
    if is_same_footage or defect.outline.area <= _CONFIG.max_growth_ratio * source.outline.area:
        changes |= {name: getattr(source, name) for name in _MEASUREMENT_FIELDS}
        changes["grade"] = source.grade if source.grade_reviewed else defect.grade
    return defect.model_copy(update=changes)


def _compute_logit(probability: float | None) -> float:
    probability = min(max(probability or 0.5, 0.001), 0.999)
    return math.log(probability / (1 - probability))
