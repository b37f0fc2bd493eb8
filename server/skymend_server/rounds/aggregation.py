"""One secure aggregation over a whole sealed batch, which is retried if one of its drones drops out."""

import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from skymend_common.model.backbone import Backbone
from skymend_common.secure_aggregation import protocol
from skymend_common.secure_aggregation.aggregator import Aggregator, check_recipients, relay_shares
from skymend_common.secure_aggregation.release import ADMISSION_STEP
from skymend_common.stubs import sums_pb2 as wire
from skymend_common.training.exchange import PartialSums
from skymend_common.transport import queries
from skymend_common.transport.flower import Body, BodyT
from skymend_server.rounds import replies
from skymend_server.rounds.cohort import Cohort, format_names
from skymend_server.rounds.delivery import deliver_backbone
from skymend_server.rounds.status import WaitingError
from skymend_server.state.batches import BatchRecord

_MIN_ATTEMPT_COUNT = 5
_MAX_BACKOFF_S = 10
_MAX_CACHE_MISS_COUNT = 2
"""A node that lacks sent arrays more often has no cache, as when each message starts a process."""


class BatchUnavailableError(WaitingError):
    """Not all drones of the batch `batch_id` can take part."""

    def __init__(self, batch: BatchRecord, detail: str, missing_names: set[str]) -> None:
        reason = f"FedAvg needs all drones of batch {batch.batch_id}{detail}"
        hint = "connect them at the same time: until then, the batch counts only through its sealed totals"
        super().__init__(reason, hint, code="batch_not_whole", awaited_names=missing_names)
        self.batch_id = batch.batch_id


class _AttemptAbortedError(Exception):
    """The attempt has ended, and nothing of it was decoded."""


@dataclass(frozen=True)
class AggregationJob:
    batch: BatchRecord
    query: wire.Query
    blobs: Mapping[str, bytes] = field(default_factory=dict)
    before_unmasking: Callable[[], None] = lambda: None


class AggregationRunner:
    """`backbone` is sent to each drone that reports it missing. `on_poll` is called between attempts and waits."""

    def __init__(
        self, cohort: Cohort, backbone: Backbone | None = None, on_poll: Callable[[], object] = lambda: None
    ) -> None:
        self.cohort = cohort
        self._backbone = backbone
        self._on_poll = on_poll
        self._home = cohort.home
        self._status = cohort.status
        self._sent_digests: dict[int, set[str]] = defaultdict(set)
        self._cache_miss_counts: Counter[int] = Counter()
        self._nonce = b""

    def run_job(self, job: AggregationJob) -> PartialSums:
        """Return the released totals of `job`. Retry for `patience_s`, and at least `_MIN_ATTEMPT_COUNT` times."""
        self._on_poll()
        attempt_count = 0
        deadline = math.inf
        while attempt_count < _MIN_ATTEMPT_COUNT or time.monotonic() < deadline:
            self._status.sleep_unless_stopped(min(0.1 * attempt_count**2, _MAX_BACKOFF_S) if attempt_count > 1 else 0)
            nodes = self._wait_for_batch(job.batch)
            self._status.step = job.query.step
            self._status.cohort = list(nodes)
            try:
                totals = self._run_attempt(job, nodes)
            except _AttemptAbortedError as error:
                attempt_count += 1
                deadline = min(deadline, time.monotonic() + self._home.settings.patience_s)
                self._status.aborted_attempt_count += 1
                self._home.audit.record_event("server", "dropped a sum", f"{job.query.step}: {error}")
            else:
                self._status.completed_aggregation_count += 1
                return totals
            finally:
                self._status.phase = ""
        detail = f", and {attempt_count} attempts failed: `skymend server audit` shows why"
        raise BatchUnavailableError(job.batch, detail, set())

    def _wait_for_batch(self, batch: BatchRecord) -> dict[str, int]:
        names = set(batch.drones)
        if exclusions := self.cohort.describe_exclusions(names):
            raise BatchUnavailableError(batch, exclusions, set())
        nodes = self.cohort.wait_for_clients(names, self._home.settings.patience_s, self._on_poll)
        if missing := names - nodes.keys():
            raise BatchUnavailableError(batch, f", and lacks {format_names(missing)}", missing)
        return {name: nodes[name] for name in batch.drones}

    def _run_attempt(self, job: AggregationJob, nodes: dict[str, int]) -> PartialSums:
        self._nonce = secrets.token_bytes(16)
        roster = self._collect_keys(job, nodes)
        words, uploads = self._collect_uploads(job, nodes, roster)
        layout = queries.parse_layout(next(iter(uploads.values())).layout_json)
        aggregator = Aggregator(roster, self._home.trust_store, queries.get_segment_sizes(layout), list(nodes))
        # Each drone records the admitted labels when it unmasks them, so none may miss that.
        min_reply_count = len(nodes) if job.query.step == ADMISSION_STEP else aggregator.threshold
        seed_shares = {name: upload.shares for name, upload in uploads.items()}
        confirmations: dict[str, wire.ShareMap] = {}
        unmaskings: dict[str, wire.Unmasking] = {}

        def add_confirmation(name: str, share_map: wire.ShareMap) -> None:
            check_recipients(name, share_map, nodes)
            confirmations[name] = share_map

        def add_unmasking(name: str, unmasking: wire.Unmasking) -> None:
            aggregator.check_unmasking(unmasking)
            unmaskings[name] = unmasking

        confirmed = self._call_phase(
            "confirm", nodes, lambda name: relay_shares(seed_shares, name), wire.ShareMap, add_confirmation
        )
        _require_replies("confirm", len(confirmed), min_reply_count)
        job.before_unmasking()
        self._call_phase(
            "unmask", confirmed, lambda name: relay_shares(confirmations, name), wire.Unmasking, add_unmasking
        )
        unmaskings = replies.select_majority(unmaskings, lambda unmasking: tuple(unmasking.released_blocks))
        _require_replies("unmask", len(unmaskings), min_reply_count)
        return queries.unflatten_blocks(aggregator.unmask_segments(words, unmaskings), layout)

    def _collect_keys(self, job: AggregationJob, nodes: dict[str, int]) -> wire.Roster:
        request = wire.KeysRequest(
            query=job.query.SerializeToString(deterministic=True),
            batch_key=job.batch.key,
            nonce=self._nonce,
            labels=list(job.batch.sample_counts),
        )
        aggregation_id = protocol.compute_aggregation_id(request)
        public_keys: dict[str, wire.SignedPublicKeys] = {}

        def add_response(name: str, response: wire.KeysResponse) -> None:
            if not response.missing_digests:
                replies.check_public_keys(name, response.public_keys, aggregation_id, self._home.trust_store)
                public_keys[name] = response.public_keys

        accepted = self._call_phase("keys", nodes, request, wire.KeysResponse, add_response)
        if self._backbone and (retry_nodes := {name: nodes[name] for name in accepted.keys() - public_keys.keys()}):
            retry_nodes = deliver_backbone(self.cohort, retry_nodes, self._backbone)
            self._call_phase("keys", retry_nodes, request, wire.KeysResponse, add_response)
        _require_replies("keys", len(public_keys), len(nodes))
        return wire.Roster(public_keys=[public_keys[name] for name in nodes])

    def _collect_uploads(
        self, job: AggregationJob, nodes: dict[str, int], roster: wire.Roster
    ) -> tuple[np.ndarray, dict[str, wire.Upload]]:
        """Return the sum of the masked inputs, and each drone's upload without its input."""
        uploads: dict[str, wire.Upload] = {}
        words_by_layout: dict[str, np.ndarray] = {}

        def build_request(name: str) -> wire.UploadRequest:
            sent_digests = self._sent_digests[nodes[name]]
            blobs = {digest: blob for digest, blob in job.blobs.items() if digest not in sent_digests}
            if self._cache_miss_counts[nodes[name]] < _MAX_CACHE_MISS_COUNT:
                sent_digests.update(blobs)
            return wire.UploadRequest(roster=roster, blobs=blobs)

        def add_upload(name: str, upload: wire.Upload) -> None:
            if upload.missing_digests:
                self._cache_miss_counts[nodes[name]] += 1
                self._sent_digests[nodes[name]].clear()
                return
            words = replies.extract_words(upload)
            check_recipients(name, upload.shares, nodes)
            if upload.layout_json in words_by_layout:
                words_by_layout[upload.layout_json] += words
            else:
                words_by_layout[upload.layout_json] = words.copy()
            # A parsed message keeps the memory of its removed fields, so it is copied.
            uploads[name] = wire.Upload.FromString(upload.SerializeToString())

        accepted = self._call_phase("upload", nodes, build_request, wire.Upload, add_upload)
        if retry_nodes := {name: nodes[name] for name in accepted.keys() - uploads.keys()}:
            self._call_phase("upload", retry_nodes, build_request, wire.Upload, add_upload)
        agreeing = replies.select_majority(uploads, lambda upload: upload.layout_json)
        for name in uploads.keys() - agreeing.keys():
            self.cohort.exclude_client(name, replies.LAYOUT_MISMATCH_REASON)
        _require_replies("upload", len(agreeing), len(nodes))
        return words_by_layout.popitem()[1], uploads

    def _call_phase(
        self,
        phase: str,
        nodes: Mapping[str, int],
        body: Body | Callable[[str], Body],
        reply_type: type[BodyT],
        on_reply: Callable[[str, BodyT], object],
    ) -> dict[str, int]:
        self._status.phase = phase
        return self.cohort.call_clients(f"train.{phase}", nodes, body, reply_type, on_reply, self._nonce.hex())


def _require_replies(phase: str, reply_count: int, min_reply_count: int) -> None:
    if reply_count < min_reply_count:
        raise _AttemptAbortedError(f"the {phase} phase needs {min_reply_count} replies, got {reply_count}")
