"""The sealed batches and their totals. A model is a function of the active ones."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from skymend_common.training.exchange import PartialSums
from skymend_common.utils.database import Database, get_utc_timestamp
from skymend_common.utils.errors import InputError
from skymend_server.state.totals import deserialize_totals, serialize_totals

BatchState = Literal["active", "quarantined", "dropped"]


@dataclass(frozen=True)
class BatchRecord:
    batch_id: int
    key: str
    """The hash of the sealing's roster, by which the drones identify the batch."""
    created: str
    drones: list[str]
    sample_counts: dict[str, int]
    """The training image count of each admitted label. It is empty if `is_private`."""
    held_out: float
    is_private: bool
    """Whether the drones accept only noisy queries, because no label has been admitted."""
    sealing_key: str
    """Identifies the backbone and the recipe of the totals that `load_totals` returns. Empty if there are none."""
    state: BatchState
    note: str


class BatchStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_batches(self, state: BatchState | None = None) -> list[BatchRecord]:
        """Return the batches in `state`, or all of them, oldest first."""
        query = "SELECT * FROM batches WHERE state = coalesce(?, state) ORDER BY id"
        return list(map(_parse_row, self._database.fetch_rows(query, state)))

    def get_batch(self, batch_id: int) -> BatchRecord:
        if (row := self._database.fetch_row("SELECT * FROM batches WHERE id = ?", batch_id)) is None:
            raise InputError(
                f"there is no batch {batch_id}: `skymend server batches` lists them", code="batch_not_found"
            )
        return _parse_row(row)

    def add_batch(
        self,
        key: str,
        drones: list[str],
        sample_counts: dict[str, int],
        held_out: float,
        is_private: bool = False,
        sealing_key: str = "",
        totals: PartialSums | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> int:
        """Store an active batch unless `key` is stored, and return its ID. `settings` are those of its sealing."""
        values = key, get_utc_timestamp(), json.dumps(drones), json.dumps(sample_counts), held_out, is_private
        with self._database.begin_transaction() as connection:
            if row := connection.execute("SELECT id FROM batches WHERE key = ?", (key,)).fetchone():
                return row[0]
            statement = """INSERT INTO batches (key, created, drones, counts, held_out, private)
                VALUES (?, ?, ?, ?, ?, ?) RETURNING id"""
            [(batch_id,)] = connection.execute(statement, values).fetchall()
            if totals is not None:
                _insert_totals(connection, batch_id, sealing_key, totals, settings or {})
        return batch_id

    def set_state(self, batch_id: int, state: BatchState, note: str = "") -> None:
        """Set `state` and `note`. Dropping deletes the totals, so it is permanent."""
        with self._database.begin_transaction() as connection:
            if self.get_batch(batch_id).state == "dropped" and state != "dropped":
                raise InputError(f"batch {batch_id} was dropped, and its totals are deleted", code="batch_dropped")
            connection.execute("UPDATE batches SET state = ?, note = ? WHERE id = ?", (state, note, batch_id))
            if state == "dropped":
                connection.execute("DELETE FROM batch_totals WHERE batch = ?", (batch_id,))
                connection.execute("UPDATE batches SET sealing_key = '' WHERE id = ?", (batch_id,))

    def set_sample_counts(self, batch_id: int, sample_counts: dict[str, int]) -> None:
        """Record the labels that were admitted to a private batch, which then accepts exact queries."""
        statement = "UPDATE batches SET counts = ?, private = 0 WHERE id = ?"
        self._database.execute_write(statement, json.dumps(sample_counts), batch_id)

    def save_totals(self, batch_id: int, sealing_key: str, totals: PartialSums, settings: Mapping[str, Any]) -> None:
        """Store and select `totals`. Those of other keys are kept, since the batch may never be online again."""
        with self._database.begin_transaction() as connection:
            if self.get_batch(batch_id).state != "dropped":
                _insert_totals(connection, batch_id, sealing_key, totals, settings)

    def select_totals(self, batch_id: int, sealing_key: str) -> bool:
        """Make `load_totals` return the totals of `sealing_key`, and return whether the batch has them."""
        statement = """UPDATE batches SET sealing_key = ?2
            WHERE id = ?1 AND EXISTS (SELECT 1 FROM batch_totals WHERE batch = ?1 AND sealing_key = ?2)"""
        is_selected = self.get_batch(batch_id).sealing_key == sealing_key
        return is_selected or bool(self._database.execute_write(statement, batch_id, sealing_key))

    def load_totals(self, batch_id: int) -> PartialSums | None:
        row = self._fetch_selected_totals(batch_id, "blocks, totals")
        return deserialize_totals(*row) if row else None

    def load_sealing_settings(self, batch_id: int) -> dict[str, Any]:
        """Return the settings of the request that gave `load_totals`, which select the images of later sums."""
        row = self._fetch_selected_totals(batch_id, "settings")
        return json.loads(row[0]) if row else {}

    def _fetch_selected_totals(self, batch_id: int, columns: str) -> sqlite3.Row | None:
        query = f"""SELECT {columns} FROM batch_totals
            WHERE batch = ?1 AND sealing_key = (SELECT sealing_key FROM batches WHERE id = ?1)"""
        return self._database.fetch_row(query, batch_id)


def _insert_totals(
    connection: sqlite3.Connection, batch_id: int, sealing_key: str, totals: PartialSums, settings: Mapping[str, Any]
) -> None:
    values = batch_id, sealing_key, json.dumps(dict(settings)), *serialize_totals(totals)
    connection.execute("INSERT OR REPLACE INTO batch_totals VALUES (?, ?, ?, ?, ?)", values)
    connection.execute("UPDATE batches SET sealing_key = ? WHERE id = ?", (sealing_key, batch_id))


def _parse_row(row: sqlite3.Row) -> BatchRecord:
    return BatchRecord(
        batch_id=row["id"],
        key=row["key"],
        created=row["created"],
        drones=json.loads(row["drones"]),
        sample_counts=json.loads(row["counts"]),
        held_out=row["held_out"],
        is_private=bool(row["private"]),
        sealing_key=row["sealing_key"],
        state=row["state"],
        note=row["note"],
    )
