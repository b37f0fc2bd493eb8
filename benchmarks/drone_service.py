"""The flight service on a 1080p RTSP stream at 30 Hz: `python -m benchmarks.drone_service WORK [kill]`.

The vehicle is already armed when the service starts. The flight ends in a landing, or with `kill` in SIGKILL.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import av
import numpy as np
import psutil

from skymend.api.results import watch
from skymend.town import Camera, Pose, Town, survey, write_video
from skymend_client.flight_logs.reading import read_log
from skymend_common.utils.errors import SkymendError
from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.ground_truth import get_town_model, score_inspection
from tests.support.isolation import run_child_process
from tests.support.loopback_drone import LoopbackCamera
from tests.support.mavlink_vehicle import MavlinkVehicle

_KILL_DELAY_S = 3.7
"""After a checkpoint, which is close to the worst case."""


def follow_poses(vehicle: MavlinkVehicle, camera: LoopbackCamera, poses: list[Pose]) -> None:
    """Move `vehicle` to the pose of the frame that `camera` is sending, and disarm it after the last."""
    time_s = time.monotonic() - camera.play_start_s if camera.play_start_s else 0
    step_s = poses[1].time_s
    pose, next_pose = poses[min(int(time_s / step_s), len(poses) - 2) :][:2]
    vehicle.position = tuple(map(float, Town.to_lonlat((pose.east_m, pose.north_m))))[::-1]
    vehicle.velocity_m_s = (next_pose.east_m - pose.east_m) / step_s, (next_pose.north_m - pose.north_m) / step_s
    vehicle.height_m = pose.height_m
    vehicle.heading_deg = pose.yaw_deg
    vehicle.is_armed &= time_s < poses[-1].time_s - 0.5


def list_frame_times_s(path: Path) -> np.ndarray:
    with av.open(str(path)) as container:
        return np.sort([float(packet.pts * packet.time_base) for packet in container.demux(video=0) if packet.size])


def measure_checkpoint_age_s(output_directory: Path) -> float:
    paths = output_directory.glob("results/flights/*/inspection/inspection.json")
    return max((time.time() - path.stat().st_mtime for path in paths), default=0.0)


def run_flight(work_directory: Path, town: Town, poses: list[Pose], is_killed: bool) -> None:
    output_directory = work_directory / "drone-service"
    shutil.rmtree(output_directory, ignore_errors=True)
    address = find_free_address()
    results: list[tuple[float, float]] = []

    def collect_results() -> None:
        with suppress(SkymendError):
            for update in watch(address):
                if update.HasField("frame"):
                    results.append((time.monotonic(), time.time() - update.frame.arrived_unix_s))

    with ExitStack() as stack:
        camera = stack.enter_context(closing(LoopbackCamera(work_directory / "live.mp4")))
        vehicle = stack.enter_context(closing(MavlinkVehicle()))
        vehicle.is_armed = True
        vehicle.on_tick = lambda: follow_poses(vehicle, camera, poses)
        options = "--camera", camera.address, "--mavlink", vehicle.address, "--port", address.partition(":")[2]
        options += "--model", get_town_model(work_directory), "--home", output_directory
        start_s = time.monotonic()
        command = sys.executable, "-m", "skymend", "drone", "run", *options
        service = stack.enter_context(run_child_process(*command, stderr=subprocess.DEVNULL))
        threading.Thread(target=collect_results, daemon=True).start()
        wait_until(lambda: camera.play_start_s)
        peak_mb = 0.0
        while vehicle.is_armed and not (is_killed and measure_checkpoint_age_s(output_directory) > _KILL_DELAY_S):
            with suppress(psutil.NoSuchProcess):
                processes = service, *service.children(recursive=True)
                peak_mb = max(peak_mb, sum(process.memory_info().rss for process in processes) / 1e6)
            time.sleep(0.1)
        streamed_s = time.monotonic() - camera.play_start_s
        (flight_directory,) = (output_directory / "results" / "flights").iterdir()
        if is_killed:
            service.kill()
            checkpoint_age_s = measure_checkpoint_age_s(output_directory)
            record = json.loads((flight_directory / "flight.json").read_text())
            video_s = list_frame_times_s(flight_directory / "video.mp4")[-1]
            log_s = read_log(flight_directory / "telemetry.tlog").time_s[-1] - record["videos"][0]["start_s"]
            print(
                f"killed after {streamed_s:.1f} s: lost {streamed_s - video_s:.1f} s of video, "
                f"{streamed_s - log_s:.1f} s of telemetry and {checkpoint_age_s:.1f} s of findings"
            )
            return
        landing_s = time.monotonic()
        camera.stop_server()
        wait_until((flight_directory / "inspection" / "report.html").exists)
        report_s = time.monotonic() - landing_s
        wait_until((output_directory / "results" / ".mission.done").exists)
        mission_s = time.monotonic() - landing_s
    times_s = list_frame_times_s(flight_directory / "video.mp4")
    missing_count = round((times_s[-1] - times_s[0]) * 30) + 1 - len(times_s)
    median_ms, p95_ms = 1000 * np.percentile([latency_s for _, latency_s in results], (50, 95))
    print(f"first result after {results[0][0] - start_s:.1f} s; peak memory {peak_mb:.0f} MB")
    print(f"{len(results)} results, median {median_ms:.0f} ms, 95% {p95_ms:.0f} ms")
    print(f"{len(times_s)} frames recorded in {streamed_s:.1f} s, {missing_count} missing")
    print(f"report {report_s:.1f} s and mission {mission_s:.1f} s after landing")
    print(f"{score_inspection(flight_directory / 'inspection', town.defects)} | load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    generated_town = Town.generate(24, blocks=(2, 1))
    flight_poses = survey(generated_town, rate_hz=30, speed_m_s=8, height_m=45)
    if not (directory / "live.mp4").exists():
        write_video(generated_town, flight_poses, directory / "live.mp4", Camera(1920, 1080))
    run_flight(directory, generated_town, flight_poses, is_killed="kill" in sys.argv[2:])
