"""The server's side of one secure aggregation: it relays ciphertexts, and removes the masks from a sum."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from skymend_common.identity.membership import TrustStore
from skymend_common.secure_aggregation import fixed_point, protocol, shamir
from skymend_common.stubs.sums_pb2 import Roster, ShareMap, Unmasking
from skymend_common.utils.errors import FleetError


def check_recipients(sender: str, share_map: ShareMap, names: Collection[str]) -> None:
    """Require one ciphertext in `share_map` for each of `names` except `sender`."""
    if set(share_map.shares) != set(names) - {sender}:
        raise FleetError("its shares are malformed", code="aggregation_shares_malformed")


def relay_shares(share_maps: Mapping[str, ShareMap], recipient: str) -> ShareMap:
    """Return the ciphertexts in `share_maps` that are addressed to `recipient`, by sender."""
    senders = share_maps.items()
    return ShareMap(shares={name: share_map.shares[recipient] for name, share_map in senders if name != recipient})


def parse_words(content: bytes, segment_sizes: Sequence[int]) -> np.ndarray:
    """Return `content` as the read-only words of a masked input with `segment_sizes`."""
    expected_bytes = (sum(segment_sizes) + len(segment_sizes)) * fixed_point.WORD_DTYPE.itemsize
    if len(content) != expected_bytes:
        raise FleetError(
            f"its masked input must have {expected_bytes} bytes, got {len(content)}", code="aggregation_input_size"
        )
    return np.frombuffer(content, fixed_point.WORD_DTYPE)


class Aggregator:
    """Unmasks the sum of the inputs of `survivors`. The `dropped` clients shared their masking keys, but no input."""

    def __init__(
        self,
        roster: Roster,
        trust_store: TrustStore,
        segment_sizes: Sequence[int],
        survivors: Collection[str],
        dropped: Collection[str] = (),
    ) -> None:
        self._public_keys = {trust_store.verify_membership(keys.membership).name: keys for keys in roster.public_keys}
        self._roster_id = protocol.compute_roster_id(roster)
        self._segment_sizes = segment_sizes
        self._survivors = survivors
        self._dropped = dropped
        self.threshold = protocol.get_threshold(len(self._public_keys))

    def check_unmasking(self, unmasking: Unmasking) -> None:
        released = list(unmasking.released_blocks)
        share_counts = dict.fromkeys(self._dropped, 1) | dict.fromkeys(self._survivors, len(released))
        sizes = {owner: len(shares) / shamir.SHARE_BYTES for owner, shares in unmasking.shares.shares.items()}
        if sizes != share_counts or released != sorted(set(released) & set(range(len(self._segment_sizes)))):
            raise FleetError("its shares are malformed", code="aggregation_shares_malformed")

    def unmask_segments(self, words: np.ndarray, unmaskings: Mapping[str, Unmasking]) -> dict[int, np.ndarray]:
        """Return the released segments of `words`, the sum of the masked inputs, by index. `words` is overwritten.

        `unmaskings` are at least a threshold of checked replies, by client, that release the same segments.
        """
        indices = {name: index for index, name in enumerate(self._public_keys)}
        holders = sorted(unmaskings)[: self.threshold]
        released = unmaskings[holders[0]].released_blocks

        def reconstruct_secrets(owner: str) -> list[bytes]:
            return shamir.reconstruct_secrets(
                {indices[name]: unmaskings[name].shares.shares[owner] for name in holders}
            )

        for dropped in self._dropped:
            private_key = X25519PrivateKey.from_private_bytes(reconstruct_secrets(dropped)[0])
            for name in self._survivors:
                peer_key = self._public_keys[name].masking_key
                protocol.apply_pairwise_mask(words, private_key, peer_key, self._roster_id, dropped < name)
        segments = protocol.split_segments(words, self._segment_sizes)
        for name in self._survivors:
            for index, seed in zip(released, reconstruct_secrets(name), strict=True):
                protocol.apply_mask(segments[index], seed, add=False)
        return {index: fixed_point.decode_sum(segments[index], len(self._survivors)) for index in released}
