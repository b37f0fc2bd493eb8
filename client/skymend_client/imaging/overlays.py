"""Draw an index mask over its image, with a legend, for people to check."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from skymend_client.imaging.images import fit_size, resize_image

_SIDE_RANGE_PX = 512, 1600
_OPACITY = 0.4
_FONT_PX = 18
_LEGEND_ROW_PX = 30
_COLOURS = {"roof": (230, 80, 40), "road": (50, 110, 240), "lawn": (240, 230, 60), "other": (190, 110, 210)}
_UNKNOWN_COLOUR = 0, 0, 0
_GOLDEN_RATIO_CONJUGATE = 0.618


def draw_object_overlay(image: np.ndarray, indices: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return `image` tinted by `indices` [h, w] into `names`, of which the first is the unknown class."""
    upscale = max(1, _SIDE_RANGE_PX[0] // max(indices.shape))
    size = fit_size((indices.shape[1] * upscale, indices.shape[0] * upscale), _SIDE_RANGE_PX[1])
    indices = cv2.resize(indices, size, interpolation=cv2.INTER_NEAREST).astype(np.uint8)
    palette = _create_palette(names)
    colours = palette[indices]
    overlay = cv2.addWeighted(resize_image(image, size), 1 - _OPACITY, colours, _OPACITY, 0)
    is_boundary = cv2.morphologyEx(indices, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    overlay[is_boundary] = colours[is_boundary]
    entries = [(names[index], tuple(palette[index].tolist())) for index in np.unique(indices)]
    return np.vstack([overlay, _draw_legend(entries, size[0])])


def _create_palette(names: Sequence[str]) -> np.ndarray:
    """Return uint8 [names, 3]. The hues of objects outside `_COLOURS` follow a low-discrepancy sequence."""
    other_names = [name for name in names[1:] if name not in _COLOURS]
    colours = _COLOURS | {
        name: np.multiply(colorsys.hsv_to_rgb((0.48 + index * _GOLDEN_RATIO_CONJUGATE) % 1, 0.9, 1), 255)
        for index, name in enumerate(other_names)
    }
    return np.array([_UNKNOWN_COLOUR, *(colours[name] for name in names[1:])], np.uint8)


def _draw_legend(entries: Sequence[tuple[str, tuple[int, ...]]], width: int) -> np.ndarray:
    font = ImageFont.load_default(_FONT_PX)
    legend = Image.new("RGB", (width, _LEGEND_ROW_PX * len(entries)), "white")
    canvas = ImageDraw.Draw(legend)
    margin = (_LEGEND_ROW_PX - _FONT_PX) // 2
    left = top = 0
    for name, colour in entries:
        entry_width = round(font.getlength(name)) + 2 * _LEGEND_ROW_PX
        if left and left + entry_width > width:
            left = 0
            top += _LEGEND_ROW_PX
        canvas.rectangle((left + margin, top + margin, left + margin + _FONT_PX, top + margin + _FONT_PX), colour)
        canvas.text((left + _LEGEND_ROW_PX, top + _LEGEND_ROW_PX / 2), name, "black", font, anchor="lm")
        left += entry_width
    return np.asarray(legend)[: top + _LEGEND_ROW_PX]
