"""The server's training loop: it decides when to attempt a run, and publishes why training waits."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from skymend_common.utils.errors import SetupError, SkymendError
from skymend_server.rounds.status import RunCancelled, ShutdownRequested, TrainingStatus, WaitingError
from skymend_server.state.home import ServerHome
from skymend_server.transport.grid import StreamGrid

log = logging.getLogger(__name__)
_RETRY_INTERVAL_S = 10
_CANCELLED_DELAY_S = 2
_POLL_INTERVAL_S = 0.1


class TrainingLoop:
    """`run_training(requested)` opens or resumes one run."""

    def __init__(
        self, home: ServerHome, grid: StreamGrid, status: TrainingStatus, run_training: Callable[[bool], None]
    ) -> None:
        self._home = home
        self._grid = grid
        self._status = status
        self._run_training = run_training
        self._training_requested = threading.Event()

    def request_training(self) -> None:
        self._training_requested.set()

    def run(self) -> None:
        """Until shutdown, attempt training on request, when the fleet's state changes, and every `check_every_s`."""
        next_check_time = 0.0
        last_fleet_state = object()
        is_cancelled = False
        with suppress(ShutdownRequested):
            while True:
                fleet_state = self._get_fleet_state()
                requested = self._training_requested.is_set()
                if requested or is_cancelled or time.monotonic() >= next_check_time or fleet_state != last_fleet_state:
                    self._training_requested.clear()
                    last_fleet_state = fleet_state
                    delay_s = self._attempt_training(requested, is_cancelled)
                    is_cancelled = False
                    next_check_time = time.monotonic() + delay_s
                try:
                    self._status.sleep_unless_stopped(_POLL_INTERVAL_S)
                except RunCancelled:  # A stalled run stays open between attempts.
                    is_cancelled = True

    def _get_fleet_state(self) -> object:
        """Return a value that changes whenever the outcome of an attempt may change."""
        home = self._home
        members = home.members
        batch_states = [batch.state for batch in home.batches.list_batches()]
        statuses = {stream.node_id: (stream.status, stream.is_overdue) for stream in self._grid.list_streams()}
        return statuses, members.get_active_fingerprints(), members.get_expected_names(), batch_states, home.settings

    def _attempt_training(self, requested: bool, is_cancelled: bool) -> float:
        """Train if possible, publish the outcome in `status`, and return the seconds until the next attempt."""
        home = self._home
        status = self._status
        settings = home.settings
        try:
            if is_cancelled:
                home.runs.abandon_run(is_cancelled=True)
            last_version = home.registry.get_next_version()
            try:
                self._run_training(requested)
            finally:
                if home.registry.get_next_version() != last_version and self._training_requested.is_set():
                    requested = True  # The run also satisfies a request made during it.
                    self._training_requested.clear()
            status.set_state("waiting", "the drones are being asked for new images", "wait a moment")
            return 0
        except RunCancelled:
            with suppress(SetupError):  # The next attempt reports a full disk.
                home.runs.abandon_run(is_cancelled=True)
            status.set_state("waiting", "the operator ended the run", "run `skymend server train`")
            return _CANCELLED_DELAY_S
        except WaitingError as error:
            status.set_state("waiting", error.reason, error.hint, error.awaited_names)
            return min(error.retry_s, settings.check_every_s)
        except (SetupError, OSError) as error:
            self._report_failure(str(error), "the run then resumes automatically")
            return min(_RETRY_INTERVAL_S, settings.check_every_s)
        except SkymendError as error:
            self._report_failure(str(error), "fix that, then run `skymend server train`")
        except Exception as error:
            log.exception("training failed")
            home.runs.abandon_run()
            self._report_failure(f"training failed: {error!r}", "report it, with the server's log")
        finally:
            status.handled_request_count += requested
        return settings.check_every_s

    def _report_failure(self, reason: str, hint: str) -> None:
        if reason != self._status.reason:
            log.error(reason)
        self._status.set_state("failed", reason, hint)
