"""Output helpers for all commands: the `--json` option, progress bars, tables and JSON lines."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from skymend_common.utils.progress import ProgressCallback

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False, default=str), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print one line per row without truncation, so that a path can be copied and a pipe can filter it."""
    from rich.cells import cell_len, set_cell_size

    lines = [
        header,
        *(["-" if cell is None else _CONTROL_CHARACTERS.sub(" ", str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["─" * width for width in widths])
    body = ("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
    print(*filter(None, [title]), *body, "", sep="\n")


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar per stage on standard error, or prints one line per stage off a terminal."""
    if not sys.stderr.isatty():
        printed_stages: set[str] = set()

        def print_stage(stage: str, completed_count: int, total_count: int | None) -> None:
            if stage not in printed_stages:
                printed_stages.add(stage)
                print(f"{stage}...", file=sys.stderr, flush=True)

        yield print_stage
        return

    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def update_bar(stage: str, completed_count: int, total_count: int | None) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=total_count)
            bars.update(tasks[stage], completed=completed_count, total=total_count)

        yield update_bar
