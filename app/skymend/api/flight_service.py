"""Connect the drone's flight service to `inspect`. `Drone.run` is its public interface."""

import logging
import signal
import threading
from importlib import import_module
from pathlib import Path

from skymend_client.drone.flight_service import FlightConfig, FlightService
from skymend_client.drone.ground_work import GroundWork
from skymend_client.sources.frame import Rig
from skymend_client.sources.live.stream import Live, StreamSource
from skymend_client.sources.live.vehicle import DeviceSelection
from skymend_common.utils.heap import use_single_arena

__all__: list[str] = []
log = logging.getLogger(__name__)


def run_flight_service(
    work: GroundWork,
    camera: str | None,
    live: Live | None,
    rig: Rig | None,
    devices: DeviceSelection | None,
    disk_gb: float,
) -> None:
    use_single_arena()
    config = FlightConfig(camera, live or Live(), rig or Rig(), devices or DeviceSelection(), disk_gb)

    def announce_address(address: str) -> None:
        log.info("live results at %s", address, extra={"fields": {"event": "results_ready", "address": address}})

    def inspect_stream(model_file: Path, source: StreamSource, output_directory: Path) -> None:
        from skymend.api.inspection import inspect

        inspect(model_file, source, output_directory, rig=config.rig, live=config.live, announce=announce_address)

    service = FlightService(config, work, inspect_stream)
    stop_event = threading.Event()
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
    if camera:  # Recording begins without waiting for the inspection's libraries.
        threading.Thread(target=import_module, args=("skymend.api.inspection",), daemon=True).start()
    service.run(stop_event)
