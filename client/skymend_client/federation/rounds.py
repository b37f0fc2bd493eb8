"""A drone's side of an aggregation over a sealed batch, such as a FedAvg round."""

import math
from collections import Counter
from collections.abc import Mapping

from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.federation.uploads import build_count_blocks, mask_blocks
from skymend_client.state.batches import Batch
from skymend_client.state.home import DroneHome
from skymend_common.model.tensors import Arrays
from skymend_common.privacy.accounting import compute_epsilon
from skymend_common.privacy.statistics import add_noise
from skymend_common.secure_aggregation import protocol, release
from skymend_common.secure_aggregation.client import AggregationClient, OutOfOrderError
from skymend_common.stubs import sums_pb2 as wire
from skymend_common.training.exchange import PartialSums
from skymend_common.transport import queries
from skymend_common.transport.flower import Body, Message, unpack_body
from skymend_common.utils.errors import FleetError

_MAX_BLOB_CACHE_BYTES = 32 << 20
_MIN_NOISE_MULTIPLIER = 0.01
_BUDGET_DELTA = 1e-5


class RoundResponder:
    """It holds only caches. The secrets are in the state of the client that each call is given."""

    def __init__(self, home: DroneHome, dataset: LocalDataset) -> None:
        self._home = home
        self._dataset = dataset
        self._blob_cache: dict[str, bytes] = {}
        self._array_cache: Arrays = {}

    def build_reply(self, phase: str, message: Message, client: AggregationClient) -> Body:
        request = wire.KeysRequest.FromString(client.state.request)
        if phase == "keys":
            return self._start_aggregation(unpack_body(message, wire.KeysRequest), request.nonce, client)
        if not request.nonce or message.metadata.group_id != request.nonce.hex():
            raise OutOfOrderError(
                "a message belongs to another aggregation: it is a replay, or this drone has restarted",
                code="aggregation_nonce_mismatch",
            )
        if phase == "upload":
            return self._upload_response(request, unpack_body(message, wire.UploadRequest), client)
        if phase == "confirm":
            return client.confirm_survivors(unpack_body(message, wire.ShareMap))
        if phase == "unmask":
            return self._reveal_shares(request, unpack_body(message, wire.ShareMap), client)
        raise FleetError(f"only a sealing has the {phase} phase", code="aggregation_out_of_order")

    def _start_aggregation(self, request: wire.KeysRequest, last_nonce: bytes, client: AggregationClient) -> Body:
        if request.nonce == last_nonce:
            raise OutOfOrderError("this query's nonce was just used: it is a replay", code="aggregation_nonce_reused")
        query = queries.parse_query(request.query)
        self._check_query(query, request)
        if missing_digests := self._dataset.find_missing_blobs(query.run_config.backbone_digest, {}):
            return wire.KeysResponse(missing_digests=missing_digests)
        public_keys = client.advertise_keys(protocol.compute_aggregation_id(request))
        client.state.request = request.SerializeToString()
        return wire.KeysResponse(public_keys=public_keys)

    def _check_query(self, query: wire.Query, request: wire.KeysRequest) -> Batch:
        """Return the batch of `request`, if `query` covers the same images as that batch's other totals."""
        batch = self._home.ledger.batches.get_batch(request.batch_key)
        if batch is None or batch.drones is None:
            raise FleetError("it has no record of sealing this batch", code="batch_unknown")
        if queries.parse_settings(query).get("held_out", batch.held_out) != batch.held_out:
            raise FleetError(
                f"the batch was sealed with held_out {batch.held_out:g}, and another value would expose a few images",
                code="batch_held_out_changed",
            )
        if not query.noise_multiplier and query.step != release.ADMISSION_STEP and list(request.labels) != batch.labels:
            raise FleetError("the query does not name the batch's admitted labels", code="batch_labels_mismatch")
        self._check_privacy_budget(batch.key, query.noise_multiplier)
        return batch

    def _upload_response(
        self, request: wire.KeysRequest, upload_request: wire.UploadRequest, client: AggregationClient
    ) -> wire.Upload:
        query = queries.parse_query(request.query)
        if missing_digests := self._update_blob_cache(query, upload_request.blobs):
            return wire.Upload(missing_digests=missing_digests)
        batch = self._check_query(query, request)
        client.accept_batch(upload_request.roster, batch.drones or ())
        blocks = self._compute_blocks(query, batch)
        if query.noise_multiplier:
            threshold = protocol.get_threshold(len(client.state.names))
            blocks = add_noise(blocks["all"].arrays, query.noise_multiplier, threshold)
        upload = mask_blocks(client, blocks, self._dataset.get_consent(batch.key), query.weighted)
        if query.noise_multiplier:  # The peers can unmask the total without any further reply from this drone.
            self._home.ledger.record_noise(batch.key, query.noise_multiplier)
        return upload

    def _compute_blocks(self, query: wire.Query, batch: Batch) -> PartialSums:
        images = self._home.ledger.batches.list_images(batch.key)
        request = queries.decode_query(query, self._blob_cache, self._array_cache)
        if query.step == release.ADMISSION_STEP and not query.noise_multiplier:
            sizes = self._dataset.count_batch_groups(batch.key, images, batch.held_out)
            return build_count_blocks({label: sizes.get((label, False), 0) for label in request.settings["labels"]})
        return self._dataset.compute_response(batch.key, images, request, is_private=bool(query.noise_multiplier))

    def _reveal_shares(
        self, request: wire.KeysRequest, count_shares: wire.ShareMap, client: AggregationClient
    ) -> wire.Unmasking:
        totals = client.reconstruct_counts(count_shares)
        released = release.select_releasable_blocks(totals, client.state.min_sample_counts)
        query = queries.parse_query(request.query)
        if query.step == release.ADMISSION_STEP and self._check_query(query, request).labels is None:
            requested_labels = list(dict.fromkeys(queries.parse_settings(query)["labels"]))
            labels = [requested_labels[index] for index in released]
            excluded_ids = self._dataset.find_batch_ids_outside(request.batch_key, {(label, False) for label in labels})
            self._home.ledger.batches.admit_labels(request.batch_key, labels, excluded_ids)
        unmasking = wire.Unmasking(released_blocks=released, shares=client.reveal_shares(released))
        client.state.CopyFrom(wire.ClientState(request=client.state.request))
        return unmasking

    def _check_privacy_budget(self, batch_key: str, noise_multiplier: float) -> None:
        if noise_multiplier and not _MIN_NOISE_MULTIPLIER <= noise_multiplier < math.inf:
            raise FleetError(
                f"noise_multiplier must be finite and at least {_MIN_NOISE_MULTIPLIER}, got {noise_multiplier:g}",
                code="privacy_noise_out_of_range",
            )
        if not (epsilon_budget := self._home.settings.epsilon_budget):
            return
        if not noise_multiplier:
            raise FleetError(
                "its owner requires differential privacy: set epsilon_per_run in server.toml",
                code="drone_privacy_required",
            )
        releases = self._home.ledger.count_noise_multipliers(batch_key) + Counter([noise_multiplier])
        if compute_epsilon(releases, _BUDGET_DELTA) > epsilon_budget:
            raise FleetError(
                f"its owner's privacy budget of {epsilon_budget:g} is spent", code="drone_privacy_budget_spent"
            )

    def _update_blob_cache(self, query: wire.Query, blobs: Mapping[str, bytes]) -> list[str]:
        """Add the arrays of `query` from `blobs` to the LRU cache, evict others, and return the missing digests."""
        cache = self._blob_cache
        required_digests = dict.fromkeys(array.digest for array in query.arrays)
        for digest in required_digests:
            if digest in cache:
                cache[digest] = cache.pop(digest)
            elif digest in blobs and queries.hash_blob(blob := blobs[digest]) == digest:
                cache[digest] = blob
        cache_bytes = sum(map(len, cache.values()))
        for digest in list(cache):
            if cache_bytes > _MAX_BLOB_CACHE_BYTES and digest not in required_digests:
                cache_bytes -= len(cache.pop(digest))
        return [digest for digest in required_digests if digest not in cache]
