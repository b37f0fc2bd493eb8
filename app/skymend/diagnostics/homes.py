"""Check the integrity of a drone's or a server's home directory, and its connection."""

import os
from collections import Counter
from functools import cached_property
from pathlib import Path

from cryptography.exceptions import InvalidSignature

from skymend.diagnostics import models
from skymend.diagnostics.drone_status import read_drone_status
from skymend.diagnostics.results import Note
from skymend_client.drone.object_names import check_object_names
from skymend_client.federation.dataset_index import DatasetIndex
from skymend_client.state.fleet_objects import read_fleet_objects
from skymend_client.state.home import DroneHome
from skymend_common.model.backbone import Backbone
from skymend_common.transport.channel import check_validity_period
from skymend_common.utils.errors import FleetError, InputError, SetupError
from skymend_server.operator.client import Operator
from skymend_server.state.home import ServerHome
from skymend_server.state.settings import SETTINGS_FORMAT

_REJOIN_HINT = "run `skymend drone leave`, and join with a new invitation"


class DroneChecks:
    def __init__(self, directory: Path) -> None:
        self._home = DroneHome(directory)

    def check_settings(self) -> str:
        settings = self._home.settings
        detail = f"{settings.name}, of the fleet at {settings.address}"
        return Note(f"{detail}; it is paused until `skymend drone resume`") if settings.paused else detail

    def check_data_directories(self) -> str:
        paths = self._home.settings.pictures
        if missing_paths := [path for path in paths if not path.exists()]:
            raise InputError(
                f"{missing_paths[0]} does not exist: mount it, "
                "or give another directory with `skymend drone configure DATA`",
                code="drone_data_missing",
            )
        examples = DatasetIndex().scan_sources(paths).values()
        if warning := check_object_names(examples, read_fleet_objects(self._home)).owner_warning:
            return Note(warning)
        return ", ".join(map(str, paths)) or Note("no labelled directory yet; give one with `skymend drone run DATA`")

    def check_certificates(self) -> str:
        home = self._home
        _check_key_permissions(home.identity_file)
        link_certificate = home.load_certificate("link")
        check_validity_period(link_certificate, "this drone's certificate")
        try:
            home.get_trust_store(home.settings)
            link_certificate.verify_directly_issued_by(home.load_certificate("link-authority"))
            if link_certificate.public_key() != home.identity.key.public_key():
                raise ValueError("the link certificate is for another key")
        except (FleetError, ValueError, InvalidSignature) as error:
            raise FleetError(
                f"the key and certificates in {home.directory} do not match: {_REJOIN_HINT}",
                code="drone_certificate_mismatch",
            ) from error
        return f"valid until {link_certificate.not_valid_after_utc:%Y-%m-%d}, and renewed by a running drone"

    def check_connection(self) -> str:
        from skymend_client.drone.enrolment import ping_server

        status = read_drone_status(self._home)
        if status["connected"]:
            return f"connected to {status['address']}"
        if status["trouble"]:
            raise FleetError(status["trouble"], code="drone_not_connected")
        ping_server(self._home)
        detail = f"the server at {status['address']} accepts this drone"
        return detail if status["running"] else Note(f"{detail}; start it with `skymend drone run`")

    def check_backbone(self) -> str:
        try:
            backbone = Backbone.from_bytes(self._home.backbone_file.read_bytes())
        except (FileNotFoundError, InputError):
            backbone = None
        if backbone and backbone.digest == self._home.settings.backbone:
            return models.measure_backbone_speed(backbone)
        return Note("not received yet; the server sends it before the first training")

    def check_model(self) -> str:
        if self._home.model_file.exists():
            return models.check_model(self._home.model_file)
        return Note("none yet; it arrives when the fleet has trained")


class ServerChecks:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @cached_property
    def _home(self) -> ServerHome:
        return ServerHome(self._directory)

    def check_settings(self) -> str:
        return (
            f"drones connect to {self._home.get_public_address()}, and learn {', '.join(self._home.settings.objects)}"
        )

    def check_certificates(self) -> str:
        _check_key_permissions(self._directory / "link-authority.key")
        check_validity_period(self._home.link_authority.certificate, "the link authority")
        try:
            self._home.trust_store  # noqa: B018 - the property parses the enrolment certificate.
        except ValueError as error:
            raise InputError(
                f"{self._directory / 'enrolment.pem'} is damaged: restore it from a backup",
                code="enrolment_certificate_corrupt",
            ) from error
        return "the link and enrolment authorities are valid"

    def check_connection(self) -> str:
        status = Operator(self._directory).status()
        state_counts = Counter(drone["state"] for drone in status["drones"])
        summary = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        detail = f"serving; drones: {summary or 'none yet'}"
        if status["quarantined_batches"]:
            return Note(f"{detail}; a batch is in quarantine: see `skymend server batches`")
        return detail

    def check_model(self) -> str:
        if not (version := self._home.registry.get_current_version()):
            return "none yet"
        return f"model {version} knows {', '.join(self._home.registry.load_model(version).objects)}"

    def check_backbone(self, fetch: bool) -> str:
        settings = self._home.settings
        recipe = settings.build_recipe()
        if not (self._home.backbones.get_path(recipe).exists() or self._home.registry.get_current_version() or fetch):
            models.check_cached_backbone(recipe, fetch=False, is_required=True)  # Raises instead of downloading.
        detail = models.measure_backbone_speed(self._home.backbones.load_backbone(recipe))
        if recipe != settings.model_copy(update={"format": SETTINGS_FORMAT}).build_recipe():
            return Note(f"{detail}; `skymend server upgrade` adds the cell network, which segments scenes")
        return detail


def _check_key_permissions(key_path: Path) -> None:
    if os.name == "posix" and key_path.stat().st_mode & 0o077:
        raise SetupError(
            f"other users may read the key {key_path}: run `chmod 600` on it", code="key_permissions_too_open"
        )
