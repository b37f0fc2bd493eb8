"""The drone's record of its sealings and batches. An image file that a batch holds never enters another."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skymend_common.stubs.sums_pb2 import ClientState
from skymend_common.utils.database import Database, get_utc_timestamp

OFFER_KEY = ""
"""The key of the sealing whose keys the drone has offered, until a roster names it."""


class BatchImage(NamedTuple):
    sample_id: str
    file_digest: str
    example_json: str
    """An `Example` whose paths are relative to the batch's directory."""


@dataclass(frozen=True)
class Batch:
    key: str
    created: str
    held_out: float
    labels: list[str] | None
    """None in a batch for private runs, to which no label has been admitted."""
    drones: list[str] | None
    """None while the images are only reserved: they have been uploaded, and the sealing's outcome is unknown."""
    sample_count: int


@dataclass(frozen=True)
class SealingSession:
    state: ClientState
    phase: str = ""
    """The last phase that the drone replied to."""
    reply: bytes = b""


@dataclass(frozen=True)
class Reservation:
    held_out: float
    labels: list[str] | None
    images: Sequence[BatchImage]


class BatchLedger:
    """An ended sealing keeps an empty session, so that the drone can never take part in it again."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def bind_fleet(self, authority_digest: str) -> None:
        """Forget all releases if they were made in a fleet with another enrolment authority."""
        row = self._database.fetch_row("SELECT authority FROM fleet")
        if row and row[0] == authority_digest:
            return
        with self._database.begin_transaction() as connection:
            for table in ("fleet", "sealings", "batches", "batch_images", "released") if row else ():
                connection.execute(f"DELETE FROM {table}")
            connection.execute("INSERT INTO fleet VALUES (?)", (authority_digest,))

    def list_batches(self) -> list[Batch]:
        """Return the sealed and the reserved batches, oldest first."""
        return self._select_batches(None)

    def get_batch(self, key: str) -> Batch | None:
        return next(iter(self._select_batches(key)), None)

    def list_images(self, key: str) -> list[BatchImage]:
        query = "SELECT sample, file, example FROM batch_images WHERE batch = ? ORDER BY rowid"
        return [BatchImage(*row) for row in self._database.fetch_rows(query, key)]

    def get_batched_file_digests(self) -> set[str]:
        return {row[0] for row in self._database.fetch_rows("SELECT file FROM batch_images")}

    def admit_labels(self, key: str, labels: list[str], excluded_sample_ids: Collection[str]) -> None:
        """Give the private batch `key` its `labels`, and free its `excluded_sample_ids`."""
        with self._database.begin_transaction() as connection:
            connection.execute("UPDATE batches SET labels = ? WHERE key = ?", (json.dumps(labels), key))
            statement = "DELETE FROM batch_images WHERE batch = ? AND sample = ?"
            connection.executemany(statement, [(key, sample_id) for sample_id in excluded_sample_ids])

    def get_session(self, key: str) -> SealingSession | None:
        row = self._database.fetch_row("SELECT state, phase, reply FROM sealings WHERE key = ?", key)
        return SealingSession(ClientState.FromString(row[0]), row[1], row[2]) if row else None

    def get_state_before_upload(self) -> ClientState | None:
        """Return the state of the sealing that this drone has offered or joined, and not yet uploaded to."""
        query = "SELECT state FROM sealings WHERE key = ? OR phase IN ('shares', 'admit')"
        row = self._database.fetch_row(query, OFFER_KEY)
        return ClientState.FromString(row[0]) if row else None

    def save_session(self, key: str, session: SealingSession, reservation: Reservation | None = None) -> None:
        """Store `session` and `reservation` in one durable transaction. A new `key` consumes the offered keys."""
        with self._database.begin_transaction() as connection:
            if session.phase == "shares":
                connection.execute("DELETE FROM sealings WHERE key = ?", (OFFER_KEY,))
            _write_session(connection, key, session)
            if reservation:
                labels = None if reservation.labels is None else json.dumps(reservation.labels)
                values = key, get_utc_timestamp(), reservation.held_out, labels
                connection.execute("INSERT INTO batches VALUES (?, ?, ?, ?, NULL)", values)
                statement = "INSERT INTO batch_images VALUES (?, ?, ?, ?)"
                connection.executemany(statement, [(key, *image) for image in reservation.images])

    def end_unreserved_sessions(self) -> None:
        """Erase the secrets of the sealings in which the drone has not uploaded."""
        statement = """UPDATE sealings SET state = x'', phase = '', reply = x''
            WHERE key != ? AND length(state) AND key NOT IN (SELECT key FROM batches)"""
        self._database.execute_write(statement, OFFER_KEY)

    def end_session(self, key: str, drones: Iterable[str] | None) -> None:
        """Erase the secrets of `key`, and seal its reserved images in a batch of `drones`, or free them if None."""
        with self._database.begin_transaction() as connection:
            _write_session(connection, key, SealingSession(ClientState()))
            if drones is None:
                connection.execute("DELETE FROM batches WHERE key = ?", (key,))
                connection.execute("DELETE FROM batch_images WHERE batch = ?", (key,))
            else:
                connection.execute("UPDATE batches SET drones = ? WHERE key = ?", (json.dumps(sorted(drones)), key))

    def _select_batches(self, key: str | None) -> list[Batch]:
        query = """SELECT key, created, held_out, coalesce(labels, 'null'), coalesce(drones, 'null'),
            (SELECT count(*) FROM batch_images WHERE batch = key)
            FROM batches WHERE key = coalesce(?, key) ORDER BY rowid"""
        return [
            Batch(row[0], row[1], row[2], json.loads(row[3]), json.loads(row[4]), row[5])
            for row in self._database.fetch_rows(query, key)
        ]


def _write_session(connection: sqlite3.Connection, key: str, session: SealingSession) -> None:
    values = key, session.state.SerializeToString(), session.phase, session.reply
    connection.execute("INSERT OR REPLACE INTO sealings VALUES (?, ?, ?, ?)", values)
