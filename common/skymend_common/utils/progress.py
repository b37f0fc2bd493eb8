"""The progress callback of long-running operations. Library code calls it, and the commands display it."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int | None], None]
"""Called with the stage's name, the number of completed steps, and the total number of steps or None if unknown."""


def no_op_progress(stage: str, completed: int, total: int | None) -> None:
    """Discard a progress report."""
