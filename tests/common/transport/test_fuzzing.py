"""Each wire decoder, given mutations of a valid input, returns a result or raises a one-line `SkymendError`.

SKYMEND_FUZZ_ROUNDS sets the number of mutations.
"""

import io
import os
import random
from contextlib import suppress

import numpy as np
import pytest

from skymend_common.identity.certificates import MAX_LIFETIME, Identity, Role, encode_der
from skymend_common.identity.invitation import encode_invitation, parse_invitation
from skymend_common.identity.membership import TrustStore, parse_roster
from skymend_common.secure_aggregation import fixed_point
from skymend_common.stubs.link_pb2 import Invitation
from skymend_common.stubs.sums_pb2 import KeysRequest, Membership, RunConfig, SealingConfig
from skymend_common.training.exchange import Request
from skymend_common.transport import flower, queries
from skymend_common.utils.errors import FleetError, SkymendError
from tests.support.errors import raises_error

QUERY, BLOBS = queries.encode_query(Request("step", {"k": [1, "a"]}, {"x": np.ones((2, 3))}), RunConfig(run_id="r"))
[(DIGEST, BLOB)] = BLOBS.items()
AUTHORITY = Identity.create_authority("enrolment")
INTERMEDIATE = AUTHORITY.issue_identity("a", Role.INTERMEDIATE, MAX_LIFETIME)
MEMBERSHIP = Membership(
    intermediate_certificate=encode_der(INTERMEDIATE.certificate),
    certificate=encode_der(INTERMEDIATE.issue_identity("a", Role.DRONE, MAX_LIFETIME).certificate),
)
SPLICES = [b"", b"\0", b"\xff" * 9, b"-1", b"9" * 30, b"[" * 2000, b"(", b"'O'", b"null", b"1e999", b"0,"]


def generate_mutations(valid_input):
    rng = random.Random(0)
    for _ in range(int(os.environ.get("SKYMEND_FUZZ_ROUNDS", 300))):
        content = bytearray(valid_input)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(content) + 1)
            splice = rng.choice([*SPLICES, *[rng.randbytes(1)] * 9])
            content[offset : offset + rng.choice([0, 1, 1, 1, 4, 999])] = splice
        yield bytes(content)


def make_message_bytes():
    flower.initialize_runtime()
    return flower.message_to_bytes(flower.Message(flower.pack_body(KeysRequest(labels=["a"])), 1, "train.keys"))


def decode_membership(content):
    membership = flower.unpack_body(flower.Message(flower.pack_body(content), 1, "query.introduce"), Membership)
    return TrustStore(encode_der(AUTHORITY.certificate)).verify_membership(membership)


def decode_layout(content):
    for shapes in queries.parse_layout(content.decode(errors="replace")).values():
        queries.unflatten_segment(np.zeros(queries.get_segment_sizes({"": shapes})[0]), shapes)


DECODERS = {
    "message": (
        make_message_bytes(),
        lambda content: flower.unpack_body(flower.message_from_bytes(content), KeysRequest),
    ),
    "query": (QUERY.SerializeToString(), lambda content: queries.parse_settings(queries.parse_query(content))),
    "sealing": (SealingConfig(objects=["roof"], recipe_json="{}").SerializeToString(), queries.parse_sealing_config),
    "array": (BLOB, lambda content: queries.decode_query(QUERY, {DIGEST: content})),
    "layout": (b'{"roof": {"sum": [2, 3], "none": [0, 5], "loss": []}}', decode_layout),
    "membership": (MEMBERSHIP.SerializeToString(), decode_membership),
    "invitation": (
        encode_invitation(Invitation(private_key=bytes(range(99)))).encode(),
        lambda content: parse_invitation(content.decode(errors="replace")),
    ),
    "roster": (b"0f" * 16 + b", " + b"e1" * 16, lambda content: parse_roster(content.decode(errors="replace"))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DECODERS)
def test_decoder_handles_mutated_input(name):
    valid_input, decode = DECODERS[name]
    decode(valid_input)
    messages = []
    for content in generate_mutations(valid_input):
        try:
            decode(content)
        except SkymendError as error:
            messages.append(str(error))
    assert messages
    assert not any("\n" in message for message in messages)


def test_decode_sum_never_returns_corrupt_values():
    valid_input = fixed_point.encode_values(np.arange(9.0), 1).tobytes()
    for content in generate_mutations(valid_input):
        if len(content) == len(valid_input):
            with suppress(FleetError):
                assert list(fixed_point.decode_sum(np.frombuffer(content, fixed_point.WORD_DTYPE), 1)) == list(range(9))


def test_decode_query_rejects_oversized_array_header():
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with raises_error("query_array_malformed", error_type=FleetError):
        queries.decode_query(QUERY, {DIGEST: buffer.getvalue()})


def test_parse_layout_enforces_limits():
    blocks = ", ".join(f'"{index}": {{}}' for index in range(queries.MAX_RESPONSE_BLOCKS + 1))
    with raises_error("response_too_many_blocks", error_type=FleetError):
        queries.parse_layout(f"{{{blocks}}}")
    with raises_error("response_too_many_values", error_type=FleetError):
        queries.parse_layout('{"a": {"x": [0, 99999999, 99999999]}}')
