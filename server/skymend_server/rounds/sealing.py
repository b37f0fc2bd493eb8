"""One sealing, as a stored state machine: each phase waits on the server until enough drones have replied."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from skymend_common.model.recipe import Recipe
from skymend_common.secure_aggregation import fixed_point, protocol
from skymend_common.secure_aggregation.aggregator import Aggregator, check_recipients, relay_shares
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE
from skymend_common.stubs import sums_pb2 as wire
from skymend_common.training.exchange import PartialSums
from skymend_common.training.steps import Step
from skymend_common.transport import queries
from skymend_common.transport.flower import Body, BodyT
from skymend_common.utils.errors import FleetError
from skymend_common.utils.heap import release_free_memory
from skymend_server.rounds import replies
from skymend_server.rounds.batch_totals import build_batch_request, compute_sealing_key
from skymend_server.rounds.cohort import Cohort, format_names, get_contact_times
from skymend_server.state.sealings import SealingRecord

SEALING_PHASES = ("shares", "admit", "upload", "confirm", "unmask")
"""In order. "abort" can follow any of them, and "settle" then tells the drones the outcome."""
_MAX_TIMEOUT_COUNT = 4
_MAX_UPLOADS_IN_FLIGHT = 4
_REPLY_TYPES: Mapping[str, type[Body]] = {
    "shares": wire.ShareMap,
    "admit": wire.ShareMap,
    "upload": wire.Upload,
    "confirm": wire.ShareMap,
    "unmask": wire.Unmasking,
    "abort": wire.Vote,
    "settle": wire.Empty,
}


class Sealing:
    def __init__(self, cohort: Cohort, record: SealingRecord) -> None:
        self._cohort = cohort
        self._home = cohort.home
        self._store = cohort.home.sealings
        self._roster = wire.Roster.FromString(record.roster)
        self._threshold = protocol.get_threshold(len(self._roster.public_keys))
        self.record = record

    def list_pending_names(self) -> set[str]:
        """Return the participants that have not replied to the current phase."""
        return set(self.record.participants) - self._store.get_replied_names(self.record.key, self.record.phase)

    def get_deadline(self) -> float:
        """Return when the current phase stops waiting for absent drones, in seconds since the epoch.

        A drone that docks may need several dockings for one reply, so each extends the deadline, up to a limit.
        """
        start_time = self.record.phase_start_time
        timeout_s = self.record.timeout_s
        contact_times = get_contact_times(self._home, self.list_pending_names()) if timeout_s else []
        docking_deadline = min(
            max([start_time, *contact_times]) + timeout_s, start_time + _MAX_TIMEOUT_COUNT * timeout_s
        )
        return max(docking_deadline, max(start_time, self._cohort.status.start_time) + self._home.settings.patience_s)

    def call_drones(self, nodes: Mapping[str, int]) -> dict[str, int]:
        """Send the current phase to `nodes`, store their replies, and return those that were accepted."""
        record = self.record
        status = self._cohort.status
        check_reply = self._make_reply_check()

        def save_reply(name: str, reply: Body) -> None:
            words = check_reply(name, reply)
            self._store.save_reply(record.key, record.phase, name, reply.SerializeToString(), words or b"")

        if not status.is_running:
            status.step = Step.SEAL
            status.phase = record.phase
            status.cohort = record.participants
        if not status.is_running and record.phase in SEALING_PHASES:
            status.set_state("training")
            status.report_progress("Sealing a batch", SEALING_PHASES.index(record.phase), len(SEALING_PHASES))
        try:
            if record.phase != "upload" or len(nodes) <= _MAX_UPLOADS_IN_FLIGHT:
                return self._call_phase(nodes, self._make_request(), save_reply)
            # All drones compute at once, and their large uploads are then fetched a few at a time.
            prepared = list(self._call_phase(nodes, self._make_request(defer_reply=True), lambda *reply: None).items())
            accepted: dict[str, int] = {}
            for start in range(0, len(prepared), _MAX_UPLOADS_IN_FLIGHT):
                group = dict(prepared[start : start + _MAX_UPLOADS_IN_FLIGHT])
                accepted |= self._call_phase(group, wire.UploadRequest(), save_reply)
                release_free_memory()
            return accepted
        finally:
            status.phase = ""

    def end_phase(self, spare_offer_count: int) -> bool:
        """Start the next phase if the current one is complete, and return whether it was.

        Below the threshold a phase outlasts its deadline, unless `spare_offer_count` other drones allow a new sealing.
        """
        phase = self.record.phase
        pending = self.list_pending_names()
        if phase == "settle":
            if not pending:
                self._store.delete_sealing(self.record.key)
            return not pending
        if phase == "abort":
            return self._end_abort_phase()
        awaited = pending & self._home.members.get_active_fingerprints().keys()
        if phase == "unmask":
            return self._end_unmask_phase(len(awaited))
        awaited -= self._cohort.exclusion_reasons.keys()
        replied = set(self.record.participants) - pending
        is_reachable = len(replied) + len(awaited) >= self._threshold
        if is_reachable and awaited:
            is_useful = len(replied) >= self._threshold or len(replied) + spare_offer_count >= MIN_COHORT_SIZE
            if time.time() < self.get_deadline() or not is_useful:
                return False
        if phase == "upload" and len(replied) >= self._threshold:
            self._end_upload_phase()
        elif len(replied) >= self._threshold:
            self._start_phase(SEALING_PHASES[SEALING_PHASES.index(phase) + 1], replied)
        else:
            self._abort_sealing(f"the {phase} phase needs {self._threshold} replies, and lacks {format_names(pending)}")
        if pending and self.record.phase in SEALING_PHASES and self.record.phase != phase:
            self._home.audit.record_event("server", "goes on without", format_names(pending), logging.WARNING)
        return True

    def _call_phase(
        self, nodes: Mapping[str, int], body: Body | Callable[[str], Body], on_reply: Callable[[str, Body], object]
    ) -> dict[str, int]:
        phase = self.record.phase
        group_id = protocol.SEALING_GROUP_PREFIX + self.record.key
        return self._cohort.call_clients(f"train.{phase}", nodes, body, _REPLY_TYPES[phase], on_reply, group_id)

    def _make_request(self, defer_reply: bool = False) -> Body | Callable[[str], Body]:
        phase = self.record.phase
        if phase == "shares":
            return self._roster
        if phase == "abort":
            return wire.Empty()
        if phase == "settle":
            return wire.Outcome.FromString(self.record.outcome)
        if phase == "confirm":
            share_maps = {name: upload.shares for name, upload in self._load_survivor_uploads().items()}
        else:
            share_maps = self._load_replies(SEALING_PHASES[SEALING_PHASES.index(phase) - 1], wire.ShareMap)
        if phase == "upload":
            return lambda name: wire.UploadRequest(count_shares=relay_shares(share_maps, name), defer_reply=defer_reply)
        return lambda name: relay_shares(share_maps, name)

    def _make_reply_check(self) -> Callable[[str, Any], bytes | None]:
        """Return a function that validates a reply to the current phase, and extracts an upload's masked input."""
        record = self.record
        aggregator = self._create_aggregator() if record.phase == "unmask" else None
        recipients = {"shares": record.participants, "confirm": record.survivors}.get(record.phase)
        recipients = recipients or list(self._store.get_replied_names(record.key, "shares"))

        def check_vote(name: str, vote: wire.Vote, survivors: Iterable[str]) -> None:
            if protocol.verify_vote(vote, record.key, survivors, self._home.trust_store).name != name:
                raise FleetError("it sent another drone's vote", code="aggregation_signer_mismatch")

        def check_reply(name: str, reply: Any) -> bytes | None:
            if isinstance(reply, wire.ShareMap):
                check_recipients(name, reply, recipients)
            elif isinstance(reply, wire.Upload) and reply.layout_json:
                check_recipients(name, reply.shares, recipients)
                return replies.extract_words(reply).tobytes()
            elif aggregator and reply.HasField("vote"):
                aggregator.check_unmasking(reply)
                check_vote(name, reply.vote, record.survivors)
            elif isinstance(reply, wire.Vote) and reply.signature:
                check_vote(name, reply, [])
            return None

        return check_reply

    def _end_upload_phase(self) -> None:
        uploads = self._load_replies("upload", wire.Upload)
        agreeing = replies.select_majority(uploads, lambda upload: (upload.layout_json, *upload.labels))
        for name in uploads.keys() - agreeing.keys():
            self._cohort.exclude_client(name, replies.LAYOUT_MISMATCH_REASON)
        if not next(iter(agreeing.values())).layout_json:
            self._store.record_empty_admission(self.record.dataset_tags)
            self._abort_sealing("no label has enough images and drones", is_failure=False)
        elif len(agreeing) < self._threshold:
            self._abort_sealing(f"only {len(agreeing)} drones uploaded the same layout")
        else:
            self._start_phase("confirm", agreeing, survivors=sorted(agreeing))

    def _end_unmask_phase(self, awaited_count: int) -> bool:
        """This phase has no deadline: the drones that revealed their shares cannot vote to abort."""
        unmaskings = self._load_replies("unmask", wire.Unmasking)
        unmaskings = {name: unmasking for name, unmasking in unmaskings.items() if unmasking.HasField("vote")}
        unmaskings = replies.select_majority(unmaskings, lambda unmasking: tuple(unmasking.released_blocks))
        if len(unmaskings) >= self._threshold:
            self._store_batch(unmaskings)
            self._start_settlement(self.record.survivors, [unmasking.vote for unmasking in unmaskings.values()])
        elif len(unmaskings) + awaited_count < self._threshold:
            # The same roster would fail in the same way, if for example a drone's disk stays full.
            if dropped_names := set(self._list_roster_names()) - set(self.record.survivors):
                self._store.defer_drones(dropped_names)
            elif not self.list_pending_names():
                self._store.record_empty_admission(self.record.dataset_tags)
            self._abort_sealing("too few drones unmask it, as when a label no longer passes among the survivors")
        else:
            return False
        return True

    def _end_abort_phase(self) -> bool:
        votes = [vote for vote in self._load_replies("abort", wire.Vote).values() if vote.signature]
        if is_decided := len(votes) >= protocol.get_abort_threshold(len(self._roster.public_keys)):
            self._start_settlement([], votes)
        return is_decided

    def _store_batch(self, unmaskings: Mapping[str, wire.Unmasking]) -> None:
        """Store the batch even if its sum is corrupt, since the drones cannot take their images back."""
        record = self.record
        config = wire.SealingConfig.FromString(record.config)
        recipe = Recipe.model_validate_json(config.recipe_json)
        upload = self._load_survivor_uploads()[record.survivors[0]]
        words = np.frombuffer(self._store.load_words(record.key, record.survivors[0]), fixed_point.WORD_DTYPE).copy()
        for name in record.survivors[1:]:
            words += np.frombuffer(self._store.load_words(record.key, name), fixed_point.WORD_DTYPE)
        totals: PartialSums = {}
        try:
            segments = self._create_aggregator().unmask_segments(words, unmaskings)
            totals = queries.unflatten_blocks(segments, queries.parse_layout(upload.layout_json))
        except FleetError as error:
            self._home.audit.record_event("server", "dropped a sum", f"{Step.SEAL}: {error}", logging.WARNING)
        sample_counts = dict.fromkeys(upload.labels, 0) | replies.pop_sample_counts(totals)
        client_count = len(self._store.get_replied_names(record.key, "shares"))
        batch_id = self._home.batches.add_batch(
            record.key,
            record.survivors,
            sample_counts,
            recipe.held_out,
            config.private,
            compute_sealing_key(recipe, config.backbone_digest),
            totals or None,
            build_batch_request(recipe, upload.labels, client_count).settings,
        )
        self._cohort.status.completed_aggregation_count += 1
        self._home.audit.record_event("server", "sealed batch", f"{batch_id} with {format_names(record.survivors)}")

    def _abort_sealing(self, reason: str, is_failure: bool = True) -> None:
        """End the sealing. Drones that may have uploaded need votes before they free their images."""
        if self.record.uploaders:
            self._start_phase("abort", self._list_roster_names())
        else:
            self._store.delete_sealing(self.record.key)
        self._cohort.status.aborted_attempt_count += is_failure
        self._home.audit.record_event("server", "sealed no batch", reason)

    def _start_settlement(self, survivors: list[str], votes: list[wire.Vote]) -> None:
        outcome = wire.Outcome(survivors=survivors, votes=votes)
        self._start_phase("settle", self.record.uploaders, outcome=outcome.SerializeToString())

    def _start_phase(self, phase: str, participants: Iterable[str], **changes: object) -> None:
        names = sorted(participants)
        changes |= {"phase": phase, "phase_start_time": time.time(), "participants": names}
        self.record = self.record.model_copy(update=changes | ({"uploaders": names} if phase == "upload" else {}))
        self._store.update_sealing(self.record)

    def _list_roster_names(self) -> list[str]:
        return [self._home.trust_store.verify_membership(keys.membership).name for keys in self._roster.public_keys]

    def _create_aggregator(self) -> Aggregator:
        survivors = self.record.survivors
        layout = queries.parse_layout(self._load_survivor_uploads()[survivors[0]].layout_json)
        dropped = self._store.get_replied_names(self.record.key, "shares") - set(survivors)
        return Aggregator(self._roster, self._home.trust_store, queries.get_segment_sizes(layout), survivors, dropped)

    def _load_survivor_uploads(self) -> dict[str, wire.Upload]:
        uploads = self._load_replies("upload", wire.Upload)
        return {name: uploads[name] for name in self.record.survivors}

    def _load_replies(self, phase: str, reply_type: type[BodyT]) -> dict[str, BodyT]:
        contents = self._store.load_replies(self.record.key, phase)
        return {name: reply_type.FromString(content) for name, content in contents.items()}
