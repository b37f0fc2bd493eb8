"""Decides whether a run's model replaces the current one, and registers it either way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from skymend_common.model.model import Model
from skymend_common.training.batch_checks import find_lost_capabilities, inherit_missing_parts, score_batch
from skymend_common.utils.database import get_utc_timestamp
from skymend_common.utils.errors import InputError
from skymend_server.state.batches import BatchState
from skymend_server.state.home import ServerHome
from skymend_server.state.registry import ModelRecord

Rescore = Callable[[Model], dict[str, Any]]
"""Scores an earlier model on the held-out images of the run's drones."""


@dataclass(frozen=True)
class RunSummary:
    batch_ids: Sequence[int]
    cohort: Sequence[str]
    """The drones that took part in the run's rounds."""
    round_count: int
    elapsed_s: float
    is_private: bool = False


class _Decision(NamedTuple):
    is_promoted: bool
    note: str


def register_model(home: ServerHome, model: Model, run: RunSummary, rescore: Rescore) -> ModelRecord:
    """Store `model` as the next version, make it current if it passes every check, and return its record."""
    parent_version = home.registry.get_current_version()
    decision = _Decision(True, "the first model")
    if parent_version:
        model, decision = _review_model(home, model, run, home.registry.get_record(parent_version), rescore)
    record = ModelRecord(
        version=home.registry.get_next_version(),
        parent=parent_version,
        created=get_utc_timestamp(),
        cohort=sorted(run.cohort),
        rounds=run.round_count,
        seconds=round(run.elapsed_s, 1),
        promoted=decision.is_promoted,
        note=decision.note,
        scores=model.metrics["scores"],
        metrics=model.metrics,
        batches=sorted(run.batch_ids),
    )
    record = home.registry.add_model(model, record)
    action = "promoted model" if record.promoted else "held back model"
    home.audit.record_event("server", action, f"{record.version}: {record.note}")
    return record


def restore_baseline(home: ServerHome) -> None:
    """After a batch is dropped, make an earlier model current if it was trained on exactly the remaining batches."""
    if not (version := home.registry.get_current_version()):
        return
    baseline = _find_baseline(home, home.registry.get_record(version), _get_batch_ids(home, "dropped"))
    if baseline is None or baseline.version == version or home.registry.get_file_error(baseline.version):
        return
    if set(baseline.batches) == _get_batch_ids(home, "active"):
        home.registry.set_current_version(baseline.version)
        home.audit.record_event("server", "restored model", f"{baseline.version}: it has no dropped batch")


def _review_model(
    home: ServerHome, model: Model, run: RunSummary, current: ModelRecord, rescore: Rescore
) -> tuple[Model, _Decision]:
    """Return `model` with any decoder that it inherits, and whether it replaces `current`.

    The baseline of the comparison is the model that would be current if the dropped batches had never been sealed.
    """
    dropped_ids = _get_batch_ids(home, "dropped")
    baseline = _find_baseline(home, current, dropped_ids)
    try:
        current_model = home.registry.load_model(current.version)
        baseline_model = current_model if baseline is current else None
        if baseline and baseline is not current:
            baseline_model = home.registry.load_model(baseline.version)
    except InputError as error:
        return model, _Decision(False, f"it cannot be compared: {error}")
    if baseline_model and baseline_model.backbone.digest == model.backbone.digest and not run.is_private:
        model = inherit_missing_parts(model, baseline_model)

    if chosen_version := home.registry.get_rollback_version(run.batch_ids):
        return model, _Decision(False, f"the operator rolled back from the same batches, to model {chosen_version}")
    if omitted_ids := set(current.batches) - dropped_ids - set(run.batch_ids):
        return model, _Decision(False, f"it lacks {_format_batches(omitted_ids)}, which model {current.version} has")
    is_repetition = sorted(run.batch_ids) == current.batches and model.recipe == current_model.recipe
    if is_repetition and set(run.cohort) < set(current.cohort):
        return model, _Decision(False, f"model {current.version} has the same batches, and had more drones online")
    if lost_names := _list_lost_capabilities(home, model, run, current_model, baseline_model):
        return model, _Decision(False, f"it lacks {', '.join(lost_names)}, which model {current.version} has")

    decision = _Decision(True, "the first model")
    if baseline and baseline_model:
        batch_decision = None if run.is_private else _compare_on_batches(home, model, run, baseline, baseline_model)
        decision = batch_decision or _compare_on_drones(model, baseline, baseline_model, rescore)
    if removed_ids := dropped_ids & set(current.batches):
        decision = decision._replace(note=f"without {_format_batches(removed_ids)}: {decision.note}")
    return model, decision


def _find_baseline(home: ServerHome, record: ModelRecord, dropped_ids: set[int]) -> ModelRecord | None:
    """Return `record` or its nearest ancestor that was trained on none of `dropped_ids`."""
    while dropped_ids & set(record.batches):
        if not record.parent:
            return None
        record = home.registry.get_record(record.parent)
    return record


def _list_lost_capabilities(
    home: ServerHome, model: Model, run: RunSummary, current_model: Model, baseline_model: Model | None
) -> list[str]:
    """Describe what `model` would lose, except through the removal of an object or of a batch by the operator."""
    lost = find_lost_capabilities(baseline_model, model) if baseline_model else []
    is_complete = all(set(home.batches.get_batch(batch_id).drones) <= set(run.cohort) for batch_id in run.batch_ids)
    if baseline_model is not current_model and not is_complete:
        # A decoder is trained only by drones that are online, so its absence may not be due to the dropped batch.
        candidates = find_lost_capabilities(current_model, model)
        lost += [item for item in candidates if item.kind == "decoder" and item.object in model.objects]
    removed_objects = set(current_model.objects) - set(home.settings.objects)
    return list(dict.fromkeys(str(item) for item in lost if item.object not in removed_objects))


def _compare_on_batches(
    home: ServerHome, model: Model, run: RunSummary, baseline: ModelRecord, baseline_model: Model
) -> _Decision | None:
    """Compare both models on each batch's sealed totals. Return None if no batch can score both."""
    backbones = model.backbone, baseline_model.backbone
    if len({(backbone.feature_network, backbone.tile_px) for backbone in backbones}) > 1:
        return None
    scored_ids = []
    for batch_id in run.batch_ids:
        if (totals := home.batches.load_totals(batch_id)) is None:
            continue
        score = score_batch(model, totals)
        baseline_score = score_batch(baseline_model, totals)
        if score is None or baseline_score is None:
            continue
        if score.balanced_accuracy < baseline_score.balanced_accuracy - baseline_score.tolerance:
            return _Decision(
                False,
                f"about {score.balanced_accuracy:.0%} on batch {batch_id}, "
                f"against {baseline_score.balanced_accuracy:.0%} for model {baseline.version}",
            )
        scored_ids.append(batch_id)
    note = f"no worse than model {baseline.version} on {_format_batches(scored_ids)}"
    return _Decision(True, note) if scored_ids else None


def _compare_on_drones(model: Model, baseline: ModelRecord, baseline_model: Model, rescore: Rescore) -> _Decision:
    """Compare on the drones' held-out images. With another backbone, the baseline's stored score stands in."""
    baseline_scores = baseline.scores
    if baseline_model.backbone.digest == model.backbone.digest:
        baseline_scores = rescore(replace(baseline_model, recipe=model.recipe))
    accuracy = model.metrics["scores"]["balanced_accuracy"]
    baseline_accuracy = baseline_scores["balanced_accuracy"]
    if accuracy is None or baseline_accuracy is None:
        is_unscored = baseline_accuracy is None and (
            accuracy is not None or baseline.scores["balanced_accuracy"] is None
        )
        return _Decision(is_unscored, f"too few validation images to compare it with model {baseline.version}")
    note = f"{accuracy:.1%} against {baseline_accuracy:.1%} for model {baseline.version}"
    return _Decision(accuracy >= baseline_accuracy, note)


def _get_batch_ids(home: ServerHome, state: BatchState) -> set[int]:
    return {batch.batch_id for batch in home.batches.list_batches(state)}


def _format_batches(batch_ids: Sequence[int] | set[int]) -> str:
    return f"{'batch' if len(batch_ids) == 1 else 'batches'} {', '.join(map(str, sorted(batch_ids)))}"
