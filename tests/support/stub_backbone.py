"""A tiny random backbone with a cell network, and generated scenes, for quick tests of the surface head."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from skymend_common.model.backbone import Backbone
from skymend_common.model.model import Model
from skymend_common.model.surface_head import CELL_PX

CELL_FEATURE_COUNT = 16
SCENE_COLOURS = {"lawn": (70, 140, 60), "road": (120, 120, 125), "roof": (190, 80, 60)}
_FORMAT_1_MODEL = Path(__file__).parents[1] / "common" / "model" / "model-format-1" / "turned.model"


def build_stub_cell_network() -> bytes:
    """Return an ONNX network with the cell network's interface, whose features are random functions of mean colour."""
    rng = np.random.default_rng(0)
    weights = {
        "weights": rng.normal(0, 0.015, (3, CELL_FEATURE_COUNT)).astype(np.float32),
        "offset": np.full(3, 128, np.float32),
        "cell_axes": np.array([1, 2]),
    }
    nodes = [
        helper.make_node("Cast", ["images"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["pooled"], kernel_shape=[CELL_PX] * 2, strides=[CELL_PX] * 2),
        helper.make_node("Transpose", ["pooled"], ["colours"], perm=[0, 2, 3, 1]),
        helper.make_node("Sub", ["colours", "offset"], ["centred"]),
        helper.make_node("MatMul", ["centred", "weights"], ["angles"]),
        helper.make_node("Sin", ["angles"], ["cells"]),
        helper.make_node("ReduceMean", ["cells", "cell_axes"], ["class_tokens"], keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "cells",
        [helper.make_tensor_value_info("images", TensorProto.UINT8, ["n", "h", "w", 3])],
        [
            helper.make_tensor_value_info("cells", TensorProto.FLOAT, ["n", "rows", "columns", CELL_FEATURE_COUNT]),
            helper.make_tensor_value_info("class_tokens", TensorProto.FLOAT, ["n", CELL_FEATURE_COUNT]),
        ],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8).SerializeToString()


def build_stub_backbone() -> Backbone:
    return replace(Model.load(_FORMAT_1_MODEL).backbone, cell_network=build_stub_cell_network())


def write_scenes(directory: Path, scene_count: int, seed: int = 0) -> Path:
    """Write scenes with one noisy stripe per entry of `SCENE_COLOURS`, in random order, and return `directory`."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    (directory / "objects.json").write_text(json.dumps(list(SCENE_COLOURS)))
    palette = np.array([(0, 0, 0), *SCENE_COLOURS.values()])
    for scene_index in range(scene_count):
        indices = np.tile((rng.permutation(len(SCENE_COLOURS)) + 1).repeat(224), (448, 1)).astype(np.uint8)
        image = (palette[indices] + rng.integers(-20, 21, (*indices.shape, 1))).astype(np.uint8)
        cv2.imwrite(str(directory / f"{scene_index}.jpg"), image[..., ::-1])
        cv2.imwrite(str(directory / f"{scene_index}.objects.png"), indices)
    return directory
