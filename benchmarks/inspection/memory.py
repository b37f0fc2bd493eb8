"""Peak memory: `python -m benchmarks.inspection.memory WORK [video|orthophoto] [--full]`.

By default the inputs are small. `--full` takes an hour of video and a gigapixel.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import av

from benchmarks.measure import measure_skymend
from skymend.town import Camera, Pose, Town, write_orthophoto, write_srt, write_video
from tests.support.ground_truth import get_town_model

RATE_HZ = 5
SPEED_M_S = 6.4


def prepare_long_video(work_directory: Path, minutes: int) -> Path:
    """Repeat one 20 s pass over a town, with a log that continues over new ground, so that tracks keep accumulating."""
    clip = work_directory / "pass.mp4"
    path = work_directory / f"{minutes}-minutes.mp4"
    poses = [Pose(i / RATE_HZ, i / RATE_HZ * SPEED_M_S, 24, 40, 90) for i in range(20 * RATE_HZ)]
    if not clip.exists():
        write_video(Town.generate(26, blocks=(2, 1)), poses, clip, Camera(1920, 1080))
    if not path.exists():
        with av.open(str(path), "w") as output:
            for lap in range(3 * minutes):
                with av.open(str(clip)) as source:
                    stream = output.streams[0] if lap else output.add_stream_from_template(source.streams.video[0])
                    for packet in filter(lambda packet: packet.size, source.demux()):
                        shift = round(20 * lap / packet.time_base)
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = stream
                        output.mux(packet)
        logged_poses = [
            replace(pose, time_s=pose.time_s + 20 * lap, east_m=pose.east_m + 128 * lap)
            for lap in range(3 * minutes)
            for pose in poses
        ]
        write_srt(logged_poses, path.with_suffix(".srt"), Camera(1920, 1080))
    return path


def prepare_orthophoto(work_directory: Path, repeat_count: int) -> Path:
    path = work_directory / f"orthophoto-{repeat_count}.tif"
    return path if path.exists() else write_orthophoto(Town.generate(27), path, repeat_count)


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    model = get_town_model(work_directory)
    cases = {"video": (prepare_long_video, (1, 60)), "orthophoto": (prepare_orthophoto, (3, 15))}
    for source_type in [name for name in cases if name in sys.argv[2:]] or cases:
        prepare_source, (default_size, full_size) = cases[source_type]
        source = prepare_source(work_directory, full_size if "--full" in sys.argv else default_size)
        cost = measure_skymend("inspect", model, source, "--out", work_directory / f"memory-{source_type}", "--json")
        defect_count = json.loads(cost.stdout)["defects"]
        print(f"{source.name}: {cost}, {defect_count} defects", flush=True)
