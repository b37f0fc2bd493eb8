"""Simulated sensor drift in logged camera poses."""

from dataclasses import replace

import numpy as np

from skymend.town import Pose


def add_pose_drift(poses: list[Pose], seed: int) -> list[Pose]:
    """Return `poses` as a consumer drone logs them: GPS drifts by 0.5 m per axis, and the compass by 1 degree."""
    rng = np.random.default_rng(seed)
    times_s = np.array([pose.time_s for pose in poses])
    periods_s = rng.uniform(15, 60, (4, 4, 1))
    phases = rng.uniform(0, 2 * np.pi, (4, 4, 1))
    unit_drift = np.sin(2 * np.pi * times_s / periods_s + phases).sum(axis=1) / np.sqrt(2)
    errors = (unit_drift.T * (0.5, 0.5, 0.3, 1.0)).tolist()
    return [
        replace(
            pose,
            east_m=pose.east_m + east_m,
            north_m=pose.north_m + north_m,
            height_m=pose.height_m + up_m,
            yaw_deg=pose.yaw_deg + yaw_deg,
        )
        for pose, (east_m, north_m, up_m, yaw_deg) in zip(poses, errors, strict=True)
    ]
