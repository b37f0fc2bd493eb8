"""The transformer head: its sample of images, its steps, and its part in `predict`, `adapt` and the model file."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from skymend_client.inference.classification import classify_images, embed_images
from skymend_client.training.adaptation import adapt_model, transfer_support_set
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example, scan
from skymend_client.training.episode_views import embed_augmented_views
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.ensemble import HeadEnsemble
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.training.schedule import train_model
from skymend_common.training.steps import Step
from tests.support.training_protocol import RecordingClient

RECIPE = Recipe.preset(
    "fast", components=24, meta_rounds=1, transformer_images=20, masks={"steps": 0}, surfaces={"rounds": 0}
)


@pytest.fixture(scope="module")
def examples(town_data):
    return [example for example in scan([town_data]) if example.object in ("lawn", "road") and not example.region]


@pytest.fixture(scope="module")
def recorders(examples):
    backbone = load_backbone(Recipe())
    return [RecordingClient(LocalClient(examples[start::2], backbone)) for start in (0, 1)]


@pytest.fixture(scope="module")
def model(recorders):
    return train_model(LocalFederation(recorders), load_backbone(Recipe()), RECIPE, ["lawn", "road"])


@pytest.fixture
def roofs(town_data, tmp_path):
    """Copies of six roof images, as examples of a novel object."""
    paths = [example.path for example in scan([town_data]) if example.object == "roof"][:6]
    return [Example(shutil.copy(path, tmp_path / f"{index}{path.suffix}"), "shed") for index, path in enumerate(paths)]


def test_rounds_refine_the_sealed_sample(model, recorders):
    responses = [{request.step: response for request, response in recorder.exchanges} for recorder in recorders]
    totals = [response[Step.LEAST_SQUARES]["transformer/"] for response in responses]
    counts = sum(total.sample_count * total.arrays["counts"] for total in totals)
    assert counts == pytest.approx(model.transformer.head.prototypes.sample_counts)


def test_each_label_is_sampled_to_its_limit(model):
    label_count = len(model.metrics["pictures"])
    assert min(model.metrics["pictures"].values()) >= RECIPE.transformer_images
    assert model.transformer.head.prototypes.sample_counts.sum() == RECIPE.transformer_images * label_count
    assert model.transformer.objects == model.objects
    assert model.transformer.head.damage_objects == model.head.damage_objects


def test_zero_images_trains_no_transformer_head(recorders):
    recipe = RECIPE.model_copy(update={"transformer_images": 0})
    assert train_model(LocalFederation(recorders), load_backbone(Recipe()), recipe, ["lawn"]).transformer is None


def test_stored_model_keeps_predictions(model, examples):
    paths = [example.path for example in examples[::12]]
    _, expected = classify_images(model, paths)
    _, restored = classify_images(Model.from_bytes(model.to_bytes(backbone=False), model.backbone), paths)
    _, without_transformer = classify_images(replace(model, transformer=None), paths)
    assert list(restored.object) == [example.object for example in examples[::12]]
    assert np.array_equal(restored.damage_probability, expected.damage_probability, equal_nan=True)
    assert not np.allclose(restored.damage_probability, without_transformer.damage_probability, equal_nan=True)


def test_ensemble_of_equal_heads_equals_head(model, examples):
    _, features = embed_images(replace(model, transformer=None), [example.path for example in examples])
    expected = model.head.predict_features(features)
    actual = HeadEnsemble(model.head, model.head).predict_features(np.hstack([features, features]))
    assert list(actual.object) == list(expected.object)
    assert list(actual.damaged) == list(expected.damaged)
    assert actual.damage_probability == pytest.approx(expected.damage_probability, abs=1e-5, nan_ok=True)


def test_adaptation_transfers_without_its_images(model, roofs):
    adapted = Model.from_bytes(adapt_model(model, roofs[:3]).to_bytes())
    for example in roofs[:3]:
        example.path.unlink()
    transferred = transfer_support_set(adapted, model)
    assert transferred.transformer.objects == transferred.objects == ("lawn", "road", "shed")
    assert set(classify_images(transferred, [example.path for example in roofs[3:]])[1].object) == {"shed"}


def test_transfer_from_model_without_transformer_needs_images(model, roofs, caplog):
    adapted = adapt_model(replace(model, transformer=None), roofs[:2])
    assert transfer_support_set(adapted, model).transformer.objects == ("lawn", "road", "shed")
    roofs[0].path.unlink()
    transferred = transfer_support_set(adapted, model)
    assert transferred.objects == ("lawn", "road", "shed")
    assert transferred.transformer is None
    assert str(roofs[0].path) in caplog.text


def test_unreadable_image_keeps_its_features_as_view(model, roofs, tmp_path, monkeypatch):
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    roofs[0].path.unlink()
    features = np.ones((2, model.backbone.feature_count), np.float32)
    views = embed_augmented_views(roofs[:2], [b"first", b"second"], features, model.backbone)
    assert [np.array_equal(view, features[0]) for view in views] == [True, False]
