"""The fleet's public object names, as the server last announced them."""

from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from skymend_client.state.home import DroneHome
from skymend_common.utils.atomic import write_atomic

_FILE_NAME = "fleet-objects.json"
_NAMES_ADAPTER = TypeAdapter(list[str])


def read_fleet_objects(home: DroneHome) -> list[str]:
    """Return the names, or an empty list if none are stored. The server announces them on each connection."""
    try:
        return _NAMES_ADAPTER.validate_json((home.directory / _FILE_NAME).read_bytes())
    except (FileNotFoundError, ValidationError):
        return []


def write_fleet_objects(home: DroneHome, names: Sequence[str]) -> None:
    if list(names) != read_fleet_objects(home):
        write_atomic(home.directory / _FILE_NAME, _NAMES_ADAPTER.dump_json(list(names)))
