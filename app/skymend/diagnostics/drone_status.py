"""Read a drone's status from its home directory, without contacting the server."""

import json
from contextlib import suppress
from typing import Any

from filelock import FileLock, Timeout

from skymend_client.state.home import DroneHome
from skymend_common.identity.certificates import compute_fingerprint


def read_drone_status(home: DroneHome) -> dict[str, Any]:
    """Return the drone's settings and identity, with the service's last report if the service is running."""
    status = home.settings.model_dump(mode="json", exclude={"format"}) | {
        "fingerprint": compute_fingerprint(home.identity.certificate),
        "model_file": str(home.model_file) if home.model_file.exists() else None,
        "certificate_expires": home.load_certificate("link").not_valid_after_utc.isoformat(),
        "running": False,
        "connected": False,
        "trouble": "",
        "picture_count": None,
    }
    try:
        FileLock(home.directory / "run.lock", timeout=0).acquire().lock.release()
    except Timeout:
        status["running"] = True
        with suppress(FileNotFoundError):
            status |= json.loads((home.directory / "status.json").read_bytes())
    return status
