"""The drones' offers of unsealed images, and their grouping into the rosters of new sealings."""

import hashlib
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from skymend_common.model.backbone import Backbone
from skymend_common.secure_aggregation import protocol
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.stubs import sums_pb2 as wire
from skymend_server.rounds.cohort import Cohort, get_contact_times
from skymend_server.rounds.delivery import deliver_backbone
from skymend_server.rounds.replies import check_public_keys
from skymend_server.state.sealings import SealingRecord

MAX_DOCKING_INTERVAL_S = 86400
"""A drone that is absent for longer is not expected back on any schedule."""


@dataclass(frozen=True)
class PendingOffer:
    offer: wire.Offer
    offer_time: float
    tag: str
    """Changes with the drone's unsealed images, its settings and the sealing's config."""


class OfferPool:
    def __init__(self, cohort: Cohort, config: wire.SealingConfig, backbone: Backbone | None) -> None:
        self._cohort = cohort
        self._home = cohort.home
        self._backbone = backbone
        self._config = config.SerializeToString(deterministic=True)
        self._offer_id = protocol.compute_offer_id(self._config)

    def collect_offers(self, nodes: Mapping[str, int]) -> dict[str, int]:
        """Request and store an offer from each of `nodes`, and return the nodes that made or declined one."""
        store = self._home.sealings
        dropped_keys = [batch.key for batch in self._home.batches.list_batches("dropped")]
        member_count = max(1, len(self._home.members.get_expected_names()))
        roster_size = member_count // self._count_groups(member_count)
        request = wire.OfferRequest(
            config=self._config, dropped_batch_keys=dropped_keys, expected_roster_size=roster_size
        )
        answered = {}

        def save_offer(name: str, offer: wire.Offer) -> None:
            if offer.HasField("public_keys"):
                check_public_keys(name, offer.public_keys, self._offer_id, self._home.trust_store)
                store.save_offer(name, self._offer_id.hex(), offer.SerializeToString(deterministic=True))
            else:
                store.delete_offer(name)
            if not offer.missing_digests:
                answered[name] = nodes[name]

        accepted = self._cohort.call_clients("train.offer", nodes, request, wire.Offer, save_offer)
        if self._backbone and (retry_nodes := {name: nodes[name] for name in accepted.keys() - answered.keys()}):
            retry_nodes = deliver_backbone(self._cohort, retry_nodes, self._backbone)
            self._cohort.call_clients("train.offer", retry_nodes, request, wire.Offer, save_offer)
        for name in nodes.keys() & self._cohort.exclusion_reasons.keys():
            store.delete_offer(name)
        return answered

    def load_offers(self) -> dict[str, PendingOffer]:
        """Return the stored offers of the current members, by name."""
        fingerprints = self._home.members.get_active_fingerprints()
        offers = {}
        for record in self._home.sealings.list_offers(self._offer_id.hex()):
            offer = wire.Offer.FromString(record.content)
            peer = self._home.trust_store.verify_membership(offer.public_keys.membership)
            if fingerprints.get(record.name) == peer.fingerprint:
                tag = hashlib.sha256(self._offer_id + peer.fingerprint.encode() + offer.dataset_tag).hexdigest()[:24]
                offers[record.name] = PendingOffer(offer, record.offer_time, tag)
        return offers

    def group_offers(self, offers: Mapping[str, PendingOffer]) -> list[list[str]]:
        """Split `offers` evenly into rosters of about `batch_drones`, omitting any in which no label passed before.

        If no label passed in one group, all of `offers` are tried together, since a label may span the groups.
        """
        deferred_names = self._home.sealings.get_deferred_names() & offers.keys()
        other_offers = {name: pending for name, pending in offers.items() if name not in deferred_names}
        if deferred_names and (other_groups := self.group_offers(other_offers)):
            return other_groups
        names = list(offers)
        if len(names) < MIN_COHORT_SIZE:
            return []
        min_size = max(MIN_COHORT_SIZE, *(pending.offer.min_cohort_size for pending in offers.values()))
        group_count = max(1, min(self._count_groups(len(names)), len(names) // min_size))
        groups = [group.tolist() for group in np.array_split(np.array(names), group_count)]
        failed_tag_sets = self._home.sealings.list_empty_admissions()

        def has_failed(group: list[str]) -> bool:
            return any(tags.issuperset(offers[name].tag for name in group) for tags in failed_tag_sets)

        if any(map(has_failed, groups)):
            groups = [names[:MAX_COHORT_SIZE]]
        return [group for group in groups if not has_failed(group)]

    def open_sealing(self, offers: Mapping[str, PendingOffer], connected_names: Collection[str]) -> None:
        roster = wire.Roster(public_keys=[pending.offer.public_keys for pending in offers.values()])
        record = SealingRecord(
            key=protocol.compute_roster_id(roster).hex(),
            config=self._config,
            roster=roster.SerializeToString(),
            dataset_tags=[pending.tag for pending in offers.values()],
            timeout_s=self._estimate_timeout_s(offers, connected_names),
            phase="shares",
            phase_start_time=time.time(),
            participants=list(offers),
        )
        self._home.sealings.open_sealing(record)

    def _count_groups(self, drone_count: int) -> int:
        return math.ceil(drone_count / self._home.settings.batch_drones)

    def _estimate_timeout_s(self, offers: Mapping[str, PendingOffer], connected_names: Collection[str]) -> float:
        """Return twice the longest current absence of a drone in `offers`, which estimates the docking interval.

        If the connected drones alone reach the threshold, they wait at most `give_up_s` for the others.
        """
        contact_times = get_contact_times(self._home, offers.keys() - set(connected_names))
        if not contact_times or not self._home.settings.patience_s:
            return 0
        oldest_offer_time = min(pending.offer_time for pending in offers.values())
        timeout_s = 2 * min(time.time() - max(min(contact_times), oldest_offer_time), MAX_DOCKING_INTERVAL_S)
        is_quorate = len(offers) - len(contact_times) >= protocol.get_threshold(len(offers))
        return min(timeout_s, self._home.settings.give_up_s) if is_quorate else timeout_s
