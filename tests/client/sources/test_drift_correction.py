from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from skymend.town import photograph, survey
from skymend_client.geometry.camera import Camera
from skymend_client.imaging.images import resize_image
from skymend_client.sources.drift_correction import estimate_corrections
from skymend_client.sources.frame import Frame
from tests.support.painted_scenes import CAMERA, build_small_town
from tests.support.pose_drift import add_pose_drift

SIZE = CAMERA.width_px, CAMERA.height_px


def make_camera(pose):
    return Camera((pose.east_m, pose.north_m, pose.height_m), pose.yaw_deg, pose.pitch_deg, 0, CAMERA.focal_px, SIZE)


@pytest.mark.parametrize(("pitch_deg", "has_drift"), [(-90, True), (-65, False)])
def test_corrections_reduce_drift_and_preserve_exact_poses(pitch_deg, has_drift):
    """The town's identical houses produce false matches, which must not move an exact pose."""
    poses = survey(build_small_town(), rate_hz=1, speed_m_s=8.5, lane_spacing_m=24, pitch_deg=pitch_deg)
    logged = list(map(make_camera, add_pose_drift(poses, 1) if has_drift else poses))
    empty_frame = Frame("", SIZE, None)
    frames = [
        replace(
            empty_frame,
            read_rgb=partial(resize_image, photograph(build_small_town(), CAMERA, pose)),
            time_s=pose.time_s,
            projection=camera,
        )
        for pose, camera in zip(poses, logged, strict=True)
    ]
    with ThreadPoolExecutor(1) as pool:
        corrections = estimate_corrections(frames, pool)

    def compute_scatter_m(cameras):
        """Return the standard deviation of the errors of the frames' centres on the ground."""
        centre = np.array([SIZE]) / 2
        errors = [
            camera.to_plane(centre)[0] - make_camera(pose).to_plane(centre)[0]
            for camera, pose in zip(cameras, poses, strict=True)
        ]
        return np.sqrt(np.var(errors, axis=0).sum())

    corrected = [corrections.correct_camera(frame.projection, frame.time_s) for frame in frames]
    assert compute_scatter_m(corrected) < max(0.15, 0.7 * compute_scatter_m(logged))
