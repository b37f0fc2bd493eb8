"""A client's side of one secure aggregation. It verifies every message from the server."""

import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from skymend_common.identity.certificates import Identity, hash_parts
from skymend_common.identity.membership import TrustStore
from skymend_common.secure_aggregation import counts, fixed_point, protocol, shamir
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.stubs.sums_pb2 import ClientState, Membership, Roster, ShareMap, SignedPublicKeys
from skymend_common.utils.errors import FleetError

_NONCE_BYTES = 12


class OutOfOrderError(FleetError):
    """The message belongs to no aggregation in progress: it is a replay, or the client has restarted."""


def check_cohort(cohort: Sequence[str], min_size: int) -> None:
    """Reject a `cohort` with duplicates, or with a size outside `min_size` and the protocol's limits."""
    min_size = max(min_size, MIN_COHORT_SIZE)
    if len(set(cohort)) != len(cohort):
        raise FleetError("the cohort names a drone twice", code="cohort_duplicate_name")
    if not min_size <= len(cohort) <= MAX_COHORT_SIZE:
        raise FleetError(
            f"the cohort must have {min_size} to {MAX_COHORT_SIZE} drones, got {len(cohort)}",
            code="cohort_size_out_of_range",
        )


class AggregationClient:
    """A state machine over `state`, whose phases are each allowed once and in order.

    A sealing tolerates dropouts, since the clients share their masking keys:
    `advertise_keys`, `share_masking_key`, `sum_admission_counts`, `reconstruct_counts`, `mask_input`,
    `confirm_survivors`, `reconstruct_counts`, `reveal_shares`.

    For a sealed batch, `accept_batch` replaces the second to fourth of these. No masking key is shared, so the
    pairwise masks cancel only in the sum over the whole batch.
    """

    def __init__(
        self,
        identity: Identity,
        membership: Membership,
        trust_store: TrustStore,
        state: ClientState,
        min_cohort_size: int = MIN_COHORT_SIZE,
    ) -> None:
        self._identity = identity
        self._membership = membership
        self._trust_store = trust_store
        self._min_cohort_size = min_cohort_size
        self._name = trust_store.verify_membership(membership).name
        self.state = state

    @property
    def survivors(self) -> list[str]:
        return sorted(self.state.seed_shares)

    def advertise_keys(self, aggregation_id: bytes) -> SignedPublicKeys:
        """Start an aggregation, and return ephemeral keys bound to `aggregation_id`."""
        encryption_key = X25519PrivateKey.generate()
        masking_key = X25519PrivateKey.generate()
        public_keys = SignedPublicKeys(
            membership=self._membership,
            encryption_key=encryption_key.public_key().public_bytes_raw(),
            masking_key=masking_key.public_key().public_bytes_raw(),
        )
        statement = protocol.build_keys_statement(aggregation_id, public_keys)
        public_keys.signature = self._identity.sign_statement(*statement)
        self.state.CopyFrom(
            ClientState(
                next_phase="roster",
                aggregation_id=aggregation_id,
                encryption_key=encryption_key.private_bytes_raw(),
                masking_key=masking_key.private_bytes_raw(),
                public_keys=public_keys,
            )
        )
        return public_keys

    def accept_batch(self, roster: Roster, batch_names: Iterable[str]) -> None:
        """Verify that `roster` has exactly the drones `batch_names`."""
        self._accept_roster(roster)
        if set(self.state.names) != set(batch_names):
            raise FleetError("the roster is not the whole batch", code="aggregation_roster_mismatch")
        self.state.next_phase = "upload"

    def share_masking_key(self, roster: Roster, admission_counters: Sequence[int]) -> ShareMap:
        """Verify `roster`, and return shares of the masking key and of `admission_counters`, encrypted per peer."""
        self._accept_roster(roster)
        state = self.state
        state.counter_count = len(admission_counters)
        shares = self._split_secrets([state.masking_key, *counts.encode_counts(admission_counters)])
        return self._encrypt_shares(shares, hash_parts(b"shares"), next_phase="admit")

    def sum_admission_counts(self, encrypted: ShareMap) -> ShareMap:
        """Keep the shares of the masking keys in `encrypted`, and return this client's share of the total counters."""
        state = self._enter_phase("admit")
        shares = self._decrypt_shares(encrypted, "shared their keys", "aggregation_too_few_shares")
        state.masking_key_shares.update({owner: share[: shamir.SHARE_BYTES] for owner, share in shares.items()})
        return self._share_count_sums(shares, shamir.SHARE_BYTES, next_phase="admission counts")

    def mask_input(
        self, segments: Sequence[np.ndarray], counters: Sequence[int], layout: bytes
    ) -> tuple[bytes, ShareMap]:
        """Return `segments` under pairwise masks and self-masks, and encrypted shares of the seeds and of `counters`.

        Only peers with the same `layout`, which describes the segments and the counters, can decrypt the shares.
        """
        state = self._enter_phase("upload")
        names = list(state.masking_key_shares or state.names)
        words = np.concatenate(
            [
                np.zeros(0, fixed_point.WORD_DTYPE),
                *(fixed_point.encode_values(values, len(names)) for values in segments),
            ]
        )
        masking_key = X25519PrivateKey.from_private_bytes(state.masking_key)
        for name in names:
            if name != self._name:
                peer_key = state.peer_masking_keys[name]
                protocol.apply_pairwise_mask(words, masking_key, peer_key, state.roster_id, self._name < name)
        seeds = [secrets.token_bytes(shamir.SECRET_BYTES) for _ in segments]
        for segment, seed in zip(protocol.split_segments(words, list(map(len, segments))), seeds, strict=True):
            protocol.apply_mask(segment, seed, add=True)
        state.masking_key = b""
        state.peer_masking_keys.clear()
        state.counter_count = len(counters)
        shares = self._split_secrets([*seeds, *counts.encode_counts(counters)])
        context = hash_parts(b"upload", layout, _join_names(names))
        return words.tobytes(), self._encrypt_shares({name: shares[name] for name in names}, context, "confirm")

    def confirm_survivors(self, encrypted: ShareMap) -> ShareMap:
        """Accept the senders of `encrypted` as the survivors, and return this client's share of their total counters.

        The reply authenticates the list of survivors to each of them.
        """
        state = self._enter_phase("confirm")
        shares = self._decrypt_shares(encrypted, "uploaded", "aggregation_too_few_survivors")
        check_cohort(list(shares), self._min_cohort_size)
        if not state.masking_key_shares and len(shares) < len(state.names):
            raise FleetError("the survivors are not the whole batch", code="aggregation_survivors_mismatch")
        seed_bytes = len(state.own_shares) - counts.get_secret_count(state.counter_count) * shamir.SHARE_BYTES
        state.seed_shares.update({owner: share[:seed_bytes] for owner, share in shares.items()})
        return self._share_count_sums(shares, seed_bytes, next_phase="survivor counts")

    def reconstruct_counts(self, encrypted: ShareMap) -> list[int]:
        """Return the total counters, from a threshold of shares that were summed over the same clients."""
        is_admission = self.state.next_phase == "admission counts"
        state = self._enter_phase("admission counts" if is_admission else "survivor counts")
        shares = self._decrypt_shares(encrypted, "confirmed the same drones", "aggregation_too_few_confirmations")
        indices = {name: index for index, name in enumerate(state.names)}
        holders = sorted(shares)[: protocol.get_threshold(len(state.names))]
        state.next_phase = "upload" if is_admission else "unmask"
        return counts.reconstruct_totals({indices[name]: shares[name] for name in holders}, state.counter_count)

    def reveal_shares(self, released_segments: Sequence[int]) -> ShareMap:
        """Return, for each client, the shares of its `released_segments`' seeds or of its masking key, never both."""
        state = self._enter_phase("unmask")
        revealed = dict(state.masking_key_shares)
        for owner, packed_shares in state.seed_shares.items():
            shares = shamir.unpack_shares(packed_shares)
            revealed[owner] = b"".join(shares[index] for index in released_segments)
        state.has_revealed = True
        return ShareMap(shares=revealed)

    def _enter_phase(self, phase: str) -> ClientState:
        if self.state.next_phase != phase:
            raise OutOfOrderError(
                f"the {phase} phase is out of order: it is a replay, or this drone has restarted",
                code="aggregation_out_of_order",
            )
        self.state.next_phase = ""  # A phase that fails cannot be repeated with this state.
        return self.state

    def _accept_roster(self, roster: Roster) -> None:
        state = self._enter_phase("roster")
        names = [
            self._name
            if entry == state.public_keys
            else protocol.verify_public_keys(entry, state.aggregation_id, self._trust_store).name
            for entry in roster.public_keys
        ]
        check_cohort(names, self._min_cohort_size)
        if state.public_keys not in roster.public_keys:
            raise FleetError("the roster lacks this drone's current keys", code="aggregation_roster_mismatch")
        state.names.extend(names)
        state.roster_id = protocol.compute_roster_id(roster)
        encryption_key = X25519PrivateKey.from_private_bytes(state.encryption_key)
        for name, entry in zip(names, roster.public_keys, strict=True):
            if name != self._name:
                state.peer_masking_keys[name] = entry.masking_key
                state.pairwise_keys[name] = protocol.derive_shared_key(
                    encryption_key, entry.encryption_key, b"seal", state.roster_id
                )
        state.encryption_key = b""

    def _split_secrets(self, own_secrets: Sequence[bytes]) -> dict[str, bytes]:
        """Return each roster member's concatenated shares of `own_secrets`."""
        names = self.state.names
        threshold = protocol.get_threshold(len(names))
        shares_by_secret = [shamir.split_secret(secret, threshold, len(names)) for secret in own_secrets]
        return {name: b"".join(shares[index] for shares in shares_by_secret) for index, name in enumerate(names)}

    def _share_count_sums(self, shares: Mapping[str, bytes], offset: int, next_phase: str) -> ShareMap:
        """Sum the counters' shares, from `offset` in each of `shares`, and encrypt the sum for each of their owners."""
        count_share = counts.add_shares(share[offset:] for share in shares.values())
        context = hash_parts(self.state.context, _join_names(shares))
        return self._encrypt_shares(dict.fromkeys(shares, count_share), context, next_phase)

    def _encrypt_shares(self, shares: Mapping[str, bytes], context: bytes, next_phase: str) -> ShareMap:
        state = self.state
        state.own_shares = shares[self._name]
        state.context = context
        state.next_phase = next_phase
        encrypted = ShareMap()
        for name in sorted(shares.keys() - {self._name}):
            nonce = secrets.token_bytes(_NONCE_BYTES)
            cipher = ChaCha20Poly1305(state.pairwise_keys[name])
            encrypted.shares[name] = nonce + cipher.encrypt(nonce, shares[name], context + self._name.encode())
        return encrypted

    def _decrypt_shares(self, encrypted: ShareMap, action: str, code: str) -> dict[str, bytes]:
        """Return the shares by sender, with this client's own, and require a threshold of them."""
        state = self.state
        shares = {self._name: state.own_shares}
        for name, content in encrypted.shares.items():
            try:
                if name not in state.pairwise_keys:
                    raise ValueError("the sender is not on the roster")
                cipher = ChaCha20Poly1305(state.pairwise_keys[name])
                shares[name] = cipher.decrypt(
                    content[:_NONCE_BYTES], content[_NONCE_BYTES:], state.context + name.encode()
                )
            except (InvalidTag, ValueError):
                raise FleetError(
                    f"the shares from {name:.64} were altered, or belong to other drones or another layout",
                    code="aggregation_shares_altered",
                ) from None
            if len(shares[name]) != len(state.own_shares):
                raise FleetError(f"the shares from {name} are malformed", code="aggregation_shares_malformed")
        if len(shares) < (threshold := protocol.get_threshold(len(state.names))):
            raise FleetError(f"only {len(shares)} drones {action}, and the threshold is {threshold}", code=code)
        return shares


def _join_names(names: Iterable[str]) -> bytes:
    return "\n".join(sorted(names)).encode()
