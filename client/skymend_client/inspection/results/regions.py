"""Greening rate, damage ratios and grade proportions, for the whole flight and for regions of it.

Statistics are computed over ground cells, not over frames, so each point counts once. Confidence intervals come from
disjoint blocks of ground, so they do not narrow when the drone hovers or the frame rate rises.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np
import shapely
import shapely.errors

from skymend_client.geometry import homography
from skymend_client.geometry.geodesy import LocalFrame, compute_geodesic_distance_m
from skymend_client.geometry.lonlat import to_metres
from skymend_client.inspection.results.assessment import NON_SURFACE_OBJECTS, UnassessedReason, get_unassessed_reason
from skymend_client.inspection.results.coverage import Coverage, pack_cell_indices
from skymend_client.inspection.results.record import Defect, Inspection, Region
from skymend_common.utils.errors import InputError

_MAX_FILE_BYTES = 50 * 2**20
_MAX_REGION_COUNT = 1000
_MIN_BLOCK_COUNT = 4
_MAX_SITE_RADIUS_M = 2_000
"""Regions this near to a flight's origin are taken as they are."""
_MAX_REGION_DISTANCE_M = 100_000


@dataclass(frozen=True, eq=False)
class RatioEstimate:
    value: float
    interval: tuple[float, float] | None
    """The 95% confidence interval, or None if too few blocks were observed."""
    patch_ratios: np.ndarray
    """The ratio in each tile-sized patch, for the histogram and the Q-Q plot."""


@dataclass(frozen=True)
class ObjectStatistics:
    name: str
    observed_area: float
    assessed_area: float
    unassessed_reason: UnassessedReason | None
    """None if all of its observed ground was assessed."""
    defect_count: int
    damaged_area: float
    damage_ratio: RatioEstimate | None
    """Of the assessed ground. None where there is none, since zero would read as no damage."""


@dataclass(frozen=True)
class RegionStatistics:
    """Areas are in square metres on the ground plane, and in pixels on the mosaic plane."""

    name: str
    observed_area: float
    observed_fraction: float | None
    """Of the region's area. None for the whole flight."""
    greening_rate: RatioEstimate | None
    objects: tuple[ObjectStatistics, ...]
    grade_counts: tuple[int, ...]

    @property
    def assessed_area(self) -> float:
        return sum(statistics.assessed_area for statistics in self.objects)

    @property
    def assessed_fraction(self) -> float:
        """Of the observed area."""
        return min(1.0, round(self.assessed_area / self.observed_area, 12)) if self.observed_area else 0.0

    @property
    def grade_fractions(self) -> list[float | None]:
        return [count / sum(self.grade_counts) if any(self.grade_counts) else None for count in self.grade_counts]


def read_regions(path: Path) -> tuple[Region, ...]:
    """Read the polygons of the GeoJSON file at `path`, which may hold a collection, a feature or a bare geometry."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than {_MAX_FILE_BYTES >> 20} MB: export only the areas that were flown",
            code="regions_too_large",
        )
    regions: list[Region] = []
    try:
        document = json.loads(path.read_bytes())
        for feature in document.get("features", [document]):
            if not (geometry := feature.get("geometry", feature)):
                continue
            outline = shapely.force_2d(shapely.geometry.shape(geometry))
            magnitudes = np.abs(shapely.get_coordinates(outline))
            if len(magnitudes) and (magnitudes <= (90, 180)).all() and (magnitudes[:, 1] > 90).all():
                raise _create_latitude_first_error(path)
            if not (magnitudes <= (180, 90)).all():
                raise InputError(
                    f"{path} is not in longitude and latitude: export it in WGS 84 (EPSG:4326)",
                    code="regions_not_wgs84",
                )
            outline = homography.repair_polygons(outline)
            properties = {key.casefold(): value for key, value in (feature.get("properties") or {}).items()}
            candidates = properties.get("name"), properties.get("id"), feature.get("id"), f"Area {len(regions) + 1}"
            name = next(str(candidate) for candidate in candidates if candidate not in (None, ""))
            if not outline.is_empty:
                regions.append(Region(name=name, outline=outline))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, shapely.errors.ShapelyError):
        raise InputError(
            f"{path} is not valid GeoJSON: export the areas as GeoJSON polygons", code="regions_invalid_geojson"
        ) from None
    if not 0 < len(regions) <= _MAX_REGION_COUNT:
        raise InputError(
            f"{path} holds {len(regions)} polygons: give from 1 to {_MAX_REGION_COUNT} areas, drawn as polygons",
            code="regions_count_out_of_range",
        )
    return tuple(regions)


def check_region_positions(name: Path | str, regions: Sequence[Region], origin: LocalFrame) -> None:
    """Raise an error that names the file `name` if none of its `regions` can be meant for the flight at `origin`."""
    outlines = np.array([region.outline for region in regions], object)
    distance_m = _compute_nearest_distance_m(outlines, origin)
    swapped_distance_m = _compute_nearest_distance_m(shapely.transform(outlines, np.fliplr), origin)
    if distance_m > _MAX_SITE_RADIUS_M and swapped_distance_m < min(distance_m / 2, _MAX_REGION_DISTANCE_M):
        raise _create_latitude_first_error(name)
    if distance_m > _MAX_REGION_DISTANCE_M:
        raise InputError(
            f"the nearest region of {name} is {distance_m / 1000:,.0f} km from the flight at latitude "
            f"{origin.lat:.4f}, longitude {origin.lon:.4f}: give this site's regions, in WGS 84",
            code="regions_outside_flight",
        )


def _compute_nearest_distance_m(outlines_lonlat: np.ndarray, origin: LocalFrame) -> float:
    lines = shapely.shortest_line(outlines_lonlat, shapely.Point(origin.lon, origin.lat))
    longitudes, latitudes = shapely.get_coordinates(lines)[::2].T
    distances_m = compute_geodesic_distance_m(latitudes, longitudes, origin.lat, origin.lon)
    return float(np.nan_to_num(distances_m, nan=np.inf).min())


def _create_latitude_first_error(name: Path | str) -> InputError:
    return InputError(
        f"{name} has latitude first, but GeoJSON positions are [longitude, latitude]: swap each pair of coordinates",
        code="regions_latitude_first",
    )


def compute_region_statistics(inspection: Inspection, coverage: Coverage | None) -> list[RegionStatistics]:
    """Return the statistics of the whole flight, followed by those of each of `inspection.regions`."""
    if coverage is None:
        return []
    defects = [defect for defect in inspection.repair_list() if defect.located == coverage.is_georeferenced]
    statistics = [_summarize_region("Whole flight", None, coverage, defects, inspection.judged)]
    if coverage.is_georeferenced and inspection.frame:
        for region in inspection.regions:
            boundary = to_metres(inspection.frame, region.outline)
            statistics.append(_summarize_region(region.name, boundary, coverage, defects, inspection.judged))
    return statistics


def estimate_ratio(
    numerators: np.ndarray, denominators: np.ndarray, block_indices: np.ndarray, min_denominator: float
) -> RatioEstimate:
    """Estimate a ratio of sums over patches, with Cochran's confidence interval for a cluster sample.

    The three arrays have one entry per patch, and `block_indices` names each patch's cluster. Patches below
    `min_denominator` count towards the ratio, but are left out of `patch_ratios`.
    """
    ratio = min(1.0, float(numerators.sum() / denominators.sum()))
    block_numerators = np.bincount(block_indices, numerators)
    block_denominators = np.bincount(block_indices, denominators)
    effective_count = block_denominators.sum() ** 2 / (block_denominators**2).sum()
    interval = None
    if effective_count >= _MIN_BLOCK_COUNT:
        residual_sum = ((block_numerators - ratio * block_denominators) ** 2).sum()
        standard_error = math.sqrt(residual_sum * effective_count / (effective_count - 1)) / block_denominators.sum()
        margin = float(_compute_t_quantile(effective_count - 1) * standard_error)
        interval = max(0.0, ratio - margin), min(1.0, ratio + margin)
    is_full_patch = denominators >= min_denominator
    return RatioEstimate(ratio, interval, np.minimum(1, numerators[is_full_patch] / denominators[is_full_patch]))


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t, by Abramowitz and Stegun 26.7.5.

    Importing SciPy for it would add a third of a second to every inspection.
    """
    z = NormalDist().inv_cdf(0.975)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / degrees_of_freedom**power for power, term in enumerate(terms, 1))


def _summarize_region(
    name: str,
    boundary: shapely.Geometry | None,
    coverage: Coverage,
    defects: Sequence[Defect],
    assessable_objects: Sequence[str] | None,
) -> RegionStatistics:
    """Return the statistics inside `boundary`, which lies on the plane of `coverage`. None means the whole flight."""
    cell_mask = np.ones(len(coverage.cell_indices), bool)
    outlines = np.array([defect.outline for defect in defects], object)
    if boundary is not None:
        shapely.prepare(boundary)
        cell_mask = shapely.contains_xy(boundary, coverage.cell_centres)
        defect_mask = shapely.intersects(boundary, outlines)
        defects = [defect for defect, is_inside in zip(defects, defect_mask, strict=True) if is_inside]
        outlines = shapely.intersection(outlines[defect_mask], boundary)
    grade_counts = tuple(sum(defect.grade == grade for defect in defects) for grade in (1, 2, 3, 4))
    cell_area = coverage.cell_size**2
    observed_area = np.count_nonzero(cell_mask) * cell_area
    observed_fraction = None if boundary is None else min(1.0, observed_area / boundary.area)
    if not observed_area:
        return RegionStatistics(name, 0.0, observed_fraction, None, (), grade_counts)

    patch_side_cells = max(2, round(coverage.tile_size / coverage.cell_size))
    patch_size = patch_side_cells * coverage.cell_size
    min_patch_area = patch_size**2 / 2
    patches, patch_by_cell = _find_unique_rows(coverage.cell_indices[cell_mask] // patch_side_cells)
    _, block_by_patch = _find_unique_rows(patches // max(1, round(coverage.frame_size / 2 / patch_size)))
    patch_areas = np.bincount(patch_by_cell) * cell_area
    vegetation_areas = np.bincount(patch_by_cell, coverage.vegetation_fraction[cell_mask]) * cell_area
    greening_rate = estimate_ratio(vegetation_areas, patch_areas, block_by_patch, min_patch_area)

    patch_boxes = shapely.box(*(patches * patch_size).T, *((patches + 1) * patch_size).T)
    defect_indices, patch_indices = shapely.STRtree(patch_boxes).query(outlines)
    overlaps = outlines[defect_indices]
    is_split = ~shapely.covers(patch_boxes[patch_indices], shapely.envelope(overlaps))
    overlaps[is_split] = shapely.intersection(overlaps[is_split], patch_boxes[patch_indices[is_split]])
    overlap_areas = shapely.area(overlaps)
    overlap_areas *= np.array([defect.outlined * defect.slope_factor for defect in defects], float)[defect_indices]
    defect_objects = np.array([defect.object for defect in defects], str)
    is_assessed = coverage.is_assessed[cell_mask]
    objects = []
    object_names = {*coverage.object_names.tolist(), *defect_objects.tolist()}
    for object_name in sorted(object_names, key=lambda candidate: (candidate in NON_SURFACE_OBJECTS, candidate)):
        is_object = coverage.get_object_mask(object_name)[cell_mask]
        defect_count = int((defect_objects == object_name).sum())
        if not (defect_count or is_object.any()):
            continue
        overlap_mask = defect_objects[defect_indices] == object_name
        damaged_areas = np.bincount(patch_indices[overlap_mask], overlap_areas[overlap_mask], len(patches))
        assessed_areas = np.bincount(patch_by_cell, is_object & is_assessed) * cell_area
        damage_ratio = None
        if assessed_areas.any():
            # An outline is finer than the cells, and may extend into a patch that has too few of its object's.
            denominators = np.maximum(assessed_areas, damaged_areas)
            damage_ratio = estimate_ratio(damaged_areas, denominators, block_by_patch, min_patch_area)
        is_fully_assessed = is_assessed[is_object].all()
        objects.append(
            ObjectStatistics(
                name=object_name,
                observed_area=np.count_nonzero(is_object) * cell_area,
                assessed_area=float(assessed_areas.sum()),
                unassessed_reason=None if is_fully_assessed else get_unassessed_reason(object_name, assessable_objects),
                defect_count=defect_count,
                damaged_area=float(damaged_areas.sum()),
                damage_ratio=damage_ratio,
            )
        )
    return RegionStatistics(name, observed_area, observed_fraction, greening_rate, tuple(objects), grade_counts)


def _find_unique_rows(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of the [n, 2] array `indices`, and the [n] inverse mapping."""
    _, first_rows, inverse = np.unique(pack_cell_indices(indices), return_index=True, return_inverse=True)
    return indices[first_rows], inverse
