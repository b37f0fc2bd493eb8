"""`skymend drone run --camera --mavlink`: record and inspect each flight, and leave the rest to the ground process."""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from skymend_client.drone.disk_budget import DiskBudget
from skymend_client.drone.flight import Flight
from skymend_client.drone.flight_detection import FlightDetector
from skymend_client.drone.ground_process import GroundProcess
from skymend_client.drone.ground_work import GroundWork
from skymend_client.drone.mission_relay import MissionRelay
from skymend_client.drone.service_files import FLIGHT_LOCK_FILE, FLIGHT_STATUS_FILE, MISSION_SOCKET_FILE
from skymend_client.sources.frame import Rig
from skymend_client.sources.live.camera import CameraReceiver, is_live_address
from skymend_client.sources.live.stream import Live, StreamSource
from skymend_client.sources.live.telemetry import PoseHistory
from skymend_client.sources.live.vehicle import DeviceSelection, VehicleConnection
from skymend_client.utils.validation import validate_range
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError, SetupError
from skymend_common.utils.heap import release_free_memory

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1
_RESOURCE_CHECK_INTERVAL_S = 2.0
_RETRY_INTERVAL_S = 10.0
"""After the directory of a flight could not be written."""
_STARTUP_GRACE_S = 3.0
"""The time in which devices may connect before their absence is reported, and before ground work begins."""
_TRIM_THRESHOLD_MB = 500
"""Below this, free memory is kept for the next frames, which then cause no page faults."""
_MIN_PLAUSIBLE_UNIX_S = 1.6e9


@dataclass(frozen=True)
class FlightConfig:
    camera: str | None
    live: Live = field(default_factory=Live)
    rig: Rig = field(default_factory=Rig)
    selection: DeviceSelection = field(default_factory=DeviceSelection)
    disk_gb: float = 20.0

    def __post_init__(self) -> None:
        validate_range("--disk-gb", self.disk_gb, gt=0)
        if self.camera and not is_live_address(self.camera):
            raise InputError(
                f"--camera must be a stream's address, rpicam, camera:N or /dev/videoN, got {self.camera}. "
                "Put a recording in --footage instead",
                code="drone_camera_not_live",
            )


class FlightService:
    """Without `config.live.mavlink`, the whole run is one flight. `inspect_stream` takes a model, source and output."""

    def __init__(
        self, config: FlightConfig, work: GroundWork, inspect_stream: Callable[[Path, StreamSource, Path], object]
    ) -> None:
        self._config = config
        self._work = work = work.model_copy(update={"rig_options": _format_rig_options(config.rig)})
        self._inspect_stream = inspect_stream
        self._camera = CameraReceiver(config.camera) if config.camera else None
        self._vehicle: VehicleConnection | None = None
        self._poses = PoseHistory()
        self._detector = FlightDetector()
        self._ground_process = GroundProcess(work)
        self._disk_budget = DiskBudget(work.flights_directory, config.disk_gb * 1e9)
        self._flight: Flight | None = None
        self._landed_flights: list[Flight] = []
        self._vehicle_epoch_s: float | None = None
        self._start_s = time.monotonic()
        self._next_resource_check_s = 0.0
        self._next_attempt_s = 0.0
        self._device_states: dict[str, bool] = {}
        self._last_status: dict[str, Any] = {}
        self._last_error = ""

    def run(self, stop_event: threading.Event) -> None:
        """Serve until `stop_event` is set. A flight in progress then gets its report."""
        with ExitStack() as stack:
            self._open_devices(stack)
            stack.callback(self._shut_down)
            while not stop_event.wait(_POLL_INTERVAL_S):
                for step in (self._update_flight, self._check_resources, self._report_status):
                    try:
                        step()
                    except OSError as error:  # A full disk must not end the recording or the inspection.
                        if error.strerror != self._last_error:
                            log.error("%s", error)
                        self._last_error = error.strerror or ""

    def _open_devices(self, stack: ExitStack) -> None:
        home = self._work.home
        home.mkdir(0o700, parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(home / FLIGHT_LOCK_FILE, timeout=1))
        except Timeout:
            raise SetupError(
                f"a drone is already running in {home}: stop that one first", code="drone_already_running"
            ) from None
        (home / FLIGHT_STATUS_FILE).unlink(missing_ok=True)
        self._work.flights_directory.mkdir(parents=True, exist_ok=True)
        if address := self._config.live.mavlink:
            vehicle = VehicleConnection(address, self._config.selection, waits_for_device=True)
            self._vehicle = stack.enter_context(closing(vehicle))
            for listener in (self._poses.handle_message, self._detector.handle_message, self._update_clock):
                vehicle.add_listener(listener)
            vehicle.start()
            stack.enter_context(closing(MissionRelay(home / MISSION_SOCKET_FILE, vehicle)))
        if self._camera:
            stack.enter_context(closing(self._camera)).start()

    def _shut_down(self) -> None:
        self._ground_process.stop()
        if self._flight:
            self._end_flight(is_interrupted=self._vehicle is not None)
        for flight in self._landed_flights:
            flight.finish()

    def _update_clock(self, message: Any, time_s: float) -> None:
        if message.get_type() == "SYSTEM_TIME" and message.time_unix_usec / 1e6 > _MIN_PLAUSIBLE_UNIX_S:
            self._vehicle_epoch_s = message.time_unix_usec / 1e6 - time_s

    def _update_flight(self) -> None:
        now_s = time.monotonic()
        is_in_flight = self._detector.is_in_flight(now_s) if self._vehicle else True
        if is_in_flight and not self._flight:
            if now_s > self._next_attempt_s:
                self._next_attempt_s = now_s + _RETRY_INTERVAL_S
                self._begin_flight()
                self._next_attempt_s = 0.0
        elif self._flight and not is_in_flight:
            self._end_flight(is_interrupted=False)
        elif self._flight:
            self._flight.save_progress()
        while self._landed_flights and not self._landed_flights[0].is_inspecting:
            self._landed_flights.pop(0).finish()
        has_vehicle_state = (self._vehicle and self._vehicle.heartbeat) or now_s - self._start_s > _STARTUP_GRACE_S
        if has_vehicle_state and not (is_in_flight or self._landed_flights):
            self._ground_process.ensure_running()

    def _begin_flight(self) -> None:
        config = self._config
        self._ground_process.stop()
        epoch_s = self._vehicle_epoch_s or time.time() - time.monotonic()  # GPS time is right after any boot.
        self._flight = flight = Flight(
            self._work.flights_directory, self._camera, self._vehicle, epoch_s, config.live.delay_s
        )
        log.info("flight started: %s", flight.directory, extra={"fields": {"event": "flight_started"}})
        self._next_resource_check_s = 0.0
        model_file = self._work.model_file
        if self._camera and not model_file.exists():
            flight.add_note(f"{model_file} does not exist yet, so this flight is inspected once it does")
        elif self._camera:
            source = StreamSource(self._camera, config.live, config.rig, self._poses if self._vehicle else None)
            previous_flight = self._landed_flights[-1] if self._landed_flights else None
            flight.start_inspection(source, lambda *args: self._inspect_stream(model_file, *args), previous_flight)

    def _end_flight(self, is_interrupted: bool) -> None:
        assert self._flight
        flight = self._flight
        self._flight = None
        self._landed_flights.append(flight)
        flight.stop_recording(is_interrupted)
        log.info("flight ended: %s", flight.directory, extra={"fields": {"event": "flight_ended"}})

    def _check_resources(self) -> None:
        """Enforce the disk budget and the memory limit. Raspberry Pi OS disables the memory cgroup by default."""
        if time.monotonic() < self._next_resource_check_s:
            return
        self._next_resource_check_s = time.monotonic() + _RESOURCE_CHECK_INTERVAL_S
        limit_mb = self._work.get_memory_limit_mb()
        self._ground_process.enforce_memory_limit(limit_mb)
        flight = self._flight
        if _measure_memory_mb() > _TRIM_THRESHOLD_MB:
            release_free_memory()
        if flight and _measure_memory_mb() > limit_mb:
            flight.abort_inspection(f"it needs more than {limit_mb} MB of memory")
        if not self._disk_budget.free_space(flight.directory if flight else None) and flight and self._camera:
            flight.stop_video()
            flight.add_note(
                f"the video is no longer recorded: the disk or the budget of {self._config.disk_gb:g} GB is full, and "
                "no other video may be deleted. Move flights off the drone, or raise --disk-gb"
            )

    def _report_status(self) -> None:
        """Log each loss and return of a device, and update the file that `skymend drone status` reads."""
        status: dict[str, Any] = {"flight": str(self._flight.directory) if self._flight else None}
        is_starting = time.monotonic() - self._start_s < _STARTUP_GRACE_S
        for name, device in (("camera", self._camera), ("autopilot", self._vehicle)):
            is_connected = bool(device and device.is_connected)
            error = "" if is_connected or not device else device.last_error
            status[name] = device and {"connected": is_connected, "error": error}
            previous_state = self._device_states.get(name)
            if not device or is_connected == previous_state or (previous_state is None and is_starting and error):
                continue
            self._device_states[name] = is_connected
            if is_connected:
                log.info("%s connected", name, extra={"fields": {"event": f"{name}_connected"}})
                continue
            message = f"{name} {'lost' if previous_state else 'not found'} ({error}); reconnecting"
            log.warning("%s", message, extra={"fields": {"event": f"{name}_lost"}})
            if self._flight:
                self._flight.add_note(f"the {name} was disconnected during the flight")
        if status != self._last_status:
            write_atomic(self._work.home / FLIGHT_STATUS_FILE, json.dumps(status))
            self._last_status = status


def _measure_memory_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def _format_rig_options(rig: Rig) -> tuple[str, ...]:
    values = {"--focal-length": rig.focal_35mm, "--pitch": rig.pitch_deg, "--height": rig.height_m}
    options = tuple(f"{option}={value}" for option, value in values.items() if value is not None)
    return (*options, "--fixed-camera") if rig.fixed else options
