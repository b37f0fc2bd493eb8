"""A node's connection to a Flower SuperLink, over the Fleet API that Flower's own SuperNode uses."""

import logging
import time
from collections.abc import Callable
from functools import partial

from skymend_common.transport.flower import MIN_POLL_INTERVAL_S, Message, get_poll_interval

# isort: split
import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.run import RunNotRunningException
from flwr.supernode.fleet_http_connection import http_request_response

log = logging.getLogger(__name__)


def serve_superlink(
    address: str,
    handle_message: Callable[[Message], Message],
    *,
    insecure: bool = False,
    root_certificates: bytes | None = None,
    private_key: ec.EllipticCurvePrivateKey | None = None,
) -> None:
    """Reply to each message from the SuperLink at `address` with `handle_message`.

    The run's app bundle is never fetched, so the SuperLink cannot send code. `private_key` is that of a registered
    SuperNode. It returns only if the SuperLink rejects the node.
    """
    keys = (private_key, private_key.public_key()) if private_key else None
    with http_request_response(address, insecure, root_certificates, keys) as connection:
        node_id, receive, send, _, _, pull_object, push_object, confirm_receipt = connection
        log.info("connected to %s as node %d", address, node_id)
        idle_start_time = time.monotonic()
        while True:
            time.sleep(get_poll_interval(idle_start_time))
            if (received := receive()) is None:
                continue
            run_id = received[0].metadata.run_id
            object_tree = received[1]
            try:
                message = pull_and_inflate_object_from_tree(
                    object_tree,
                    partial(pull_object, run_id),
                    partial(confirm_receipt, run_id),
                    return_type=Message,
                    initial_backoff=MIN_POLL_INTERVAL_S,
                )
                _set_message_id(message, object_tree.object_id)
                start_time = time.monotonic()
                reply = handle_message(message)
                with no_object_id_recompute():
                    _set_message_id(reply, reply.object_id)
                    object_ids, session_id = send(reply, get_object_tree(reply), time.monotonic() - start_time)
                    for object_id, item in get_all_nested_objects(reply).items():
                        if object_id in object_ids:
                            push_object(run_id, session_id, object_id, item.deflate())
            except (RunNotRunningException, ObjectPullError, ObjectPushError, httpx.HTTPStatusError) as error:
                log.warning("a message of run %d was dropped: %r", run_id, error)
            idle_start_time = time.monotonic()


def _set_message_id(message: Message, message_id: str) -> None:
    """Flower's runtime sets this read-only field in the same way."""
    message.metadata.__dict__["_message_id"] = message_id
