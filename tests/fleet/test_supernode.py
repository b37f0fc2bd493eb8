"""`skymend drone supernode` and the ServerApp on a real Flower SuperLink."""

import subprocess
import sys

import pytest

from skymend.api.drone import Drone
from skymend.api.supernode import run_supernode
from skymend_common.model.backbone import load_backbone
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.isolation import run_child_process
from tests.support.service_fleet import RECIPE, RECIPE_OVERRIDES
from tests.support.superlink import run_superlink


def test_supernode_exchanges_messages_through_superlink(make_fleet, tmp_path):
    fleet = make_fleet(3, start=False, settle_s=0, recipe=RECIPE_OVERRIDES)
    drone = fleet.drones["d000"]
    drone.update_settings(backbone=load_backbone(RECIPE).digest)
    with run_superlink(tmp_path) as superlink:
        options = "--superlink", superlink.address, "--insecure", "--home", drone.directory
        command = sys.executable, "-m", "skymend", "drone", "supernode", *options
        with run_child_process(*command, stderr=subprocess.PIPE, text=True) as node:
            assert "connected to" in node.stderr.readline()
            superlink.run_app("--run-config", f'home="{fleet.home.directory}"')
            node.terminate()
            assert node.wait() == 0
    # The server sends the request for an offer only after it has verified the reply to its challenge.
    assert {"introduce", "offer"} <= {message["kind"] for message in Drone(drone.directory).sent(every_message=True)}


@pytest.mark.parametrize(("insecure", "code"), [(True, "supernode_options_conflict"), (False, "supernode_key_invalid")])
def test_supernode_rejects_invalid_options(make_fleet, tmp_path, insecure, code):
    directory = make_fleet(1, start=False).drones["d000"].directory
    (key_path := tmp_path / "node.key").write_text("not a key")
    with raises_error(code, error_type=InputError):
        run_supernode(directory, "127.0.0.1:0", insecure=insecure, private_key=key_path)
