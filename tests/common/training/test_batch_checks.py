"""Scores, contradictions and lost capabilities from sealed totals, and the scores of a private run."""

from dataclasses import replace

import numpy as np
import pytest

from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.labels import Label
from skymend_common.model.mask_network import MaskDecoder
from skymend_common.model.recipe import Recipe
from skymend_common.privacy.schedule import BUDGET_FRACTIONS, score_private_model
from skymend_common.privacy.statistics import count_correct_predictions
from skymend_common.training.batch_checks import (
    find_contradicting_batches,
    find_lost_capabilities,
    inherit_missing_parts,
    score_batch,
)
from skymend_common.training.exchange import PartialSum
from skymend_common.training.schedule import score_model
from skymend_common.training.steps import Step
from tests.support.feature_batches import RECIPE, create_backbone, seal_batch, train_on_batches
from tests.support.training_protocol import generate_samples

ROOF_COUNTS = {"roof/intact": 100, "roof/damaged": 100}
COUNTS = {"lawn": 100, **ROOF_COUNTS}


def create_client(counts=COUNTS, seed=0, flipped_fraction=0, shift=0, separation=3.0):
    features, labels = generate_samples(counts, seed, separation)
    is_flipped = np.random.default_rng(seed).random(len(labels)) < flipped_fraction
    labels = [
        Label(label.object, not label.damaged) if flip and label.damaged is not None else label
        for label, flip in zip(labels, is_flipped, strict=True)
    ]
    return FeatureClient(features + shift, labels)


def create_decoder(**mask_counts):
    metrics = {name: {"mask_count": count} for name, count in mask_counts.items()}
    return MaskDecoder(b"", {"objects": list(mask_counts), "metrics": metrics})


@pytest.fixture(scope="module")
def model():
    return train_on_batches([create_client()])


@pytest.mark.parametrize("counts, flipped_fraction", [(COUNTS, 0), (COUNTS, 1), ({"roof": 200}, 0)])
def test_batch_score_is_near_measured_score(counts, flipped_fraction):
    model = train_on_batches([create_client(counts, flipped_fraction=flipped_fraction)])
    client = create_client(seed=1)
    expected = score_model(LocalFederation([client]), model, list(map(Label.parse, COUNTS)))["balanced_accuracy"]
    score = score_batch(model, seal_batch(client))
    assert score.balanced_accuracy == pytest.approx(expected, abs=score.tolerance)
    assert not score.is_held_out


def test_batch_score_uses_held_out_means(model):
    training, held_out = create_client(seed=1), create_client(seed=2, flipped_fraction=1)
    features = np.vstack([training.features, held_out.features])
    client = FeatureClient(features, training.labels + held_out.labels, np.repeat([1, 0], len(training.labels)))
    score = score_batch(model, seal_batch(client, RECIPE.model_copy(update={"held_out": 0.5})))
    assert score.is_held_out
    assert score.recalls["roof/damaged"] < 0.2


def test_batch_of_other_features_has_no_score(model):
    assert score_batch(replace(model, backbone=create_backbone(7)), seal_batch(create_client())) is None
    assert score_batch(model, seal_batch(create_client(), Recipe.preset("cnn"))) is None


@pytest.mark.parametrize(
    "options, is_contradicting",
    [
        ({"flipped_fraction": 1, "counts": dict.fromkeys(ROOF_COUNTS, 20)}, True),
        ({"flipped_fraction": 0.7, "counts": dict.fromkeys(ROOF_COUNTS, 2000)}, True),
        ({"flipped_fraction": 1, "shift": 3}, True),
        ({"flipped_fraction": 1, "counts": {"roof/intact": 200}}, True),
        ({}, False),
        ({"shift": 3}, False),
        ({"shift": 3, "counts": {"roof/intact": 200}}, False),
        ({"counts": {"roof": 50, "road": 50}}, False),
        ({"separation": 0}, False),
    ],
)
def test_only_flipped_batch_contradicts(options, is_contradicting):
    batches = {1: seal_batch(create_client()), 2: seal_batch(create_client(seed=1, **options))}
    assert list(find_contradicting_batches(batches)) == ([2] if is_contradicting else [])


def test_trusted_batch_is_never_flagged():
    batches = {1: seal_batch(create_client()), 2: seal_batch(create_client(seed=1, flipped_fraction=1))}
    assert list(find_contradicting_batches(batches, [2])) == [1]
    assert not find_contradicting_batches(batches, [1, 2])


def test_lost_capabilities_are_listed_once(model):
    parent = replace(model, masks=create_decoder(roof=20, lawn=20))
    lost = find_lost_capabilities(parent, train_on_batches([create_client({"roof": 50})]))
    assert lost == [("lawn", "object"), ("roof", "verdict"), ("roof", "decoder")]
    assert not find_lost_capabilities(model, parent)


@pytest.mark.parametrize("mask_count, is_inherited", [(0, True), (15, True), (20, False), (30, False)])
def test_decoder_is_inherited_from_absent_batches(model, mask_count, is_inherited):
    parent = replace(model, masks=create_decoder(roof=20))
    candidate = replace(model, recipe=Recipe(), masks=create_decoder(roof=mask_count) if mask_count else None)
    assert (inherit_missing_parts(candidate, parent).masks is parent.masks) == is_inherited


class NoisyScoreClient:
    def __init__(self, client, noise_multiplier):
        self._client = client
        self._noise_std = noise_multiplier / BUDGET_FRACTIONS[Step.SCORE] ** 0.5
        self._rng = np.random.default_rng(0)

    def handle_request(self, request):
        sums = count_correct_predictions(request, self._client.handle_request(request)["all"].arrays["confusion"])
        return {"all": PartialSum(1, {key: self._rng.normal(value, self._noise_std) for key, value in sums.items()})}


def test_private_score_is_unbiased_and_within_its_margin(model):
    client = create_client(dict.fromkeys(ROOF_COUNTS, 60), seed=1, separation=1.5)
    labels = list(map(Label.parse, ROOF_COUNTS))
    expected = score_model(LocalFederation([client]), model, labels)["balanced_accuracy"]
    federation = LocalFederation([NoisyScoreClient(client, 1.5)])
    summaries = [score_private_model(federation, model, labels, 1.5) for _ in range(100)]
    errors = np.array([summary["balanced_accuracy"] - expected for summary in summaries])
    assert expected < 0.85
    assert abs(errors.mean()) < 0.02
    assert np.mean(np.abs(errors) <= [summary["margin"] for summary in summaries]) > 0.9
    noisy_federation = LocalFederation([NoisyScoreClient(client, 30)])
    assert score_private_model(noisy_federation, model, labels, 30)["balanced_accuracy"] is None
