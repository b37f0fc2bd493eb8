"""Malformed and oversized exports. `FUZZ_EXAMPLES=3000 pytest` on this file is the long run."""

import base64
import io
import json
import os
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from skymend.api.data import import_data
from skymend_client.datasets import directories
from skymend_common.utils.errors import InputError
from tests.support.errors import assert_command_error, raises_error
from tests.support.memory_limit import limit_memory

FUZZ_SETTINGS = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)))


def encode_png(side_px=40):
    """Return a 40 px PNG whose header declares `side_px`."""
    Image.fromarray(np.tri(40, dtype=np.uint8) * 200).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side_px, side_px) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def encode_base64_png(side_px=40):
    return base64.b64encode(encode_png(side_px)).decode()


def build_labelme(mask=None, **fields):
    shape_types = ("polygon", "line", "circle", "rectangle", "point", "mask")
    shape = {"label": "crack", "points": [[3, 4], [30, 25]], "mask": mask or encode_base64_png(), "flags": {}}
    return {
        "shapes": [{**shape, "shape_type": shape_type} for shape_type in shape_types],
        "imagePath": "a.png",
        "flags": {},
        **fields,
    }


def build_coco(size=(40, 40)):
    shapes = [[[1, 1, 30, 2, 20, 30]], {"size": size, "counts": [100, 50, size[0] * size[1] - 150]}, None]
    return {
        "images": [{"id": 1, "file_name": "a.png", "width": size[1], "height": size[0]}],
        "categories": [{"id": 1, "name": "crack"}, {"id": 2, "name": "road"}],
        "annotations": [
            {"image_id": 1, "category_id": 1 if shape else 2, "segmentation": shape, "bbox": [0, 0, 35, 35]}
            for shape in shapes
        ],
    }


def assert_imported_or_rejected(files):
    with tempfile.TemporaryDirectory() as directory:
        for name, content in {"a.png": encode_png(), **files}.items():
            Path(directory, name).write_bytes(content)
        try:
            assert import_data(directory, Path(directory, "out"), object="road", tile_px=32).pictures
        except InputError as error:
            assert len(str(error).splitlines()) == 1
            assert not Path(directory, "out").exists()


@pytest.mark.parametrize("build_export", [build_coco, build_labelme])
def test_import_accepts_unmutated_fuzz_seed(tmp_path, build_export):
    (tmp_path / "a.png").write_bytes(encode_png())
    (tmp_path / "a.json").write_text(json.dumps(build_export()))
    assert import_data(tmp_path, tmp_path / "out", object="road", tile_px=32).pictures


def iter_json_slots(node):
    """Yield (container, key) for every value in the JSON `node`."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iter_json_slots(node[key])


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9) | st.floats(-1e6, 1e6)


@FUZZ_SETTINGS
@given(
    st.data(),
    st.sampled_from(
        [build_coco, build_labelme, lambda: build_labelme(imagePath="gone", imageData=encode_base64_png())]
    ),
)
def test_import_accepts_or_rejects_mutated_json(data, build_export):
    content = json.loads(json.dumps(build_export()))
    for _ in range(data.draw(st.integers(1, 3))):
        slots = list(iter_json_slots(content))
        node, key = slots[data.draw(st.integers(0, len(slots) - 1))]
        node[key] = data.draw(JSON_SCALARS | st.lists(JSON_SCALARS, max_size=6) | st.just("x" * 300) | st.just({}))
    assert_imported_or_rejected({"a.json": json.dumps(content).encode()})


YOLO_ROWS = st.lists(st.floats(-0.5, 1.5), max_size=9).map(lambda values: " ".join(map(str, [0, *values])).encode())
YAML_NAMES = st.text("-:[]{}&*!, \n0a", max_size=12).map(lambda text: f"names: {text}".encode())


@FUZZ_SETTINGS
@given(st.lists(YOLO_ROWS | st.binary(max_size=12), max_size=3), st.just(b"names: [crack]") | YAML_NAMES | st.binary())
def test_import_accepts_or_rejects_random_yolo(rows, names):
    assert_imported_or_rejected({"a.txt": b"\n".join(rows), "data.yaml": names})


def write_huge_file(path):
    with path.open("wb") as file:
        file.truncate(2 << 30)


@pytest.mark.parametrize(
    ("export", "code", "value"),
    [
        (None, "import_json_too_large", "1 GB"),
        (build_labelme(mask=encode_base64_png(100_000)), "labelme_annotation_invalid", "160,000,000 pixels"),
        (build_labelme(imageData=encode_base64_png(100_000)), "import_embedded_image_invalid", "160,000,000 pixels"),
        (build_coco((100_000, 100_000)), "coco_annotation_invalid", "100000 x 100000 px"),
    ],
)
def test_import_rejects_oversized_export_within_memory_limit(skymend, tmp_path, export, code, value):
    if export:
        (tmp_path / "a.json").write_text(json.dumps(export))
    else:
        write_huge_file(tmp_path / "a.json")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    arguments = "data", "import", tmp_path, "--object", "road", "--out", tmp_path / "out"
    assert_command_error(skymend(*arguments, ok=False, preexec_fn=limit_memory, env=environment), code, value)


@pytest.mark.parametrize(("member_count", "declared_bytes"), [(1, 200 << 30), (4, 1)])
def test_import_rejects_oversized_archive_before_extraction(tmp_path, monkeypatch, member_count, declared_bytes):
    monkeypatch.setattr(directories, "MAX_ARCHIVE_FILES", 3)
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for number in range(member_count):
            archive.writestr(f"{number}.json", "x")
            archive.filelist[-1].file_size = declared_bytes
    with raises_error("archive_too_large", "export.zip", "100 GB", error_type=InputError):
        import_data(tmp_path / "export.zip", tmp_path / "out", object="road")
