"""Background jobs, with a progress state that the page polls."""

import logging
import threading
from collections.abc import Callable

from skymend_common.utils.errors import SkymendError
from skymend_common.utils.progress import ProgressCallback

log = logging.getLogger(__name__)


class _JobCancelled(Exception):
    """Raised inside a cancelled job at its next progress report."""


class BackgroundJob:
    """Runs one task at a time in a thread. `stage` is None while it is idle."""

    def __init__(self) -> None:
        self.stage: str | None = None
        self.completed_count = 0
        self.total_count: int | None = None
        self.last_error: str | None = None
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._thread: threading.Thread | None = None

    def start_task(self, stage: str, task: Callable[[ProgressCallback], object]) -> None:
        """Run `task` with the initial `stage`, unless a task is still running or the job was cancelled."""
        with self._lock:
            if self.stage is None and not self._is_cancelled:
                self.stage = stage
                self.completed_count = 0
                self.total_count = None
                self.last_error = None
                self._thread = threading.Thread(target=self._run_task, args=(task,), daemon=True)
                self._thread.start()

    def cancel_and_join(self) -> None:
        """Cancel the task at its next progress report, and wait for its thread."""
        with self._lock:
            self._is_cancelled = True
        if self._thread:
            self._thread.join()

    def _run_task(self, task: Callable[[ProgressCallback], object]) -> None:
        try:
            task(self._report_progress)
        except _JobCancelled:
            pass
        except (SkymendError, OSError) as error:
            self.last_error = str(error)
            log.warning("%s", error)
        except Exception:
            self.last_error = "Skymend failed unexpectedly: see its terminal. Your labels are safe."
            raise
        finally:
            self.stage = None

    def _report_progress(self, stage: str, completed_count: int, total_count: int | None) -> None:
        if self._is_cancelled:
            raise _JobCancelled
        self.stage = stage
        self.completed_count = completed_count
        self.total_count = total_count
