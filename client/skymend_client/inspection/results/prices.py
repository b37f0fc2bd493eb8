"""Read a list of unit prices, and price defects with it."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inspection.results.record import SEVERITIES, Defect, PriceUnit, Severity, UnitPrice
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

MAX_PRICE_FILE_BYTES = 1 << 20
_MAX_PRICE = 1e12
_SEPARATORS = ",;\t|"
_COLUMN_NAMES = {
    "name": ("damage type", "type", "damage", "name", "object"),
    "price": ("price", "unit price", "unit cost", "cost", "rate"),
    "unit": ("unit", "units", "per"),
    "severity": ("severity",),
    "currency": ("currency",),
}
_UNITS: dict[str, PriceUnit] = {
    **dict.fromkeys(("m", "lm", "metre", "meter", "metres", "meters"), "m"),
    **dict.fromkeys(("m2", "m^2", "sqm", "sq m"), "m2"),
    **dict.fromkeys(("each", "ea", "item", "piece", "pc", "pcs"), "each"),
}
_EXAMPLE = "as in the two lines `damage_type,unit,price` and `crack,m,4.50`"


def read_prices(path: Path) -> tuple[tuple[UnitPrice, ...], str | None]:
    """Return the unit prices in the CSV file at `path`, and their currency if the file names one."""
    if not path.is_file():
        raise InputError(f"{path} is not a file: give --prices a CSV table, {_EXAMPLE}", code="prices_not_found")
    if path.stat().st_size > MAX_PRICE_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a price list: check it", code="prices_too_large")
    prices: dict[tuple[str, Severity | None], UnitPrice] = {}
    currencies = set()
    for location, cells, has_decimal_point in _read_rows(path):
        amount, symbol = _parse_amount(cells["price"], location, has_decimal_point)
        currencies.add((cells.get("currency") or symbol).upper().rstrip("."))
        price = _build_price(cells, amount, location)
        if prices.setdefault((price.name, price.severity), price) != price:
            raise InputError(
                f"{location}: {cells['name']!r:.60} already has another price: remove one, or give each a severity",
                code="prices_duplicate",
            )
    if not prices:
        raise InputError(f"{path} has a header but no prices: add rows, {_EXAMPLE}", code="prices_empty")
    if len(names := sorted(currencies - {""})) > 1:
        raise InputError(f"{path} mixes {' and '.join(names[:5])}: use one currency", code="prices_mixed_currencies")
    return tuple(prices.values()), names[0] if names else None


def compute_cost(defect: Defect, damage_type: str, severity: Severity, prices: Sequence[UnitPrice]) -> float | None:
    """Return the cost of `defect` at the most specific of `prices` whose quantity it has, or None."""
    if not prices:
        return None
    is_single_crack = defect.measurement is not None and defect.measurement.pattern == "line"
    quantities = {"each": 1.0, "m2": defect.repair_area_m2, "m": defect.length_m if is_single_crack else None}
    for name in _list_price_names(damage_type, defect.object):
        for expected_severity in severity, None:
            for price in prices:
                if price.name == name and price.severity == expected_severity and (quantity := quantities[price.unit]):
                    return round(quantity * price.price, 2)
    return None


@lru_cache(1024)
def _list_price_names(damage_type: str, object_name: str) -> tuple[str, ...]:
    """Return the names that price a defect, the most specific first. A repair needs no work unless it is named."""
    name = _normalize_name(damage_type)
    if name == "repair":
        return (name,)
    return name, *name.split()[-1:], _normalize_name(object_name), get_surface_type(object_name)


def _normalize_name(text: str) -> str:
    """Return `text` in lower case, with single spaces between its words, and with common plurals in the singular."""
    name = " ".join(re.findall(r"[^\W_]+", text.casefold()))
    return re.sub(r"\b(crack|pothole|repair|roof|road|lawn)(s|ing)$", r"\1", name)


def _read_rows(path: Path) -> list[tuple[str, dict[str, str], bool]]:
    """Return each data row's location, its cells by role, and whether commas separate the columns."""
    text = unicodedata.normalize("NFKC", decode_text(path.read_bytes(), path))
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        columns: dict[str, int] = {}
        header: list[str] = []
        rows = []
        try:
            for cells in ([cell.strip() for cell in row] for row in reader):
                location = f"{path}, line {reader.line_num}"
                if not {"name", "price", "unit"} <= columns.keys():
                    header = cells
                    columns = _find_columns(cells)
                elif any(cells[len(header) :]):
                    raise InputError(
                        f"{location} has more cells than the header: write a price without commas, or quote it",
                        code="prices_row_invalid",
                    )
                elif any(cells) and cells != header and not cells[0].startswith("#"):
                    cells += [""] * len(header)
                    rows.append((location, {role: cells[index] for role, index in columns.items()}, separator == ","))
        except csv.Error:
            continue
        if {"name", "price", "unit"} <= columns.keys():
            return [row for row in rows if row[1]["price"] or row[1]["unit"]]
    raise InputError(
        f"{path} has no header with damage_type, unit and price: save it as CSV, {_EXAMPLE}", code="prices_no_header"
    )


def _find_columns(header: list[str]) -> dict[str, int]:
    names = [_normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[(\[].*", " ", cell)) for cell in header]
    return {
        role: names.index(name)
        for role, candidates in _COLUMN_NAMES.items()
        for name in reversed(candidates)
        if name in names
    }


def _build_price(cells: dict[str, str], amount: float, location: str) -> UnitPrice:
    unit = _UNITS.get(cells["unit"].casefold().removeprefix("per").strip(" /."))
    severity = cells.get("severity", "").casefold().replace("medium", "moderate")
    if not (name := _normalize_name(cells["name"])):
        raise InputError(f"{location} has a price but no damage_type: name one", code="prices_row_invalid")
    if not unit:
        raise InputError(
            f"{location}: unit must be m, m2 or each, got {cells['unit']!r:.40}", code="prices_unit_invalid"
        )
    if severity not in ("", "any", "all", *SEVERITIES):
        raise InputError(
            f"{location}: severity must be low, moderate, high or empty, got {cells['severity']!r:.40}",
            code="prices_severity_invalid",
        )
    level = next((candidate for candidate in SEVERITIES if candidate == severity), None)
    return UnitPrice(name=name, severity=level, unit=unit, price=amount)


def _parse_amount(text: str, location: str, has_decimal_point: bool) -> tuple[float, str]:
    """Return the number in `text`, and the currency symbol or code beside it."""
    compact = re.sub(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]", "", text).removeprefix("+")
    match = re.fullmatch(
        r"([A-Z]{3}|[A-Z]{0,2}[^\w.,(+-]?)([\d.,]*\d(?:[eE][-+]?\d{1,2})?)\.?([A-Z]{3}|[^\w.,%)-]?)", compact
    )
    digits = match[2] if match and "\N{MINUS SIGN}" not in compact else ""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits) and not (has_decimal_point and "." in digits):
        raise InputError(
            f"{location}: price {text!r:.40} could have a decimal mark or a thousands separator: write it as "
            f"{re.sub('[.,]', '', digits)}, or with two decimals",
            code="prices_ambiguous_number",
        )
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", digits):
        digits = digits.replace(grouped[1], "") if grouped[2] or grouped[3] else digits
    try:
        amount = float(digits.replace(",", "."))
    except ValueError:
        amount = _MAX_PRICE
    if not match or amount >= _MAX_PRICE:
        raise InputError(
            f"{location}: price must be a number from 0 to {_MAX_PRICE:g}, got {text!r:.40}",
            code="prices_number_invalid",
        )
    return amount, match[1] or match[3]
