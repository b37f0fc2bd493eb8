"""Find an inspection's assets: its tracked buildings, and the roofs, roads and lawns of its coverage."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.assets.cell_regions import (
    group_rows,
    label_regions,
    split_into_sections,
    trace_cells,
)
from skymend_client.inspection.results.assets.config import ASSET_CONFIG as CONFIG
from skymend_client.inspection.results.assets.config import ASSET_KINDS
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Asset, AssetKind, Building, Inspection

_ID_PREFIXES = {"building": "B", "road section": "R", "lawn": "L"}


def detect_assets(inspection: Inspection, coverage: Coverage | None) -> tuple[Asset, ...]:
    """Return the assets of `inspection`. Each kind is numbered from north to south, or from left to right."""
    assets = [
        Asset(id="?", kind="building", outline=outline, located=is_located, assessed_fraction=1.0)
        for is_located in (True, False)
        for outline in merge_duplicate_buildings(
            [building for building in inspection.buildings if building.located == is_located]
        )
    ]
    if coverage:
        tracked_outlines = [asset.outline for asset in assets if asset.located == coverage.is_georeferenced]
        for kind in ASSET_KINDS.values():
            assets += _detect_regions(inspection, coverage, kind, tracked_outlines)
    assets.sort(key=lambda asset: -asset.outline.bounds[3] if asset.located else asset.outline.bounds[0])
    counts: Counter[str] = Counter()
    for index, asset in enumerate(assets):
        counts[asset.kind] += 1
        assets[index] = asset.model_copy(update={"id": f"{_ID_PREFIXES[asset.kind]}{counts[asset.kind]:04}"})
    return tuple(assets)


def merge_duplicate_buildings(buildings: Sequence[Building]) -> list[shapely.Geometry]:
    """Return one outline per building. Passes that disagree on a roof's position or extent give it several tracks."""
    ranked = sorted(buildings, key=lambda building: (not building.listed, -building.sightings * building.outline.area))
    tree = shapely.STRtree([building.outline for building in ranked])
    outlines: dict[int, shapely.Geometry] = {}
    owners: dict[int, int] = {}
    for index, building in enumerate(ranked):
        outline = building.outline
        nearby = tree.query(outline, "dwithin", CONFIG.building_margin_m * building.located).tolist()
        neighbours = {owners[other]: outlines[owners[other]] for other in nearby if other in owners}
        overlaps = {
            owner: outline.convex_hull.intersection(other.convex_hull).area / min(outline.area, other.area)
            for owner, other in neighbours.items()
        }
        owner = max(overlaps, key=overlaps.__getitem__, default=index)
        is_fragment = building.sightings <= CONFIG.max_fragment_sightings and not building.listed
        if owner != index and overlaps[owner] < CONFIG.min_duplicate_overlap:
            owner = owner if is_fragment and outline.area < CONFIG.max_fragment_ratio * outlines[owner].area else index
        remainder = outline.difference(shapely.union_all(list(neighbours.values())))
        merged = homography.repair_polygons(remainder if owner == index else outlines[owner].union(remainder))
        if merged.area:
            owners[index] = owner
            outlines[owner] = merged
    return list(outlines.values())


def get_kind_mask(coverage: Coverage, kind: AssetKind) -> np.ndarray:
    """Return [n] whether each cell of `coverage` shows the surface of `kind`."""
    is_kind = [ASSET_KINDS.get(get_surface_type(name)) == kind for name in coverage.object_names.tolist()]
    return np.array(is_kind, bool)[coverage.object_indices]


def find_covered_cells(coverage: Coverage, outline: shapely.Geometry) -> tuple[np.ndarray, int]:
    """Return the rows of the observed cells whose centres `outline` covers, and the count of unobserved ones too.

    An outline that covers no centre gets the cell that it lies in.
    """
    start, stop = np.floor(np.reshape(outline.bounds, (2, 2)) / coverage.cell_size).astype(int)
    shapely.prepare(outline)
    if np.prod(stop - start + 1.0) > len(coverage.cell_indices):
        rows = np.flatnonzero(shapely.contains_xy(outline, coverage.cell_centres))
        return rows, max(1, len(rows), round(outline.area / coverage.cell_size**2))
    cells = np.indices(stop - start + 1).reshape(2, -1).T + start
    cells = cells[shapely.contains_xy(outline, (cells + 0.5) * coverage.cell_size)]
    if not len(cells):
        cells = np.floor(shapely.get_coordinates(outline.point_on_surface()) / coverage.cell_size)
    rows = coverage.find_cells(cells)
    return rows[rows >= 0], len(cells)


def _detect_regions(
    inspection: Inspection, coverage: Coverage, kind: AssetKind, tracked_outlines: list[shapely.Geometry]
) -> Iterator[Asset]:
    """Yield the assets of `kind` that the cells of `coverage` form, apart from the roofs of `tracked_outlines`."""
    is_located = coverage.is_georeferenced
    # Damage changes a surface's look, so its cells may have been given another object.
    is_damaged = np.zeros(len(coverage.cell_indices), bool)
    for defect in inspection.defects:
        is_kind = ASSET_KINDS.get(get_surface_type(defect.object)) == kind
        if is_kind and defect.located == is_located and not defect.whole_building:
            is_damaged[find_covered_cells(coverage, defect.outline)[0]] = True
    is_member = get_kind_mask(coverage, kind) | is_damaged
    margin = max(coverage.cell_size, CONFIG.building_margin_m * is_located)
    for outline in tracked_outlines if kind == "building" else ():
        is_member[find_covered_cells(coverage, outline.buffer(margin, quad_segs=2))[0]] = False
    cells = coverage.cell_indices[is_member]
    if not len(cells):
        return
    distances = None
    if kind == "road section":
        length = CONFIG.section_length_frames * coverage.frame_size
        if is_located:
            length = (inspection.options and inspection.options.section_length_m) or CONFIG.section_length_m
        labels, distances = split_into_sections(cells, max(4.0, length / coverage.cell_size))
    else:
        labels = label_regions(cells)
    is_assessed = (coverage.is_assessed | is_damaged)[is_member]
    is_damaged = is_damaged[is_member]
    min_cell_count = max(CONFIG.min_cell_count, is_located * CONFIG.min_areas_m2[kind] / coverage.cell_size**2)
    tracked_tree = shapely.STRtree(tracked_outlines)
    for rows in group_rows(labels):
        has_defect = is_damaged[rows].any()
        if len(rows) < min_cell_count and not has_defect:
            continue
        outline = trace_cells(cells[rows], coverage.cell_size)
        if kind == "building" and not has_defect:
            neighbours = tracked_tree.geometries[tracked_tree.query(outline, "dwithin", margin + coverage.cell_size)]
            if not _is_separate_building(outline, neighbours):
                continue
        yield Asset(
            id="?",
            kind=kind,
            outline=outline,
            located=is_located,
            assessed_fraction=float(is_assessed[rows].mean()),
            length_m=(np.ptp(distances[rows]) + 1) * coverage.cell_size
            if distances is not None and is_located
            else None,
        )


def _is_separate_building(outline: shapely.Geometry, tracked_neighbours: np.ndarray) -> bool:
    """Return whether the roof cells in `outline` are neither the fringe of a tracked roof, nor a strip of soil."""
    if outline.area < shapely.area(tracked_neighbours).max(initial=0):
        return False
    return outline.area >= CONFIG.min_building_compactness * shapely.minimum_bounding_circle(outline).area
