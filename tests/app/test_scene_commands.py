import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import skymend as api
from skymend.town import Town, write_labelled
from skymend.town.canvas import OBJECTS
from skymend_client.datasets import predicted_scenes
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from tests.support.errors import assert_command_error, raises_error
from tests.support.labelled_scenes import write_json, write_noise_image, write_town_scene


@pytest.fixture(scope="module")
def scene_model(create_once):
    """The path of a model trained on two scenes alone, which lie in `scenes` beside it."""

    def train_model(directory):
        for seed in (1, 2):
            write_town_scene(Town.generate(seed, blocks=(1, 1)), directory / "scenes", str(seed), left=100 * seed)
        api.train(directory / "scenes", directory / "site.model", recipe=Recipe(surfaces={"scene_views": 20}))

    return create_once("scene-model", train_model) / "site.model"


@pytest.fixture(scope="module")
def solar_scene(tmp_path_factory):
    """The image path of a scene around a solar array, in a directory of its own."""
    town = Town.generate(7, solar=True)
    top, left = np.maximum(np.argwhere(town.object_map == OBJECTS.index("solar"))[0] - 150, 0)
    return write_town_scene(town, tmp_path_factory.mktemp("solar-scene"), "solar", left, top, side_px=672)


@pytest.fixture(scope="module")
def solar_town():
    return Town.generate(3, solar=True)


def read_indices(path):
    return np.asarray(Image.open(path))


def test_segment_writes_contract_files_that_evaluate_agrees_with(skymend, scene_model, solar_scene, tmp_path):
    result = json.loads(skymend("segment", scene_model, solar_scene.parent, "--out", tmp_path, "--json").stdout)
    names = np.array(["unknown", *json.loads((tmp_path / "objects.json").read_text())])
    assert Image.open(result["mask"]).mode == "L"
    predicted = names[read_indices(tmp_path / "solar.objects.png")]
    assert result["fractions"] == pytest.approx({name: np.mean(predicted == name) for name in names})
    assert Image.open(result["overlay"]).width == 672

    truth = np.array(OBJECTS)[read_indices(solar_scene.with_suffix(".objects.png")) - 1]
    expected = {
        name: np.sum((truth == name) & (predicted == name)) / np.sum((truth == name) | (predicted == name))
        for name in np.unique(truth)
    }
    scores = json.loads(skymend("evaluate", scene_model, solar_scene.parent, "--json").stdout)["scenes"]
    assert scores["iou"] == pytest.approx(expected)
    assert scores["mean_iou"] == pytest.approx(np.mean(list(expected.values())))
    assert scores["iou"]["road"] > 0.7
    assert scores["iou"]["solar"] == 0


def test_evaluate_scores_only_exactly_labelled_pixels(scene_model, solar_scene, tmp_path):
    shutil.copy(solar_scene, tmp_path)
    write_json(tmp_path / "boxes.json", {"solar.jpg": [["lawn", 0, 0, 99, 99]]})
    assert "scenes" not in api.evaluate(scene_model, tmp_path)
    write_json(tmp_path / "clicks.json", {"solar.jpg": [["pond", 50, 50]]})
    assert api.evaluate(scene_model, tmp_path)["scenes"]["iou"] == {"pond": 0}


def test_segment_writes_upright_full_size_mask_of_reduced_image(scene_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(predicted_scenes, "MAX_DECODED_PIXELS", 10_000)
    write_noise_image(tmp_path / "x.jpg", (201, 161), orientation=6)
    write_noise_image(tmp_path / "pixel.png", (1, 1))
    (tmp_path / "corrupt.jpg").write_bytes(b"not an image")
    results = api.segment(scene_model, [tmp_path, tmp_path / "x.jpg"], tmp_path / "out")
    assert [read_indices(result.mask).shape for result in results] == [(1, 1), (201, 161)]
    assert "corrupt.jpg" in caplog.text


def test_segment_serves_model_without_surface_head(scene_model, solar_scene, tmp_path):
    [result] = api.segment(replace(Model.load(scene_model), surface_head=None), solar_scene, tmp_path)
    assert read_indices(result.mask).shape == (672, 672)


def test_segment_rejects_stem_clash_before_writing(skymend, scene_model, tmp_path):
    paths = [write_noise_image(tmp_path / name) for name in ("a/x.jpg", "b/X.png")]
    process = skymend("segment", scene_model, tmp_path, "--out", tmp_path / "out", ok=False)
    assert_command_error(process, "segment_name_clash", *paths)
    assert not (tmp_path / "out").exists()


def test_segment_replaces_only_unedited_predictions(scene_model, tmp_path):
    model = Model.load(scene_model)
    image_path = write_noise_image(tmp_path / "x.jpg")
    api.segment(model, image_path, tmp_path / "out")
    [result] = api.segment(model, image_path, tmp_path / "out")
    content = bytearray(result.mask.read_bytes())
    edited_mask = Image.fromarray(read_indices(result.mask) ^ 1)
    edited_mask.save(tmp_path / "edited.png")
    edited_content = (tmp_path / "edited.png").read_bytes()
    # An editor may keep the text chunk, which precedes the pixels.
    edited_content = content[: content.index(b"IDAT") - 4] + edited_content[edited_content.index(b"IDAT") - 4 :]
    result.mask.write_bytes(edited_content)
    with raises_error("segment_overwrites_labels", result.mask):
        api.segment(model, image_path, tmp_path / "out")
    assert result.mask.read_bytes() == edited_content


def test_segment_keeps_object_list_that_other_masks_use(scene_model, tmp_path):
    model = Model.load(scene_model)
    image_paths = [write_noise_image(tmp_path / name) for name in ("x.jpg", "y.jpg")]
    api.segment(model, image_paths, tmp_path / "out")
    list_path = write_json(tmp_path / "out/objects.json", ["pond"])
    with raises_error("segment_object_list_differs", list_path):
        api.segment(model, image_paths[0], tmp_path / "out")
    api.segment(model, image_paths, tmp_path / "out")
    assert json.loads(list_path.read_text()) == list(model.objects)


def test_segment_output_beside_images_is_training_data(scene_model, solar_scene, tmp_path, caplog):
    image_path = shutil.copy(solar_scene, tmp_path)
    api.segment(scene_model, tmp_path, tmp_path)
    assert "reads them as labels" in caplog.text
    assert {str(example.path) for example in scan([tmp_path])} == {image_path}


def test_explain_shows_nearest_regions_of_scenes(scene_model, solar_scene, tmp_path):
    explanation = api.explain(scene_model, solar_scene, data=scene_model.with_name("scenes"), out=tmp_path)
    assert len({(neighbour.path, neighbour.region) for neighbour in explanation.neighbours}) == 5
    assert len(set((tmp_path / "explanation.html").read_text().split("<figure>")[1:])) == 5


def test_adapt_teaches_surface_head_and_transfers_without_images(scene_model, solar_town, solar_scene, tmp_path):
    support_data = write_labelled(solar_town, tmp_path / "support", per_class=5, objects=("solar",), seed=1)
    adapted = api.adapt(scene_model, support_data, tmp_path / "adapted.model")
    before, after = (api.evaluate(model, solar_scene.parent)["scenes"]["iou"] for model in (scene_model, adapted))
    assert after["solar"] > 0.8
    assert all(after[name] > before[name] - 0.05 for name in before)

    shutil.rmtree(support_data)
    for target in (scene_model, adapted):
        transferred = api.adapt(target, [], tmp_path / "transferred.model", keep=tmp_path / "adapted.model")
        for key, array in transferred.surface_head.get_state()[1].items():
            assert np.allclose(array, adapted.surface_head.get_state()[1][key], atol=1e-4), key


def test_adapt_keeps_logits_of_fleet_objects_and_follows_relabelling(scene_model, tmp_path):
    write_noise_image(tmp_path / "support/gravel/x.png")
    fleet_head = Model.load(scene_model).surface_head
    api.adapt(scene_model, tmp_path / "support", tmp_path / "first.model")
    (tmp_path / "support/gravel").rename(tmp_path / "support/sand")
    head = api.adapt(tmp_path / "first.model", tmp_path / "support", tmp_path / "second.model").surface_head
    assert head.objects == (*fleet_head.objects, "sand")
    features = np.random.default_rng(0).standard_normal((50, len(head.projection.mean)), np.float32)
    assert np.allclose(head.classify_cells(features)[:, :-2], fleet_head.classify_cells(features)[:, :-1], atol=1e-3)


def test_adapt_learns_from_clicks_and_replaces_earlier_ones(scene_model, solar_scene, tmp_path):
    shutil.copy(solar_scene, tmp_path)
    truth = np.array(OBJECTS)[read_indices(solar_scene.with_suffix(".objects.png")) - 1]
    write_json(tmp_path / "clicks.json", {"solar.jpg": [["pond", 9, 9]]})
    api.adapt(scene_model, tmp_path, tmp_path / "first.model")
    points = np.random.default_rng(0).permutation(np.argwhere(truth == "solar"))[:8].tolist()
    write_json(tmp_path / "clicks.json", {"solar.jpg": [["solar", x, y] for y, x in points]})
    adapted = api.adapt(tmp_path / "first.model", tmp_path, tmp_path / "second.model")
    assert "pond" not in adapted.objects
    assert Model.load(tmp_path / "second.model").lessons.scene_regions == adapted.lessons.scene_regions
    assert api.evaluate(adapted, solar_scene.parent)["scenes"]["iou"]["solar"] > 0.7


def test_transfer_names_object_that_surface_head_cannot_learn(scene_model, tmp_path, caplog):
    image_path = write_noise_image(tmp_path / "support/gravel/x.png")
    tile_model = replace(Model.load(scene_model), surface_head=None)
    source = api.adapt(tile_model, tmp_path / "support", tmp_path / "source.model")
    assert "gravel" in api.adapt(scene_model, [], tmp_path / "target.model", keep=source).surface_head.objects
    image_path.unlink()
    target = api.adapt(scene_model, [], tmp_path / "target.model", keep=source)
    assert "gravel" in set(target.objects) - set(target.surface_head.objects)
    assert "cannot find gravel" in caplog.text
