"""Shamir's secret sharing (1979) of 32-byte secrets, over a prime field.

PyCryptodome's implementation takes 0.16 s to split and combine 16 bytes among 100 holders, which would be about a
minute per aggregation.
"""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from skymend_common.utils.errors import FleetError

SECRET_BYTES = 32
SHARE_BYTES = 33
PRIME = 2**256 + 297


def split_secret(secret: bytes, threshold: int, holder_count: int) -> list[bytes]:
    """Return `holder_count` shares, of which any `threshold` reconstruct `secret`.

    Holder i gets the value at x = i + 1 of a random polynomial whose constant term is `secret`.
    """
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for x in range(1, holder_count + 1):
        y = 0
        for coefficient in coefficients:
            y = y * x + coefficient
        shares.append((y % PRIME).to_bytes(SHARE_BYTES))
    return shares


def reconstruct_secret(shares: Mapping[int, bytes]) -> bytes:
    """Interpolate the secret from at least a threshold of `shares`, by holder index."""
    weights = _compute_lagrange_weights(tuple(shares))
    secret = sum(weight * int.from_bytes(share) for weight, share in zip(weights, shares.values(), strict=True)) % PRIME
    if secret.bit_length() > 8 * SECRET_BYTES:
        raise FleetError("a sum was discarded: its shares are inconsistent", code="aggregation_shares_inconsistent")
    return secret.to_bytes(SECRET_BYTES)


def reconstruct_secrets(shares: Mapping[int, bytes]) -> list[bytes]:
    """Reconstruct several secrets, where each value of `shares` concatenates one holder's shares of them."""
    rows = zip(*map(unpack_shares, shares.values()), strict=True)
    return [reconstruct_secret(dict(zip(shares, row, strict=True))) for row in rows]


def sum_shares(shares: Iterable[bytes]) -> bytes:
    """Return one holder's share of the sum of the secrets, given its `shares` of each."""
    return (sum(map(int.from_bytes, shares)) % PRIME).to_bytes(SHARE_BYTES)


def unpack_shares(packed_shares: bytes) -> list[bytes]:
    return [packed_shares[start : start + SHARE_BYTES] for start in range(0, len(packed_shares), SHARE_BYTES)]


@lru_cache(maxsize=8)
def _compute_lagrange_weights(holders: tuple[int, ...]) -> Sequence[int]:
    return [
        math.prod(j + 1 for j in holders if j != i)
        * pow(math.prod(j - i for j in holders if j != i), -1, PRIME)
        % PRIME
        for i in holders
    ]
