"""Accuracy on real aerial images: train on a subset of each train split, and score on a subset of its test split."""

import pytest

from skymend.simulation.dealing import partition_dirichlet
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.evaluation import evaluate_examples
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import train_model

STRIDES = {"objects": 1, "roof-collapse": 4}
"""Every n-th image of each data set is used, which keeps the test short."""


def load_subset(real_data, dataset, split):
    return scan([real_data / "pictures" / dataset / split])[:: STRIDES[dataset]]


@pytest.fixture(scope="module")
def fleet_model(real_data):
    """The fast preset, trained on four clients with a non-IID partition."""
    recipe = Recipe.preset("fast")
    backbone = load_backbone(recipe)
    examples = [example for dataset in STRIDES for example in load_subset(real_data, dataset, "train")]
    clients = [LocalClient(partition, backbone) for partition in partition_dirichlet(examples, drone_count=4, skew=0.1)]
    objects = sorted({example.object for example in examples})
    return train_model(LocalFederation(clients, MIN_SAMPLE_COUNT), backbone, recipe, objects)


def test_object_accuracy_on_real_images(real_data, fleet_model):
    scores = evaluate_examples(fleet_model, load_subset(real_data, "objects", "test"))
    assert scores["balanced_accuracy"] > 0.90
    assert scores["unknown_share"] < 0.02


def test_damage_accuracy_on_real_images(real_data, fleet_model):
    scores = evaluate_examples(fleet_model, load_subset(real_data, "roof-collapse", "test"))
    assert scores["balanced_accuracy"] > 0.93
    assert scores["calibration_error"] < 0.05
