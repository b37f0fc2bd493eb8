from dataclasses import replace

import numpy as np
import pytest

from skymend.town import photograph, write_srt
from tests.support.ground_truth import score_inspection
from tests.support.painted_scenes import (
    CAMERA,
    build_small_town,
    encode_images,
    inspect_painted_scene,
    plan_straight_flight,
)


@pytest.mark.parametrize(("height_m", "every_frame"), [(8, False), (8, True), (-6, False)])
def test_parallax_corrects_position_and_area(tmp_path, height_m, every_frame):
    """On flat ground, the area at 8 m would be overstated by half, and every detection would have its own position."""
    town = build_small_town()
    poses = [replace(pose, height_m=40) for pose in plan_straight_flight(6.5, east_m=0)]
    images = [photograph(town, CAMERA, replace(pose, height_m=40 - height_m)) for pose in poses]
    write_srt(poses, tmp_path / "a.srt", CAMERA)
    video_path = encode_images(tmp_path / "a.mp4", images)
    inspection = inspect_painted_scene(video_path, tmp_path / "out", every_frame=every_frame)
    expected = [defect for defect in town.defects if 2 < defect.outline_m.bounds[1] < defect.outline_m.bounds[3] < 46]
    score = score_inspection(tmp_path / "out", expected)
    assert (score.exact_count, len(inspection.defects)) == (len(expected), 6)
    heights_m = [defect.height_m for defect in inspection.defects if defect.height_m]
    assert np.median(heights_m) == pytest.approx(height_m, abs=1)
