"""Convert the learning curves of a live run and of a stored model to one structure."""

from collections.abc import Iterable, Mapping

from skymend_common.training.steps import STAGE_NAMES

RecordedCurves = Mapping[str, Mapping[str, list[float]]]
Curves = dict[str, dict[str, dict[str, list[float]]]]
"""Per-round values, keyed by stage, then by "accuracy" or "loss", then by object or "all"."""


def convert_run_curves(recorded: RecordedCurves) -> Curves:
    """Convert the curves of a training status, which are keyed as {"least-squares": {"roof loss": [...]}}."""
    return _group_curves(
        (STAGE_NAMES.get(step, step), *name.rpartition(" ")[::2], values)
        for step, curves in recorded.items()
        for name, values in curves.items()
    )


def convert_model_curves(recorded: RecordedCurves) -> Curves:
    """Convert the curves of a model, which are keyed as {"FBLS roof": {"loss": [...]}}."""
    return _group_curves(
        (*title.partition(" ")[::2], metric, values)
        for title, curves in recorded.items()
        for metric, values in curves.items()
    )


def _group_curves(rows: Iterable[tuple[str, str, str, list[float]]]) -> Curves:
    curves: Curves = {}
    for stage, object_name, metric, values in rows:
        if metric in ("accuracy", "loss"):
            curves.setdefault(stage, {}).setdefault(metric, {})[object_name or "all"] = values
    return curves
