"""The backbones that drones pinned. They are kept in the server's home, since a new export may have another digest."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from skymend_common.model.backbone import Backbone, get_export_arguments, load_backbone
from skymend_common.model.model import Model
from skymend_common.model.offline import remove_surface_head
from skymend_common.model.recipe import Recipe
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError, SetupError
from skymend_server.state.registry import ModelRegistry


class BackboneStore:
    def __init__(self, directory: Path, registry: ModelRegistry) -> None:
        self._directory = directory
        self._registry = registry

    def get_path(self, recipe: Recipe) -> Path:
        """Return the path of the backbone of `recipe`. Unlike a cache key, it is the same in every release."""
        key = hashlib.sha256(json.dumps(get_export_arguments(recipe)).encode()).hexdigest()
        return self._directory / f"{key[:16]}.zip"

    def load_backbone(self, recipe: Recipe) -> Backbone:
        """Return the pinned backbone of `recipe`. The first call pins a stored model's, or else the cached one."""
        path = self.get_path(recipe)
        with suppress(FileNotFoundError, InputError):
            return _read_backbone(path, path.stat().st_mtime_ns)
        backbone = next(self._iterate_model_backbones(path), None)
        if backbone is None and path.exists():
            raise SetupError(
                f"the pinned backbone {path} is corrupt: restore it from a backup, or delete it to export it again",
                code="pinned_backbone_corrupt",
            )
        backbone = backbone or load_backbone(recipe)
        write_atomic(path, backbone.to_bytes())
        return backbone

    def _iterate_model_backbones(self, path: Path) -> Iterator[Backbone]:
        """Yield the backbone of each readable model whose recipe maps to `path`, newest first."""
        for record in self._registry.list_records():
            with suppress(InputError):
                model = Model.load(self._registry.get_model_path(record.version))
                recipe = model.recipe if model.backbone.cell_network else remove_surface_head(model.recipe)
                if not recipe.cnn and self.get_path(recipe) == path:
                    yield model.backbone


@lru_cache(maxsize=1)
def _read_backbone(path: Path, modification_time_ns: int) -> Backbone:
    """`modification_time_ns` is only part of the cache key."""
    return Backbone.from_bytes(path.read_bytes())
