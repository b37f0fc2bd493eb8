"""The drone's end of the stream. It makes only outbound connections, and runs only the ClientApp that it was given."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import Empty, Queue, SimpleQueue

import grpc

from skymend_client.drone.enrolment import connect_to_server, renew_certificate_if_due
from skymend_client.state.fleet_objects import write_fleet_objects
from skymend_client.state.home import DroneHome
from skymend_common.stubs.link_pb2 import ClientFrame, ClientStatus, ServerFrame
from skymend_common.transport.flower import (
    PROTOCOL_VERSION,
    ClientApp,
    Context,
    Error,
    Message,
    RejectionCode,
    create_context,
    message_from_bytes,
    message_to_bytes,
)
from skymend_common.utils.errors import FleetError, SkymendError

log = logging.getLogger(__name__)
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_MAX_REJECTED_BACKOFF_S = 120.0
_MAX_QUEUED_MESSAGES = 8
_HEARTBEAT_INTERVAL_S = 10


@dataclass
class _Stream:
    outbox: SimpleQueue[ClientFrame | None]
    cancel: Callable[[], object]
    is_closed: bool = False
    error: Exception | None = None
    """The worker's error, for which it cancelled the stream."""


class ServerConnection:
    """Passes the server's messages to `app`, and reports the status that `get_status` returns."""

    def __init__(self, home: DroneHome, app: ClientApp, get_status: Callable[[], ClientStatus]) -> None:
        self._home = home
        self._app = app
        self._get_status = get_status
        self._context = create_context()
        self._outbox: SimpleQueue[ClientFrame | None] = SimpleQueue()
        self._work_queue: Queue[tuple[Message, _Stream] | None] = Queue(_MAX_QUEUED_MESSAGES)
        self._sent_status: ClientStatus | None = None
        self._status_lock = threading.Lock()
        self._cancel_stream: Callable[[], object] = lambda: None
        self._stop_event = threading.Event()
        self.is_connected = False
        self.last_error = ""

    def run(self) -> None:
        """Keep a stream open until `stop`, reconnecting with exponential back-off. A repeated error is logged once."""
        threading.Thread(target=self._run_worker, daemon=True).start()
        backoff_s = _INITIAL_BACKOFF_S
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            max_backoff_s = _MAX_BACKOFF_S
            try:
                self._serve_stream()
            except Exception as error:
                is_new_error = str(error) != self.last_error
                if is_new_error and not self._stop_event.is_set() and self._home.settings_file.exists():
                    log.warning("%s", error, exc_info=not isinstance(error, SkymendError | OSError))
                if type(error) is FleetError:  # A rejection persists until the owner or the operator acts.
                    max_backoff_s = _MAX_REJECTED_BACKOFF_S
                self.last_error = str(error)
            was_stable = time.monotonic() - start_time > _MAX_BACKOFF_S
            backoff_s = _INITIAL_BACKOFF_S if was_stable else min(2 * backoff_s, max_backoff_s)
            self._stop_event.wait(backoff_s * random.uniform(0.5, 1))
        self._work_queue.put(None)

    def stop(self) -> None:
        self._stop_event.set()
        self._cancel_stream()

    def send_status(self, is_new_stream: bool = False) -> None:
        """Send the drone's status if it has changed. With `is_new_stream`, send it first on a new outbox."""
        with self._status_lock:
            status = self._get_status()
            status.protocol_version = PROTOCOL_VERSION
            if is_new_stream:
                self._outbox = SimpleQueue()
            has_changed = status != self._sent_status
            if has_changed:
                detail = f"{status.state}, with model {status.model_version}. {status.detail}".strip()
                self._home.ledger.record_message("standing", status.SerializeToString(), detail)
            if is_new_stream or has_changed:
                self._outbox.put(ClientFrame(status=status))
                self._sent_status = status

    def _serve_stream(self) -> None:
        renew_certificate_if_due(self._home)
        with connect_to_server(self._home) as stub:
            self.send_status(is_new_stream=True)
            outbox = self._outbox
            frames = stub.Connect(_number_frames(outbox))
            self._cancel_stream = frames.cancel
            stream = _Stream(outbox, frames.cancel)
            try:
                for expected_number, frame in enumerate(() if self._stop_event.is_set() else frames, 1):
                    if frame.sequence_number != expected_number:
                        raise FleetError(
                            f"expected sequence number {expected_number}, got {frame.sequence_number}: it is a replay",
                            code="stream_sequence_mismatch",
                        )
                    self._handle_frame(frame, stream)
            except grpc.RpcError as error:
                raise stream.error or error from None
            finally:
                self.is_connected = False
                stream.is_closed = True
                outbox.put(None)

    def _handle_frame(self, frame: ServerFrame, stream: _Stream) -> None:
        """Install a delivered model in this thread, so that it does not wait for a computation in the worker."""
        if frame.objects:
            write_fleet_objects(self._home, frame.objects)
            self.send_status()
        if frame.sequence_number == 1:
            self._home.ledger.record_message("connection", b"", "its certificate, its last status and empty heartbeats")
            self.is_connected = True
            self.last_error = ""
            log.info("connected to %s", self._home.settings.address)
        if content := frame.message:
            message = message_from_bytes(content)
            if message.metadata.message_type == "query.deliver":
                reply = call_client_app(self._app, message, self._context)
                self.send_status()
                stream.outbox.put(ClientFrame(message=message_to_bytes(reply)))
            else:
                self._work_queue.put((message, stream))

    def _run_worker(self) -> None:
        """Reply to queued messages in order, until the `None` sentinel. An error ends the message's stream."""
        for message, stream in iter(self._work_queue.get, None):
            try:
                if not stream.is_closed:
                    reply = call_client_app(self._app, message, self._context)
                    stream.outbox.put(ClientFrame(message=message_to_bytes(reply)))
            except Exception as error:
                stream.error = error
                stream.cancel()


def call_client_app(app: ClientApp, message: Message, context: Context) -> Message:
    """Return the reply of `app` to `message`, or a rejection if `app` has no handler for its type."""
    try:
        return app(message, context)
    except ValueError:
        error = Error(RejectionCode.UNTIL_NEXT_RUN, "this drone does not support the message type")
        return Message(error, reply_to=message)


def _number_frames(outbox: SimpleQueue[ClientFrame | None]) -> Iterator[ClientFrame]:
    """Yield the frames in `outbox` with sequence numbers, until the `None` sentinel. An empty frame is a heartbeat."""
    for sequence_number in itertools.count(1):
        try:
            frame = outbox.get(timeout=_HEARTBEAT_INTERVAL_S)
        except Empty:
            frame = ClientFrame()
        if frame is None:
            return
        frame.sequence_number = sequence_number
        yield frame
