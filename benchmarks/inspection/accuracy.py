"""Accuracy on generated flights: `python -m benchmarks.inspection.accuracy WORK [--seeds N...] [--sources NAME...]`."""

import argparse
import logging
import re
from pathlib import Path

from skymend.api.inspection import inspect
from skymend.town import Town, survey, write_orthophoto, write_photos, write_srt, write_video
from tests.support.ground_truth import get_town_model, score_inspection
from tests.support.pose_drift import add_pose_drift

SOURCE_NAMES = "video", "drift", "bare-log", "oblique", "photos", "orthophoto"


def prepare_source(directory: Path, seed: int, name: str) -> tuple[Path, Path | None]:
    """Return the source and the log of the case `name`. The files are cached in `directory`."""
    town = Town.generate(seed)
    poses = survey(town, lane_spacing_m=32, pitch_deg=-65 if name == "oblique" else -90)
    if name == "photos":
        path = directory / "photos"
        if not path.exists():
            write_photos(town, poses[::10], path)
        return path, None
    if name == "orthophoto":
        path = directory / "town.tif"
        return path if path.exists() else write_orthophoto(town, path), None
    path = directory / ("oblique.mp4" if name == "oblique" else "down.mp4")
    if not path.exists():
        write_video(town, poses, path)
    log_path = directory / f"{name}.srt" if name in ("drift", "bare-log") else None
    if name == "drift":
        write_srt(add_pose_drift(poses, seed), log_path)
    elif name == "bare-log":
        log_path.write_text(re.sub(r"\[(gb_yaw|focal_len).*?\]", "", path.with_suffix(".srt").read_text()))
    return path, log_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42])
    parser.add_argument("--sources", nargs="+", choices=SOURCE_NAMES, default=["video", "orthophoto"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model = get_town_model(arguments.work_directory)
    for seed in arguments.seeds:
        directory = arguments.work_directory / f"town-{seed}"
        directory.mkdir(exist_ok=True)
        for name in arguments.sources:
            source, log = prepare_source(directory, seed, name)
            inspect(model, source, directory / f"out-{name}", log=log)
            score = score_inspection(directory / f"out-{name}", Town.generate(seed).defects)
            print(f"town {seed}, {name}: {score}", flush=True)


if __name__ == "__main__":
    main()
