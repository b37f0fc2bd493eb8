import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from skymend.town import Pose, Town, photograph, write_srt, write_video
from skymend_client.sources.frame import Rig
from tests.support.errors import raises_error
from tests.support.ground_truth import score_inspection
from tests.support.painted_scenes import (
    CAMERA,
    build_small_town,
    encode_images,
    inspect_painted_scene,
    plan_straight_flight,
    read_csv_rows,
)

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)


def are_all_defects_exact(directory):
    score = score_inspection(directory, build_small_town().defects)
    return (score.exact_count, score.false_positive_count) == (6, 0)


def render_frames(poses):
    return [photograph(build_small_town(), CAMERA, pose) for pose in poses]


def get_variable_speed_pose(time_s):
    """Return a pose of a flight whose speed varies, so that its motion determines the time offset."""
    return Pose(time_s, 6 + 7 * time_s + 4 * np.sin(1.1 * time_s) + 2 * np.sin(0.4 * time_s), 24, 42, 90)


def write_log(path, start):
    """Write a log from 10 s before the video to 10 s after. `start` is the video's start on the log's clock."""
    lines = ["time,latitude,longitude,height,yaw,gimbal_pitch"]
    for time_s in np.arange(-10, 18, 0.2).tolist():
        lon, lat = Town.to_lonlat((get_variable_speed_pose(time_s).east_m, 24))
        lines.append(f"{(start + timedelta(seconds=time_s)).isoformat()},{lat:.8f},{lon:.8f},42,90,-90")
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def variable_speed_images():
    return render_frames(get_variable_speed_pose(index / 6) for index in range(48))


def test_video_lists_defects_once_from_few_frames(painted_flight):
    assert are_all_defects_exact(painted_flight)
    assert all(3 <= int(row["sightings"]) <= 8 for row in read_csv_rows(painted_flight / "defects.csv"))


def test_every_frame_analyses_all_frames(painted_video, tmp_path):
    inspection = inspect_painted_scene(painted_video, tmp_path, every_frame=True)
    assert inspection.frames_analysed == inspection.frames_read == 30
    assert are_all_defects_exact(tmp_path)


def test_video_skips_covered_ground(tmp_path):
    poses = [Pose(index / 2, 32, 24, 60, 0) for index in range(60)]
    write_srt(poses, tmp_path / "a.srt", CAMERA)
    inspection = inspect_painted_scene(
        encode_images(tmp_path / "a.mp4", render_frames(poses[:1]) * 60, np.arange(60) / 2), tmp_path / "out"
    )
    assert inspection.frames_analysed <= 8
    assert are_all_defects_exact(tmp_path / "out")


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_video_applies_display_rotation(painted_video, tmp_path, rotation):
    rotated_images = [np.rot90(image, -rotation // 90) for image in render_frames(plan_straight_flight())]
    video = encode_images(tmp_path / "a.mp4", rotated_images, rotation=rotation)
    inspect_painted_scene(video, tmp_path / "out", log=painted_video.with_suffix(".srt"))
    assert are_all_defects_exact(tmp_path / "out")


def test_video_variable_frame_rate_uses_timestamps(painted_video, tmp_path):
    poses = [*plan_straight_flight(1.5, rate_hz=15), *plan_straight_flight(rate_hz=3)[5:]]
    video = encode_images(tmp_path / "a.mp4", render_frames(poses), [pose.time_s for pose in poses])
    inspect_painted_scene(video, tmp_path / "out", log=painted_video.with_suffix(".srt"))
    assert are_all_defects_exact(tmp_path / "out")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_video_truncated_file_is_read_partially(painted_video, tmp_path, suffix):
    video = encode_images(tmp_path / f"a{suffix}", render_frames(plan_straight_flight()))
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    inspection = inspect_painted_scene(video, tmp_path / "out", log=painted_video.with_suffix(".srt"))
    assert inspection.defects
    assert not inspection.complete
    assert "truncated" in (tmp_path / "out" / "report.html").read_text()


def test_video_rejects_file_without_index(painted_video, tmp_path):
    (tmp_path / "a.mp4").write_bytes(painted_video.read_bytes()[:20_000])
    with raises_error("video_index_missing", "a.mp4"):
        inspect_painted_scene(tmp_path / "a.mp4", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "edit_subtitles",
    [
        lambda text: text.replace("gb_pitch: -90.0", "gb_pitch: 5.0"),
        lambda text: re.sub(r"rel_alt: [\d.]+", "", text),
    ],
    ids=["above the horizon", "no height"],
)
def test_video_invalid_poses_give_no_position(painted_video, tmp_path, edit_subtitles):
    (tmp_path / "a.srt").write_text(edit_subtitles(painted_video.with_suffix(".srt").read_text()))
    inspection = inspect_painted_scene(painted_video, tmp_path / "out", log=tmp_path / "a.srt")
    assert len(inspection.defects) == 6
    assert all(row["latitude"] == row["area_m2"] == "" for row in read_csv_rows(tmp_path / "out" / "defects.csv"))
    assert "no position" in " ".join(inspection.notes)


def test_video_gps_gap_is_not_interpolated(painted_video, tmp_path):
    cues = painted_video.with_suffix(".srt").read_text().split("\n\n")
    cues[3:27] = [re.sub(r"itude: [\d.]+", "itude: 0.000000", cue) for cue in cues[3:27]]
    (tmp_path / "a.srt").write_text("\n\n".join(cues))
    inspection = inspect_painted_scene(painted_video, tmp_path / "out", log=tmp_path / "a.srt", every_frame=True)
    assert {defect.located for defect in inspection.defects} == {True, False}
    assert all(defect.located == (not 0.4 < defect.picture.time_s < 4.4) for defect in inspection.defects)


@pytest.mark.parametrize(("yaw_deg", "pitch_deg", "focal_35mm"), [(20, -90, 24), (90, -60, 24), (270, -90, 20)])
def test_video_estimates_missing_heading_pitch_and_focal_length(tmp_path, yaw_deg, pitch_deg, focal_35mm):
    poses = plan_straight_flight(7, yaw_deg=yaw_deg, pitch_deg=pitch_deg, east_m=-20 if pitch_deg > -90 else -3)
    poses = [replace(pose, height_m=55) for pose in poses] if yaw_deg == 20 else poses
    video = write_video(build_small_town(), poses, tmp_path / "a.mp4", replace(CAMERA, focal_35mm=focal_35mm))
    subtitles = re.sub(r"\[gb_yaw.*?\]", "", video.with_suffix(".srt").read_text())
    video.with_suffix(".srt").write_text(subtitles if focal_35mm == 24 else re.sub(r"\[focal_len.*?\]", "", subtitles))
    inspect_painted_scene(video, tmp_path / "out")
    assert are_all_defects_exact(tmp_path / "out")


@pytest.mark.parametrize(
    ("creation_time", "offset_s"),
    [
        (NOON, None),
        (NOON + timedelta(seconds=3), None),
        (NOON + timedelta(hours=2), None),
        (None, None),
        (NOON - timedelta(days=9), 10),
    ],
    ids=["clocks agree", "camera's clock is off", "local time", "no creation time", "stated offset"],
)
def test_time_alignment_finds_video_start(variable_speed_images, tmp_path, creation_time, offset_s):
    video = encode_images(
        tmp_path / "a.mp4",
        variable_speed_images,
        **({"creation_time": creation_time.isoformat()} if creation_time else {}),
    )
    inspect_painted_scene(
        video, tmp_path / "out", write_log(tmp_path / "log.csv", NOON), offset_s, rig=Rig(focal_35mm=24)
    )
    assert are_all_defects_exact(tmp_path / "out")


@pytest.mark.parametrize(("start", "offset_s"), [(NOON + timedelta(days=3), None), (NOON, 500), (NOON, -500)])
def test_time_alignment_rejects_disjoint_log(variable_speed_images, tmp_path, start, offset_s):
    video = encode_images(tmp_path / "a.mp4", variable_speed_images[:6], creation_time=NOON.isoformat())
    with raises_error("video_log_no_overlap", "log.csv", "a.mp4", "--offset"):
        inspect_painted_scene(video, tmp_path / "out", write_log(tmp_path / "log.csv", start), offset_s)
