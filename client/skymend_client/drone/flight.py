"""One flight in progress: its video, its telemetry log and its live inspection."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from skymend_client.drone.flight_store import (
    INSPECTION_DIRECTORY,
    TELEMETRY_FILE,
    FlightRecord,
    VideoEntry,
    create_flight_directory,
)
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_client.sources.live.camera import CameraReceiver
from skymend_client.sources.live.recording import TelemetryRecorder, VideoRecorder
from skymend_client.sources.live.stream import StreamSource
from skymend_client.sources.live.vehicle import VehicleConnection
from skymend_common.utils.errors import SkymendError
from skymend_common.utils.heap import release_free_memory

log = logging.getLogger(__name__)

StreamInspector = Callable[[StreamSource, Path], object]
"""Inspects a source into a directory, until the source's `stop_event` is set."""
_SAVE_INTERVAL_S = 3.0
_MAX_SKIPPED_S = 4.0
"""At 8 m/s and 30 m above the ground, a longer gap between analysed frames leaves ground unseen."""


class Flight:
    """Records `camera` and `vehicle` into a new directory under `root`, from construction until `stop_recording`.

    `epoch_s` plus `time.monotonic` is the Unix time, and the video lags the telemetry by `video_delay_s`.
    """

    def __init__(
        self,
        root: Path,
        camera: CameraReceiver | None,
        vehicle: VehicleConnection | None,
        epoch_s: float,
        video_delay_s: float,
    ) -> None:
        self._camera = camera
        self._vehicle = vehicle
        self._epoch_s = epoch_s
        self._video_delay_s = video_delay_s
        self._start_s = time.monotonic()
        self._next_save_s = 0.0
        self._record = FlightRecord(started=self._get_utc_time())
        self.directory = create_flight_directory(root, self._record.started)
        self._record.save(self.directory)
        self._source: StreamSource | None = None
        self._inspection_thread: threading.Thread | None = None
        self._is_inspection_aborted = False
        self._video_recorder = VideoRecorder(self.directory, epoch_s - video_delay_s)
        self._telemetry_recorder = None
        if vehicle:
            self._telemetry_recorder = TelemetryRecorder(self.directory / TELEMETRY_FILE, epoch_s)
            self._telemetry_recorder.handle_message(vehicle.heartbeat, self._start_s)  # The log's clock starts here.
            vehicle.add_listener(self._handle_message)
        if camera:
            camera.add_listener(self._video_recorder.handle_packet)

    @property
    def is_inspecting(self) -> bool:
        return bool(self._inspection_thread and self._inspection_thread.is_alive())

    def start_inspection(
        self, source: StreamSource, inspect_stream: StreamInspector, previous: "Flight | None"
    ) -> None:
        """Inspect `source` on a thread, once the `previous` flight has written its report."""

        def run_inspection(previous_thread: threading.Thread | None) -> None:
            if previous_thread:
                previous_thread.join()
            try:
                inspect_stream(source, self.directory / INSPECTION_DIRECTORY)
                if has_gap := source.max_skipped_s > _MAX_SKIPPED_S:
                    self.add_note(
                        f"the live inspection skipped {source.max_skipped_s:.0f} s, so the video is inspected too"
                    )
                self._record.inspected = not (self._is_inspection_aborted or has_gap)
                log.info("wrote %s", self.directory / INSPECTION_DIRECTORY / "report.html")
            except Exception as error:  # The recording continues, and is inspected after the landing.
                if getattr(error, "code", None) == "inspection_no_frames":
                    self._record.inspected = source.received_count > 0  # The vehicle never left the ground.
                else:
                    self.add_note(f"the live inspection failed: {error}", not isinstance(error, SkymendError | OSError))
            finally:
                source.close()
                release_free_memory()

        self._source = source
        self._inspection_thread = threading.Thread(
            target=run_inspection, args=(previous and previous._inspection_thread,), name="inspection", daemon=True
        )
        self._inspection_thread.start()

    def abort_inspection(self, cause: str) -> None:
        if self._source and not self._source.stop_event.is_set():
            self._is_inspection_aborted = True
            self._source.stop_event.set()
            self.add_note(f"the live inspection was stopped: {cause}")

    def stop_video(self) -> None:
        if self._camera:
            self._camera.remove_listener(self._video_recorder.handle_packet)
        self._video_recorder.close()

    def add_note(self, message: str, has_traceback: bool = False) -> None:
        """Log `message`, and keep it in `flight.json`, once."""
        if message not in self._record.notes:
            self._record.notes.append(message)
            log.warning("%s", message, exc_info=has_traceback)

    def save_progress(self) -> None:
        if time.monotonic() > self._next_save_s or len(self._record.videos) != len(self._video_recorder.videos):
            self._next_save_s = time.monotonic() + _SAVE_INTERVAL_S
            self._save_record()

    def stop_recording(self, is_interrupted: bool) -> None:
        """Close the recordings. The inspection then writes its report, for which `finish` waits."""
        if self._source:
            self._source.stop_event.set()
        self.stop_video()
        if self._vehicle and self._telemetry_recorder:
            self._vehicle.remove_listener(self._handle_message)
            self._telemetry_recorder.close()
        self._record.interrupted = is_interrupted
        self._end_time = self._get_utc_time()

    def finish(self) -> None:
        if self._inspection_thread:
            self._inspection_thread.join()
        self._record.ended = self._end_time
        self._save_record()

    def _save_record(self) -> None:
        self._record.videos = [
            VideoEntry(name=video.path.name, start_s=round(video.start_s - self._video_delay_s - self._start_s, 3))
            for video in self._video_recorder.videos
        ]
        self._record.frames_recorded = self._video_recorder.frame_count
        self._record.save(self.directory)

    def _get_utc_time(self) -> datetime:
        return datetime.fromtimestamp(self._epoch_s + time.monotonic(), UTC)

    def _handle_message(self, message: Any, time_s: float) -> None:
        assert self._telemetry_recorder
        self._telemetry_recorder.handle_message(message, time_s)
        if message.get_type() == "GLOBAL_POSITION_INT" and (message.lat or message.lon):
            position = message.lat / 1e7, message.lon / 1e7
            self._record.take_off = self._record.take_off or position
            distance_m = round(float(compute_distance_m(*self._record.take_off, *position)), 1)
            self._record.range_m = max(self._record.range_m, distance_m)
