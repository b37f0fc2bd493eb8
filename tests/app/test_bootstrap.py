"""A bootstrapped model in every command that takes a model. The inspector's page covers its repair list."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import skymend
from skymend import Model, Recipe
from skymend_client.inference.detector import Detector
from tests.support.bootstrapped_town import get_bootstrapped_town, shorten_schedule
from tests.support.errors import raises_error
from tests.support.stub_backbone import SCENE_COLOURS, build_stub_backbone, write_scenes
from tests.support.stub_siglip import write_stub_siglip


@pytest.fixture(scope="module")
def directory(create_once):
    return get_bootstrapped_town(create_once)


@pytest.fixture
def bootstrap_stripes(tmp_path, monkeypatch):
    """Bootstrap on striped images with a stub backbone. Its arguments are the stub's colours and the objects."""
    shorten_schedule(monkeypatch)
    monkeypatch.setattr("skymend.api.bootstrapping.load_backbone", lambda recipe: build_stub_backbone())
    scenes = write_scenes(tmp_path / "scenes", 2)

    def run_bootstrap(colours, objects=()):
        weights = write_stub_siglip(tmp_path / "siglip", colours)
        return skymend.bootstrap(scenes, tmp_path / "a.model", objects=objects, vision_language_model=weights)

    return run_bootstrap


def test_bootstrap_stores_no_labels(directory):
    model = Model.load(directory / "site.model")
    assert sorted(path.name for path in directory.iterdir()) == ["photos", "siglip", "site.model"]
    assert {path.suffix for path in (directory / "photos").iterdir()} == {".JPG"}
    assert model.lineage["made_by"] == "bootstrap"
    assert model.lessons is None and not model.metrics["pictures"] and "scores" not in model.metrics
    assert model.recipe == Recipe.preset("fast")
    assert model.metrics["methods"] == {
        "roof": ["anomalies"],
        "road": ["cracks", "anomalies"],
        "lawn": ["bare ground"],
        "other": [],
    }


def test_adapted_labels_replace_anomalies_and_transfer_to_fleet_model(directory, town_data, town_model, tmp_path):
    for condition in ("intact", "damaged"):
        (tmp_path / "labels/roof" / condition).mkdir(parents=True)
        for path in sorted(town_data.glob(f"roof/{condition}/*.jpg"))[:2]:
            (tmp_path / "labels/roof" / condition / path.name).write_bytes(path.read_bytes())
    adapted = skymend.adapt(directory / "site.model", tmp_path / "labels", tmp_path / "adapted.model")
    detector = Detector(Model.load(tmp_path / "adapted.model"))
    roof, road, lawn = map(detector.get_damage_support, ("roof", "road", "lawn"))
    assert roof.has_classifier and not roof.has_anomaly_model
    assert road.is_crack_decoder and road.has_anomaly_model and lawn.has_anomaly_model
    assert [row.damaged for row in skymend.predict(adapted, tmp_path / "labels/roof/damaged")] == [True, True]

    fleet_model = replace(Model.load(town_model), transformer=None)
    assert fleet_model.backbone.digest == adapted.backbone.digest
    transferred = skymend.adapt(fleet_model, [], tmp_path / "fleet.model", keep=adapted)
    assert len(transferred.lessons.labels) == 4 and transferred.anomalies is None


def test_bootstrap_finds_user_object_and_warns_of_absent_one(bootstrap_stripes, tmp_path, caplog):
    colours = {"lawn": SCENE_COLOURS["lawn"], "asphalt": SCENE_COLOURS["road"], "clay": SCENE_COLOURS["roof"]}
    model = bootstrap_stripes(colours, ["Court=a clay surface", "helipad"])
    assert model.objects == ("court", "lawn", "road") and "helipad" in caplog.text
    skymend.segment(tmp_path / "a.model", tmp_path / "scenes/0.jpg", tmp_path / "out")
    truth, predicted = (cv2.imread(str(tmp_path / name / "0.objects.png"), 0) for name in ("scenes", "out"))
    assert np.mean(np.array([0, 2, 3, 1])[truth] == predicted) > 0.95


def test_bootstrap_without_surface_keeps_existing_model(bootstrap_stripes, tmp_path):
    (tmp_path / "a.model").write_bytes(b"earlier")
    with raises_error("bootstrap_no_surface", "--object"):
        bootstrap_stripes({"water": (120, 120, 120)})
    assert (tmp_path / "a.model").read_bytes() == b"earlier"


def test_bootstrap_rejects_invalid_arguments(directory, tmp_path):
    photo = min((directory / "photos").iterdir())
    with raises_error("bootstrap_output_is_source", photo):
        skymend.bootstrap(directory / "photos", photo)
    with raises_error("bootstrap_recipe_unsupported", "cnn"):
        skymend.bootstrap(photo, tmp_path / "a.model", recipe=Recipe.preset("cnn"))
    with raises_error("bootstrap_no_source"):
        skymend.bootstrap([], tmp_path / "a.model")
