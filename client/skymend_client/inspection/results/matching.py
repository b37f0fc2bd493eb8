"""Match the defects of two inspections by position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.lonlat import to_lonlat, to_metres
from skymend_client.inspection.results.record import Defect

_MAX_DRIFT_PAIR_COUNT = 2000
"""Bounds the drift estimate's pairwise distance matrix."""


@dataclass(frozen=True)
class MatchingConfig:
    """No tuning data set is recorded; the tests check these on generated flights."""

    match_tolerance_m: float = 0.5
    """Added to the combined position uncertainty of two defects."""
    max_drift_m: float = 5.0
    drift_inlier_radius_m: float = 0.7
    min_drift_inlier_count: int = 3


MATCHING_CONFIG = MatchingConfig()


@dataclass(frozen=True)
class DefectGroup:
    """Defects at one position. A side is empty if it has none, and has several where a defect split or some merged."""

    earlier: tuple[Defect, ...]
    later: tuple[Defect, ...]


def match_defects(
    earlier: Sequence[Defect], earlier_frame: LocalFrame | None, later: Sequence[Defect], later_frame: LocalFrame | None
) -> list[DefectGroup]:
    """Partition the defects `earlier` and `later` into groups at one position, after removing a common GPS offset.

    The frames are those of the two inspections. Defects without a position match where they overlap on the mosaic
    plane, which is meaningful only for two runs over the same footage.
    """
    groups = []
    for is_georeferenced in (True, False):
        earlier_part = [defect for defect in earlier if defect.located == is_georeferenced]
        later_part = [defect for defect in later if defect.located == is_georeferenced]
        outlines = get_outlines(earlier_part)
        if is_georeferenced and earlier_frame and later_frame:
            outlines = reproject_geometry(outlines, earlier_frame, later_frame)
            if (drift_m := estimate_drift(earlier_part, outlines, later_part)) is not None:
                outlines = translate_geometry(outlines, drift_m)
        groups += group_defects(earlier_part, outlines, later_part)
    return groups


def get_outlines(defects: Sequence[Defect]) -> np.ndarray:
    return np.array([defect.outline for defect in defects], object)


def reproject_geometry(geometry: shapely.Geometry, source: LocalFrame, target: LocalFrame) -> shapely.Geometry:
    return to_metres(target, to_lonlat(source, geometry))


def translate_geometry(geometry: shapely.Geometry, offset: np.ndarray) -> shapely.Geometry:
    return shapely.transform(geometry, lambda points: points + offset)


def estimate_drift(
    earlier: Sequence[Defect], earlier_outlines: np.ndarray, later: Sequence[Defect]
) -> np.ndarray | None:
    """Return the consensus offset between nearby defects of the same object, or None if there is no consensus.

    The GPS offset differs by a few metres from day to day. `earlier_outlines` lie on the plane of `later`.
    """
    later_outlines = get_outlines(later)
    candidates = _find_candidate_pairs(earlier_outlines, later_outlines)
    pairs = [(i, j) for i, j in candidates if earlier[i].object == later[j].object][:_MAX_DRIFT_PAIR_COUNT]
    if len(pairs) < MATCHING_CONFIG.min_drift_inlier_count:
        return None
    earlier_indices, later_indices = np.transpose(pairs)
    earlier_centres = shapely.get_coordinates(shapely.centroid(earlier_outlines[earlier_indices]))
    later_centres = shapely.get_coordinates(shapely.centroid(later_outlines[later_indices]))
    required_count = max(MATCHING_CONFIG.min_drift_inlier_count, len(np.unique(earlier_indices)) / 2)
    return find_consensus_offset(later_centres - earlier_centres, required_count)


def find_consensus_offset(offsets_m: np.ndarray, required_count: float) -> np.ndarray | None:
    """Return the median of the largest cluster of the [n, 2] `offsets_m`, or None if it is below `required_count`."""
    if not len(offsets_m):
        return None
    is_consistent = np.linalg.norm(offsets_m[:, None] - offsets_m, axis=2) < MATCHING_CONFIG.drift_inlier_radius_m
    inlier_mask = is_consistent[is_consistent.sum(axis=1).argmax()]
    return np.median(offsets_m[inlier_mask], axis=0) if inlier_mask.sum() >= required_count else None


def group_defects(
    earlier: Sequence[Defect], earlier_outlines: np.ndarray, later: Sequence[Defect]
) -> list[DefectGroup]:
    """Return the connected components of the match graph. `earlier_outlines` lie on the plane of `later`.

    Overlapping defects always match. The others match greedily by distance, one to one, if they are of the same object
    and within their position uncertainty.
    """
    # Imported here, since SciPy would add a third of a second to every inspection.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    node_count = len(earlier) + len(later)
    pairs = _find_candidate_pairs(earlier_outlines, get_outlines(later))
    edges = []
    is_matched = np.zeros(node_count, bool)
    for distance, i, j in sorted((earlier_outlines[i].distance(later[j].outline), i, j) for i, j in pairs):
        uncertainty_m = np.hypot(earlier[i].uncertainty_m or 0, later[j].uncertainty_m or 0)
        if distance > MATCHING_CONFIG.match_tolerance_m + uncertainty_m:
            continue
        edge = [i, len(earlier) + j]
        if distance == 0 or (not is_matched[edge].any() and earlier[i].object == later[j].object):
            edges.append(edge)
            is_matched[edge] = True
    sources, targets = np.array(edges, np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), (sources, targets)), shape=(node_count, node_count))
    components: dict[int, tuple[list[Defect], list[Defect]]] = {}
    labels = connected_components(graph, directed=False)[1].tolist()
    for node, (label, defect) in enumerate(zip(labels, [*earlier, *later], strict=True)):
        components.setdefault(label, ([], []))[node >= len(earlier)].append(defect)
    return [DefectGroup(tuple(earlier_part), tuple(later_part)) for earlier_part, later_part in components.values()]


def _find_candidate_pairs(earlier_outlines: np.ndarray, later_outlines: np.ndarray) -> list[list[int]]:
    """Return the (earlier, later) index pairs of the outlines that are within `max_drift_m` of each other."""
    if not len(earlier_outlines):
        return []
    return shapely.STRtree(later_outlines).query(earlier_outlines, "dwithin", MATCHING_CONFIG.max_drift_m).T.tolist()
