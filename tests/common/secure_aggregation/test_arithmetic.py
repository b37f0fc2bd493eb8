import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from skymend_common.secure_aggregation import counts, fixed_point, protocol, shamir
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE
from skymend_common.utils.errors import FleetError
from tests.support.errors import raises_error


@given(arrays(float, st.tuples(st.integers(3, 9), st.integers(0, 20)), elements=st.floats(-1e6, 1e6)))
def test_fixed_point_sum_matches_float_sum(values):
    words = sum(fixed_point.encode_values(row, len(values)) for row in values)
    decoded = fixed_point.decode_sum(words, len(values))
    np.testing.assert_allclose(decoded, values.sum(axis=0), atol=len(values) * 2**-24)


@pytest.mark.parametrize("client_count", [3, 4, 7, 250])
@pytest.mark.parametrize("sign", [1, -1])
def test_fixed_point_bound_prevents_overflow(client_count, sign):
    bound = fixed_point.get_value_bound(client_count)
    words = fixed_point.encode_values(np.array([sign * np.nextafter(bound, 0)]), client_count) * np.uint64(client_count)
    assert fixed_point.decode_sum(words, client_count)[0] == pytest.approx(sign * bound * client_count)
    with raises_error("aggregation_value_out_of_range", error_type=FleetError):
        fixed_point.encode_values(np.array([0, sign * bound]), client_count)


def test_checksum_detects_duplicate_client():
    words = fixed_point.encode_values(np.zeros(5), 4)
    with raises_error("aggregation_checksum_mismatch", error_type=FleetError):
        fixed_point.decode_sum(words * np.uint64(5), 4)


@given(st.binary(min_size=32, max_size=32), st.integers(3, 30), st.randoms())
def test_shamir_needs_exactly_threshold_shares(secret, holder_count, rng):
    threshold = protocol.get_threshold(holder_count)
    shares = rng.sample(list(enumerate(shamir.split_secret(secret, threshold, holder_count))), threshold)
    assert shamir.reconstruct_secret(dict(shares)) == secret
    assert shamir.reconstruct_secret(dict(shares[1:])) != secret


@given(st.integers(1, 20), st.integers(3, 9), st.randoms())
def test_summed_shares_reconstruct_total_counts(counter_count, client_count, rng):
    client_counts = [
        [rng.choice([0, 9, counts.MAX_CLIENT_COUNT]) for _ in range(counter_count)] for _ in range(client_count)
    ]
    threshold = protocol.get_threshold(client_count)
    shares_by_client = [
        [shamir.split_secret(secret, threshold, client_count) for secret in counts.encode_counts(local_counts)]
        for local_counts in client_counts
    ]
    summed_shares = {
        holder: counts.add_shares(b"".join(shares[holder] for shares in secrets) for secrets in shares_by_client)
        for holder in rng.sample(range(client_count), threshold)
    }
    assert counts.reconstruct_totals(summed_shares, counter_count) == np.sum(client_counts, axis=0).tolist()


def test_count_limit_prevents_carry():
    assert MAX_COHORT_SIZE * counts.MAX_CLIENT_COUNT < 2**32
    for count in (-1, counts.MAX_CLIENT_COUNT + 1):
        with raises_error("aggregation_count_out_of_range", error_type=FleetError):
            counts.encode_counts([count])


def test_threshold_exceeds_two_thirds():
    assert [protocol.get_threshold(count) for count in (3, 4, 5, 6, 16, 100)] == [3, 3, 4, 5, 11, 67]


def test_mask_is_one_chacha20_keystream():
    words = np.zeros(20_000, fixed_point.WORD_DTYPE)
    protocol.apply_mask(words, bytes(32), add=True)
    assert words.tobytes()[:8].hex() == "76b8e0ada0f13d90"  # The published test vector for the all-zero key.
    assert len(np.unique(words)) == len(words)
