"""train, predict, evaluate, adapt and explain, on the generated town."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

import skymend as api
from skymend.town import Town, write_labelled
from skymend_client.inference.embedder import Embedder
from skymend_common.model.backbone import load_backbone
from skymend_common.model.model import Model
from skymend_common.model.recipe import MOBILE_NET, Recipe
from tests.support.errors import assert_command_error, raises_error


@pytest.fixture(scope="module")
def town():
    return Town.generate(seed=7, solar=True)


@pytest.fixture(scope="module")
def test_data(town, tmp_path_factory):
    return write_labelled(town, tmp_path_factory.mktemp("test-data"), per_class=8, seed=7)


def assert_one_line_error(process, code, *values):
    """Assert that, apart from progress, standard error holds only the error line."""
    assert len([line for line in process.stderr.splitlines() if not line.endswith("...")]) == 1, process.stderr
    assert_command_error(process, code, *values)


def test_evaluate_scores_held_out_town_and_writes_plots(skymend, town_model, test_data, tmp_path):
    scores = json.loads(skymend("evaluate", town_model, test_data, "--json", "--plots", tmp_path).stdout)
    assert scores["balanced_accuracy"] > 0.7
    assert np.sum(scores["confusion"]["counts"]) == scores["pictures"] == 56
    assert scores["masks"]["lawn"]["f1"] > 0.6
    assert all(Image.open(tmp_path / name).width > 400 for name in ("confusion.png", "training.png"))


def test_predict_mask_mean_equals_damage_ratio(skymend, town_model, test_data, tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    Image.open(max((test_data / "lawn/damaged").glob("*.jpg"))).resize((203, 171)).save(image_directory / "lawn.PNG")
    Image.effect_noise((90, 50), 120).save(image_directory / "noise.png")
    (image_directory / "broken.jpg").write_bytes(b"\xff\xd8 not an image")
    process = skymend("predict", town_model, image_directory, "--json", "--masks", tmp_path / "masks")
    lawn, noise = map(json.loads, process.stdout.splitlines())
    assert "broken.jpg" in process.stderr
    assert "skipped 1 of 3" in process.stderr
    mask = np.asarray(Image.open(tmp_path / "masks/lawn.mask.png"))
    assert mask.shape == (171, 203)
    assert (lawn["object"], lawn["damaged"], lawn["damage_ratio"]) == ("lawn", True, np.mean(mask > 0))
    assert (noise["object"], noise["damaged"], noise["damage_probability"]) == ("unknown", None, None)
    assert Image.open(tmp_path / "masks/noise.mask.png").size == (90, 50)


def test_predict_rejects_mask_path_collisions(town_model, test_data, tmp_path):
    directory = test_data / "roof/damaged"
    with raises_error("masks_beside_images", error_type=api.InputError):
        api.predict(town_model, directory, masks=directory)
    duplicate_path = shutil.copy(next(directory.glob("*.jpg")), tmp_path)
    with raises_error("masks_name_clash", duplicate_path, error_type=api.InputError):
        api.predict(town_model, [directory, duplicate_path], masks=tmp_path / "masks")


def test_predict_applies_ratio_threshold(town_model, test_data):
    predictions = api.predict(town_model, test_data / "lawn", thresholds=["lawn=8%"])
    lawns = [prediction for prediction in predictions if prediction.object == "lawn"]
    assert [prediction.damaged for prediction in lawns] == [prediction.damage_ratio >= 0.08 for prediction in lawns]
    assert {prediction.damaged for prediction in lawns} == {True, False}


def test_predict_and_adapt_need_no_torch_network_or_cache(town_model, test_data, tmp_path):
    script = (
        "import sys, skymend as s; s.predict(s.adapt(*sys.argv[1:]), sys.argv[2]); assert 'torch' not in sys.modules"
    )
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "SKYMEND_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script, town_model, test_data, tmp_path / "m"], env=env, check=True)
    assert not (tmp_path / "cache/backbones").exists()


def test_adapt_transfers_support_set_to_newer_model(skymend, town, town_model, town_data, test_data, tmp_path):
    support_data = write_labelled(town, tmp_path / "support", per_class=3, objects=("solar",), seed=1)
    query_data = write_labelled(town, tmp_path / "query", per_class=12, objects=("solar",), seed=2)
    skymend("adapt", town_model, support_data, "--out", tmp_path / "local.model")
    before, after = (
        api.evaluate(path, test_data)["balanced_accuracy"] for path in (town_model, tmp_path / "local.model")
    )
    assert after > before - 0.04
    assert api.evaluate(tmp_path / "local.model", query_data)["accuracy"] > 0.8

    readapted_model = api.adapt(tmp_path / "local.model", support_data, tmp_path / "readapted.model")
    assert (
        len(readapted_model.lessons.labels)
        == len(Model.load(tmp_path / "readapted.model").lessons.rotated_features)
        == 3
    )
    shutil.rmtree(support_data)
    newer = api.train(town_data, tmp_path / "newer.model", recipe=Recipe(seed=1, meta_rounds=0, masks={"steps": 0}))
    transferred_model = api.adapt(newer, [], tmp_path / "transferred.model", keep=tmp_path / "readapted.model")
    assert transferred_model.lessons.rotated_features.keys() == readapted_model.lessons.rotated_features.keys()
    assert api.evaluate(transferred_model, query_data)["accuracy"] > 0.8


def test_explain_shows_rules_overlay_and_escaped_neighbours(skymend, town_model, town_data, test_data, page, tmp_path):
    image_path = shutil.copy(next((test_data / "roof/damaged").glob("*.jpg")), tmp_path / "<img src=x onerror=f()>.jpg")
    process = skymend("explain", town_model, image_path, "--data", town_data, "--out", tmp_path / "explanation")
    assert process.stdout.count("IF the roof looks like pattern") == 5
    assert process.stdout.count("similarity") == 5
    page.goto((tmp_path / "explanation/explanation.html").rename(tmp_path / "moved.html").as_uri())
    *terms, total = map(float, page.locator("#contributions td.number").all_inner_texts())
    assert sum(terms) == pytest.approx(total, abs=0.04)
    assert image_path.name in page.inner_text("h1")
    illustrated_rule_count = 5 - process.stdout.count("pattern T")  # The transformer's rules have no example.
    loaded_count = page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
    assert loaded_count == 7 + illustrated_rule_count


@pytest.mark.parametrize("corruption", ["truncated", "flipped", "foreign", "newer", "missing"])
def test_predict_rejects_invalid_model_in_one_line(skymend, town_model, test_data, tmp_path, corruption):
    content = town_model.read_bytes()
    path = tmp_path / "bad.model"
    newer = io.BytesIO()
    with zipfile.ZipFile(newer, "w") as archive:
        archive.writestr("manifest.json", '{"format": 99}')
    flipped = content[:99_999] + bytes([content[99_999] ^ 1]) + content[100_000:]
    if corruption != "missing":
        path.write_bytes(
            {"truncated": content[:-99], "flipped": flipped, "foreign": b"", "newer": newer.getvalue()}[corruption]
        )
    process = skymend("predict", path, test_data, ok=False)
    code = {"newer": "model_format_newer", "missing": "model_missing"}.get(corruption, "model_corrupt")
    assert_one_line_error(process, code, "bad.model")
    assert ("upgrade" in process.stderr) == (corruption == "newer")


def test_train_failure_preserves_existing_model(skymend, town_data, tmp_path):
    model_path = tmp_path / "site.model"
    empty_directory = tmp_path / "empty"
    model_path.write_bytes(b"the old model")
    empty_directory.mkdir()
    process = skymend("train", empty_directory, "--out", model_path, ok=False)
    assert_one_line_error(process, "dataset_empty", empty_directory)
    process = skymend("train", town_data, "--out", model_path, "--backbone", empty_directory, ok=False)
    assert_one_line_error(process, "backbone_export_failed", "config.json")
    assert model_path.read_bytes() == b"the old model"
    assert sorted(tmp_path.iterdir()) == [empty_directory, model_path]


def test_load_backbone_from_directory_matches_hub(town_model, tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(f"timm/{MOBILE_NET}", name), tmp_path / name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / ".cache"))
    assert load_backbone(Recipe(backbone=str(tmp_path))).digest == Model.load(town_model).backbone.digest


def test_feature_cache_keys_on_content_and_survives_corruption(town_model, test_data, tmp_path, monkeypatch):
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    embedder = Embedder(Model.load(town_model).backbone, 1)
    first, second, *_ = sorted(test_data.rglob("*.jpg"))
    expected = embedder.embed_files([first, second]).features
    with monkeypatch.context() as patch:
        patch.setattr(embedder, "embed_tiles", None)
        for source, features in zip((first, second), expected, strict=True):
            moved_path = shutil.copy(source, tmp_path / "moved.jpg")
            assert np.array_equal(embedder.embed_files([moved_path]).features[0], features)
    next((tmp_path / "cache/features").iterdir()).write_bytes(b"no database" * 99)
    assert np.array_equal(embedder.embed_files([first, second]).features, expected)


def test_predict_rejects_threshold_for_unknown_object(town_model, test_data):
    with raises_error("threshold_unknown_object", "'rooff'", "road, roof", error_type=api.InputError):
        api.predict(town_model, test_data, thresholds=["rooff=5%"])
