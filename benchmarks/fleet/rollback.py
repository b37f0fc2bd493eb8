"""Time a rollback while a run waits for a frozen drone: `python -m benchmarks.fleet.rollback`.

The recipe is short, but has the default backbone, which is nearly all of a model's size.
"""

import tempfile
import time
from pathlib import Path

import psutil

from skymend.api.server import Operator, train_fleet
from skymend.simulation.loopback import LoopbackFleet
from skymend.town import Town, write_labelled
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.model.recipe import Recipe
from tests.support.fleet_checks import wait_until

DRONE_COUNT = 4
TRIAL_COUNT = 6
RECIPE = Recipe.preset(
    "fast", meta_rounds=1, fbls_rounds=1, transformer_images=0, masks={"steps": 0}, surfaces={"views": 8, "rounds": 1}
)


def measure_rollback(
    fleet: LoopbackFleet, drones: list[DroneHome], frozen_process: psutil.Process, version: int
) -> float:
    """Freeze one drone during a run, and return the seconds until a rollback to `version` has reached the others."""
    operator = Operator(fleet.server.home.directory)
    wait_until(lambda: {drone["state"] for drone in operator.status()["drones"]} == {"ready"})
    operator.train()
    wait_until(lambda: fleet.server.status.is_running)
    frozen_process.suspend()
    wait_until(lambda: operator.status()["training"]["awaited"])
    assert fleet.server.home.runs.get_unfinished_run()
    start_time = time.perf_counter()
    operator.rollback(version)
    wait_until(lambda: sum(drone.settings.model == version for drone in drones) == DRONE_COUNT - 1)
    elapsed_s = time.perf_counter() - start_time
    frozen_process.resume()
    wait_until(lambda: all(drone.settings.model == version for drone in drones))
    return elapsed_s


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        examples = scan([write_labelled(Town.generate(1), directory / "data", 24, objects=("roof",), masks=False)])
        partitions = [examples[index::DRONE_COUNT] for index in range(DRONE_COUNT)]
        with LoopbackFleet(directory, partitions, RECIPE, automatic=False) as fleet:
            fleet.serve_in_background()
            operator = Operator(directory / "server")
            drones = [DroneHome(path.parent) for path in sorted(directory.glob("drones/*/drone.json"))]
            for version in (1, 2):
                train_fleet(operator)
                wait_until(lambda version=version: all(drone.settings.model == version for drone in drones))
            [launcher] = psutil.Process().children()
            drone_process = launcher.children()[0]
            times_s = [measure_rollback(fleet, drones, drone_process, 1 + index % 2) for index in range(TRIAL_COUNT)]
            size_mb = drones[0].model_file.stat().st_size / 1e6
    print(
        f"the other drones installed the {size_mb:.0f} MB model in {', '.join(f'{value:.1f}' for value in times_s)} s"
    )


if __name__ == "__main__":
    main()
