"""A drone with scenes: the owner's limits, private responses, and simulating a fleet with only a few scenes."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvgM

from skymend.api.simulation import simulate
from skymend_client.federation.dataset_index import write_examples
from skymend_client.federation.local_dataset import LocalDataset
from skymend_client.training.dataset import scan
from skymend_common.model.backbone import load_backbone
from skymend_common.model.labels import Label
from skymend_common.training.exchange import Request
from skymend_common.training.sealing import build_sealing_request
from skymend_common.training.steps import Step
from skymend_common.utils.errors import FleetError
from tests.support.errors import raises_error
from tests.support.stub_backbone import SCENE_COLOURS, write_scenes

BATCH_KEY = "0" * 64
SCALING = {"mean": np.zeros(1), "gain": np.ones(1)}


@pytest.fixture
def scenes(tmp_path):
    return scan([write_scenes(tmp_path / "scenes", 6)])


@pytest.fixture
def home(make_fleet, surface_recipe, scenes):
    home = make_fleet(1, start=False).drones["d000"]
    backbone = load_backbone(surface_recipe)
    write_examples(home.directory / "pictures.json", scenes)
    home.backbone_file.write_bytes(backbone.to_bytes())
    home.update_settings(pictures=[home.directory / "pictures.json"], backbone=backbone.digest, memory_mb=10**6)
    return home


@pytest.fixture
def compute_response(home):
    """Responds to a request with a batch of all of the drone's scenes."""
    dataset = LocalDataset(home)
    images = dataset.copy_unsealed_images(BATCH_KEY, {(name, False) for name in SCENE_COLOURS})
    return lambda request, is_private=False: dataset.compute_response(BATCH_KEY, images, request, is_private)


def test_simulate_trains_on_few_scenes_with_strategy(scenes, surface_recipe, tmp_path):
    recipe = surface_recipe.model_copy(update={"held_out": 0})
    frozen = {"surfaces": FedAvgM(server_learning_rate=1e-9)}
    model = simulate(scenes[0].path.parent, tmp_path / "m", drones=3, recipe=recipe, strategy=frozen).model
    assert model.surface_head.objects == tuple(SCENE_COLOURS)
    assert np.abs(model.surface_head.network.output_bias).max() < 1e-6  # It is initialized to zero.


@pytest.mark.parametrize(
    ("limit", "code"), [({"paused": True}, "drone_paused"), ({"memory_mb": 100}, "drone_memory_limit")]
)
def test_owner_limit_interrupts_embedding_views(home, compute_response, surface_recipe, limit, code):
    request = build_sealing_request(surface_recipe, list(map(Label, SCENE_COLOURS)), 3)
    compute_response(Request(Step.LABEL_COUNTS, request.settings))
    home.update_settings(**limit)
    with raises_error(code, error_type=FleetError):
        compute_response(request)
    home.update_settings(paused=False, memory_mb=10**6)
    assert any(name.startswith("cells/") and block.sample_count for name, block in compute_response(request).items())


def test_private_response_is_bounded_and_counts_scene_once(compute_response, scenes):
    settings = {"labels": list(SCENE_COLOURS), "held_out": 0}
    for step in (Step.SEAL, Step.CELL_GRADIENT):
        with raises_error("privacy_step_unbounded", error_type=FleetError):
            compute_response(Request(step, settings, SCALING), is_private=True)
    response = compute_response(Request(Step.PRIVATE_LABEL_COUNTS, settings, SCALING), is_private=True)
    assert response["all"].arrays["counts"].sum() == len({example.path for example in scenes}) < len(scenes)
