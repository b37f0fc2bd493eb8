"""Latency from a 1080p frame at 30 Hz to its result over gRPC: `python -m benchmarks.inspection.live WORK`."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from skymend.town import Camera, Town, survey, write_video
from tests.support.ground_truth import get_town_model, score_inspection
from tests.support.loopback_drone import LoopbackDrone, run_live_inspection

if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    model = get_town_model(work_directory)
    town = Town.generate(24, blocks=(2, 1))
    video = work_directory / "live.mp4"
    poses = survey(town, rate_hz=30, speed_m_s=8, height_m=45)
    if not video.exists():
        write_video(town, poses, video, Camera(1920, 1080))
    for options in ((), ("--every-frame",)):
        arguments = "--duration", poses[-1].time_s - 0.5, *options
        with (
            closing(LoopbackDrone(video, poses)) as drone,
            run_live_inspection(model, drone, work_directory / "live", *arguments) as (process, updates),
        ):
            latencies_ms = [
                1000 * (time.time() - update.frame.arrived_unix_s) for update in updates if update.HasField("frame")
            ]
            process.wait()
        median, p95 = np.percentile(latencies_ms, (50, 95))
        print(
            f"{' '.join(options) or 'default'}: {len(latencies_ms)} results, median {median:.0f} ms, 95% {p95:.0f} ms"
        )
        print(f"  {score_inspection(work_directory / 'live', town.defects)} | load {os.getloadavg()[0]:.1f}")
