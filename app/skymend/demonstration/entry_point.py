"""The `demo` function of the public API."""

from pathlib import Path

from skymend.demonstration.pipeline import GENERATED_DATA_NOTICE, OUTPUT_NAMES, DemoResult, run_pipeline
from skymend.demonstration.report import get_next_commands, write_report
from skymend_client.inspection.results.storage import has_review
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

__all__ = ["DemoResult", "demo", "get_next_commands"]

_MARKER_FILE = "GENERATED.txt"
"""Marks a directory as holding generated data, which a later demo may replace."""


def demo(out: Path | str = "skymend-demo", *, progress: ProgressCallback = no_op_progress) -> DemoResult:
    """Run federated training, adaptation, an inspection and mission planning on generated data in the directory `out`.

    The `report` of the result is the path of the page to open.
    """
    out = Path(out)
    if out.is_file():
        raise InputError(f"{out} is a file: --out must be a directory", code="demo_output_is_file")
    if has_review(out / "flight"):
        raise InputError(
            f"{out / 'flight'} holds review work, which the demo would replace: choose another --out",
            code="demo_output_has_review",
        )
    if not (out / _MARKER_FILE).exists() and (
        conflict := next((name for name in OUTPUT_NAMES if (out / name).exists()), None)
    ):
        raise InputError(
            f"{out / conflict} is not from the demo, which would replace it: choose another --out",
            code="demo_output_has_user_files",
        )
    write_atomic(out / _MARKER_FILE, f"Written by `skymend demo`. {GENERATED_DATA_NOTICE}\n")
    result = run_pipeline(out, progress)
    write_report(result)
    return result
