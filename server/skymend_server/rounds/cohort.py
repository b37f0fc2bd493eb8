"""The drones behind a Flower `Grid`, by enrolled name: authentication, waiting, and calls."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from weakref import WeakKeyDictionary

from skymend_common.identity.certificates import verify_signature
from skymend_common.identity.membership import Peer
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE
from skymend_common.secure_aggregation.protocol import build_challenge_statement
from skymend_common.stubs.sums_pb2 import Challenge, ChallengeResponse
from skymend_common.transport.flower import Body, BodyT, Grid, Message, RejectionCode, pack_body, unpack_body
from skymend_common.utils.errors import FleetError
from skymend_server.rounds.status import TrainingStatus, WaitingError
from skymend_server.state.audit import sanitize_text
from skymend_server.state.home import ServerHome

_POLL_INTERVAL_S = 0.05
_CHALLENGE_INTERVAL_S = 10
_MAX_LISTED_NAMES = 12
_peers_by_grid: WeakKeyDictionary[Grid, dict[int, Peer]] = WeakKeyDictionary()
"""The authenticated nodes of each grid, so that a node is challenged once and not in every attempt."""


class Cohort:
    def __init__(self, grid: Grid, home: ServerHome, status: TrainingStatus) -> None:
        self.grid = grid
        self.home = home
        self.status = status
        self.exclusion_reasons: dict[str, str] = {}
        """Why each excluded drone takes no further part in this attempt."""
        self._peers = _peers_by_grid.setdefault(grid, {})
        self._challenge_times: dict[int, float] = {}

    def get_ready_nodes(self, include_excluded: bool = False) -> dict[str, int]:
        """Return the node ID of each ready member. A name appears once, however many nodes claim it."""
        node_ids = set(self.grid.get_node_ids())
        for node_id in self._peers.keys() - node_ids:
            self._peers.pop(node_id, None)
        self._authenticate_nodes(node_ids)
        fingerprints = self.home.members.get_active_fingerprints()
        return {
            peer.name: node_id
            for node_id, peer in list(self._peers.items())
            if fingerprints.get(peer.name) == peer.fingerprint
            and (include_excluded or peer.name not in self.exclusion_reasons)
        }

    def wait_for_clients(
        self, names: Iterable[str], timeout_s: float, on_poll: Callable[[], object] = lambda: None
    ) -> dict[str, int]:
        """Wait up to `timeout_s` for those of `names` that are still members or invited, and return all ready nodes."""
        names = set(names) - self.exclusion_reasons.keys()
        deadline = time.monotonic() + timeout_s
        while True:
            nodes = self.get_ready_nodes()
            missing = names - nodes.keys()
            if (
                not (missing := missing and missing & self.home.members.get_expected_names())
                or time.monotonic() >= deadline
            ):
                if self.status.awaited_names:
                    self.status.set_state(self.status.state)
                return nodes
            reason = f"expecting {format_names(missing)} for up to {timeout_s:g} s"
            self.status.set_state(self.status.state, reason, "start or resume them, or wait for the timeout", missing)
            self.status.sleep_unless_stopped(_POLL_INTERVAL_S)
            on_poll()

    def call_clients(
        self,
        message_type: str,
        nodes: Mapping[str, int],
        body: Body | Callable[[str], Body],
        reply_type: type[BodyT],
        on_reply: Callable[[str, BodyT], object],
        group_id: str = "",
    ) -> dict[str, int]:
        """Send `body`, or `body(name)`, to each of `nodes`, and return the nodes whose reply was accepted.

        `on_reply` gets each reply as it arrives. If it raises `FleetError`, that drone is excluded.
        """
        broadcast_body = b"" if callable(body) else body.SerializeToString()
        messages = [
            Message(
                pack_body(body(name) if callable(body) else broadcast_body), node_id, message_type, group_id=group_id
            )
            for name, node_id in nodes.items()
        ]
        pending = {node_id: name for name, node_id in nodes.items()}
        accepted = {}
        for reply in self.grid.send_and_receive(messages, timeout=self.home.settings.answer_timeout_s):
            if (name := pending.pop(reply.metadata.src_node_id, None)) is None:
                continue
            if reply.has_error() and reply.error.code != RejectionCode.UNTIL_NEXT_RUN:
                self.home.audit.record_event(name, f"missed {message_type}", reply.error.reason or "")
                continue
            try:
                if reply.has_error():
                    raise FleetError(reply.error.reason, code="drone_request_rejected")
                on_reply(name, unpack_body(reply, reply_type))
                accepted[name] = nodes[name]
            except FleetError as error:
                self.exclude_client(name, str(error))
        self.status.sleep_unless_stopped(0)
        for name in pending.values():
            self.home.audit.record_event(name, f"missed {message_type}", "the reply timed out")
        return accepted

    def exclude_client(self, name: str, reason: str) -> None:
        self.exclusion_reasons[name] = sanitize_text(reason)
        self.status.exclusion_reasons = self.status.exclusion_reasons | self.exclusion_reasons
        self.home.audit.record_event(name, "is left out", reason, logging.WARNING)

    def describe_exclusions(self, names: Iterable[str] | None = None) -> str:
        """Return "; NAMES: REASON" for each reason for which any of `names`, or any drone, is excluded."""
        names_by_reason = defaultdict(list)
        for name in sorted(self.exclusion_reasons.keys() & (self.exclusion_reasons if names is None else names)):
            names_by_reason[self.exclusion_reasons[name]].append(name)
        return "".join(f"; {format_names(group)}: {reason}" for reason, group in names_by_reason.items())

    def _authenticate_nodes(self, node_ids: set[int]) -> None:
        """Challenge each new one of `node_ids` to prove its membership, since Flower identifies nodes only by ID."""
        now = time.monotonic()
        new_nodes = {
            f"node {node_id}": node_id
            for node_id in node_ids
            if node_id not in self._peers
            and now >= self._challenge_times.get(node_id, -_CHALLENGE_INTERVAL_S) + _CHALLENGE_INTERVAL_S
        }
        if not new_nodes:
            return
        self._challenge_times.update(dict.fromkeys(new_nodes.values(), now))
        nonce = secrets.token_bytes(16)

        def verify_response(label: str, response: ChallengeResponse) -> None:
            peer = self.home.trust_store.verify_membership(response.membership)
            if not verify_signature(peer.key, response.signature, *build_challenge_statement(nonce)):
                raise FleetError(f"it does not hold the key of {peer.name}", code="membership_challenge_failed")
            self._peers[new_nodes[label]] = peer
            del self._challenge_times[new_nodes[label]]

        self.call_clients("query.introduce", new_nodes, Challenge(nonce=nonce), ChallengeResponse, verify_response)


def get_enrolment_error(home: ServerHome) -> WaitingError | None:
    """Return an error if too few drones are enrolled. Unlike offline drones, waiting does not resolve that."""
    member_count = len(home.members.get_active_fingerprints())
    if member_count >= MIN_COHORT_SIZE:
        return None
    missing_count = MIN_COHORT_SIZE - len(home.members.get_expected_names())
    if missing_count > 0:
        hint = f"enrol {missing_count} more with `skymend server enrol NAME`"
    else:
        hint = "have the invited drones' owners run `skymend drone join`"
    reason = f"secure aggregation needs {MIN_COHORT_SIZE} drones, and the fleet has {member_count}"
    return WaitingError(reason, hint, code="cohort_too_few_members")


def get_contact_times(home: ServerHome, names: Collection[str]) -> list[float]:
    """Return when each of `names` last connected or disconnected, in seconds since the epoch, or 0 if never."""
    contacts = [member.last_contact for member in home.members.list_members() if member.name in names]
    return [datetime.fromisoformat(contact).timestamp() if contact else 0 for contact in contacts]


def format_names(names: Iterable[str]) -> str:
    """Return the sorted `names`, abbreviated if there are many."""
    names = sorted(names)
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
