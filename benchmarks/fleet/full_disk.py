"""Fill the server's disk and then a drone's during a run, and free them: `python -m benchmarks.fleet.full_disk`."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmarks.fleet.flower_runtimes import SHORT_RECIPE
from skymend.api.drone import Drone
from skymend.simulation.dealing import partition_dirichlet
from skymend.simulation.loopback import LoopbackFleet
from skymend.town import Town, write_labelled
from skymend_client.training.dataset import scan
from skymend_common.model.backbone import load_backbone
from skymend_common.model.model import Model
from tests.support.isolation import enter_namespaces


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)


def fill_disk(disk: Path) -> Path:
    """Write a file until the file system at `disk` is full, and return its path."""
    with suppress(OSError), (filler_path := disk / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass
    return filler_path


def main() -> None:
    load_backbone(SHORT_RECIPE)
    enter_namespaces()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        server_disk = Path(directory) / "server"
        drone_disk = Path(directory) / "drones"
        for disk in (server_disk, drone_disk):
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "disk", disk], check=True)
        data = write_labelled(Town.generate(1), Path(directory) / "data", per_class=15, masks=False)
        recipe = SHORT_RECIPE.model_copy(update={"meta_rounds": 30})
        with LoopbackFleet(Path(directory), partition_dirichlet(scan([data]), 3, 1), recipe) as fleet:
            status = fleet.server.status
            home = fleet.server.home
            fleet.serve_in_background()
            wait_until(lambda: status.round_number > 1)
            filler_path = fill_disk(server_disk)
            wait_until(lambda: status.state == "failed")
            print(f"Server, at round {status.round_number}: {status.reason}; {status.hint}", flush=True)
            filler_path.unlink()
            wait_until(lambda: status.state == "training" and status.round_number > 6)
            filler_path = fill_disk(drone_disk)
            wait_until(lambda: status.reason)
            print(f"Drones, at round {status.round_number}: the server reports: {status.reason}", flush=True)
            filler_path.unlink()
            wait_until(lambda: Drone(drone_disk / "drone-1").configure().model)
            run_count = [event["action"] for event in home.audit.list_latest_events(999)].count("opened run")
            print(f"{run_count} run gave {Model.load(home.registry.get_model_path(1)).lineage}")
        subprocess.run(["umount", "--lazy", server_disk, drone_disk], check=True)


if __name__ == "__main__":
    main()
