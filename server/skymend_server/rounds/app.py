"""The Flower `ServerApp`: it seals the batches that it can, trains on all of them, and delivers the model.

In its run config, `home` is the server's directory. With `requested = false` it trains only if a run is due.
"""

import logging
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from skymend_common.model.backbone import Backbone
from skymend_common.model.labels import Label
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.privacy.schedule import score_private_model, train_private_model
from skymend_common.stubs.sums_pb2 import SealingConfig
from skymend_common.training.schedule import OnlineBatches, score_model, train_from_batches
from skymend_common.transport.flower import Context, Grid, ServerApp
from skymend_common.utils.errors import FleetError, InputError
from skymend_server.rounds.aggregation import AggregationRunner, BatchUnavailableError
from skymend_server.rounds.cohort import Cohort, get_enrolment_error
from skymend_server.rounds.delivery import deliver_model
from skymend_server.rounds.planning import RunPlanner, calibrate_run_noise
from skymend_server.rounds.promotion import RunSummary, register_model
from skymend_server.rounds.sealer import Sealer
from skymend_server.rounds.secure_federation import SecureFederation
from skymend_server.rounds.status import TrainingStatus, WaitingError
from skymend_server.rounds.strategies import Strategies
from skymend_server.state.home import ServerHome
from skymend_server.state.runs import RunPlan
from skymend_server.transport.polling_grid import wrap_runtime_grid

log = logging.getLogger(__name__)
_POLL_INTERVAL_S = 0.1


def make_server_app(status: TrainingStatus, strategies: Strategies | None = None) -> ServerApp:
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        home = ServerHome(Path(str(context.run_config["home"])))
        cohort = Cohort(wrap_runtime_grid(grid), home, status)
        initial_version = home.registry.get_current_version()
        try:
            run_training(cohort, bool(context.run_config.get("requested", True)), strategies or {})
        finally:
            if context.run_config.get("deliver", True) and home.registry.get_current_version() != initial_version:
                deliver_model(cohort, cohort.get_ready_nodes(include_excluded=True))

    return server_app


def run_training(cohort: Cohort, requested: bool, strategies: Strategies) -> None:
    """Seal the batches that can be sealed, and register a model if one is `requested` or due.

    Raise `WaitingError` if none is registered, or if a batch was lost from the rounds.
    """
    home = cohort.home
    settings = home.settings
    is_private = bool(settings.epsilon_per_run)
    if not home.batches.list_batches("active") and not home.sealings.list_sealings():
        if enrolment_error := get_enrolment_error(home):
            raise enrolment_error
        if not (requested or settings.automatic or home.sealings.has_offers()):
            raise _make_request_error(is_private)
    if is_private and not home.runs.get_unfinished_run():
        calibrate_run_noise(home)  # Rejects a run over the budget before any batch is sealed for it.
    recipe = settings.build_recipe()
    backbone = home.backbones.load_backbone(recipe)
    config = SealingConfig(
        backbone_digest=backbone.digest,
        objects=settings.objects,
        recipe_json=recipe.model_dump_json(),
        private=is_private,
    )
    is_automatic = settings.automatic and not is_private
    # A drone that rejects a sealing still serves its earlier batches, so the sealer keeps its own exclusions.
    sealer = Sealer(Cohort(cohort.grid, home, cohort.status), config, backbone, requested or is_automatic, requested)
    runner = AggregationRunner(cohort, backbone, sealer.advance_periodically)
    planner = RunPlanner(runner, sealer, recipe, backbone.digest)
    _seal_batches(sealer, requested)

    has_registered = False
    while plan := planner.select_run(requested and not has_registered):
        try:
            _execute_run(runner, plan, backbone, strategies)
        except BatchUnavailableError as error:
            home.runs.update_plan(plan.model_copy(update={"stall_time": datetime.now(UTC)}))
            planner.lost_batches[error.batch_id] = error
            if is_private:  # A new run would spend the budget again.
                break
        else:
            has_registered = True
            if plan.online_batch_ids:
                break
    if has_registered and not planner.lost_batches:
        return
    errors = [sealer.get_pending_error(), planner.get_blocking_error(), get_enrolment_error(home)]
    if requested or not sealer.has_offers_or_rejections():
        errors.append(planner.get_offline_error(requested))
    if not (requested or is_automatic):
        errors.append(_make_request_error(is_private))
    raise next(filter(None, errors), None) or sealer.get_idle_error()


def _seal_batches(sealer: Sealer, requested: bool) -> None:
    """Advance the sealings. If the run is `requested`, wait for drones that are only briefly absent."""
    home = sealer.cohort.home
    status = sealer.cohort.status
    settings = home.settings
    start_time = time.monotonic()
    while True:
        sealer.advance_sealings()
        status.exclusion_reasons = dict(sealer.cohort.exclusion_reasons)
        elapsed_s = time.monotonic() - start_time
        error = sealer.get_pending_error()
        if error is None and requested and elapsed_s < settings.settle_s and sealer.list_unanswered_names():
            error = sealer.get_idle_error()
        elif error is None or not requested or elapsed_s + error.retry_s > settings.settle_s + 2 * settings.patience_s:
            return
        status.set_state("waiting", error.reason, error.hint, error.awaited_names)
        status.sleep_unless_stopped(_POLL_INTERVAL_S)


def _execute_run(runner: AggregationRunner, plan: RunPlan, backbone: Backbone, strategies: Strategies) -> None:
    home = runner.cohort.home
    status = runner.cohort.status
    federation = SecureFederation(runner, plan, strategies)

    def score_parent(parent: Model) -> dict[str, Any]:
        if not plan.online_batch_ids:
            return {"balanced_accuracy": None}
        labels = list(map(Label.parse, model.metrics["pictures"]))
        if plan.noise_multiplier:
            return score_private_model(federation, parent, labels, plan.total_noise_multiplier)
        return score_model(federation, parent, labels)

    status.begin_run(plan.run_id)
    try:
        model = _train_model(home, plan, federation, backbone, status)
        for name in plan.objects:
            if name not in model.objects:
                log.warning("%s is excluded, since no batch has %d images of it", name, MIN_SAMPLE_COUNT)
        round_count = federation.round_count + (0 if plan.noise_multiplier else 1)  # A sealing is an aggregation too.
        summary = RunSummary(
            plan.batch_ids, plan.cohort, round_count, plan.get_elapsed_seconds(), bool(plan.noise_multiplier)
        )
        register_model(home, model, summary, score_parent)
    except BatchUnavailableError:
        raise
    except (FleetError, InputError) as error:
        home.runs.abandon_run()
        home.audit.record_event("server", "abandoned run", f"{plan.run_id}: {error}")
        raise
    finally:
        status.is_running = False


def _train_model(
    home: ServerHome, plan: RunPlan, federation: SecureFederation, backbone: Backbone, status: TrainingStatus
) -> Model:
    recipe = plan.build_recipe()
    progress = status.report_progress
    if plan.noise_multiplier:
        return train_private_model(
            federation, backbone, recipe, plan.objects, plan.total_noise_multiplier, progress=progress
        )
    totals = [home.batches.load_totals(batch_id) or {} for batch_id in plan.batch_ids]
    indices = list(map(plan.batch_ids.index, plan.online_batch_ids))
    return train_from_batches(
        totals, backbone, recipe, OnlineBatches(federation, indices) if indices else None, progress
    )


def _make_request_error(is_private: bool) -> WaitingError:
    hint = "run `skymend server train`"
    if is_private:
        reason = "each private run spends budget, so none starts automatically"
        return WaitingError(reason, hint, code="privacy_run_not_requested")
    return WaitingError("automatic training is off", hint, code="training_not_requested")


app = make_server_app(TrainingStatus())
