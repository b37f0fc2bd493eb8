"""A drone's reply to each message. Every reply is recorded before it is sent, and none holds unmasked statistics."""

import logging
from typing import cast

from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.federation.pause import PausedError, check_not_paused
from skymend_client.federation.rounds import RoundResponder
from skymend_client.federation.sealing import SealingResponder
from skymend_client.state.home import DroneHome
from skymend_common.secure_aggregation import protocol
from skymend_common.secure_aggregation.client import AggregationClient, OutOfOrderError
from skymend_common.stubs import sums_pb2 as wire
from skymend_common.training.steps import Step
from skymend_common.transport import queries
from skymend_common.transport.flower import (
    ConfigRecord,
    Error,
    Message,
    RecordDict,
    RejectionCode,
    pack_body,
    unpack_body,
)
from skymend_common.utils.errors import FleetError, SetupError

log = logging.getLogger(__name__)

PHASES = {
    "offer": "whether this drone has unsealed images, and if so ephemeral public keys",
    "keys": "ephemeral public keys",
    "shares": "shares of a masking key and of the labels' counts, encrypted for the other drones",
    "admit": "a share of the labels' total counts, encrypted for the other drones",
    "upload": "the masked response, the names and shapes of its arrays, and encrypted shares of its masks and counts",
    "confirm": "a share of the survivors' total counts, encrypted for them",
    "unmask": "shares that unmask the totals over enough images and drones",
    "abort": "a vote to end a sealing without unmasking",
    "settle": "a receipt for the outcome of a sealing",
}
"""The phases of sealings and of other aggregations, each with the ledger's description of the reply."""
_REPLY_DESCRIPTIONS = PHASES | {
    "introduce": "this drone's certificate and a signature",
    "deliver": "a receipt for a model or a backbone",
}
_STATE_KEY = "secrets"
"""The record in the Flower context, which a SuperNode stores between messages."""
_RUN_ID_LENGTH = 16


class Responder:
    def __init__(self, home: DroneHome, dataset: LocalDataset) -> None:
        self._home = home
        self._dataset = dataset
        self._sealing = SealingResponder(home, dataset, self._create_client)
        self._rounds = RoundResponder(home, dataset)

    def handle_message(self, message: Message, state: RecordDict) -> Message:
        """Return the reply to `message`. Only `state` and the ledger carry protocol state between calls.

        If the ledger cannot be written, this raises and nothing is sent.
        """
        action = message.metadata.message_type.partition(".")[2]
        try:
            body, run_id, step = self._build_reply(action, message, state)
            self._home.ledger.record_message(action, body, _REPLY_DESCRIPTIONS[action], run_id, step)
            return Message(pack_body(body), reply_to=message)
        except Exception as error:
            return Message(self._build_rejection(error), reply_to=message)

    def _build_rejection(self, error: Exception) -> Error:
        """Log and record `error`. Only a `FleetError`'s message is sent, since any other may name a file."""
        if isinstance(error, OutOfOrderError | PausedError):
            rejection = Error(RejectionCode.TRANSIENT, str(error))
        elif isinstance(error, FleetError):
            rejection = Error(RejectionCode.UNTIL_NEXT_RUN, str(error))
        elif isinstance(error, SetupError | OSError):
            rejection = Error(RejectionCode.TRANSIENT, "its disk is full or failing: see its log")
        else:
            rejection = Error(RejectionCode.UNTIL_NEXT_RUN, "it had an internal error: see its log")
        is_unexpected = not isinstance(error, FleetError | SetupError | OSError)
        log.warning("rejected a message: %s", error, exc_info=is_unexpected)
        self._home.ledger.record_message("refusal", str(rejection.reason).encode(), str(rejection.reason))
        return rejection

    def _build_reply(self, action: str, message: Message, state: RecordDict) -> tuple[bytes, str, str]:
        """Return the serialized reply, and the run and the step under which the ledger lists it."""
        home = self._home
        if action == "introduce":
            statement = protocol.build_challenge_statement(unpack_body(message, wire.Challenge).nonce)
            signature = home.identity.sign_statement(*statement)
            return wire.ChallengeResponse(membership=home.membership, signature=signature).SerializeToString(), "", ""
        if action == "deliver":
            return self._handle_delivery(unpack_body(message, wire.ModelDelivery)).SerializeToString(), "", ""
        check_not_paused(home.settings)
        if action == "offer":
            return self._sealing.make_offer(unpack_body(message, wire.OfferRequest)).SerializeToString(), "", ""
        if (group_id := message.metadata.group_id).startswith(protocol.SEALING_GROUP_PREFIX):
            key = group_id.removeprefix(protocol.SEALING_GROUP_PREFIX)
            return self._sealing.continue_sealing(key, action, message), key[:_RUN_ID_LENGTH], Step.SEAL
        stored_state = cast(bytes, cast(ConfigRecord, state[_STATE_KEY])["state"]) if _STATE_KEY in state else b""
        client = self._create_client(wire.ClientState.FromString(stored_state))
        try:
            body = self._rounds.build_reply(action, message, client)
        finally:
            state[_STATE_KEY] = ConfigRecord({"state": client.state.SerializeToString()})
        query = queries.parse_query(wire.KeysRequest.FromString(client.state.request).query)
        return body.SerializeToString(), query.run_config.run_id, query.step

    def _create_client(self, state: wire.ClientState) -> AggregationClient:
        home = self._home
        settings = home.settings
        trust_store = home.get_trust_store(settings)
        return AggregationClient(home.identity, home.membership, trust_store, state, settings.smallest_cohort)

    def _handle_delivery(self, delivery: wire.ModelDelivery) -> wire.DeliveryReceipt:
        digest = delivery.backbone_digest
        missing_digests = self._dataset.find_missing_blobs(digest, delivery.blobs) if digest else []
        if delivery.model and not missing_digests:
            self._dataset.install_model(delivery)
        return wire.DeliveryReceipt(missing_digests=missing_digests)
