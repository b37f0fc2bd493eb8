import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from skymend_client.datasets.scenes import read_scene
from skymend_client.imaging.images import crop_region, find_images, read_image, read_image_geometry
from skymend_client.sources.factory import find_photos
from skymend_client.training.dataset import check_conditions, scan
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.labelled_scenes import write_json, write_mask_scene, write_noise_image

WIDTH = 200
HEIGHT = 160
HALVES = np.repeat(np.array([[1, 2]], np.uint8), WIDTH // 2, axis=1).repeat(HEIGHT, axis=0)
OBJECT_NAMES = st.sampled_from(["roof", "road", "solar panel", "façade"])
POINTS = st.tuples(st.integers(0, WIDTH - 1), st.integers(0, HEIGHT - 1))
BOXES = st.builds(
    lambda corner, width, height: (*corner, min(corner[0] + width, WIDTH), min(corner[1] + height, HEIGHT)),
    POINTS,
    st.integers(1, 60),
    st.integers(1, 60),
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["crack", "roof"]),
    lambda children: st.lists(children, max_size=5) | st.dictionaries(st.just("x.jpg"), children),
)


def write_annotated_scene(directory, file_name, rows):
    return write_noise_image(directory / "x.jpg"), write_json(directory / file_name, {"x.jpg": rows})


def have_overlap(first, second):
    return all(first[axis] < second[axis + 2] and second[axis] < first[axis + 2] for axis in (0, 1))


def is_inside_image(region, width=WIDTH, height=HEIGHT):
    left, top, right, bottom = region
    return 0 <= left < right <= width and 0 <= top < bottom <= height


def test_scan_labels_grid_regions_with_main_object(tmp_path):
    indices = HALVES.copy()
    indices[:40] = 0
    write_mask_scene(tmp_path, indices)
    examples = scan([tmp_path])
    assert len(examples) == 15
    for example in examples:
        pixel_counts = np.bincount(crop_region(indices, example.region).ravel())[1:]
        assert example.object == ("roof", "road")[pixel_counts.argmax()]


def test_scan_mixes_scenes_with_object_directories(tmp_path):
    write_mask_scene(tmp_path / "site/scenes", HALVES)
    write_json(tmp_path / "site/scenes/clicks.json", {"x.jpg": [["pond", 5, 5]]})
    write_noise_image(tmp_path / "site/scenes/unlabelled.jpg")
    write_noise_image(tmp_path / "lawn/a.jpg")
    write_noise_image(tmp_path / "roads/images/B.JPG")
    write_json(tmp_path / "roads/boxes.json", {"b.jpg": [["car", 1, 1, 50, 50]]})
    examples = scan([tmp_path, tmp_path / "site/scenes"])
    assert {example.object for example in examples} == {"roof", "road", "pond", "lawn", "car"}
    assert len(examples) == 23


@given(arrays(np.uint8, st.tuples(st.integers(1, 600), st.integers(1, 600)), elements=st.integers(0, 5)))
def test_scan_keeps_every_labelled_object(tmp_path_factory, indices):
    indices[0, 0] = max(indices[0, 0], 1)
    objects = list("abcde")
    image_path = write_mask_scene(directory := tmp_path_factory.mktemp("scene"), indices, objects)
    examples = scan([directory])
    assert {example.object for example in examples} == {objects[index - 1] for index in np.unique(indices) if index}
    for example in examples:
        assert is_inside_image(example.region, *indices.shape[::-1])
        assert (crop_region(indices, example.region) == objects.index(example.object) + 1).any()
    assert np.array_equal(read_scene(image_path, examples[0].scene_labels).indices, indices)


def test_read_scene_reads_palette_indices(tmp_path):
    image_path = write_mask_scene(tmp_path, HALVES)
    mask = Image.fromarray(HALVES)
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255])
    mask.save(tmp_path / "x.objects.png")
    assert np.array_equal(read_scene(image_path, tmp_path / "x.objects.png").indices, HALVES)


@pytest.mark.parametrize(
    ("pixels", "code", "value"),
    [
        (HALVES[:-1], "scene_mask_size_mismatch", "200 x 159"),
        (HALVES.T, "scene_mask_size_mismatch", "160 x 200"),
        (np.where(HALVES == 1, 255, HALVES), "scene_mask_unlisted_value", "255"),
        (np.dstack([HALVES] * 3), "scene_mask_colour", "RGB"),
        (HALVES.astype(np.uint16), "scene_mask_bit_depth", "16-bit"),
    ],
)
def test_scan_names_invalid_index_mask(tmp_path, pixels, code, value):
    write_mask_scene(tmp_path, HALVES)
    Image.fromarray(pixels).save(tmp_path / "x.objects.png")
    with raises_error(code, tmp_path / "x.objects.png", value):
        scan([tmp_path])


def test_scan_names_truncated_index_mask(tmp_path):
    write_mask_scene(tmp_path, HALVES)
    mask_path = tmp_path / "x.objects.png"
    mask_path.write_bytes(mask_path.read_bytes()[:60])
    with raises_error("scene_mask_unreadable", mask_path):
        scan([tmp_path])


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, "scene_object_list_missing"),
        ('["roof", "road",]', "scene_labels_malformed"),
        ("[" * 100_000, "scene_labels_malformed"),
        ('{"1": "roof"}', "scene_object_list_invalid"),
        ("[]", "scene_object_list_invalid"),
        ('["roof", "Roof"]', "scene_object_list_invalid"),
        ('["roof", 2]', "scene_object_name_invalid"),
        ('["roof", "road/damaged"]', "scene_object_name_invalid"),
        ('["unknown", "roof"]', "scene_object_name_reserved"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_scan_names_invalid_object_list(tmp_path, content, code):
    write_mask_scene(tmp_path, HALVES)
    (tmp_path / "objects.json").unlink()
    if content:
        (tmp_path / "objects.json").write_text(content)
    with raises_error(code, tmp_path / "objects.json"):
        scan([tmp_path])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_scan_decodes_object_list(tmp_path, encoding):
    write_mask_scene(tmp_path, HALVES)
    (tmp_path / "objects.json").write_text('["Roof",\r\n "Straße"]', encoding)
    assert {example.object for example in scan([tmp_path])} == {"roof", "straße"}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_image_geometry_matches_decoded_image(tmp_path, suffix, orientation):
    path = write_noise_image(tmp_path / f"x{suffix}", (20, 10), orientation)
    assert read_image_geometry(path).size == read_image(path).shape[1::-1]


def test_scan_requires_mask_of_upright_image(tmp_path, caplog):
    image_path = write_mask_scene(tmp_path, HALVES)
    write_noise_image(image_path, orientation=6)
    with raises_error("scene_mask_exif_rotation", "x.objects.png", "orientation 6"):
        scan([tmp_path])
    write_noise_image(image_path, (HEIGHT, WIDTH), orientation=6)
    assert len(scan([tmp_path])) == 20
    assert not caplog.text
    write_noise_image(image_path, orientation=3)
    assert len(scan([tmp_path])) == 20
    assert f"EXIF rotation, such as {image_path}" in caplog.text


def test_scan_names_and_skips_incomplete_scenes(tmp_path, caplog):
    write_mask_scene(tmp_path, HALVES)
    write_mask_scene(tmp_path, HALVES, stem="orphan").unlink()
    write_mask_scene(tmp_path, HALVES, stem="corrupt").write_bytes(b"not an image")
    write_json(tmp_path / "clicks.json", {"../absent.jpg": [["roof", 5, 5]]})
    assert {example.path.name for example in scan([tmp_path])} == {"x.jpg"}
    assert all(name in caplog.text for name in ("orphan.objects.png", "corrupt.jpg", "absent.jpg"))


def test_scan_rejects_scenes_without_any_label(tmp_path):
    write_mask_scene(tmp_path, 0 * HALVES)
    with raises_error("dataset_scenes_unlabelled", tmp_path):
        scan([tmp_path])


def test_index_mask_and_overlay_are_never_input_images(tmp_path):
    image_path = write_mask_scene(tmp_path, HALVES)
    overlay_path = write_noise_image(tmp_path / "x.objects.overlay.jpg")
    assert find_images([tmp_path]) == find_photos(tmp_path) == [image_path]
    assert find_images([tmp_path / "x.objects.png", overlay_path, image_path]) == [image_path]
    with raises_error("image_is_index_mask", "x.objects.png"):
        find_images([tmp_path / "x.objects.png"])


@given(st.dictionaries(POINTS, OBJECT_NAMES, min_size=1, max_size=12))
def test_clicks_label_small_discs_exactly(tmp_path_factory, names_by_point):
    rows = [[name, *point] for point, name in names_by_point.items()]
    scene = read_scene(*write_annotated_scene(directory := tmp_path_factory.mktemp("clicks"), "clicks.json", rows))
    assert scene.is_exact
    assert all(scene.objects[scene.indices[y, x] - 1] == name for name, x, y in rows)
    assert np.count_nonzero(scene.indices) <= 25 * len(rows)
    examples = scan([directory])
    assert {example.object for example in examples} == set(names_by_point.values())
    assert all(is_inside_image(example.region) for example in examples)


@given(st.lists(st.tuples(OBJECT_NAMES, BOXES), min_size=1, max_size=8))
def test_boxes_label_their_pixels_weakly(tmp_path_factory, named_boxes):
    rows = [[name, *box] for name, box in named_boxes]
    scene = read_scene(*write_annotated_scene(directory := tmp_path_factory.mktemp("boxes"), "boxes.json", rows))
    expected_mask = np.zeros((HEIGHT, WIDTH), bool)
    for _, box in named_boxes:
        crop_region(expected_mask, box)[:] = True
    assert not scene.is_exact
    assert np.array_equal(scene.indices > 0, expected_mask)
    name, box = min(reversed(named_boxes), key=lambda entry: crop_region(expected_mask, entry[1]).size)
    assert (crop_region(scene.indices, box) == scene.objects.index(name) + 1).all()
    assert {example.label for example in scan([directory])} == {(name, None) for name, _ in named_boxes}


@given(st.lists(BOXES, min_size=1, max_size=6), BOXES)
def test_damage_boxes_give_damaged_and_box_free_intact_regions(tmp_path_factory, boxes, car_box):
    rows = [["longitudinal crack", *box] for box in boxes] + [["car", *car_box]]
    write_annotated_scene(directory := tmp_path_factory.mktemp("damage"), "boxes.json", rows)
    examples = scan([directory])
    check_conditions(examples)
    damaged, intact = ([example.region for example in examples if example.damaged is value] for value in (True, False))
    assert all(any(have_overlap(region, box) for region in damaged) for box in boxes)
    assert not any(have_overlap(region, box) for region in intact for box in [*boxes, car_box])
    assert not any(have_overlap(*pair) for pair in combinations(intact, 2))
    assert len(intact) <= len(boxes)
    assert all(map(is_inside_image, damaged + intact))
    assert len({example.read_size() for example in examples if example.object == "road"}) == 1


def test_intact_regions_lie_between_damage_boxes(tmp_path):
    write_annotated_scene(tmp_path, "boxes.json", [["pothole", 20, 60, 40, 100], ["pothole", 160, 60, 180, 100]])
    intact_regions = [example.region for example in scan([tmp_path]) if example.damaged is False]
    assert len(intact_regions) == 2
    assert all(40 <= left < right <= 160 and 50 <= top < bottom <= 110 for left, top, right, bottom in intact_regions)


@pytest.mark.parametrize(
    ("name", "enclosing_name", "expected"),
    [
        ("Transverse_Crack", None, {"road/damaged", "road/intact"}),
        ("repair", None, {"road/damaged", "road/intact"}),
        ("bare soil", None, {"lawn/damaged", "lawn/intact"}),
        ("rust", None, {"roof/damaged"}),
        ("collapsed roof", None, {"roof/damaged"}),
        ("Solar panel/intact", None, {"solar panel/intact"}),
        ("crack", "wall", {"wall", "wall/damaged", "wall/intact"}),
        ("pothole", "street", {"street", "street/damaged", "street/intact"}),
        ("pothole", "lawn", {"lawn", "road/damaged"}),
        ("background", "lawn", {"lawn"}),
    ],
)
def test_box_name_maps_to_labels(tmp_path, name, enclosing_name, expected):
    enclosing_rows = [[enclosing_name, 0, 0, WIDTH, HEIGHT]] if enclosing_name else []
    write_annotated_scene(tmp_path, "boxes.json", [[name, 90, 70, 110, 90], *enclosing_rows])
    assert {str(example.label) for example in scan([tmp_path])} == expected


@pytest.mark.parametrize(
    ("file_name", "row", "code"),
    [
        ("boxes.json", ["roof", 1, 2], "scene_annotation_invalid"),
        ("boxes.json", ["roof", 1, 2, "30", 40], "scene_annotation_invalid"),
        ("boxes.json", ["roof", 50, 50, 20, 20], "scene_box_empty"),
        ("boxes.json", ["roof", 0.1, 0.1, 0.5, 0.5], "scene_annotation_normalized"),
        ("boxes.json", ["roof", 100, 100, 260, 150], "scene_annotation_outside"),
        ("boxes.json", ["damage", 10, 10, 20, 20], "scene_damage_without_object"),
        ("clicks.json", ["roof", float("nan"), 2], "scene_annotation_invalid"),
        ("clicks.json", ["roof", True, 2], "scene_annotation_invalid"),
        ("clicks.json", ["roof", 20, 161], "scene_annotation_outside"),
        ("clicks.json", ["", 20, 20], "scene_object_name_invalid"),
    ],
)
def test_scan_names_invalid_annotation(tmp_path, file_name, row, code):
    write_annotated_scene(tmp_path, file_name, [row])
    with raises_error(code, tmp_path / file_name, "x.jpg"):
        scan([tmp_path])


def test_scan_rejects_repeated_or_ambiguous_image_name(tmp_path):
    _, labels_path = write_annotated_scene(tmp_path, "clicks.json", [["roof", 5, 5]])
    write_noise_image(tmp_path / "images/x.jpg")
    with raises_error("scene_image_ambiguous", labels_path):
        scan([tmp_path])
    labels_path.write_text('{"x.jpg": [], "x.jpg": []}')
    with raises_error("scene_labels_malformed", labels_path, "repeated"):
        scan([tmp_path])


@pytest.mark.parametrize("file_name", ["boxes.json", "clicks.json", "objects.json"])
@given(value=JSON_VALUES, nesting=st.sampled_from(["%s", '{"x.jpg": [%s]}', '{"x.jpg": [[%s, 5, 5]]}']))
def test_scan_raises_only_input_errors_for_any_json(tmp_path_factory, file_name, value, nesting):
    write_mask_scene(directory := tmp_path_factory.mktemp("json"), HALVES)
    (directory / file_name).write_text(nesting % json.dumps(value))
    try:
        examples = scan([directory])
    except InputError as error:
        message = str(error)
    else:
        assert all(is_inside_image(example.region) for example in examples)
        return
    assert file_name in message


def test_scan_reads_real_scenes(real_data):
    examples = scan([real_data / "whole-scenes"])
    assert {example.object for example in examples} == {"roof", "road", "lawn", "other"}
    assert sum(example.damaged is True for example in examples) == 73
