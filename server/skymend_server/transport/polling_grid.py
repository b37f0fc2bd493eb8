"""A wrapper for the grids of Flower's runtimes, whose own `send_and_receive` polls as slowly as every 3 s."""

import math
import time
from collections.abc import Iterable, Iterator

from skymend_common.transport.flower import Grid, Message, get_poll_interval, shorten_object_backoff
from skymend_server.transport.synchronous_grid import SynchronousGrid


def wrap_runtime_grid(grid: Grid) -> Grid:
    """Return `grid` if it is one of Skymend's, which do not poll, and otherwise a `PollingGrid` around it."""
    return grid if isinstance(grid, SynchronousGrid) else PollingGrid(grid)


class PollingGrid(SynchronousGrid):
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        shorten_object_backoff()

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """Send `messages` now, and yield replies as they arrive."""
        pending_ids = set(filter(None, self._grid.push_messages(list(messages))))
        return self._iterate_replies(pending_ids, math.inf if timeout is None else timeout)

    def _iterate_replies(self, pending_ids: set[str], timeout_s: float) -> Iterator[Message]:
        start_time = time.monotonic()
        while pending_ids and time.monotonic() < start_time + timeout_s:
            time.sleep(get_poll_interval(start_time))
            for reply in self._grid.pull_messages(set(pending_ids)):
                pending_ids.discard(reply.metadata.reply_to_message_id)
                yield reply
