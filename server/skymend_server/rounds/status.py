"""The state of training that the operator sees, and the event that stops it."""

import math
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from skymend_common.utils.errors import FleetError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

_CANCEL_POLL_INTERVAL_S = 0.1


class ShutdownRequested(BaseException):
    """The server is shutting down. The run stays in the journal."""


class RunCancelled(BaseException):
    """The operator has ended the run."""


class WaitingError(FleetError):
    """Training cannot continue yet, for `reason`. `hint` says what the operator can do.

    `awaited_names` are the drones that it waits for. After `retry_s`, it may continue without any other change.
    """

    def __init__(
        self, reason: str, hint: str, *, code: str, awaited_names: Iterable[str] = (), retry_s: float = math.inf
    ) -> None:
        super().__init__(f"{reason}: {hint}", code=code)
        self.reason = reason
        self.hint = hint
        self.awaited_names = sorted(awaited_names)
        self.retry_s = retry_s


@dataclass
class TrainingStatus:
    on_progress: ProgressCallback = no_op_progress
    stop_event: threading.Event = field(default_factory=threading.Event)
    cancel_event: threading.Event = field(default_factory=threading.Event)
    start_time: float = field(default_factory=time.time)
    """When the server started, in seconds since the epoch."""
    state: str = "waiting"
    reason: str = "the server is starting"
    hint: str = ""
    run_id: str = ""
    is_running: bool = False
    """Whether the run `run_id` is in progress, so that a sealing beside it does not report its own progress."""
    stage: str = ""
    completed_count: int = 0
    total_count: int = 0
    round_number: int = 0
    step: str = ""
    phase: str = ""
    cohort: list[str] = field(default_factory=list)
    awaited_names: list[str] = field(default_factory=list)
    """The drones whose reply or connection training waits for."""
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    """Why each of these drones rejected the current or the last attempt."""
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The scalar metrics of each FedAvg step, such as its loss, with one value per round."""
    handled_request_count: int = 0
    """The training requests that have been handled, whatever their outcome."""
    completed_aggregation_count: int = 0
    aborted_attempt_count: int = 0

    def report_progress(self, stage: str, completed_count: int, total_count: int | None) -> None:
        self.stage = stage
        self.completed_count = completed_count
        self.total_count = total_count or 0
        self.on_progress(stage, completed_count, total_count)

    def begin_run(self, run_id: str) -> None:
        self.run_id = run_id
        self.is_running = True
        self.round_number = 0
        self.step = ""
        self.curves = {}
        self.stage = "Fitting the sealed totals"
        self.completed_count = 0
        self.total_count = 0
        self.set_state("training")

    def append_metrics(self, step: str, metrics: Mapping[str, float]) -> None:
        """Append one round's `metrics` to the curves of `step`. Copy on write, since other threads read them."""
        curves = self.curves.get(step, {})
        extended = {name: [*curves.get(name, []), value] for name, value in metrics.items()}
        self.curves = self.curves | {step: curves | extended}

    def set_state(self, state: str, reason: str = "", hint: str = "", awaited_names: Iterable[str] = ()) -> None:
        self.awaited_names = sorted(awaited_names)
        self.state = state
        self.reason = reason
        self.hint = hint

    def cancel_run(self) -> None:
        """Make the training thread's next wait raise `RunCancelled`."""
        self.cancel_event.set()

    def sleep_unless_stopped(self, duration_s: float) -> None:
        """Sleep for `duration_s`. Raise `ShutdownRequested` on `stop_event`, and `RunCancelled` on `cancel_event`."""
        deadline = time.monotonic() + duration_s
        while not self.stop_event.wait(min(max(0, deadline - time.monotonic()), _CANCEL_POLL_INTERVAL_S)):
            if self.cancel_event.is_set():
                self.cancel_event.clear()
                raise RunCancelled
            if time.monotonic() >= deadline:
                return
        raise ShutdownRequested
