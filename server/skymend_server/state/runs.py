"""Runs and their journal. Training is deterministic given the totals, so a restarted server replays them."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from skymend_common.model.recipe import Recipe
from skymend_common.stubs.sums_pb2 import RunConfig
from skymend_common.training.exchange import PartialSums
from skymend_common.utils.database import Database
from skymend_server.state.totals import deserialize_totals, serialize_totals

_STORED_PLAN_KEYS = {
    "run_id": "run",
    "start_time": "started",
    "cohort": "cohort",
    "objects": "objects",
    "recipe": "recipe",
    "backbone_digest": "backbone",
    "noise_multiplier": "noise",
    "active_batch_ids": "active_batches",
    "batch_ids": "batches",
    "online_batch_ids": "online_batches",
    "stall_time": "stalled",
    "is_cancelled": "cancelled",
}
"""The JSON key of each `RunPlan` field."""


class RunPlan(BaseModel):
    model_config = ConfigDict(alias_generator=_STORED_PLAN_KEYS.__getitem__, populate_by_name=True, frozen=True)

    run_id: str
    start_time: datetime
    cohort: list[str]
    """The drones of `online_batch_ids`."""
    objects: list[str]
    recipe: dict[str, Any]
    backbone_digest: str
    noise_multiplier: float = 0
    """In a private run, the multiplier at which one release would cost the whole run's epsilon."""
    active_batch_ids: list[int] = []
    """All batches that were active when the run opened."""
    batch_ids: list[int] = []
    """Those that the model is trained on."""
    online_batch_ids: list[int] = []
    """Those that also take part in the run's aggregations."""
    stall_time: datetime | None = None
    """When the run stopped for want of one of `online_batch_ids`."""
    is_cancelled: bool = False

    @property
    def total_noise_multiplier(self) -> float:
        """That of a sum over `online_batch_ids`, each of which adds its own noise."""
        return self.noise_multiplier * len(self.online_batch_ids) ** 0.5

    def build_recipe(self) -> Recipe:
        return Recipe.model_validate(self.recipe)

    def to_run_config(self) -> RunConfig:
        return RunConfig(run_id=self.run_id, backbone_digest=self.backbone_digest)

    def get_elapsed_seconds(self) -> float:
        return (datetime.now(UTC) - self.start_time).total_seconds()


class RunStore:
    """The journal holds the open run's totals, keyed by `query_digest`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open_run(self, plan: RunPlan) -> None:
        """Store `plan`, in place of any unfinished run."""
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM runs WHERE NOT ended")
            connection.execute("DELETE FROM journal")
            values = plan.run_id, plan.start_time.isoformat(), plan.model_dump_json(by_alias=True)
            connection.execute("INSERT INTO runs (id, started, plan) VALUES (?, ?, ?)", values)

    def update_plan(self, plan: RunPlan) -> None:
        statement = "UPDATE runs SET plan = ? WHERE id = ?"
        self._database.execute_write(statement, plan.model_dump_json(by_alias=True), plan.run_id)

    def get_unfinished_run(self) -> RunPlan | None:
        return self._get_latest_plan("NOT ended")

    def get_last_ended_run(self) -> RunPlan | None:
        return self._get_latest_plan("ended")

    def abandon_run(self, is_cancelled: bool = False) -> None:
        """End the unfinished run without a model. It does not restart until something changes, or on request."""
        if is_cancelled and (plan := self.get_unfinished_run()):
            self.update_plan(plan.model_copy(update={"is_cancelled": True}))
        with self._database.begin_transaction() as connection:
            connection.execute("UPDATE runs SET ended = 1")
            connection.execute("DELETE FROM journal")

    def discard_run(self) -> None:
        """Forget the unfinished run, so that it opens again when its drones are back."""
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM runs WHERE NOT ended")
            connection.execute("DELETE FROM journal")

    def save_totals(self, query_digest: str, totals: PartialSums) -> None:
        statement = "INSERT OR REPLACE INTO journal VALUES (?, ?, ?)"
        self._database.execute_write(statement, query_digest, *serialize_totals(totals), durable=False)

    def load_totals(self, query_digest: str) -> PartialSums | None:
        row = self._database.fetch_row("SELECT blocks, totals FROM journal WHERE question = ?", query_digest)
        return deserialize_totals(*row) if row else None

    def record_noise(self, run_id: str, multiplier: float) -> None:
        self._database.execute_write("INSERT INTO noise VALUES (?, ?)", run_id, multiplier)

    def count_noise_multipliers(self) -> dict[float, int]:
        """Return the number of noisy releases at each noise multiplier."""
        query = "SELECT multiplier, count(*) FROM noise GROUP BY multiplier"
        return {row[0]: row[1] for row in self._database.fetch_rows(query)}

    def _get_latest_plan(self, condition: str) -> RunPlan | None:
        row = self._database.fetch_row(f"SELECT plan FROM runs WHERE {condition} ORDER BY number DESC LIMIT 1")
        return RunPlan.model_validate_json(row[0]) if row else None
