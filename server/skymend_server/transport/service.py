"""The gRPC service for drones."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

import grpc
from cryptography.hazmat.primitives.asymmetric import ec

from skymend_common.identity.certificates import Role, compute_fingerprint, encode_der, get_common_name, get_public_key
from skymend_common.stubs.link_pb2 import Certificate, ClientFrame, Empty, ServerFrame
from skymend_common.stubs.link_pb2_grpc import LinkServicer
from skymend_common.stubs.sums_pb2 import Membership
from skymend_common.transport.flower import check_protocol_version
from skymend_common.utils.database import get_utc_timestamp
from skymend_common.utils.errors import FleetError, SetupError
from skymend_server.state.home import ServerHome
from skymend_server.transport.authorization import abort_call, authorize_caller
from skymend_server.transport.grid import ClientStream, CloseStatus, StreamGrid

_MAX_RETAINED_FRAME_BYTES = 1 << 20


class LinkService(LinkServicer):
    def __init__(self, home: ServerHome, grid: StreamGrid) -> None:
        self._home = home
        self._grid = grid

    def Join(self, request: Membership, context: grpc.ServicerContext) -> Certificate:
        with authorize_caller(self._home, context, Role.INVITEE) as certificate:
            peer = self._home.trust_store.verify_membership(request)
            if peer.invitation_fingerprint != compute_fingerprint(certificate):
                raise FleetError(
                    "the intermediate certificate belongs to another invitation", code="invitation_certificate_mismatch"
                )
            self._home.members.redeem_invitation(peer)
            self._home.audit.record_event(peer.name, "joined", peer.fingerprint)
            return self._issue_certificate(peer.name, peer.key)

    def Renew(self, request: Empty, context: grpc.ServicerContext) -> Certificate:
        with authorize_caller(self._home, context, Role.DRONE) as certificate:
            name = get_common_name(certificate)
            self._home.audit.record_event(name, "renewed its certificate")
            return self._issue_certificate(name, get_public_key(certificate))

    def Ping(self, request: Empty, context: grpc.ServicerContext) -> Empty:
        with authorize_caller(self._home, context, Role.DRONE):
            return Empty()

    def Leave(self, request: Empty, context: grpc.ServicerContext) -> Empty:
        with authorize_caller(self._home, context, Role.DRONE) as certificate:
            name = get_common_name(certificate)
            self._home.members.end_membership(name, "left")
            close_status = CloseStatus(
                grpc.StatusCode.PERMISSION_DENIED, f"{name} has left the fleet", "member_not_active"
            )
            self._grid.disconnect_client(name, close_status)
            self._home.audit.record_event(name, "left")
            return Empty()

    def Connect(self, request_iterator: Iterator[ClientFrame], context: grpc.ServicerContext) -> Iterator[ServerFrame]:
        with authorize_caller(self._home, context, Role.DRONE) as certificate:
            name = get_common_name(certificate)
            status = next(request_iterator, ClientFrame()).status
            check_protocol_version(status.protocol_version, "the server", f"the drone {name}")
            stream = self._grid.attach_stream(name, status)
            threading.Thread(target=self._receive_frames, args=(stream, request_iterator), daemon=True).start()
            # The drone may have been revoked between authorization and `attach_stream`.
            self._home.members.check_active(name, compute_fingerprint(certificate))
        self._home.audit.record_event(name, "connected")
        self._record_contact(stream)
        yield ServerFrame(sequence_number=1, objects=self._home.settings.objects)
        for sequence_number in itertools.count(2):
            if isinstance(item := stream.outbox.get(), CloseStatus):
                self._home.audit.record_event(name, "disconnected", item.reason)
                self._record_contact(stream)
                abort_call(context, item.code, item.reason, item.error_code)
            else:
                self._grid.sent_bytes[name] += (byte_count := item.ByteSize())
                if byte_count > _MAX_RETAINED_FRAME_BYTES:  # gRPC holds a stream's last frame until the next one.
                    stream.outbox.put(ServerFrame())
                item.sequence_number = sequence_number
                yield item

    def _receive_frames(self, stream: ClientStream, frames: Iterator[ClientFrame]) -> None:
        close_status = CloseStatus(grpc.StatusCode.UNAVAILABLE, "its connection closed")
        try:
            expected_numbers = itertools.count(2)
            for frame in frames:
                self._handle_frame(stream, frame, next(expected_numbers))
                del frame  # Otherwise each idle stream would hold its last upload.
        except FleetError as error:
            close_status = CloseStatus(grpc.StatusCode.INVALID_ARGUMENT, str(error), error.code)
        except grpc.RpcError:
            pass
        finally:
            self._grid.detach_stream(stream, close_status)

    def _handle_frame(self, stream: ClientStream, frame: ClientFrame, expected_number: int) -> None:
        if frame.sequence_number != expected_number:
            raise FleetError(
                f"expected sequence number {expected_number}, got {frame.sequence_number}: it is a replay",
                code="stream_sequence_mismatch",
            )
        stream.last_contact = get_utc_timestamp()
        if frame.HasField("message"):
            self._grid.received_bytes[stream.name] += len(content := frame.message)
            self._grid.receive_reply(stream, content)
            return
        if frame.HasField("status"):
            stream.status = frame.status
        self._record_contact(stream)  # Also on a heartbeat, so that the record survives a crash of the server.

    def _record_contact(self, stream: ClientStream) -> None:
        with suppress(SetupError):  # A full disk must not end the stream. The audit log and training report it.
            self._home.members.record_contact(stream.name, stream.last_contact, stream.status.model_version)

    def _issue_certificate(self, name: str, key: ec.EllipticCurvePublicKey) -> Certificate:
        lifetime = timedelta(days=self._home.settings.certificate_days)
        return Certificate(der=encode_der(self._home.link_authority.issue_certificate(key, name, Role.DRONE, lifetime)))
