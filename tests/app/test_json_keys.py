"""The `--json` keys of the commands that no other test runs with that option.

The `skymend` fixture checks the keys of every other run. These commands run in this process, on minimal inputs.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from skymend import Recipe
from skymend.cli.main import app
from skymend.simulation.loopback import LoopbackFleet
from skymend_client.training.dataset import scan
from tests.support.commands import COMMANDS
from tests.support.json_keys import JSON_KEYS, assert_json_keys

CLIENT_TESTS_DIRECTORY = Path(__file__).parents[1] / "client"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The commands replace the package loggers' handlers, which must not outlast the test.
    monkeypatch.setattr("skymend.cli.main.log_warnings_to_stderr", lambda: None)


def run_json_command(line, *paths):
    arguments = [*line.split(), *map(str, paths), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert_json_keys(arguments, result.stdout)
    return json.loads(result.stdout)


def test_snapshot_lists_every_json_command():
    json_commands = {
        name for name, command in COMMANDS.items() if any("--json" in parameter.opts for parameter in command.params)
    }
    assert set(JSON_KEYS) == json_commands


@pytest.mark.parametrize("output", [{}, {"serving": True, "extra": 1}, {"serving": {"nested": 1}}])
def test_assert_json_keys_rejects_difference(output):
    with pytest.raises(AssertionError):
        assert_json_keys(["server", "health"], json.dumps(output))


def test_learning_json_keys(town_data):
    shutil.copytree(town_data / "roof", "data/roof", ignore=shutil.ignore_patterns("*.mask.png"))
    run_json_command("train data --out roof.model")
    run_json_command("adapt roof.model data --out adapted.model")
    explanation = run_json_command("explain roof.model --data data", min(Path("data/roof/damaged").iterdir()))
    assert explanation["rules"] and explanation["neighbours"]


def test_data_json_keys():
    Path("export").mkdir()
    Image.new("RGB", (64, 64)).save("export/road.png")
    shape = {"label": "pothole", "shape_type": "polygon", "points": [[8, 8], [40, 8], [40, 40]]}
    annotation = {"imagePath": "road.png", "imageWidth": 64, "imageHeight": 64, "shapes": [shape]}
    Path("export/road.json").write_text(json.dumps(annotation))
    run_json_command("data import export --object road --out imported")

    with zipfile.ZipFile("lawn.zip", "w") as archive:
        for name in ("x.png", "x_mask.png"):
            archive.write("export/road.png", f"EWS-Dataset/train/{name}")
    run_json_command("data fetch")
    run_json_command("data fetch lawn-cover --archive lawn.zip")


def test_report_and_map_json_keys():
    shutil.copytree(CLIENT_TESTS_DIRECTORY / "inspection" / "format-1", "flight")
    shutil.copytree(CLIENT_TESTS_DIRECTORY / "mapping" / "samples" / "map-1", "site")
    run_json_command("report flight")
    run_json_command("fuse site")
    run_json_command("render site --out views --height 5 --width 64")


def test_fleet_json_keys(town_data, tmp_path, monkeypatch):
    run_json_command("deal --drones 3 --address 127.0.0.1:0 --out prepared", town_data)
    run_json_command("server init --home unused")

    examples = [example for example in scan([town_data]) if example.object == "roof"]
    partitions = [examples[index::3] for index in range(3)]
    recipe = Recipe.preset("fast", components=24, meta_rounds=2, fbls_rounds=2, held_out=0.3, masks={"steps": 0})
    monkeypatch.setenv("SKYMEND_SERVER_HOME", str(tmp_path / "server"))
    with LoopbackFleet(tmp_path, partitions, recipe, automatic=False) as fleet:
        fleet.serve_in_background()
        for line in ("health", "train", "status", "models", "export --out fleet.model", "rollback 1", "audit"):
            run_json_command(f"server {line}")
        for line in ("objects --add fence", "batches", "accept 1", "drop 1"):
            run_json_command(f"server {line}")
        for line in ("status", "sent", "sent --all"):
            run_json_command(f"drone {line} --home drones/drone-1")
        run_json_command("server enrol unused")
        run_json_command("server enrol north --out north.invitation")
        for line in ("join north.invitation", "configure", "pause", "resume", "leave"):
            run_json_command(f"drone {line} --home north")
        run_json_command("server revoke unused")
