"""A server's home directory. It never contains the enrolment key."""

import secrets
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from cryptography import x509

from skymend_common.identity.certificates import Identity, encode_der, encode_pem
from skymend_common.identity.membership import TrustStore
from skymend_common.model.class_names import normalize_class_name
from skymend_common.model.limits import MAX_OBJECT_COUNT
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.database import Database
from skymend_common.utils.errors import InputError
from skymend_server.state.audit import AuditLog
from skymend_server.state.backbones import BackboneStore
from skymend_server.state.batches import BatchStore
from skymend_server.state.members import MemberStore
from skymend_server.state.registry import ModelRegistry
from skymend_server.state.runs import RunStore
from skymend_server.state.sealings import SealingStore
from skymend_server.state.settings import ServerSettings, is_valid_object_name
from skymend_server.state.settings_file import SettingsFile

_MAX_FILE_NAME_BYTES = 255


def get_default_enrolment_key_path(directory: Path) -> Path:
    return Path(f"{directory.resolve()}.enrolment.key")


class ServerHome:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        if not (directory / "server.toml").is_file():
            raise InputError(
                f"{directory} holds no server: run `skymend server init`, or give its directory with --home",
                code="server_not_initialized",
            )
        self.settings_file = SettingsFile(directory / "server.toml")
        migrations = [(files(__package__) / name).read_text() for name in ("schema.sql", "schema_2.sql")]
        database = Database(directory / "state.sqlite", *migrations)
        self.audit = AuditLog(database)
        self.members = MemberStore(database)
        self.runs = RunStore(database)
        self.batches = BatchStore(database)
        self.sealings = SealingStore(database)
        self.registry = ModelRegistry(database, directory / "models")
        self.backbones = BackboneStore(directory / "backbones", self.registry)

    @property
    def settings(self) -> ServerSettings:
        """The current contents of `server.toml`."""
        return self.settings_file.get_settings()

    @classmethod
    def create(cls, directory: Path, settings: ServerSettings, enrolment_key_path: Path) -> "ServerHome":
        """Initialize a server in `directory`, and write its enrolment key to `enrolment_key_path`, outside it."""
        if (directory / "server.toml").exists():
            raise InputError(
                f"{directory} already holds a server: give another directory with --home",
                code="server_already_initialized",
            )
        if enrolment_key_path.exists():
            raise InputError(
                f"{enrolment_key_path} already exists: move it, or give another --enrolment-key",
                code="enrolment_key_exists",
            )
        if enrolment_key_path.resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"the running server must not hold the enrolment key: put it outside {directory}",
                code="enrolment_key_inside_home",
            )
        fleet_id = secrets.token_hex(4)
        enrolment_authority = Identity.create_authority(f"enrolment {fleet_id}")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        Identity.create_authority(f"link {fleet_id}").save(directory / "link-authority.key")
        write_atomic(directory / "enrolment.pem", encode_pem(enrolment_authority.certificate))
        enrolment_authority.save(enrolment_key_path)
        write_atomic(directory / "server.toml", settings.to_toml())
        home = cls(directory)
        home.audit.record_event("operator", "made the server", settings.address)
        return home

    @cached_property
    def link_authority(self) -> Identity:
        """The authority for TLS certificates, which permit a connection but do not confer membership."""
        return Identity.load(self.directory / "link-authority.key")

    @cached_property
    def trust_store(self) -> TrustStore:
        return TrustStore(encode_der(x509.load_pem_x509_certificate((self.directory / "enrolment.pem").read_bytes())))

    @property
    def port_file(self) -> Path:
        """The file with the port that the running server bound, if `listen` has port 0."""
        return self.directory / "port"

    def get_local_address(self) -> str:
        host, _, port = self.settings.listen.rpartition(":")
        if port == "0" and self.port_file.exists():
            port = self.port_file.read_text()
        return f"{'127.0.0.1' if host in ('0.0.0.0', '[::]') else host}:{port}"

    def get_public_address(self) -> str:
        return self.get_local_address() if self.settings.address.endswith(":0") else self.settings.address

    def revoke_member(self, name: str, fingerprint: str | None = None) -> None:
        self.members.end_membership(name, "revoked", fingerprint)
        self.audit.record_event("operator", "revoked", name)

    def add_object(self, name: str) -> None:
        """Append `name` to `objects` in `server.toml`, unless it is already there."""
        name = normalize_class_name(name)
        if not (is_valid_object_name(name) and name.isprintable() and len(name.encode()) <= _MAX_FILE_NAME_BYTES):
            raise InputError(
                f"{name[:60]!r} is not a valid object name: use the name of its directory, such as roof",
                code="object_name_invalid",
            )
        with self.settings_file.lock:
            if name in (objects := self.settings.objects):
                return
            if len(objects) >= MAX_OBJECT_COUNT:
                raise InputError(
                    f"a fleet has at most {MAX_OBJECT_COUNT} objects: remove one from server.toml first",
                    code="training_too_many_objects",
                )
            self.settings_file.update_settings(objects=[*objects, name])
        self.audit.record_event("operator", "added object", name)
