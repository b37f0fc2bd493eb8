"""Imports Flower with its telemetry disabled. Only this module and `superlink` use Flower's internal API."""

import logging
import os
import time

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)

from enum import IntEnum
from typing import TypeVar, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Body

from skymend_common.utils.errors import FleetError

__all__ = [
    "Array",
    "ArrayRecord",
    "Body",
    "ClientApp",
    "ConfigRecord",
    "Context",
    "Error",
    "FedAvg",
    "Grid",
    "Message",
    "MetricRecord",
    "RecordDict",
    "Run",
    "ServerApp",
    "Strategy",
]

PROTOCOL_VERSION = 4
MIN_POLL_INTERVAL_S = 0.02
_MAX_POLL_INTERVAL_S = 3
_POLL_INTERVAL_FRACTION = 0.25
BodyT = TypeVar("BodyT", bound=Body)


class RejectionCode(IntEnum):
    """Error codes of replies, outside the range of Flower's own."""

    UNTIL_NEXT_RUN = 1001
    TRANSIENT = 1002


def initialize_runtime() -> None:
    """Set the task identity, as Flower's runtime does before it calls an app, and suppress the per-round log."""
    TaskIdentity.task_id = 0
    TaskIdentity.run_id = 1
    TaskIdentity.node_id = 0
    logging.getLogger("flwr").setLevel(logging.WARNING)


def create_context(**run_config: str | bool) -> Context:
    """Return a context with `run_config`, for calling an app outside Flower's runtime."""
    initialize_runtime()
    return Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config=dict(run_config))


def get_poll_interval(wait_start_time: float) -> float:
    """Return the seconds until the next poll of a wait that began at the monotonic `wait_start_time`.

    It grows with the wait, so a quick reply is seen quickly, and an idle node polls no more often than Flower's own.
    """
    interval_s = _POLL_INTERVAL_FRACTION * (time.monotonic() - wait_start_time)
    return min(max(interval_s, MIN_POLL_INTERVAL_S), _MAX_POLL_INTERVAL_S)


def shorten_object_backoff() -> None:
    """A SuperLink announces a message before its content is stored, and Flower's grid retries only after a second.

    The grid has no parameter for that delay, so this changes the default of the function that it calls.
    """
    cast(dict[str, float], pull_objects.__kwdefaults__)["initial_backoff"] = MIN_POLL_INTERVAL_S


def pack_body(body: Body | bytes) -> RecordDict:
    """Wrap `body`, a protobuf message or its serialization, as the content of a Flower message."""
    content = body if isinstance(body, bytes) else body.SerializeToString()
    return RecordDict({"skymend": ConfigRecord({"protocol": PROTOCOL_VERSION, "body": content})})


def unpack_body(message: Message, body_type: type[BodyT]) -> BodyT:
    """Check the protocol version of `message`, and parse its body as `body_type`."""
    try:
        record = cast(ConfigRecord, message.content["skymend"])
        check_protocol_version(record["protocol"])
        return body_type.FromString(cast(bytes, record["body"]))
    except (KeyError, TypeError, ValueError, DecodeError) as error:
        raise FleetError(
            f"expected {body_type.__name__}, got a malformed message body", code="message_body_malformed"
        ) from error


def check_protocol_version(version: object, receiver: str = "the receiver", sender: str = "the sender") -> None:
    """Reject a `version` other than `PROTOCOL_VERSION`. The error names the older of `receiver` and `sender`."""
    if version != PROTOCOL_VERSION:
        older_end = receiver if isinstance(version, int) and version > PROTOCOL_VERSION else sender
        raise FleetError(
            f"{receiver} expected protocol version {PROTOCOL_VERSION}, got {version!s:.10}: "
            f"upgrade Skymend on {older_end}",
            code="protocol_version_mismatch",
        )


def message_to_bytes(message: Message, message_id: str = "") -> bytes:
    proto = message_to_proto(message)
    proto.metadata.message_id = message_id
    return proto.SerializeToString()


def message_from_bytes(content: bytes) -> Message:
    try:
        return message_from_proto(MessageProto.FromString(content))
    except (AttributeError, KeyError, TypeError, ValueError, DecodeError) as error:
        raise FleetError(f"a Flower message of {len(content)} bytes is malformed", code="message_malformed") from error
