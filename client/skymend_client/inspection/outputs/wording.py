"""Format values as the pages show them. None gives an empty string."""

from datetime import datetime
from pathlib import PurePath

from skymend_client.inspection.results.record import Defect, Inspection


def describe_damage(defect: Defect) -> str:
    """Return the type of `defect`, qualified if it is only an anomaly that nobody has confirmed."""
    name = defect.damage_type or "damage"
    return f"suspected {name}" if is_suspected(defect) and "suspected" not in name else name


def is_suspected(defect: Defect) -> bool:
    return defect.suspected and defect.review == "unreviewed"


def format_quantity(value: float | None, unit: str) -> str:
    """Return `value` with two or three significant digits, and at least every digit before the decimal point."""
    if value is None:
        return ""
    if 0 < value < 0.005:
        return f"under 0.01\u00a0{unit}"
    decimals = 0 if value >= 100 or not value or unit.startswith("px") else 1 if value >= 1 else 2
    return f"{value:,.{decimals}f}\u00a0{unit}"


def format_cost(cost: float | None, currency: str | None = None) -> str:
    return "" if cost is None else f"{cost:,.2f} {currency}" if currency else f"{cost:,.2f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_frame(name: str, time_s: float | None) -> str:
    """Return the minutes and seconds of a video's frame, or else the `name` of a photo."""
    return name if time_s is None else f"{int(time_s // 60)}:{int(time_s % 60 * 10) / 10:04.1f}"


def format_flight_time(flown: datetime | None) -> str:
    return flown.strftime("%Y-%m-%d at %H:%M %Z").strip() if flown else "an unknown date"


def get_source_name(inspection: Inspection) -> str:
    return inspection.source if "://" in inspection.source else PurePath(inspection.source).name
