"""Render the coverage as two map layers: the object of each cell, and the ground that was not assessed."""

import base64
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from skymend_client.inspection.results.coverage import Coverage
from skymend_common.model.labels import UNKNOWN

_MAX_SIDE_PX = 1600
_MAX_PIXELS_PER_CELL = 100
_HATCH_PERIOD_PX = 28
_HATCH_WIDTH_PX = 4
_HATCH_PALETTE = ("#00000000", "#e9edf070", "#3b465070")
"""Assessed ground, and the background and the lines of the hatching."""
_OBJECT_COLOURS = {"roof": "#d55e00", "road": "#0072b2", "lawn": "#9be564", "other": "#00694c", UNKNOWN: "#cc79a7"}
_EXTRA_COLOURS = ("#56b4e9", "#e69f00", "#6b4fbb", "#8c564b", "#17becf", "#f0e442", "#111111", "#fb9a99")
_OBJECT_ALPHA = "99"


def build_coverage_layers(coverage: Coverage) -> list[dict[str, Any]]:
    """Return the layers of `coverage`, lowest first. Each has an image, its bounds on the plane and a legend."""
    if not len(coverage.cell_indices):
        return []
    min_index = coverage.cell_indices.min(axis=0)
    offsets = coverage.cell_indices - min_index
    cells_per_pixel = math.ceil((offsets.max() + 1) / _MAX_SIDE_PX)
    offsets //= cells_per_pixel
    size = offsets.max(axis=0) + 1
    bounds = (np.concatenate([min_index, min_index + size * cells_per_pixel]) * coverage.cell_size).tolist()
    columns, rows = offsets.T
    if coverage.is_georeferenced:
        rows = size[1] - 1 - rows

    used_indices, ranks = np.unique(coverage.object_indices, return_inverse=True)
    extra_colours = itertools.cycle(_EXTRA_COLOURS)
    names = coverage.object_names[used_indices].tolist()
    colours = [_OBJECT_COLOURS.get(name) or next(extra_colours) for name in names]
    objects = np.zeros(size[::-1], np.uint8)
    objects[rows, columns] = np.minimum(ranks + 1, 255)
    palette = ["#00000000", *(colour + _OBJECT_ALPHA for colour in colours[:255])]
    layers = [
        {
            "id": "surfaces",
            "title": "Surfaces",
            "src": _encode_png_data_uri(objects, palette),
            "bounds": bounds,
            "is_visible": False,
            "legend": sorted(zip(names, colours, strict=True)),
        }
    ]
    if not coverage.is_assessed.all():
        is_unassessed = np.zeros(size[::-1], bool)
        is_unassessed[rows, columns] = ~coverage.is_assessed
        layers.append(
            {
                "id": "unassessed",
                "title": "Not assessed",
                "src": _encode_png_data_uri(_draw_hatching(is_unassessed), _HATCH_PALETTE),
                "bounds": bounds,
                "is_visible": True,
                "legend": [],
            }
        )
    return layers


def _draw_hatching(mask: np.ndarray) -> np.ndarray:
    """Enlarge `mask`, and return indices into `_HATCH_PALETTE` that hatch it."""
    factor = min(_MAX_PIXELS_PER_CELL, _MAX_SIDE_PX // max(mask.shape))
    mask = mask.repeat(factor, axis=0).repeat(factor, axis=1)
    diagonals = np.add.outer(*(np.arange(side, dtype=np.uint16) for side in mask.shape))
    return mask * (np.uint8(1) + (diagonals % _HATCH_PERIOD_PX < _HATCH_WIDTH_PX))


def _encode_png_data_uri(indices: np.ndarray, palette: Sequence[str]) -> str:
    image = Image.fromarray(indices)
    image.putpalette([channel for colour in palette for channel in ImageColor.getrgb(colour)], "RGBA")
    content = io.BytesIO()
    image.save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
