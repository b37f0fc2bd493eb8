"""Download timm networks and write them to standard output as a `Backbone`. `load_backbone` runs this module.

The attribute names of the torch modules become ONNX node names, so they are part of the backbone's digest.
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import timm
import torch

from skymend_common.model.backbone import Backbone, is_network_directory
from skymend_common.model.cell_network import build_cell_network
from skymend_common.model.recipe import DINO_V2, MOBILE_NET
from skymend_common.utils.errors import SetupError

POOLED_LAYERS = {
    "mobilenetv4_conv_small": (
        "blocks.0",
        "blocks.1",
        "blocks.2.2.dw_mid",
        "blocks.2.4.dw_mid",
        "blocks.2",
        "blocks.4",
    ),
    "mobilenetv3_large_100": ("blocks.1", "blocks.2", "blocks.4", "blocks.6"),
    "vit_small_patch14_dinov2": ("blocks.5", "blocks.11"),
}
"""The layers to pool, by architecture, chosen by cross-validation. Other networks are pooled after each stage."""

_PINNED_REVISIONS = {
    MOBILE_NET: "331fb803779522b685cf942e15f914fb6741c1eb",
    DINO_V2: "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "resnet18": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
"""The Hugging Face commits of the networks that the presets name."""

_MAX_STD_POOLING_CHANNELS = 128
_MAP_STRIDES = (4, 8, 16)


class NormalizedInput(torch.nn.Module):
    """Wraps a timm network so that it takes RGB uint8 [n, h, w, 3]."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        config = network.pretrained_cfg
        self.network = network
        self.scale = 1 / (255 * torch.tensor(config["std"]).view(1, 3, 1, 1))
        self.mean = 255 * torch.tensor(config["mean"]).view(1, 3, 1, 1)

    def forward(self, images: torch.Tensor) -> Any:
        return self.network((images.permute(0, 3, 1, 2).float() - self.mean) * self.scale)


class PooledFeatures(torch.nn.Module):
    """The spatial mean and standard deviation of several layers of each network, averaged over `view_count` views."""

    def __init__(self, networks: list[Any], view_count: int) -> None:
        super().__init__()
        self.view_count = view_count
        self.networks = torch.nn.ModuleList(map(NormalizedInput, networks))
        self.features: list[torch.Tensor] = []
        for network in networks:
            stages = [stage["module"] for stage in network.feature_info][-4:]
            for name in POOLED_LAYERS.get(network.pretrained_cfg["architecture"], stages):
                network.get_submodule(name).register_forward_hook(self._pool_output)

    def _pool_output(self, layer: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
        include_std = output.ndim == 3 or output.shape[1] <= _MAX_STD_POOLING_CHANNELS
        if output.ndim == 3:  # A transformer's tokens, with the class token first.
            tokens = torch.nn.functional.layer_norm(output, [int(output.shape[2])])
            self.features.append(tokens[:, 0])
            output = tokens[:, 1:].transpose(1, 2)[..., None]
        mean = torch.nn.functional.adaptive_avg_pool2d(output, 1).flatten(1)
        self.features.append(_apply_signed_sqrt(mean))
        if include_std:
            mean_square = torch.nn.functional.adaptive_avg_pool2d(output * output, 1).flatten(1)
            self.features.append(_apply_signed_sqrt((mean_square - mean * mean).relu().sqrt()))

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        self.features = []
        if self.view_count > 1:
            rotated = tiles.transpose(1, 2).flip(1)
            tiles = torch.cat([tiles, rotated, tiles.flip(1), rotated.flip(2)][: self.view_count])
        for network in self.networks:
            network(tiles)
        features = torch.cat(self.features, dim=1)
        return features.reshape(self.view_count, -1, int(features.shape[1])).mean(0)


def _apply_signed_sqrt(values: torch.Tensor) -> torch.Tensor:
    """Apply a smooth signed square root, which brings skewed activations closer to a Gaussian."""
    return values / (values.abs() + 0.01).sqrt()


def load_timm_model(name: str, **options: Any) -> Any:
    """Load the pretrained timm network `name`, which is a model name or a directory."""
    source = f"local-dir:{name}" if is_network_directory(name) else name
    if source in _PINNED_REVISIONS:
        repository = timm.get_pretrained_cfg_value(name, "hf_hub_id")
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{_PINNED_REVISIONS[name]}"}
    try:
        return timm.create_model(source, pretrained=True, **options).eval()
    except Exception as error:  # timm, the hub client and its HTTP library share no base exception class.
        cause = str(error).strip().splitlines()[0][:120]
        raise SetupError(
            f"the backbone {name} cannot be loaded ({cause}): connect to Hugging Face once, "
            "give --backbone a directory with its config.json and model.safetensors, or see docs/install.md",
            code="backbone_unavailable",
        ) from error


def export_onnx(
    module: torch.nn.Module, input_name: str, tile_px: int, dynamic_axes: dict[int, str], **options: Any
) -> bytes:
    buffer: Any = io.BytesIO()
    example = torch.zeros((2, tile_px, tile_px, 3), dtype=torch.uint8)
    options |= {"input_names": [input_name], "dynamic_axes": {input_name: dynamic_axes}, "opset_version": 18}
    torch.onnx.export(module.eval(), (example,), buffer, dynamo=False, **options)
    return buffer.getvalue()


def quantize_matmuls(network: bytes) -> bytes:
    """Quantize a transformer's matrix products to integers, which doubles its speed. Convolutions stay in floats.

    Seven-bit weights cannot saturate on processors without VNNI, so every drone computes the same features.
    """
    graph = onnx.load_from_string(network)
    if not any(node.op_type == "MatMul" for node in graph.graph.node):
        return network
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "network.onnx")
        quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return path.read_bytes()


def export_backbone(tile_px: int, view_count: int, mask_name: str, cell_name: str, names: list[str]) -> Backbone:
    """Export the networks `names` for features, and `mask_name` for maps. An empty `mask_name` selects the default."""
    cell_network = build_cell_network(load_timm_model(cell_name, num_classes=0), cell_name) if cell_name else b""
    networks = [load_timm_model(name, num_classes=0) for name in names]
    for network in networks:
        if hasattr(network, "set_input_size"):
            network.set_input_size(img_size=(tile_px, tile_px))
    strides = {
        name: [stage["reduction"] for stage in network.feature_info]
        for name, network in zip(names, networks, strict=True)
    }
    mask_name = mask_name or next((name for name in names if set(_MAP_STRIDES) <= set(strides[name])), MOBILE_NET)
    reductions = load_timm_model(mask_name, features_only=True).feature_info.reduction()
    stage_indices = [index for index, stride in enumerate(reductions) if stride in _MAP_STRIDES]
    map_module = NormalizedInput(load_timm_model(mask_name, features_only=True, out_indices=stage_indices))

    feature_module = PooledFeatures(networks, view_count)
    feature_count = feature_module(torch.zeros((1, tile_px, tile_px, 3), dtype=torch.uint8)).shape[1]
    feature_network = quantize_matmuls(export_onnx(feature_module, "tiles", tile_px, {0: "n"}))
    map_network = export_onnx(map_module, "pictures", 64, {0: "n", 1: "h", 2: "w"})
    return Backbone(tile_px, feature_count, feature_network, map_network, cell_network)


if __name__ == "__main__":
    try:
        with torch.no_grad(), redirect_stdout(sys.stderr):
            backbone = export_backbone(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4], sys.argv[5:])
    except SetupError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(backbone.to_bytes())
