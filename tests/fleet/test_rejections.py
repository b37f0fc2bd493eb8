"""What each end rejects, the reason that it gives, and that the other drones' aggregation is unaffected.

A reason that crosses the connection is sent as text without its code, so those assertions match the text.
"""

import shutil
from dataclasses import replace
from datetime import timedelta
from functools import partial

import grpc
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from skymend_client.drone.enrolment import (
    connect_to_server,
    join_fleet,
    leave_fleet,
    ping_server,
    renew_certificate_if_due,
)
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.state.home import DroneHome
from skymend_common.identity.certificates import Identity, Role, compute_fingerprint, encode_der, encode_pem
from skymend_common.secure_aggregation.protocol import SEALING_GROUP_PREFIX
from skymend_common.stubs import operator_pb2, operator_pb2_grpc
from skymend_common.stubs.link_pb2 import ClientFrame, ClientStatus, Empty
from skymend_common.stubs.link_pb2_grpc import LinkStub
from skymend_common.stubs.sums_pb2 import Empty as SumsEmpty
from skymend_common.stubs.sums_pb2 import (
    KeysRequest,
    Membership,
    Outcome,
    Roster,
    RunConfig,
    ShareMap,
    Upload,
    UploadRequest,
    Vote,
)
from skymend_common.training.exchange import PartialSum, Request
from skymend_common.transport.channel import MAX_CLIENT_MESSAGE_BYTES, open_channel
from skymend_common.transport.flower import PROTOCOL_VERSION, Error, Message, message_to_bytes, pack_body, unpack_body
from skymend_common.transport.queries import encode_query
from skymend_common.utils.errors import FleetError
from skymend_server.operator.client import Operator
from skymend_server.rounds import aggregation
from skymend_server.rounds.aggregation import AggregationJob
from skymend_server.rounds.status import WaitingError
from tests.support.errors import raises_error
from tests.support.fleet_checks import assert_exact_sum, wait_until
from tests.support.stub_dataset import StubClient
from tests.support.stub_fleet import skip_sealing

FIRST_FRAME = ClientFrame(sequence_number=1, status=ClientStatus(protocol_version=PROTOCOL_VERSION, state="paused"))


def restrict_to_phase(phase, fault):
    def apply_fault(message, handler):
        return fault(message, handler) if message.metadata.message_type == f"train.{phase}" else handler(message)

    return apply_fault


def mutate_request(body_type, mutate):
    """Return a fault that calls `mutate` on the request's body, as a malicious server would."""

    def apply_fault(message, handler):
        mutate(body := unpack_body(message, body_type))
        message.content = pack_body(body)
        return handler(message)

    return apply_fault


def reply_with(body):
    return lambda message, handler: Message(pack_body(body), reply_to=message)


def replay_request(message, handler):
    handler(message)
    return handler(message)


def change_protocol_version(message, handler):
    message.content["skymend"]["protocol"] = PROTOCOL_VERSION + 1
    return handler(message)


def corrupt_reply(message, handler):
    reply = handler(message)
    reply.content["skymend"]["body"] = b"\xff" * 50
    return reply


def shrink_roster(roster):
    del roster.public_keys[2:4]


def replace_masking_key(roster):
    roster.public_keys[2].masking_key = X25519PrivateKey.generate().public_key().public_bytes_raw()


def reverse_ciphertext(share_map):
    share_map.shares["d002"] = share_map.shares["d002"][::-1]


def assert_drone_reported(fleet, reason):
    assert any(
        reason in event["detail"] for event in fleet.home.audit.list_latest_events(30) if event["actor"] == "d000"
    )


@pytest.mark.parametrize(
    ("phase", "fault", "reason"),
    [
        ("offer", change_protocol_version, f"protocol version {PROTOCOL_VERSION}, got {PROTOCOL_VERSION + 1}"),
        ("shares", mutate_request(Roster, shrink_roster), "does not match this drone's offer"),
        ("shares", mutate_request(Roster, replace_masking_key), "the public keys of d002 are not signed"),
        ("shares", corrupt_reply, "malformed"),
        ("admit", mutate_request(ShareMap, reverse_ciphertext), "the shares from d002 were altered"),
        ("upload", reply_with(Upload(layout_json="{}")), "its shares are malformed"),
    ],
)
def test_invalid_sealing_message_excludes_only_its_drone(make_fleet, phase, fault, reason):
    fleet = make_fleet(faults={0: restrict_to_phase(phase, fault)})
    assert_exact_sum(fleet.seal_batch(), fleet.names[1:])
    assert_drone_reported(fleet, reason)


@pytest.mark.parametrize(
    ("phase", "fault", "reason"),
    [
        ("keys", replay_request, "it is a replay"),
        ("upload", mutate_request(UploadRequest, lambda request: request.roster.public_keys.pop()), "whole batch"),
        ("upload", reply_with(Upload(words=bytes(80_000), layout_json="{}")), "bytes, got 80000"),
        ("upload", reply_with(Upload(layout_json='{"a":{"x":[99999999]}}')), "limit"),
    ],
)
def test_invalid_round_message_unmasks_nothing(make_fleet, monkeypatch, phase, fault, reason):
    monkeypatch.setattr(aggregation, "_MIN_ATTEMPT_COUNT", 1)
    fleet = make_fleet(faults={0: partial(skip_sealing, restrict_to_phase(phase, fault))})
    with raises_error("batch_not_whole", "batch 1", error_type=WaitingError):
        fleet.aggregate_vectors(100)
    assert_drone_reported(fleet, reason)
    assert ("unmask", "stub") not in {(row["kind"], row["step"]) for row in fleet.drones["d001"].ledger.list_messages()}


def test_drones_reject_other_drones_split_or_labels_for_batch(make_fleet):
    fleet = make_fleet()
    fleet.seal_batch()
    batch = fleet.home.batches.get_batch(1)
    for altered_batch, settings, reason in [
        (replace(batch, drones=batch.drones[1:]), {}, "the roster is not the whole batch"),
        (batch, {"held_out": 0.01}, "another value would expose a few images"),
        (replace(batch, sample_counts={"road": 10}), {}, "admitted labels"),
        (replace(batch, key="0" * 64), {}, "no record of sealing this batch"),
    ]:
        fleet.cohort.exclusion_reasons = {}
        query, _ = encode_query(Request("stub", {"size": 100, **settings}), RunConfig())
        with raises_error("batch_not_whole", reason, error_type=WaitingError):
            fleet.runner.run_job(AggregationJob(altered_batch, query))


def test_drone_frees_uploaded_images_only_on_enough_votes(make_fleet):
    def drop_votes(outcome):
        del outcome.votes[1:]

    fleet = make_fleet(faults={0: restrict_to_phase("settle", mutate_request(Outcome, drop_votes))})
    fleet.seal_batch()
    assert_drone_reported(fleet, "needs 3 votes, got 1")
    assert [batch.drones for batch in fleet.drones["d000"].ledger.batches.list_batches()] == [None]

    # Neither that drone, which has revealed its shares, nor those that know the outcome vote to abort afterwards.
    votes = {}
    group_id = SEALING_GROUP_PREFIX + fleet.home.batches.get_batch(1).key
    nodes = fleet.cohort.get_ready_nodes(include_excluded=True)
    fleet.cohort.call_clients("train.abort", nodes, SumsEmpty(), Vote, votes.__setitem__, group_id)
    assert votes == dict.fromkeys(fleet.names, Vote())


@pytest.mark.parametrize("value", [np.nan, np.inf, 2e11])
def test_drone_rejects_value_out_of_range(make_fleet, monkeypatch, value):
    handle_request = StubClient.handle_request

    def compute_invalid_response(client, request):
        invalid_blocks = {"all": PartialSum(10, {"x": np.full(100, value)})} if client.name == "d000" else {}
        return handle_request(client, request) | invalid_blocks

    monkeypatch.setattr(StubClient, "handle_request", compute_invalid_response)
    fleet = make_fleet()
    assert_exact_sum(fleet.seal_batch(), fleet.names[1:])
    assert "not finite, or too large" in fleet.cohort.exclusion_reasons["d000"]


def test_drone_does_not_send_internal_error_message(make_fleet, monkeypatch):
    def raise_error(client, request):
        raise ValueError("/images/12 Acacia Avenue.jpg")

    monkeypatch.setattr(StubClient, "handle_request", raise_error)
    with raises_error("batch_too_few_drones", "see its log", error_type=WaitingError) as raised:
        make_fleet().seal_batch()
    assert "Acacia" not in str(raised.value)


def test_corrupt_masked_input_discards_sum(make_fleet):
    def flip_bit(message, handler):
        upload = unpack_body(handler(message), Upload)
        upload.words = bytes([upload.words[0] ^ 1]) + upload.words[1:]
        return Message(pack_body(upload), reply_to=message)

    fleet = make_fleet(faults={0: restrict_to_phase("upload", flip_bit)})
    assert fleet.seal_batch().blocks == {}
    with raises_error("aggregation_checksum_mismatch", error_type=FleetError):
        fleet.aggregate_vectors(100)


def test_server_rejects_cohort_of_two(make_fleet):
    with raises_error("cohort_too_few_members", "3 drones", "has 2", "enrol 1 more", error_type=WaitingError):
        make_fleet(2).seal_batch()


def test_drone_enforces_owner_min_cohort_and_roster(make_fleet):
    fleet = make_fleet(5)
    fleet.drones["d000"].update_settings(smallest_cohort=6)
    roster = [compute_fingerprint(fleet.drones[name].identity.certificate) for name in ("d002", "d003")]
    fleet.drones["d001"].update_settings(roster=roster)
    assert_exact_sum(fleet.seal_batch(), fleet.names[2:])
    assert "d004 is not on this drone's pinned roster" in fleet.cohort.exclusion_reasons["d001"]
    with raises_error("batch_too_few_drones", "the owners of d000 require more drones", error_type=WaitingError):
        fleet.seal_batch()


def test_drone_rejects_unpinned_backbone(make_fleet):
    with raises_error("backbone_not_pinned", "f" * 64, error_type=FleetError):
        LocalDataset(make_fleet(1, start=False).drones["d000"]).find_missing_blobs("f" * 64, {})


def test_link_authority_cannot_forge_membership(make_fleet):
    fleet = make_fleet(1, start=False)
    drone = fleet.drones["d000"]
    intermediate = fleet.home.link_authority.issue_identity("forged", Role.INTERMEDIATE, timedelta(1))
    identity = intermediate.issue_identity("forged", Role.DRONE, timedelta(1))
    membership = Membership(
        intermediate_certificate=encode_der(intermediate.certificate), certificate=encode_der(identity.certificate)
    )
    with raises_error("membership_invalid_chain", error_type=FleetError):
        drone.get_trust_store(drone.settings).verify_membership(membership)
    enrolment_key = Identity.load(fleet.enrolment_key_path).serialize_key()
    assert not any(enrolment_key in path.read_bytes() for path in fleet.home.directory.rglob("*") if path.is_file())


def test_invitation_is_single_use_and_expires(make_fleet, tmp_path):
    fleet = make_fleet(0)
    invitation = fleet.create_invitation("new")
    join_fleet(DroneHome(tmp_path / "first"), invitation)
    with raises_error("invitation_not_redeemable", "already used", error_type=FleetError):
        join_fleet(DroneHome(tmp_path / "second"), invitation)
    with raises_error("certificate_expired", "the invitation", error_type=FleetError):
        join_fleet(DroneHome(tmp_path / "third"), fleet.create_invitation("late", hours=1e-9))


def test_join_can_be_retried_after_lost_reply(make_fleet, tmp_path):
    invitation = make_fleet(0).create_invitation("new")
    drone = DroneHome(tmp_path / "drone")
    join_fleet(drone, invitation)
    drone.settings_file.unlink()
    assert join_fleet(DroneHome(drone.directory), invitation).name == "new"


def test_revoke_disconnects_drone_permanently(make_fleet):
    fleet = make_fleet()
    ping_server(fleet.drones["d000"])
    assert Operator(fleet.home.directory).revoke("d000") == 3
    with raises_error("member_not_active", "revoked", error_type=FleetError):
        ping_server(fleet.drones["d000"])
    wait_until(lambda: "ask the operator for a new invitation" in fleet.running[0].last_error)
    assert_exact_sum(fleet.aggregate_vectors(100), fleet.names[1:])


def test_leave_deletes_key_and_invalidates_copies(make_fleet, tmp_path):
    drone = make_fleet(1, start=False).drones["d000"]
    copy = DroneHome(shutil.copytree(drone.directory, tmp_path / "copy"))
    leave_fleet(drone)
    assert not drone.identity_file.exists()
    with raises_error("member_not_active", "has left", error_type=FleetError), connect_to_server(copy) as stub:
        stub.Renew(Empty())


def test_tls_rejects_missing_expired_or_foreign_certificate(make_fleet):
    fleet = make_fleet()
    address = fleet.home.get_local_address()
    authority = fleet.home.link_authority
    drone = fleet.drones["d000"]
    expired = authority.issue_certificate(drone.identity.key.public_key(), "d000", Role.DRONE, timedelta(hours=-1))
    foreign = Identity.create_authority("link").issue_identity("d000", Role.DRONE, timedelta(1))
    options = [("grpc.ssl_target_name_override", "skymend-server"), ("grpc.enable_http_proxy", 0)]
    for channel in (
        grpc.insecure_channel(address, options),
        grpc.secure_channel(address, grpc.ssl_channel_credentials(encode_pem(authority.certificate)), options),
        open_channel(address, authority.certificate, Identity(drone.identity.key, expired)),
        open_channel(address, authority.certificate, foreign),
    ):
        with channel, pytest.raises(grpc.RpcError) as raised:
            LinkStub(channel).Renew(Empty(), timeout=30)
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    assert_exact_sum(fleet.aggregate_vectors(100), fleet.names)
    drone.save_certificate("link", encode_der(expired))
    with raises_error("certificate_expired", "this drone's certificate", error_type=FleetError):
        renew_certificate_if_due(drone)


def test_drone_rejects_server_of_another_fleet(make_fleet):
    drone = make_fleet(1, start=False).drones["d000"]
    drone.update_settings(address=make_fleet(0, directory_name="other").home.get_local_address())
    with raises_error("server_tls_handshake_failed", error_type=FleetError), connect_to_server(drone) as stub:
        stub.Renew(Empty())


def test_certificate_is_renewed_at_half_lifetime(make_fleet):
    fleet = make_fleet(1, start=False)
    drone = fleet.drones["d000"]
    public_key = drone.identity.key.public_key()
    expiring = fleet.home.link_authority.issue_certificate(public_key, "d000", Role.DRONE, timedelta(hours=1))
    drone.save_certificate("link", encode_der(expiring))
    fleet.start_thread("d000")
    fleet.wait_for_all_drones()
    assert drone.load_certificate("link").not_valid_after_utc - expiring.not_valid_after_utc > timedelta(360)


def test_operator_service_rejects_drone_certificate(make_fleet):
    fleet = make_fleet(1, start=False)
    drone = fleet.drones["d000"]
    identity = Identity(drone.identity.key, drone.load_certificate("link"))
    with open_channel(fleet.home.get_local_address(), drone.load_certificate("link-authority"), identity) as channel:
        with pytest.raises(grpc.RpcError, match="operator role"):
            operator_pb2_grpc.OperatorStub(channel).Revoke(operator_pb2.RevokeRequest(name="d000"))
        assert fleet.home.members.get_active_fingerprints().keys() == {"d000"}


def make_unsolicited_reply():
    return message_to_bytes(Message(Error(1), reply_to=Message(pack_body(KeysRequest()), 1, "train.keys")))


@pytest.mark.parametrize(
    ("make_frames", "code", "reason"),
    [
        (
            lambda: [ClientFrame(sequence_number=1, status=ClientStatus(protocol_version=9))],
            "protocol_version_mismatch",
            "got 9",
        ),
        (lambda: [FIRST_FRAME, FIRST_FRAME], "stream_sequence_mismatch", "it is a replay"),
        (
            lambda: [FIRST_FRAME, ClientFrame(sequence_number=2, message=make_unsolicited_reply())],
            "stream_unexpected_reply",
            "no pending request",
        ),
        (lambda: [FIRST_FRAME, ClientFrame(sequence_number=2, message=b"\xff" * 9)], "message_malformed", "malformed"),
        (
            lambda: [FIRST_FRAME, ClientFrame(sequence_number=2, message=bytes(MAX_CLIENT_MESSAGE_BYTES))],
            "server_request_rejected",
            "larger than max",
        ),
    ],
)
def test_invalid_frame_closes_only_its_stream(make_fleet, make_frames, code, reason):
    fleet = make_fleet(start=False, settle_s=0)
    for name in fleet.names[1:]:
        fleet.start_thread(name)
    drone = fleet.drones["d000"]
    with raises_error(code, reason, error_type=FleetError), connect_to_server(drone) as stub:
        list(stub.Connect(iter(make_frames())))
    assert_exact_sum(fleet.aggregate_vectors(100, quorum_timeout_s=60), fleet.names[1:])
