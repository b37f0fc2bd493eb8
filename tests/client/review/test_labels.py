from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.review.labels import LabelStore, compute_content_key, infer_tile_m
from skymend_client.review.retraining import describe_missing_labels
from skymend_client.training.dataset import scan
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

KEYS = [compute_content_key(bytes([number])) for number in range(3)]
LABELS = [None, Label("roof"), Label("roof", True), Label("roof", False), Label("solar panel", True)]


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(LABELS), st.booleans()), max_size=8))
def test_label_store_holds_exactly_the_latest_labels(tmp_path_factory, changes):
    root = tmp_path_factory.mktemp("labels")
    (image_path := root / "tile.jpg").write_bytes(b"image")
    (mask := root / "mask.png").write_bytes(b"mask")
    store = LabelStore(root / "data")
    latest = {}
    for key, label, has_mask in changes:
        store.set_label(key, label, image_path, "../<b>.mask", mask if has_mask else None)
        latest[key] = label, has_mask
    expected = {key: state for key, state in latest.items() if state[0]}

    reopened = LabelStore(root / "data").get_examples()
    assert reopened == store.get_examples()
    assert {key: (example.label, bool(example.mask)) for key, example in reopened.items()} == expected
    files = [path for path in (root / "data").rglob("*") if path.is_file()]
    assert len(files) == sum(1 + has_mask for _, has_mask in expected.values())
    assert not expected or set(scan([root / "data"])) == set(reopened.values())


def test_label_store_counts_but_never_modifies_external_file(tmp_path):
    (external_path := tmp_path / "Roof" / "Damaged" / "a.jpg").parent.mkdir(parents=True)
    external_path.write_bytes(b"external")
    store = LabelStore(tmp_path)
    assert store.get_label(compute_content_key(b"external")) == Label("roof", True)
    with raises_error("review_label_read_only", external_path, error_type=InputError):
        store.set_label(compute_content_key(b"external"), None, external_path, "a")
    assert external_path.read_bytes() == b"external"


@pytest.mark.parametrize(
    ("name", "code"),
    [(name, "review_object_name_invalid") for name in ("", "..", "a/b", "a\\b", ".hidden", "<b>", "x" * 61, "a\0")]
    + [(name, "review_object_name_reserved") for name in ("Damaged", "unknown", "test")],
)
def test_validate_object_name_rejects_unsafe_name(tmp_path, name, code):
    with raises_error(code, error_type=InputError):
        LabelStore(tmp_path).validate_object_name(name)


@pytest.mark.parametrize(
    ("name", "expected"), [(" Solar Panel ", "solar panel"), ("屋顶", "屋顶"), ("छत की टाइलें", "छत की टाइलें")]
)
def test_validate_object_name_normalizes_any_script(tmp_path, name, expected):
    assert LabelStore(tmp_path).validate_object_name(name) == expected


@pytest.mark.parametrize(
    ("counts", "is_ready"),
    [
        ({"roof": 50}, False),
        ({"roof": 50, "roof/intact": 50}, False),
        ({"roof": 50, "road": 5}, False),
        ({"roof": 16, "road": 16}, True),
        ({"roof/intact": 16, "roof/damaged": 16}, True),
    ],
)
def test_first_model_needs_two_classes(counts, is_ready):
    assert (
        describe_missing_labels(Counter({Label.parse(name): count for name, count in counts.items()}), False) is None
    ) == is_ready


def test_label_store_edits_files_of_first_release(tmp_path):
    (image_path := tmp_path / "roof" / "intact" / "flight-D0001-review-0123456789abcdef.jpg").parent.mkdir(parents=True)
    image_path.touch()
    store = LabelStore(tmp_path)
    assert store.get_label("0123456789abcdef") == Label("roof", False)
    assert store.is_editable("0123456789abcdef")


def test_file_name_encodes_key_and_tile_side(tmp_path):
    (tmp_path / "road").mkdir()
    for name in ("a_40m-review-00000000000000aa.jpg", "DJI_0018_B3@7.8m-review-00000000000000bb.jpg"):
        (tmp_path / "road" / name).touch()
    examples = LabelStore(tmp_path).get_examples()
    assert {key[-2:]: infer_tile_m([example]) for key, example in examples.items()} == {"aa": None, "bb": 7.8}


def test_set_label_writes_stable_file_names(tmp_path):
    (image_path := tmp_path / "tile.JPG").touch()
    store = LabelStore(tmp_path / "data")
    store.set_label(compute_content_key(b""), Label("roof", True), image_path, "DJI 18 B3", image_path, side_m=7.8)
    assert sorted(path.name for path in (tmp_path / "data/roof/damaged").iterdir()) == [
        "DJI_18_B3@7.8m-review-e3b0c44298fc1c14.jpg",
        "DJI_18_B3@7.8m-review-e3b0c44298fc1c14.mask.png",
    ]
