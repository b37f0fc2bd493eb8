"""Fixed-point encoding of real numbers as 64-bit words, whose sums modulo 2^64 are exact."""

import numpy as np

from skymend_common.utils.errors import FleetError

WORD_DTYPE = np.dtype("<u8")
SCALE = 2.0**24
_CHUNK_SIZE = 1 << 13
_CHECKSUM_OFFSET = 0x9E3779B97F4A7C15
"""An arbitrary odd constant that makes the checksum depend on the number of clients."""


def get_value_bound(client_count: int) -> float:
    """Return the magnitude below which a sum of `client_count` values cannot overflow."""
    return (2.0**63 - 2.0**20) / SCALE / client_count


def encode_values(values: np.ndarray, client_count: int) -> np.ndarray:
    """Encode `values` [n] as words [n + 1]. The last word is a linear checksum, which remains valid under summation."""
    bound = get_value_bound(client_count)
    if not -bound < values.min(initial=0) <= values.max(initial=0) < bound:
        # The message is sent to the server, so it must not include the value.
        raise FleetError(
            f"a value is not finite, or too large for a sum over {client_count} drones (the limit is {bound:.3g})",
            code="aggregation_value_out_of_range",
        )
    words = np.empty(len(values) + 1, WORD_DTYPE)
    for start in range(0, len(values), _CHUNK_SIZE):  # Small temporaries stay in the CPU cache.
        chunk = np.multiply(values[start : start + _CHUNK_SIZE], SCALE, dtype=np.float64)
        words[start : start + len(chunk)].view("<i8")[:] = np.rint(chunk, out=chunk)
    words[-1] = _compute_checksum(words[:-1], 1)
    return words


def decode_sum(words: np.ndarray, client_count: int) -> np.ndarray:
    """Verify and decode `words` [n + 1], the sum of `client_count` encodings, as values [n]."""
    if int(words[-1]) != _compute_checksum(words[:-1], client_count):
        raise FleetError(
            "a sum failed its checksum and was discarded: a masked input or a share was corrupt",
            code="aggregation_checksum_mismatch",
        )
    return words[:-1].view("<i8") / SCALE


def _compute_checksum(words: np.ndarray, client_count: int) -> int:
    return (int(words.sum(dtype=WORD_DTYPE)) + client_count * _CHECKSUM_OFFSET) % 2**64
