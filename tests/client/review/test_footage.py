import shutil

import pytest
from PIL import Image

from skymend.api.review import review
from skymend.town import Pose, write_orthophoto, write_photos, write_video
from skymend_client.review.footage import Footage
from skymend_client.review.labels import LabelStore, infer_tile_m
from skymend_client.sources import orthophoto
from skymend_client.sources.factory import FlightLog
from skymend_common.model.labels import Label
from skymend_common.utils.progress import no_op_progress
from tests.support.painted_scenes import CAMERA, build_small_town


def load_tiles(source, tile_m=None, log=None):
    footage = Footage(source, source.parent / "labels", FlightLog(log))
    footage.tile_m, footage.may_choose_scale = tile_m, tile_m is None
    (tile_directory := source.parent / "tile_directory").mkdir()
    return footage, list(footage.iter_tiles(tile_directory, no_op_progress))


def test_footage_chooses_tile_size_from_cruise_height(tmp_path):
    poses = [Pose(number, 20 + 4 * number, 24, height_m, 0) for number, height_m in enumerate((16, 40, 40, 40))]
    footage, tiles = load_tiles(write_video(build_small_town(), poses, tmp_path / "a.mp4", CAMERA))
    assert {tile.side_m for tile in tiles} == {footage.tile_m} == {6.5}
    assert [sum(f" {second}.0s " in tile.name for tile in tiles) for second in range(2)] == [4 * 2, 9 * 5]


@pytest.mark.parametrize(("log", "expected_count"), [(None, 16), ("elsewhere.srt", 7 * 4)])
def test_footage_tiles_by_ground_size_only_with_log(tmp_path, log, expected_count):
    video = write_video(
        build_small_town(), [Pose(0, 30, 24, 40, 0), Pose(1, 30, 24, 40, 0)], tmp_path / "a.mp4", CAMERA
    )
    shutil.move(video.with_suffix(".srt"), tmp_path / "elsewhere.srt")
    footage, tiles = load_tiles(video, 8.0, log and tmp_path / log)
    assert len(tiles) == expected_count
    assert bool(footage.warnings) == (log is None)


def test_footage_yields_each_orthophoto_tile_once(tmp_path, monkeypatch):
    monkeypatch.setattr(orthophoto, "_WINDOW_OVERLAPS", (2, 2))
    monkeypatch.setattr(orthophoto, "_OVERLAP_M", 16.0)
    _, tiles = load_tiles(write_orthophoto(build_small_town(), tmp_path / "a.tif"), 8.0)
    assert [Image.open(tile.path).size for tile in tiles] == [(160, 160)] * (8 * 6)


@pytest.mark.parametrize(("side_m", "external_count", "expected"), [(7.5, 0, 7.5), (None, 0, None), (7.5, 2, None)])
def test_review_reuses_tile_size_of_existing_labels(tmp_path, label_directory, side_m, external_count, expected):
    [photo] = write_photos(build_small_town(), [Pose(0, 30, 24, 40, 0)], tmp_path / "photos", CAMERA).iterdir()
    LabelStore(label_directory).set_label("0" * 16, Label("road"), photo, "a@3m", side_m=side_m)
    for number in range(external_count):
        Image.new("RGB", (9, 9), (0, 0, 90 * number)).save(label_directory / "road" / f"{number}.png")
    assert infer_tile_m(LabelStore(label_directory).get_examples().values()) == expected
    with review(photo, label_directory) as page:
        footage = page.session.pool.footage
        assert (footage.tile_m, footage.may_choose_scale) == (expected, False)
