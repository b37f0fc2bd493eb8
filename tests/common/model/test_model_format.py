"""A model of each released format keeps its predictions. The samples are generated, with tiny random networks."""

import json
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import skymend
from skymend_client.training.adaptation import transfer_support_set
from skymend_common.model import archive
from skymend_common.model.model import MODEL_FORMAT, Model
from tests.support.errors import raises_error

SAMPLE = Path(__file__).with_name("model-format-1")
FORMAT_2_SAMPLE = Path(__file__).with_name("model-format-2")
FORMAT_3_SAMPLE = Path(__file__).with_name("model-format-3")


@pytest.mark.parametrize("sample", [SAMPLE, FORMAT_2_SAMPLE, FORMAT_3_SAMPLE], ids=lambda sample: sample.name)
def test_stored_model_keeps_predictions(sample):
    expected_by_name = json.loads((sample / "expected.json").read_text())
    predictions = skymend.predict(sample / "adapted.model", SAMPLE)
    assert {prediction.path.name for prediction in predictions} == set(expected_by_name)
    for prediction in predictions:
        expected = expected_by_name[prediction.path.name]
        assert {key: getattr(prediction, key) for key in expected} == pytest.approx(expected, abs=2e-3)


def assert_contains_values(actual, expected):
    """Assert that the JSON value `actual` equals `expected`, except for keys that its objects add."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains_values(actual[key], value)
    else:
        assert actual == expected


@pytest.mark.parametrize("path", [SAMPLE / "turned.model", FORMAT_2_SAMPLE / "adapted.model"], ids=["1", "2"])
def test_stored_model_loses_nothing_when_saved(path):
    def assert_same_model(content, expected_content):
        members = archive.unpack_archive(content)
        expected_members = archive.unpack_archive(expected_content)
        expected_manifest = json.loads(expected_members.pop("manifest.json")) | {"format": MODEL_FORMAT}
        assert_contains_values(json.loads(members.pop("manifest.json")), expected_manifest)
        if "transformer.model" in expected_members:
            assert_same_model(members.pop("transformer.model"), expected_members.pop("transformer.model"))
        assert members == expected_members

    assert_same_model(Model.load(path).to_bytes(), path.read_bytes())


@pytest.mark.parametrize("sample", [FORMAT_2_SAMPLE, FORMAT_3_SAMPLE], ids=lambda sample: sample.name)
def test_scene_model_keeps_its_parts_and_segmentation(sample, tmp_path):
    model = Model.from_bytes(Model.load(sample / "adapted.model").to_bytes())
    assert model.surface_head.objects == model.transformer.objects == ("lawn", "road", "roof", "solar")
    assert model.lessons.fleet_surface_head.objects == ("lawn", "road", "roof")
    assert model.lessons.cells.keys() == set(model.lessons.digests)
    assert model.image_sides_px.keys() == model.metrics["pictures"].keys()
    skymend.segment(model, FORMAT_2_SAMPLE / "scene.png", tmp_path)
    names = ["unknown", *json.loads((tmp_path / "objects.json").read_text())]
    indices = cv2.imread(str(tmp_path / "scene.objects.png"), cv2.IMREAD_UNCHANGED)
    assert [names[index] for index in indices[56, 28::56]] == ["lawn", "road", "roof"]


def test_format_3_fleet_heads_hold_no_gram_matrix_or_fitted_basis():
    model = Model.load(FORMAT_3_SAMPLE / "adapted.model")
    for head in (model.head, model.transformer.head, model.lessons.fleet_head, model.lessons.fleet_surface_head):
        assert not [key for key in head.get_state()[1] if key.endswith((".basis", ".curvature"))]


def test_newer_format_is_rejected():
    members = archive.unpack_archive((FORMAT_2_SAMPLE / "adapted.model").read_bytes())
    members["manifest.json"] = json.dumps({"format": MODEL_FORMAT + 1}).encode()
    with raises_error("model_format_newer", "upgrade", error_type=skymend.InputError):
        Model.from_bytes(archive.pack_archive(members))


def test_support_set_transfers_to_stored_fleet_head():
    model = Model.load(SAMPLE / "adapted.model")
    assert model.lessons.fleet_head.objects == ("lawn", "road")
    assert model.lessons.fleet_head.novel_classes is None
    restored = Model.from_bytes(transfer_support_set(model, model).to_bytes(backbone=False), model.backbone)
    assert restored.objects == ("lawn", "road", "solar")
    assert np.array_equal(restored.lessons.features, model.lessons.features)


def test_support_set_keeps_rotated_features():
    model = Model.load(SAMPLE / "turned.model")
    shapes = [features.shape for features in model.lessons.rotated_features.values()]
    assert shapes == [(3, model.backbone.feature_count)]
    assert skymend.predict(transfer_support_set(model, model), SAMPLE / "solar.png")[0].object == "solar"


@settings(max_examples=200)
@given(st.data())
def test_corrupt_model_loads_or_error_names_file(data):
    sample = data.draw(st.sampled_from([SAMPLE, FORMAT_2_SAMPLE, FORMAT_3_SAMPLE]))
    members = archive.unpack_archive((sample / "adapted.model").read_bytes())
    manifest = json.loads(members["manifest.json"])
    section_keys = [key for key in ("head", "recipe", "lessons", "surfaces", "transformer") if key in manifest]
    section = data.draw(st.sampled_from([manifest, *map(manifest.get, section_keys)]))
    value = data.draw(st.sampled_from([None, -1, "x", [], [[]], {"x": 1}]))
    section[data.draw(st.sampled_from(sorted(section)))] = value
    members["manifest.json"] = json.dumps(manifest).encode()
    if name := data.draw(st.none() | st.sampled_from(sorted(members))):
        members[name] = members[name][: data.draw(st.integers(0, 99))]
    try:
        Model.from_bytes(archive.pack_archive(members), name="x.model")
    except skymend.InputError as error:
        assert error.code == "model_corrupt"
        assert "x.model" in str(error)


def test_unpack_archive_rejects_oversized_member(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "oversized.model", "w") as file:
        file.writestr("manifest.json", "{}")
        file.filelist[0].file_size = archive.MAX_ARCHIVE_BYTES + 1
    with pytest.raises(ValueError, match="more than 2 GB"):
        archive.unpack_archive(path.read_bytes())
