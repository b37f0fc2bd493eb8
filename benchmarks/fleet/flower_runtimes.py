"""Train a generated fleet on Flower's own runtimes: `python -m benchmarks.fleet.flower_runtimes ENGINE [--masks]`.

ENGINE is `simulation`, `superlink` with `skymend drone supernode`, or `stock-supernode` with `flower-supernode`. The
last starts a process for every message, so it gets a shortened recipe. The feature cache starts empty.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from skymend.api.drone import Drone
from skymend.api.simulation import prepare_fleet, simulate
from skymend.town import Town, write_labelled
from skymend_common.model.backbone import get_backbone_path, load_backbone
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from tests.support.isolation import enter_namespaces, run_child_process
from tests.support.superlink import SuperLink, run_superlink

DEFAULT_RECIPE = Recipe.preset("fast", held_out=0.15)
SHORT_RECIPE = Recipe.preset("fast", meta_rounds=1, fbls_rounds=1, masks={"steps": 0}, surfaces={"rounds": 0})


def start_stock_supernodes(exit_stack: ExitStack, superlink: SuperLink, node_configs: Sequence[str]) -> None:
    """Start one `flower-supernode` per item of `node_configs`. Call `enter_namespaces` first."""
    for port, config in enumerate(node_configs, 9100):
        options = "--insecure", "--superlink", superlink.address, "--port", port, "--node-config", config
        exit_stack.enter_context(
            run_child_process("flower-supernode", *options, env=superlink.environment, stderr=subprocess.DEVNULL)
        )


def count_uploads(drone_home: Path) -> int:
    return sum(message["kind"] == "upload" for message in Drone(drone_home).sent(every_message=True))


def run_on_flower(engine: str, directory: Path, drones: list[Path]) -> float:
    """Return the wall-clock seconds of `flwr run`."""
    run_options = ["--run-config", f'home="{directory / "server"}" drones="{directory / "drones"}"']
    with run_superlink(directory, simulation=engine == "simulation") as superlink, ExitStack() as exit_stack:
        if engine == "simulation":
            run_options += ["--federation-config", "num-supernodes=3 client-resources-num-cpus=2"]
        elif engine == "stock-supernode":
            start_stock_supernodes(exit_stack, superlink, [f'home="{drone}"' for drone in drones])
        else:
            for drone in drones:
                options = "--superlink", superlink.address, "--insecure", "--home", drone
                command = sys.executable, "-m", "skymend", "drone", "supernode", *options
                exit_stack.enter_context(run_child_process(*command))
        start_time = time.perf_counter()
        superlink.run_app(*run_options)
        return time.perf_counter() - start_time


def main(engine: str, has_masks: bool) -> None:
    recipe = SHORT_RECIPE if engine == "stock-supernode" else DEFAULT_RECIPE
    backbone = load_backbone(recipe)
    enter_namespaces()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the child processes are killed.
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["SKYMEND_CACHE"] = str(directory / "cache")
        get_backbone_path(recipe).write_bytes(backbone.to_bytes())
        data = write_labelled(Town.generate(1), directory / "data", 30, objects=("roof", "road"), masks=has_masks)
        drones = prepare_fleet(data, directory, drones=3, recipe=recipe)
        seconds = run_on_flower(engine, directory, drones)
        models = [Model.load(drone / "current.model") for drone in drones]
        print(
            f"{engine}: {count_uploads(drones[0])} secure aggregations in {seconds:.0f} s; "
            f"{len(models)} drones have the model",
            flush=True,
        )
        reference = simulate(data, directory / "own.model", drones=3, recipe=recipe)
        expected = reference.model.head.get_state()[1]
        actual = models[0].head.get_state()[1]
        max_difference = max(float(np.abs(expected[key] - actual[key]).max()) for key in expected)
    print(
        f"Skymend's grid, with cached features: {reference.rounds} aggregations in {reference.seconds:.0f} s; "
        f"the two models' weights differ by at most {max_difference:.1g}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("simulation", "superlink", "stock-supernode"))
    parser.add_argument("--masks", action="store_true", help="Give the images damage masks, which trains decoders.")
    arguments = parser.parse_args()
    main(arguments.engine, arguments.masks)
