"""The frozen backbone as ONNX networks, and the cache of exported backbones."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from skymend_common.model import archive
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.cache import get_cache_directory
from skymend_common.utils.errors import InputError, SetupError

if TYPE_CHECKING:
    from skymend_common.model.recipe import Recipe

_POOLED_CELL_TILE_PX = 168
_EXPORT_VERSION = 1
"""Part of the cache key. Increment it when the feature or map network that `backbone_export` writes changes."""
_CELL_EXPORT_VERSION = 2
"""The same for a backbone with a cell network."""


@dataclass(frozen=True, repr=False)
class Backbone:
    tile_px: int
    feature_count: int
    feature_network: bytes
    """ONNX: input "tiles" uint8 [n, tile_px, tile_px, 3] RGB, output pooled features float32 [n, feature_count]."""
    map_network: bytes
    """ONNX: input "pictures" uint8 [n, h, w, 3] RGB, outputs [n, c, h / stride, w / stride] at strides 4, 8 and 16."""
    cell_network: bytes = b""
    """ONNX: input "images" uint8 [n, h, w, 3] RGB, outputs "cells" [n, h / 14, w / 14, features] and "class_tokens"
    [n, features]. It may be empty."""
    pools_cells: bool = False
    """Whether `feature_network` is a cell network, whose mean over cells gives the features. It is not serialized."""

    @cached_property
    def cell_feature_count(self) -> int:
        """The number of features of one cell, as the graph of `cell_network` declares it."""
        import onnx

        [cells] = (output for output in onnx.load_from_string(self.cell_network).graph.output if output.name == "cells")
        return cells.type.tensor_type.shape.dim[-1].dim_value

    def create_pooled_cell_backbone(self, feature_count: int) -> "Backbone":
        """Return the backbone of the transformer head. `feature_count` is that of a cell of `cell_network`."""
        return Backbone(_POOLED_CELL_TILE_PX, feature_count, self.cell_network, b"", pools_cells=True)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.feature_network + self.map_network + str(self.tile_px).encode())
        digest.update(self.cell_network)
        return digest.hexdigest()

    def to_members(self) -> dict[str, bytes]:
        metadata = json.dumps({"tile_px": self.tile_px, "width": self.feature_count}).encode()
        members = {"backbone.json": metadata, "backbone.onnx": self.feature_network, "maps.onnx": self.map_network}
        return members | ({"cells.onnx": self.cell_network} if self.cell_network else {})

    @classmethod
    def from_members(cls, members: dict[str, bytes]) -> "Backbone":
        metadata = json.loads(members["backbone.json"])
        networks = members["backbone.onnx"], members["maps.onnx"], members.get("cells.onnx", b"")
        return cls(metadata["tile_px"], metadata["width"], *networks)

    def to_bytes(self) -> bytes:
        return archive.pack_archive(self.to_members())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Backbone":
        try:
            return cls.from_members(archive.unpack_archive(content))
        except archive.CORRUPTION_ERRORS as error:
            raise InputError(
                f"the backbone is truncated or corrupt ({error}): fetch it again", code="backbone_corrupt"
            ) from error


def is_network_directory(name: str) -> bool:
    """Return whether `name` is a directory rather than a timm name, even if the working directory is inaccessible."""
    return os.path.isdir(name)  # noqa: PTH112 - `Path.is_dir` would raise `PermissionError`.


def get_backbone_path(recipe: "Recipe") -> Path:
    """Return the cache path of the backbone of `recipe`. The file exists only after the first export."""
    arguments = get_export_arguments(recipe)
    directories = [Path(name) for name in arguments[2:] if is_network_directory(name)]
    file_signatures = [
        (str(path.resolve()), path.stat().st_mtime_ns)
        for directory in directories
        for path in sorted(directory.iterdir())
    ]
    # Without a cell network the key must not change, or an offline server would lose its pinned backbone on upgrade.
    key_parts = [_CELL_EXPORT_VERSION, arguments] if arguments[3] else [_EXPORT_VERSION, arguments[:3] + arguments[4:]]
    cache_key = json.dumps([*key_parts, file_signatures])
    return get_cache_directory("backbones") / hashlib.sha256(cache_key.encode()).hexdigest()


def load_backbone(recipe: "Recipe") -> Backbone:
    """Read the backbone of `recipe` from the cache. On a cache miss, download and export it first."""
    from filelock import FileLock

    path = get_backbone_path(recipe)
    with FileLock(path.with_suffix(".lock")):
        try:
            return Backbone.from_bytes(path.read_bytes())
        except (FileNotFoundError, InputError):
            content = _run_export(get_export_arguments(recipe))
            write_atomic(path, content)
            return Backbone.from_bytes(content)


def get_export_arguments(recipe: "Recipe") -> list[str]:
    """Return the arguments of `backbone_export`, which are the parts of `recipe` that determine its backbone."""
    cell_name = recipe.surfaces.backbone if recipe.surfaces.rounds else ""
    return [str(recipe.tile_px), str(recipe.views), recipe.mask_backbone or "", cell_name, *recipe.backbone]


def _run_export(arguments: list[str]) -> bytes:
    """Export in a child process, so that torch and timm do not stay in the caller's memory."""
    command = [sys.executable, "-m", "skymend_common.model.backbone_export", *arguments]
    process = subprocess.run(command, capture_output=True, check=False)
    if process.returncode:
        lines = process.stderr.decode(errors="replace").strip().splitlines()
        message = lines[-1] if lines else f"the backbone export failed with exit code {process.returncode}"
        raise SetupError(message, code="backbone_export_failed")
    return process.stdout
