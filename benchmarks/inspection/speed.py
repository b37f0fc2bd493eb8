"""Speed on two real videos beside the dense peer: `python -m benchmarks.inspection.speed MODEL WORK [hover|village]`.

The peer runs as a whole command on the first `--peer-frames` frames, and its time per frame is added for the rest.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.measure import DATA_DIRECTORY, measure_command, measure_skymend
from skymend_client.sources.decoding import Video

PEER_COMMAND = sys.executable, "-m", "benchmarks.inspection.peers"
VILLAGE_DIRECTORY = DATA_DIRECTORY / "whole-scenes" / "village"
CASES = {
    "hover": (DATA_DIRECTORY / "video" / "hover-1080p.mp4", ("--every-frame",), 5),
    "village": (VILLAGE_DIRECTORY / "flight.mp4", ("--log", VILLAGE_DIRECTORY / "flight.csv", "--offset", 0), 2),
}
"""The video, the options of `skymend inspect`, and the target multiple of the peer's rate."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("case", nargs="?", choices=CASES)
    parser.add_argument("--peer-frames", type=int, default=30, help="0 for all frames")
    arguments = parser.parse_args()
    network_path = arguments.work_directory / "lraspp.onnx"
    if not network_path.exists():
        arguments.work_directory.mkdir(parents=True, exist_ok=True)
        measure_command(*PEER_COMMAND, "export", network_path, quiet=True)
    for name in [arguments.case] if arguments.case else CASES:
        video, options, target_ratio = CASES[name]
        cost = measure_skymend("inspect", arguments.model, video, "--out", arguments.work_directory / name, *options)
        peer_cost = measure_command(*PEER_COMMAND, "run", video, network_path, arguments.peer_frames)
        measured_count, frame_time_s = map(float, peer_cost.stdout.split())
        frame_count = Video(video).frame_count
        peer_time_s = peer_cost.seconds + (frame_count - measured_count) * frame_time_s
        print(f"{name}, {frame_count} frames: {cost}")
        print(
            f"  peer: {peer_time_s:.1f} s, at {1000 * frame_time_s:.0f} ms per frame over {measured_count:.0f} frames"
        )
        print(
            f"  {peer_time_s / cost.seconds:.2f} times its rate, target {target_ratio} | load {os.getloadavg()[0]:.1f}"
        )


if __name__ == "__main__":
    main()
