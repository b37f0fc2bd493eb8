"""`skymend drone run`: separate threads for the connection, feature extraction, status reports and background jobs."""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from filelock import FileLock, Timeout

from skymend_client.drone.connection import ServerConnection
from skymend_client.drone.enrolment import renew_certificate_if_due
from skymend_client.drone.object_names import ObjectNameReport, check_object_names
from skymend_client.federation.app import make_client_app
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.federation.responder import Responder
from skymend_client.state.fleet_objects import read_fleet_objects
from skymend_client.state.home import DroneHome
from skymend_common.stubs.link_pb2 import ClientStatus
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import SetupError, SkymendError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)
_JOB_INTERVAL_S = 2
_STATUS_INTERVAL_S = 0.5
_RENEWAL_INTERVAL_S = 600
_IDLE_TO_CPU_TIME_RATIO = 20
_MAX_THROTTLE_S = 30


class DroneService:
    def __init__(self, home: DroneHome, progress: ProgressCallback = no_op_progress) -> None:
        self._home = home
        self._dataset = LocalDataset(home, progress)
        responder = Responder(home, self._dataset)
        self._connection = ServerConnection(home, make_client_app(lambda context: responder), self._get_status)
        self._stop_event = threading.Event()
        self._last_report: dict[str, object] = {}
        self._checked_inputs: tuple[object, list[str]] = (None, [])
        self._name_report = ObjectNameReport()

    def run(self, *jobs: Callable[[], object]) -> None:
        """Serve until `stop`, or until the owner leaves the fleet. Each of `jobs` is called every few seconds."""
        try:
            lock = FileLock(self._home.directory / "run.lock", timeout=1).acquire()
        except Timeout:
            raise SetupError(
                f"a drone is already running in {self._home.directory}: stop that one first",
                code="drone_already_running",
            ) from None
        with lock:
            self._dataset.on_prepared = self._connection.send_status
            threading.Thread(target=self._connection.run, daemon=True).start()
            for job in (self._dataset.refresh_features, *jobs):
                self._start_periodic_job(job, _JOB_INTERVAL_S)
            self._start_periodic_job(self._renew_certificate, _RENEWAL_INTERVAL_S)
            self._start_periodic_job(self._report_status, _STATUS_INTERVAL_S)
            try:
                while not self._stop_event.wait(0.5) and self._home.settings_file.exists():
                    pass
            finally:
                self.stop()

    def stop(self) -> None:
        self._stop_event.set()
        self._connection.stop()

    def _renew_certificate(self) -> None:
        if self._connection.is_connected:
            renew_certificate_if_due(self._home)

    def _get_status(self) -> ClientStatus:
        settings = self._home.settings
        last_error = self._dataset.last_error
        name_report = self._check_object_names()
        has_work = name_report.has_enough_usable_images or self._home.ledger.batches.list_batches()
        state = "paused" if settings.paused else "resting" if last_error or not has_work else "ready"
        return ClientStatus(
            state=state,
            detail=last_error or name_report.server_detail,
            model_version=settings.model,
            dataset_tag=self._dataset.dataset_tag,
        )

    def _check_object_names(self) -> ObjectNameReport:
        """Return the report for the latest scan and the fleet's current objects, and log its warning once."""
        inputs = self._dataset.examples, read_fleet_objects(self._home)
        if inputs[0] is not self._checked_inputs[0] or inputs[1] != self._checked_inputs[1]:
            report = check_object_names(inputs[0].values(), inputs[1])
            if report.owner_warning and report != self._name_report:
                log.warning("%s", report.owner_warning)
            self._checked_inputs = inputs
            self._name_report = report
        return self._name_report

    def _report_status(self) -> None:
        """Update the server, and the file that `skymend drone status` reads."""
        self._connection.send_status()
        report = {
            "connected": self._connection.is_connected,
            "trouble": self._connection.last_error or self._dataset.last_error or self._name_report.owner_warning,
            "picture_count": len(self._dataset.examples),
        }
        if report != self._last_report:
            write_atomic(self._home.directory / "status.json", json.dumps(report))
            self._last_report = report

    def _start_periodic_job(self, job: Callable[[], object], interval_s: float) -> None:
        """Call `job` in its own thread every `interval_s`, or less often if it is slow. Log a repeated error once."""

        def run_loop() -> None:
            last_error = ""
            while not self._stop_event.is_set():
                start_cpu_s = time.thread_time()
                try:
                    job()
                    last_error = ""
                except Exception as error:  # If the thread ended, the drone would appear healthy without doing the job.
                    if str(error) != last_error and not self._stop_event.is_set():
                        log.warning("%s", error, exc_info=not isinstance(error, SkymendError | OSError))
                    last_error = str(error)
                throttle_s = min(_IDLE_TO_CPU_TIME_RATIO * (time.thread_time() - start_cpu_s), _MAX_THROTTLE_S)
                self._stop_event.wait(max(interval_s, throttle_s))

        threading.Thread(target=run_loop, daemon=True).start()


def lower_priority() -> None:
    """Yield the CPU to flight software. Call this before starting threads, which inherit the priority."""
    process = psutil.Process()
    with suppress(psutil.AccessDenied):
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS if psutil.WINDOWS else max(10, process.nice()))
