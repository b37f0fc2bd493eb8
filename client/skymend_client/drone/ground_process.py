"""Run a drone's ground work in a child process, which is killed for each flight to free its CPU time and memory."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from skymend_client.drone.ground_work import GroundWork
from skymend_client.state.home import DroneHome
from skymend_common.utils.errors import SkymendError
from skymend_common.utils.service_log import configure_json_logging

log = logging.getLogger("skymend_client.drone.ground_process")  # `__name__` is "__main__" in the child.

_RESTART_DELAY_S = 30.0
_JOB_INTERVAL_S = 2.0


class GroundProcess:
    def __init__(self, work: GroundWork) -> None:
        self._work = work
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start_s = 0.0

    def ensure_running(self) -> None:
        if self._process and (exit_status := self._process.poll()) is not None:
            log.warning("the ground process ended with status %d, and restarts in %g s", exit_status, _RESTART_DELAY_S)
            self.stop()
            self._next_start_s = time.monotonic() + _RESTART_DELAY_S
        if not self._process and time.monotonic() > self._next_start_s:
            command = [sys.executable, "-m", log.name, self._work.model_dump_json()]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def stop(self) -> None:
        """Kill the process and its jobs. Their files are written atomically, and they resume from them."""
        self._next_start_s = 0.0
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def enforce_memory_limit(self, limit_mb: int) -> None:
        """Kill the largest of the ground work's processes if together they exceed `limit_mb`."""
        if not self._process:
            return
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            sizes = {process: process.memory_info().rss for process in (root, *root.children(recursive=True))}
            if sum(sizes.values()) > limit_mb * 1e6:
                log.warning("ground work exceeded %d MB of memory, and was stopped: raise --memory-mb", limit_mb)
                max(sizes, key=sizes.__getitem__).kill()


def run_ground_work(work: GroundWork, stops_after_leaving: bool) -> None:
    """Run the jobs of `work` at low priority, and train with the fleet whenever the drone is a member of one."""
    from skymend_client.drone.background_jobs import BackgroundJobs
    from skymend_client.drone.service import DroneService, lower_priority

    lower_priority()
    home = DroneHome(work.home)
    last_error = ""
    with BackgroundJobs(work) as jobs:
        while True:
            if home.settings_file.exists():
                if work.labelled_directories and not home.settings.pictures:
                    home.update_settings(pictures=list(work.labelled_directories))
                DroneService(DroneHome(work.home)).run(jobs.run_pending)
                if stops_after_leaving:
                    return
            try:
                jobs.run_pending()
            except (SkymendError, OSError) as error:
                if str(error) != last_error:
                    log.warning("%s", error)
                last_error = str(error)
            time.sleep(_JOB_INTERVAL_S)


def _kill_group_after_parent_exits() -> None:
    """Standard input ends when the service does, even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    configure_json_logging()
    threading.Thread(target=_kill_group_after_parent_exits, daemon=True).start()
    try:
        run_ground_work(GroundWork.model_validate_json(sys.argv[1]), stops_after_leaving=False)
    except SkymendError as setup_error:
        log.error("%s", setup_error)
        sys.exit(setup_error.exit_code)
