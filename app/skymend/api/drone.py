"""Enrol a companion computer in a fleet, and run the drone service on it."""

import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skymend.diagnostics.drone_status import read_drone_status
from skymend_client.drone.service_files import read_flight_status
from skymend_client.state.home import DroneHome, DroneSettings
from skymend_common.identity.membership import parse_roster
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.service_log import configure_json_logging
from skymend_common.utils.text_files import read_small_text

if TYPE_CHECKING:
    from skymend_client.sources.frame import Rig
    from skymend_client.sources.live.stream import Live
    from skymend_client.sources.live.vehicle import DeviceSelection

_MAX_FILE_NAME_LENGTH = 255
"""Every invitation is longer than this, which distinguishes its text from a path."""


class Drone:
    """The drone whose key, settings and models are in the directory `home`."""

    def __init__(self, home: str | Path) -> None:
        self._home = DroneHome(Path(home))

    def join(self, invitation: str | Path, address: str | None = None) -> DroneSettings:
        """Enrol in a fleet with `invitation`, which is the text from the operator or a file that holds it.

        `address` overrides the server's HOST:PORT in the invitation.
        """
        from skymend_client.drone.enrolment import join_fleet

        text = str(invitation)
        if isinstance(invitation, Path) or (len(text) < _MAX_FILE_NAME_LENGTH and Path(text).exists()):
            text = read_small_text(Path(text))
        elif len(text) < _MAX_FILE_NAME_LENGTH:
            raise InputError(
                f"the invitation is not a file, and is too short for an invitation at {len(text)} characters: "
                "give the output of `skymend server enrol`",
                code="invitation_too_short",
            )
        return join_fleet(self._home, text, address)

    def configure(self, pictures: Sequence[Path] | None = None, **changes: Any) -> DroneSettings:
        """Set the labelled directories `pictures` and the settings in `changes`, and return all settings.

        A value of None leaves its setting unchanged. A running drone applies the changes immediately.
        """
        for directory in pictures or ():
            if not Path(directory).is_dir():
                raise InputError(
                    f"{directory} is not a directory: give a labelled directory, which may still be empty",
                    code="drone_data_not_directory",
                )
        changes["pictures"] = [Path(directory).resolve() for directory in pictures] if pictures else None
        if isinstance(roster := changes.get("roster"), str):
            changes["roster"] = parse_roster(roster)
        changes = {name: value for name, value in changes.items() if value is not None}
        return self._home.update_settings(**changes) if changes else self._home.settings

    def run(
        self,
        footage: Path | None = None,
        logs: Path | None = None,
        out: Path | None = None,
        *,
        pictures: Sequence[Path] = (),
        camera: str | None = None,
        live: "Live | None" = None,
        rig: "Rig | None" = None,
        devices: "DeviceSelection | None" = None,
        model: Path | None = None,
        no_fly: Sequence[Path] = (),
        disk_gb: float = 20.0,
        threads: int | None = None,
        memory_mb: int | None = None,
    ) -> None:
        """Run the drone service until SIGTERM or Ctrl-C, logging JSON lines. It needs no fleet and no connection.

        Results go under `out`, by default `HOME/results`.

        - With `camera` or `live.mavlink`, it records and inspects each flight, within `disk_gb` of disk. `rig`
          describes the camera, and `devices` chooses among several vehicles, gimbals or cameras.
        - It inspects each flight in `footage`, with `model` or else the fleet's.
        - It plans a mission from `logs` and the recorded flights, outside the zones in the files `no_fly`.
        - In a fleet, it trains on `pictures` between flights. They, `threads` and `memory_mb` are saved as settings.
        """
        from skymend_client.drone.ground_process import run_ground_work
        from skymend_client.drone.ground_work import GroundWork

        records_flights = bool(camera or (live and live.mavlink))
        is_enrolled = self._home.settings_file.exists()
        if is_enrolled or not (records_flights or logs or model):
            saved_pictures = self.configure(pictures, threads=threads, memory_mb=memory_mb).pictures
        else:
            saved_pictures = []
        if not (saved_pictures or footage or logs or records_flights):
            raise InputError(
                "the drone has no labelled directory, --camera, --mavlink, --footage or --logs: give one, as in "
                "`skymend drone run DATA`",
                code="drone_no_work",
            )
        work = GroundWork(
            home=self._home.directory.absolute(),
            output_directory=Path(out or self._home.directory / "results").resolve(),
            footage_directory=footage and Path(footage).resolve(),
            log_directory=logs and Path(logs).resolve(),
            no_fly_files=tuple(Path(path).absolute() for path in no_fly),
            own_model_file=model and Path(model).absolute(),
            labelled_directories=tuple(Path(path).resolve() for path in pictures),
            threads=threads,
            memory_mb=memory_mb,
            records_flights=records_flights,
        )
        work.check_inputs()
        configure_json_logging()
        if records_flights:
            from skymend.api.flight_service import run_flight_service

            run_flight_service(work, camera, live, rig, devices, disk_gb)
            return
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            run_ground_work(work, stops_after_leaving=is_enrolled)

    def ping(self) -> None:
        """Raise a `FleetError` unless the server responds and accepts this drone as a member."""
        from skymend_client.drone.enrolment import ping_server

        ping_server(self._home)

    def leave(self) -> str:
        """Leave the fleet and destroy the drone's key. Return why the server could not be notified, or `""`."""
        from skymend_client.drone.enrolment import leave_fleet

        try:
            leave_fleet(self._home)
        except FleetError as error:
            return str(error)
        return ""

    def status(self) -> dict[str, Any]:
        """Return the drone's settings, fingerprint, model and connection state as JSON values.

        While the service records flights, `vehicle` holds the current flight and the state of the camera and the
        autopilot. A drone without a fleet has only that and `running`.
        """
        if not (flight_status := read_flight_status(self._home.directory)):
            return read_drone_status(self._home)
        fleet_status = read_drone_status(self._home) if self._home.settings_file.exists() else {}
        return fleet_status | {"running": True, "vehicle": flight_status}

    def sent(self, every_message: bool = False) -> list[dict[str, Any]]:
        """Return a summary of what the drone has sent, or with `every_message` one row per message.

        The record stays readable after the drone has left the fleet.
        """
        if not (self._home.directory / "ledger.sqlite").exists():
            raise InputError(
                f"{self._home.directory} holds no record of sent messages: give the drone's directory with --home",
                code="drone_no_ledger",
            )
        return self._home.ledger.list_messages() if every_message else self._home.ledger.summarize_messages()
