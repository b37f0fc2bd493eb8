"""The mask decoder's architecture: one list of layers, which clients train in torch and the server exports to ONNX."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skymend_common.model.tensors import Arrays

DECODER_FORMAT = 2

MAP_STRIDES = {"map4": 4, "map8": 8, "map16": 16}
"""The backbone's feature maps that the decoder reads, and their strides."""

MAX_STRIDE = 32
"""The height and width of the decoder's input must be multiples of this."""

LOG_PIXEL_TABLE = ((np.log(np.arange(256) + 8) - 4.6) * 3).astype(np.float32)
"""The decoder's input for each byte value. In log space, shade is an offset and a color ratio is a difference."""

CONTEXT_STRIDE = 8
CRACK_INPUT_CHANNELS = {"contrast": 1, "context": 4}
"""The inputs of a crack decoder: locally normalized brightness, and log color and grain at `CONTEXT_STRIDE`."""

HEAD_STRIDE = 4
"""The last layer works at this stride, with one channel per pixel of its cell."""


@dataclass(frozen=True)
class Layer:
    """A convolution over the sum of `sources`, plus `skips`, then a ReLU unless `linear`, then 2x `upsample`."""

    name: str
    sources: tuple[str, ...]
    channel_count: int
    kernel_size: int = 3
    stride: int = 1
    skips: tuple[str, ...] = ()
    linear: bool = False
    upsample: bool = False

    @property
    def padding(self) -> int:
        return (self.kernel_size - self.stride) // 2


@dataclass(frozen=True)
class MaskDecoder:
    network: bytes
    """ONNX, from `export_onnx`."""
    settings: dict[str, Any]
    """JSON: format, objects (in network order), their thresholds, sides_px, cracks and metrics, shrink and views."""

    @property
    def objects(self) -> list[str]:
        return self.settings["objects"]


def build_layers(width: int, depth: int, shrink: int) -> list[Layer]:
    """Return a small U-Net over "pixels" with `width` channels, whose encoder adds in the backbone's feature maps.

    `depth` is the number of residual layers at stride 4. The backbone's input is downscaled by `shrink`, so each map
    joins at that multiple of its stride.
    """
    layers = []
    skips_by_stride = defaultdict[int, tuple[str, ...]](tuple)
    for key, stride in MAP_STRIDES.items():
        layers.append(Layer(f"{key}.side", (key,), width, kernel_size=1, linear=True, upsample=stride * shrink > 16))
        skips_by_stride[min(stride * shrink, 16)] += (layers[-1].name,)
    layers += [
        Layer("fine", ("pixels",), 16, kernel_size=4, stride=2),
        Layer("down4", ("fine",), width, kernel_size=2, stride=2, skips=skips_by_stride[4]),
        Layer("keep4", ("down4",), width),
        Layer("down8", ("keep4",), width, kernel_size=2, stride=2, skips=skips_by_stride[8]),
        Layer("keep8", ("down8",), width),
        Layer("down16", ("keep8",), width, kernel_size=2, stride=2, skips=skips_by_stride[16]),
        Layer("up16", ("down16",), width, upsample=True),
        Layer("up8", ("keep8", "up16"), width, upsample=True),
        Layer("up4", ("keep4", "up8"), width),
    ]
    _append_residual_layers(layers, "refine", depth)
    return [*layers, Layer("head", (layers[-1].name,), HEAD_STRIDE**2, kernel_size=1, linear=True)]


def build_crack_layers(width: int, depth: int) -> list[Layer]:
    """Return a U-Net over "contrast" with `width` channels at stride 4, and 16 more at strides 8 and 16.

    It does not read the backbone, and spends that time on `1 + depth` residual layers at each of those.
    """
    coarse_width = width + 16
    layers = [
        Layer("context.side", ("context",), coarse_width, kernel_size=1, linear=True),
        Layer("fine", ("contrast",), coarse_width, kernel_size=8, stride=4),
        Layer("down4", ("fine",), width, kernel_size=1),
        Layer("keep4", ("down4",), width),
        Layer("down8", ("keep4",), coarse_width, kernel_size=2, stride=2, skips=("context.side",)),
        Layer("keep8", ("down8",), coarse_width),
        Layer("down16", ("keep8",), coarse_width, kernel_size=2, stride=2),
    ]
    _append_residual_layers(layers, "refine16.", 1 + depth)
    layers.append(Layer("up16", (layers[-1].name,), coarse_width, upsample=True))
    layers.append(Layer("merge8", ("keep8", "up16"), coarse_width))
    _append_residual_layers(layers, "refine8.", 1 + depth)
    layers.append(Layer("up8", (layers[-1].name,), width, kernel_size=1, upsample=True))
    layers.append(Layer("up4", ("keep4", "up8"), width))
    return [*layers, Layer("head", (layers[-1].name,), HEAD_STRIDE**2, kernel_size=1, linear=True)]


def _append_residual_layers(layers: list[Layer], prefix: str, layer_count: int) -> None:
    for index in range(layer_count):
        previous = layers[-1]
        layers.append(Layer(f"{prefix}{index}", (previous.name,), previous.channel_count, skips=(previous.name,)))


def get_weight_shapes(layers: list[Layer], map_channels: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each layer's weight [out, in, k, k] and bias [out], in serialization order."""
    channels = {"pixels": 3, **CRACK_INPUT_CHANNELS, **map_channels}
    channels |= {layer.name: layer.channel_count for layer in layers}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        input_channels = channels[layer.sources[0]]
        shapes[f"{layer.name}.weight"] = (layer.channel_count, input_channels, layer.kernel_size, layer.kernel_size)
        shapes[f"{layer.name}.bias"] = (layer.channel_count,)
    return shapes


def initialize_weights(
    layers: list[Layer], map_channels: Mapping[str, int], damaged_fraction: float, seed: int
) -> Arrays:
    """Return random weights under which every pixel's predicted probability is `damaged_fraction`."""
    rng = np.random.default_rng(seed)
    weights = {
        key: rng.normal(0, np.prod(shape[1:]) ** -0.5 if shape[1:] else 0, shape).astype(np.float32)
        for key, shape in get_weight_shapes(layers, map_channels).items()
    }
    prior = np.clip(damaged_fraction, 0.01, 0.99)
    weights["head.weight"][:] = 0
    weights["head.bias"][:] = np.log(prior / (1 - prior))
    return weights


def fold_scaling(weights: dict[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
    """Fold each feature map's (mean, scale) in `scaling` into `weights`, which are numpy arrays or torch tensors."""
    folded = dict(weights)
    for key, (mean, scale) in scaling.items():
        if f"{key}.side.weight" not in weights:
            continue
        weight = weights[f"{key}.side.weight"] * scale[:, None, None]
        folded[f"{key}.side.weight"] = weight
        folded[f"{key}.side.bias"] = weights[f"{key}.side.bias"] - (weight[:, :, 0, 0] * mean).sum(1)
    return folded


def export_onnx(decoders: list[tuple[list[Layer], Arrays]]) -> bytes:
    """Export the layers and weights of `decoders` as one network, which runs only the one that "object" indexes.

    Its other inputs are the four-dimensional arrays that any decoder reads. Its output is "logits" [n, 1, h, w].
    """
    from onnx import TensorProto, helper

    def declare_float_tensor(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)

    main = _GraphBuilder("main")
    branch_outputs = []
    for index, (layers, weights) in enumerate(decoders):
        active = _GraphBuilder(f"decoder{index}")
        inactive = _GraphBuilder(f"idle{index}")
        logits = _add_decoder_nodes(active, layers, weights)
        zero = inactive.add_constant(np.zeros((1, 1, 1, 1)))
        branch_outputs.append(
            main.add_node(
                "If",
                main.add_node("Equal", "object", main.add_constant(np.array(index), np.int64)),
                then_branch=helper.make_graph(active.nodes, active.prefix, [], [declare_float_tensor(logits)]),
                else_branch=helper.make_graph(inactive.nodes, inactive.prefix, [], [declare_float_tensor(zero)]),
            )
        )
    input_names = dict.fromkeys(name for layers, _ in decoders for name in _list_input_names(layers))
    inputs = [
        helper.make_tensor_value_info("object", TensorProto.INT64, []),
        *map(declare_float_tensor, input_names),
    ]
    nodes = [*main.nodes, helper.make_node("Sum", branch_outputs, ["logits"])]
    graph = helper.make_graph(nodes, "masks", inputs, [declare_float_tensor("logits")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _list_input_names(layers: list[Layer]) -> list[str]:
    layer_names = {layer.name for layer in layers}
    return [name for layer in layers for name in layer.sources if name not in layer_names]


class _GraphBuilder:
    """Collects ONNX nodes. Each method returns the name of the new node's output."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        name = f"{self.prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_constant(self, array: np.ndarray, dtype: type = np.float32) -> str:
        from onnx import numpy_helper

        return self.add_node("Constant", value=numpy_helper.from_array(array.astype(dtype)))


def _add_decoder_nodes(graph: _GraphBuilder, layers: list[Layer], weights: Arrays) -> str:
    outputs = {name: name for name in _list_input_names(layers)}
    for layer in layers:
        x, *addends = (outputs[name] for name in layer.sources)
        for addend in addends:
            x = graph.add_node("Add", x, addend)
        weight, bias = (graph.add_constant(weights[f"{layer.name}.{suffix}"]) for suffix in ("weight", "bias"))
        x = graph.add_node("Conv", x, weight, bias, strides=[layer.stride] * 2, pads=[layer.padding] * 4)
        for name in layer.skips:
            x = graph.add_node("Add", x, outputs[name])
        x = x if layer.linear else graph.add_node("Relu", x)
        if layer.upsample:
            scales = graph.add_constant(np.array([1, 1, 2, 2]))
            x = graph.add_node(
                "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        outputs[layer.name] = x
    return graph.add_node("DepthToSpace", outputs["head"], blocksize=HEAD_STRIDE, mode="CRD")
