"""`skymend drone run` as a process, with a real RTSP server and a MAVLink vehicle."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import av
import psutil
import pytest
import shapely

from skymend.api.drone import Drone
from skymend.api.mission import upload_mission
from skymend.town import Camera, Pose, Town, write_video
from skymend_client.drone.flight_store import load_flights
from skymend_client.flight_logs.reading import read_log
from skymend_client.inspection.results.storage import load_inspection
from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.isolation import run_child_process
from tests.support.loopback_drone import LoopbackCamera, skip_without_rtsp_server
from tests.support.mavlink_vehicle import MavlinkVehicle, find_free_udp_port

TOWN = Town.generate(1, blocks=(1, 1))
HOVER = Pose(0, 32, 24, 45, 0)


def to_position(east_m, north_m):
    return tuple(map(float, Town.to_lonlat((east_m, north_m))))[::-1]


def count_frames(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def test_service_records_inspects_recovers_and_plans(town_model, tmp_path_factory):
    skip_without_rtsp_server()
    root = tmp_path_factory.mktemp("drone")
    poses = [Pose(index / 5, 32, 24, 45, 0) for index in range(15)]
    video = write_video(TOWN, poses, root / "camera.mp4", Camera(960, 720))
    zone = shapely.box(*Town.to_lonlat((0, 60)), *Town.to_lonlat((20, 80)))
    (root / "zones.geojson").write_text(shapely.to_geojson(zone))
    flights_directory = root / "results" / "flights"
    drone = Drone(root / "home")

    def count_events(name):
        lines = (root / "log").read_text().splitlines()
        return sum(json.loads(line).get("event") == name for line in lines if line.endswith("}"))

    def start_service():
        options = "--model", town_model, "--home", root / "home", "--out", root / "results", "--port", 0
        devices = "--camera", camera.address, "--mavlink", vehicle.address, "--no-fly", root / "zones.geojson"
        command = sys.executable, "-m", "skymend", "drone", "run", *options, *devices
        return stack.enter_context(run_child_process(*command, stderr=log_file, stdout=subprocess.DEVNULL))

    def has_checkpoint(index):
        directories = list(load_flights(flights_directory))
        return len(directories) > index and (directories[index] / "inspection" / "inspection.json").exists()

    with ExitStack() as stack:
        log_file = stack.enter_context((root / "log").open("a"))
        stack.callback(lambda: print((root / "log").read_text()))
        camera = stack.enter_context(closing(LoopbackCamera(video)))
        vehicle = stack.enter_context(closing(MavlinkVehicle("ardupilot", to_position(32, 24))))
        service = start_service()
        (ground_process,) = wait_until(service.children, 120)
        wait_until(lambda: len(vehicle.intervals_s) > 4 and count_events("camera_connected"), 60)
        assert not load_flights(flights_directory)

        # The first flight loses its camera and its autopilot, and ends in a kill.
        vehicle.height_m = HOVER.height_m
        vehicle.is_armed = True
        wait_until(lambda: has_checkpoint(0), 120)
        assert not ground_process.is_running()
        assert drone.status()["vehicle"]["flight"]
        camera.stop_server()
        vehicle.is_silent = True
        wait_until(lambda: count_events("autopilot_lost") and not drone.status()["vehicle"]["camera"]["connected"], 60)
        camera.start_server()
        vehicle.reboot()
        wait_until(lambda: len(vehicle.intervals_s) > 4 and drone.status()["vehicle"]["camera"]["connected"], 60)
        ((first_directory, first_record),) = load_flights(flights_directory).items()
        wait_until(
            lambda: load_flights(flights_directory)[first_directory].frames_recorded > first_record.frames_recorded
        )
        recorded_count = load_flights(flights_directory)[first_directory].frames_recorded
        service.kill()
        assert count_frames(first_directory / "video.mp4") >= recorded_count - 5
        assert read_log(first_directory / "telemetry.tlog").duration_s > 3

        # The restarted service continues in another directory, and the vehicle flies 40 m and lands.
        service = start_service()
        wait_until(lambda: has_checkpoint(1), 120)
        camera.stop_server()
        for east_m in range(32, 72):
            vehicle.position = to_position(east_m, 24)
            time.sleep(0.08)
        vehicle.is_armed = False
        wait_until((root / "results" / ".mission.done").exists, 120)
        vehicle.position = to_position(32, 24)
        time.sleep(0.3)
        assert upload_mission(root / "results" / "mission", home=root / "home").fence_item_count == 4
        children = service.children()
        service.terminate()
        assert service.wait(60) == 0
        assert not psutil.wait_procs(children, 10)[1]

    (_, first_record), (second_directory, second_record) = load_flights(flights_directory).items()
    assert (first_record.interrupted, first_record.inspected) == (True, True)
    assert not second_record.interrupted
    assert second_record.inspected or "skipped" in " ".join(second_record.notes)
    assert count_frames(second_directory / "video.mp4") == second_record.frames_recorded
    assert all((path / "inspection" / "report.html").exists() for path in (first_directory, second_directory))
    inspection = load_inspection(second_directory / "inspection")
    assert inspection.complete
    assert any(defect.located for defect in inspection.defects)
    assert json.loads((root / "results/mission/mission.plan").read_text())["mission"]["firmwareType"] == 3
    assert set(vehicle.commands) == {511}


def test_replayed_flight_without_model_is_inspected_on_ground(town_model, tmp_path):
    poses = [Pose(index / 5, 30 + index / 4, 24, 25, 90) for index in range(15)]
    video = write_video(TOWN, poses, tmp_path / "camera.mp4", Camera(480, 360))
    camera_address = find_free_address()
    mavlink_port = find_free_udp_port()
    devices = "--camera", f"tcp://{camera_address}", "--mavlink", f"udp:127.0.0.1:{mavlink_port}"
    ports = "--camera-port", camera_address.partition(":")[2], "--mavlink-port", mavlink_port
    flights_directory = tmp_path / "results" / "flights"
    with (
        run_child_process(sys.executable, "-m", "skymend", "drone", "run", *devices, "--home", tmp_path),
        run_child_process(sys.executable, "-m", "skymend.simulation.replay", video, *ports),
    ):
        wait_until(lambda: any(record.ended for record in load_flights(flights_directory).values()), 120)
        (tmp_path / "current.model").symlink_to(town_model)
        wait_until(lambda: all(record.inspected for record in load_flights(flights_directory).values()), 120)
    (directory,) = load_flights(flights_directory)
    inspection = load_inspection(directory / "inspection")
    assert inspection.source == str(directory / "video.mp4")
    assert Town.to_metres([inspection.origin])[0] == pytest.approx((32, 24), abs=2)
    assert inspection.path_m


def test_service_rejects_recording_as_camera(skymend, tmp_path):
    process = skymend("drone", "run", "--camera", "flight.mp4", "--home", tmp_path, ok=False)
    assert "[drone_camera_not_live]" in process.stderr
