"""The CPU count, and an ordered map over a thread pool with bounded look-ahead."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from skymend_common.utils.progress import ProgressCallback

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PENDING_PER_THREAD = 2
"""Bounds the number of results that wait in memory for a slow consumer."""


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_parallel(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    stage: str,
    progress: ProgressCallback,
    thread_count: int | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for all `items` in order, and report each result to `progress` under `stage`.

    `thread_count` defaults to the CPU count. An exception, or closing the generator, cancels the items not yet started.
    """
    thread_count = thread_count or get_cpu_count()
    pool = ThreadPoolExecutor(thread_count)
    submissions = (pool.submit(function, item) for item in items)
    try:
        pending = deque(islice(submissions, MAX_PENDING_PER_THREAD * thread_count))
        for completed_count in range(1, len(items) + 1):
            result = pending.popleft().result()
            pending.extend(islice(submissions, 1))
            progress(stage, completed_count, len(items))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
