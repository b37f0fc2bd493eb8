"""A Flower SuperLink on loopback, without TLS, and the command that runs Skymend's app on it."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.isolation import run_child_process

APP_DIRECTORY = Path(__file__).parents[2] / "deploy" / "flower"


@dataclass(frozen=True)
class SuperLink:
    address: str
    environment: dict[str, str]
    """The environment of every Flower process that uses it."""

    def run_app(self, *options: object, app_directory: Path = APP_DIRECTORY) -> None:
        """Run the Flower app in `app_directory` to its end, with its log on standard error."""
        command = ["flwr", "run", app_directory, "fleet", "--stream", *options]
        with run_child_process(*command, env=self.environment, stdout=2) as process:
            assert process.wait() == 0


@contextmanager
def run_superlink(directory: Path, simulation: bool = False) -> Iterator[SuperLink]:
    """Run a SuperLink with its files in `directory`. Its SuperExec is a child of this process too, so both end."""
    address = find_free_address()
    host, _, port = address.partition(":")
    (flower_home := directory / "flower").mkdir()
    (flower_home / "config.toml").write_text(f'[superlink.fleet]\naddress = "{address}"\ninsecure = true\n')
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(flower_home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
        "RAY_USAGE_STATS_ENABLED": "0",
    }

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    link_options = ["--insecure", "--port", port, "--isolation", "process", *["--simulation"] * simulation]
    with (directory / "flower.log").open("w") as log_file:
        options = {"env": environment, "stdout": log_file, "stderr": subprocess.STDOUT}
        with run_child_process("flower-superlink", *link_options, **options):
            wait_until(is_listening)
            with run_child_process("flower-superexec", "--insecure", "--runtime-api-address", address, **options):
                yield SuperLink(address, environment)
