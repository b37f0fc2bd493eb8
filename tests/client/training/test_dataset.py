import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from skymend_client.imaging.images import read_image, read_tile, resize_to_tile
from skymend_client.training.dataset import check_conditions, scan
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def test_scan_ignores_case_nesting_and_unrelated_files(tmp_path):
    names = "Roof/DAMAGED/a.JPG", "Roof/DAMAGED/A.Mask.PNG", "roof/2026/Intact/b.png", "lawn/c.jpeg"
    unrelated_names = ".DS_Store", "lawn/._c.jpeg", "lawn/Thumbs.db", "__MACOSX/lawn/c.jpeg", "notes.txt"
    examples = scan([create_files(tmp_path, *names, *unrelated_names), tmp_path])
    assert {(str(example.label), bool(example.mask)) for example in examples} == {
        ("roof/damaged", True),
        ("roof/intact", False),
        ("lawn", False),
    }
    assert len(examples) == 3


@given(st.text("aéñüb c", min_size=1, max_size=6).filter(str.strip), st.sampled_from(["NFC", "NFD"]), st.booleans())
def test_scan_normalizes_object_names(tmp_path_factory, name, form, is_upper):
    directory_name = unicodedata.normalize(form, name.upper() if is_upper else name)
    [example] = scan([create_files(tmp_path_factory.mktemp("data"), f"{directory_name}/x.jpg")])
    assert example.object == name.strip()


def test_scan_warns_of_mask_without_image(tmp_path, caplog):
    scan([create_files(tmp_path, "road/a.jpg", "road/b.mask.png")])
    assert "b.mask.png is a mask without an image" in caplog.text


def test_scan_terminates_on_symlink_cycle(tmp_path):
    (create_files(tmp_path, "road/a.jpg") / "road" / "again").symlink_to(tmp_path)
    assert len(scan([tmp_path])) == 1


@pytest.mark.parametrize(
    ("names", "code", "values"),
    [
        (["notes.txt"], "dataset_empty", []),
        (["a.jpg"], "dataset_no_object_directories", []),
        (["intact/a.jpg", "damaged/b.jpg"], "dataset_condition_as_object", []),
        (["train/roof/a.jpg", "test/roof/b.jpg"], "dataset_has_splits", []),
        (["roof/intact/damaged/a.jpg"], "dataset_conflicting_conditions", ["a.jpg"]),
        (["unknown/a.jpg"], "dataset_reserved_name", ["'other'"]),
        (["roof/damaged/a.jpg", "lawn/b.jpg"], "dataset_single_condition", ["roof/intact"]),
        (["roof/a.jpg", "roof/a_mask.png"], "dataset_mask_misnamed", ["a_mask.png", "<stem>.mask.png"]),
        (["roof/a.JPG", "roof/a.JPG.mask.png"], "dataset_mask_misnamed", ["a.JPG.mask.png", "<stem>.mask.png"]),
    ],
)
def test_scan_rejects_invalid_layout(tmp_path, names, code, values):
    with raises_error(code, tmp_path, *values, error_type=InputError):
        check_conditions(scan([create_files(tmp_path, *names)]))


def test_check_conditions_accepts_reviewed_intact_only(tmp_path):
    check_conditions(scan([create_files(tmp_path, "roof/intact/a-review-0123456789abcdef.jpg")]))
    with raises_error("dataset_single_condition", "lawn/damaged", error_type=InputError):
        check_conditions(scan([create_files(tmp_path, "lawn/intact/b.jpg")]))


def test_read_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "x.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "x.png"), IMAGE)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "16-bit"])
def test_read_image_converts_every_mode(tmp_path, mode, suffix):
    gray = IMAGE[..., 0]
    path = tmp_path / f"x{suffix}"
    (Image.fromarray(gray * np.uint16(257)) if mode == "16-bit" else Image.fromarray(gray).convert(mode)).save(path)
    assert np.array_equal(read_image(path), np.dstack([gray] * 3))


def test_read_image_rejects_float_raster(tmp_path):
    Image.fromarray(IMAGE[..., 0] / np.float32(255)).save(tmp_path / "heights.tif")
    with raises_error("image_bit_depth", "32-bit", error_type=InputError):
        read_image(tmp_path / "heights.tif")


def test_read_tile_matches_full_jpeg_decode(tmp_path):
    Image.fromarray(IMAGE).resize((1800, 1200), Image.Resampling.BICUBIC).save(path := tmp_path / "large.jpg")
    assert np.abs(read_tile(path, 160) - resize_to_tile(read_image(path), 160).astype(int)).mean() < 1


def test_read_image_rejects_oversized_header(tmp_path):
    Image.fromarray(IMAGE).save(path := tmp_path / "oversized.bmp")
    path.write_bytes(path.read_bytes()[:18] + np.int32([20_000, 20_000]).tobytes() + path.read_bytes()[26:])
    with raises_error("image_too_large", "160,000,000", error_type=InputError):
        read_image(path)


@pytest.mark.parametrize(
    ("end", "code"), [(0, "image_unknown_format"), (20, "image_unknown_format"), (-200, "image_unreadable")]
)
def test_read_image_rejects_truncated_file(tmp_path, end, code):
    path = tmp_path / "truncated.jpg"
    Image.fromarray(np.tile(IMAGE, (20, 20, 1))).save(path)
    path.write_bytes(path.read_bytes()[:end])
    with raises_error(code, "truncated.jpg", error_type=InputError):
        read_image(path)
