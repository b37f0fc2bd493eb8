"""A computer without the model hub still trains with the networks that it has, and says what it lacks."""

import shutil

import pytest

from skymend.api.doctor import doctor
from skymend.api.server import init_server, upgrade_server
from skymend_common.model.backbone import get_backbone_path, load_backbone
from skymend_common.model.model import Model
from skymend_common.model.offline import remove_surface_head, select_available_recipe
from skymend_common.model.recipe import DINO_V2, MOBILE_NET, Recipe
from skymend_common.utils.errors import SetupError
from skymend_server.state.home import ServerHome
from tests.support.errors import raises_error

RECIPE = Recipe.preset("fast")


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    """`go_offline(*recipes)` disables the model hub and empties the caches, except for the backbones of `recipes`."""

    def disable_hub(*recipes):
        backbones = list(map(load_backbone, recipes))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
        for recipe, backbone in zip(recipes, backbones, strict=True):
            get_backbone_path(recipe).write_bytes(backbone.to_bytes())

    return disable_hub


def link_network_directory(name, parent_directory):
    from huggingface_hub import hf_hub_download

    (directory := parent_directory / name).mkdir()
    for file_name in ("config.json", "model.safetensors"):
        (directory / file_name).symlink_to(hf_hub_download(f"timm/{name}", file_name))
    return directory


def test_train_from_directories_needs_no_hub(skymend, town_data, tmp_path, go_offline):
    expected_digests = [load_backbone(recipe).digest for recipe in (remove_surface_head(RECIPE), RECIPE)]
    tile_directory, cell_directory = (link_network_directory(name, tmp_path) for name in (MOBILE_NET, DINO_V2))
    (tmp_path / "data" / "other").mkdir(parents=True)
    for path in sorted((town_data / "other").glob("*.jpg"))[:12]:
        shutil.copy(path, tmp_path / "data" / "other")
    go_offline()
    command = "train", tmp_path / "data", "--out", tmp_path / "site.model", "--backbone", tile_directory

    assert "no surface head is trained" in skymend(*command).stderr
    model = Model.load(tmp_path / "site.model")
    assert (model.backbone.digest, model.surface_head, model.recipe.surfaces.rounds) == (expected_digests[0], None, 0)

    assert "no surface head" not in skymend(*command, "--cell-backbone", cell_directory).stderr
    model = Model.load(tmp_path / "site.model")
    assert (model.backbone.digest, model.surface_head.objects) == (expected_digests[1], ("other",))


def test_cache_without_cell_network_serves_until_upgrade(tmp_path, go_offline):
    backbone = load_backbone(RECIPE)
    go_offline(remove_surface_head(RECIPE))
    check = next(check for check in doctor().checks if check.name == "backbone")
    assert check.state == "note"
    assert "ms per tile; segmenting scenes also needs the cell network" in check.detail

    init_server(tmp_path / "server", "127.0.0.1:7443")
    get_backbone_path(RECIPE).write_bytes(backbone.to_bytes())
    assert not load_backbone(ServerHome(tmp_path / "server").settings.build_recipe()).cell_network
    assert upgrade_server(tmp_path / "server") == backbone.digest
    check = next(check for check in doctor(fetch=True).checks if check.name == "backbone")
    assert check.state == "ok"
    assert "ms per frame" in check.detail


def test_chosen_cell_network_is_never_dropped(tmp_path, go_offline):
    go_offline(remove_surface_head(RECIPE))
    (directory := tmp_path / DINO_V2).mkdir()
    with raises_error("backbone_export_failed", "config.json", error_type=SetupError):
        select_available_recipe(Recipe.preset("fast", surfaces={"backbone": str(directory)}))
