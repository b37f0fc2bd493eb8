"""The files in a drone's home directory through which other commands reach a running flight service."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

FLIGHT_LOCK_FILE = "flight.lock"
FLIGHT_STATUS_FILE = "flight-status.json"
MISSION_SOCKET_FILE = "mission.sock"


def read_flight_status(home: Path) -> dict[str, Any] | None:
    """Return the state of the flight, the camera and the autopilot, or None if no flight service runs in `home`."""
    if not (home / FLIGHT_LOCK_FILE).exists():
        return None
    try:
        FileLock(home / FLIGHT_LOCK_FILE, timeout=0).acquire().lock.release()
    except Timeout:
        try:
            return json.loads((home / FLIGHT_STATUS_FILE).read_bytes())
        except FileNotFoundError:
            return None
    return None
