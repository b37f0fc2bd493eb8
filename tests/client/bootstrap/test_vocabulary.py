import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.bootstrap.vocabulary import DEFAULT_VOCABULARY, MAX_USER_OBJECT_COUNT, build_vocabulary
from tests.support.errors import raises_error


def test_build_vocabulary_normalizes_names_and_collects_descriptions():
    vocabulary = build_vocabulary([" Solar_Panel", "court=a tennis court", "Court = a basketball court"])
    assert list(vocabulary) == [*DEFAULT_VOCABULARY, "solar_panel", "court"]
    assert vocabulary["solar_panel"] == ("solar panel",)
    assert vocabulary["court"] == ("a basketball court", "a tennis court")


@pytest.mark.parametrize(
    ("name", "description", "default_name"),
    [("tree", "trees", "other"), ("pools", "a swimming pool", "other"), ("metal roof", "a metal roof", "roof")],
)
def test_build_vocabulary_moves_matching_default_description(name, description, default_name):
    vocabulary = build_vocabulary([name])
    assert description in vocabulary[name] and description not in vocabulary[default_name]
    assert set(vocabulary["road"]) == set(DEFAULT_VOCABULARY["road"])


def test_build_vocabulary_replaces_default_object_with_synonym():
    vocabulary = build_vocabulary(["grass"])
    assert "lawn" not in vocabulary and set(vocabulary["grass"]) > set(DEFAULT_VOCABULARY["lawn"])
    assert {"road", "runway"} <= set(build_vocabulary(["road", "runway"]))


@given(
    st.lists(st.sampled_from(["roof", "road", "street", "asphalt", "tree", "other", "car", "pool=water"]), max_size=6)
)
def test_build_vocabulary_keeps_every_name_and_default_description(objects):
    vocabulary = build_vocabulary(objects)
    assert {text.partition("=")[0] for text in objects} <= set(vocabulary)
    assert all(vocabulary.values())
    descriptions = {text for texts in vocabulary.values() for text in texts}
    assert descriptions >= {text for texts in DEFAULT_VOCABULARY.values() for text in texts}


@pytest.mark.parametrize(
    ("objects", "code"),
    [
        (["unknown"], "scene_object_name_reserved"),
        (["a/b"], "scene_object_name_invalid"),
        (["=a pool"], "scene_object_name_invalid"),
        (["???"], "bootstrap_object_without_words"),
        ([f"object {index}" for index in range(MAX_USER_OBJECT_COUNT + 1)], "bootstrap_too_many_objects"),
    ],
)
def test_build_vocabulary_rejects_invalid_objects(objects, code):
    with raises_error(code, "--object"):
        build_vocabulary(objects)
