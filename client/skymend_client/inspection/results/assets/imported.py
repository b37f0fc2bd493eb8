"""Place the features of an asset file on an inspection's ground plane, and find how much of each was assessed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.geodesy import LocalFrame, compute_distance_m
from skymend_client.geometry.lonlat import to_metres
from skymend_client.inspection.results.assets.asset_file import AssetFeature, AssetFile
from skymend_client.inspection.results.assets.config import ASSET_CONFIG as CONFIG
from skymend_client.inspection.results.assets.config import ASSET_KINDS
from skymend_client.inspection.results.assets.detection import detect_assets, find_covered_cells, get_kind_mask
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Asset, AssetKind, Inspection

WARNING_PREFIX = "The asset file"
_MIN_ROAD_WIDTH_M = 2.5


@dataclass(frozen=True)
class _RoadSection:
    id: str
    parts: list[np.ndarray]
    """For each connected part, [n, 3]: east, north and chainage in metres."""
    width_m: float | None

    @property
    def centre_line(self) -> shapely.MultiLineString:
        return shapely.MultiLineString([part[:, :2] for part in self.parts])


def build_assets(
    inspection: Inspection, coverage: Coverage | None, asset_file: AssetFile | None
) -> tuple[tuple[Asset, ...], list[str]]:
    """Return the imported assets and then the detected ones, with warnings about the features that were left out."""
    detected = detect_assets(inspection, coverage)
    if not asset_file:
        return detected, []
    name = asset_file.path.name
    if not (coverage and coverage.is_georeferenced and inspection.frame and len(coverage.cell_indices)):
        return detected, [f"{WARNING_PREFIX} {name} was not used, since no frame has a position."]
    frame = inspection.frame
    centres = coverage.cell_centres
    site = shapely.box(*centres.min(axis=0), *centres.max(axis=0))
    geometries = to_metres(frame, np.array([feature.geometry for feature in asset_file.features], object))
    is_near = shapely.dwithin(geometries, site, CONFIG.max_import_distance_m)
    near_ids = {feature.id for feature, keep in zip(asset_file.features, is_near, strict=True) if keep}
    groups: dict[tuple[str, bool], list[AssetFeature]] = defaultdict(list)
    for feature in asset_file.features:
        if feature.id in near_ids:
            groups[feature.id, shapely.get_dimensions(feature.geometry) == 1].append(feature)

    section_length_m = inspection.options.section_length_m if inspection.options else None
    roads = [_build_road(features, frame) for (_, is_line), features in groups.items() if is_line]
    if section_length_m:
        sections = (section for road in roads for section in _cut_road(road, section_length_m))
        roads = [
            section for section in sections if shapely.dwithin(site, section.centre_line, CONFIG.max_import_distance_m)
        ]
    assets = _assess_roads(roads, coverage, site)
    assets += _assess_footprints(
        [features for (_, is_line), features in groups.items() if not is_line], frame, coverage
    )

    warnings = []
    if not shapely.intersects([asset.outline for asset in assets], site).any():
        warnings.append(f"{WARNING_PREFIX} {name} lies elsewhere: none of its assets is on the ground seen.")
    elif far_count := sum(feature.id not in near_ids for feature in asset_file.features):
        warnings.append(
            f"{WARNING_PREFIX} {name} has {far_count:,} features over {CONFIG.max_import_distance_m:g} m from the "
            "flight, which get no row."
        )
    if asset_file.skipped_count:
        warnings.append(
            f"{WARNING_PREFIX} {name} has {asset_file.skipped_count:,} points or invalid geometries, which get no row."
        )
    return tuple(_make_ids_unique([*assets, *detected])), warnings


def _make_ids_unique(assets: Sequence[Asset]) -> Iterator[Asset]:
    used_ids = set()
    for asset in assets:
        asset_id = asset.id
        while asset_id in used_ids:
            asset_id += f" ({asset.kind if asset.imported else 'detected'})"
        used_ids.add(asset_id)
        yield asset if asset_id == asset.id else asset.model_copy(update={"id": asset_id})


def _assess_footprints(groups: Sequence[list[AssetFeature]], frame: LocalFrame, coverage: Coverage) -> Iterator[Asset]:
    """Yield one asset for each of `groups`, whose polygons share an id."""
    kind_masks = {kind: get_kind_mask(coverage, kind) for kind in ASSET_KINDS.values()}
    is_assessed = coverage.is_assessed
    for features in groups:
        parts = [homography.repair_polygons(to_metres(frame, feature.geometry)) for feature in features]
        if not (outline := parts[0] if len(parts) == 1 else shapely.union_all(parts)).area:
            continue
        rows, cell_count = find_covered_cells(coverage, outline)
        counts = {kind: np.count_nonzero(mask[rows]) for kind, mask in kind_masks.items()}
        kind: AssetKind = features[0].kind or "building"
        majority_kind = max(counts, key=counts.__getitem__)
        if not features[0].kind and counts[majority_kind] > CONFIG.min_kind_fraction * cell_count:
            kind = majority_kind
        fraction = np.count_nonzero((is_assessed & kind_masks[kind])[rows]) / cell_count
        yield Asset(
            id=features[0].id, kind=kind, outline=outline, located=True, assessed_fraction=fraction, imported=True
        )


def _build_road(features: list[AssetFeature], frame: LocalFrame) -> _RoadSection:
    """Join `features`, which share an id. The chainage is measured on the ellipsoid, so it holds far from `frame`."""
    features = sorted(features, key=lambda feature: feature.start_m or 0)
    lines = shapely.get_parts([feature.geometry for feature in features])
    lines = lines[shapely.length(lines) > 0]
    first_point = shapely.get_point(lines[0], 0)
    merged = shapely.line_merge(shapely.multilinestrings(lines), directed=True) if len(lines) > 1 else lines[0]
    chainage_m = features[0].start_m or 0.0
    parts = []
    for line in sorted(shapely.get_parts(merged), key=first_point.distance):
        lon, lat = shapely.get_coordinates(line).T
        chainages_m = chainage_m + np.r_[0, compute_distance_m(lat[:-1], lon[:-1], lat[1:], lon[1:]).cumsum()]
        parts.append(np.column_stack([frame.to_metres(lat, lon), chainages_m]))
        chainage_m = chainages_m[-1]
    return _RoadSection(features[0].id, parts, features[0].width_m)


def _cut_road(road: _RoadSection, length_m: float) -> Iterator[_RoadSection]:
    """Cut `road` at the multiples of `length_m`. A last piece of under a fifth of that stays with its neighbour."""
    for part in road.parts:
        chainages_m = part[:, 2]
        first, last = math.ceil(chainages_m[0] / length_m + 0.2), math.floor(chainages_m[-1] / length_m - 0.2)
        cuts_m = np.r_[chainages_m[0], np.arange(first, last + 1) * length_m, chainages_m[-1]]
        ends = np.column_stack([np.interp(cuts_m, chainages_m, column) for column in part.T])
        for start, end in pairwise(ends):
            vertices = np.vstack([start, part[(chainages_m > start[2]) & (chainages_m < end[2])], end])
            yield replace(road, id=f"{road.id} {start[2]:.0f}-{end[2]:.0f}", parts=[vertices])


def _assess_roads(roads: Sequence[_RoadSection], coverage: Coverage, site: shapely.Polygon) -> list[Asset]:
    """Give each road cell of `coverage` to the nearest of `roads`, which yields their widths and assessed areas."""
    from scipy.spatial import KDTree

    if not roads:
        return []
    cell_size = coverage.cell_size
    lines = np.array([road.centre_line for road in roads], object)
    visible_lines = shapely.intersection(lines, site.buffer(CONFIG.max_road_half_width_m))
    points, road_indices = shapely.get_coordinates(shapely.segmentize(visible_lines, cell_size), return_index=True)
    is_road = get_kind_mask(coverage, "road section")
    _, nearest = KDTree(points).query(coverage.cell_centres[is_road], distance_upper_bound=CONFIG.max_road_half_width_m)
    areas_m2, assessed_areas_m2 = (
        np.bincount(nearest, weights, len(points) + 1)[:-1] * cell_size**2
        for weights in (None, coverage.is_assessed[is_road])
    )
    assets = []
    for index, (road, line) in enumerate(zip(roads, lines, strict=True)):
        rows = slice(*np.searchsorted(road_indices, [index, index + 1]))
        seen_length_m = visible_lines[index].length * np.mean(areas_m2[rows] > 0) if areas_m2[rows].any() else 0
        width_m = road.width_m or CONFIG.default_road_width_m
        if not road.width_m and seen_length_m > CONFIG.default_road_width_m:
            width_m = max(_MIN_ROAD_WIDTH_M, areas_m2[rows].sum() / seen_length_m)
        outline = line.buffer(width_m / 2, quad_segs=3, cap_style="flat")
        assessed_length_m = seen_length_m and seen_length_m * assessed_areas_m2[rows].sum() / areas_m2[rows].sum()
        if outline.area:
            assets.append(
                Asset(
                    id=road.id,
                    kind="road section",
                    outline=outline,
                    located=True,
                    assessed_fraction=min(1.0, assessed_length_m / line.length),
                    imported=True,
                    centre_line=line,
                    chainages_m=np.concatenate(road.parts)[:, 2].round(3).tolist(),
                    length_m=sum(np.ptp(part[:, 2]) for part in road.parts),
                )
            )
    return assets
