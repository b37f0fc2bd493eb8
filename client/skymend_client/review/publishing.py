"""Regenerate the report and the exports of an inspection as it is reviewed."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from skymend_client.inspection.results.record import Inspection
from skymend_client.inspection.results.storage import REVIEW_LOG_FILE, has_review
from skymend_common.utils.errors import SkymendError

_CHECKED_FILES = "report.html", "defects.csv", "defects.geojson"
_DEBOUNCE_S = 1.0
_DEBOUNCE_PER_DEFECT_S = 0.0004

log = logging.getLogger(__name__)


class ReportPublisher:
    """Writes the outputs of `get_inspection()` to `directory`. Writes are debounced: a large report takes seconds."""

    def __init__(self, directory: Path, get_inspection: Callable[[], Inspection]) -> None:
        self.last_error: str | None = None
        self._directory = directory
        self._get_inspection = get_inspection
        self._version = 0
        self._written_version = 0
        self._write_lock = threading.Lock()
        self._timer: threading.Timer | None = None

    @property
    def is_stale(self) -> bool:
        return self._written_version < self._version

    def schedule_if_stale(self) -> None:
        """Schedule a write if an export is missing or older than the review log, as after a killed review."""
        if has_review(self._directory):
            log_mtime_ns = (self._directory / REVIEW_LOG_FILE).stat().st_mtime_ns
            paths = [self._directory / name for name in _CHECKED_FILES]
            if any(not path.exists() or path.stat().st_mtime_ns <= log_mtime_ns for path in paths):
                self.schedule_write(0)

    def schedule_write(self, defect_count: int) -> None:
        """Mark the outputs stale and restart the timer, whose delay grows with `defect_count`."""
        self._version += 1
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_DEBOUNCE_S + _DEBOUNCE_PER_DEFECT_S * defect_count, self.flush_outputs)
        self._timer.daemon = True
        self._timer.start()

    def flush_outputs(self) -> None:
        """Write the outputs now if they are stale."""
        with self._write_lock:
            if self.is_stale:
                from skymend_client.inspection.outputs.publish import write_outputs

                version = self._version
                try:
                    write_outputs(self._directory, self._get_inspection())
                    self._written_version = version
                    self.last_error = None
                except (SkymendError, OSError) as error:
                    self.last_error = f"The review is saved, but its report is not: {error}"
                    log.warning("%s", self.last_error)
