from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from skymend.town import Pose, photograph, write_photos
from skymend_client.sources.frame import Rig
from skymend_client.sources.photos import PhotoSource
from skymend_common.utils.progress import no_op_progress
from tests.support.ground_truth import score_inspection
from tests.support.painted_scenes import (
    CAMERA,
    build_small_town,
    encode_images,
    inspect_painted_scene,
    plan_straight_flight,
    read_csv_rows,
)


def test_registration_lists_defects_once_on_return_pass(tmp_path):
    poses = plan_straight_flight(rate_hz=5)
    turn_poses = [replace(poses[-1], yaw_deg=90 + step) for step in range(6, 180, 6)]
    return_poses = [replace(pose, yaw_deg=270) for pose in poses[::-1]]
    video = encode_images(
        tmp_path / "a.mp4",
        [photograph(build_small_town(), CAMERA, pose) for pose in (*poses, *turn_poses, *return_poses)],
    )
    inspect_painted_scene(video, tmp_path / "out")
    rows = read_csv_rows(tmp_path / "out" / "defects.csv")
    assert all(row["latitude"] == row["area_m2"] == row["position_uncertainty_m"] == "" for row in rows)
    expected_areas_px = sorted(defect.area_m2 * (CAMERA.focal_px / 42) ** 2 for defect in build_small_town().defects)
    assert sorted(float(row["area_px"]) for row in rows) == pytest.approx(expected_areas_px, rel=0.15)


def test_registration_separates_defects_across_scene_cut(tmp_path):
    image = photograph(build_small_town(), CAMERA, Pose(0, 32, 24, 64, 0))
    mirrored = image[::-1]
    single_shot = inspect_painted_scene(encode_images(tmp_path / "a.mp4", [image] * 4), tmp_path / "one")
    two_shots = inspect_painted_scene(
        encode_images(tmp_path / "b.mp4", [image] * 4 + [mirrored] * 4), tmp_path / "both"
    )
    assert len(two_shots.defects) == 2 * len(single_shot.defects) == 12


def test_adjustment_corrects_rotated_photo(tmp_path):
    directory = write_photos(
        build_small_town(),
        plan_straight_flight(rate_hz=1),
        tmp_path / "photos",
        replace(CAMERA, width_px=960, height_px=540),
    )
    with Image.open(directory / "DJI_0003.JPG") as photo:
        photo.rotate(180).save(directory / "DJI_0003.JPG", quality=90, exif=photo.getexif(), xmp=photo.info["xmp"])
    inspection = inspect_painted_scene(directory, tmp_path / "out")
    score = score_inspection(tmp_path / "out", build_small_town().defects)
    assert (score.exact_count, score.false_positive_count) == (6, 0)
    assert "DJI_0003.JPG" in inspection.notes[0]


def test_real_survey_keypoint_projects_within_3_m(real_data):
    directory = real_data / "survey" / "photos"
    paths = [directory / f"DJI_00{number}.JPG" for number in (20, 21, 22, 25, 26, 27)]
    cameras = PhotoSource(directory, paths, Rig(), 2, no_op_progress).cameras
    # The southern tip of the small island of lawn, read off each photo by a model. Photos 25 and 26 are upside down.
    tip_pixels = {21: (3560, 1220), 25: (1880, 1760), 26: (1830, 930)}
    positions_m = [
        cameras[directory / f"DJI_00{number}.JPG"].to_plane(np.array([pixel], float))
        for number, pixel in tip_pixels.items()
    ]
    assert np.linalg.norm(np.ptp(positions_m, axis=0)) < 3
