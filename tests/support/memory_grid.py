"""A grid that calls each drone's real ClientApp in this thread, so that a test can schedule faults exactly."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from skymend_client.federation.app import make_client_app
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.federation.responder import Responder
from skymend_client.state.home import DroneHome
from skymend_common.transport.flower import ClientApp, Context, Message, create_context
from skymend_server.transport.synchronous_grid import SynchronousGrid
from tests.support.stub_dataset import StubDataset


@dataclass(frozen=True)
class _Node:
    name: str
    app: ClientApp
    context: Context


class MemoryGrid(SynchronousGrid):
    """`before_message` and `after_reply` get the drone's name and the phase. Stopping it there loses the message."""

    def __init__(self, homes: dict[str, DroneHome], dataset_type: type[LocalDataset] = StubDataset) -> None:
        self.homes = homes
        self.before_message: Callable[[str, str], object] = lambda name, phase: None
        self.after_reply: Callable[[str, str], object] = lambda name, phase: None
        self._dataset_type = dataset_type
        self._nodes: dict[int, _Node] = {}
        self._node_ids = itertools.count(1)

    def start_drones(self, *names: str) -> None:
        """Start `names` as after a reboot, with nothing but their directories."""
        self.stop_drones(*names)
        for name in names:
            home = DroneHome(self.homes[name].directory)
            responder = Responder(home, self._dataset_type(home))
            app = make_client_app(lambda context, responder=responder: responder)
            self._nodes[next(self._node_ids)] = _Node(name, app, create_context())

    def stop_drones(self, *names: str) -> None:
        self._nodes = {node_id: node for node_id, node in self._nodes.items() if node.name not in names}

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        for message in messages:
            node_id = message.metadata.dst_node_id
            phase = message.metadata.message_type.partition(".")[2]
            if node := self._nodes.get(node_id):
                self.before_message(node.name, phase)
            if node and node_id in self._nodes:
                reply = node.app(message, node.context)
                self.after_reply(node.name, phase)
                if node_id in self._nodes:
                    yield reply
