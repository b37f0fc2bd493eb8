from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from skymend.town import Pose, photograph, write_srt, write_video
from skymend_client.geometry import homography
from skymend_client.geometry.camera import Camera, PlanarProjection
from skymend_client.imaging.grades import RatioRule
from skymend_client.inspection.analysis.association import Observation, TrackAssociator
from skymend_client.inspection.analysis.defect_track import GroundDetection
from skymend_client.inspection.analysis.sparse_grid import SparseGrid, VisibleCells
from skymend_client.sources.frame import Frame
from skymend_client.sources.tiling import Tiling
from tests.support.ground_truth import score_inspection
from tests.support.painted_scenes import (
    CAMERA,
    MAGENTA,
    PaintDetector,
    build_small_town,
    encode_images,
    inspect_painted_scene,
    plan_straight_flight,
)


def track_boxes(*frames, step_s=0.5):
    """Associate one list of boxes per frame, and return the sorted areas of the resulting tracks."""
    associator = TrackAssociator()
    for frame_number, boxes in enumerate(frames):
        detections = [
            GroundDetection(shapely.box(*box[:4]), "road", 0.1, frame_number, "truncated" in box, True, 0.5, None, 1.7)
            for box in boxes
        ]
        associator.associate_observations(
            [Observation(detection, 0.9) for detection in detections], 0.5, 1.0, frame_number * step_s
        )
    return sorted(round(track.state_estimate.outline.area, 1) for track in associator.tracks.values())


def test_track_area_ignores_position_jitter():
    assert track_boxes(*([(x, x, x + 2, x + 2)] for x in (0, 0.4, -0.4, 0.2))) == [4]


def test_associator_merges_bridged_tracks():
    assert track_boxes([(0, 0, 2, 1), (4, 0, 6, 1)], [(0, 0, 6, 1)]) == [6]


def test_associator_keeps_adjacent_defects_separate():
    assert track_boxes([(0, 0, 1, 1)], [(0, 0, 1, 1), (2.5, 0, 3.5, 1)], [(2.5, 0, 3.5, 1)]) == [1, 1]


def test_associator_reidentifies_track_after_gps_drift():
    assert track_boxes([(0, 0, 1, 1)], [(2, 0, 3, 1)], step_s=30) == [1]
    assert track_boxes([(0, 0, 1, 1)], [(6, 0, 7, 1)], step_s=30) == [1, 1]


def test_track_unites_truncated_detections():
    assert track_boxes(*([(x, 0, x + 30, 0.5, "truncated")] for x in range(0, 200, 5))) == [225 * 0.5]


def test_tracker_omits_unconfirmed_track(tmp_path):
    poses = plan_straight_flight()
    images = [photograph(build_small_town(), CAMERA, pose) for pose in poses]
    images[15][170:190, 20:40] = MAGENTA
    write_srt(poses, tmp_path / "a.srt", CAMERA)
    inspection = inspect_painted_scene(encode_images(tmp_path / "a.mp4", images), tmp_path / "out", every_frame=True)
    assert (len(inspection.defects), len(inspection.fleeting)) == (6, 1)


def test_damaged_tile_without_mask_has_no_area(painted_video, tmp_path):
    class EmptyMaskDetector(PaintDetector):
        def predict_mask(self, image, object_name):
            return np.zeros(image.shape[:2], bool)

    inspection = inspect_painted_scene(painted_video, tmp_path, detector=EmptyMaskDetector(has_decoder=False))
    assert {defect.area_m2 for defect in inspection.defects} == {None}
    assert score_inspection(tmp_path, build_small_town().defects).detected_count == 6


def test_ratio_rule_applies_threshold(painted_video, tmp_path):
    def count_defects(threshold):
        return len(inspect_painted_scene(painted_video, tmp_path, rule=RatioRule({"road": threshold})).defects)

    assert count_defects(0.01) == 6 > count_defects(0.1) > count_defects(0.9) == 0


def test_selector_accepts_finer_frames_of_observed_ground(tmp_path):
    high_poses = [Pose(index / 2, 32, 24, 160, 0) for index in range(16)]
    poses = high_poses + [replace(pose, time_s=pose.time_s + 8, height_m=60) for pose in high_poses[:6]]
    inspection = inspect_painted_scene(
        write_video(build_small_town(), poses, tmp_path / "a.mp4", CAMERA), tmp_path / "out"
    )
    assert score_inspection(tmp_path / "out", build_small_town().defects).exact_count == len(inspection.defects) == 6
    assert all(defect.picture.time_s >= 8 for defect in inspection.defects)


@pytest.mark.parametrize(
    ("tile_m", "height_m", "grid"), [(8, 40, (8, 4)), (8, 20, (4, 2)), (None, 40, (4, 4)), (8, None, (4, 4))]
)
def test_tile_grid_follows_ground_sample_distance(tile_m, height_m, grid):
    camera = height_m and Camera((0, 0, height_m), 0, -90, 0, 1000, (1600, 880))
    assert Tiling(160, tile_m).choose_grid(Frame("a", (1600, 880), None, projection=camera)) == grid


@given(st.lists(st.tuples(st.integers(-70, 70), st.integers(-70, 70)), min_size=1, max_size=5))
def test_sparse_grid_matches_dense_array(corners):
    grid = SparseGrid(1.0, 1)
    expected = np.zeros((200, 200))
    for x, y in corners:
        cells = VisibleCells.from_projection(PlanarProjection(homography.make_translation(x, y), (45, 20)), 1.0)
        grid.write_cells(cells, grid.read_cells(cells) + 1)
        expected[x + 70 : x + 115, y + 70 : y + 90] += 1
    indices, values = grid.get_occupied_cells()
    assert len(indices) == np.count_nonzero(expected)
    assert (expected[tuple((indices + 70).T)] == values[:, 0]).all()
