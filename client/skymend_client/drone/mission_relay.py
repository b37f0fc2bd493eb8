"""Let `skymend mission upload` use the connection of a running service, which may hold the only serial port."""

import logging
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend_client.sources.live.vehicle import VehicleConnection

log = logging.getLogger(__name__)

_FORWARDED_TYPES = {"MISSION_COUNT", "MISSION_ITEM_INT", "MISSION_REQUEST_LIST", "MISSION_REQUEST_INT", "MISSION_ACK"}
"""Nothing that arms a vehicle, or starts a mission, passes the relay."""
_GUIDED_CURRENT_VALUES = (2, 3)
"""ArduPilot executes an item with such a `current` value immediately."""


class MissionRelay:
    """Serves one client at a time on the Unix socket at `path`, which only the owner of the service can open."""

    def __init__(self, path: Path, vehicle: VehicleConnection) -> None:
        self._path = path
        self._vehicle = vehicle
        self._client: socket.socket | None = None
        self._server = socket.socket(socket.AF_UNIX)
        try:
            path.unlink(missing_ok=True)
            self._server.bind(str(path))
            path.chmod(0o600)
        except OSError as error:
            log.warning("%s cannot be created (%s), so `skymend mission upload` needs --mavlink", path, error)
            return
        self._server.listen()
        vehicle.add_listener(self._send_to_client)
        threading.Thread(target=self._serve_clients, name="relay", daemon=True).start()

    def close(self) -> None:
        self._vehicle.remove_listener(self._send_to_client)
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
            self._path.unlink()
        self._server.close()

    def _send_to_client(self, message: Any, time_s: float) -> None:
        if client := self._client:
            with suppress(OSError):
                client.send(message.get_msgbuf(), socket.MSG_DONTWAIT)

    def _serve_clients(self) -> None:
        while True:
            try:
                client, _ = self._server.accept()
            except OSError:
                return
            parser = mavlink.MAVLink(None)
            parser.robust_parsing = True
            self._client = client
            with client, suppress(OSError):
                while data := client.recv(4096):
                    for message in parser.parse_buffer(data) or ():
                        is_guided = getattr(message, "current", 0) in _GUIDED_CURRENT_VALUES
                        if message.get_type() in _FORWARDED_TYPES and not is_guided:
                            self._vehicle.send_frame(bytes(message.get_msgbuf()))
            self._client = None
