"""What both ends of a secure aggregation compute: the thresholds, the signed statements, the keys and the masks.

The input vector is split into segments. Pairwise masks cover all of it, and each segment has its own self-mask, so the
clients can leave any segment's total masked.

The byte literals are domain separators in signatures and key derivation. Changing one changes the protocol.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from skymend_common.identity.certificates import hash_parts, verify_signature
from skymend_common.identity.membership import Peer, TrustStore
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE
from skymend_common.secure_aggregation.fixed_point import WORD_DTYPE
from skymend_common.stubs.sums_pb2 import KeysRequest, Roster, SignedPublicKeys, Vote
from skymend_common.utils.errors import FleetError

SEALING_GROUP_PREFIX = "seal:"
"""A sealing's messages have this prefix and its key as their Flower group ID. Other aggregations use their nonce."""
_KEY_BYTES = 32
_ZEROS = memoryview(bytes(1 << 16))


def get_threshold(client_count: int) -> int:
    """Return over two thirds of `client_count`, which resists a malicious server colluding with up to one third."""
    return max(MIN_COHORT_SIZE, 2 * client_count // 3 + 1)


def get_abort_threshold(client_count: int) -> int:
    """Return how many of `client_count` clients must withhold their shares so that the others cannot unmask."""
    return client_count - get_threshold(client_count) + 1


def compute_aggregation_id(request: KeysRequest) -> bytes:
    """Return the hash that binds keys to the query, the batch, its labels and the attempt."""
    labels = (label.encode() for label in request.labels)
    return hash_parts(b"skymend sum", request.query, request.nonce, request.batch_key.encode(), *labels)


def compute_offer_id(sealing_config: bytes) -> bytes:
    """Return the hash that binds an offer's keys to `sealing_config`. The drone uses them with one roster only."""
    return hash_parts(b"skymend offer", sealing_config)


def build_challenge_statement(nonce: bytes) -> tuple[bytes, ...]:
    return b"skymend introduction", nonce


def build_keys_statement(aggregation_id: bytes, public_keys: SignedPublicKeys) -> tuple[bytes, ...]:
    return b"skymend keys", aggregation_id, public_keys.encryption_key, public_keys.masking_key


def build_outcome_statement(sealing_key: str, survivors: Iterable[str]) -> tuple[bytes, ...]:
    """Return the vote that the sealing made a batch of `survivors`, or that it was aborted if there are none."""
    return b"skymend outcome", sealing_key.encode(), "\n".join(sorted(survivors)).encode()


def compute_roster_id(roster: Roster) -> bytes:
    return hash_parts(*(entry.signature for entry in roster.public_keys))


def verify_public_keys(public_keys: SignedPublicKeys, aggregation_id: bytes, trust_store: TrustStore) -> Peer:
    """Return the member of `trust_store` that signed `public_keys` for `aggregation_id`."""
    peer = trust_store.verify_membership(public_keys.membership)
    if not verify_signature(peer.key, public_keys.signature, *build_keys_statement(aggregation_id, public_keys)):
        raise FleetError(
            f"the public keys of {peer.name} are not signed for this aggregation", code="aggregation_keys_signature"
        )
    if not len(public_keys.encryption_key) == len(public_keys.masking_key) == _KEY_BYTES:
        raise FleetError(
            f"the public keys of {peer.name} are malformed: each must have {_KEY_BYTES} bytes",
            code="aggregation_keys_malformed",
        )
    return peer


def verify_vote(vote: Vote, sealing_key: str, survivors: Iterable[str], trust_store: TrustStore) -> Peer:
    """Return the member of `trust_store` that signed `vote` for the outcome `survivors`."""
    peer = trust_store.verify_membership(vote.membership)
    if not verify_signature(peer.key, vote.signature, *build_outcome_statement(sealing_key, survivors)):
        raise FleetError(f"{peer.name} signed another outcome of the sealing", code="sealing_vote_signature")
    return peer


def derive_shared_key(private_key: X25519PrivateKey, peer_key: bytes, *context: bytes) -> bytes:
    """Return a symmetric key from X25519 key agreement with `peer_key`, bound to `context` by HKDF."""
    shared_secret = private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))
    return HKDF(hashes.SHA256(), 32, salt=None, info=hash_parts(*context)).derive(shared_secret)


def apply_mask(words: np.ndarray, seed: bytes, *, add: bool) -> None:
    """Add or subtract the ChaCha20 keystream of `seed` in place, in chunks of `words` that fit the CPU cache."""
    keystream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
    operation = np.add if add else np.subtract
    mask = np.empty(len(_ZEROS) // WORD_DTYPE.itemsize, WORD_DTYPE)
    for start in range(0, len(words), len(mask)):
        chunk = words[start : start + len(mask)]
        keystream.update_into(_ZEROS[: chunk.nbytes], mask.data.cast("B"))
        operation(chunk, mask[: len(chunk)], out=chunk)


def apply_pairwise_mask(
    words: np.ndarray, private_key: X25519PrivateKey, peer_key: bytes, roster_id: bytes, is_first: bool
) -> None:
    """Add the pair's mask to `words` if `is_first`, and otherwise subtract it, so that it cancels in the sum."""
    apply_mask(words, derive_shared_key(private_key, peer_key, b"mask", roster_id), add=is_first)


def split_segments(words: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Return a view of each segment of `words` with its checksum word. `sizes` excludes the checksum words."""
    return np.split(words, np.cumsum([size + 1 for size in sizes], dtype=int))[:-1]
