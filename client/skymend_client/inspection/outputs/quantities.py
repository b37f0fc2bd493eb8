"""The bill of quantities: the repair list totalled by object, damage type and severity."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from skymend_client.inspection.outputs.tables import Row
from skymend_client.inspection.results.record import SEVERITIES

QUANTITY_COLUMNS = (
    *("object", "damage_type", "severity", "suspected", "defects", "crack_length_m", "repair_area_m2"),
    *("unmeasured_defects", "cost", "unpriced_defects"),
)


def build_quantity_rows(defect_rows: Sequence[Row], has_prices: bool) -> list[Row]:
    """Return one row per group of `defect_rows`. Suspected defects form groups of their own, which come last."""
    groups: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in defect_rows:
        groups[row["object"], row["damage_type"], row["severity"], row["suspected"]].append(row)
    keys = sorted(groups, key=lambda key: (key[3], key[0], key[1] or "", -SEVERITIES.index(key[2])))
    return [dict(zip(QUANTITY_COLUMNS, key, strict=False)) | sum_quantities(groups[key], has_prices) for key in keys]


def sum_quantities(defect_rows: Sequence[Any], has_prices: bool) -> dict[str, Any]:
    """Total `defect_rows`. Each defect counts once: by its repair area if it has one, and otherwise by its length."""
    areas = [row["repair_area_m2"] for row in defect_rows if row["repair_area_m2"] is not None]
    lengths = [row["length_m"] for row in defect_rows if row["repair_area_m2"] is None and row["length_m"] is not None]
    costs = [row["cost"] for row in defect_rows if row["cost"] is not None]
    return {
        "defects": len(defect_rows),
        "crack_length_m": round(sum(lengths), 2) if lengths else None,
        "repair_area_m2": round(sum(areas), 4) if areas else None,
        "unmeasured_defects": len(defect_rows) - len(areas) - len(lengths),
        "cost": round(sum(costs), 2) if costs else None,
        "unpriced_defects": len(defect_rows) - len(costs) if has_prices else None,
    }
