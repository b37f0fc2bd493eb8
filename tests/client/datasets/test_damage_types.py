"""Damage types, from an export's labels to the repair list."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import skymend
from skymend_client.datasets.damage_types import TypedBox, normalize_damage_type, read_type_file
from skymend_client.inspection.learned_types import assign_learned_types
from skymend_client.inspection.results.repair_plan import refresh_inspection
from skymend_client.training.damage_types import collect_typed_samples, fit_linear_discriminant, learn_damage_types
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from tests.support.drawn_site import DrawnSite
from tests.support.errors import raises_error

GRAY_LEVELS = {"Pot_Hole": 25, "Paint spill": 250, "D00": 136}


@pytest.fixture(scope="module")
def base_model(town_model):
    return Model.load(town_model)


@pytest.fixture
def labels(tmp_path):
    """An imported LabelMe export with four images of each label in `GRAY_LEVELS`."""
    (tmp_path / "export").mkdir()
    generator = np.random.default_rng(0)
    for index, (label, level) in enumerate(list(GRAY_LEVELS.items()) * 4):
        image = np.full((96, 96, 3), 136, np.uint8)
        image[20:70, 30:80] = level + generator.integers(-5, 5, (50, 50, 1))
        Image.fromarray(image).save(tmp_path / "export" / f"{index}.png")
        shapes = [{"label": label, "points": [[30, 20], [80, 70]], "shape_type": "rectangle"}]
        (tmp_path / "export" / f"{index}.json").write_text(json.dumps({"imagePath": f"{index}.png", "shapes": shapes}))
    skymend.import_data(tmp_path / "export", tmp_path / "labels", object="road")
    return tmp_path / "labels"


@pytest.mark.parametrize(
    ("label", "expected"),
    [("Alligator_Cracking", "alligator crack"), ("D40", "pothole"), ("missingTiles", "missing tiles"), ("Cracks", "")],
)
def test_label_is_normalized(label, expected):
    assert normalize_damage_type(label) == expected


def test_import_keeps_types(labels):
    boxes = read_type_file(labels / "road" / "damaged" / "types.json")
    assert [boxes[f"{index}.png"] for index in range(3)] == [
        [TypedBox(name, (30, 20, 80, 70))] for name in ("pothole", "paint spill", "longitudinal crack")
    ]


def test_learned_types_reach_repair_list(labels, tmp_path, base_model):
    model = Model.from_bytes(learn_damage_types(base_model, scan([labels])).to_bytes())
    assert model.damage_types.names == {"road": ("", "paint spill", "pothole")}
    site = DrawnSite(tmp_path / "flight")
    texture = np.full((90, 90), 0.25)
    texture[20:70, 20:70] = 0.95
    site.add_defect("road", shapely.box(0, 0, 2.5, 2.5), texture=texture)
    site.add_defect("road", shapely.box(9, 0, 11.5, 2.5), texture=np.where(texture > 0.5, 0.006, texture))
    site.add_crack([(20, -1), (20, 1)])
    inspection = refresh_inspection(site.directory, assign_learned_types(site.directory, model, site.save_inspection()))
    assert [defect.damage_type for defect in inspection.defects] == ["paint spill", "pothole", "transverse crack"]


def test_adapting_to_one_type_does_not_rename_all_damage(labels, base_model):
    examples = [example for example in scan([labels]) if int(example.path.stem) % 3 == 0]
    assert learn_damage_types(base_model, examples, is_adapting=True) is base_model
    assert learn_damage_types(base_model, [replace(examples[0], damaged=False)]) is base_model


def test_scene_boxes_keep_types(tmp_path):
    Image.new("RGB", (400, 400)).save(tmp_path / "a.png")
    rows = [["pothole", left, 10, left + 60, 70] for left in (0, 100, 200)] + [["oblique crack", 0, 200, 90, 290]]
    (tmp_path / "boxes.json").write_text(json.dumps({"a.png": rows}))
    samples = collect_typed_samples(scan([tmp_path]))["road"]
    assert {name: len(items) for name, items in samples.items()} == {"pothole": 3, "": 1}


@pytest.mark.parametrize("document", [[], {"a.jpg": 3}, {"a.jpg": [["rust", 9, 0, 1, 1]]}, {"a.jpg": [["rust", 1]]}])
def test_invalid_type_file_is_rejected(tmp_path, document):
    (tmp_path / "types.json").write_text(json.dumps(document))
    with raises_error("damage_types_invalid", "types.json"):
        read_type_file(tmp_path / "types.json")


def test_discriminant_agrees_with_scikit_learn():
    generator = np.random.default_rng(0)
    classes = [generator.normal(mean, [1, 3, 0.3], (200, 3)) for mean in ([0, 0, 0], [2, 3, 0], [0, 3, 1])]
    features = np.vstack(classes)
    expected = LinearDiscriminantAnalysis().fit(features, np.repeat(range(3), 200)).predict(features)
    weights = fit_linear_discriminant(classes)
    assert ((features @ weights[:-1] + weights[-1]).argmax(axis=1) == expected).mean() > 0.95
