"""Pascal VOC, CVAT, Label Studio, DOTA and mask pairs, as their tools write them."""

import json

import numpy as np
import pytest
from PIL import Image

from skymend.api.data import import_data
from tests.support.errors import raises_error

SIZE = 64, 48
BOX = 20, 10, 44, 30
ROTATED_BOX = 22, 8, 42, 32
VOC_BOX = "<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>44.0</xmax><ymax>30</ymax></bndbox>"
PERCENT_BOX = {"x": 31.25, "y": 125 / 6, "width": 37.5, "height": 125 / 3}


def write_files(directory, files):
    """Write each text, JSON value or array of `files`. None is a photo."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            (Image.new("RGB", SIZE, "gray") if content is None else Image.fromarray(content)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def import_files(directory, files, **options):
    write_files(directory / "export", files)
    return import_data(directory / "export", directory / "out", object="road", **options)


def read_damage(directory):
    """Return the bounds of the only damaged image's mask, and the set of its types."""
    [mask_path] = directory.glob("out/**/damaged/*.mask.png")
    types_path = mask_path.with_name("types.json")
    rows = next(iter(json.loads(types_path.read_text()).values())) if types_path.exists() else []
    with Image.open(mask_path) as mask:
        return mask.getbbox(), {row[0] for row in rows}


def draw_mask(value, background=0):
    mask = np.full((*SIZE[::-1], *np.shape(value)), background, np.uint8)
    mask[10:30, 20:44] = value
    return mask


def format_voc(geometry, name="D40"):
    return f"<annotation><filename>stale.jpg</filename><object><name>{name}</name>{geometry}</object></annotation>"


def format_cvat(shape):
    return f'<annotations><image name="a.jpg" width="64" height="48">{shape}</image></annotations>'


def build_task(*values, image="/data/upload/3/0a1b2c3d-a.jpg"):
    results = [{"id": "r", "original_width": 64, "original_height": 48, "value": value} for value in values]
    return [{"data": {"photo": image}, "annotations": [{"result": results}, {"result": [], "was_cancelled": True}]}]


def encode_brush(mask):
    """Write each run of RGBA values as a repeated run with a 16-bit length."""
    values = np.repeat(mask.ravel(), 4)
    runs = np.split(values, np.flatnonzero(np.diff(values)) + 1)
    bits = f"{len(values):032b}00111{0x237F:016b}" + "".join(f"111{len(run) - 1:016b}{run[0]:08b}" for run in runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


EXPORTS = {
    "voc box": ("a.xml", format_voc(VOC_BOX), BOX),
    "voc rotation": (
        "a.xml",
        format_voc(VOC_BOX + "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"),
        ROTATED_BOX,
    ),
    "voc robndbox": (
        "a.xml",
        format_voc("<robndbox><cx>32</cx><cy>20</cy><w>24</w><h>20</h><angle>1.5708</angle></robndbox>"),
        ROTATED_BOX,
    ),
    "voc polygon": (
        "a.xml",
        format_voc("<polygon><x1>20</x1><y1>10</y1><x2>44</x2><y2>10</y2><x3>32</x3><y3>31</y3></polygon>"),
        BOX,
    ),
    "cvat rotation": (
        "all.xml",
        format_cvat('<box label="D40" xtl="20" ytl="10" xbr="44" ybr="30" rotation="90"/>'),
        ROTATED_BOX,
    ),
    "cvat ellipse": ("all.xml", format_cvat('<ellipse label="D40" cx="32" cy="20" rx="12" ry="10"/>'), BOX),
    "cvat polyline": ("all.xml", format_cvat('<polyline label="D40" points="25,15;39,25"/>'), BOX),
    "cvat mask": (
        "all.xml",
        format_cvat('<mask label="D40" rle="4, 4, 4" left="20" top="10" width="4" height="3"/>'),
        (20, 11, 24, 12),
    ),
    "studio rotation": (
        "all.json",
        build_task(PERCENT_BOX | {"rotation": 90, "rectanglelabels": ["D40"]}),
        (0, 10, 20, 34),
    ),
    "studio separate labels": (
        "all.json",
        build_task(PERCENT_BOX, {"labels": ["D40"]}, image="/data/local-files/?d=x%20y/a.jpg"),
        BOX,
    ),
    "studio polygon": (
        "all.json",
        build_task({"points": [[25, 25], [75, 25], [75, 75], [25, 75]], "polygonlabels": ["D40"]}),
        (16, 12, 48, 36),
    ),
    "studio brush": ("all.json", build_task({"rle": encode_brush(draw_mask(255)), "brushlabels": ["D40"]}), BOX),
    "studio minimal": (
        "all.json",
        [{"image": "a.jpg", "annotation_id": 1, "label": [PERCENT_BOX | {"rectanglelabels": ["D40"]}]}],
        BOX,
    ),
    "dota": ("labelTxt/a.txt", "imagesource:drone\ngsd:0.1\n20 10 44 10 44 30 20 30 pot hole 0\n", BOX),
    "dota in labels": ("labels/a.txt", "20.0 10.0 44.0 10.0 44.0 30.0 20.0 30.0 D40\n", BOX),
}


@pytest.mark.parametrize(("name", "content", "expected_bounds"), EXPORTS.values(), ids=EXPORTS)
def test_import_keeps_shape_and_damage_type(tmp_path, name, content, expected_bounds):
    import_files(tmp_path, {"images/a.jpg": None, name: content}, fill_boxes=True)
    assert read_damage(tmp_path) == (pytest.approx(expected_bounds, abs=1), {"pothole"})


def test_cvat_rotation_is_clockwise(tmp_path):
    export = format_cvat('<box label="crack" xtl="12" ytl="22" xbr="52" ybr="26" rotation="45"/>')
    import_files(tmp_path, {"a.jpg": None, "annotations.xml": export}, fill_boxes=True)
    mask = np.asarray(Image.open(tmp_path / "out/road/damaged/a.mask.png"))
    assert (mask[34, 42], mask[14, 42]) == (True, False)


def test_coco_rotation_may_be_text(tmp_path):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [20, 10, 24, 20], "attributes": {"rotation": "90"}}
    export = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "D40"}],
        "annotations": [annotation],
    }
    import_files(tmp_path, {"a.jpg": None, "all.json": export}, fill_boxes=True)
    assert read_damage(tmp_path) == (ROTATED_BOX, {"pothole"})


def test_cvat_video_tracks_label_frames(tmp_path):
    boxes = "".join(f'<box frame="{n}" outside="{n}" xtl="20" ytl="10" xbr="44" ybr="30"/>' for n in (0, 1))
    meta = "<meta><task><start_frame>0</start_frame><stop_frame>1</stop_frame></task></meta>"
    export = f'<annotations>{meta}<track label="crack">{boxes}</track></annotations>'
    files = {"images/frame_000000.PNG": None, "images/frame_000001.PNG": None, "annotations.xml": export}
    assert import_files(tmp_path, files).pictures == {"road/damaged": 1, "road/intact": 1}


@pytest.mark.parametrize(
    ("files", "expected_types"),
    [
        ({"masks/a.png": draw_mask(1)}, set()),
        ({"gt/a_gt.jpg": draw_mask(255)}, set()),
        ({"images/a_mask.png": draw_mask((200, 0, 0))}, set()),
        ({"labels/a.png": draw_mask(2), "class_names.txt": "_background_\ncrack\npothole\n"}, {"pothole"}),
        (
            {"images/a_mask.png": draw_mask(1), "images/_classes.csv": "Pixel Value, Class\n0, background\n1, D40"},
            {"pothole"},
        ),
        (
            {
                "SegmentationClass/a.png": draw_mask((1, 2, 3)),
                "SegmentationObject/a.png": draw_mask(9),
                "Annotations/a.xml": format_voc(VOC_BOX),
                "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nD40:1,2,3::\n",
            },
            {"pothole"},
        ),
    ],
)
def test_mask_pairs_give_mask_and_type(tmp_path, files, expected_types):
    result = import_files(tmp_path, {"images/a.jpg": None, "images/b.jpg": None} | files)
    assert read_damage(tmp_path) == (BOX, expected_types)
    assert [reason.split()[0] for reason in result.skipped] == ["b.jpg"]


def test_mask_pairs_match_within_split(tmp_path):
    files = {
        "train/images/a.jpg": None,
        "train/masks/a.png": draw_mask(255),
        "val/images/a.jpg": None,
        "val/masks/a.png": draw_mask(0),
    }
    assert import_files(tmp_path, files).pictures == {"train/road/damaged": 1, "val/road/intact": 1}


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("a.xml", "<annotation><object>", "import_xml_invalid"),
        ("a.xml", format_voc(VOC_BOX.replace("44.0", "nan")), "voc_annotation_invalid"),
        ("a.xml", format_cvat('<polygon label="crack" points="1,2;3"/>'), "cvat_annotation_invalid"),
        ("a.json", build_task({"rle": [0, 0], "brushlabels": ["crack"]}), "label_studio_annotation_invalid"),
        ("labelTxt/a.txt", "1 2 3 crack", "yolo_annotation_invalid"),
    ],
)
def test_malformed_labels_name_their_file(tmp_path, name, content, code):
    with raises_error(code, name):
        import_files(tmp_path, {"images/a.jpg": None, name: content})


def test_export_without_shapes_or_object_is_rejected(tmp_path):
    write_files(tmp_path / "export", {"a.jpg": None, "a.txt": ""})
    with raises_error("import_labels_empty", "YOLO"):
        import_data(tmp_path / "export", tmp_path / "out")
