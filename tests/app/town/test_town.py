import av
import cv2
import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image

from skymend.town import (
    Camera,
    Pose,
    Town,
    photograph,
    survey,
    write_labelled,
    write_orthophoto,
    write_photos,
    write_video,
)
from skymend.town.survey import compute_ground_homography


@pytest.fixture(scope="module")
def town():
    return Town.generate(3, blocks=(1, 1), solar=True)


def test_generate_is_deterministic_and_keeps_earlier_defects(town):
    sparse_town = Town.generate(3, blocks=(1, 1), solar=True, defects_per_block=2)
    assert np.array_equal(sparse_town.intact_image, town.intact_image)
    assert sparse_town.defects == town.defects[:2]


def test_outlines_match_damage_mask(town):
    assert {defect.object for defect in town.defects} == {"roof", "road", "lawn"}
    painted_m2 = np.count_nonzero(town.damage_mask) * town.resolution_m**2
    assert painted_m2 == pytest.approx(sum(defect.area_m2 for defect in town.defects), rel=0.04)
    repaired = town.repaired(town.defects)
    assert np.array_equal(repaired.image, town.intact_image)
    assert not repaired.damage_mask.any()


@pytest.mark.parametrize(("yaw_deg", "pitch_deg"), [(0, -90), (130, -90), (250, -65)])
def test_photograph_matches_ground_homography(town, yaw_deg, pitch_deg):
    defect = town.defects[0]
    camera = Camera(960, 720)
    east_m, north_m = defect.outline_m.centroid.coords[0]
    pose = Pose(0, east_m + 4, north_m - 3, 40, yaw_deg, pitch_deg)
    difference_mask = photograph(town, camera, pose) != photograph(town.repaired([defect]), camera, pose)
    column, row, depth = compute_ground_homography(camera, pose) @ [east_m, north_m, 1]
    assert np.argwhere(difference_mask.any(2)).mean(0) == pytest.approx([row / depth, column / depth], abs=2)


def test_homography_has_north_up_at_zero_yaw():
    column, row, depth = compute_ground_homography(Camera(101, 101), Pose(0, 0, 0, 40, 0)) @ [1, 2, 1]
    assert column / depth > 50 > row / depth


def test_write_labelled_fills_classes_and_masks_damaged_tiles(town, tmp_path):
    write_labelled(town, tmp_path, 2, objects=["road", "solar"])
    counts = {
        str(directory.relative_to(tmp_path)): len(list(directory.glob("*.jpg"))) for directory in tmp_path.glob("**/")
    }
    assert counts == {".": 0, "road": 0, "road/intact": 2, "road/damaged": 2, "solar": 2}
    masks = list(tmp_path.rglob("*.mask.png"))
    assert [(mask.parent.name, cv2.imread(str(mask)).any()) for mask in masks] == [("damaged", True)] * 2


def test_footage_is_georeferenced(town, tmp_path):
    poses = survey(town, rate_hz=1)
    camera = Camera(320, 180)
    lon, lat = Town.to_lonlat((poses[0].east_m, poses[0].north_m))
    assert Town.to_metres((lon, lat)) == pytest.approx([poses[0].east_m, poses[0].north_m])

    with av.open(str(write_video(town, poses, tmp_path / "flight.mp4", camera))) as video:
        assert len(list(video.decode())) == len(poses)
    assert f"[latitude: {lat:.7f}] [longitude: {lon:.7f}]" in (tmp_path / "flight.srt").read_text()

    with Image.open(write_photos(town, poses[:1], tmp_path, camera) / "DJI_0001.JPG") as photo:
        degrees, minutes, seconds = photo.getexif().get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude]
    assert float(degrees + minutes / 60 + seconds / 3600) == pytest.approx(lat, abs=1e-7)

    with rasterio.open(write_orthophoto(town, tmp_path / "town.tif")) as file:
        assert file.lnglat() == pytest.approx(Town.to_lonlat(np.divide(town.size_m, 2)), abs=1e-7)
