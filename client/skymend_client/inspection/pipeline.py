"""Pipelined frame processing: one thread decodes and selects, a pool runs inference, and the caller tracks in order."""

import queue
import signal
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.analysis.frame_selection import FrameSelector, SelectedFrame
from skymend_client.inspection.analysis.scene import FrameResult
from skymend_client.sources.frame import Source
from skymend_client.sources.region_cache import RegionCache
from skymend_common.utils.errors import InputError
from skymend_common.utils.heap import release_free_memory

_IDLE_TIMEOUT_S = 0.5


def analyze_frames(
    source: Source, selector: FrameSelector, analyzer: FrameAnalyzer, worker_count: int
) -> Generator[tuple[SelectedFrame, FrameResult] | None, None, None]:
    """Yield each selected frame of `source` with its result, in order, until it ends or its `stop_event` is set.

    While no frame arrives, None is yielded periodically, so that the caller can save a checkpoint.
    """
    jobs: queue.SimpleQueue[tuple[SelectedFrame, Future[FrameResult]] | None] = queue.SimpleQueue()
    # A live source must not be read ahead: its next frame is taken only when it can be analysed.
    # A recording is read far enough ahead that the next keyframe starts while frames wait for the current one.
    max_pending_count = 1 if source.is_live else 2 * worker_count + 3 if source.is_continuous else worker_count + 1
    free_slots = threading.Semaphore(max_pending_count)
    reference: tuple[RegionCache, Future[FrameResult]] | None = None
    weight_since_reference = 0.0

    def submit_frame(selected: SelectedFrame) -> None:
        """Frames within a total weight of 1 are near duplicates, which reuse the cached values of the first."""
        nonlocal reference, weight_since_reference
        weight_since_reference += selected.weight
        if weight_since_reference >= 1:
            reference = None
        if reference:
            selected.frame.region_cache.set_reference(*reference)
        future = worker_pool.submit(analyzer.analyze_frame, selected.frame, selected.grid)
        if not reference:
            reference = selected.frame.region_cache, future
            weight_since_reference = 0.0
        jobs.put((selected, future))

    def read_frames() -> None:
        try:
            with closing(source.frames) as frames:
                free_slots.acquire()
                for frame in frames:
                    source.read_count += 1
                    try:
                        selected = selector.select_frame(frame)
                    except InputError as error:
                        source.skip_image(str(error))
                        continue
                    if selected:
                        submit_frame(selected)
                        free_slots.acquire()
                    if source.stop_event.is_set():
                        break
            for selected in selector.select_final_frames():
                submit_frame(selected)
        finally:
            jobs.put(None)

    with ThreadPoolExecutor(worker_count, "analyze") as worker_pool, ThreadPoolExecutor(1, "read") as reader_pool:
        reader_future = reader_pool.submit(read_frames)
        try:
            while True:
                try:
                    job = jobs.get(timeout=_IDLE_TIMEOUT_S)
                except queue.Empty:
                    yield None
                    continue
                if job is None:
                    break
                selected, future = job
                try:
                    result = future.result()
                except InputError as error:
                    source.skip_image(str(error))
                else:
                    yield selected, result
                if not source.is_continuous:  # The large temporary arrays of stills fragment the heap.
                    release_free_memory()
                free_slots.release()
        except BaseException:
            source.stop_event.set()
            free_slots.release(max_pending_count + 1)  # Unblocks the reader thread.
            raise
        reader_future.result()


@contextmanager
def stop_on_signals(stop_event: threading.Event) -> Iterator[None]:
    """Set `stop_event` on the first SIGINT or SIGTERM. A second signal goes to the previous handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(*_: object) -> None:
        stop_event.set()
        restore_handlers()

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
