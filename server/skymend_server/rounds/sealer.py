"""Opens sealings from the drones' offers, advances them with the drones that are connected, and says what they lack."""

import math
import time
from collections.abc import Mapping

from skymend_common.model.backbone import Backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE
from skymend_common.stubs.sums_pb2 import SealingConfig
from skymend_server.rounds.cohort import Cohort, format_names, get_enrolment_error
from skymend_server.rounds.offers import MAX_DOCKING_INTERVAL_S, OfferPool, PendingOffer
from skymend_server.rounds.sealing import SEALING_PHASES, Sealing
from skymend_server.rounds.status import WaitingError

_EXCLUSIVE_PHASES = ("shares", "admit", "upload")
"""A request for an offer ends a drone's sealings in these phases, so their participants get none."""
_MIN_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30
_BACKGROUND_INTERVAL_S = 2
_RETRY_INTERVAL_S = 5


class Sealer:
    """It keeps no state that a restart would lose. Unless `may_open`, it only collects offers and ends sealings."""

    def __init__(
        self,
        cohort: Cohort,
        config: SealingConfig,
        backbone: Backbone | None,
        may_open: bool = True,
        is_requested: bool = True,
    ) -> None:
        self.cohort = cohort
        self._home = cohort.home
        self._pool = OfferPool(cohort, config, backbone)
        self._may_open = may_open
        self._is_requested = is_requested
        self._answered_nodes: dict[str, int] = {}
        """The nodes whose offer, or lack of one, is up to date."""
        self._backoffs: dict[tuple[str, int], tuple[float, float]] = {}
        """The next call's time and the last delay, by sealing key and node ID, after a failed call."""
        self._next_background_time = 0.0

    def advance_sealings(self) -> None:
        """Exchange messages with the connected drones, until every sealing waits for one that is absent."""
        while self._take_step():
            self.cohort.status.sleep_unless_stopped(0)

    def advance_periodically(self) -> None:
        """Call `advance_sealings` at most every few seconds, so that a drone which docks during a run is served."""
        if time.monotonic() >= self._next_background_time:
            self.advance_sealings()
            self._next_background_time = time.monotonic() + _BACKGROUND_INTERVAL_S

    def get_unsettled_keys(self) -> set[str]:
        """Return the keys of the batches with a drone that does not know yet that it is sealed."""
        return {
            sealing.record.key
            for sealing in self._list_sealings()
            if sealing.list_pending_names() & {*sealing.record.survivors}
        }

    def list_unanswered_names(self) -> set[str]:
        """Return the members and invited drones that have neither offered, nor declined on their current connection."""
        nodes = self.cohort.get_ready_nodes()
        declined = {name for name, node_id in self._answered_nodes.items() if nodes.get(name) == node_id}
        busy = {
            name
            for sealing in self._list_sealings()
            if sealing.record.phase in SEALING_PHASES
            for name in sealing.record.participants
        }
        expected = self._home.members.get_expected_names() - self.cohort.exclusion_reasons.keys()
        return expected - declined - busy - self._pool.load_offers().keys()

    def get_pending_error(self) -> WaitingError | None:
        """Return what a sealing that is in progress or about to open waits for, if there is one."""
        errors = []
        for sealing in self._list_sealings():
            phase = sealing.record.phase
            if phase in SEALING_PHASES:
                names = sealing.list_pending_names()
                retry_s = sealing.get_deadline() - time.time()
                retry_s = retry_s if phase != "unmask" and retry_s > 0 else math.inf
                if names & self.cohort.get_ready_nodes().keys():  # Its reply failed, as when its disk is full.
                    retry_s = min(retry_s, _RETRY_INTERVAL_S)
                errors.append(
                    WaitingError(
                        f"sealing a batch waits for {format_names(names)}, in phase {SEALING_PHASES.index(phase) + 1} "
                        f"of {len(SEALING_PHASES)}{self.cohort.describe_exclusions(names)}",
                        "connect them, in any order and at any time, or revoke a drone that is lost",
                        code="sealing_awaits_drones",
                        awaited_names=names,
                        retry_s=retry_s,
                    )
                )
        offers = self._load_usable_offers()
        if self._may_open and self._pool.group_offers(offers):
            names = self.list_unanswered_names()
            errors.append(
                WaitingError(
                    f"{len(offers)} drones have new images, and their batch waits briefly "
                    f"for {format_names(names) or 'any more'}",
                    "connect them, or wait for the timeout" if names else "wait a moment",
                    code="sealing_awaits_offers",
                    awaited_names=names,
                    retry_s=max(0, self._get_opening_time(offers, self.cohort.get_ready_nodes()) - time.time()),
                )
            )
        return min(errors, key=lambda error: error.retry_s, default=None)

    def has_offers_or_rejections(self) -> bool:
        return bool(self._pool.load_offers() or self.cohort.exclusion_reasons)

    def get_idle_error(self) -> WaitingError:
        """Return why no sealing opens."""
        if enrolment_error := get_enrolment_error(self._home):
            return enrolment_error
        offers = self._load_usable_offers()
        if self._pool.group_offers(offers):
            return WaitingError(
                f"{len(offers)} drones have new images, and no batch is sealed without a request",
                "run `skymend server train`",
                code="training_not_requested",
            )
        details = self.cohort.describe_exclusions()
        if demanding_names := self._pool.load_offers().keys() - offers.keys():
            details += f"; the owners of {format_names(demanding_names)} require more drones in a batch"
        if unanswered_names := self.list_unanswered_names():
            details += f"; no answer yet from {format_names(unanswered_names)}"
        if len(offers) >= MIN_COHORT_SIZE:
            return WaitingError(
                f"no label has {MIN_SAMPLE_COUNT} new training images across {MIN_COHORT_SIZE} drones{details}",
                "add images of the same label on more drones, or have its owners run "
                "`skymend drone configure --share-rare-labels`",
                code="batch_no_label_admitted",
                awaited_names=unanswered_names,
            )
        return WaitingError(
            f"{len(offers)} of the {MIN_COHORT_SIZE} required drones have new images{details}",
            f"add images on {MIN_COHORT_SIZE - len(offers)} more, at least {MIN_SAMPLE_COUNT} of a label in all"
            + (", or connect the drones that have not answered" if unanswered_names else ""),
            code="batch_too_few_drones",
            awaited_names=unanswered_names,
        )

    def _take_step(self) -> bool:
        """Send what can be sent, end the phases that are complete, and return whether anything changed."""
        has_changed = False
        for sealing in self._list_sealings():
            has_changed |= self._advance_sealing(sealing)
        nodes = self.cohort.get_ready_nodes()
        busy_names = {
            name
            for sealing in self._list_sealings()
            if sealing.record.phase in _EXCLUSIVE_PHASES
            for name in sealing.record.participants
        }
        unasked = {
            name: node
            for name, node in nodes.items()
            if name not in busy_names and self._answered_nodes.get(name) != node
        }
        if unasked := self._select_due_nodes("", unasked):
            answered = self._pool.collect_offers(unasked)
            self._delay_failed_nodes("", unasked, answered)
            self._answered_nodes |= answered
            has_changed |= bool(answered)
        return has_changed or (self._may_open and self._open_sealings(nodes))

    def _advance_sealing(self, sealing: Sealing) -> bool:
        key = sealing.record.key
        phase = sealing.record.phase
        pending_names = sealing.list_pending_names()
        nodes = self.cohort.get_ready_nodes(include_excluded=phase not in (*_EXCLUSIVE_PHASES, "confirm"))
        if nodes := self._select_due_nodes(key, {name: nodes[name] for name in pending_names & nodes.keys()}):
            self._delay_failed_nodes(key, nodes, accepted := sealing.call_drones(nodes))
            for name in accepted if phase == "settle" else ():  # An abort has freed its images.
                self._answered_nodes.pop(name, None)
            if nodes.keys() - accepted.keys():  # A drone that dropped out may have reconnected during the call.
                return True
        return sealing.end_phase(len(self._pool.load_offers())) or bool(nodes)

    def _open_sealings(self, nodes: Mapping[str, int]) -> bool:
        offers = self._load_usable_offers()
        if not (groups := self._pool.group_offers(offers)):
            return False
        if time.time() < self._get_opening_time(offers, nodes):
            return False
        for group in groups:
            self._pool.open_sealing({name: offers[name] for name in group}, nodes)
            for name in group:
                self._answered_nodes.pop(name, None)
        return True

    def _get_opening_time(self, offers: Mapping[str, PendingOffer], nodes: Mapping[str, int]) -> float:
        """Return until when `offers` wait for more images or drones, which could not form a batch on their own.

        They wait `settle_s` for the other drones, or as long again as they took to arrive if drones dock in turn.
        Connected drones that add to earlier batches wait until their images have stopped changing.
        """
        settings = self._home.settings
        offer_times = sorted(pending.offer_time for pending in offers.values())
        is_connected = offers.keys() <= nodes.keys()
        if not is_connected and settings.settle_s and self.list_unanswered_names():
            span_s = min(offer_times[-1] - offer_times[0], MAX_DOCKING_INTERVAL_S)
            return offer_times[-1] + max(settings.settle_s, span_s)
        may_grow = is_connected and not self._is_requested and self._home.batches.list_batches()
        if may_grow or self.list_unanswered_names():
            return min(offer_times[-1], offer_times[MIN_COHORT_SIZE - 1] + settings.check_every_s) + settings.settle_s
        return 0

    def _load_usable_offers(self) -> dict[str, PendingOffer]:
        """Return the offers, without those whose owners require more drones than there are."""
        offers = self._pool.load_offers()
        while names := [
            name for name in offers if offers[name].offer.min_cohort_size > max(len(offers), MIN_COHORT_SIZE)
        ]:
            offers = {name: pending for name, pending in offers.items() if name not in names}
        return offers

    def _list_sealings(self) -> list[Sealing]:
        return [Sealing(self.cohort, record) for record in self._home.sealings.list_sealings()]

    def _select_due_nodes(self, key: str, nodes: Mapping[str, int]) -> dict[str, int]:
        now = time.monotonic()
        return {name: node for name, node in nodes.items() if now >= self._backoffs.get((key, node), (0, 0))[0]}

    def _delay_failed_nodes(self, key: str, nodes: Mapping[str, int], accepted: Mapping[str, int]) -> None:
        for name, node_id in nodes.items():
            _, delay_s = self._backoffs.pop((key, node_id), (0, 0))
            if name not in accepted:
                delay_s = min(max(2 * delay_s, _MIN_BACKOFF_S), _MAX_BACKOFF_S)
                self._backoffs[key, node_id] = time.monotonic() + delay_s, delay_s
