"""The owner's pause, which interrupts both replies and long computations."""

from skymend_client.state.home import DroneSettings
from skymend_common.utils.errors import FleetError


class PausedError(FleetError):
    """The owner has paused the drone."""


def check_not_paused(settings: DroneSettings) -> None:
    if settings.paused:
        raise PausedError("its owner has paused it", code="drone_paused")
