"""A drone's labelled images: the unsealed ones in its owner's directories, and its copies of each batch's."""

import hmac
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import psutil
from threadpoolctl import threadpool_limits

from skymend_client.federation.dataset_index import DatasetIndex
from skymend_client.federation.image_copies import ImageCopies
from skymend_client.federation.pause import PausedError, check_not_paused
from skymend_client.federation.pinned_backbone import PinnedBackbone
from skymend_client.federation.private_responses import compute_bounded_response, select_private_examples
from skymend_client.federation.sealing_config import parse_config
from skymend_client.state.batches import BatchImage
from skymend_client.state.home import DroneHome
from skymend_client.training.adaptation import transfer_support_set
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import Example
from skymend_common.model.labels import enumerate_labels
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.secure_aggregation.cohort_sizes import MAX_COHORT_SIZE, MIN_COHORT_SIZE
from skymend_common.secure_aggregation.release import Consent, LegacyRelease
from skymend_common.stubs.sums_pb2 import ModelDelivery
from skymend_common.training.exchange import PartialSums, Request
from skymend_common.training.sealing import build_sealing_request
from skymend_common.training.steps import CNN_STEPS
from skymend_common.utils.errors import FleetError, InputError
from skymend_common.utils.heap import release_free_memory
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)
LOADING_DETAIL = "it is reading its images"
_RUN_IDLE_TIMEOUT_S = 120
_PROGRESS_INTERVAL_S = 0.2

Group = tuple[str, bool]
"""The unit of admission: a label, and whether a run from before batches covered the images."""


class LocalDataset:
    def __init__(self, home: DroneHome, progress: ProgressCallback = no_op_progress) -> None:
        self._home = home
        self._progress = progress
        self._index = DatasetIndex()
        self._lock = threading.RLock()
        self._backbone = PinnedBackbone(home)
        self._copies = ImageCopies(home.directory / "batches")
        self._clients: dict[str, tuple[object, LocalClient]] = {}
        """The training client of each batch, and of the unsealed images under "", with its cache key."""
        self._last_query_time = -math.inf
        self._next_progress_time = 0.0
        self._prepared_key: object = None
        self._unreadable_ids: set[str] = set()
        self.examples: dict[str, Example] = {}
        """The result of the latest scan, by sample ID."""
        self.unsealed_count = 0
        self.dataset_tag = b""
        """A keyed hash of the unsealed images and the owner's settings, or empty if no image is unsealed."""
        self.last_error = LOADING_DETAIL
        """Why the drone cannot take part. It is sent to the server, so it names no file."""
        self.on_prepared: Callable[[], None] = lambda: None

    def refresh_features(self) -> None:
        """Scan for new images and, between runs, embed them, so that the next sealing starts without delay."""
        with self._lock:
            if self._home.settings.paused:
                return
            examples = self._scan_unsealed_examples()
            if time.monotonic() < self._last_query_time + _RUN_IDLE_TIMEOUT_S and self.last_error != LOADING_DETAIL:
                return
            self._clients = {key: entry for key, entry in self._clients.items() if not key}
            try:
                self._check_sample_count(len(examples))
                if self._backbone.get_backbone() is not None:
                    self._get_unsealed_client(examples)
                self.last_error = ""
            except PausedError:
                pass
            except FleetError as error:
                self.last_error = str(error)
            release_free_memory()
        self.on_prepared()
        if not self.last_error:
            with suppress(FleetError):  # The upload reports it to the server.
                self._prepare_upload()

    def find_missing_blobs(self, backbone_digest: str, blobs: Mapping[str, bytes]) -> list[str]:
        return self._backbone.find_missing_blobs(backbone_digest, blobs)

    def has_unsealed_images(self, objects: Collection[str]) -> bool:
        with self._lock:
            sample_count = sum(example.object in objects for example in self._scan_unsealed_examples().values())
            self._check_sample_count(sample_count)
            return sample_count > 0

    def count_unsealed_groups(self, held_out: float) -> dict[Group, int]:
        """Return the number of readable, unsealed training files in each group."""
        with self._lock:
            examples = self._scan_unsealed_examples()
            return self._count_groups(self._get_unsealed_client(examples), examples, held_out)

    def count_batch_groups(self, key: str, images: Sequence[BatchImage], held_out: float) -> dict[Group, int]:
        """Return the number of training files in each group of `images`, those of the batch `key`."""
        with self._lock:
            examples = self._copies.get_examples(key, images)
            return self._count_groups(self._get_batch_client(key, images), examples, held_out)

    def get_consent(self, key: str = "") -> Consent:
        """Return the owner's consent for the images of the batch `key`, or else for the unsealed ones.

        It reads the client that the last count or response created.
        """
        with self._lock:
            examples = self._clients[key][1].examples if key in self._clients else []
        return Consent(self._home.settings.share_rare_labels, any(example.region for example in examples))

    def get_legacy_release(self) -> LegacyRelease:
        ledger = self._home.ledger
        with self._lock:
            if not (sample_ids := ledger.get_legacy_sample_ids()):
                return LegacyRelease()
            sample_ids &= self._scan_unsealed_examples().keys() | self._unreadable_ids
        last_sample_ids, cohort_size = ledger.get_last_legacy_run()
        if not sample_ids:
            return LegacyRelease()
        return LegacyRelease(cohort_size or MAX_COHORT_SIZE + 1, sample_ids == last_sample_ids)

    def copy_unsealed_images(self, key: str, groups: Collection[Group]) -> list[BatchImage]:
        """Copy the readable, unsealed images of `groups` for the batch `key`, and return their records."""
        with self._lock:
            examples = self._scan_unsealed_examples()
            readable_examples = set(self._get_unsealed_client(examples).examples)
            examples = {sample_id: example for sample_id, example in examples.items() if example in readable_examples}
            excluded_ids = self._find_ids_outside(examples, groups)
            admitted = {sample_id: example for sample_id, example in examples.items() if sample_id not in excluded_ids}
            copies = self._copies.copy_examples(key, admitted.values())
            # A file that changed since the scan is left for a later batch.
            return [image for image in copies if image.sample_id in admitted]

    def find_batch_ids_outside(self, key: str, groups: Collection[Group]) -> set[str]:
        """Return the samples of the batch `key` that are in none of `groups`."""
        return self._find_ids_outside(
            self._copies.get_examples(key, self._home.ledger.batches.list_images(key)), groups
        )

    def delete_other_batches(self, retained_keys: Collection[str]) -> None:
        self._copies.delete_other_batches(retained_keys)

    def compute_response(
        self, key: str, images: Sequence[BatchImage], request: Request, is_private: bool = False
    ) -> PartialSums:
        """Respond to `request` with `images`, those of the batch `key`.

        With `is_private`, return the single block "all", with an L2 sensitivity of at most 1 per image.
        """
        with self._lock:
            self._last_query_time = time.monotonic()
            if request.step in CNN_STEPS:
                self.check_cnn_allowed()
            client = self._get_batch_client(key, images, is_private)
            blocks = compute_bounded_response(client, request) if is_private else client.handle_request(request)
            self._check_memory_limit()
            self._last_query_time = time.monotonic()
            return blocks

    def install_model(self, delivery: ModelDelivery) -> None:
        """Replace the current model with `delivery`, keeping the support set that `adapt` added."""
        if not delivery.backbone_digest:
            self.check_cnn_allowed()
        backbone = self._backbone.get_model_backbone(delivery.backbone_digest)
        model = Model.from_bytes(delivery.model, backbone)
        path = self._home.model_file
        if path.exists():
            try:
                model = transfer_support_set(Model.load(path), model)
            except InputError as error:
                backup_path = path.replace(path.with_name("previous.model"))
                log.warning("the support set of %s was not transferred: %s", backup_path, error)
        model.save(path)
        self._home.update_settings(model=delivery.version)
        self._last_query_time = -math.inf
        log.info("installed model %d", delivery.version)

    def check_cnn_allowed(self) -> None:
        if not self._home.settings.allow_cnn:
            raise FleetError(
                "a CNN would replace the pinned backbone: its owner may set allow_cnn in drone.json",
                code="drone_cnn_not_allowed",
            )

    def _prepare_upload(self) -> None:
        """While a sealing waits for other drones, fill the caches on disk as if all of this drone's labels passed.

        The upload then fits into a short docking.
        """
        with self._lock:
            state = self._home.ledger.batches.get_state_before_upload()
            if state is None or not self._backbone.get_backbone():
                return
            client_count = len(state.names) or max(state.expected_roster_size, MIN_COHORT_SIZE)
            if (key := (state.public_keys.signature, client_count)) == self._prepared_key:
                return
            config, recipe = parse_config(state.request)
            client = self._get_unsealed_client(self._scan_unsealed_examples())
            own_labels = {example.label for example in client.examples}
            labels = [label for label in enumerate_labels(list(config.objects)) if label in own_labels]
            if labels and not config.private and recipe.surfaces.rounds:
                client.handle_request(build_sealing_request(recipe, labels, client_count))
                self._clients.pop("", None)
            self._prepared_key = key

    def _scan_unsealed_examples(self) -> dict[str, Example]:
        """Return the usable examples whose file is in no batch. A file stays sealed under any new label or mask."""
        settings = self._home.settings
        self.examples = self._index.scan_sources(settings.pictures)
        batched_digests = self._home.ledger.batches.get_batched_file_digests()
        examples = {
            sample_id: example
            for sample_id, example in self.examples.items()
            if self._index.file_digests[example.path] not in batched_digests and sample_id not in self._unreadable_ids
        }
        content = "".join([settings.model_dump_json(exclude={"model"}), *sorted(examples)]).encode()
        self.dataset_tag = hmac.digest(self._home.identity.serialize_key(), content, "sha256") if examples else b""
        self.unsealed_count = len(examples)
        return examples

    def _find_ids_outside(self, examples: Mapping[str, Example], groups: Collection[Group]) -> set[str]:
        legacy_ids = self._home.ledger.get_legacy_sample_ids()
        return {
            sample_id
            for sample_id, example in examples.items()
            if (str(example.label), sample_id in legacy_ids) not in groups
        }

    def _count_groups(self, client: LocalClient, examples: Mapping[str, Example], held_out: float) -> dict[Group, int]:
        legacy_ids = self._home.ledger.get_legacy_sample_ids()
        legacy_examples = {example for sample_id, example in examples.items() if sample_id in legacy_ids}
        digests_by_group = defaultdict(set)
        for example, digest, split_value in zip(client.examples, client.file_digests, client.split_values, strict=True):
            if split_value >= held_out:
                digests_by_group[str(example.label), example in legacy_examples].add(digest)
        return {group: len(digests) for group, digests in digests_by_group.items()}

    def _get_unsealed_client(self, examples: Mapping[str, Example]) -> LocalClient:
        cache_key = frozenset(examples.items()), self._home.settings.backbone
        if "" not in self._clients or self._clients[""][0] != cache_key:
            self._clients.pop("", None)
            client = self._create_client(list(examples.values()))
            readable_examples = set(client.examples)
            readable_items = {item for item in examples.items() if item[1] in readable_examples}
            self._unreadable_ids |= examples.keys() - dict(readable_items).keys()  # So each is reported once.
            self._clients[""] = (frozenset(readable_items), cache_key[1]), client
        client = self._clients[""][1]
        self._check_sample_count(client.sample_count)
        return client

    def _get_batch_client(self, key: str, images: Sequence[BatchImage], is_private: bool = False) -> LocalClient:
        cache_key = [image.sample_id for image in images], self._home.settings.backbone, is_private
        if key not in self._clients or self._clients[key][0] != cache_key:
            self._clients.pop(key, None)
            examples = self._copies.get_examples(key, images)
            self._copies.verify_examples(key, examples)
            selected = select_private_examples(examples) if is_private else list(examples.values())
            client = self._create_client(selected)
            if client.sample_count != len(selected):
                raise FleetError("it cannot read an image of this batch: see its log", code="batch_images_lost")
            self._clients[key] = cache_key, client
        return self._clients[key][1]

    def _create_client(self, examples: Sequence[Example]) -> LocalClient:
        settings = self._home.settings
        threadpool_limits({"blas": 1, "openmp": settings.threads})  # As in `LocalClient.handle_request`.
        if (backbone := self._backbone.get_backbone()) is None:
            raise FleetError("its owner has pinned another backbone meanwhile", code="backbone_not_pinned")
        return LocalClient(examples, backbone, settings.threads, self._on_progress, settings.seed)

    def _on_progress(self, stage: str, completed_count: int, total_count: int | None) -> None:
        """The progress callback of long computations, through which the owner's limits interrupt them."""
        if completed_count != total_count and time.monotonic() < self._next_progress_time:
            return
        self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL_S
        self._check_memory_limit()
        check_not_paused(self._home.settings)
        self._progress(stage, completed_count, total_count)

    def _check_sample_count(self, unsealed_count: int) -> None:
        if unsealed_count < MIN_SAMPLE_COUNT and not self._home.ledger.batches.list_batches():
            # The message is sent to the server, so it must not include the count.
            raise FleetError(f"it has fewer than {MIN_SAMPLE_COUNT} usable images", code="drone_too_few_images")

    def _check_memory_limit(self) -> None:
        limit_mb = self._home.settings.memory_mb
        if psutil.Process().memory_info().rss > limit_mb * 1e6:
            self._clients = {}
            raise FleetError(
                f"it needs more than its {limit_mb} MB of memory: its owner may raise --memory-mb",
                code="drone_memory_limit",
            )
