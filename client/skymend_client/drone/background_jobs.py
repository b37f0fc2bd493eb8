"""Offline work of a running drone: finishing recorded flights, inspecting new footage, and planning a mission."""

import hashlib
import itertools
import logging
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from skymend_client.drone.flight_store import INSPECTION_DIRECTORY, TELEMETRY_FILE, FlightRecord, load_flights
from skymend_client.drone.footage import Footage, find_video_logs, link_photos, list_files, list_footage
from skymend_client.drone.ground_work import GroundWork
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)

_Arguments = Sequence[str | Path]
_MIN_ROUTE_RANGE_M = 10.0
_SAME_SITE_M = 100.0
_MAX_PLANNED_FLIGHTS = 20


class BackgroundJobs:
    """Runs each job as a command in a child process, so that its memory is released when it ends."""

    def __init__(self, work: GroundWork) -> None:
        self._work = work
        self._last_signatures: dict[Path, str] = {}
        self._failed_attempts: dict[Path, tuple[str, int]] = {}
        self._process: subprocess.Popen[str] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_stopped = True
        if self._process:
            self._process.terminate()

    def run_pending(self) -> None:
        work = self._work
        with self._lock:
            flights = load_flights(work.flights_directory) if work.records_flights else {}
            logs = list_files(work.log_directory, work.output_directory) if work.log_directory else []
            for directory, record in flights.items():
                if record.ended is None:
                    self._recover_flight(directory, record)
            self._plan_mission(_select_route_logs(flights), logs)
            if not work.model_file.exists():
                return
            for directory, record in flights.items():
                if record.videos and not record.inspected:
                    self._inspect_recording(directory, record)
            if work.footage_directory:
                for footage in list_footage(work.footage_directory, work.output_directory):
                    self._inspect_footage(footage, logs)

    def _recover_flight(self, directory: Path, record: FlightRecord) -> None:
        """Write the report of a flight during which the service was killed, from its last checkpoint."""
        inspection_directory = directory / INSPECTION_DIRECTORY
        if (inspection_directory / "inspection.json").exists():
            record.inspected = not self._run_command(["report", inspection_directory])
        last_write_s = max(path.stat().st_mtime for path in directory.iterdir() if path.is_file())
        record.ended = max(record.started, datetime.fromtimestamp(last_write_s, UTC))
        record.interrupted = True
        record.save(directory)
        log.info("recovered the interrupted flight %s", directory)

    def _plan_mission(self, recorded_logs: list[Path], other_logs: list[Path]) -> None:
        """Plan from all logs. If they have no common route, plan from the recorded ones, and then from the latest."""
        output_path = self._work.output_directory / "mission"
        options = [word for path in self._work.no_fly_files for word in ("--no-fly", str(path))]
        log_sets = dict.fromkeys(map(tuple, (other_logs + recorded_logs, recorded_logs, recorded_logs[-1:])))
        commands: list[_Arguments] = [["waypoints", *logs, *options, "--out", output_path] for logs in log_sets if logs]
        if commands:
            self._run_job(output_path, [*other_logs, *recorded_logs, *self._work.no_fly_files], lambda: commands)

    def _inspect_recording(self, directory: Path, record: FlightRecord) -> None:
        """Inspect the videos of a flight that had no model, or whose live inspection failed."""
        log_path = directory / TELEMETRY_FILE
        outcomes = []
        for video in record.videos:

            def build_commands(path: Path = directory / video.name, start_s: float = video.start_s) -> list[_Arguments]:
                options = [*self._work.rig_options, *_build_log_options(log_path, start_s)]
                return [self._build_inspect_command(path, directory / INSPECTION_DIRECTORY, options)]

            if (path := directory / video.name).exists():
                outcomes.append(self._run_job(path, [path], build_commands))
        if all(outcomes):
            record.inspected = True
            record.save(directory)

    def _inspect_footage(self, footage: Footage, logs: list[Path]) -> None:
        output_path = self._work.output_directory / "inspections" / footage.name
        source = footage.source or self._work.output_directory / footage.name
        video_logs = find_video_logs(source, logs) if footage.is_video else []

        def build_commands() -> list[_Arguments]:
            if not footage.source:
                link_photos(footage.files, source)
            option_sets = [*(["--log", str(path)] for path in video_logs), []]
            return [self._build_inspect_command(source, output_path, options) for options in option_sets]

        self._run_job(output_path, footage.files + video_logs, build_commands)

    def _build_inspect_command(self, source: Path, output_path: Path, options: _Arguments) -> _Arguments:
        """The output is the first of `output_path`, `output_path`-2 and so on that holds no other footage's result."""
        from skymend_client.inspection.replacement import holds_other_footage, identify_footage

        digests = identify_footage(source)
        numbered_paths = (output_path.with_name(f"{output_path.name}-{number}") for number in itertools.count(2))
        for path in itertools.chain([output_path], numbered_paths):
            try:
                if not holds_other_footage(path, source, digests):
                    break
            except InputError:  # It holds an unreadable inspection.
                continue
        threads = str(self._work.get_thread_count())
        return ["inspect", self._work.model_file, source, *options, "--threads", threads, "--out", path]

    def _run_job(
        self, job_path: Path, input_paths: list[Path], build_commands: Callable[[], Sequence[_Arguments]]
    ) -> bool:
        """Try the commands until one succeeds, once for `input_paths`, when they are unchanged since the previous call.

        Return whether the job is done. A hidden file beside `job_path` records that.
        """
        metadata = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in input_paths]
        signature = hashlib.sha256(repr(metadata).encode()).hexdigest()
        marker_path = job_path.with_name(f".{job_path.name}.done")
        if marker_path.exists() and marker_path.read_text() == signature:
            return True
        is_stable = self._last_signatures.get(job_path) == signature
        self._last_signatures[job_path] = signature
        model_file = self._work.model_file
        attempt = signature, model_file.stat().st_mtime_ns if model_file.exists() else 0
        if not is_stable or self._failed_attempts.get(job_path) == attempt:
            return False
        for arguments in build_commands():
            if not self._run_command(arguments):
                write_atomic(marker_path, signature)
                log.info("wrote %s", arguments[-1])
                return True
        self._failed_attempts[job_path] = attempt
        return False

    def _run_command(self, arguments: _Arguments) -> int:
        """Run `skymend ARGUMENTS`, and return its exit status. A command that was interrupted has failed."""
        if self._is_stopped:
            return 1
        command = [sys.executable, "-m", "skymend", *map(str, arguments)]
        self._process = process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        error_line = process.communicate()[1].strip().rpartition("\n")[2]
        if process.returncode and not self._is_stopped:
            log.warning("%s failed for %s: %s", arguments[0], Path(arguments[-1]).name, error_line)
        return process.returncode or int(self._is_stopped)


def _select_route_logs(flights: dict[Path, FlightRecord]) -> list[Path]:
    """Return the telemetry logs of the latest flights at the site of the last one, from the oldest."""
    take_offs = {
        path: record.take_off
        for directory, record in flights.items()
        if record.take_off and record.range_m > _MIN_ROUTE_RANGE_M and (path := directory / TELEMETRY_FILE).exists()
    }
    site = next(reversed(take_offs.values()), (0.0, 0.0))
    paths = [path for path, take_off in take_offs.items() if compute_distance_m(*site, *take_off) < _SAME_SITE_M]
    return paths[-_MAX_PLANNED_FLIGHTS:]


def _build_log_options(log_path: Path, video_start_s: float) -> list[str]:
    """Return the options that align the telemetry log at `log_path`, if it has positions. `--offset` is from a fix."""
    from skymend_client.flight_logs.reading import read_log

    try:
        time_s = read_log(log_path).time_s
    except InputError:
        return []
    assert time_s is not None
    return ["--log", str(log_path), f"--offset={video_start_s - time_s[0]:.3f}"]
