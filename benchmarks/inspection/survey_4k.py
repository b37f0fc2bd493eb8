"""A moving 4K survey at 30 frames per second: `python -m benchmarks.inspection.survey_4k WORK [--every-frame]`."""

import os
import sys
from pathlib import Path

from benchmarks.measure import measure_skymend
from skymend.town import Camera, Town, survey, write_video
from tests.support.ground_truth import get_town_model, read_exported_defects, score_inspection

if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    model = get_town_model(work_directory)
    video = work_directory / "survey-4k.mp4"
    town = Town.generate(25, blocks=(2, 1), defects_per_block=10, resolution_m=0.025)
    poses = survey(town, rate_hz=30, speed_m_s=8, height_m=45)
    if not video.exists():
        write_video(town, poses, video, Camera(3840, 2160), preset="superfast")
    length_s = len(poses) / 30
    print(f"{length_s:.1f} s of video at {video.stat().st_size * 8e-6 / length_s:.0f} Mbit/s")
    cases = {"default": ()}
    if "--every-frame" in sys.argv:
        cases["every-frame"] = ("--every-frame",)
    for name, options in cases.items():
        cost = measure_skymend("inspect", model, video, "--out", work_directory / f"4k-{name}", *options)
        print(f"{name}: {cost}, {length_s / cost.seconds:.2f} times real time")
        print(f"  {score_inspection(work_directory / f'4k-{name}', town.defects)} | load {os.getloadavg()[0]:.1f}")
    if "--every-frame" in sys.argv:
        default_defects, all_defects = (
            read_exported_defects(work_directory / f"4k-{name}") for name in ("default", "every-frame")
        )
        missed_count = sum(
            not any(outline.distance(other) < 1 for other, _ in default_defects) for outline, _ in all_defects
        )
        print(f"default settings miss {missed_count} of the {len(all_defects)} defects that --every-frame finds")
