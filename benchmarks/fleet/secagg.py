"""One round of four drones with 1 MB each, against Flower's SecAgg+: `python -m benchmarks.fleet.secagg`."""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fleet import secagg_app
from benchmarks.fleet.flower_runtimes import start_stock_supernodes
from benchmarks.fleet.rounds import time_rounds
from skymend_common.transport.flower import Grid, Message, create_context
from skymend_server.transport.synchronous_grid import SynchronousGrid
from tests.support.isolation import enter_namespaces
from tests.support.stub_fleet import StubFleet
from tests.support.superlink import APP_DIRECTORY, run_superlink

_CONTEXT = create_context()


class SecAggGridAdapter(SynchronousGrid):
    """SecAgg+ reads its replies more than once, and a stub client accepts only Skymend's message types."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        relabelled = [Message(message.content, message.metadata.dst_node_id, "train.keys") for message in messages]
        return list(self._grid.send_and_receive(relabelled, timeout=timeout))


def dispatch_message(message: Message, handle_message: Callable[[Message], Message]) -> Message:
    if "skymend" in message.content:
        return handle_message(message)
    message.metadata.message_type = "train"
    return secagg_app.client_app(message, _CONTEXT)


def time_superlink_rounds(directory: Path, result_path: Path) -> list[float]:
    """Run two SecAgg+ rounds on a SuperLink, and return the seconds of the second."""
    project = (APP_DIRECTORY / "pyproject.toml").read_text().partition("[tool.flwr.app.components]")[0]
    (app := directory / "app").mkdir()
    (app / "pyproject.toml").write_text(
        f'{project}[tool.flwr.app.components]\nserverapp = "{secagg_app.__name__}:server_app"\n'
        f'clientapp = "{secagg_app.__name__}:client_app"\n[tool.flwr.app.config]\nrounds = 2\nout = "{result_path}"\n'
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    with run_superlink(directory) as superlink, ExitStack() as exit_stack:
        start_stock_supernodes(
            exit_stack, superlink, [f"partition-id={node}" for node in range(secagg_app.DRONE_COUNT)]
        )
        superlink.run_app(app_directory=app)
    return json.loads(result_path.read_text())[1:]


def main() -> None:
    enter_namespaces()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        result_path = directory / "seconds.json"
        with StubFleet(directory, secagg_app.DRONE_COUNT) as fleet:
            for drone in fleet.names:
                fleet.start_process(drone, dispatch_message)
            fleet.wait_for_all_drones()
            times = {"Skymend": time_rounds(fleet, secagg_app.VALUE_COUNT, 9)}
            secagg_app.server_app(
                SecAggGridAdapter(fleet.server.grid), create_context(rounds="9", out=str(result_path))
            )
            times["SecAgg+ over Skymend's grid"] = json.loads(result_path.read_text())
        result_path.unlink()
        times["SecAgg+ on SuperLink"] = time_superlink_rounds(directory, result_path)
    for title, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{title}: {median:.3f} s, {median / statistics.median(times['Skymend']):.1f} times Skymend's")
    print(f"load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
