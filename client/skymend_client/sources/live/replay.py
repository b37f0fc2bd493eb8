"""Replay a recording in real time, as a substitute for a camera."""

import time
from collections.abc import Generator
from dataclasses import replace

from skymend_client.sources.frame import Frame, Source

_MAX_LATENESS_S = 0.1
_MAX_GAP_S = 1.0
"""A machine that cannot decode in real time still gets one frame per this much video."""


def replay_source(source: Source) -> None:
    """Make `source` live: each frame is yielded when it is due, and frames that the consumer misses are dropped."""
    source.is_live = True
    source.frames = _pace_frames(source, source.frames)


def _pace_frames(source: Source, frames: Generator[Frame, None, None]) -> Generator[Frame, None, None]:
    start_s = time.monotonic()
    last_yielded_s = -_MAX_GAP_S
    for frame in frames:
        time_s = frame.time_s or 0.0
        time.sleep(min(_MAX_GAP_S, max(0, start_s + time_s - time.monotonic())))
        if time.monotonic() - start_s - time_s > _MAX_LATENESS_S and time_s - last_yielded_s < _MAX_GAP_S:
            source.dropped_count += 1
        else:
            last_yielded_s = time_s
            yield replace(frame, arrival_time_s=min(start_s + time_s, time.monotonic()))
