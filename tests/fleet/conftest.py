from contextlib import ExitStack

import pytest

from skymend.simulation.dealing import partition_dirichlet
from skymend_client.training.dataset import scan
from skymend_common.model.backbone import get_backbone_path
from skymend_common.model.offline import remove_surface_head
from skymend_common.model.recipe import MaskRecipe, Recipe, SurfaceRecipe
from tests.support.stub_backbone import build_stub_backbone
from tests.support.stub_fleet import StubFleet


@pytest.fixture
def make_fleet(tmp_path):
    """A factory of stub fleets. `faults` are keyed by drone index, and drones run in threads unless `processes`."""
    with ExitStack() as exit_stack:

        def create_fleet(drone_count=4, faults=None, processes=False, start=True, directory_name="fleet", **settings):
            fleet = exit_stack.enter_context(StubFleet(tmp_path / directory_name, drone_count, **settings))
            if start:
                start_drone = fleet.start_process if processes else fleet.start_thread
                fleet.running = [start_drone(name, (faults or {}).get(index)) for index, name in enumerate(fleet.names)]
                fleet.wait_for_all_drones()
            return fleet

        yield create_fleet


@pytest.fixture
def small_recipe():
    """The default schedule without masks and surfaces, reduced to the minimum that still exercises each other stage."""
    recipe = Recipe.preset("fast", components=24, meta_rounds=2, fbls_rounds=2, held_out=0.3, masks=MaskRecipe(steps=0))
    return remove_surface_head(recipe)


@pytest.fixture
def surface_recipe(small_recipe, tmp_path, monkeypatch):
    """`small_recipe` with a small surface head. A temporary cache holds a stub as its backbone."""
    backbone = build_stub_backbone()
    surfaces = SurfaceRecipe(backbone="stub", rounds=4, views=12, scene_views=8, components=8, hidden=8)
    recipe = small_recipe.model_copy(update={"tile_px": backbone.tile_px, "components": 8, "surfaces": surfaces})
    monkeypatch.setenv("SKYMEND_CACHE", str(tmp_path / "cache"))
    get_backbone_path(recipe).write_bytes(backbone.to_bytes())
    return recipe


@pytest.fixture
def town_partitions(town_data):
    return partition_dirichlet(scan([town_data]), drone_count=4, skew=1)
