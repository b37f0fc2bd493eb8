"""A drone's side of sealing a batch. Its secrets and its latest reply are stored before each reply is sent.

From its upload on, the drone's images are reserved. It frees them only on its peers' signed votes that no total
with them can be unmasked.
"""

import hashlib
from collections.abc import Callable, Mapping

from skymend_client.federation.local_dataset import Group, LocalDataset
from skymend_client.federation.sealing_config import parse_config
from skymend_client.federation.uploads import build_count_blocks, mask_blocks
from skymend_client.state.batches import OFFER_KEY, Reservation, SealingSession
from skymend_client.state.home import DroneHome
from skymend_common.model.labels import Label, enumerate_labels
from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation import protocol, release
from skymend_common.secure_aggregation.client import AggregationClient, OutOfOrderError
from skymend_common.stubs import sums_pb2 as wire
from skymend_common.training.exchange import PartialSums
from skymend_common.training.sealing import build_sealing_request
from skymend_common.transport.flower import Body, Message, unpack_body
from skymend_common.utils.errors import FleetError


class SealingResponder:
    """`create_client` wraps a state with the drone's identity and its owner's current settings."""

    def __init__(
        self, home: DroneHome, dataset: LocalDataset, create_client: Callable[[wire.ClientState], AggregationClient]
    ) -> None:
        self._home = home
        self._dataset = dataset
        self._create_client = create_client

    def make_offer(self, request: wire.OfferRequest) -> wire.Offer:
        """Return keys for a sealing under `request.config`, if there are unsealed images. Unused keys are repeated."""
        ledger = self._home.ledger.batches
        config, recipe = parse_config(request.config)
        ledger.bind_fleet(hashlib.sha256(self._home.enrolment_authority).hexdigest())
        ledger.end_unreserved_sessions()
        self._dataset.delete_other_batches(
            {batch.key for batch in ledger.list_batches()} - {*request.dropped_batch_keys}
        )
        self._check_config_allowed(config, recipe)
        if missing_digests := self._dataset.find_missing_blobs(config.backbone_digest, {}):
            return wire.Offer(missing_digests=missing_digests)
        if not self._dataset.has_unsealed_images(config.objects):
            return wire.Offer()
        session = ledger.get_session(OFFER_KEY)
        if (
            not session
            or session.state.request != request.config
            or session.state.public_keys.membership != self._home.membership
        ):
            session = SealingSession(wire.ClientState())
            self._create_client(session.state).advertise_keys(protocol.compute_offer_id(request.config))
            session.state.request = request.config
            session.state.expected_roster_size = request.expected_roster_size
            ledger.save_session(OFFER_KEY, session)
        return wire.Offer(
            public_keys=session.state.public_keys,
            dataset_tag=self._dataset.dataset_tag,
            min_cohort_size=self._home.settings.smallest_cohort,
        )

    def continue_sealing(self, key: str, phase: str, message: Message) -> bytes:
        """Return the serialized reply to `phase` of the sealing `key`. A repeated phase gets the stored reply."""
        if len(key) != 64 or set(key) - set("0123456789abcdef"):
            raise FleetError("a sealing's key must be 64 hexadecimal digits", code="sealing_key_malformed")
        ledger = self._home.ledger.batches
        if phase == "settle":
            self._apply_outcome(key, unpack_body(message, wire.Outcome))
            return b""
        session = ledger.get_session(key) or (ledger.get_session(OFFER_KEY) if phase == "shares" else None)
        session = session or SealingSession(wire.ClientState())
        is_deferred = phase == "upload" and unpack_body(message, wire.UploadRequest).defer_reply
        if session.phase == phase:
            return b"" if is_deferred else session.reply
        client = self._create_client(session.state)
        try:
            reply, reservation = self._run_phase(key, phase, message, client)
        except OutOfOrderError:  # The state is durable, so waiting would not help.
            raise FleetError("it is not in this phase of the sealing", code="sealing_out_of_order") from None
        content = reply.SerializeToString()
        ledger.save_session(key, SealingSession(client.state, phase, content), reservation)
        return b"" if is_deferred else content

    def _run_phase(
        self, key: str, phase: str, message: Message, client: AggregationClient
    ) -> tuple[Body, Reservation | None]:
        if phase == "shares":
            return self._share_secrets(key, client, unpack_body(message, wire.Roster)), None
        if phase == "admit":
            return client.sum_admission_counts(unpack_body(message, wire.ShareMap)), None
        if phase == "upload":
            return self._upload_totals(key, client, unpack_body(message, wire.UploadRequest))
        if phase == "confirm":
            return client.confirm_survivors(unpack_body(message, wire.ShareMap)), None
        if phase == "unmask":
            return self._reveal_shares(key, client, unpack_body(message, wire.ShareMap)), None
        if phase == "abort":
            return self._vote_to_abort(key, client.state), None
        raise OutOfOrderError(code="aggregation_out_of_order")

    def _share_secrets(self, key: str, client: AggregationClient, roster: wire.Roster) -> wire.ShareMap:
        if not client.state.request or protocol.compute_roster_id(roster).hex() != key:
            raise FleetError("the roster does not match this drone's offer", code="aggregation_roster_mismatch")
        config, recipe = parse_config(client.state.request)
        sizes = {} if config.private else self._dataset.count_unsealed_groups(recipe.held_out)
        return client.share_masking_key(roster, self._encode_admission(config, sizes, self._dataset.get_consent()))

    def _upload_totals(
        self, key: str, client: AggregationClient, request: wire.UploadRequest
    ) -> tuple[wire.Upload, Reservation | None]:
        state = client.state
        totals = client.reconstruct_counts(request.count_shares)
        if state.next_phase != "upload":
            raise OutOfOrderError(code="aggregation_out_of_order")
        config, recipe = parse_config(state.request)
        self._check_config_allowed(config, recipe)
        if self._dataset.find_missing_blobs(config.backbone_digest, {}):
            raise FleetError("it has lost its backbone", code="backbone_missing")
        groups = _list_groups(config)
        state.admitted_groups[:] = [True] * len(groups) if config.private else release.admit_groups(totals)
        groups = [group for group, is_admitted in zip(groups, state.admitted_groups, strict=True) if is_admitted]
        if not groups:
            state.next_phase = ""
            return wire.Upload(), None
        images = self._dataset.copy_unsealed_images(key, set(groups))
        labels = None
        blocks: PartialSums = {}
        sizes: dict[Group, int] = {}
        if not config.private:
            labels = list(dict.fromkeys(label for label, _ in groups))
            sizes = self._dataset.count_batch_groups(key, images, recipe.held_out)
            sealing_request = build_sealing_request(
                recipe, list(map(Label.parse, labels)), len(state.masking_key_shares)
            )
            blocks = build_count_blocks(
                {label: sizes.get((label, False), 0) + sizes.get((label, True), 0) for label in labels}
            )
            blocks |= self._dataset.compute_response(key, images, sealing_request)
        consent = self._dataset.get_consent(key)
        upload = mask_blocks(client, blocks, consent, admission_counters=self._encode_admission(config, sizes, consent))
        upload.labels.extend(labels or ())
        return upload, Reservation(recipe.held_out, labels, images)

    def _reveal_shares(self, key: str, client: AggregationClient, count_shares: wire.ShareMap) -> wire.Unmasking:
        """Reveal nothing if a label fails among the survivors, since the sums over several labels include it."""
        state = client.state
        totals = client.reconstruct_counts(count_shares)
        if admission_totals := totals[release.SUPPORT_COUNTER_COUNT * len(state.min_sample_counts) :]:
            verdicts = zip(state.admitted_groups, release.admit_groups(admission_totals), strict=True)
            if any(was_admitted and not is_admitted for was_admitted, is_admitted in verdicts):
                state.next_phase = ""
                return wire.Unmasking()
        released = release.select_releasable_blocks(totals, state.min_sample_counts)
        shares = client.reveal_shares(released)
        return wire.Unmasking(released_blocks=released, shares=shares, vote=self._sign_outcome(key, client.survivors))

    def _vote_to_abort(self, key: str, state: wire.ClientState) -> wire.Vote:
        """Erase the shares that this drone holds and sign that, unless it may have revealed them."""
        batch = self._home.ledger.batches.get_batch(key)
        if state.has_revealed or (batch and batch.drones):
            return wire.Vote()
        state.CopyFrom(wire.ClientState(names=list(state.names)))
        return self._sign_outcome(key, [])

    def _apply_outcome(self, key: str, outcome: wire.Outcome) -> None:
        ledger = self._home.ledger.batches
        batch = ledger.get_batch(key)
        session = ledger.get_session(key)
        if not batch or batch.drones or not session:
            return
        names = session.state.names
        trust_store = self._home.get_trust_store(self._home.settings)
        voters = {protocol.verify_vote(vote, key, outcome.survivors, trust_store).name for vote in outcome.votes}
        required_count = (protocol.get_threshold if outcome.survivors else protocol.get_abort_threshold)(len(names))
        if (vote_count := len(voters.intersection(names))) < required_count:
            raise FleetError(
                f"the sealing's outcome needs {required_count} votes, got {vote_count}", code="sealing_too_few_votes"
            )
        own_name = trust_store.verify_membership(self._home.membership).name
        ledger.end_session(key, outcome.survivors if own_name in outcome.survivors else None)

    def _sign_outcome(self, key: str, survivors: list[str]) -> wire.Vote:
        signature = self._home.identity.sign_statement(*protocol.build_outcome_statement(key, survivors))
        return wire.Vote(membership=self._home.membership, signature=signature)

    def _encode_admission(
        self, config: wire.SealingConfig, group_sizes: Mapping[Group, int], consent: release.Consent
    ) -> list[int]:
        if config.private:  # Whether a label passes would be a release without noise.
            return []
        sizes = [group_sizes.get(group, 0) for group in _list_groups(config)]
        return release.encode_admission(sizes, self._dataset.get_legacy_release(), consent)

    def _check_config_allowed(self, config: wire.SealingConfig, recipe: Recipe) -> None:
        if self._home.settings.epsilon_budget and not config.private:
            raise FleetError(
                "its owner requires differential privacy: set epsilon_per_run in server.toml",
                code="drone_privacy_required",
            )
        if recipe.cnn:
            self._dataset.check_cnn_allowed()


def _list_groups(config: wire.SealingConfig) -> list[Group]:
    """Return the groups in the order of `release.encode_admission`."""
    return [(str(label), is_legacy) for label in enumerate_labels(list(config.objects)) for is_legacy in (False, True)]
