"""Joining a fleet, checking and renewing the TLS certificate, and leaving."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_der_private_key

from skymend_client.state.home import DroneHome, DroneSettings
from skymend_common.identity.certificates import MAX_LIFETIME, Identity, Role, get_common_name
from skymend_common.identity.invitation import parse_invitation
from skymend_common.stubs.link_pb2 import Empty
from skymend_common.stubs.link_pb2_grpc import LinkStub
from skymend_common.transport.channel import check_validity_period, convert_rpc_error, open_channel
from skymend_common.utils.errors import InputError

_CERTIFICATE_TIMEOUT_S = 30
_PING_TIMEOUT_S = 5


def join_fleet(home: DroneHome, text: str, address: str | None = None) -> DroneSettings:
    """Generate the drone's key, pin the authorities of the invitation in `text`, and have the key certified.

    `address` overrides the invitation's. A failed call can be retried.
    """
    invitation = parse_invitation(text)
    if home.settings_file.exists():
        raise InputError(
            f"{home.directory} has already joined a fleet: run `skymend drone leave`, or give another --home",
            code="drone_already_enrolled",
        )
    try:
        certificate = x509.load_der_x509_certificate(invitation.link_certificate)
        invitee = Identity.from_key_pair(load_der_private_key(invitation.private_key, None), certificate)
    except ValueError as error:
        raise InputError(
            "the invitation's key or certificate is altered: ask the operator for a new one",
            code="invitation_key_invalid",
        ) from error
    name = get_common_name(certificate)
    address = address or invitation.address
    check_validity_period(certificate, "the invitation")
    home.directory.mkdir(0o700, parents=True, exist_ok=True)
    intermediate_path = home.directory / "voucher.der"
    if not (intermediate_path.exists() and intermediate_path.read_bytes() == invitation.intermediate_certificate):
        intermediate = Identity(invitee.key, x509.load_der_x509_certificate(invitation.intermediate_certificate))
        intermediate.issue_identity(name, Role.DRONE, MAX_LIFETIME).save(home.identity_file)
        home.save_certificate("link-authority", invitation.link_authority)
        home.save_certificate("enrolment", invitation.enrolment_authority)
        home.save_certificate("voucher", invitation.intermediate_certificate)
    home.ledger.record_message("join", home.membership.SerializeToString(), "this drone's name and public key")
    with _open_stub(address, home.load_certificate("link-authority"), invitee) as stub:
        home.save_certificate("link", stub.Join(home.membership, timeout=_CERTIFICATE_TIMEOUT_S).der)
    return home.update_settings(name=name, address=address, backbone=invitation.backbone_digest)


def renew_certificate_if_due(home: DroneHome) -> None:
    """Renew the TLS certificate if it has passed half of its lifetime."""
    certificate = home.load_certificate("link")
    lifetime = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    if datetime.now(UTC) > certificate.not_valid_before_utc + lifetime / 2:
        home.ledger.record_message("renew", b"", "a request for a new certificate")
        with connect_to_server(home) as stub:
            home.save_certificate("link", stub.Renew(Empty(), timeout=_CERTIFICATE_TIMEOUT_S).der)


def ping_server(home: DroneHome) -> None:
    with connect_to_server(home) as stub:
        home.ledger.record_message("ping", b"", "a check that this drone is still a member")
        stub.Ping(Empty(), timeout=_PING_TIMEOUT_S)


def leave_fleet(home: DroneHome) -> None:
    """Notify the server, and delete the key and the sealed images even if that fails. Models and the ledger stay."""
    home.settings  # noqa: B018 - raises if the drone never joined.
    try:
        with connect_to_server(home) as stub:
            home.ledger.record_message("leave", b"", "a notice that this drone leaves")
            stub.Leave(Empty(), timeout=_PING_TIMEOUT_S)
    finally:
        for path in (home.settings_file, *home.directory.glob("*.der"), home.identity_file):
            path.unlink(missing_ok=True)
        shutil.rmtree(home.directory / "batches", ignore_errors=True)


@contextmanager
def connect_to_server(home: DroneHome) -> Iterator[LinkStub]:
    """Yield a stub that authenticates as the drone in `home`. An RPC failure in the block raises `FleetError`."""
    certificate = home.load_certificate("link")
    check_validity_period(certificate, "this drone's certificate")
    address = home.settings.address
    with _open_stub(address, home.load_certificate("link-authority"), Identity(home.identity.key, certificate)) as stub:
        yield stub


@contextmanager
def _open_stub(address: str, authority: x509.Certificate, identity: Identity) -> Iterator[LinkStub]:
    try:
        with open_channel(address, authority, identity) as channel:
            yield LinkStub(channel)
    except grpc.RpcError as error:
        raise convert_rpc_error(error, address, "check the network, and that the server is running") from None
