"""Runs the commands, environment and health checks of docker-compose.yml locally, with a directory per volume."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from skymend_client.drone.flight_store import load_flights
from skymend_common.model.model import Model
from skymend_common.utils.cache import get_cache_directory
from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.isolation import run_child_process
from tests.support.mavlink_vehicle import find_free_udp_port

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DRONES = [name for name in SERVICES if name.startswith("drone")]


def get_mount_points(service):
    return dict(mount.split(":")[:2] for mount in SERVICES[service]["volumes"])


def get_command(service):
    return [argument.replace("$$", "$") for argument in SERVICES[service]["command"]]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose, which conda-forge has")
def test_compose_file_is_valid():
    process = subprocess.run(
        ["docker-compose", "config", "--services"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert set(process.stdout.split()) == set(SERVICES)


def test_volumes_are_private_and_owned_by_container_user():
    assert [service for service in SERVICES if "enrolment" in get_mount_points(service)] == ["enrol"]
    volumes = [volume for service in ("server", *DRONES) for volume in get_mount_points(service)]
    assert len(volumes) == len(set(volumes))
    tokens = (ROOT / "Dockerfile").read_text().split()
    assert {target for service in SERVICES for target in get_mount_points(service).values()} <= set(tokens)
    assert tokens[tokens.index("USER") + 1] == "10001"


def test_image_has_every_package_and_rasterio_library():
    assert {"!app", "!client", "!common", "!server"} <= set((ROOT / ".dockerignore").read_text().split())
    assert "libexpat1" in (ROOT / "Dockerfile").read_text().rpartition("FROM ")[2]


def test_compose_services_produce_model_inspection_and_mission(tmp_path):
    address = find_free_address()

    def prepare_environment(service):
        root = f"{tmp_path}/root of {service}"
        for volume, target in get_mount_points(service).items():
            (tmp_path / volume).mkdir(exist_ok=True)
            mount_point = Path(root + target)
            mount_point.parent.mkdir(parents=True, exist_ok=True)
            mount_point.symlink_to(tmp_path / volume)
        variables = {
            name: root + value if value.startswith("/") else value
            for name, value in SERVICES[service]["environment"].items()
        }
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        ports = {"CAMERA_PORT": find_free_address().partition(":")[2], "MAVLINK_PORT": str(find_free_udp_port())}
        variables |= ports | {"RESULTS_PORT": "0"}
        return {**os.environ, **variables, "ADDRESS": address, "PATH": search_path}

    def is_healthy(service):
        command = SERVICES[service]["healthcheck"]["test"][1:]
        return not subprocess.run(command, env=environments[service], capture_output=True).returncode

    environments = {service: prepare_environment(service) for service in SERVICES}
    (tmp_path / "server" / "cache").mkdir()
    (tmp_path / "server" / "cache" / "backbones").symlink_to(get_cache_directory("backbones"))
    for _ in range(2):  # Every `docker compose up` runs it, so it must be idempotent.
        subprocess.run(get_command("enrol"), env=environments["enrol"], check=True)
    settings_path = tmp_path / "server" / "home" / "server.toml"
    short_recipe = "[recipe]\nmeta_rounds = 0\nfbls_rounds = 2\ncomponents = 32\nmasks = {steps = 0}\n"
    short_recipe += "transformer_images = 0\nsurfaces = {views = 24, rounds = 15}"
    settings_path.write_text(
        settings_path.read_text().replace("[recipe]", short_recipe).replace('"127.0.0.1:9464"', '""')
    )

    with ExitStack() as exit_stack:
        assert not is_healthy("server")
        exit_stack.enter_context(run_child_process(*get_command("server"), env=environments["server"]))
        wait_until(lambda: is_healthy("server"))
        for drone in DRONES:
            exit_stack.enter_context(run_child_process(*get_command(drone), env=environments[drone]))
        result_directories = [tmp_path / f"data-{drone[-1]}" / "results" for drone in DRONES]
        wait_until(lambda: all((path / ".mission.done").exists() for path in result_directories), timeout_s=900)
        for directory in result_directories:  # A flight that ends before its live inspection begins is inspected later.
            wait_until(
                lambda path=directory: all(flight.inspected for flight in load_flights(path / "flights").values())
            )
        assert wait_until(lambda: is_healthy(DRONES[0]))

    assert Model.load(tmp_path / "drone-4" / "home" / "current.model").lineage["cohort"] == DRONES
    for directory in result_directories:
        (flight_directory,) = (directory / "flights").iterdir()
        assert any(json.loads(path.read_text())["features"] for path in flight_directory.glob("*/defects.geojson"))
        assert json.loads((directory / "mission/mission.plan").read_text())["mission"]["items"]
