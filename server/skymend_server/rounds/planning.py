"""Decides whether a run is due, and which batches it trains on and holds rounds with."""

import logging
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from skymend_common.model.recipe import Recipe
from skymend_common.privacy.accounting import calibrate_noise_multiplier, compute_epsilon
from skymend_common.utils.errors import FleetError
from skymend_server.rounds.aggregation import AggregationRunner, BatchUnavailableError
from skymend_server.rounds.batch_totals import compute_sealing_key, renew_totals
from skymend_server.rounds.cohort import format_names
from skymend_server.rounds.quarantine import quarantine_contradicting_batches
from skymend_server.rounds.sealer import Sealer
from skymend_server.rounds.status import WaitingError
from skymend_server.state.batches import BatchRecord
from skymend_server.state.home import ServerHome
from skymend_server.state.runs import RunPlan


class RunPlanner:
    def __init__(self, runner: AggregationRunner, sealer: Sealer, recipe: Recipe, backbone_digest: str) -> None:
        self._runner = runner
        self._cohort = runner.cohort
        self._home = runner.cohort.home
        self._sealer = sealer
        self._recipe = recipe
        self._backbone_digest = backbone_digest
        self._sealing_key = compute_sealing_key(recipe, backbone_digest)
        self._is_private = bool(self._home.settings.epsilon_per_run)
        self.lost_batches: dict[int, WaitingError] = {}
        """Why each of these batches takes no further part in this attempt's aggregations."""

    def select_run(self, requested: bool) -> RunPlan | None:
        """Return the unfinished run if it can resume, or else open a run if one is `requested` or due."""
        home = self._home
        if plan := self._resume_run():
            return plan
        if self._is_private and not requested:
            return None
        batches = home.batches.list_batches("active")
        last_plan = home.runs.get_last_ended_run()
        if is_new := not last_plan or last_plan.active_batch_ids != _list_ids(batches):
            batches = self._list_active_batches()
            is_new = not last_plan or last_plan.active_batch_ids != _list_ids(batches)
        if not batches or not (requested or is_new or self._can_improve(last_plan, batches)):
            return None
        member_names = {name for batch in batches if batch.batch_id not in self.lost_batches for name in batch.drones}
        if requested or is_new:
            self._cohort.wait_for_clients(member_names, home.settings.settle_s, self._sealer.advance_periodically)
        self._sealer.advance_sealings()
        if not self._is_private:
            self._renew_totals()
        pending_error = self._sealer.get_pending_error()
        is_sealing = pending_error is not None and pending_error.retry_s <= home.settings.patience_s
        has_model = bool(home.registry.get_current_version())
        if is_sealing and has_model and not requested:  # The run would be outdated before it ends.
            return None
        batches = self._list_active_batches()
        is_new = not last_plan or last_plan.active_batch_ids != _list_ids(batches)
        # The rounds of a large fleet take long, so its first model comes from the sealed totals alone.
        plan = self._build_plan(batches, skip_rounds=is_new and not has_model and (is_sealing or len(batches) > 1))
        if plan is None or (not is_new and last_plan and _is_regression(plan, last_plan, requested)):
            return None
        home.runs.open_run(plan)
        home.audit.record_event("server", "opened run", f"{plan.run_id} with {format_names(plan.cohort) or 'no drone'}")
        return plan

    def get_blocking_error(self) -> WaitingError | None:
        """Return why a batch was lost from the rounds or is quarantined, if one is."""
        home = self._home
        if self.lost_batches:
            return next(iter(self.lost_batches.values()))
        if quarantined := home.batches.list_batches("quarantined"):
            return WaitingError(
                f"batch {quarantined[0].batch_id} is quarantined, since {quarantined[0].note}",
                "`skymend server batches` lists it: accept or drop it",
                code="batch_quarantined",
            )
        return None

    def get_offline_error(self, requested: bool) -> WaitingError | None:
        """Return which drones a `requested` run, or one that would improve on the last, needs for its rounds."""
        home = self._home
        last_plan = home.runs.get_last_ended_run()
        if last_plan and last_plan.is_cancelled and not requested:
            return None
        refined_ids = last_plan.online_batch_ids if last_plan and not requested else []
        ready_names = self._cohort.get_ready_nodes().keys()
        member_names = home.members.get_active_fingerprints().keys()
        for batch in home.batches.list_batches("active"):
            missing_names = set(batch.drones) - ready_names
            if batch.batch_id not in refined_ids and missing_names and (requested or missing_names <= member_names):
                return BatchUnavailableError(batch, f", and lacks {format_names(missing_names)}", missing_names)
        return None

    def _resume_run(self) -> RunPlan | None:
        home = self._home
        if (plan := home.runs.get_unfinished_run()) is None:
            return None
        batches = home.batches.list_batches("active")
        is_expired = (
            plan.stall_time and (datetime.now(UTC) - plan.stall_time).total_seconds() >= home.settings.give_up_s
        )
        is_outdated = plan.backbone_digest != self._backbone_digest or plan.recipe != self._recipe.model_dump(
            mode="json"
        )
        if is_expired or is_outdated or not set(plan.batch_ids) <= {batch.batch_id for batch in batches}:
            home.runs.discard_run()
            home.audit.record_event("server", "abandoned run", f"{plan.run_id}: its drones, batches or recipe are gone")
            return None
        if plan.stall_time and not set(plan.online_batch_ids) <= set(self._select_whole_ids(batches)):
            return None
        home.runs.update_plan(plan := plan.model_copy(update={"stall_time": None}))
        home.audit.record_event("server", "resumed run", plan.run_id)
        return plan

    def _list_active_batches(self) -> list[BatchRecord]:
        """Return the active batches, after quarantining those that contradict the others."""
        batches = self._home.batches
        usable_ids = [batch.batch_id for batch in batches.list_batches("active") if self._has_totals(batch)]
        quarantine_contradicting_batches(self._home, usable_ids)
        return batches.list_batches("active")

    def _has_totals(self, batch: BatchRecord) -> bool:
        return self._home.batches.select_totals(batch.batch_id, self._sealing_key)

    def _select_whole_ids(self, batches: Sequence[BatchRecord]) -> list[int]:
        ready_names = self._cohort.get_ready_nodes().keys()
        unsettled_keys = self._sealer.get_unsettled_keys()
        return [
            batch.batch_id
            for batch in batches
            if ready_names >= set(batch.drones)
            and batch.key not in unsettled_keys
            and batch.batch_id not in self.lost_batches
        ]

    def _can_improve(self, last_plan: RunPlan | None, batches: Sequence[BatchRecord]) -> bool:
        """Return whether more batches are online than the last run had for its rounds."""
        if not last_plan or last_plan.is_cancelled:
            return False
        return set(self._select_whole_ids(batches)) > set(last_plan.online_batch_ids)

    def _renew_totals(self) -> None:
        batches = self._home.batches.list_batches("active")
        whole_ids = self._select_whole_ids(batches)
        for batch in batches:
            if batch.batch_id in whole_ids and not self._has_totals(batch):
                self._cohort.status.set_state("training")
                self._cohort.status.report_progress(f"Renewing the totals of batch {batch.batch_id}", 0, None)
                try:
                    renew_totals(self._runner, batch, self._recipe, self._backbone_digest)
                except BatchUnavailableError as error:
                    self.lost_batches[batch.batch_id] = error
                except FleetError as error:
                    self._home.audit.record_event("server", "dropped a sum", str(error), logging.WARNING)
                    reason = f"the totals of batch {batch.batch_id} are unusable, as {error}"
                    self.lost_batches[batch.batch_id] = WaitingError(reason, "drop the batch", code=error.code)

    def _build_plan(self, batches: Sequence[BatchRecord], skip_rounds: bool) -> RunPlan | None:
        whole_ids = self._select_whole_ids(batches)
        needs_rounds = self._is_private or bool(self._recipe.cnn)
        usable = [batch for batch in batches if self._is_private or self._has_totals(batch)]
        online = [batch for batch in usable if batch.batch_id in whole_ids]
        if skip_rounds and not needs_rounds:
            online = []
        if not (usable := online if needs_rounds else usable):
            return None
        return RunPlan(
            run_id=secrets.token_hex(8),
            start_time=datetime.now(UTC),
            cohort=sorted({name for batch in online for name in batch.drones}),
            objects=self._home.settings.objects,
            recipe=self._recipe.model_dump(mode="json"),
            backbone_digest=self._backbone_digest,
            noise_multiplier=calibrate_run_noise(self._home) if self._is_private else 0,
            active_batch_ids=_list_ids(batches),
            batch_ids=_list_ids(usable),
            online_batch_ids=_list_ids(online),
        )


def calibrate_run_noise(home: ServerHome) -> float:
    """Return the noise multiplier for `epsilon_per_run`, if another run fits `epsilon_budget`."""
    settings = home.settings
    noise_multiplier = calibrate_noise_multiplier(settings.epsilon_per_run, settings.delta)
    releases = Counter(home.runs.count_noise_multipliers()) + Counter([noise_multiplier])
    epsilon = compute_epsilon(releases, settings.delta)
    if epsilon > settings.epsilon_budget:
        raise WaitingError(
            f"another run would take epsilon to {epsilon:.1f}, over epsilon_budget of {settings.epsilon_budget:g}",
            "lower epsilon_per_run, or raise epsilon_budget with the owners' consent",
            code="privacy_budget_exceeded",
        )
    return noise_multiplier


def _is_regression(plan: RunPlan, last_plan: RunPlan, requested: bool) -> bool:
    """Return whether `plan` repeats `last_plan` with fewer batches online, or no more unless `requested`."""
    online_ids = set(plan.online_batch_ids)
    if not requested:
        return not online_ids > set(last_plan.online_batch_ids)
    return (
        plan.recipe == last_plan.recipe and not last_plan.is_cancelled and online_ids < set(last_plan.online_batch_ids)
    )


def _list_ids(batches: Collection[BatchRecord]) -> list[int]:
    return [batch.batch_id for batch in batches]
