"""Write the repair plan as an Excel workbook."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from skymend_client.inspection.outputs import xlsx
from skymend_client.inspection.outputs.exports import FeatureTable
from skymend_client.inspection.outputs.quantities import QUANTITY_COLUMNS, build_quantity_rows
from skymend_client.inspection.outputs.summary import describe_findings, list_caveats
from skymend_client.inspection.outputs.tables import Row
from skymend_client.inspection.outputs.wording import format_flight_time, get_source_name
from skymend_client.inspection.results.record import UnitPrice
from skymend_client.inspection.results.repair_plan import (
    ASSET_RANKING,
    CONDITION_DEFINITION,
    DEFECT_RANKING,
    RepairPlan,
)
from skymend_common.utils.atomic import write_atomic

_DEFECT_COLUMNS = (
    *("rank", "id", "asset_id", "object", "damage_type", "severity", "suspected", "length_m", "width_m"),
    *("repair_area_m2", "cost", "chainage_m", "latitude", "longitude", "confidence", "review"),
)
_PIXEL_COLUMNS = "length_px", "area_px", "frame", "x_px", "y_px"
_NUMBER_FORMATS = {
    **dict.fromkeys(("cost", "length_m", "crack_length_m", "repair_area_m2", "price"), "#,##0.00"),
    **dict.fromkeys(("assessed_fraction", "damaged_fraction", "confidence"), "0.0%"),
    **dict.fromkeys(("latitude", "longitude"), "0.000000"),
}
_MIN_SUBPROCESS_ROW_COUNT = 2000
"""XlsxWriter is pure Python, so only another process lets it encode a long list while the page is rendered."""


def write_workbook(path: Path, plan: RepairPlan, defects: FeatureTable, assets: FeatureTable) -> None:
    """Write the sheets Summary, Quantities, Assets, Defects and, if there are any, Prices."""
    prices = plan.inspection.prices
    has_pixels = any(not defect.located for defect in plan.defects)
    tables = {
        "Quantities": _select_columns(build_quantity_rows(defects.rows, bool(prices)), QUANTITY_COLUMNS),
        "Assets": _select_columns(assets.rows, assets.columns),
        "Defects": _select_columns(defects.rows, _DEFECT_COLUMNS + _PIXEL_COLUMNS * has_pixels),
    }
    if prices:
        tables["Prices"] = _select_columns([price.model_dump() for price in prices], UnitPrice.model_fields)
    arguments = _build_summary(plan), tables, _NUMBER_FORMATS
    if len(defects.rows) < _MIN_SUBPROCESS_ROW_COUNT:
        content = xlsx.encode_workbook(*arguments)
    else:
        command = [sys.executable, "-P", xlsx.__file__]
        content = subprocess.check_output(command, input=json.dumps(arguments).encode())
    write_atomic(path, content)


def _select_columns(rows: Sequence[Row], names: Iterable[str]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in names}


def _build_summary(plan: RepairPlan) -> list[tuple[str, str | float]]:
    inspection = plan.inspection
    entries: list[tuple[str, str | float | None]] = [
        ("Source", get_source_name(inspection)),
        ("Flown", format_flight_time(inspection.flown)),
        ("Findings", describe_findings(plan, inspection.assessed_fraction or 0)),
        ("Total cost", plan.total_cost),
        ("Currency", inspection.currency),
        *(("Note", note) for note in (*list_caveats(plan), *inspection.notes)),
        ("Ranking", f"{DEFECT_RANKING} {ASSET_RANKING}"),
        ("Condition", CONDITION_DEFINITION),
        ("Empty cells", "An empty cell is unknown or does not apply. It does not mean zero."),
    ]
    return [(label, value) for label, value in entries if value is not None]
