"""The operator's calls on a real server, and what they report about drones."""

from dataclasses import replace

import pytest

from skymend.api.doctor import doctor
from skymend.api.drone import Drone
from skymend.api.server import Operator
from skymend_client.drone import connection
from skymend_client.drone.enrolment import join_fleet
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.transport.channel import KEEPALIVE_OPTIONS
from skymend_common.utils.errors import InputError
from skymend_server.state.home import ServerHome
from skymend_server.transport import service
from tests.support.errors import raises_error
from tests.support.fleet_checks import wait_until
from tests.support.service_fleet import ServiceFleet
from tests.support.stub_fleet import StubFleet


def test_misnamed_directory_is_reported_until_object_is_added(town_data, tmp_path):
    examples = [replace(example, object="roofs") for example in scan([town_data]) if example.object == "roof"]
    with ServiceFleet(tmp_path, objects=["roof"], automatic=False) as fleet:
        fleet.start_drones({"north-1": examples[:12]})
        drone_directory = fleet.drones["north-1"].directory
        status = fleet.get_drone_status("north-1")
        assert (status["state"], "roofs" in status["detail"]) == ("resting", False)
        wait_until(lambda: "12 of 'roofs' (rename it to 'roof'?)" in Drone(drone_directory).status()["trouble"])
        checks = {check.name: check for check in doctor(drone_home=drone_directory).checks}
        assert "'roofs'" in checks["drone pictures"].detail

        assert fleet.operator.add_object(" Roofs ") == ["roof", "roofs"]
        wait_until(lambda: fleet.get_drone_status("north-1")["state"] == "ready")
        wait_until(lambda: not Drone(drone_directory).status()["trouble"])
        assert fleet.operator.status()["objects"] == ["roof", "roofs"]


def test_add_object_keeps_comments_and_rejects_invalid_names(tmp_path):
    fleet = StubFleet(tmp_path, 0, objects=["roof"])
    operator = Operator(fleet.home.directory)
    path = fleet.home.directory / "server.toml"
    path.write_text(f"# Ours.\n{path.read_text()}")
    assert operator.add_object("fence") == ["roof", "fence"]
    with fleet:
        assert operator.add_object("fence") == ["roof", "fence"]
        assert operator.add_object('a "b"\\') == ["roof", "fence", 'a "b"\\']
        text = path.read_text()
        for name in ("", "a/b", "damaged", "unknown", "a\nb", "x" * 300):
            with raises_error("object_name_invalid", error_type=InputError):
                operator.add_object(name)
    assert path.read_text() == text
    assert text.startswith("# Ours.\n")
    assert ServerHome(fleet.home.directory).settings.objects == ["roof", "fence", 'a "b"\\']


def test_running_server_keeps_settings_while_file_is_invalid(tmp_path):
    with StubFleet(tmp_path, 0, objects=["roof"]) as fleet:
        operator = Operator(fleet.home.directory)
        (path := fleet.home.directory / "server.toml").write_text("objects = [")
        assert operator.status()["objects"] == ["roof"]
        with raises_error("server_settings_not_toml", path):
            operator.add_object("fence")


def test_withdrawal_does_not_revoke_drone_that_has_joined(tmp_path):
    with StubFleet(tmp_path, 0) as fleet:
        operator = Operator(fleet.home.directory)
        join_fleet(DroneHome(tmp_path / "north-1"), fleet.create_invitation("north-1"))
        with raises_error("member_changed", "north-1", error_type=InputError):
            operator.revoke("north-1", fingerprint="")
        assert operator.revoke("north-1", fleet.home.members.get_active_fingerprints()["north-1"]) == 0


def test_offline_drone_keeps_model_and_time_of_last_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_HEARTBEAT_INTERVAL_S", 0.05)
    with ServiceFleet(tmp_path, automatic=False) as fleet:
        fleet.start_drones({"north-1": []})
        fleet.drones["north-1"].update_settings(model=7)
        wait_until(lambda: fleet.get_drone_status("north-1")["model"] == 7)
        timestamp = "2100-01-01T00:00:00+00:00"
        monkeypatch.setattr(service, "get_utc_timestamp", lambda: timestamp)
        # A heartbeat is stored without a disconnection, which a killed server would never record.
        wait_until(lambda: fleet.home.members.list_members()[0].last_contact == timestamp)
        fleet.services["north-1"].stop()
        wait_until(lambda: fleet.get_drone_status("north-1")["state"] == "offline")
        status = fleet.get_drone_status("north-1")
        assert (status["model"], status["last_contact"]) == (7, timestamp)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (Operator.cancel_run, "run_not_open"),
        (Operator.rollback, "registry_empty"),
        (lambda operator: operator.rollback(9), "registry_version_not_found"),
        (lambda operator: operator.drop_batch(9), "batch_not_found"),
        (lambda operator: operator.accept_batch(9), "batch_not_found"),
        (lambda operator: operator.revoke("north-9"), "member_not_found"),
    ],
)
def test_error_code_crosses_grpc(tmp_path, call, code):
    with StubFleet(tmp_path, 0) as fleet, raises_error(code, error_type=InputError):
        call(Operator(fleet.home.directory))


def test_cancel_ends_request_that_waits_for_drones(tmp_path):
    with ServiceFleet(tmp_path, automatic=False, settle_s=3600) as fleet:
        for name in ("north-1", "north-2", "north-3"):
            join_fleet(DroneHome(tmp_path / name), fleet.operator.invite(name))
        fleet.operator.train()
        wait_until(lambda: fleet.operator.status()["training"]["awaited"])
        assert fleet.operator.cancel_run() == ""
        wait_until(lambda: not fleet.operator.status()["training"]["cancellable"])
        assert fleet.operator.status()["training"]["requests"] == 1


def test_keepalive_options_detect_stall_within_30_s():
    """gRPC waits for an unanswered ping for `ping_timeout_ms`, whatever `keepalive_timeout_ms` is."""
    options = dict(KEEPALIVE_OPTIONS)
    timeout_ms = max(options["grpc.http2.ping_timeout_ms"], options["grpc.keepalive_timeout_ms"])
    assert options["grpc.keepalive_time_ms"] + timeout_ms < 30_000
