"""Keep recorded flights within a disk budget. Only the service's own videos are ever deleted."""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from skymend_client.drone.flight_store import INSPECTION_DIRECTORY, list_flight_directories, load_flights

log = logging.getLogger(__name__)

MIN_FREE_BYTES = 500 * 10**6
"""Recording leaves this much of the disk to labels, models and reports."""
KEEP_FILE = "keep"
_MAX_HEADROOM_BYTES = 200 * 10**6
_SIZE_CACHE_LIFETIME_S = 60


class DiskBudget:
    def __init__(self, flights_directory: Path, max_bytes: float) -> None:
        self._root = flights_directory
        self._max_bytes = max_bytes
        self._sizes: dict[Path, tuple[float, int]] = {}

    def free_space(self, active_directory: Path | None = None) -> bool:
        """Delete the oldest expendable videos until there is headroom, and return whether recording may continue.

        A video is expendable once it is inspected, unless its flight has review work or a file named `keep`.
        """
        headroom_bytes = min(_MAX_HEADROOM_BYTES, self._max_bytes / 10)
        available_bytes = self._measure_available_bytes(active_directory)
        if available_bytes >= headroom_bytes:
            return True
        for directory, record in load_flights(self._root).items():
            paths = [path for video in record.videos if (path := directory / Path(video.name).name).exists()]
            if available_bytes < headroom_bytes and paths and record.inspected and not _is_protected(directory):
                for path in paths:
                    available_bytes += path.stat().st_size
                    path.unlink()
                    log.info("deleted %s, to keep to the disk budget", path)
                self._sizes.pop(directory, None)
        return available_bytes > 0

    def _measure_available_bytes(self, active_directory: Path | None) -> float:
        now_s = time.monotonic()
        used_bytes = 0
        for directory in list_flight_directories(self._root):
            expiry_s, size_bytes = self._sizes.get(directory, (0.0, 0))
            if directory == active_directory:
                size_bytes = _measure_size_bytes(directory)
            elif not expiry_s or (now_s > expiry_s and not active_directory):  # No flight waits for a full scan.
                size_bytes = _measure_size_bytes(directory)
                self._sizes[directory] = now_s + _SIZE_CACHE_LIFETIME_S, size_bytes
            used_bytes += size_bytes
        return min(self._max_bytes - used_bytes, shutil.disk_usage(self._root).free - MIN_FREE_BYTES)


def _is_protected(directory: Path) -> bool:
    from skymend_client.inspection.results.storage import has_review

    return (directory / KEEP_FILE).exists() or any(map(has_review, directory.glob(f"{INSPECTION_DIRECTORY}*")))


def _measure_size_bytes(directory: Path) -> int:
    size_bytes = 0
    for parent, _, file_names in os.walk(directory):
        for name in file_names:
            with suppress(FileNotFoundError):  # An inspection replaces its files while it runs.
                size_bytes += Path(parent, name).lstat().st_size
    return size_bytes
