"""A drone's home directory: its key, its pinned certificates and backbone, the owner's settings, and its models."""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from cryptography import x509
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from skymend_client.state.ledger import Ledger
from skymend_common.identity.certificates import Identity, encode_der
from skymend_common.identity.membership import TrustStore
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.stubs.sums_pb2 import Membership
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.utils.text_files import Address, format_validation_error, read_small_text

_Digest = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]
_Fingerprint = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^[0-9a-fA-F]{32}$")]


class DroneSettings(BaseModel):
    """The contents of `drone.json`. A running drone reloads the file for each message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format: Literal[1] = 1
    name: str
    address: Address
    backbone: _Digest
    """The digest of the only network that this drone runs on its images."""
    pictures: list[Path] = []
    """Labelled directories, or JSON lists of examples."""
    threads: int = Field(1, ge=1)
    memory_mb: int = Field(2000, ge=100)
    smallest_cohort: int = Field(MIN_COHORT_SIZE, ge=MIN_COHORT_SIZE, le=MAX_COHORT_SIZE)
    roster: list[_Fingerprint] = []
    """If not empty, the fingerprints of the only drones that this drone aggregates with."""
    epsilon_budget: float = Field(0, ge=0)
    """If positive, the drone responds only with noise, and only until this epsilon is spent at a delta of 1e-5."""
    share_rare_labels: bool = False
    """Whether this drone's images may enter a total to which fewer than three drones of their batch contribute."""
    allow_cnn: bool = False
    """Whether to train and install the `cnn` preset, in which the server chooses a whole network's weights."""
    seed: int | None = None
    """Makes local training deterministic, for simulations."""
    paused: bool = False
    model: int = 0
    """The installed version of the fleet's model."""


class DroneHome:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings_file = directory / "drone.json"
        self.identity_file = directory / "identity.key"
        self.model_file = directory / "current.model"
        self.backbone_file = directory / "backbone.zip"

    @property
    def settings(self) -> DroneSettings:
        if not self.settings_file.is_file():
            raise InputError(
                f"{self.directory} has not joined a fleet: run `skymend drone join INVITATION`, or give --home",
                code="drone_not_enrolled",
            )
        try:
            values = json.loads(read_small_text(self.settings_file))
            version = values.get("format")
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{self.settings_file} is not a JSON object ({error}): correct it", code="drone_settings_not_json"
            ) from error
        if isinstance(version, int) and version > 1:
            raise InputError(
                f"{self.settings_file} has format {version}, from a newer Skymend: upgrade this one",
                code="drone_settings_newer_format",
            )
        return self._validate_settings(values)

    def update_settings(self, **changes: Any) -> DroneSettings:
        """Merge `changes` into `drone.json`. The file is created only if `changes` has a `name`, as when joining."""
        with FileLock(self.directory / "settings.lock"):
            previous = self.settings.model_dump() if self.settings_file.exists() or "name" not in changes else {}
            settings = self._validate_settings(previous | changes)
            write_atomic(self.settings_file, settings.model_dump_json(indent=2))
        return settings

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.directory / "ledger.sqlite")

    @cached_property
    def identity(self) -> Identity:
        """The drone's key, with the certificate that its invitation's key signed."""
        return Identity.load(self.identity_file)

    @cached_property
    def membership(self) -> Membership:
        return Membership(
            intermediate_certificate=encode_der(self.load_certificate("voucher")),
            certificate=encode_der(self.identity.certificate),
        )

    @cached_property
    def enrolment_authority(self) -> bytes:
        """The fleet's enrolment certificate, in DER."""
        return encode_der(self.load_certificate("enrolment"))

    def get_trust_store(self, settings: DroneSettings) -> TrustStore:
        """Return the trust store for `settings.roster`. A non-empty roster always includes this drone."""
        own_fingerprint = TrustStore(self.enrolment_authority).verify_membership(self.membership).fingerprint
        roster = [*settings.roster, own_fingerprint] if settings.roster else []
        return TrustStore(self.enrolment_authority, frozenset(roster))

    def load_certificate(self, name: str) -> x509.Certificate:
        path = self.directory / f"{name}.der"
        try:
            return x509.load_der_x509_certificate(path.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{path} is corrupt: leave the fleet, and join with a new invitation", code="certificate_file_corrupt"
            ) from error

    def save_certificate(self, name: str, content: bytes) -> None:
        """Store `content` as `name`.der, after checking that it parses as a certificate."""
        x509.load_der_x509_certificate(content)
        write_atomic(self.directory / f"{name}.der", content)

    def _validate_settings(self, values: dict[str, Any]) -> DroneSettings:
        try:
            return DroneSettings(**values)
        except ValidationError as error:
            raise InputError(
                f"{self.settings_file}: {format_validation_error(error)}", code="drone_settings_invalid"
            ) from error
