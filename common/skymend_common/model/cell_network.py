"""Build the cell network, an ONNX graph of a DINOv2 transformer, directly from the weights of a timm network.

Compared with tracing, this is faster, selects ONNX Runtime's fused operators, and gives the same bytes with any torch.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from skymend_common.utils.errors import SetupError

_PATCH_PX = 14
_MAX_QUANTIZED_WEIGHT = 64
"""Seven-bit weights cannot saturate on processors without VNNI, so every drone computes the same features."""

_FLOAT_INPUT_LAYERS = {"vit_small_patch14_reg4_dinov2": {"blocks.4.mlp.fc2"}}
"""The layers whose input stays in floats, by architecture, because its outliers are 100 times the typical value.

Quantizing them too raises the features' relative error from 0.1 to 0.4.
"""

_CONTRIB_DOMAIN = "com.microsoft"
_EXPECTED_BLOCK_WEIGHTS = {"ls1.gamma", "ls2.gamma"} | {
    f"{layer}.{parameter}"
    for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    for parameter in ("weight", "bias")
}


class _GraphBuilder:
    """Collects nodes and initializers, and names each value by its index."""

    def __init__(self, weights: dict[str, np.ndarray], float_input_layers: set[str]) -> None:
        self.weights = weights
        self.float_input_layers = float_input_layers
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_nodes(self, operator: str, inputs: list[Any], output_count: int, **attributes: Any) -> list[str]:
        """Add a node with `output_count` outputs. Each of `inputs` is the name of a value, or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"value_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_nodes(operator, list(inputs), 1, **attributes)[0]

    def add_slice(self, value: str, start: int, stop: int) -> str:
        """Slice axis 1 of `value`."""
        return self.add_node("Slice", value, [start], [stop], [1])

    def add_layer_norm(self, tokens: str, layer: str) -> str:
        weights = self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]
        return self.add_node("LayerNormalization", tokens, *weights, epsilon=1e-6)

    def add_linear(self, tokens: str, layer: str, output_scale: np.ndarray | float = 1.0) -> str:
        """Add `layer` with integer weights. ONNX Runtime fuses these nodes into one `DynamicQuantizeMatMul`."""
        weight = self.weights[f"{layer}.weight"].T
        weight_scale = np.maximum(np.abs(weight).max(axis=0) / _MAX_QUANTIZED_WEIGHT, np.finfo(np.float32).tiny)
        quantized_weight = np.rint(weight / weight_scale).astype(np.int8)
        scale: Any = weight_scale * output_scale
        if layer in self.float_input_layers:
            product = self.add_node("MatMul", tokens, self.add_node("Cast", quantized_weight, to=TensorProto.FLOAT))
        else:
            quantized, input_scale, zero_point = self.add_nodes("DynamicQuantizeLinear", [tokens], 3)
            weight_zero_points = np.zeros(len(weight_scale), np.int8)
            product = self.add_node("MatMulInteger", quantized, quantized_weight, zero_point, weight_zero_points)
            product = self.add_node("Cast", product, to=TensorProto.FLOAT)
            scale = self.add_node("Mul", input_scale, scale)
        return self.add_node("Add", self.add_node("Mul", product, scale), self.weights[f"{layer}.bias"] * output_scale)

    def add_block(self, tokens: str, block: str, head_count: int) -> str:
        projections = self.add_linear(self.add_layer_norm(tokens, f"{block}.norm1"), f"{block}.attn.qkv")
        query_key_value = self.add_nodes("Split", [projections], 3, axis=2, num_outputs=3)
        attended = self.add_node("MultiHeadAttention", *query_key_value, num_heads=head_count, domain=_CONTRIB_DOMAIN)
        residual = self.add_linear(attended, f"{block}.attn.proj", self.weights[f"{block}.ls1.gamma"])
        tokens = self.add_node("Add", tokens, residual)
        hidden = self.add_linear(self.add_layer_norm(tokens, f"{block}.norm2"), f"{block}.mlp.fc1")
        hidden = self.add_node("Gelu", hidden, domain=_CONTRIB_DOMAIN)
        residual = self.add_linear(hidden, f"{block}.mlp.fc2", self.weights[f"{block}.ls2.gamma"])
        return self.add_node("Add", tokens, residual)

    def add_output(self, value: str, name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.initializers)}"
        array = np.array(value, np.int64) if isinstance(value, list) else np.ascontiguousarray(value)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name


def build_cell_network(network: Any, name: str) -> bytes:
    """Return `Backbone.cell_network` for the timm `network`, which was loaded from `name`.

    Its features are the normalized tokens of the middle and the last block, for an input of any size.
    """
    _validate_network(network, name)
    weights = {key: value.numpy() for key, value in network.state_dict().items()}
    graph = _GraphBuilder(weights, _FLOAT_INPUT_LAYERS.get(network.pretrained_cfg["architecture"], set()))
    feature_count = network.embed_dim
    tokens, grid_shape = _add_token_embedding(graph, network)
    outputs = []
    for index, block in enumerate(network.blocks):
        tokens = graph.add_block(tokens, f"blocks.{index}", block.attn.num_heads)
        if index + 1 in (len(network.blocks) // 2, len(network.blocks)):
            outputs.append(graph.add_node("LayerNormalization", tokens, np.ones(feature_count, np.float32)))
    features = graph.add_node("Concat", *outputs, axis=2)
    cells = graph.add_slice(features, network.num_prefix_tokens, np.iinfo(np.int32).max)
    cells = graph.add_node("Reshape", cells, graph.add_node("Concat", [0], grid_shape, [2 * feature_count], axis=0))
    class_tokens = graph.add_node("Squeeze", graph.add_slice(features, 0, 1), [1])
    output_specifications = [
        graph.add_output(cells, "cells", ["n", "rows", "columns", 2 * feature_count]),
        graph.add_output(class_tokens, "class_tokens", ["n", 2 * feature_count]),
    ]
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, ["n", "h", "w", 3])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "cells", [images], output_specifications, graph.initializers),
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
        ir_version=8,
    )
    return model.SerializeToString(deterministic=True)


def _add_token_embedding(graph: _GraphBuilder, network: Any) -> tuple[str, str]:
    """Embed the input "images". Return the tokens, with the class and register tokens first, and (rows, columns)."""
    weights = graph.weights
    mean, std = (255 * np.array(network.pretrained_cfg[key], np.float32)[:, None, None] for key in ("mean", "std"))
    pixels = graph.add_node("Transpose", graph.add_node("Cast", "images", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    kernel, bias = weights["patch_embed.proj.weight"] / std, weights["patch_embed.proj.bias"]
    patches = graph.add_node("Conv", graph.add_node("Sub", pixels, mean), kernel, bias, strides=[_PATCH_PX] * 2)
    grid_shape = graph.add_node("Shape", patches, start=2)
    positions = weights["pos_embed"].reshape(1, *network.patch_embed.grid_size, -1).transpose(0, 3, 1, 2)
    position_shape = graph.add_node("Concat", [1, network.embed_dim], grid_shape, axis=0)
    patches = graph.add_node("Add", patches, graph.add_node("Resize", positions, "", "", position_shape, mode="linear"))
    patches = graph.add_node("Transpose", graph.add_node("Reshape", patches, [0, 0, -1]), perm=[0, 2, 1])
    prefix = np.concatenate([weights["cls_token"], weights["reg_token"]], axis=1)
    prefix_shape = graph.add_node("Concat", graph.add_node("Shape", patches, end=1), [1, 1], axis=0)
    return graph.add_node("Concat", graph.add_node("Expand", prefix, prefix_shape), patches, axis=1), grid_shape


def _validate_network(network: Any, name: str) -> None:
    keys = set(network.state_dict())
    block_keys = {key.removeprefix("blocks.0.") for key in keys if key.startswith("blocks.0.")}
    if not (
        block_keys == _EXPECTED_BLOCK_WEIGHTS
        and {"cls_token", "reg_token", "pos_embed", "patch_embed.proj.bias"} <= keys
        and network.patch_embed.patch_size == (_PATCH_PX, _PATCH_PX)
        and network.no_embed_class
        and type(network.blocks[0].mlp).__name__ == "Mlp"
    ):
        raise SetupError(
            f"surfaces.backbone must be a DINOv2 network with registers, {_PATCH_PX} px patches and GELU layers, "
            f"such as vit_small_patch14_reg4_dinov2.lvd142m, got {name}",
            code="backbone_unsuitable",
        )
