"""The Flower `ClientApp`.

On a SuperNode, `home` in the node config is the drone's directory. In Flower's simulation engine, `drones` in the run
config is a directory with one drone directory per node.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.federation.responder import PHASES, Responder
from skymend_client.state.home import DroneHome
from skymend_common.transport.flower import ClientApp, Context, Message


def make_client_app(get_responder: Callable[[Context], Responder]) -> ClientApp:
    def handle_message(message: Message, context: Context) -> Message:
        return get_responder(context).handle_message(message, context.state)

    client_app = ClientApp()
    for action in ("introduce", "deliver"):
        client_app.query(action)(handle_message)
    for phase in PHASES:
        client_app.train(phase)(handle_message)
    return client_app


def _get_configured_responder(context: Context) -> Responder:
    if "home" in context.node_config:
        return _load_responder(Path(str(context.node_config["home"])))
    directories = sorted(path.parent for path in Path(str(context.run_config["drones"])).glob("*/drone.json"))
    return _load_responder(directories[int(context.node_config["partition-id"])])


@cache
def _load_responder(directory: Path) -> Responder:
    home = DroneHome(directory)
    return Responder(home, LocalDataset(home))


app = make_client_app(_get_configured_responder)
