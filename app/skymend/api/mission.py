"""Send a mission to an autopilot. `DeviceSelection` is for `Drone.run`."""

from pathlib import Path

from skymend_client.drone.mission_upload import UploadResult, upload_mission_file
from skymend_client.drone.service_files import MISSION_SOCKET_FILE, read_flight_status
from skymend_client.missions.loading import load_mission_file
from skymend_client.sources.live.vehicle import DeviceSelection
from skymend_client.utils.validation import validate_range
from skymend_common.utils.errors import InputError

__all__ = ["DeviceSelection", "UploadResult", "upload_mission"]


def upload_mission(
    mission: Path | str,
    mavlink: str | None = None,
    *,
    home: Path | str | None = None,
    system_id: int | None = None,
    max_distance_m: float = 20.0,
) -> UploadResult:
    """Upload `mission` and its fence by the MAVLink mission protocol, and verify both by reading them back.

    `mission` is a `.plan` or `.waypoints` file, or the output directory of `waypoints`. The vehicle is at the address
    `mavlink`, or else on the connection of the drone service that runs in the directory `home`. `system_id` chooses
    among several. It must be disarmed, and within `max_distance_m` of the mission's home. Nothing is armed or started.
    """
    validate_range("--max-distance", max_distance_m, gt=0)
    mission_file = load_mission_file(Path(mission))
    if not mavlink:
        if not (home and (read_flight_status(Path(home)) or {}).get("autopilot")):
            raise InputError(
                f"no `skymend drone run --mavlink` is running in {home}: give the autopilot's address with --mavlink",
                code="mission_no_connection",
            )
        mavlink = f"unix:{Path(home).absolute() / MISSION_SOCKET_FILE}"
    return upload_mission_file(mission_file, mavlink, system_id, max_distance_m)
