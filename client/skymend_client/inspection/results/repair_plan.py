"""Derive the repair plan from an inspection's current defects: types, severities, asset conditions and costs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.assets.assignment import AssetWeights, assign_defects, locate_on_centre_line
from skymend_client.inspection.results.assets.config import ASSET_CONFIG as CONFIG
from skymend_client.inspection.results.assets.detection import detect_assets
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.prices import compute_cost
from skymend_client.inspection.results.quantities.measuring import measure_defects
from skymend_client.inspection.results.quantities.severity import (
    get_damage_types,
    get_metres_per_unit,
    get_reviewed_severity,
    name_damage_type,
    rate_damaged_fraction,
    rate_road_distress,
)
from skymend_client.inspection.results.record import Asset, Defect, Inspection, Severity
from skymend_common.utils.errors import InputError

ASSET_RANKING = (
    "Assets are ranked by condition, worst first, and then by damaged area. Those that were not assessed come last."
)
DEFECT_RANKING = "Defects are ranked by severity, then by grade, and then by size."
CONDITION_DEFINITION = (
    "Condition is 100 * (1 - sqrt(d)), where d is the damaged fraction of a roof or a lawn. On a road, d is the "
    "affected fraction of the assessed area, with low severity counted half and high severity double."
)
CONDITION_RATINGS = {"good": 85, "fair": 65, "poor": 40, "very poor": 0}
"""The lowest condition of each rating."""


@dataclass(frozen=True)
class AssetCondition:
    """One row of the asset list."""

    asset: Asset
    defects: tuple[Defect, ...]
    """Those that lie on it, most urgent first. One that crosses a boundary is in both assets, which share its cost."""
    damaged_fraction: float | None
    """Of a roof's or a lawn's area, or of a road's assessed area. None where `condition` is."""
    condition: int | None
    """From 0 to 100, which is intact. None if it has no defect and under half of it was assessed."""
    crack_length_m: float | None
    """Of its single cracks. None without a position."""
    repair_area_m2: float | None
    """Of its other defects. None without a position."""
    cost: float | None
    """Of its priced defects. None without prices or a condition, or if none of its defects has a cost."""

    @property
    def severity(self) -> Severity | None:
        """That of its worst defect."""
        return self.defects[0].severity if self.defects else None

    @property
    def rating(self) -> str:
        """A key of `CONDITION_RATINGS`, or "not assessed"."""
        if self.condition is None:
            return "not assessed"
        return next(name for name, minimum in CONDITION_RATINGS.items() if self.condition >= minimum)


@dataclass(frozen=True)
class RepairPlan:
    """What to repair, in which order and at what cost."""

    inspection: Inspection
    """With the derived fields of every defect brought up to date."""
    defects: tuple[Defect, ...]
    """The repair list, most urgent first."""
    assets: tuple[AssetCondition, ...]
    """Worst first."""

    @property
    def total_cost(self) -> float | None:
        """Of all priced defects, including those on no asset. None without prices."""
        return round(sum(defect.cost or 0.0 for defect in self.defects), 2) if self.inspection.prices else None

    @property
    def unpriced_count(self) -> int:
        """The number of defects that `total_cost` leaves out, since they have no price or no quantity."""
        return sum(defect.cost is None for defect in self.defects)


def build_repair_plan(directory: Path, inspection: Inspection) -> RepairPlan:
    """Return the plan of `inspection`, whose images are in `directory`.

    Only defects that are new, or whose mask or object has changed, are measured. Nothing is written.
    """
    assets = inspection.assets
    if assets is None:
        assets = ()
        with suppress(InputError):  # Writing the report names an unreadable coverage.
            assets = detect_assets(inspection, Coverage.load(directory, inspection))
    defects = measure_defects(directory, inspection)
    weights = assign_defects(defects, assets)
    damaged_areas: dict[int, float] = defaultdict(float)
    for defect, defect_weights in zip(defects, weights, strict=True):
        if defect.review != "rejected":
            for index, weight in defect_weights.items():
                damaged_areas[index] += weight * _compute_damaged_area(defect, assets[index], weight)
    defects = [
        _derive_fields(defect, defect_weights, assets, damaged_areas, inspection)
        for defect, defect_weights in zip(defects, weights, strict=True)
    ]
    inspection = inspection.model_copy(update={"defects": tuple(defects), "assets": assets})

    repair_list = inspection.repair_list()
    weights_by_id = {defect.id: defect_weights for defect, defect_weights in zip(defects, weights, strict=True)}
    members: list[list[tuple[Defect, float]]] = [[] for _ in assets]
    for defect in repair_list:
        for index, weight in weights_by_id[defect.id].items():
            members[index].append((defect, weight))
    imported_kinds = {asset.kind for asset in assets if asset.imported}
    rows = [
        _assess_asset(asset, asset_members, bool(inspection.prices))
        for asset, asset_members in zip(assets, members, strict=True)
        if asset.imported or asset_members or asset.kind not in imported_kinds
    ]
    rows.sort(
        key=lambda row: (row.condition is None, row.condition, -(row.damaged_fraction or 0) * row.asset.outline.area)
    )
    return RepairPlan(inspection, tuple(repair_list), tuple(rows))


def refresh_inspection(directory: Path, inspection: Inspection) -> Inspection:
    """Return `inspection` with the derived fields of its defects up to date. Call it after changing any defect."""
    return build_repair_plan(directory, inspection).inspection


def _compute_damaged_area(defect: Defect, asset: Asset, weight: float) -> float:
    """Return the plan area, in plane units, that `defect` affects. The fraction `weight` of it lies on `asset`."""
    measurement = defect.measurement
    assert measurement
    area = defect.outline.area if measurement.affected_area is None else measurement.affected_area
    if not defect.outlined:  # The outline is a whole tile, of which an unknown part is damaged.
        return CONFIG.unoutlined_fraction * area
    if (
        (defect.reviewed_type or defect.learned_type) == "collapse"
        and asset.kind == "building"
        and not defect.mask_reviewed
    ):
        return asset.outline.area / weight
    if defect.whole_building and not defect.mask_reviewed:  # The verdict is on the building, whatever its outline.
        return area / defect.outline.area * asset.outline.area / weight
    if measurement.pattern == "line" and measurement.centre_line:
        return measurement.centre_line.length * CONFIG.crack_strip_m / get_metres_per_unit(defect.located)
    return area


def _derive_fields(
    defect: Defect,
    weights: AssetWeights,
    assets: Sequence[Asset],
    damaged_areas: dict[int, float],
    inspection: Inspection,
) -> Defect:
    """Return `defect` with its type, severity, asset, chainage and cost. `damaged_areas` is by asset index."""
    measurement = defect.measurement
    assert measurement
    index = max(weights, key=weights.__getitem__, default=None)
    asset = None if index is None else assets[index]
    chainage_m = road_direction_deg = None
    if asset and asset.centre_line:
        chainage_m, road_direction_deg = locate_on_centre_line(asset, defect.outline)
    damage_type = name_damage_type(defect, measurement, road_direction_deg)
    if reviewed_severity := get_reviewed_severity(defect):
        severity = reviewed_severity
    elif get_surface_type(defect.object) == "road":
        severity = rate_road_distress(defect, measurement, damage_type)
    elif asset and index is not None:
        severity = rate_damaged_fraction(damaged_areas[index] / asset.outline.area)
    else:
        severity = "high" if damage_type == "collapse" else rate_damaged_fraction(defect.damage_ratio)
    if damage_type == "collapse" and severity != "high" and not (defect.reviewed_type or reviewed_severity):
        damage_type = get_damage_types(defect.object)[-1]  # Its mask was reduced in review.
    values = {
        "damage_type": damage_type,
        "severity": severity,
        "asset_id": asset.id if asset else None,
        "chainage_m": chainage_m,
        "cost": compute_cost(defect, damage_type, severity, inspection.prices),
    }
    is_current = all(getattr(defect, name) == value for name, value in values.items())
    return defect if is_current else defect.model_copy(update=values)


def _assess_asset(asset: Asset, members: list[tuple[Defect, float]], has_prices: bool) -> AssetCondition:
    """Score `asset`. `members` pairs each of its defects with the fraction of that defect which lies on it."""
    if not members and asset.assessed_fraction < CONFIG.min_scored_fraction:
        return AssetCondition(asset, (), None, None, None, None, None)
    is_road = asset.kind == "road section"
    areas = [weight * _compute_damaged_area(defect, asset, weight) for defect, weight in members]
    reference_area = asset.outline.area
    weighted_area = sum(areas)
    if is_road:
        if asset.assessed_fraction * reference_area > sum(areas):
            reference_area *= asset.assessed_fraction
        severities = [defect.severity for defect, _ in members]
        weighted_area = sum(CONFIG.severity_weights[name] * area for name, area in zip(severities, areas, strict=True))
    condition = round(100 * (1 - math.sqrt(min(1.0, weighted_area / reference_area))))
    costs = [weight * defect.cost for defect, weight in members if defect.cost is not None]
    crack_length_m = sum(weight * (defect.length_m or 0) for defect, weight in members if not defect.repair_area_m2)
    repair_area_m2 = sum(weight * (defect.repair_area_m2 or 0) for defect, weight in members)
    return AssetCondition(
        asset=asset,
        defects=tuple(defect for defect, _ in members),
        damaged_fraction=min(1.0, sum(areas) / reference_area),
        condition=min(condition, 99) if members else 100,
        crack_length_m=float(crack_length_m) if asset.located else None,
        repair_area_m2=float(repair_area_m2) if asset.located else None,
        cost=round(float(sum(costs)), 2) if has_prices and (costs or not members) else None,
    )
