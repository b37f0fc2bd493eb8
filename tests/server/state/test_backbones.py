"""The server keeps the backbone that its drones pinned, whatever happens to the cache."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from skymend.api.server import Operator, init_server
from skymend_common.identity.invitation import parse_invitation
from skymend_common.model import backbone_export
from skymend_common.model.backbone import get_backbone_path, get_export_arguments
from skymend_common.model.model import Model
from skymend_common.model.offline import remove_surface_head
from skymend_common.model.recipe import Recipe
from skymend_server.state.home import ServerHome
from skymend_server.state.registry import ModelRecord
from tests.support.errors import raises_error

MODEL = Model.load(Path(__file__).parents[2] / "common" / "model" / "model-format-1" / "turned.model")
RECIPE = remove_surface_head(Recipe.preset("fast"))
SETTINGS = {"recipe": {"surfaces": {"rounds": 0}}}


@pytest.fixture
def cached_backbone_path(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    path = get_backbone_path(RECIPE)
    path.write_bytes(MODEL.backbone.to_bytes())
    return path


@pytest.fixture
def home(tmp_path, cached_backbone_path):
    """A new server, whose cache then gets another export of its backbone."""
    init_server(tmp_path / "server", "127.0.0.1:0", **SETTINGS)
    cached_backbone_path.write_bytes(replace(MODEL.backbone, map_network=b"another export").to_bytes())
    return ServerHome(tmp_path / "server")


def test_invitation_pins_home_backbone_after_cache_changes(home):
    assert parse_invitation(Operator(home.directory).invite("north-1")).backbone_digest == MODEL.backbone.digest


@pytest.mark.parametrize("damage_file", [Path.unlink, lambda path: path.write_text("truncated")])
def test_load_backbone_recovers_from_stored_model(home, damage_file):
    fields = {"created": "", "cohort": [], "rounds": 0, "seconds": 0, "note": "", "scores": {}, "metrics": {}}
    home.registry.add_model(replace(MODEL, recipe=RECIPE), ModelRecord(version=1, parent=0, promoted=True, **fields))
    damage_file(home.backbones.get_path(RECIPE))
    assert home.backbones.load_backbone(RECIPE).digest == MODEL.backbone.digest
    assert home.backbones.get_path(RECIPE).read_bytes() == MODEL.backbone.to_bytes()


def test_load_backbone_does_not_replace_corrupt_file_with_another_export(home):
    (path := home.backbones.get_path(RECIPE)).write_text("truncated")
    with raises_error("pinned_backbone_corrupt", path):
        home.backbones.load_backbone(RECIPE)


@pytest.mark.parametrize("preset", ["fast", "accurate", "cnn"])
def test_preset_networks_have_pinned_revisions(preset):
    names = set(filter(None, get_export_arguments(Recipe.preset(preset))[2:]))
    assert names <= backbone_export._PINNED_REVISIONS.keys()


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root needs setpriv to lose its access")
def test_server_init_works_from_inaccessible_directory(tmp_path, cached_backbone_path):
    (directory := tmp_path / "inaccessible").mkdir()
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [sys.executable, "-m", "skymend", "server", "init", "--home", tmp_path / "server"]
    script = ["sh", "-c", 'chmod 0 . && ! ls . 2> /dev/null && exec "$@"', "sh"]
    process = subprocess.run(
        [*prefix, *script, *command, "--set", "recipe.surfaces.rounds=0"], cwd=directory, capture_output=True, text=True
    )
    directory.chmod(0o700)
    assert process.returncode == 0, process.stderr
    assert ServerHome(tmp_path / "server").backbones.get_path(RECIPE).exists()
