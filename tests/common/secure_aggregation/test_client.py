"""The protocol in memory, with a mock server that misreports dropouts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skymend_common.identity.certificates import MAX_LIFETIME, Identity, Role, encode_der
from skymend_common.identity.membership import TrustStore
from skymend_common.secure_aggregation import release
from skymend_common.secure_aggregation.aggregator import Aggregator, parse_words, relay_shares
from skymend_common.secure_aggregation.client import AggregationClient
from skymend_common.stubs.sums_pb2 import ClientState, Membership, Roster, Unmasking
from skymend_common.utils.errors import FleetError
from tests.support.errors import raises_error

AUTHORITY = Identity.create_authority("enrolment")
TRUST_STORE = TrustStore(encode_der(AUTHORITY.certificate))


def make_client(name):
    intermediate = AUTHORITY.issue_identity(name, Role.INTERMEDIATE, MAX_LIFETIME)
    identity = intermediate.issue_identity(name, Role.DRONE, MAX_LIFETIME)
    membership = Membership(
        intermediate_certificate=encode_der(intermediate.certificate), certificate=encode_der(identity.certificate)
    )
    return AggregationClient(identity, membership, TRUST_STORE, ClientState())


def start_clients(names):
    clients = {name: make_client(name) for name in names}
    return clients, Roster(public_keys=[client.advertise_keys(b"id") for client in clients.values()])


def select_shares(share_maps, senders, recipient):
    return relay_shares({name: share_maps[name] for name in senders}, recipient)


def mask_inputs(clients, names):
    """Client "a" has the segments [1] and [1, 1], "b" has [2] and [2, 2], and so on. Each has the counters 1 and 10."""
    uploads = {
        name: clients[name].mask_input([np.full(size, ord(name) - 96.0) for size in (1, 2)], [1, 10], b"layout")
        for name in names
    }
    words = sum(parse_words(content, [1, 2]) for content, _ in uploads.values())
    return words, {name: shares for name, (_, shares) in uploads.items()}


def seal_through_upload(names, dropouts=""):
    clients, roster = start_clients(names)
    shares = {name: client.share_masking_key(roster, [7]) for name, client in clients.items()}
    sums = {name: client.sum_admission_counts(relay_shares(shares, name)) for name, client in clients.items()}
    for name, client in clients.items():
        assert client.reconstruct_counts(relay_shares(sums, name)) == [7 * len(names)]
    return clients, roster, *mask_inputs(clients, sorted(set(names) - set(dropouts)))


@settings(max_examples=10)
@given(st.permutations("abcdefg"), st.integers(0, 2))
def test_sealing_is_exact_with_dropouts(order, early_dropout_count):
    dropouts = order[:early_dropout_count]
    survivors = order[early_dropout_count:]
    clients, roster, words, shares = seal_through_upload("abcdefg", dropouts)
    aggregator = Aggregator(roster, TRUST_STORE, [1, 2], survivors, dropouts)
    sums = {name: clients[name].confirm_survivors(relay_shares(shares, name)) for name in order[2:]}
    unmaskings = {}
    for name in order[2:]:
        assert clients[name].reconstruct_counts(relay_shares(sums, name)) == [len(survivors), 10 * len(survivors)]
        unmaskings[name] = Unmasking(released_blocks=[1], shares=clients[name].reveal_shares([1]))
        aggregator.check_unmasking(unmaskings[name])
    totals = {index: list(total) for index, total in aggregator.unmask_segments(words, unmaskings).items()}
    assert totals == {1: [sum(ord(name) - 96 for name in survivors)] * 2}


def test_client_rejects_inconsistent_survivor_lists():
    clients, _, _, shares = seal_through_upload("abcde")
    survivor_lists = {"a": "abcde", "b": "abcde", "c": "abcd", "d": "abcd", "e": "abcde"}
    sums = {
        name: clients[name].confirm_survivors(select_shares(shares, names, name))
        for name, names in survivor_lists.items()
    }
    for name, senders, code in (
        ("a", "abcd", "aggregation_shares_altered"),
        ("b", "abe", "aggregation_too_few_confirmations"),
    ):
        with raises_error(code, error_type=FleetError):
            clients[name].reconstruct_counts(select_shares(sums, senders, name))
        with raises_error("aggregation_out_of_order", error_type=FleetError):
            clients[name].reveal_shares([0])


def test_client_rejects_too_few_survivors_without_retry():
    clients, _, _, shares = seal_through_upload("abcde")
    with raises_error("aggregation_too_few_survivors", "3 drones", error_type=FleetError):
        clients["a"].confirm_survivors(select_shares(shares, "abc", "a"))
    with raises_error("aggregation_out_of_order", error_type=FleetError):
        clients["a"].confirm_survivors(select_shares(shares, "abcd", "a"))


def test_client_rejects_part_of_sealed_batch():
    clients, roster = start_clients("abcde")
    with raises_error("aggregation_roster_mismatch", "whole batch", error_type=FleetError):
        clients["e"].accept_batch(Roster(public_keys=roster.public_keys[1:]), "abcde")
    for name in "abcd":
        clients[name].accept_batch(roster, "abcde")
    _, shares = mask_inputs(clients, "abcd")
    with raises_error("aggregation_survivors_mismatch", "whole batch", error_type=FleetError):
        clients["a"].confirm_survivors(relay_shares(shares, "a"))


def test_client_rejects_keys_of_another_aggregation():
    clients, roster = start_clients("abc")
    roster.public_keys[2].CopyFrom(clients["c"].advertise_keys(b"old"))
    with raises_error("aggregation_keys_signature", "keys of c", error_type=FleetError):
        clients["a"].share_masking_key(roster, [])


@pytest.mark.parametrize(
    ("new_counts", "consenting_count", "legacy_counts", "legacy_releases", "expected"),
    [
        ([4, 3, 3], 0, [0, 0, 0], [(0, False)] * 3, [True, True]),
        ([3, 3, 3], 3, [0, 0, 0], [(0, False)] * 3, [False, False]),
        ([50, 50, 0], 1, [0, 0, 0], [(0, False)] * 3, [False, False]),
        ([50, 50, 0], 2, [0, 0, 0], [(0, False)] * 3, [True, True]),
        ([1, 0, 0], 0, [9, 9, 9], [(3, True)] * 3, [False, True]),
        ([0, 0, 0], 0, [9, 9, 9], [(4, True)] * 3, [False, False]),  # A drone of the legacy run is absent.
        ([0, 0, 0], 0, [9, 9, 8], [(3, True), (3, True), (3, False)], [False, False]),  # An image was deleted.
        ([4, 3, 3], 0, [9, 9, 8], [(3, True), (3, True), (3, False)], [True, True]),
    ],
)
def test_admit_groups(new_counts, consenting_count, legacy_counts, legacy_releases, expected):
    counters = [
        release.encode_admission(sizes, release.LegacyRelease(*legacy), release.Consent(index < consenting_count))
        for index, (*sizes, legacy) in enumerate(zip(new_counts, legacy_counts, legacy_releases, strict=True))
    ]
    assert release.admit_groups(np.sum(counters, axis=0).tolist()) == expected


@pytest.mark.parametrize(
    ("consents", "min_sample_count", "expected"),
    [
        ([(True, True), (True, False)], 10, True),
        ([(True, True), (False, True)], 10, False),
        ([(True, True)], 64, False),
    ],
)
def test_consent_to_scenes_waives_minimum_except_for_matrices(consents, min_sample_count, expected):
    supports = [release.Support.from_sample_count(1, min_sample_count, release.Consent(*value)) for value in consents]
    assert release.Support(*np.sum(supports, axis=0)).is_releasable(min_sample_count) == expected
