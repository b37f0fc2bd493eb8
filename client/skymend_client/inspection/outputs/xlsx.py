"""Encode a summary and tables as an Excel workbook. Text is never read as a formula, a link or a number.

As a script, it reads the arguments of `encode_workbook` as JSON from stdin, and writes the workbook to stdout.
"""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_TEXT_FORMAT = "@"
"""It keeps an id such as 007 or 1-2 as it is when a user edits the cell."""
_MAX_COLUMN_WIDTH = 32


def encode_workbook(
    summary: Sequence[tuple[str, str | float]],
    tables: Mapping[str, Mapping[str, Sequence[Any]]],
    number_formats: Mapping[str, str],
) -> bytes:
    """Return a workbook with a sheet of the labelled values `summary`, and one per table.

    `tables` maps a sheet's name to its columns. None is an empty cell. `number_formats` is by column name.
    """
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("Summary")
        sheet.set_column(0, 0, 14, workbook.add_format({"bold": True, "valign": "top"}))
        sheet.set_column(1, 1, 110, workbook.add_format({"text_wrap": True, "align": "left", "num_format": "#,##0.00"}))
        for row_index, entry in enumerate(summary):
            for column_index, value in enumerate(entry):
                _write_cell(sheet, row_index, column_index, value)
        for name, columns in tables.items():
            _write_table(workbook, name, columns, number_formats)
    return content.getvalue()


def _write_table(
    workbook: Any, name: str, columns: Mapping[str, Sequence[Any]], number_formats: Mapping[str, str]
) -> None:
    sheet = workbook.add_worksheet(name)
    header_format = workbook.add_format({"bold": True, "bg_color": "#e1f0f5", "bottom": 1})
    for column_index, (column, values) in enumerate(columns.items()):
        is_text = any(isinstance(value, str) for value in values)
        number_format = _TEXT_FORMAT if is_text else number_formats.get(column, "General")
        width = min(_MAX_COLUMN_WIDTH, max([len(column) + 2, *(len(str(value)) for value in values[:200])]) + 2)
        sheet.set_column(column_index, column_index, width, workbook.add_format({"num_format": number_format}))
        sheet.write_string(0, column_index, column, header_format)
        for row_index, value in enumerate(values, 1):
            _write_cell(sheet, row_index, column_index, value)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, max(map(len, columns.values())), len(columns) - 1)
    sheet.ignore_errors({"number_stored_as_text": "A1:Z1048576"})
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.repeat_rows(0)


def _write_cell(sheet: Any, row_index: int, column_index: int, value: str | float | None) -> None:
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()
        is_markup = text.startswith("<r>") and text.endswith("</r>")  # XlsxWriter would copy it as rich text XML.
        sheet.write_string(row_index, column_index, f"{text} " if is_markup else text)
    elif isinstance(value, bool):
        sheet.write_boolean(row_index, column_index, value)
    elif value is not None:
        sheet.write_number(row_index, column_index, value)


if __name__ == "__main__":
    sys.stdout.buffer.write(encode_workbook(*json.load(sys.stdin)))
