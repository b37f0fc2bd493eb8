"""The services' lifecycle with image data: pausing and leaving, resuming a killed server, and an unset clock."""

import json
import shutil
import subprocess
import sys
import urllib.request

import numpy as np
import pytest

from skymend.api.drone import Drone
from skymend.api.simulation import prepare_fleet
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.model.model import Model
from skymend_common.training.steps import Step
from skymend_server.state.home import ServerHome
from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.isolation import run_child_process
from tests.support.service_fleet import ServiceFleet


def test_server_trains_automatically_and_reports_paused_and_departed_drones(town_data, tmp_path, skymend):
    metrics_address = find_free_address()
    roofs = [example for example in scan([town_data]) if example.object == "roof"]
    with ServiceFleet(tmp_path, metrics_listen=metrics_address, check_every_s=3600) as fleet:
        operator = fleet.operator
        fleet.start_drones({f"drone-{index + 1}": roofs[index::5] for index in range(3)})
        wait_until(lambda: fleet.get_installed_versions() == {1})
        [first] = operator.models()
        assert (first["parent"], len(first["cohort"]), first["scores"]["held_out"]) == (0, 3, True)

        fleet.set_examples("drone-1", roofs[3::5])
        fleet.set_examples("drone-2", roofs[4::5])
        wait_until(lambda: "2 of the 3 required drones have new images" in operator.status()["training"]["reason"])
        assert "add images on 1 more" in skymend("server", "status", "--home", tmp_path / "server").stdout

        Drone(fleet.drones["drone-1"].directory).configure(paused=True)
        departed_directory = fleet.drones["drone-3"].directory
        assert Drone(departed_directory).leave() == ""
        assert not (departed_directory / "batches").exists()
        wait_until(lambda: [drone["state"] for drone in operator.status()["drones"]] == ["paused", "ready", "left"])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert 'skymend_drones{state="paused"} 1.0' in opener.open(f"http://{metrics_address}/metrics").read().decode()
        assert {"joined", "sealed batch", "promoted model", "left"} <= {
            event["action"] for event in operator.audit(999)
        }

    messages = json.loads(skymend("drone", "sent", "--all", "--json", "--home", departed_directory).stdout)
    assert (messages[0]["kind"], messages[-1]["kind"]) == ("join", "leave")
    received_bytes = fleet.server.grid.received_bytes["drone-3"]
    assert 0.98 * received_bytes < sum(message["bytes"] for message in messages) < received_bytes


def test_killed_server_resumes_without_repeating_aggregation(town_data, tmp_path, surface_recipe):
    directories = prepare_fleet(town_data, tmp_path, drones=3, recipe=surface_recipe, address=find_free_address())
    home = ServerHome(tmp_path / "server")
    server_command = sys.executable, "-m", "skymend", "server", "start", "--home", home.directory

    def list_released_steps():
        messages = Drone(directories[0]).sent(every_message=True)
        return [message["step"] for message in messages if message["kind"] == "unmask"]

    with run_child_process(sys.executable, "-m", "skymend.simulation.launcher", stdin=subprocess.PIPE) as launcher:
        launcher.stdin.write("".join(json.dumps(str(directory)) + "\n" for directory in directories).encode())
        launcher.stdin.flush()
        for step in (Step.EPISODES, Step.CELL_GRADIENT):
            with run_child_process(*server_command):
                wait_until(lambda step=step: step in list_released_steps())
        with run_child_process(*server_command, stderr=subprocess.PIPE) as server:
            wait_until(lambda: all(DroneHome(directory).settings.model for directory in directories))
            server.terminate()
            log_entries = [json.loads(line) for line in server.stderr]
            assert server.wait() == 0

    assert {"resumed run", "stopped"} <= {entry.get("action") for entry in log_entries}
    [record] = home.registry.list_records()
    assert len(home.batches.list_batches()) == 1
    assert len(list_released_steps()) <= record.rounds + 2
    assert [path.name for path in (home.directory / "models").iterdir()] == ["1.model"]
    assert np.isfinite(Model.load(directories[0] / "current.model").head.prototypes.means).all()


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_drone_reports_unset_clock_and_recovers(make_fleet, tmp_path, town_data):
    directory = make_fleet(1, start=False).drones["d000"].directory
    clock_path = tmp_path / "clock"
    clock_path.write_text("@1970-01-02 00:00:00")
    variables = f"FAKETIME_TIMESTAMP_FILE={clock_path}", "FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"
    command = sys.executable, "-m", "skymend", "drone", "run", town_data, "--home", directory
    drone = Drone(directory)
    with run_child_process("faketime", "-f", "+0", "env", "-u", "FAKETIME", *variables, *command):
        wait_until(lambda: "clock reads 1970-01-02" in drone.status()["trouble"])
        clock_path.write_text("+0")
        wait_until(lambda: drone.status()["connected"])
