"""A serving server and real drone services, all in threads of this process, so that a test can patch either end."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from skymend_client.drone.enrolment import join_fleet
from skymend_client.drone.service import DroneService
from skymend_client.federation.dataset_index import write_examples
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import Example
from skymend_common.model.recipe import Recipe
from skymend_server.operator.client import Operator
from skymend_server.service import Server
from skymend_server.state.home import ServerHome, get_default_enrolment_key_path
from skymend_server.state.settings import validate_settings
from tests.support.fleet_checks import wait_until

RECIPE_OVERRIDES = {
    "meta_rounds": 1,
    "fbls_rounds": 1,
    "held_out": 0.3,
    "masks": {"steps": 0},
    "surfaces": {"rounds": 0},
}
RECIPE = Recipe.preset("fast", **RECIPE_OVERRIDES)


class ServiceFleet:
    """A fleet under `directory` with the smallest useful recipe. `settings` are those of `server.toml`."""

    def __init__(self, directory: Path, **settings: Any) -> None:
        defaults = {"address": "127.0.0.1:0", "listen": "127.0.0.1:0", "metrics_listen": "", "recipe": RECIPE_OVERRIDES}
        self._directory = directory
        key_path = get_default_enrolment_key_path(directory / "server")
        self.home = ServerHome.create(directory / "server", validate_settings(defaults | settings, "test"), key_path)
        self.operator = Operator(self.home.directory)
        self.drones: dict[str, DroneHome] = {}
        self.services: dict[str, DroneService] = {}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self.server = self._exit_stack.enter_context(Server(self.home))
        self._start_thread(self.server.serve_forever, self.server.stop)
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def start_drones(self, partitions: dict[str, Sequence[Example]]) -> None:
        """Enrol and run one drone per name in `partitions`, and wait until each has scanned its examples."""
        for name, examples in partitions.items():
            drone = self.drones[name] = DroneHome(self._directory / name)
            join_fleet(drone, self.operator.invite(name))
            self.set_examples(name, examples)
            drone.update_settings(pictures=[drone.directory / "pictures.json"], memory_mb=1 << 20, seed=0)
        for name in partitions:
            service = self.services[name] = DroneService(self.drones[name])
            self._start_thread(service.run, service.stop)
        wait_until(lambda: all(self._has_scanned(name) for name in partitions))

    def set_examples(self, name: str, examples: Sequence[Example]) -> None:
        write_examples(self.drones[name].directory / "pictures.json", examples)

    def get_drone_status(self, name: str) -> dict[str, Any]:
        return next(drone for drone in self.operator.status()["drones"] if drone["name"] == name)

    def get_installed_versions(self) -> set[int]:
        return {drone.settings.model for drone in self.drones.values()}

    def _has_scanned(self, name: str) -> bool:
        status = self.get_drone_status(name)
        return status["state"] != "offline" and "reading its images" not in status["detail"]

    def _start_thread(self, run: Any, stop: Any) -> None:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._exit_stack.callback(thread.join)
        self._exit_stack.callback(stop)
