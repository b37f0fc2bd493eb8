import json
import shutil
import socket
import threading
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from skymend.api.doctor import doctor
from skymend.diagnostics import devices, machine, models
from skymend.town import Camera, Pose, Town, write_video
from skymend_common.identity.certificates import Role, encode_der
from skymend_common.model.backbone import get_backbone_path
from skymend_common.model.recipe import Recipe
from skymend_common.utils.errors import SetupError
from skymend_server.operator.client import Operator
from tests.support.errors import raises_error
from tests.support.stub_fleet import StubFleet


@pytest.fixture
def run_doctor(monkeypatch, tmp_path):
    """Run `doctor` with an empty cache and no import subprocesses, and return the checks by name."""
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    for module in (machine, models):
        monkeypatch.setattr(module, "check_imports", lambda *modules: None)
    return lambda **options: {check.name: check for check in doctor(**options).checks}


@pytest.fixture
def fleet(tmp_path):
    with StubFleet(tmp_path / "fleet", 2) as fleet:
        fleet.drone = fleet.drones["d000"]
        yield fleet


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    town = Town.generate(1, blocks=(1, 1), resolution_m=0.2)
    poses = [Pose(index / 20, 32, 24, 30, 0) for index in range(20)]
    return write_video(town, poses, tmp_path_factory.mktemp("camera") / "a.ts", Camera(160, 120))


@contextmanager
def serve_directory(directory):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_doctor_command_exits_with_first_failure(skymend, town_model, video, tmp_path):
    home_options = "--drone-home", tmp_path, "--server-home", tmp_path
    process = skymend("doctor", "--model", town_model, "--camera", video, *home_options, "--json", ok=False)
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    assert [name for name, check in checks.items() if check["state"] == "failed"] == ["drone", "server"]
    assert process.returncode == checks["drone"]["exit_code"] == 2
    assert "skymend drone join" in checks["drone"]["detail"]
    assert "ms per tile" in checks["model"]["detail"]
    assert "160 x 120 px at 20 frames per second" in checks["camera"]["detail"]


def test_doctor_passes_fresh_install_offline(run_doctor, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    checks = run_doctor()
    assert not any(check.exit_code for check in checks.values())
    assert checks["backbone"].state == "note"
    assert not get_backbone_path(Recipe.preset("fast")).exists()


def test_doctor_fails_on_corrupt_backbone_and_unusable_cache(run_doctor, monkeypatch):
    (file := get_backbone_path(Recipe.preset("fast"))).write_text("truncated")
    assert "is corrupt: run `skymend doctor --fetch`" in run_doctor()["backbone"].detail
    monkeypatch.setenv("SKYMEND_CACHE", str(file))
    assert "set SKYMEND_CACHE" in run_doctor()["cache"].detail


def test_doctor_suggests_pip_command_for_unmet_requirement(run_doctor, monkeypatch):
    monkeypatch.setattr(machine.metadata, "requires", lambda name: ["numpy>=99", "absent; extra == 'map'"])
    assert run_doctor()["libraries"].detail.endswith("-m pip install 'numpy>=99'")
    assert machine.check_extras().endswith("-m pip install 'skymend[map]'")


@pytest.mark.parametrize(
    ("source_code", "cause"), [("1 / 0", "division by zero"), ("import os; os.kill(os.getpid(), 9)", "-9")]
)
def test_check_imports_names_crashing_library(tmp_path, monkeypatch, source_code, cause):
    (tmp_path / "fragile.py").write_text(source_code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with raises_error("library_import_failed", "fragile", cause, error_type=SetupError):
        machine.check_imports("json", "fragile")


def test_doctor_fails_on_low_memory_and_disk(run_doctor, monkeypatch):
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=3e8))
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1e8))
    assert [name for name, check in run_doctor().items() if check.exit_code == 4] == ["memory", "cache"]


def test_doctor_samples_stream_and_redacts_password(run_doctor, video, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("skymend_client.sources.live.camera._SETTLING_S", -1)
    with serve_directory(video.parent) as port:
        check = run_doctor(camera=f"http://pilot:secret@127.0.0.1:{port}/a.ts")["camera"]
    assert check.detail.startswith(f"http://127.0.0.1:{port}/a.ts gives 160 x 120 px")


def test_doctor_fails_on_missing_or_invalid_camera(run_doctor, tmp_path):
    (tmp_path / "notes.mp4").write_text("notes")
    for source in (tmp_path / "notes.mp4", tmp_path / "gone.mp4", tmp_path):
        assert run_doctor(camera=source)["camera"].exit_code == 2


def test_doctor_requires_autopilot_position(run_doctor, monkeypatch):
    encoder = mavlink.MAVLink(None, srcSystem=1)
    stop_event = threading.Event()
    position = encoder.global_position_int_encode(0, 480_000_000, 90_000_000, 0, 40_000, 0, 0, 0, 9000).pack(encoder)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()

    def send_positions():
        with socket.socket(type=socket.SOCK_DGRAM) as sender_socket:
            while not stop_event.wait(0.05):
                sender_socket.sendto(position, address)

    (sender := threading.Thread(target=send_positions, daemon=True)).start()
    check = run_doctor(mavlink=f"udp:127.0.0.1:{address[1]}")["autopilot"]
    stop_event.set()
    sender.join()
    assert check.detail.endswith("40 m above take-off")
    monkeypatch.setattr(devices, "_AUTOPILOT_TIMEOUT_S", 0.2)
    assert "gave no position" in run_doctor(mavlink=f"udp:127.0.0.1:{address[1]}")["autopilot"].detail


def test_doctor_passes_healthy_fleet_without_disconnecting(run_doctor, fleet):
    connection = fleet.start_thread("d000")
    fleet.cohort.wait_for_clients(["d000"], 30)
    streams = list(fleet.server.grid.list_streams())
    checks = run_doctor(drone_home=fleet.drone.directory, server_home=fleet.home.directory)
    assert [name for name, check in checks.items() if check.exit_code] == ["server backbone"]
    assert "accepts this drone" in checks["drone link"].detail
    assert checks["server link"].state == "ok"
    assert list(fleet.server.grid.list_streams()) == streams and not connection.last_error


def expire_certificate(fleet):
    key = fleet.drone.identity.key.public_key()
    expired_certificate = fleet.home.link_authority.issue_certificate(key, "d000", Role.DRONE, timedelta(hours=-1))
    fleet.drone.save_certificate("link", encode_der(expired_certificate))


@pytest.mark.parametrize(
    ("inject_fault", "check_name", "hint"),
    [
        (lambda fleet: Operator(fleet.home.directory).revoke("d000"), "drone link", "revoked"),
        (lambda fleet: fleet.__exit__(), "drone link", "that the server is running"),
        (lambda fleet: fleet.__exit__(), "server link", "skymend server start"),
        (expire_certificate, "drone certificates", "new invitation"),
        (lambda fleet: fleet.drone.identity_file.chmod(0o644), "drone certificates", "chmod 600"),
        (lambda fleet: fleet.drone.identity_file.unlink(), "drone certificates", "restore it"),
        (
            lambda fleet: shutil.copy(fleet.drones["d001"].directory / "link.der", fleet.drone.directory),
            "drone certificates",
            "do not match",
        ),
        (lambda fleet: fleet.drone.update_settings(pictures=[fleet.directory / "card"]), "drone pictures", "mount it"),
        (lambda fleet: fleet.drone.model_file.write_text("truncated"), "drone model", "corrupt"),
        (lambda fleet: (fleet.home.directory / "enrolment.pem").write_text(""), "server certificates", "backup"),
    ],
)
def test_doctor_reports_fleet_fault_with_hint(run_doctor, fleet, inject_fault, check_name, hint):
    inject_fault(fleet)
    check = run_doctor(drone_home=fleet.drone.directory, server_home=fleet.home.directory)[check_name]
    assert check.state == "failed"
    assert hint in check.detail
