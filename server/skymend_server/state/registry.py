"""The model registry. A model's file is completely written before the database refers to it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from skymend_common.model.model import Model
from skymend_common.utils.database import Database
from skymend_common.utils.errors import InputError


class ModelRecord(BaseModel):
    """The field names are stored keys, and the keys of `skymend server models --json`, so they must not change."""

    version: int
    parent: int
    """0 for the first model."""
    created: str
    cohort: list[str]
    rounds: int
    seconds: float
    promoted: bool
    note: str
    scores: dict[str, Any]
    metrics: dict[str, Any]
    batches: list[int] = []
    """The IDs of the batches that it was trained on. A model from an earlier release has none."""


class ModelRegistry:
    def __init__(self, database: Database, directory: Path) -> None:
        self._database = database
        self._directory = directory

    def get_model_path(self, version: int) -> Path:
        return self._directory / f"{version}.model"

    def get_file_error(self, version: int) -> InputError | None:
        """Return an error if the file of `version` is missing."""
        if (path := self.get_model_path(version)).is_file():
            return None
        return InputError(
            f"the file of model {version} is missing: restore {path} from a backup, or make another version current",
            code="registry_file_missing",
        )

    def load_model(self, version: int) -> Model:
        """Read the file of `version`, and raise an error that names it if it is missing or corrupt."""
        if error := self.get_file_error(version):
            raise error
        return Model.load(self.get_model_path(version))

    def list_records(self) -> list[ModelRecord]:
        rows = self._database.fetch_rows("SELECT record FROM models ORDER BY version DESC")
        return [ModelRecord.model_validate_json(row[0]) for row in rows]

    def get_record(self, version: int) -> ModelRecord:
        """Return the record of `version`, where 0 means the current model."""
        query = "SELECT record FROM models WHERE version = ?"
        row = self._database.fetch_row(query, version or self.get_current_version())
        if row is None and version:
            raise InputError(
                f"there is no model {version}: `skymend server models` lists them", code="registry_version_not_found"
            )
        if row is None:
            raise InputError(
                "the fleet has no model yet: `skymend server status` shows what training waits for",
                code="registry_empty",
            )
        return ModelRecord.model_validate_json(row[0])

    def get_current_version(self) -> int:
        return self._database.fetch_rows("SELECT coalesce(max(version), 0) FROM models WHERE current")[0][0]

    def get_current_batch_ids(self) -> list[int]:
        return self.get_record(0).batches if self.get_current_version() else []

    def get_next_version(self) -> int:
        return self._database.fetch_rows("SELECT coalesce(max(version), 0) + 1 FROM models")[0][0]

    def add_model(self, model: Model, record: ModelRecord) -> ModelRecord:
        """Save `model`, and then store `record` and end the run in one transaction. Return the stored record.

        It is held back if its parent is no longer current, since the operator has then rolled back meanwhile.
        """
        lineage = record.model_dump(include={"version", "parent", "created", "cohort", "rounds"})
        replace(model, lineage={**model.lineage, **lineage}).save(self.get_model_path(record.version))
        with self._database.begin_transaction() as connection:
            statement = "UPDATE models SET current = 0 WHERE current AND version = ?"
            if record.promoted and record.parent and not connection.execute(statement, (record.parent,)).rowcount:
                record = record.model_copy(
                    update={"promoted": False, "note": "the operator rolled back during its run"}
                )
            values = record.version, record.model_dump_json(), record.promoted
            connection.execute("INSERT INTO models VALUES (?, ?, ?)", values)
            connection.execute("UPDATE runs SET ended = 1")
            connection.execute("DELETE FROM journal")
        return record

    def resolve_rollback_version(self, version: int) -> int:
        """Return `version`, where 0 means the current model's parent, after checking that its file loads."""
        version = self.get_record(version).version if version else self.get_record(0).parent
        if not version:
            raise InputError(
                "the current model has no parent: name a version from `skymend server models`",
                code="registry_no_parent",
            )
        self.load_model(version)
        return version

    def set_current_version(self, version: int) -> None:
        self._database.execute_write("UPDATE models SET current = (version = ?)", version)

    def roll_back(self, version: int, active_batch_ids: Iterable[int] = ()) -> None:
        """Make `version` current.

        If it is older than the current model, record the batches of each later model, and `active_batch_ids`,
        so that `get_rollback_version` prevents a retraining on any of these sets from replacing it.
        Choosing a newer version lifts the rollbacks to older ones.
        """
        current_version = self.get_current_version()
        batch_sets = [record.batches for record in self.list_records() if version < record.version <= current_version]
        if batch_sets:
            batch_sets.append(list(active_batch_ids))
        with self._database.begin_transaction() as connection:
            connection.execute("UPDATE models SET current = (version = ?)", (version,))
            rows = [(_encode_batch_ids(batch_ids), version) for batch_ids in batch_sets if batch_ids]
            connection.executemany("INSERT OR REPLACE INTO rollbacks VALUES (?, ?)", rows)
            if version > current_version:
                connection.execute("DELETE FROM rollbacks WHERE version < ?", (version,))

    def get_rollback_version(self, batch_ids: Iterable[int]) -> int:
        """Return the version that the operator chose over a model of exactly `batch_ids`, or 0 if there is none."""
        row = self._database.fetch_row("SELECT version FROM rollbacks WHERE batches = ?", _encode_batch_ids(batch_ids))
        return row[0] if row else 0


def _encode_batch_ids(batch_ids: Iterable[int]) -> str:
    return json.dumps(sorted(batch_ids))
