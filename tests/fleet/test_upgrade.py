"""A fleet that release 0.2.0 wrote keeps its backbone after an upgrade, and can adopt the new one.

The sample is that release's server and three drones, with generated images and keys that serve only this test. It has
model 1, which drone-1 adapted to images that no longer exist, and a second run that was killed. The backbone's files
are removed from it, and are restored from the current export.
"""

import hashlib
import json
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from skymend.api.doctor import doctor
from skymend.api.drone import Drone
from skymend.api.server import Operator, train_fleet, upgrade_server
from skymend_client.drone.enrolment import connect_to_server
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.state.home import DroneHome
from skymend_common.identity.invitation import parse_invitation
from skymend_common.model import archive
from skymend_common.model.backbone import get_backbone_path, load_backbone
from skymend_common.model.model import Model
from skymend_common.stubs.link_pb2 import ClientFrame, ClientStatus
from skymend_common.transport.flower import create_context
from skymend_common.utils.errors import FleetError
from skymend_server.rounds.app import make_server_app
from skymend_server.rounds.status import TrainingStatus
from skymend_server.service import Server
from skymend_server.state.home import ServerHome
from skymend_server.state.settings import read_settings
from skymend_server.state.settings_file import SettingsFile
from tests.support.errors import raises_error
from tests.support.fleet_checks import find_free_address, wait_until
from tests.support.isolation import run_child_process
from tests.support.memory_grid import MemoryGrid

SAMPLE = Path(__file__).with_name("samples") / "fleet-0.2.0.zip"
DRONE_NAMES = ["drone-1", "drone-2", "drone-3"]


@pytest.fixture
def released_fleet(tmp_path):
    """The directory of the unpacked sample, at a free address."""
    with zipfile.ZipFile(SAMPLE) as sample:
        sample.extractall(tmp_path)
    address = find_free_address()
    settings_path = tmp_path / "server" / "server.toml"
    settings_path.write_text(settings_path.read_text().replace("127.0.0.1:17443", address))
    backbone = load_backbone(read_settings(settings_path).build_recipe())
    for path in tmp_path.rglob("*.model"):
        path.write_bytes(archive.pack_archive(archive.unpack_archive(path.read_bytes()) | backbone.to_members()))
    for name in DRONE_NAMES:
        (tmp_path / name / "backbone.zip").write_bytes(backbone.to_bytes())
        Drone(tmp_path / name).configure([tmp_path / "data" / name], address=address)
    return tmp_path


@contextmanager
def serve_fleet(directory):
    with Server(ServerHome(directory / "server")) as server:
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        try:
            yield Operator(directory / "server")
        finally:
            server.stop()
            thread.join()


def test_released_settings_select_released_backbone(released_fleet):
    recipe = ServerHome(released_fleet / "server").settings.build_recipe()
    pinned_digest = DroneHome(released_fleet / "drone-1").settings.backbone
    assert load_backbone(recipe).digest == pinned_digest
    assert parse_invitation(Operator(released_fleet / "server").invite("drone-4")).backbone_digest == pinned_digest
    # An offline server can only find that backbone under the cache key of the release.
    cache_key = json.dumps([1, ["160", "1", "", "mobilenetv4_conv_small.e2400_r224_in1k"], []])
    assert get_backbone_path(recipe).name == hashlib.sha256(cache_key.encode()).hexdigest()
    checks = {check.name: check for check in doctor(server_home=released_fleet / "server").checks}
    assert "`skymend server upgrade`" in checks["server backbone"].detail


def test_released_fleet_seals_images_adopts_backbone_and_rolls_back(released_fleet, skymend):
    homes = [DroneHome(released_fleet / name) for name in DRONE_NAMES]
    released_digest = homes[0].settings.backbone

    def wait_for_model(version):
        """Return the adapted model of drone-1, once every drone has installed `version`."""
        wait_until(lambda: [home.settings.model for home in homes] == [version] * 3)
        model = Model.load(homes[0].model_file)
        assert (model.lineage["version"], set(model.objects)) == (version, {"roof", "other", "solar"})
        return model

    with run_child_process(sys.executable, "-m", "skymend.simulation.launcher", stdin=subprocess.PIPE) as launcher:
        launcher.stdin.write("".join(json.dumps(str(home.directory)) + "\n" for home in homes).encode())
        launcher.stdin.flush()
        with serve_fleet(released_fleet) as operator:
            wait_until(lambda: [drone["state"] for drone in operator.status()["drones"]] == ["ready"] * 3)
            assert train_fleet(operator)["promoted"]
            model = wait_for_model(2)
            assert (model.backbone.digest, model.surface_head) == (released_digest, None)
            [batch] = ServerHome(released_fleet / "server").batches.list_batches()
            assert (batch.drones, batch.sample_counts) == (DRONE_NAMES, operator.models()[-1]["metrics"]["pictures"])

        digest = json.loads(skymend("server", "upgrade", "--home", released_fleet / "server", "--json").stdout)[
            "backbone"
        ]
        assert released_digest != digest == upgrade_server(released_fleet / "server")
        with serve_fleet(released_fleet) as operator:
            wait_until(lambda: [drone["state"] for drone in operator.status()["drones"]] == ["resting"] * 3)
            with raises_error("training_no_model", f"configure --backbone {digest}", error_type=FleetError):
                train_fleet(operator)
            for home in homes:
                Drone(home.directory).configure(backbone=digest)
            assert train_fleet(operator)["cohort"] == DRONE_NAMES
            model = wait_for_model(3)
            assert (model.backbone.digest, model.surface_head.objects) == (digest, model.objects)

            assert operator.rollback(1) == 1
            assert wait_for_model(1).backbone.digest == released_digest
            assert [record["version"] for record in operator.models()] == [3, 2, 1]


def test_released_images_wait_if_one_was_deleted(released_fleet):
    next((released_fleet / "data" / "drone-2").rglob("*.jpg")).unlink()
    grid = MemoryGrid({name: DroneHome(released_fleet / name) for name in DRONE_NAMES}, LocalDataset)
    for home in grid.homes.values():
        home.update_settings(memory_mb=10**6)
    grid.start_drones(*DRONE_NAMES)
    with raises_error("batch_no_label_admitted", error_type=FleetError):
        make_server_app(TrainingStatus())(grid, create_context(home=str(released_fleet / "server")))


def test_server_tells_released_drone_to_upgrade(released_fleet):
    first_frame = ClientFrame(sequence_number=1, status=ClientStatus(protocol_version=2, state="ready"))
    with Server(ServerHome(released_fleet / "server")):
        with connect_to_server(DroneHome(released_fleet / "drone-1")) as stub, pytest.raises(grpc.RpcError) as caught:
            next(stub.Connect(iter([first_frame])))
        assert caught.value.details().endswith("upgrade Skymend on the drone drone-1")
        assert caught.value.details() in [event["detail"] for event in Operator(released_fleet / "server").audit()]


@pytest.mark.parametrize("format_line", ["format = 1  # A comment.\r\n", '"format"=1\n', ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_upgrade_settings_file_changes_only_format(tmp_path, format_line, encoding):
    path = tmp_path / "server.toml"
    other_lines = 'address = "a:1"  # Ours.\nlisten = "a:1"\n[recipe]\nsurfaces.views = 50\n'
    path.write_bytes(f"{format_line}{other_lines}".encode(encoding))
    assert read_settings(path).build_recipe().surfaces.rounds == 0
    SettingsFile(path).update_settings(format=2)
    surfaces = read_settings(path).build_recipe().surfaces
    assert (surfaces.rounds > 0, surfaces.views) == (True, 50)
    assert path.read_text().endswith(other_lines)
