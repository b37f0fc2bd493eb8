"""The drones' offers and the sealings in progress, with every reply, so that a phase can wait across restarts."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from skymend_common.utils.database import Database


@dataclass(frozen=True)
class OfferRecord:
    name: str
    content: bytes
    """A serialized `Offer`."""
    offer_time: float
    """When the drone first offered these keys, in seconds since the epoch."""


class SealingRecord(BaseModel):
    """The field names are stored keys, so they must not change. Bytes are serialized protobuf messages."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    key: str
    config: bytes
    roster: bytes
    dataset_tags: list[str]
    """The tag of each drone's offer."""
    timeout_s: float
    """How long a phase waits for drones that were not connected when the sealing opened."""
    phase: str
    phase_start_time: float
    participants: list[str]
    """The drones that the current phase addresses."""
    uploaders: list[str] = []
    """The drones that were asked to upload, and so may have reserved their images."""
    survivors: list[str] = []
    outcome: bytes = b""


class SealingStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_offers(self, config_digest: str) -> list[OfferRecord]:
        query = "SELECT name, content, time FROM offers WHERE config = ? ORDER BY name"
        return [OfferRecord(*row) for row in self._database.fetch_rows(query, config_digest)]

    def has_offers(self) -> bool:
        return bool(self._database.fetch_row("SELECT 1 FROM offers"))

    def save_offer(self, name: str, config_digest: str, content: bytes) -> None:
        statement = """INSERT INTO offers VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET config = ?2, content = ?3, time = ?4 WHERE content != ?3"""
        self._database.execute_write(statement, name, config_digest, content, time.time(), durable=False)

    def delete_offer(self, name: str) -> None:
        self._database.execute_write("DELETE FROM offers WHERE name = ?", name, durable=False)

    def list_sealings(self) -> list[SealingRecord]:
        rows = self._database.fetch_rows("SELECT record FROM sealings ORDER BY rowid")
        return [SealingRecord.model_validate_json(row[0]) for row in rows]

    def open_sealing(self, sealing: SealingRecord) -> None:
        """Store `sealing`, and consume the offers of its participants."""
        with self._database.begin_transaction() as connection:
            connection.execute("INSERT INTO sealings VALUES (?, ?)", (sealing.key, sealing.model_dump_json()))
            connection.executemany("DELETE FROM offers WHERE name = ?", zip(sealing.participants))
            connection.execute("DELETE FROM deferred_drones")

    def defer_drones(self, names: Iterable[str]) -> None:
        """Keep `names` out of the next roster, if the other drones can form one."""
        with self._database.begin_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO deferred_drones VALUES (?)", zip(names))

    def get_deferred_names(self) -> set[str]:
        return {row[0] for row in self._database.fetch_rows("SELECT name FROM deferred_drones")}

    def update_sealing(self, sealing: SealingRecord) -> None:
        """Store `sealing`. Once it has an outcome, the replies of its earlier phases are deleted."""
        with self._database.begin_transaction() as connection:
            connection.execute("UPDATE sealings SET record = ? WHERE key = ?", (sealing.model_dump_json(), sealing.key))
            if sealing.outcome:
                statement = "DELETE FROM sealing_replies WHERE sealing = ? AND phase != ?"
                connection.execute(statement, (sealing.key, sealing.phase))

    def delete_sealing(self, key: str) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM sealings WHERE key = ?", (key,))
            connection.execute("DELETE FROM sealing_replies WHERE sealing = ?", (key,))

    def save_reply(self, key: str, phase: str, name: str, content: bytes, words: bytes = b"") -> None:
        """Store a reply. An upload's masked `words` are stored apart, since only unmasking reads them.

        The write need not be durable: a drone repeats its latest reply, and `update_sealing` syncs the log.
        """
        statement = "INSERT OR REPLACE INTO sealing_replies VALUES (?, ?, ?, ?, ?)"
        self._database.execute_write(statement, key, phase, name, content, words, durable=False)

    def get_replied_names(self, key: str, phase: str) -> set[str]:
        query = "SELECT name FROM sealing_replies WHERE sealing = ? AND phase = ?"
        return {row[0] for row in self._database.fetch_rows(query, key, phase)}

    def load_replies(self, key: str, phase: str) -> dict[str, bytes]:
        query = "SELECT name, content FROM sealing_replies WHERE sealing = ? AND phase = ? ORDER BY name"
        return {row[0]: row[1] for row in self._database.fetch_rows(query, key, phase)}

    def load_words(self, key: str, name: str) -> bytes:
        query = "SELECT words FROM sealing_replies WHERE sealing = ? AND phase = 'upload' AND name = ?"
        return self._database.fetch_rows(query, key, name)[0][0]

    def record_empty_admission(self, dataset_tags: list[str]) -> None:
        """Record that no label passed over the offers with `dataset_tags`. Only the latest records are kept."""
        with self._database.begin_transaction() as connection:
            connection.execute("INSERT INTO empty_admissions (tags) VALUES (?)", (" ".join(dataset_tags),))
            connection.execute("DELETE FROM empty_admissions WHERE id <= last_insert_rowid() - 200")

    def list_empty_admissions(self) -> list[set[str]]:
        return [set(row[0].split()) for row in self._database.fetch_rows("SELECT tags FROM empty_admissions")]
