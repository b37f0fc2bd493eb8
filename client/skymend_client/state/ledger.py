"""The drone's SQLite record of every message that it sent, and of the totals that its images entered."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

from skymend_client.state.batches import BatchLedger
from skymend_common.utils.database import Database, get_utc_timestamp

_SCHEMA = """
CREATE TABLE IF NOT EXISTS sent (
  id INTEGER PRIMARY KEY, time TEXT, kind TEXT, run TEXT, step TEXT, bytes INTEGER, sha256 TEXT, detail TEXT
);
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, pictures TEXT NOT NULL, released INTEGER NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS released (picture TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS noise (multiplier REAL NOT NULL);
CREATE TABLE IF NOT EXISTS unmasked (question TEXT PRIMARY KEY, survivors TEXT NOT NULL) WITHOUT ROWID;
"""
_MIGRATION_TO_VERSION_2 = """
ALTER TABLE runs ADD fresh INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD changed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE unmasked RENAME TO pins;
ALTER TABLE pins RENAME question TO subject;
ALTER TABLE pins RENAME survivors TO value;
ALTER TABLE pins ADD run TEXT NOT NULL DEFAULT '';
"""
# From version 3 on, `runs`, `released` and `pins` are only read.
_MIGRATION_TO_VERSION_3 = """
ALTER TABLE noise ADD batch TEXT NOT NULL DEFAULT '';
CREATE TABLE fleet (authority TEXT NOT NULL);
CREATE TABLE sealings (key TEXT PRIMARY KEY, state BLOB NOT NULL, phase TEXT NOT NULL, reply BLOB NOT NULL);
CREATE TABLE batches (key TEXT PRIMARY KEY, created TEXT NOT NULL, held_out REAL NOT NULL, labels TEXT, drones TEXT);
CREATE TABLE batch_images (batch TEXT NOT NULL, sample TEXT NOT NULL, file TEXT NOT NULL, example TEXT NOT NULL);
CREATE INDEX batch_images_by_batch ON batch_images (batch);
"""


class Ledger:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SCHEMA, _MIGRATION_TO_VERSION_2, _MIGRATION_TO_VERSION_3)
        self.batches = BatchLedger(self._database)

    def record_message(self, message_type: str, content: bytes, detail: str, run_id: str = "", step: str = "") -> None:
        """Record the size and hash of `content`. Call this before sending, so that no message is sent unrecorded."""
        digest = hashlib.sha256(content).hexdigest()
        values = get_utc_timestamp(), message_type, run_id, step, len(content), digest, detail
        self._database.execute_write("INSERT INTO sent VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", *values, durable=False)

    def list_messages(self) -> list[dict[str, Any]]:
        query = "SELECT time, kind, run, step, bytes, sha256, detail FROM sent"
        return list(map(dict, self._database.fetch_rows(query)))

    def summarize_messages(self) -> list[dict[str, Any]]:
        query = """SELECT min(time) AS time, run, iif(step = '', kind, step) AS what, count(*) AS messages,
            sum(bytes) AS bytes FROM sent GROUP BY run, what ORDER BY min(id)"""
        return list(map(dict, self._database.fetch_rows(query)))

    def record_noise(self, batch_key: str, multiplier: float) -> None:
        self._database.execute_write("INSERT INTO noise VALUES (?, ?)", multiplier, batch_key)

    def count_noise_multipliers(self, batch_key: str) -> Counter[float]:
        """Count the noisy releases that cover the images of `batch_key`, including all those from before batches."""
        rows = self._database.fetch_rows("SELECT multiplier FROM noise WHERE batch IN ('', ?)", batch_key)
        return Counter(row[0] for row in rows)

    def get_legacy_sample_ids(self) -> set[str]:
        """Return the samples that any run from before batches covered."""
        return {row[0] for row in self._database.fetch_rows("SELECT picture FROM released")}

    def get_last_legacy_run(self) -> tuple[set[str], int]:
        """Return the samples of the last run from before batches, and the size of its cohort, or 0 if unknown."""
        row = self._database.fetch_row("SELECT pictures FROM runs WHERE released ORDER BY rowid DESC LIMIT 1")
        [(cohort_size,)] = self._database.fetch_rows("SELECT coalesce(max(json_array_length(value)), 0) FROM pins")
        return set(json.loads(row[0]) if row else ()), cohort_size
