from dataclasses import replace

import numpy as np
import pytest

from skymend_client.inference.detector import Detector
from skymend_client.inference.mask_verdicts import compute_mask_verdict, uses_mask_verdict
from skymend_client.inference.prediction import predict_files
from skymend_client.training.dataset import scan
from skymend_client.training.evaluation import evaluate_examples
from skymend_common.model.model import Model


@pytest.fixture(scope="module")
def model(town_model):
    return replace(Model.load(town_model), transformer=None)


@pytest.fixture(scope="module")
def masks_only_model(model):
    return replace(model, head=replace(model.head, fbls={}))


@pytest.fixture(scope="module")
def road_examples(town_data):
    return [example for example in scan([town_data]) if example.object == "road"][::4]


def replace_decoder_settings(model, settings):
    return replace(model, masks=replace(model.masks, settings=settings))


def test_predict_and_evaluate_give_verdict_from_mask_without_classifier(masks_only_model, road_examples):
    predictions = predict_files(masks_only_model, [example.path for example in road_examples])
    is_correct = [actual.damaged is example.damaged for actual, example in zip(predictions, road_examples, strict=True)]
    assert {example.damaged for example in road_examples} == {False, True}
    assert np.mean(is_correct) >= 0.9
    assert evaluate_examples(masks_only_model, road_examples)["accuracy"] == pytest.approx(np.mean(is_correct))


def test_predict_gives_no_verdict_from_format_1_decoder(masks_only_model, road_examples):
    keys = ("objects", "thresholds", "shrink", "views", "metrics")
    settings = {"format": 1} | {key: masks_only_model.masks.settings[key] for key in keys}
    [prediction] = predict_files(replace_decoder_settings(masks_only_model, settings), [road_examples[0].path])
    assert (prediction.damaged, prediction.damage_probability) == (None, None)
    assert prediction.damage_ratio is not None


def test_mask_joins_classifier_only_for_cracks(model):
    assert not uses_mask_verdict(Detector(model), "road")
    settings = model.masks.settings | {"cracks": [name == "road" for name in model.masks.objects]}
    assert uses_mask_verdict(Detector(replace_decoder_settings(model, settings)), "road")


@pytest.mark.parametrize(
    ("has_crack", "classifier_probability", "expected"),
    [(True, 0.3, True), (False, 0.7, False), (True, 0.01, False), (False, 0.99, True)],
)
def test_mask_overrides_only_uncertain_classifier(model, has_crack, classifier_probability, expected):
    mask = np.zeros((128, 128), bool)
    mask[60:66] = has_crack
    assert compute_mask_verdict(Detector(model), "road", mask, classifier_probability)[0] is expected
