import base64
import io
import json
import shutil
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks

from skymend.api.data import import_data
from skymend_client.datasets.label_mapping import LabelMapping, resolve_label_mappings
from skymend_client.datasets.run_length import RunLengthMask
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.training.dataset import scan
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

CORNERS = [[10, 20], [50, 20], [50, 30], [10, 30]]
EXPECTED_MASK = np.zeros((80, 100), bool)
EXPECTED_MASK[20:30, 10:50] = True


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def write_image(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (80, 100, 3), np.uint8)).save(path, **options)


def write_coco(directory, *annotations, names=("crack",), files=("a.jpg", "b.jpg"), size=(100, 80)):
    for name in ("a.jpg", "b.jpg"):
        write_image(directory / "images" / name)
    content = {
        "images": [
            {"id": index, "file_name": name, "width": size[0], "height": size[1]} for index, name in enumerate(files)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": 0, "category_id": 0, **annotation}
            for annotation in annotations or [{"segmentation": [np.ravel(CORNERS).tolist()]}]
        ],
    }
    write_file(directory / "annotations" / "instances.json", content)
    return directory


def write_coco_rle(directory):
    counts = coco_masks.encode(np.asfortranarray(EXPECTED_MASK, np.uint8))["counts"].decode()
    return write_coco(directory, {"segmentation": {"size": [80, 100], "counts": counts}})


def write_coco_from_windows(directory):
    return write_coco(directory, files=(r"C:\flights\A.JPG", r"..\old\b.jpg")) / "annotations" / "instances.json"


def write_coco_zipped(directory):
    return shutil.make_archive(directory / "export", "zip", write_coco(directory / "inner"))


def write_yolo(directory, row="0 0.1 0.25 0.5 0.25 0.5 0.375 0.1 0.375", split="train"):
    for name in ("a.jpg", "b.jpg"):
        write_image(directory / "images" / split / name)
    write_file(directory / "labels" / split / "a.txt", row)
    write_file(directory / "data.yaml", "names:\n  0: crack\n")
    return directory


def write_yolo_from_notepad(directory):
    return write_yolo(directory, "\ufeff\r\n0\t0,1 0,25 0,5 0,25 0,5 0,375 0,1 0,375 \r\n\r\n") / "data.yaml"


def write_labelme(directory, *shapes, **fields):
    for name, image_shapes in (("a", list(shapes) or [{"label": "Crack", "points": CORNERS}]), ("b", [])):
        write_image(directory / f"{name}.jpg")
        write_file(
            directory / f"{name}.json",
            {"shapes": image_shapes, "imagePath": f"{name}.jpg", "imageData": None, **fields},
        )
    return directory


def write_labelme_bitmap(directory):
    Image.fromarray(np.ones((10, 40), np.uint8)).save(png := io.BytesIO(), "PNG")
    bitmap = base64.b64encode(png.getvalue()).decode()
    return write_labelme(
        directory, {"label": "crack", "shape_type": "mask", "points": [[10, 20], [49, 29]], "mask": bitmap}
    )


def write_labelme_embedded(directory):
    write_image(directory / "a.jpg")
    write_labelme(directory, imageData=base64.b64encode((directory / "a.jpg").read_bytes()).decode())
    (directory / "a.jpg").unlink()
    return directory


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "write_export",
    [
        write_coco,
        write_coco_rle,
        write_coco_from_windows,
        write_coco_zipped,
        write_yolo,
        write_yolo_from_notepad,
        write_labelme,
        write_labelme_bitmap,
        write_labelme_embedded,
    ],
)
def test_import_gives_same_output_for_every_format(tmp_path, write_export):
    source = write_export(tmp_path / "export")
    before = read_tree(tmp_path / "export")
    import_data(source, tmp_path / "out", object="Road")
    damaged, intact = scan([tmp_path / "out"])
    assert (str(damaged.label), str(intact.label)) == ("road/damaged", "road/intact")
    np.testing.assert_array_equal(read_mask(damaged.mask), EXPECTED_MASK)
    assert not read_mask(intact.mask).any()
    assert intact.path.read_bytes() in before.values()
    assert read_tree(tmp_path / "export") == before


@given(arrays(bool, st.tuples(st.integers(1, 60), st.integers(1, 60))), st.integers(-40, 70), st.integers(-40, 70))
def test_run_length_mask_matches_pycocotools(mask, left, top):
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    x, y, width, height = coco_masks.toBbox(encoded)
    for rle_mask in (
        RunLengthMask.from_coco(encoded["counts"].decode(), *mask.shape),
        RunLengthMask.from_bitmap(mask, 0, 0),
    ):
        assert rle_mask.get_bounds() == ((x, y, x + width, y + height) if mask.any() else None)
        rle_mask.draw_window(canvas := np.zeros((30, 50), bool), (left, top, left + 50, top + 30))
        np.testing.assert_array_equal(canvas, np.pad(mask, 120)[120 + top :, 120 + left :][:30, :50])


@given(st.text() | st.lists(st.integers()))
def test_run_length_mask_fills_image_or_raises(counts):
    try:
        assert RunLengthMask.from_coco(counts, 3, 4).edges[-1] == 12
    except ValueError as error:
        assert "do not fill" in str(error)


@given(st.text())
def test_label_mapping_yields_safe_directory_name(label):
    try:
        name = resolve_label_mappings([label], {}, None, as_objects=True)[label].object or "none"
    except InputError as error:
        assert error.code == "import_object_name_invalid"
        assert "--map" in str(error)
    else:
        assert not set(name) & set("./\\:\0")


@pytest.mark.parametrize(
    ("label", "default_object", "expected"),
    [
        ("Roof", None, "roof"),
        ("damaged_roof", None, "roof/damaged"),
        ("roof (not damaged)", None, "roof/intact"),
        ("road cracks", None, "damage:road"),
        ("no-crack", "road", "road/intact"),
        ("Non-cracked", "road", "road/intact"),
        ("NoCrack", "road", "road/intact"),
        ("uncracked", "road", "road/intact"),
        ("rust-free", "roof", "roof/intact"),
        ("undamaged_roof", None, "roof/intact"),
        ("Normal", "road", "road/intact"),
        ("RustyRoof", None, "roof/damaged"),
        ("cracked", "road", "damage:road"),
        ("D40", "road", "damage"),
        ("_background_", "road", "ignore"),
    ],
)
def test_label_mapping_is_inferred_from_words(label, default_object, expected):
    assert resolve_label_mappings([label], {}, default_object, as_objects=False) == {
        label: LabelMapping.parse(expected)
    }


def test_import_box_has_mask_only_with_fill_boxes(tmp_path):
    source = write_yolo(tmp_path / "export", "0 0.3 0.3125 0.4 0.125 0.97")
    result = import_data(source, tmp_path / "out", object="road")
    assert (result.pictures, result.masks) == ({"road/damaged": 1, "road/intact": 1}, 0)
    import_data(source, tmp_path / "filled", object="road", fill_boxes=True)
    np.testing.assert_array_equal(read_mask(tmp_path / "filled/road/damaged/a.mask.png"), EXPECTED_MASK)


def test_import_crops_objects_with_overlapping_damage(tmp_path):
    boxes = [("roof", [0, 10, 30, 30]), ("roof", [60, 0, 40, 40]), ("lawn", [0, 50, 40, 30]), ("car", [0, 0, 99, 79])]
    names = ["rust", "roof", "lawn", "car"]
    regions = [{"category_id": names.index(name), "bbox": box} for name, box in boxes]
    source = write_coco(tmp_path / "export", {"segmentation": [np.ravel(CORNERS).tolist()]}, *regions, names=names)
    result = import_data(source, tmp_path / "out", meanings={"Car": "ignore"})
    assert result.pictures == {"lawn": 1, "roof/damaged": 1, "roof/intact": 1}
    assert "b.jpg has no outlined object" in result.skipped[0]
    np.testing.assert_array_equal(read_mask(tmp_path / "out/roof/damaged/a~part1.mask.png"), EXPECTED_MASK[10:40, :30])


def test_import_reads_condition_from_attributes(tmp_path):
    box = {"label": "roof", "points": [[0, 0], [50, 50]], "shape_type": "rectangle"}
    flagged = write_labelme(
        tmp_path / "labelme", {**box, "flags": {"damaged": True}}, {**box, "flags": {"intact": True}}
    )
    roofs = [{"bbox": [0, 0, 50, 50], "attributes": {"state": state}} for state in ("Damaged", "intact")]
    for source in (flagged, write_coco(tmp_path / "cvat", *roofs, names=["roof"])):
        assert import_data(source, f"{source}-out").pictures == {"roof/damaged": 1, "roof/intact": 1}


def test_import_skips_image_without_labelme_file(tmp_path):
    write_image(write_labelme(tmp_path / "export") / "c.jpg")
    result = import_data(tmp_path / "export", tmp_path / "out", object="road")
    assert result.pictures == {"road/damaged": 1, "road/intact": 1}
    assert [reason.split(":")[0] for reason in result.skipped] == ["c.jpg has no LabelMe file"]


def test_import_labels_tiles_independently(tmp_path):
    result = import_data(write_coco(tmp_path / "export"), tmp_path / "out", object="road", tile_px=50)
    assert result.pictures == {"road/damaged": 1, "road/intact": 7}
    assert sum(read_mask(example.mask).sum() for example in scan([tmp_path / "out"])) == EXPECTED_MASK.sum()


def test_import_preserves_splits_and_ignores_unlabelled_split(tmp_path):
    source = write_yolo(write_yolo(tmp_path / "export"), split="valid")
    write_image(source / "images/test/c.jpg")
    result = import_data(source, tmp_path / "out", object="road")
    assert result.pictures == {
        f"{split}/road/{condition}": 1 for split in ("train", "val") for condition in ("damaged", "intact")
    }


@pytest.mark.parametrize("is_upright", [True, False])
def test_import_follows_declared_orientation(tmp_path, is_upright):
    source = write_coco(tmp_path / "export", files=["a.jpg"], size=(80, 100) if is_upright else (100, 80))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_image(source / "images/a.jpg", exif=exif)
    import_data(source, tmp_path / "out", object="road")
    (example,) = scan([tmp_path / "out"])
    mask = read_mask(example.mask, read_image(example.path).shape)
    assert mask.shape == ((100, 80) if is_upright else (80, 100))
    assert mask[20:30, 10:50].all()


def test_import_skips_truncated_image(tmp_path):
    truncated_path = write_coco(tmp_path / "export") / "images/b.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-500])
    assert "b.jpg cannot be read" in import_data(tmp_path / "export", tmp_path / "out", object="road").skipped[0]


def test_import_skips_missing_image(tmp_path):
    result = import_data(write_coco(tmp_path / "export", files=("a.jpg", "gone.jpg")), tmp_path / "out", object="road")
    assert result.pictures == {"road/damaged": 1}
    assert result.skipped == ["gone.jpg cannot be found: give its directory with --pictures"]


def overwrite_file(directory, name, content):
    write_file(directory / name, content)
    return directory


@pytest.mark.parametrize(
    ("write_export", "options", "code", "values"),
    [
        (write_coco, {"object": None}, "import_object_required", ["--object"]),
        (partial(write_coco, names=["D40"]), {"object": None}, "import_label_ambiguous", ["'D40'"]),
        (write_coco, {"meanings": {"crak": "damage"}}, "import_mapping_unknown_label", ["--map", "'crak'"]),
        (partial(write_coco, size=(200, 160)), {}, "import_image_size_mismatch", ["a.jpg", "100 x 80", "200 x 160"]),
        (
            lambda path: write_coco(path, {"category_id": 7}),
            {},
            "coco_annotation_invalid",
            ["annotations.0", "category 7"],
        ),
        (
            lambda path: write_coco(path, {"bbox": [0, 0, "wide", 1]}),
            {},
            "import_schema_invalid",
            ["annotations.0.bbox.2"],
        ),
        (
            lambda path: write_coco(path, {"segmentation": [[1, 2, 3]]}),
            {},
            "coco_annotation_invalid",
            ["instances.json: annotations.0"],
        ),
        (
            lambda path: overwrite_file(write_coco(path), "annotations/instances.json", '{"ima'),
            {},
            "import_json_invalid",
            [],
        ),
        (partial(write_yolo, row="\n0 30 25 40 10"), {}, "yolo_annotation_invalid", ["a.txt, line 2", "from 0 to 1"]),
        (
            lambda path: overwrite_file(write_yolo(path), "data.yaml", "names: [no, yes]"),
            {},
            "import_label_ambiguous",
            ["'no'"],
        ),
        (
            lambda path: overwrite_file(write_yolo(path), "data.yaml", "names:\n  0:"),
            {},
            "yolo_annotation_invalid",
            ["class 0 has no name"],
        ),
        (
            lambda path: write_coco(path, {"segmentation": {"size": [2, 2], "counts": [1, 3]}}),
            {},
            "coco_annotation_invalid",
            ["2 x 2 px"],
        ),
        (
            lambda path: write_coco(path, {"bbox": [0, 0, 1e300, 1]}),
            {},
            "import_schema_invalid",
            ["bbox.2", "less than"],
        ),
        (partial(write_yolo, row="3 0.5 0.5 0.1 0.1"), {}, "yolo_annotation_invalid", ["class 3 has no name"]),
        (partial(write_yolo, row="0,0.5,0.5,0.1,0.1"), {}, "yolo_annotation_invalid", ["with spaces between"]),
        (
            lambda path: write_labelme(path, {"label": "x", "points": [[1, 1]], "shape_type": "circle"}),
            {},
            "labelme_annotation_invalid",
            ["'circle' of 1 points"],
        ),
        (lambda path: write_image(path / "a.jpg") or path, {}, "import_no_labels", []),
    ],
)
def test_import_rejects_invalid_export_without_output(tmp_path, write_export, options, code, values):
    with raises_error(code, *values, error_type=InputError):
        import_data(write_export(tmp_path / "export"), tmp_path / "out", **{"object": "road", **options})
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_import_result_keys_are_stable(tmp_path):
    assert asdict(import_data(write_coco(tmp_path / "export"), tmp_path / "out", object="road")) == {
        "format": "COCO",
        "labels": {"crack": "damage:road"},
        "pictures": {"road/damaged": 1, "road/intact": 1},
        "masks": 2,
        "skipped": [],
    }


def test_import_rejects_nonempty_output_directory(tmp_path):
    source = write_coco(tmp_path / "export")
    before = read_tree(tmp_path)
    with raises_error("output_not_empty", source / "images", error_type=InputError):
        import_data(source, source / "images", object="road")
    assert read_tree(tmp_path) == before
