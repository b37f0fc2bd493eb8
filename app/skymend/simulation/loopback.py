"""A server in this process and its drones in others, with temporary certificates."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from skymend_common.model.backbone import Backbone, load_backbone
from skymend_common.model.offline import select_available_recipe
from skymend_common.model.recipe import Recipe
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

if TYPE_CHECKING:
    from skymend_client.training.dataset import Example
    from skymend_server.service import Server

_START_TIMEOUT_S = 300


class LoopbackFleet:
    """A fleet under `directory`, with one drone per partition. `settings` are those of `server.toml`.

        with LoopbackFleet(directory, partitions, recipe) as fleet:
            fleet.server.run_training()  # or fleet.serve_in_background()
            Operator(fleet.server.home.directory).status()

    The drones are connected and ready on entry. No process outlives the block, or this process.
    """

    server: "Server"

    def __init__(
        self,
        directory: Path,
        partitions: Sequence[Sequence["Example"]],
        recipe: Recipe,
        progress: ProgressCallback = no_op_progress,
        **settings: Any,
    ) -> None:
        self._directory = directory.resolve()
        self._recipe = recipe
        self._progress = progress
        self._partitions = partitions
        self._settings = settings
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            launcher = self._start_launcher(exit_stack)
            self._progress("Preparing the backbone", 0, None)
            self._recipe = select_available_recipe(self._recipe)
            backbone = load_backbone(self._recipe)
            self._progress("Preparing the backbone", 1, 1)
            self._enrol_drones(exit_stack, backbone, launcher)
            self._wait_for_drones(launcher)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def serve_in_background(self) -> None:
        thread = threading.Thread(target=self.server.serve_forever, daemon=True)
        thread.start()
        self._exit_stack.callback(thread.join)
        self._exit_stack.callback(self.server.stop)

    def _start_launcher(self, exit_stack: ExitStack) -> "subprocess.Popen[bytes]":
        """Start the launcher first, so that its imports overlap this process's."""
        launcher = subprocess.Popen(
            [sys.executable, "-m", "skymend.simulation.launcher"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"GRPC_VERBOSITY": "NONE", **os.environ, "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"},
            process_group=0 if os.name == "posix" else None,  # Ctrl-C reaches only this process, which ends the rest.
        )
        relay_thread = threading.Thread(target=self._relay_progress, args=(launcher,), daemon=True)
        relay_thread.start()
        exit_stack.callback(relay_thread.join)
        exit_stack.callback(_stop_launcher, launcher)
        return launcher

    def _relay_progress(self, launcher: "subprocess.Popen[bytes]") -> None:
        counts_by_stage: dict[str, dict[str, int]] = {}
        image_count = sum(map(len, self._partitions))
        assert launcher.stdout
        with launcher.stdout as lines:
            for line in lines:
                with suppress(ValueError):
                    drone, stage, count, _ = json.loads(line)
                    counts_by_stage.setdefault(stage, {})[drone] = count
                    self._progress(stage, sum(counts_by_stage[stage].values()), image_count)

    def _enrol_drones(self, exit_stack: ExitStack, backbone: Backbone, launcher: "subprocess.Popen[bytes]") -> None:
        from skymend.simulation.enrolment import create_server_home, enrol_drones
        from skymend_server.rounds.status import TrainingStatus
        from skymend_server.service import Server

        home = create_server_home(self._directory, self._partitions, self._recipe, **self._settings)
        self.server = exit_stack.enter_context(Server(home, TrainingStatus(self._progress)))
        exit_stack.callback(_stop_launcher, launcher)  # The drones end before the server does.
        assert launcher.stdin
        for drone in enrol_drones(home, self._partitions, backbone, self._recipe.seed):
            launcher.stdin.write(json.dumps(str(drone.directory)).encode() + b"\n")

    def _wait_for_drones(self, launcher: "subprocess.Popen[bytes]") -> None:
        from skymend_client.federation.local_dataset import LOADING_DETAIL

        deadline = time.monotonic() + _START_TIMEOUT_S
        seen_names: set[str] = set()
        while len(self.server.grid.get_node_ids()) < len(self._partitions):
            streams = self.server.grid.list_streams()
            for stream in streams:
                if stream.status.state != "ready" and stream.status.detail != LOADING_DETAIL:
                    raise InputError(
                        f"{stream.name} cannot take part, as {stream.status.detail}: add images",
                        code="simulation_drone_not_ready",
                    )
            connected_names = {stream.name for stream in streams}
            is_timed_out = time.monotonic() > deadline and len(connected_names) < len(self._partitions)
            if seen_names - connected_names or is_timed_out or launcher.poll() is not None:
                raise FleetError(
                    "a drone's process ended while starting: see its message above", code="simulation_drone_exited"
                )
            seen_names |= connected_names
            time.sleep(0.02)


def _stop_launcher(launcher: "subprocess.Popen[bytes]") -> None:
    assert launcher.stdin
    launcher.stdin.close()
    launcher.wait()
