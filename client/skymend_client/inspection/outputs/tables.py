"""Write rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from skymend_common.utils.atomic import write_atomic

Row = Mapping[str, str | float | int | None]


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    writer.writerows([_format_cell(row[column]) for column in columns] for row in rows)
    text = buffer.getvalue()
    # Without a byte order mark, Excel decodes non-ASCII text in the system's code page.
    write_atomic(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def round_optional(value: SupportsFloat | None, digits: int) -> float | None:
    return None if value is None else round(float(value), digits)


def _format_cell(value: str | float | None) -> str | float | None:
    """Prefix an apostrophe to a string `value` that a spreadsheet would evaluate as a formula (CSV injection)."""
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
