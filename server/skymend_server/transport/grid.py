"""The Flower `Grid` whose nodes are open streams. A drone that reconnects is a new node."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import grpc

from skymend_common.stubs.link_pb2 import ClientStatus, ServerFrame
from skymend_common.transport.flower import Error, Message, RejectionCode, message_from_bytes, message_to_bytes
from skymend_common.utils.database import get_utc_timestamp
from skymend_common.utils.errors import FleetError
from skymend_server.transport.synchronous_grid import SynchronousGrid

_INTERRUPT_POLL_INTERVAL_S = 0.1
_SLOW_REPLY_S = 3


@dataclass(frozen=True)
class CloseStatus:
    code: grpc.StatusCode
    reason: str
    error_code: str = ""


@dataclass
class _PendingRequest:
    message: Message
    reply_queue: SimpleQueue[Message]
    deadline: float
    send_time: float = field(default_factory=time.monotonic)


@dataclass
class ClientStream:
    name: str
    node_id: int
    status: ClientStatus
    last_contact: str = field(default_factory=get_utc_timestamp)
    """When the drone's latest frame arrived."""
    outbox: SimpleQueue[ServerFrame | CloseStatus] = field(default_factory=SimpleQueue)
    pending_requests: dict[str, _PendingRequest] = field(default_factory=dict)

    @property
    def is_overdue(self) -> bool:
        """Whether the drone is still processing a request that has timed out."""
        return any(request.deadline < time.monotonic() for request in list(self.pending_requests.values()))


class StreamGrid(SynchronousGrid):
    """While `interrupt_event` is set, waiting for any reply but a delivery receipt times out immediately."""

    def __init__(self, interrupt_event: threading.Event | None = None) -> None:
        self._interrupt_event = interrupt_event or threading.Event()
        self.received_bytes: Counter[str] = Counter()
        self.sent_bytes: Counter[str] = Counter()
        self._streams: dict[int, ClientStream] = {}
        self._id_counter = itertools.count(2)
        self._lock = threading.RLock()

    def list_streams(self) -> list[ClientStream]:
        with self._lock:
            return list(self._streams.values())

    def get_node_ids(self) -> list[int]:
        streams = self.list_streams()
        return [stream.node_id for stream in streams if stream.status.state == "ready" and not stream.is_overdue]

    def list_slow_names(self) -> list[str]:
        """Return the drones for whose reply training has been waiting for over `_SLOW_REPLY_S`."""
        now = time.monotonic()
        return [
            stream.name
            for stream in self.list_streams()
            for request in list(stream.pending_requests.values())
            if request.send_time + _SLOW_REPLY_S < now < request.deadline and not _is_delivery(request.message)
        ]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """Send `messages` now, and yield replies as they arrive, so that uploads need not all be in memory at once."""
        reply_queue: SimpleQueue[Message] = SimpleQueue()
        deadline = time.monotonic() + (threading.TIMEOUT_MAX if timeout is None else timeout)
        message_count = 0
        is_interruptible = True
        for message in messages:
            message_count += 1
            is_interruptible = not _is_delivery(message)
            message_id = str(next(self._id_counter))
            content = message_to_bytes(message, message_id)
            with self._lock:
                if stream := self._streams.get(message.metadata.dst_node_id):
                    stream.pending_requests[message_id] = _PendingRequest(message, reply_queue, deadline)
                    stream.outbox.put(ServerFrame(message=content))
                else:
                    reply_queue.put(_make_error_reply(message, "it is not connected"))
        return self._iterate_replies(reply_queue, message_count, deadline, is_interruptible)

    def attach_stream(self, name: str, status: ClientStatus) -> ClientStream:
        """Register a stream for the drone `name`, and close any earlier one."""
        with self._lock:
            close_status = CloseStatus(
                grpc.StatusCode.ABORTED, "another process connected with this drone's key", "stream_replaced"
            )
            self.disconnect_client(name, close_status)
            stream = ClientStream(name, next(self._id_counter), status)
            self._streams[stream.node_id] = stream
        return stream

    def detach_stream(self, stream: ClientStream, close_status: CloseStatus) -> None:
        """Close `stream` with `close_status`, and fail its pending requests."""
        with self._lock:
            if self._streams.pop(stream.node_id, None):
                stream.outbox.put(close_status)
                for request in stream.pending_requests.values():
                    request.reply_queue.put(_make_error_reply(request.message, close_status.reason))
                stream.pending_requests.clear()

    def disconnect_client(self, name: str, close_status: CloseStatus) -> None:
        for stream in self.list_streams():
            if stream.name == name:
                self.detach_stream(stream, close_status)

    def receive_reply(self, stream: ClientStream, content: bytes) -> None:
        reply = message_from_bytes(content)
        with self._lock:
            request = stream.pending_requests.pop(reply.metadata.reply_to_message_id, None)
        if request is None:
            raise FleetError("a reply matches no pending request: it is a replay", code="stream_unexpected_reply")
        # The authenticated stream identifies the sender, so the reply's own metadata is discarded.
        request.reply_queue.put(Message(reply.error if reply.has_error() else reply.content, reply_to=request.message))

    def _iterate_replies(
        self, reply_queue: SimpleQueue[Message], reply_count: int, deadline: float, is_interruptible: bool
    ) -> Iterator[Message]:
        while reply_count:
            try:
                reply = reply_queue.get(timeout=min(max(0, deadline - time.monotonic()), _INTERRUPT_POLL_INTERVAL_S))
            except Empty:
                if time.monotonic() >= deadline or (is_interruptible and self._interrupt_event.is_set()):
                    self._expire_requests(reply_queue)
                    return
            else:
                reply_count -= 1
                yield reply

    def _expire_requests(self, reply_queue: SimpleQueue[Message]) -> None:
        """Make the drones that still owe a reply to `reply_queue` overdue, so that no later run waits for them."""
        with self._lock:
            for stream in self._streams.values():
                for request in stream.pending_requests.values():
                    if request.reply_queue is reply_queue:
                        request.deadline = 0


def _is_delivery(message: Message) -> bool:
    return message.metadata.message_type == "query.deliver"


def _make_error_reply(message: Message, reason: str) -> Message:
    return Message(Error(RejectionCode.TRANSIENT, reason), reply_to=message)
