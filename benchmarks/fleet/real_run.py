"""Traffic on the wire and each process's memory, on three real data sets: `python -m benchmarks.fleet.real_run`.

The server and the drones are the real commands, alone in a network namespace, so the kernel counts their bytes.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.measure import DATA_DIRECTORY
from skymend.api.drone import Drone
from skymend.api.server import Operator
from skymend.api.simulation import prepare_fleet
from skymend_common.model.backbone import load_backbone
from skymend_common.model.recipe import Recipe
from tests.support.isolation import enter_namespaces, run_child_process

DATASET_NAMES = ("objects", "roof-collapse", "road-tiles")
TRAIN_DIRECTORIES = [DATA_DIRECTORY / "pictures" / name / "train" for name in DATASET_NAMES]


def get_peak_decimal_mb(process: psutil.Process) -> float:
    """Return the peak resident memory of `process` in units of 10**6 bytes."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    load_backbone(Recipe.preset("fast"))
    enter_namespaces()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:

        def start_skymend(*arguments: object) -> psutil.Process:
            return exit_stack.enter_context(
                run_child_process(sys.executable, "-m", "skymend", *arguments, stderr=subprocess.DEVNULL)
            )

        drone_homes = prepare_fleet(TRAIN_DIRECTORIES, directory, drones=4, skew=0.1)
        home = Path(directory) / "server"
        initial_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        server = start_skymend("server", "start", "--home", home)
        drones = [start_skymend("drone", "run", "--home", drone_home) for drone_home in drone_homes]
        while not all(Drone(drone_home).configure().model for drone_home in drone_homes):
            time.sleep(1)
        wire_mb = (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - initial_bytes) / len(drones) / 1e6
        operator = Operator(home)
        status = operator.status()["drones"][0]
        [model] = operator.models()
        print(f"{model['rounds']} rounds; {wire_mb:.1f} MB per drone on the wire, with TCP, TLS and HTTP/2")
        print(f"Of which messages: {status['sent_mb']:.1f} MB up and {status['received_mb']:.1f} MB down")
        drone_peaks = " ".join(f"{get_peak_decimal_mb(drone):.0f}" for drone in drones)
        print(f"Peak memory: server {get_peak_decimal_mb(server):.0f} MB; drones {drone_peaks} MB")


if __name__ == "__main__":
    main()
