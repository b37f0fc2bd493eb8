"""Secret-shared counts, whose totals the clients reconstruct so that none trusts the server to enforce a minimum.

Shamir sharing is linear: a holder's sum of all clients' shares is a share of the total (Ben-Or et al. 1988).
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from skymend_common.secure_aggregation import shamir
from skymend_common.utils.errors import FleetError

MAX_CLIENT_COUNT = 2**24 - 1
"""The limit on one client's count. A cohort's total then fits in 32 bits, and never carries into the next counter."""
_COUNTER_DTYPE = np.dtype(">u4")
_COUNTERS_PER_SECRET = shamir.SECRET_BYTES // _COUNTER_DTYPE.itemsize


def get_secret_count(counter_count: int) -> int:
    return -(-counter_count // _COUNTERS_PER_SECRET)


def encode_counts(counts: Sequence[int]) -> list[bytes]:
    """Pack `counts` into Shamir secrets."""
    if not all(0 <= count <= MAX_CLIENT_COUNT for count in counts):
        # The message is sent to the server, so it must not include the value.
        raise FleetError(f"an image count must be from 0 to {MAX_CLIENT_COUNT}", code="aggregation_count_out_of_range")
    counters = np.zeros(get_secret_count(len(counts)) * _COUNTERS_PER_SECRET, _COUNTER_DTYPE)
    counters[: len(counts)] = counts
    return [row.tobytes() for row in counters.reshape(-1, _COUNTERS_PER_SECRET)]


def add_shares(shares_by_client: Iterable[bytes]) -> bytes:
    """Return one holder's shares of the totals, given its concatenated shares of each client's counts."""
    return b"".join(map(shamir.sum_shares, zip(*map(shamir.unpack_shares, shares_by_client), strict=True)))


def reconstruct_totals(shares: Mapping[int, bytes], counter_count: int) -> list[int]:
    """Return `counter_count` totals. `shares` maps a threshold of holder indices to their `add_shares` results."""
    return np.frombuffer(b"".join(shamir.reconstruct_secrets(shares)), _COUNTER_DTYPE)[:counter_count].tolist()
