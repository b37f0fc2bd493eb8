from collections import Counter

import pytest

from skymend_client.review import retraining
from skymend_client.training.dataset import scan
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import no_op_progress
from tests.support.errors import raises_error


def test_retrain_learns_rare_damage_and_rejects_repeated_labels(town_data, caplog):
    label_counts = {"road/intact": 16, "road/damaged": 4, "other": 16, "roof/intact": 3}
    town_examples = scan([town_data])
    examples = []
    for label, count in label_counts.items():
        examples += [example for example in town_examples if str(example.label) == label][:count]
    examples_by_key = {str(index): example for index, example in enumerate(examples)}
    model, result = retraining.retrain_model(examples_by_key, None, no_op_progress)
    assert (sorted(model.objects), result.damage_objects) == (["other", "road", "roof"], ["road"])
    assert "no damage verdict" not in caplog.text
    assert list(result.to_json()) == ["rows", "held_out", "learned_from", "judged", "before", "after"]
    assert list(result.to_json()["rows"][0]) == ["object", "damaged", "count", "before", "after"]
    assert (list(model.lineage), model.lineage["made_by"]) == (["made_by", "created"], "review")
    with raises_error("review_no_new_labels", error_type=InputError):
        retraining.retrain_model(examples_by_key, model, no_op_progress)


@pytest.mark.parametrize(
    ("counts", "damage_objects", "expected_prefixes"),
    [
        ({"road": 30, "lawn": 30}, [], ["For a repair list"]),
        ({"road/damaged": 1, "road/intact": 9}, [], ["To find damage on road, label 3 more as damaged road"]),
        ({"road/damaged": 4, "road/intact": 4, "roof/intact": 1}, [], []),
        ({"road/damaged": 1}, ["road"], []),
    ],
)
def test_labelling_advice_names_missing_labels(counts, damage_objects, expected_prefixes):
    advice = retraining.get_labelling_advice(
        Counter({Label.parse(name): count for name, count in counts.items()}), damage_objects
    )
    assert all(text.startswith(prefix) for text, prefix in zip(advice, expected_prefixes, strict=True))
