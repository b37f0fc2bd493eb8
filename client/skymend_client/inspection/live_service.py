"""The on-board gRPC results service of protos/results.proto."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import shapely

from skymend_client.geometry.camera import Camera
from skymend_client.geometry.lonlat import to_lonlat
from skymend_client.inspection.analysis.frame_selection import SelectedFrame
from skymend_client.inspection.analysis.tracker import DefectTracker, TrackerUpdate, format_defect_id
from skymend_client.inspection.outputs.exports import compute_defect_centres
from skymend_client.inspection.results.record import Defect
from skymend_client.sources.frame import Source
from skymend_common.stubs import results_pb2, results_pb2_grpc
from skymend_common.utils.errors import InputError

_MAX_SUBSCRIBER_COUNT = 16
_MAX_QUEUED_UPDATES = 500
_RECHECK_INTERVAL_S = 2.0
_STABLE_DETECTION_COUNT = 3
"""A track with this many weighted detections stays confirmed, however often its ground is observed."""


class ResultsService(results_pb2_grpc.ResultsServicer):
    """Listens on 127.0.0.1 from construction until `close`. Publishing never blocks on a subscriber."""

    def __init__(self, port: int, source: Source) -> None:
        self.subscriber_connected = threading.Event()
        self._source = source
        self._lock = threading.Lock()
        self._published: dict[str, results_pb2.Defect] = {}
        self._subscribers: set[queue.SimpleQueue[results_pb2.Update | None]] = set()
        self._last_recheck_s = time.monotonic()
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_SUBSCRIBER_COUNT),
            options=[("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=_MAX_SUBSCRIBER_COUNT,
        )
        results_pb2_grpc.add_ResultsServicer_to_server(self, self._server)
        try:
            self.address = f"127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"
        except RuntimeError:
            raise InputError(
                f"port {port} is in use: choose another with --port, or 0 for any free one", code="results_port_in_use"
            ) from None
        self._server.start()

    def close(self) -> None:
        with self._lock:
            for subscriber in self._subscribers:
                subscriber.put(None)
        self._server.stop(1).wait()

    def publish_update(self, selected: SelectedFrame, update: TrackerUpdate, tracker: DefectTracker) -> None:
        """Send the confirmed tracks of the frame `selected`, and withdraw the merged and unconfirmed ones."""
        now_s = time.monotonic()
        tracks = list(update.updated_tracks)
        # A frame that misses a track lowers its detection rate, but does not list it in `update`.
        if now_s - self._last_recheck_s > _RECHECK_INTERVAL_S:
            self._last_recheck_s = now_s
            tracks += [
                (is_georeferenced, track)
                for is_georeferenced, track in tracker.list_tracks()
                if format_defect_id(track.track_id) in self._published
                and track.weighted_detection_count < _STABLE_DETECTION_COUNT
                and not tracker.is_confirmed(is_georeferenced, track)
            ]
        is_confirmed = {track: tracker.is_confirmed(is_georeferenced, track) for is_georeferenced, track in tracks}
        defects = [self._encode_defect(tracker.build_defect(track)) for track in is_confirmed if is_confirmed[track]]
        unconfirmed_ids = [format_defect_id(track.track_id) for track in is_confirmed if not is_confirmed[track]]
        latency_s = time.monotonic() - (selected.frame.arrival_time_s or now_s)
        projection = selected.projection
        frame = results_pb2.Frame(
            time_s=selected.frame.time_s,
            arrived_unix_s=time.time() - latency_s,
            latency_ms=1000 * latency_s,
            dropped=self._source.dropped_count,
            position=self._encode_position(np.array(projection.position_m)) if isinstance(projection, Camera) else None,
        )
        self._broadcast_update(frame, defects, [*update.merged_ids, *unconfirmed_ids])

    def publish_final_defects(self, defects: Sequence[Defect]) -> None:
        """Make each subscriber's list equal to `defects`."""
        removed_ids = self._published.keys() - {defect.id for defect in defects}
        self._broadcast_update(None, list(map(self._encode_defect, defects)), removed_ids)

    def Watch(self, request: results_pb2.WatchRequest, context: grpc.ServicerContext) -> Iterator[results_pb2.Update]:
        subscriber: queue.SimpleQueue[results_pb2.Update | None] = queue.SimpleQueue()
        context.add_callback(lambda: subscriber.put(None))
        with self._lock:
            subscriber.put(results_pb2.Update(defects=self._published.values()))
            self._subscribers.add(subscriber)
        self.subscriber_connected.set()
        try:
            for update in iter(subscriber.get, None):
                if subscriber not in self._subscribers:
                    context.abort(
                        grpc.StatusCode.RESOURCE_EXHAUSTED,
                        f"this subscriber fell {_MAX_QUEUED_UPDATES} updates behind: watch again",
                    )
                yield update
        finally:
            with self._lock:
                self._subscribers.discard(subscriber)

    def _broadcast_update(
        self, frame: results_pb2.Frame | None, defects: list[results_pb2.Defect], removed_ids: Iterable[str]
    ) -> None:
        with self._lock:
            withdrawn_ids = [defect_id for defect_id in removed_ids if self._published.pop(defect_id, None)]
            self._published |= {defect.id: defect for defect in defects}
            update = results_pb2.Update(frame=frame, defects=defects, withdrawn=withdrawn_ids)
            self._subscribers = {
                subscriber for subscriber in self._subscribers if subscriber.qsize() < _MAX_QUEUED_UPDATES
            }
            for subscriber in self._subscribers:
                subscriber.put(update)

    def _encode_position(self, position_m: np.ndarray) -> results_pb2.Position:
        assert self._source.origin
        latitude, longitude = self._source.origin.to_degrees(position_m)
        return results_pb2.Position(latitude=float(latitude), longitude=float(longitude))

    def _encode_defect(self, defect: Defect) -> results_pb2.Defect:
        origin = self._source.origin if defect.located else None
        return results_pb2.Defect(
            id=defect.id,
            object=defect.object,
            grade=defect.grade,
            confidence=defect.confidence,
            damage_ratio=defect.damage_ratio,
            sightings=defect.sightings,
            position=self._encode_position(compute_defect_centres([defect])[0]) if origin else None,
            position_uncertainty_m=defect.uncertainty_m,
            area_m2=defect.area_m2,
            outline=shapely.to_geojson(to_lonlat(origin, defect.outline)) if origin else None,
            area_px=defect.outline.area if defect.outlined and not origin else None,
        )
