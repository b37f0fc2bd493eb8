"""The names that training stores or sends. The trainer tests pin mask and CNN steps."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from skymend_client.inference.feature_cache import FeatureCache
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import Backbone
from skymend_common.model.labels import enumerate_labels
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.privacy.schedule import BUDGET_FRACTIONS, train_private_model
from skymend_common.privacy.statistics import compute_bounded_sums, count_correct_predictions
from skymend_common.training.exchange import PartialSum, Request
from skymend_common.training.schedule import train_model
from skymend_common.training.steps import CNN_STEPS, MASK_STEPS, SETTINGS_TYPES, Step
from skymend_common.utils.errors import FleetError
from tests.support.errors import raises_error
from tests.support.training_protocol import (
    FEATURE_COUNT,
    PINNED_KEYS,
    RecordingClient,
    assert_pinned_keys,
    generate_samples,
)

BACKBONE = Backbone(32, FEATURE_COUNT, b"", b"")
RECIPE = Recipe.preset("fast", components=8, enhancement_nodes=4, meta_rounds=1, fbls_rounds=1, masks={"steps": 0})
OBJECTS = ["lawn", "roof"]


class NoiselessPrivateClient(FeatureClient):
    def handle_request(self, request):
        if request.step == Step.SCORE:
            confusion = super().handle_request(request)["all"].arrays["confusion"]
            return {"all": PartialSum(MIN_SAMPLE_COUNT, count_correct_predictions(request, confusion))}
        label_indices = np.array([request.settings["labels"].index(str(label)) for label in self.labels])
        return {"all": PartialSum(MIN_SAMPLE_COUNT, compute_bounded_sums(request, self.features, label_indices))}


@pytest.fixture
def samples():
    return generate_samples({"lawn": 20, "roof/intact": 20, "roof/damaged": 20})


def test_step_values_are_pinned():
    assert set(Step) == SETTINGS_TYPES.keys() == PINNED_KEYS.keys()


def test_label_strings_are_pinned():
    assert list(map(str, enumerate_labels(["roof"]))) == ["roof", "roof/intact", "roof/damaged"]


def test_default_run_keys_are_pinned(samples):
    recorder = RecordingClient(FeatureClient(*samples))
    model = train_model(LocalFederation([recorder]), BACKBONE, RECIPE, OBJECTS)
    other_steps = {Step.CELL_GRADIENT} | MASK_STEPS | CNN_STEPS | (BUDGET_FRACTIONS.keys() - {Step.SCORE})
    assert assert_pinned_keys(recorder) == PINNED_KEYS.keys() - other_steps
    assert list(model.metrics) == ["pictures", "curves", "scores"]
    assert list(model.metrics["curves"]) == ["FBLS roof", "meta-learner"]
    assert list(model.metrics["scores"]) == [
        "pictures",
        "balanced_accuracy",
        "accuracy",
        "object_balanced_accuracy",
        "unknown_share",
        "calibration_error",
        "recall",
        "confusion",
        "object_confusion",
        "held_out",
    ]
    assert list(model.metrics["scores"]["confusion"]) == ["truth", "predicted", "counts"]


def test_private_run_keys_are_pinned(samples):
    recorder = RecordingClient(NoiselessPrivateClient(*samples))
    train_private_model(LocalFederation([recorder]), BACKBONE, RECIPE, OBJECTS, noise_multiplier=0.1)
    score_request, score_response = recorder.exchanges.pop()
    assert (score_request.step, list(score_response["all"].arrays)) == (Step.SCORE, ["correct", "wrong"])
    assert assert_pinned_keys(recorder) == BUDGET_FRACTIONS.keys() - {Step.SCORE}


def test_label_dependent_keys_are_pinned(samples):
    recorder = RecordingClient(FeatureClient(*samples, split_values=np.linspace(0, 1, 60) * 7 % 1))
    train_model(LocalFederation([recorder]), BACKBONE, RECIPE.model_copy(update={"held_out": 0.2}), OBJECTS)
    responses = {request.step: response for request, response in recorder.exchanges}
    keys = {step: {name: " ".join(total.arrays) for name, total in sums.items()} for step, sums in responses.items()}
    class_names = "class//lawn", "class/roof/roof/intact", "class/roof/roof/damaged"
    assert keys[Step.SEAL] == {
        **{f"{space}/{name}": "count sum squares" for space in ("tiles", "held-out") for name in class_names},
        **dict.fromkeys(["tiles/products//0", "tiles/products/roof/0"], "products"),
        **dict.fromkeys(["tiles/total//6", "tiles/files//", "tiles/files/roof/"], ""),
    }
    assert keys[Step.LEAST_SQUARES] == {"tiles/": "counts gradient", "roof": "counts node_sums gradient loss accuracy"}


def test_client_rejects_unknown_step(samples):
    with raises_error("training_step_unknown", "'future-step'", error_type=FleetError):
        FeatureClient(*samples).handle_request(Request("future-step"))


def test_backbone_members_are_pinned():
    members = BACKBONE.to_members()
    assert list(members) == ["backbone.json", "backbone.onnx", "maps.onnx"]
    assert json.loads(members["backbone.json"]) == {"tile_px": 32, "width": FEATURE_COUNT}
    assert Backbone.from_bytes(BACKBONE.to_bytes()) == BACKBONE


def test_feature_cache_schema_is_pinned(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path))
    with FeatureCache("a" * 64) as cache:
        cache.put_features(b"digest", np.ones(1, np.float32))
    with closing(sqlite3.connect(tmp_path / "features" / f"{'a' * 32}.sqlite")) as database:
        assert database.execute("SELECT picture, value FROM features").fetchall() == [(b"digest", b"\0\0\x80?")]
