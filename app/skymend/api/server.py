"""Create and run a fleet's server. `Operator` manages a running one."""

import signal
import threading
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skymend_common.model.backbone import load_backbone
from skymend_common.model.offline import select_available_recipe
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress
from skymend_common.utils.service_log import configure_json_logging
from skymend_server.operator.client import Operator
from skymend_server.state.home import ServerHome, get_default_enrolment_key_path
from skymend_server.state.settings import SETTINGS_FORMAT, validate_settings

__all__ = ["Operator", "init_server", "parse_settings", "run_server", "train_fleet", "upgrade_server"]


def init_server(home: str | Path, address: str, enrolment_key: Path | None = None, **settings: Any) -> Path:
    """Create the server directory `home`, download its backbone, and return the path of the enrolment key.

    `address` is the HOST:PORT that drones connect to. The server listens on loopback if that is a loopback address, and
    otherwise on every interface. `enrolment_key` defaults to `HOME.enrolment.key`. `settings` are those of
    `server.toml`.
    """
    host, _, port = address.rpartition(":")
    listen_host = {"localhost": "127.0.0.1", "127.0.0.1": host, "[::1]": host}.get(host, "[::]")
    server_settings = validate_settings(
        {"address": address, "listen": f"{listen_host}:{port}", **settings}, "the settings"
    )
    recipe = server_settings.build_recipe()
    if select_available_recipe(recipe) != recipe:
        # The fleet must keep this backbone when the cell network becomes available, until `upgrade_server`.
        server_settings = server_settings.model_copy(update={"format": 1})
        load_backbone(server_settings.build_recipe())  # Raises if `settings` require a surface head.
    enrolment_key = enrolment_key or get_default_enrolment_key_path(Path(home))
    server_home = ServerHome.create(Path(home), server_settings, enrolment_key)
    server_home.backbones.load_backbone(server_settings.build_recipe())
    return enrolment_key


def upgrade_server(home: str | Path) -> str:
    """Make the server in the directory `home` adopt the backbone with the cell network, and return its digest.

    It takes effect at the server's next start, and each drone's owner must accept the digest. Members and models are
    kept. Nothing changes if the backbone cannot be downloaded, or if the server has already adopted it.
    """
    server_home = ServerHome(Path(home))
    recipe = server_home.settings.model_copy(update={"format": SETTINGS_FORMAT}).build_recipe()
    backbone = server_home.backbones.load_backbone(recipe)
    if server_home.settings.format < SETTINGS_FORMAT:
        server_home.settings_file.update_settings(format=SETTINGS_FORMAT)
        server_home.audit.record_event("operator", "adopted a backbone", backbone.digest)
    return backbone.digest


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `assignments`, each of which is one line of TOML."""
    try:
        return tomllib.loads("\n".join(assignments))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"--set must be a line of TOML, such as patience_s=30 or 'preset=\"fast\"': {error}",
            code="settings_invalid_toml",
        ) from error


def run_server(home: str | Path) -> None:
    """Run the server in the directory `home` until SIGTERM or Ctrl-C, logging JSON lines.

    A training run that is in progress resumes at the next start.
    """
    from skymend_server.service import Server

    configure_json_logging()
    with Server(ServerHome(Path(home))) as server:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, signal.default_int_handler)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            server.home.audit.record_event("server", "stopped")


def train_fleet(operator: Operator, progress: ProgressCallback = no_op_progress) -> dict[str, Any]:
    """Request a training run from the running server of `operator`, wait for it, and return the new model's record."""
    initial_status = operator.status()["training"]
    initial_model_count = len(operator.models())
    operator.train()
    while (training := operator.status()["training"])["requests"] == initial_status["requests"]:
        if training["state"] == "training" and not training["reason"]:
            progress(training["stage"], training["done"], training["total"] or None)
        elif training["reason"] != initial_status["reason"]:
            progress(f"Waiting: {training['reason']}", 0, None)
        time.sleep(0.25)
    if len(models := operator.models()) == initial_model_count:
        raise FleetError(f"{training['reason']}: {training['remedy']}", code="training_no_model")
    return models[0]
