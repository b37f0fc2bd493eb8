import shutil

import pytest

from skymend.api.learning import adapt, explain
from skymend_client.explanation.evidence import attribute_to_cells, list_damage_classifiers
from skymend_client.imaging.images import read_image
from skymend_common.model.fbls import sigmoid
from skymend_common.model.model import Model


@pytest.mark.parametrize("label", ["roof/damaged", "roof/intact", "road/damaged", "road/intact", "lawn/damaged"])
def test_contributions_add_up_to_verdict(town_model, town_data, label):
    model = Model.load(town_model)
    path = min((town_data / label).glob("*.jpg"))
    explanation = explain(model, path)
    assert sigmoid(explanation.log_odds) == pytest.approx(explanation.prediction.damage_probability, abs=1e-4)
    base_rate, *terms = explanation.contributions
    assert (sum(term.log_odds for term in terms) > 0) == explanation.prediction.damaged
    assert base_rate.name.startswith("Base rate")

    classifiers = list_damage_classifiers(model, explanation.prediction.object)
    cell_evidence, blurred_evidence = attribute_to_cells(classifiers, read_image(path))
    rule_evidence = sum(term.log_odds for term in terms if "rule" in term.name.lower())
    assert cell_evidence.sum() + blurred_evidence == pytest.approx(rule_evidence, abs=0.05)


def test_support_images_of_another_object_are_no_neighbours(town_model, town_data, tmp_path):
    (tmp_path / "data/lawn/intact").mkdir(parents=True)
    other_lawn_path, *lawn_paths = sorted((town_data / "lawn/intact").glob("*.jpg"))[:4]
    for path in lawn_paths:
        shutil.copy(path, tmp_path / "data/lawn/intact")
    model = adapt(town_model, tmp_path / "data", tmp_path / "adapted.model")
    assert explain(model, min((town_data / "road/damaged").glob("*.jpg"))).neighbours == []
    assert len(explain(model, other_lawn_path).neighbours) == 3
