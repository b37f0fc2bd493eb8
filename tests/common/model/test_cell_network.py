"""The cell network against the timm network that it is built from, which is small and has random weights."""

import numpy as np
import onnxruntime
import pytest
import timm
import torch

from skymend_common.model.backbone import get_backbone_path
from skymend_common.model.cell_network import build_cell_network
from skymend_common.model.recipe import Recipe
from skymend_common.utils.errors import SetupError
from tests.support.errors import raises_error


def create_network(architecture):
    torch.manual_seed(0)
    options = {"img_size": 56, "embed_dim": 48, "depth": 4, "num_heads": 3, "init_values": 0.5, "num_classes": 0}
    network = timm.create_model(architecture, **options).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn(parameter.shape)
    return network


@pytest.fixture(scope="module")
def network():
    return create_network("vit_small_patch14_reg4_dinov2")


def run_cell_network(network, images):
    return onnxruntime.InferenceSession(build_cell_network(network, "tiny")).run(None, {"images": images})


def test_outputs_equal_timm_tokens(network):
    images = np.random.default_rng(0).integers(0, 256, (2, 56, 56, 3), np.uint8)
    pixels = (images / 255 - network.pretrained_cfg["mean"]) / network.pretrained_cfg["std"]
    tokens = network._pos_embed(network.patch_embed(torch.tensor(pixels).float().permute(0, 3, 1, 2)))
    middle_tokens = network.blocks[:2](tokens)
    outputs = middle_tokens, network.blocks[2:](middle_tokens)
    expected = torch.cat([torch.nn.functional.layer_norm(output, [48]) for output in outputs], dim=2).numpy()
    cells, class_tokens = run_cell_network(network, images)
    # The tokens have unit variance, and quantization adds a few per cent of noise.
    assert np.abs(cells.reshape(2, 16, 96) - expected[:, 5:]).mean() < 0.03
    assert np.abs(class_tokens - expected[:, 0]).mean() < 0.03


@pytest.mark.parametrize("grid_shape", [(1, 1), (3, 7)])
def test_input_may_have_any_size(network, grid_shape):
    cells, _ = run_cell_network(network, np.zeros((1, 14 * grid_shape[0], 14 * grid_shape[1], 3), np.uint8))
    assert cells.shape == (1, *grid_shape, 96)


def test_build_is_deterministic(network):
    rebuilt = build_cell_network(create_network("vit_small_patch14_reg4_dinov2"), "tiny")
    assert rebuilt == build_cell_network(network, "tiny")


@pytest.mark.parametrize("architecture", ["vit_small_patch14_dinov2", "test_resnet"])
def test_unsuitable_network_is_named(architecture):
    network = create_network(architecture) if "vit" in architecture else timm.create_model(architecture)
    with raises_error("backbone_unsuitable", "surfaces.backbone", architecture, error_type=SetupError):
        build_cell_network(network, architecture)


def test_cache_key_without_cell_network_is_pinned():
    path = get_backbone_path(Recipe.preset("fast", surfaces={"rounds": 0}))
    assert path.name == "8c4740a37b837da169b03d95f71464f7c169695ff7107f570186e50938b5c4a5"
