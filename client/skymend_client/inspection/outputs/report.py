"""Write report.html, a single file that works offline."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from skymend_client.imaging.grades import GRADE_NAMES
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.outputs.charts import DistributionPlot, build_distribution_plot
from skymend_client.inspection.outputs.contact_sheets import build_defect_figure
from skymend_client.inspection.outputs.exports import FeatureTable
from skymend_client.inspection.outputs.map_page import MAX_ROW_COUNT, MapList, is_map_georeferenced, write_map_page
from skymend_client.inspection.outputs.quantities import build_quantity_rows, sum_quantities
from skymend_client.inspection.outputs.summary import describe_findings, list_caveats
from skymend_client.inspection.outputs.tables import Row
from skymend_client.inspection.outputs.wording import describe_damage
from skymend_client.inspection.results import repair_plan
from skymend_client.inspection.results.assessment import format_assessed_fraction
from skymend_client.inspection.results.assets.config import ASSET_KINDS
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import SEVERITIES
from skymend_client.inspection.results.regions import RegionStatistics
from skymend_client.inspection.results.repair_plan import RepairPlan

_MAX_PLOTTED_REGIONS = 30
_MAX_ASSET_ROW_COUNT = 3000


def write_report(
    directory: Path,
    plan: RepairPlan,
    defects: FeatureTable,
    assets: FeatureTable,
    regions: Sequence[RegionStatistics],
    coverage: Coverage | None,
) -> None:
    """Write the report to `directory`. The rows of `defects` and `assets` are those of `plan`, in the same order."""
    inspection = plan.inspection
    asset_list = _build_asset_list(plan, assets.rows[:_MAX_ASSET_ROW_COUNT])
    defect_list = _build_defect_list(plan, defects.rows[: MAX_ROW_COUNT - len(asset_list.items)])
    assessed_fraction = coverage.assessed_fraction if coverage else 0.0
    write_map_page(
        directory / "report.html",
        "report.html",
        directory,
        inspection,
        coverage,
        [defect_list, asset_list],
        [build_defect_figure(directory, defect) for defect in plan.defects[: len(defect_list.items)]],
        plan=plan,
        definitions=repair_plan,
        model_name=PurePath(inspection.model).name,
        is_georeferenced=is_map_georeferenced(inspection),
        headline=describe_findings(plan, assessed_fraction),
        caveats=list_caveats(plan),
        totals=sum_quantities(defects.rows, bool(inspection.prices)),
        quantities=build_quantity_rows(defects.rows, bool(inspection.prices)),
        review_counts=Counter(defect.review for defect in inspection.defects),
        tone_counts=Counter(item["tone"] for item in defect_list.items),
        high_count=sum(defect.severity == "high" for defect in plan.defects),
        rating_counts=Counter(row.rating for row in plan.assets),
        regions=[
            (region, _build_plots(region) if index < _MAX_PLOTTED_REGIONS else [])
            for index, region in enumerate(regions)
        ],
        assessed_fraction=assessed_fraction,
        format_assessed_fraction=format_assessed_fraction,
        grade_names=GRADE_NAMES,
    )


def _build_defect_list(plan: RepairPlan, rows: Sequence[Row]) -> MapList:
    defects = plan.defects[: len(rows)]
    items: list[dict[str, Any]] = [
        {
            **row,
            "tone": "suspected" if row["suspected"] else f"severity-{defect.severity}",
            "label": defect.id,
            "type": describe_damage(defect),
            "level": SEVERITIES.index(defect.severity),
            "length": row["length_m"] if defect.located else row["length_px"],
            "area": row["repair_area_m2"] if defect.located else None if row["length_px"] else row["area_px"],
        }
        for defect, row in zip(defects, rows, strict=True)
    ]
    is_georeferenced = is_map_georeferenced(plan.inspection)
    outlines = [defect.outline if defect.located == is_georeferenced else None for defect in defects]
    keys = "object", "type", "severity", "level", "review", "length", "area", "cost", "confidence", "asset_id"
    return MapList("list", len(plan.defects), items, outlines, keys)


def _build_asset_list(plan: RepairPlan, rows: Sequence[Any]) -> MapList:
    object_by_kind = {ASSET_KINDS.get(get_surface_type(name)): name for name in reversed(plan.inspection.objects)}
    items = [
        {
            **row,
            "tone": f"rating-{row['rating'].replace(' ', '-')}",
            "label": row["asset_id"],
            "object": object_by_kind.get(row["kind"]),
            "area": row["area_px"] if row["area_m2"] is None else row["area_m2"],
        }
        for row in rows
    ]
    is_georeferenced = is_map_georeferenced(plan.inspection)
    assets = [row.asset for row in plan.assets[: len(rows)]]
    outlines = [asset.outline if asset.located == is_georeferenced else None for asset in assets]
    keys = "object", "rating", "condition", "area", "assessed_fraction", "defects", "cost"
    return MapList("assets", len(plan.assets), items, outlines, keys)


def _build_plots(region: RegionStatistics) -> list[DistributionPlot]:
    estimates = [("Greening rate", region.greening_rate)]
    estimates += [
        (f"Damage ratio: {surface.name}", surface.damage_ratio) for surface in region.objects if surface.damaged_area
    ]
    plots = (build_distribution_plot(title, estimate.patch_ratios) for title, estimate in estimates if estimate)
    return [plot for plot in plots if plot]
