"""Keeps the connected drones up to date with the current model and the fleet's objects, independently of training."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from skymend_common.model.backbone import Backbone
from skymend_common.stubs.link_pb2 import ServerFrame
from skymend_common.stubs.sums_pb2 import ModelDelivery
from skymend_common.utils.errors import SkymendError
from skymend_server.rounds.cohort import Cohort
from skymend_server.rounds.delivery import build_delivery, send_delivery
from skymend_server.rounds.status import ShutdownRequested, TrainingStatus
from skymend_server.state.home import ServerHome
from skymend_server.transport.grid import ClientStream, StreamGrid

log = logging.getLogger(__name__)
_POLL_INTERVAL_S = 0.1
_RETRY_INTERVAL_S = 10
_MAX_CONCURRENT_TRANSFERS = 12
"""Each transfer holds several copies of the model, so this bounds the memory of a large fleet's server."""


class Publisher:
    def __init__(self, home: ServerHome, grid: StreamGrid, stop_event: threading.Event) -> None:
        self._home = home
        self._grid = grid
        self._stop_event = stop_event
        self._announced_objects = home.settings.objects
        self._offers: dict[int, tuple[int, int]] = {}
        """By node ID: the version that was last offered, and the version that the drone had then."""
        self._transfers: dict[int, Future[None]] = {}
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS)
        self._cached_delivery: tuple[ModelDelivery, Backbone] | None = None
        self.last_error = ""
        """Why the current model cannot be delivered to any drone, or ""."""
        self.rejection_reasons: dict[tuple[int, int], str] = {}
        """Why a drone rejected a model, by node ID and version."""

    def publish_until_stopped(self) -> None:
        """Publish until `stop_event` is set. A failed offer is repeated every `check_every_s`."""
        retry_time = 0.0
        while not self._stop_event.wait(_POLL_INTERVAL_S):
            if time.monotonic() >= retry_time:
                retry_time = time.monotonic() + self._home.settings.check_every_s
                self._transfers = {node_id: future for node_id, future in self._transfers.items() if not future.done()}
                self._offers = {node_id: offer for node_id, offer in self._offers.items() if node_id in self._transfers}
            try:
                self._announce_objects()
                self._offer_current_model()
            except Exception as error:  # If this thread ended, the server would appear healthy and deliver nothing.
                if str(error) != self.last_error:
                    log.error("%s", error, exc_info=not isinstance(error, SkymendError | OSError))
                self.last_error = str(error)
                retry_time = min(retry_time, time.monotonic() + _RETRY_INTERVAL_S)
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _announce_objects(self) -> None:
        if (objects := self._home.settings.objects) != self._announced_objects:
            self._announced_objects = objects
            for stream in self._grid.list_streams():
                stream.outbox.put(ServerFrame(objects=objects))

    def _offer_current_model(self) -> None:
        """Start a separate transfer to each drone with another version, so that a stalled one delays no other."""
        streams = self._grid.list_streams()
        version = self._home.registry.get_current_version()
        previous_offers = self._offers
        self._offers = {stream.node_id: (version, stream.status.model_version) for stream in streams}
        outdated_streams = [stream for stream in streams if version not in (0, self._offers[stream.node_id][1])]
        for stream in outdated_streams:
            if self._offers[stream.node_id] != previous_offers.get(stream.node_id):
                if self._cached_delivery is None or self._cached_delivery[0].version != version:
                    self._cached_delivery = build_delivery(version, self._home.registry.load_model(version))
                self._transfers[stream.node_id] = self._executor.submit(
                    self._send_model, stream, *self._cached_delivery
                )
                self.last_error = ""
        if not outdated_streams:
            self.last_error = ""
            self.rejection_reasons.clear()

    def _send_model(self, stream: ClientStream, delivery: ModelDelivery, backbone: Backbone) -> None:
        if delivery.version != self._home.registry.get_current_version():  # It was superseded while it was queued.
            return
        cohort = Cohort(self._grid, self._home, TrainingStatus(stop_event=self._stop_event))
        with suppress(ShutdownRequested):
            send_delivery(cohort, {stream.name: stream.node_id}, delivery, backbone)
        self.rejection_reasons[stream.node_id, delivery.version] = cohort.exclusion_reasons.get(stream.name, "")
