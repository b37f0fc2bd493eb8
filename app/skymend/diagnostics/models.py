"""Check that a backbone or a model loads, and measure its inference time."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from skymend.diagnostics.machine import check_imports
from skymend.diagnostics.results import Note
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.inference.embedder import Embedder
from skymend_common.model.backbone import Backbone, get_backbone_path, load_backbone
from skymend_common.model.model import Model
from skymend_common.model.offline import remove_surface_head
from skymend_common.model.recipe import Recipe
from skymend_common.model.surface_head import CELL_PX
from skymend_common.utils.errors import InputError, SetupError

_BATCH_SIZE = 4
_FRAME_SIZE_PX = 32 * CELL_PX, 18 * CELL_PX


def check_cached_backbone(recipe: Recipe, fetch: bool, is_required: bool) -> str:
    """Check the cached backbone of `recipe`. The model hub is contacted only if `fetch` is true."""
    if fetch:
        return f"{measure_backbone_speed(load_backbone(recipe))}, from {get_backbone_path(recipe).parent}"
    hint = "run `skymend doctor --fetch` while online, or copy the cache from a computer that has it"
    try:
        return measure_backbone_speed(Backbone.from_bytes(get_backbone_path(recipe).read_bytes()))
    except InputError as error:
        raise SetupError(
            f"the backbone in {get_backbone_path(recipe).parent} is corrupt: {hint}", code="backbone_cache_corrupt"
        ) from error
    except FileNotFoundError:
        check_imports("timm")
    if is_required:
        raise SetupError(
            f"the server's backbone is not in {get_backbone_path(recipe).parent}: {hint}", code="backbone_not_cached"
        )
    if (reduced_recipe := remove_surface_head(recipe)) != recipe and get_backbone_path(reduced_recipe).exists():
        speed = check_cached_backbone(reduced_recipe, fetch=False, is_required=False)
        return Note(f"{speed}; segmenting scenes also needs the cell network: {hint}")
    return Note("not fetched yet; the first training downloads it, and `skymend doctor --fetch` does so now")


def check_model(path: Path) -> str:
    model = Model.load(path)
    return f"{path} knows {', '.join(model.objects)}; {measure_backbone_speed(model.backbone)}"


def measure_backbone_speed(backbone: Backbone) -> str:
    """Describe the inference time of `backbone` per tile, and that of its cell network per frame."""
    embedder = Embedder(backbone)
    tiles = np.zeros((_BATCH_SIZE, backbone.tile_px, backbone.tile_px, 3), np.uint8)
    tile_time_ms = _measure_time_ms(lambda: embedder.embed_tiles(tiles)) / _BATCH_SIZE
    description = f"network {backbone.digest[:12]} runs at {tile_time_ms:.0f} ms per tile"
    if not backbone.cell_network:
        return description
    cell_embedder = CellEmbedder(backbone)
    width, height = _FRAME_SIZE_PX
    frame_time_ms = _measure_time_ms(lambda: cell_embedder.embed_image(np.zeros((height, width, 3), np.uint8)))
    return f"{description}, and its cell network at {frame_time_ms:.0f} ms per frame of {width} x {height} px"


def _measure_time_ms(function: Callable[[], object]) -> float:
    function()  # Warm-up.
    start_time = time.perf_counter()
    function()
    return (time.perf_counter() - start_time) * 1000
