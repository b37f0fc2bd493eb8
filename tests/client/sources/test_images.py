import warnings
from functools import cache

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image
from rasterio.vrt import WarpedVRT

from skymend.town import write_orthophoto, write_photos
from skymend.town.town import CRS, SOUTH_WEST
from skymend_client.sources import orthophoto
from tests.support.errors import raises_error
from tests.support.ground_truth import score_inspection
from tests.support.painted_scenes import CAMERA, build_small_town, inspect_painted_scene, plan_straight_flight


def test_photos_unreadable_files_are_skipped_and_counted(tmp_path, caplog):
    directory = write_photos(build_small_town(), plan_straight_flight(rate_hz=1), tmp_path / "photos", CAMERA)
    (directory / "empty.JPG").touch()
    (directory / "truncated.jpg").write_bytes((directory / "DJI_0002.JPG").read_bytes()[:9000])
    (directory / ".DS_Store").write_text("metadata")
    inspection = inspect_painted_scene(directory, tmp_path / "out")
    assert score_inspection(tmp_path / "out", build_small_town().defects).exact_count == 6
    assert "empty.JPG" in caplog.text
    assert "truncated.jpg" in caplog.text
    assert "2 of 7 images could not be read, and were skipped." in inspection.notes


def test_photos_without_tags_are_merged_by_features(tmp_path):
    directory = write_photos(build_small_town(), plan_straight_flight(rate_hz=1), tmp_path / "photos", CAMERA)
    for path in directory.iterdir():
        Image.fromarray(np.asarray(Image.open(path))).save(path, quality=92)
    inspection = inspect_painted_scene(directory, tmp_path / "out")
    assert [defect.located for defect in inspection.defects] == [False] * 6


@pytest.mark.parametrize("count", [1, 5])
def test_photos_with_gps_only_need_overlap(tmp_path, count):
    directory = write_photos(build_small_town(), plan_straight_flight(count, rate_hz=1), tmp_path / "photos", CAMERA)
    for path in directory.iterdir():
        with Image.open(path) as photo:
            photo.save(path, quality=92, exif=photo.getexif(), xmp=b"")
    inspection = inspect_painted_scene(directory, tmp_path / "out")
    assert {defect.located for defect in inspection.defects} == {count > 1}
    assert score_inspection(tmp_path / "out", build_small_town().defects).exact_count == (6 if count > 1 else 0)


def test_photos_exclude_inspection_output(tmp_path):
    directory = write_photos(build_small_town(), plan_straight_flight(2, rate_hz=1), tmp_path, CAMERA)
    assert [inspect_painted_scene(directory, directory / "out").frames_read for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("crs", "dtype", "tiled"),
    [("EPSG:32632", "uint8", True), ("EPSG:4326", "uint8", False), ("EPSG:3857", "uint16", True)],
)
def test_orthophoto_lists_seam_defects_once_in_any_crs(tmp_path, monkeypatch, crs, dtype, tiled):
    monkeypatch.setattr(orthophoto, "_choose_window_tiles", lambda *_: ((3, 3), 1))
    with (
        rasterio.open(write_orthophoto(build_small_town(), tmp_path / "utm.tif")) as utm,
        WarpedVRT(utm, crs=crs) as warped,
    ):
        layout = {"crs": crs, "transform": warped.transform, "width": warped.width, "height": warped.height}
        with rasterio.open(tmp_path / "a.tif", "w", "GTiff", count=3, dtype=dtype, tiled=tiled, **layout) as copy:
            copy.write(warped.read().astype(dtype) * (257 if dtype == "uint16" else 1))
    inspection = inspect_painted_scene(tmp_path / "a.tif", tmp_path / "out")
    score = score_inspection(tmp_path / "out", build_small_town().defects)
    assert (score.exact_count, score.false_positive_count) == (6, 0)
    assert inspection.frames_read > 1


def test_orthophoto_truncated_file_is_read_partially(tmp_path, monkeypatch):
    monkeypatch.setattr(orthophoto, "_choose_window_tiles", lambda *_: ((3, 3), 1))
    path = write_orthophoto(build_small_town(), tmp_path / "a.tif")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    inspection = inspect_painted_scene(path, tmp_path / "out")
    assert not inspection.complete
    assert "truncated" in inspection.notes[0]


def test_photos_exif_orientation_preserves_position(tmp_path):
    [path] = write_photos(
        build_small_town(), plan_straight_flight(1, 1, east_m=32), tmp_path / "photos", CAMERA
    ).iterdir()
    counts = []
    for orientation in (1, 3, 6, 8):
        with Image.open(path) as photo:
            (exif := photo.getexif())[ExifTags.Base.Orientation] = orientation
            photo.save(tmp_path / "A.JPEG", quality=95, exif=exif, xmp=photo.info["xmp"])
        inspect_painted_scene(tmp_path / "A.JPEG", tmp_path / "out")
        counts.append(score_inspection(tmp_path / "out", build_small_town().defects).exact_count)
    assert min(counts) == counts[0] >= 3


@cache
def get_coarse_bands():
    """Return the town's image as [3, h, w], at 0.1 m per pixel."""
    return build_small_town().image[::2, ::2].transpose(2, 0, 1)


def write_tiff(path, bands, descriptions=None, **layout):
    north_up = rasterio.Affine(0.1, 0, SOUTH_WEST[0], 0, -0.1, SOUTH_WEST[1] + 48)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(
            path, "w", "GTiff", dtype=bands.dtype, **{"crs": CRS, "transform": north_up} | shape | layout
        ) as file,
    ):
        file.write(bands)
        file.descriptions = descriptions or file.descriptions
    return path


TIFF_VARIANTS = {
    "alpha": lambda rgb: (np.concatenate([rgb, np.full_like(rgb[:1], 255)]), {"photometric": "rgb", "alpha": "yes"}),
    "floats": lambda rgb: (rgb / np.float32(255), {"nodata": np.nan}),
    "signed twelve bits": lambda rgb: (rgb.astype(np.int16) * 16, {"nodata": -9999, "interleave": "band"}),
    "multispectral": lambda rgb: (rgb[[2, 1, 0, 1, 1]], {"descriptions": ("Blue", "Green", "Red", "NIR", "Red edge")}),
    "south up": lambda rgb: (
        rgb[:, ::-1],
        {"transform": rasterio.Affine(0.1, 0, SOUTH_WEST[0], 0, 0.1, SOUTH_WEST[1])},
    ),
    "rotated": lambda rgb: (
        rgb.swapaxes(1, 2),
        {"transform": rasterio.Affine(0, 0.1, SOUTH_WEST[0], -0.1, 0, SOUTH_WEST[1] + 48)},
    ),
}


@pytest.mark.parametrize("variant", TIFF_VARIANTS)
def test_orthophoto_accepts_tiff_variants(tmp_path, variant):
    bands, layout = TIFF_VARIANTS[variant](get_coarse_bands())
    inspect_painted_scene(write_tiff(tmp_path / "A.TIFF", bands, **layout), tmp_path / "out")
    assert score_inspection(tmp_path / "out", build_small_town().defects).exact_count == 6


def test_orthophoto_handles_missing_transform_and_coarse_resolution(tmp_path):
    untransformed_path = write_tiff(tmp_path / "a.tif", get_coarse_bands(), transform=None)
    assert {defect.located for defect in inspect_painted_scene(untransformed_path, tmp_path / "out").defects} == {False}
    coarse_path = write_tiff(
        tmp_path / "a.tif", get_coarse_bands()[:, :99, :99], transform=rasterio.Affine(2, 0, 5e5, 0, -2, 5e6)
    )
    assert "too coarsely" in " ".join(inspect_painted_scene(coarse_path, tmp_path / "out").notes)


@pytest.mark.parametrize(
    ("bands", "layout", "code"),
    [
        (np.ones((1, 64, 64), np.float32), {}, "orthophoto_not_colour"),
        (np.ones((5, 64, 64), np.uint16), {}, "orthophoto_bands_unknown"),
        (np.ones((3, 64, 64), np.uint8), {"crs": "EPSG:4326"}, "orthophoto_outside_crs"),
        (
            np.ones((3, 64, 64), np.uint8),
            {"transform": rasterio.Affine(1, 0, 5e9, 0, -1, 5e9)},
            "orthophoto_outside_crs",
        ),
    ],
)
def test_orthophoto_rejects_unusable_file(tmp_path, bands, layout, code):
    with raises_error(code, "a.tif"):
        inspect_painted_scene(write_tiff(tmp_path / "a.tif", bands, **layout), tmp_path / "out")


def test_directory_reports_videos_and_orthophotos(tmp_path):
    (directory := tmp_path / "card").mkdir()
    (directory / "DJI_0001.MP4").touch()
    with raises_error("source_no_images", "DJI_0001.MP4"):
        inspect_painted_scene(directory, tmp_path / "out")
    write_tiff(directory / "a.tif", get_coarse_bands())
    with raises_error("source_orthophoto_directory", "a.tif"):
        inspect_painted_scene(directory, tmp_path / "out")
    (directory / "a.tif").unlink()
    write_photos(build_small_town(), plan_straight_flight(1, 1), directory, CAMERA)
    assert "videos (1) were not inspected" in " ".join(inspect_painted_scene(directory, tmp_path / "out").notes)
