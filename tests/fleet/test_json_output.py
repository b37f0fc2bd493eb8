import json

from typer.testing import CliRunner

from skymend.cli.main import app
from skymend_server.service import Server
from skymend_server.state.home import ServerHome
from tests.support.fleet_checks import find_free_address


def run_json(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_fleet_commands_print_only_json(tmp_path):
    server_options = "--home", tmp_path / "server"
    drone_options = "--home", tmp_path / "drone"
    server = run_json("server", "init", "--address", find_free_address(), "--set", 'metrics_listen=""', *server_options)
    assert server["settings"] == str(tmp_path / "server" / "server.toml")
    with Server(ServerHome(tmp_path / "server")):
        assert run_json("server", "health", *server_options) == {"serving": True}
        invitation = run_json("server", "enrol", "north-1", *server_options)["invitation"]
        assert run_json("drone", "join", f'"{invitation}"', *drone_options)["address"] == server["address"]
        settings = run_json("drone", "configure", "--roster", f"north-2: {'AB' * 16}", *drone_options)
        assert settings["roster"] == ["ab" * 16]
        assert [run_json("drone", action, *drone_options)["paused"] for action in ("pause", "resume")] == [True, False]
        assert run_json("drone", "leave", *drone_options) == {"left": True, "server_told": True}
        revocation = run_json("server", "revoke", "north-1", *server_options)
        assert revocation == {"revoked": "north-1", "members": 0, "members_needed": 3}


def test_partition_command_lists_drone_directories(town_data, tmp_path):
    output = run_json("deal", town_data, "--drones", 3, "--address", find_free_address(), "--out", tmp_path)
    names = [run_json("drone", "status", "--home", directory)["name"] for directory in output["drones"]]
    assert names == ["drone-1", "drone-2", "drone-3"]
