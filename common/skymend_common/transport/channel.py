"""gRPC over mutual TLS, with the same options at both ends."""

from datetime import UTC, datetime

import grpc
from cryptography import x509

from skymend_common.identity.certificates import SERVER_NAME, Identity, encode_pem
from skymend_common.utils.errors import FleetError

MAX_CLIENT_MESSAGE_BYTES = 128 << 20
MAX_SERVER_MESSAGE_BYTES = 512 << 20
ERROR_CODE_METADATA_KEY = "skymend-error-code"
"""The trailing metadata of a failed call that carries `SkymendError.code`."""

KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 4_000),
    ("grpc.keepalive_timeout_ms", 24_000),
    ("grpc.http2.ping_timeout_ms", 24_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    ("grpc.http2.bdp_probe", 0),
]
"""A dead or stalled connection is detected within 30 s. Reconnecting is faster than waiting out TCP's back-off.

A ping queues behind the data in flight. Without bandwidth probing that is at most about 1 MB, so the ping timeout does
not end a transfer at 50 kB/s or more.
"""


class ServerUnavailableError(FleetError):
    """No server responds at the address."""


def open_channel(address: str, authority: x509.Certificate, identity: Identity) -> grpc.Channel:
    """Return a channel to `address` that trusts only `authority`, and authenticates as `identity`."""
    credentials = grpc.ssl_channel_credentials(
        encode_pem(authority), identity.serialize_key(), encode_pem(identity.certificate)
    )
    options = [
        *KEEPALIVE_OPTIONS,
        ("grpc.ssl_target_name_override", SERVER_NAME),
        ("grpc.max_receive_message_length", MAX_SERVER_MESSAGE_BYTES),
        ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new channel inherits the previous one's back-off.
        ("grpc.min_reconnect_backoff_ms", 10_000),  # Despite its name, this is the connection timeout.
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.secure_channel(address, credentials, options)


def check_validity_period(certificate: x509.Certificate, description: str) -> None:
    """Raise an error that names `description` unless `certificate` is valid now. TLS rejects it without a reason."""
    now = datetime.now(UTC)
    if now < certificate.not_valid_before_utc:
        raise FleetError(
            f"this computer's clock reads {now:%Y-%m-%d}, before {description} was issued: set the clock",
            code="certificate_not_yet_valid",
        )
    if now > certificate.not_valid_after_utc:
        raise FleetError(
            f"{description} expired on {certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC: "
            "check the clock, or ask the operator for a new invitation",
            code="certificate_expired",
        )


def get_error_code(error: grpc.RpcError) -> str:
    """Return the code of the server's error, or a general one if the call failed without any."""
    return str(dict(error.trailing_metadata() or ()).get(ERROR_CODE_METADATA_KEY, "server_request_rejected"))


def convert_rpc_error(error: grpc.RpcError, address: str, unavailable_hint: str) -> FleetError:
    """Describe the failed call to `address`. `unavailable_hint` is appended if no server responded."""
    details = str(error.details())
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return FleetError(
            f"the server at {address} runs another version: install the same Skymend on both",
            code="server_version_mismatch",
        )
    if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return FleetError(details, code=get_error_code(error))
    if "handshake failed" in details.lower():
        return FleetError(
            f"the server at {address} belongs to another fleet, or its clock is wrong: "
            "check the address with the operator",
            code="server_tls_handshake_failed",
        )
    return ServerUnavailableError(
        f"no connection to the server at {address}: {unavailable_hint}", code="server_unavailable"
    )
