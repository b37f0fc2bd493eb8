"""Fleets whose drones come and go: `python -m benchmarks.fleet.batches docking|large|memory`.

Except in `memory`, the server is the real command with its default settings, and no drone consents to rare labels.
A drone that leaves is killed, and starts again from its directory, with its imports done.
An empty SKYMEND_CACHE gives a cold start.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.fleet.real_run import TRAIN_DIRECTORIES, get_peak_decimal_mb
from benchmarks.measure import SKYMEND_COMMAND
from skymend.simulation.dealing import partition_dirichlet
from skymend.simulation.enrolment import create_server_home, enrol_drones
from skymend_client.drone.service import DroneService
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.model.offline import remove_surface_head
from skymend_common.model.recipe import Recipe
from skymend_server.service import Server
from skymend_server.state.home import ServerHome
from skymend_server.state.settings import ServerSettings
from tests.support.fleet_checks import find_free_address
from tests.support.isolation import run_child_process
from tests.support.stub_dataset import SEALED_SIZE_VARIABLE
from tests.support.stub_fleet import StubFleet

INTERVAL_S = 20
MAX_INTERVAL_COUNT = 30

_PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
_PROCESS_CONTEXT.set_forkserver_preload(["skymend_client.drone.service", "tests.support.stub_fleet", "onnxruntime"])


def run_drone(directory: Path) -> None:
    DroneService(DroneHome(directory)).run()


class IntermittentFleet:
    def __init__(self, home: ServerHome, drones: Sequence[DroneHome], server: psutil.Process) -> None:
        self.home = home
        self.drones = drones
        self.server = server
        self._processes: dict[int, multiprocessing.process.BaseProcess] = {}

    def set_online(self, indices: set[int]) -> None:
        for index in self._processes.keys() - indices:
            self._processes[index].kill()
            self._processes.pop(index).join()
        for index in indices - self._processes.keys():
            self._processes[index] = _PROCESS_CONTEXT.Process(target=run_drone, args=(self.drones[index].directory,))
            self._processes[index].start()


@contextmanager
def start_fleet(
    directories: Sequence[Path], drone_count: int, recipe: Recipe, has_backbone: bool
) -> Iterator[IntermittentFleet]:
    partitions = partition_dirichlet(scan(directories), drone_count, skew=1)
    batch_drones = ServerSettings.model_fields["batch_drones"].default
    with tempfile.TemporaryDirectory() as directory:
        home = create_server_home(
            Path(directory), partitions, recipe, address=find_free_address(), batch_drones=batch_drones
        )
        with Server(home):
            drones = list(enrol_drones(home, partitions, home.backbones.load_backbone(recipe), seed=0))
        for drone in drones:
            drone.update_settings(share_rare_labels=False, threads=1, seed=None)
            if not has_backbone:
                drone.backbone_file.unlink()
        command = *SKYMEND_COMMAND, "server", "start", "--home", home.directory
        with run_child_process(*command, stderr=subprocess.DEVNULL) as server:
            fleet = IntermittentFleet(home, drones, server)
            try:
                yield fleet
            finally:
                fleet.set_online(set())
                for event in reversed(home.audit.list_latest_events(9999)):
                    if event["actor"] == "server":
                        print(event["time"], event["action"], event["detail"][:100])


def measure_docking() -> None:
    """Three drones dock in turn, with the default recipe. They start without the backbone."""
    with start_fleet(TRAIN_DIRECTORIES[:1], 3, Recipe.preset("fast", held_out=0.15), has_backbone=False) as fleet:
        for docking_number, index in enumerate(itertools.islice(itertools.cycle(range(3)), MAX_INTERVAL_COUNT), 1):
            fleet.set_online({index})
            time.sleep(INTERVAL_S)
            phases = [sealing.phase for sealing in fleet.home.sealings.list_sealings()]
            versions = [drone.settings.model for drone in fleet.drones]
            print(
                f"Docking {docking_number}: phases {phases}, models {versions}, load {os.getloadavg()[0]:.0f}",
                flush=True,
            )
            if all(versions):
                return


def measure_large_fleet() -> None:
    """100 drones, of which another random tenth is absent in each interval.

    The recipe has no cell network, of which one computer cannot hold 100 copies.
    """
    rng = random.Random(0)
    with start_fleet(
        TRAIN_DIRECTORIES[:2], 100, remove_surface_head(Recipe.preset("fast", held_out=0.15)), has_backbone=True
    ) as fleet:
        start_time = time.monotonic()
        first_model_s = 0.0
        for interval_number in range(1, MAX_INTERVAL_COUNT + 1):
            fleet.set_online(set(rng.sample(range(100), 90)))
            while time.monotonic() < start_time + interval_number * INTERVAL_S:
                time.sleep(0.5)
                if not first_model_s and fleet.home.registry.get_current_version():
                    first_model_s = time.monotonic() - start_time
            batches = fleet.home.batches.list_batches()
            print(
                f"{time.monotonic() - start_time:.0f} s: phases "
                f"{[sealing.phase for sealing in fleet.home.sealings.list_sealings()]}, "
                f"batches of {[len(batch.drones) for batch in batches]} drones, first model at {first_model_s:.0f} s, "
                f"server peak {get_peak_decimal_mb(fleet.server):.0f} MB, "
                f"{sum(fleet.server.cpu_times()[:2]):.0f} CPU s",
                flush=True,
            )
            if first_model_s:
                print(f"Model 1 has the batches {fleet.home.registry.get_record(1).batches}")
                return


def measure_sealing_memory() -> None:
    """Two batches of 16 stub drones each upload as many values as the default recipe with eight labels."""
    os.environ[SEALED_SIZE_VARIABLE] = str(1_300_000)
    with tempfile.TemporaryDirectory() as directory, StubFleet(Path(directory), 32, batch_drones=16) as fleet:
        for name in fleet.names:
            fleet.start_process(name)
        fleet.wait_for_all_drones()
        fleet.seal_batch()
        print(f"{len(fleet.home.batches.list_batches())} batches, peak {get_peak_decimal_mb(psutil.Process()):.0f} MB")


if __name__ == "__main__":
    trials = {"docking": measure_docking, "large": measure_large_fleet, "memory": measure_sealing_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    trials[parser.parse_args().trial]()
