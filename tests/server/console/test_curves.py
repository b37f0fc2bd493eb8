from hypothesis import given
from hypothesis import strategies as st

from skymend_server.console.curves import convert_model_curves, convert_run_curves

OBJECT_NAMES = st.lists(
    st.sampled_from(["roof", "solar panel", "loss", "roof loss", "straße"]), min_size=1, unique=True
)


@given(OBJECT_NAMES, st.lists(st.floats(0, 1), min_size=1, max_size=5))
def test_run_and_model_curves_are_equal_for_any_object_names(objects, values):
    metrics = {"loss": values, "accuracy": values[::-1]}
    run = {
        "episodes": {"all loss": values},
        "least-squares": {f"{name} {key}": curve for name in objects for key, curve in metrics.items()},
    }
    model = {"meta-learner": {"loss": values}} | {f"FBLS {name}": metrics for name in objects}
    expected = {
        "meta-learner": {"loss": {"all": values}},
        "FBLS": {key: dict.fromkeys(objects, curve) for key, curve in metrics.items()},
    }
    assert convert_run_curves(run) == convert_model_curves(model) == expected


def test_run_curves_drop_other_metrics_and_keep_unknown_steps():
    assert convert_run_curves({"private.descent": {"all judges": [1]}, "new": {"all loss": [2]}}) == {
        "new": {"loss": {"all": [2]}}
    }
