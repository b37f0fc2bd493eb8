"""Write every file that is derived from an inspection."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from skymend_client.inspection.outputs.exports import (
    build_asset_table,
    build_crack_table,
    build_defect_table,
    write_feature_table,
)
from skymend_client.inspection.outputs.geopackage import write_geopackage
from skymend_client.inspection.outputs.report import write_report
from skymend_client.inspection.outputs.tables import Row, round_optional, write_csv
from skymend_client.inspection.outputs.workbook import write_workbook
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Inspection
from skymend_client.inspection.results.regions import RatioEstimate, RegionStatistics, compute_region_statistics
from skymend_client.inspection.results.repair_plan import build_repair_plan
from skymend_client.inspection.results.storage import load_repair_plan

OUTPUT_FILES = (
    *("report.html", "defects.csv", "defects.geojson", "assets.csv", "assets.geojson"),
    *("regions.csv", "inspection.gpkg", "inspection.xlsx"),
)
_REGION_COLUMNS = ("region", "measure", "object", "value", "low_95", "high_95", "seen_m2", "defects")


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The rows hold no cycles, and scanning them repeatedly takes a third of the time for a long list."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def write_outputs(directory: Path, inspection: Inspection | None = None) -> None:
    """Write `OUTPUT_FILES` to `directory`. `inspection` defaults to the reviewed inspection there.

    A file that cannot be written, such as a workbook that is open in Excel, does not stop the others.
    """
    with _pause_garbage_collection(), ThreadPoolExecutor(2) as pool:
        plan = build_repair_plan(directory, inspection) if inspection else load_repair_plan(directory)
        coverage_task = pool.submit(Coverage.load, directory, plan.inspection)
        regions_task = pool.submit(lambda: compute_region_statistics(plan.inspection, coverage_task.result()))
        defects = build_defect_table(plan.defects, plan.inspection.frame)
        assets = build_asset_table(plan)
        crack_lines = build_crack_table(plan, defects.rows)
        layers = {defects: "MultiPolygon", crack_lines: "MultiLineString", assets: "MultiPolygon"}
        tasks = [
            pool.submit(write_workbook, directory / "inspection.xlsx", plan, defects, assets),
            pool.submit(write_feature_table, directory, defects),
            pool.submit(write_feature_table, directory, assets),
            pool.submit(write_geopackage, directory / "inspection.gpkg", layers),
        ]
        coverage = coverage_task.result()
        regions = regions_task.result()
        is_georeferenced = bool(coverage and coverage.is_georeferenced)
        region_rows = [row for region in regions for row in _build_region_rows(region, is_georeferenced)]
        tasks.append(pool.submit(write_csv, directory / "regions.csv", _REGION_COLUMNS, region_rows))
        write_report(directory, plan, defects, assets, regions, coverage)
        for task in tasks:
            task.result()


def _build_region_rows(region: RegionStatistics, is_georeferenced: bool) -> list[Row]:
    def build_row(
        measure: str, object_name: str | None, ratio: RatioEstimate | float | None, area: float, defect_count: int
    ) -> Row:
        value, interval = (ratio.value, ratio.interval) if isinstance(ratio, RatioEstimate) else (ratio, None)
        low, high = interval or (None, None)
        return {
            "region": region.name,
            "measure": measure,
            "object": object_name,
            "value": round_optional(value, 5),
            "low_95": round_optional(low, 5),
            "high_95": round_optional(high, 5),
            "seen_m2": round(area) if is_georeferenced else None,
            "defects": defect_count,
        }

    rows = [build_row("greening_rate", None, region.greening_rate, region.observed_area, sum(region.grade_counts))]
    rows += [
        build_row("damage_ratio", surface.name, surface.damage_ratio, surface.assessed_area, surface.defect_count)
        for surface in region.objects
        if surface.damage_ratio or surface.defect_count
    ]
    for grade, (fraction, count) in enumerate(zip(region.grade_fractions, region.grade_counts, strict=True), 1):
        rows.append(build_row(f"grade_{grade}_share", None, fraction, region.observed_area, count))
    rows.append(
        build_row("assessed_fraction", None, region.assessed_fraction, region.observed_area, sum(region.grade_counts))
    )
    return rows
