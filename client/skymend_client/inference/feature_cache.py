"""An on-disk feature cache, keyed by image content and backbone, and shared between processes."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from skymend_common.utils.cache import get_cache_directory

log = logging.getLogger(__name__)

_ROWS_PER_COMMIT = 128
_BUSY_TIMEOUT_S = 60


class FeatureCache:
    """Thread-safe. On an I/O or database error it logs one warning and disables itself, so the run continues."""

    def __init__(self, backbone_digest: str) -> None:
        self._lock = threading.Lock()
        self._pending_rows: list[tuple[bytes, bytes]] = []
        self._database: sqlite3.Connection | None = None
        self._file_name = f"{backbone_digest[:32]}.sqlite"
        with self._guard_access():
            path = get_cache_directory("features") / self._file_name
            self._database = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.execute("CREATE TABLE IF NOT EXISTS features (picture BLOB PRIMARY KEY, value BLOB)")

    def __enter__(self) -> "FeatureCache":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._guard_access():
            if self._database:
                self._commit_pending(self._database)
                self._database.close()

    def get_features(self, image_digest: bytes) -> np.ndarray | None:
        with self._guard_access():
            query = "SELECT value FROM features WHERE picture = ?"
            if self._database and (rows := self._database.execute(query, [image_digest]).fetchall()):
                return np.frombuffer(rows[0][0], np.float32)
        return None

    def put_features(self, image_digest: bytes, features: np.ndarray) -> None:
        with self._guard_access():
            if self._database:
                self._pending_rows.append((image_digest, features.tobytes()))
                if len(self._pending_rows) >= _ROWS_PER_COMMIT:
                    self._commit_pending(self._database)

    def _commit_pending(self, database: sqlite3.Connection) -> None:
        with database:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", self._pending_rows)
        self._pending_rows.clear()

    @contextmanager
    def _guard_access(self) -> Iterator[None]:
        """Hold the lock, and disable the cache if the block fails."""
        with self._lock:
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                log.warning(
                    "the feature cache %s is disabled (%s): free some space, or delete it", self._file_name, error
                )
                self._database = None
