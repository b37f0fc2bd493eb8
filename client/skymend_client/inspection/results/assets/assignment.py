"""Assign defects to assets, and locate them along centre lines."""

import math
from collections.abc import Sequence

import numpy as np
import shapely

from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.assets.config import ASSET_CONFIG as CONFIG
from skymend_client.inspection.results.assets.config import ASSET_KINDS
from skymend_client.inspection.results.quantities.severity import get_metres_per_unit
from skymend_client.inspection.results.record import Asset, Defect

AssetWeights = dict[int, float]
"""The fraction of one defect that lies on each asset, by the asset's index. The fractions sum to 1."""


def assign_defects(defects: Sequence[Defect], assets: Sequence[Asset]) -> list[AssetWeights]:
    """Return the assets of each of `defects`: those of its kind that it overlaps, or else the nearest within reach.

    An imported asset takes precedence over a detected one.
    """
    weights: list[AssetWeights] = [{} for _ in defects]
    outlines = np.array([defect.outline for defect in defects], object)
    kinds = {name: ASSET_KINDS.get(get_surface_type(name)) for name in {defect.object for defect in defects}}
    groups: dict[tuple[bool, str, bool], list[int]] = {}
    for index, asset in enumerate(assets):
        groups.setdefault((not asset.imported, asset.kind, asset.located), []).append(index)
    for (is_detected, kind, is_located), asset_indices in sorted(groups.items()):
        defect_indices = [
            index
            for index, defect in enumerate(defects)
            if not weights[index] and kinds[defect.object] == kind and defect.located == is_located
        ]
        tolerance_m = CONFIG.road_tolerance_m if kind == "road section" and not is_detected else CONFIG.tolerance_m
        tree = shapely.STRtree([assets[index].outline for index in asset_indices])
        overlaps = _find_overlaps(outlines[defect_indices], tree, tolerance_m / get_metres_per_unit(is_located))
        for defect_index, areas in zip(defect_indices, overlaps, strict=True):
            min_area = CONFIG.min_overlap_ratios[kind] * max(areas.values(), default=0)
            total_area = sum(area for area in areas.values() if area >= min_area)
            weights[defect_index] = {
                asset_indices[index]: area / total_area for index, area in areas.items() if area >= min_area
            }
    return weights


def locate_on_centre_line(asset: Asset, outline: shapely.Geometry) -> tuple[float, float]:
    """Return the chainage of the centre of `outline` along `asset`, and the road's direction there in degrees."""
    vertices, part_indices = shapely.get_coordinates(shapely.get_parts(asset.centre_line), return_index=True)
    steps = np.diff(vertices, axis=0)
    offsets = shapely.get_coordinates(outline.centroid) - vertices[:-1]
    squared_lengths = (steps**2).sum(axis=1)
    fractions = ((offsets * steps).sum(axis=1) / np.maximum(squared_lengths, 1e-12)).clip(0, 1)
    distances = np.linalg.norm(offsets - fractions[:, None] * steps, axis=1)
    index = np.where((np.diff(part_indices) == 0) & (squared_lengths > 0), distances, np.inf).argmin()
    start_m, end_m = asset.chainages_m[index : index + 2]
    direction_deg = math.degrees(math.atan2(steps[index, 1], steps[index, 0]))
    return float(start_m + fractions[index] * (end_m - start_m)), direction_deg


def _find_overlaps(outlines: np.ndarray, tree: shapely.STRtree, tolerance: float) -> list[dict[int, float]]:
    """Return, for each of `outlines`, a positive weight for each geometry of `tree` that it belongs to."""
    overlaps: list[dict[int, float]] = [{} for _ in outlines]
    # With the assets as the query, each is prepared once.
    tree_indices, outline_indices = shapely.STRtree(outlines).query(tree.geometries, "intersects")
    areas = np.ones(len(outline_indices))
    is_shared = np.bincount(outline_indices, minlength=len(outlines))[outline_indices] > 1
    areas[is_shared] = shapely.area(
        shapely.intersection(outlines[outline_indices[is_shared]], tree.geometries[tree_indices[is_shared]])
    )
    for outline_index, tree_index, area in zip(outline_indices, tree_indices.tolist(), areas.tolist(), strict=True):
        if area > 0:
            overlaps[outline_index][tree_index] = area
    unassigned = [index for index, areas_by_index in enumerate(overlaps) if not areas_by_index]
    for position, tree_index in tree.query_nearest(outlines[unassigned], tolerance, all_matches=False).T.tolist():
        overlaps[unassigned[position]][tree_index] = 1.0
    return overlaps
