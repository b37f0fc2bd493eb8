"""The directories of recorded flights, each described by its `flight.json`."""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from skymend_common.utils.atomic import write_atomic

RECORD_FILE = "flight.json"
TELEMETRY_FILE = "telemetry.tlog"
INSPECTION_DIRECTORY = "inspection"
_DIRECTORY_PATTERN = re.compile(r"(\d{4,})-.*")


class VideoEntry(BaseModel):
    name: str
    start_s: float
    """The time of its first frame after the first message of the telemetry log."""


class FlightRecord(BaseModel):
    """The contents of `flight.json`. The field names are the stored keys."""

    format: Literal[1] = 1
    started: datetime
    ended: datetime | None = None
    """None during the flight, and after a kill until the service has recovered it."""
    interrupted: bool = False
    """Whether the service stopped before the landing."""
    inspected: bool = False
    take_off: tuple[float, float] | None = None
    """Latitude and longitude."""
    range_m: float = 0.0
    """The maximum distance from `take_off`."""
    videos: list[VideoEntry] = []
    frames_recorded: int = 0
    notes: list[str] = []

    def save(self, directory: Path) -> None:
        write_atomic(directory / RECORD_FILE, self.model_dump_json(indent=2) + "\n")


def create_flight_directory(root: Path, start_time: datetime) -> Path:
    """The name begins with a sequence number, since a computer without a battery may boot with a wrong clock."""
    number = max(map(_get_sequence_number, list_flight_directories(root)), default=0) + 1
    directory = root / f"{number:04d}-{start_time:%Y%m%d-%H%M%S}"
    directory.mkdir(parents=True)
    return directory


def list_flight_directories(root: Path) -> list[Path]:
    """Return the flight directories in `root`, from the oldest."""
    paths = [path for path in root.glob("*") if _DIRECTORY_PATTERN.fullmatch(path.name) and path.is_dir()]
    return sorted(paths, key=_get_sequence_number)


def load_flights(root: Path) -> dict[Path, FlightRecord]:
    """Return the records by directory, from the oldest. A directory without a readable one is left alone."""
    records = {}
    for directory in list_flight_directories(root):
        try:
            records[directory] = FlightRecord.model_validate_json((directory / RECORD_FILE).read_bytes())
        except (OSError, ValidationError):
            continue
    return records


def _get_sequence_number(directory: Path) -> int:
    return int(directory.name.partition("-")[0])
