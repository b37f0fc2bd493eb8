"""A base class for Flower grids that implement only `send_and_receive`."""

from collections.abc import Iterable

from skymend_common.transport.flower import Grid, Message, RecordDict, Run


class SynchronousGrid(Grid):
    """A grid for a single run, which sends messages and awaits their replies in one call."""

    _run = Run.create_empty(1)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise TypeError("push_messages is not supported: call send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise TypeError("pull_messages is not supported: call send_and_receive")
