"""Semantic segmentation: name the object at every position of an image."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from skymend_client.imaging.images import resize_image
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_common.model.head import TilePredictions
from skymend_common.model.kmeans import softmax
from skymend_common.model.surface_head import CELL_PX


@dataclass(frozen=True)
class SegmentationConfig:
    """Chosen on `whole-scenes/surfaces` with each scene held out in turn, and on model-labelled points of `survey`."""

    still_side_px: tuple[int, int] = (560, 1344)
    """The range of the longer side at which a photo is segmented."""
    still_scale_step: float = 1.6
    max_window_cells: int = 34
    """The side of the largest input to the transformer, whose cost grows with the square of its cells."""
    window_overlap_cells: int = 3
    logit_scale: float = 2.0
    """Undoes the underconfidence that label smoothing and input noise cause."""
    finer_scale_weight: float = 1.5
    """The weight of a scale's logits, relative to that of the next coarser one, which misses small objects."""
    map_pixels_per_cell: int = 3
    smoothing_iterations: int = 24
    smoothing_strength: float = 40
    """The weight of an identically coloured neighbour, relative to that of a pixel's own probabilities."""
    colour_scale: float = 3
    """The colour distance, in 8-bit Lab units, over which that weight falls by a factor of e."""
    min_confident_probability: float = 0.8
    """A window in which one object has this probability everywhere is not segmented again at a finer scale."""
    min_contrast: float = 0.6
    """A region whose grey levels deviate less is blank, such as an overexposed one or a border without data."""


_CONFIG = SegmentationConfig()
_MAP_PIXELS_PER_TILE = 16
_MAX_BATCH_TILES = 64


def choose_still_scales(size: tuple[int, int], finest_scale: float | None = None) -> tuple[float, ...]:
    """Return the increasing factors by which a photo of `size` is resized for segmentation. It is never enlarged.

    `finest_scale` follows from the ground sample distance. Where that is unknown, the whole range is searched.
    """
    min_scale, max_scale = (min(1, side_px / max(size)) for side_px in _CONFIG.still_side_px)
    step = _CONFIG.still_scale_step
    finest_scale = min(max_scale, max(finest_scale * step**0.5, min_scale * step)) if finest_scale else max_scale
    middle_scales = [(min_scale * finest_scale) ** 0.5] if finest_scale > 2 * min_scale else []
    return min(min_scale, finest_scale / step), *middle_scales, finest_scale


def segment_tiles(
    image: np.ndarray,
    tile_px: int,
    predict: Callable[[np.ndarray], TilePredictions],
    objects: Sequence[str],
    is_valid: np.ndarray | None = None,
) -> np.ndarray:
    """Return one-hot probabilities like those of `CellSegmenter`, with one object per tile of `image`.

    The probabilities are zero for the tiles that are false in `is_valid` [rows, columns].
    """
    tiles = image.reshape(len(image) // tile_px, tile_px, -1, tile_px, 3).swapaxes(1, 2)
    probabilities = np.zeros((*tiles.shape[:2], len(objects) + 1), np.float32)
    positions = np.argwhere(np.ones(tiles.shape[:2], bool) if is_valid is None else is_valid)
    for start in range(0, len(positions), _MAX_BATCH_TILES):
        rows, columns = positions[start : start + _MAX_BATCH_TILES].T
        names = predict(tiles[rows, columns]).object
        probabilities[rows, columns, [objects.index(name) if name in objects else -1 for name in names]] = 1
    return probabilities.repeat(_MAP_PIXELS_PER_TILE, axis=0).repeat(_MAP_PIXELS_PER_TILE, axis=1)


def find_best_classes(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the most probable class, uint8 [h, w], of `probabilities` enlarged to `size`, one class at a time."""
    best_classes = np.zeros(size[::-1], np.uint8)
    best_levels = np.zeros(size[::-1], np.uint8)
    for index in np.unique(probabilities.argmax(axis=2)):
        levels = cv2.resize((255 * probabilities[..., index]).astype(np.uint8), size, interpolation=cv2.INTER_LINEAR)
        best_classes[levels >= best_levels] = index
        np.maximum(best_levels, levels, out=best_levels)
    return best_classes


class CellClassifier(Protocol):
    """A `SurfaceHead`, or one that clicks correct."""

    @property
    def objects(self) -> tuple[str, ...]: ...
    def classify_cells(self, features: np.ndarray, /) -> np.ndarray: ...


class CellSegmenter:
    """Segments images with a surface head. It is thread-safe."""

    def __init__(self, head: CellClassifier, embedder: CellEmbedder) -> None:
        self._head = head
        self._embedder = embedder

    def segment_image(self, image: np.ndarray, scales: Sequence[float]) -> np.ndarray:
        """Return probabilities [h, w, objects + 1] on a reduced grid over `image`. The last class is "unknown".

        The logits of the image resized by each of the increasing `scales` are averaged.
        """
        logits = None
        weights = get_scale_weights(len(scales))
        for scale, blend in zip(scales, weights / weights.cumsum(), strict=True):
            resized = resize_to_cells(image, scale)
            size = resized.shape[1] // CELL_PX, resized.shape[0] // CELL_PX
            coarse_logits = None if logits is None else resize_channels(logits, size)
            logits = self._compute_logits(resized, coarse_logits)
            if coarse_logits is not None:
                logits = coarse_logits + blend * (logits - coarse_logits)
        assert logits is not None
        return refine_logits(logits, image)

    def _compute_logits(self, image: np.ndarray, coarse_logits: np.ndarray | None) -> np.ndarray:
        """Classify the cells of `image` in overlapping windows, except where `coarse_logits` are confident."""

        def classify_window(pixels: np.ndarray, window: tuple[slice, slice]) -> np.ndarray:
            if coarse_logits is not None and _is_uniform(coarse_logits[window]):
                return coarse_logits[window]
            return _CONFIG.logit_scale * self._head.classify_cells(self._embedder.embed_image(pixels))

        return blend_windows(image, classify_window)


def get_logit_scale() -> float:
    return _CONFIG.logit_scale


def get_scale_weights(scale_count: int) -> np.ndarray:
    """Return the weight of each scale's logits, from the coarsest. They sum to 1."""
    weights = _CONFIG.finer_scale_weight ** np.arange(scale_count, dtype=np.float32)
    return weights / weights.sum()


def resize_to_cells(image: np.ndarray, scale: float) -> np.ndarray:
    """Return `image` resized by about `scale`, to a whole number of cells."""
    columns, rows = (max(1, round(side * scale / CELL_PX)) for side in image.shape[1::-1])
    return resize_image(image, (columns * CELL_PX, rows * CELL_PX))


def blend_windows(image: np.ndarray, compute: Callable[[np.ndarray, tuple[slice, slice]], np.ndarray]) -> np.ndarray:
    """Return float32 [rows, columns, channels] over the cells of `image`, blended from overlapping windows.

    `compute` maps a window's pixels, and its rows and columns of cells, to its values.
    """
    shape = image.shape[0] // CELL_PX, image.shape[1] // CELL_PX
    totals = None
    total_weights = np.zeros((*shape, 1), np.float32)
    for rows, columns in itertools.product(*map(_split_into_windows, shape)):
        pixels = image[rows.start * CELL_PX : rows.stop * CELL_PX, columns.start * CELL_PX : columns.stop * CELL_PX]
        values = compute(pixels, (rows, columns))
        totals = np.zeros((*shape, values.shape[2]), np.float32) if totals is None else totals
        weights = np.outer(*map(_create_taper, values.shape[:2]))[..., None]
        totals[rows, columns] += weights * values
        total_weights[rows, columns] += weights
    return totals / total_weights


def get_map_size(cell_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the width and height of the probabilities that `refine_logits` makes of cells of `cell_shape`."""
    return cell_shape[1] * _CONFIG.map_pixels_per_cell, cell_shape[0] * _CONFIG.map_pixels_per_cell


def refine_logits(logits: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return probabilities on a finer grid than the cells' `logits`, with boundaries on the edges of `image`."""
    map_size = get_map_size(logits.shape)
    guide = resize_image(image, map_size)
    probabilities = smooth_probabilities(softmax(resize_channels(logits, map_size, cv2.INTER_CUBIC)), guide)
    probabilities[find_blank_pixels(guide)] = np.eye(logits.shape[2])[-1]
    return probabilities


def _is_uniform(logits: np.ndarray) -> bool:
    return bool(softmax(logits).min(axis=(0, 1)).max() >= _CONFIG.min_confident_probability)


def _split_into_windows(cell_count: int) -> list[slice]:
    overlap = _CONFIG.window_overlap_cells
    window_count = max(1, math.ceil((cell_count - overlap) / (_CONFIG.max_window_cells - overlap)))
    length = math.ceil((cell_count + overlap * (window_count - 1)) / window_count)
    return [slice(start, start + length) for start in np.linspace(0, cell_count - length, window_count).astype(int)]


def _create_taper(length: int) -> np.ndarray:
    distances = np.minimum(np.arange(length), np.arange(length)[::-1]) + 1
    return np.minimum(distances, _CONFIG.window_overlap_cells).astype(np.float32)


def find_blank_pixels(image: np.ndarray) -> np.ndarray:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    kernel = np.ones((4 * _CONFIG.map_pixels_per_cell + 1,) * 2, np.uint8)
    is_constant = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, kernel) == 0
    is_clipped = (gray < 4) | (gray > 251)
    return (cv2.dilate((is_constant & is_clipped).astype(np.uint8), kernel) > 0) | (gray.std() < _CONFIG.min_contrast)


def resize_channels(array: np.ndarray, size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Resize `array` [h, w, channels], with any number of channels, to `size` (width, height)."""
    channels = [cv2.resize(array[..., index], size, interpolation=interpolation) for index in range(array.shape[2])]
    return np.stack(channels, axis=2)


def smooth_probabilities(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Diffuse `probabilities` [h, w, classes] between similarly coloured neighbours in `image`, of the same size.

    These are Jacobi iterations of weighted least squares smoothing. They move boundaries onto the image's edges.
    """
    colours = cv2.cvtColor(image, cv2.COLOR_RGB2LAB) * np.array([0.5, 1, 1], np.float32)
    vertical, horizontal = (
        _CONFIG.smoothing_strength * np.exp(-np.linalg.norm(np.diff(colours, axis=axis), axis=2) / _CONFIG.colour_scale)
        for axis in (0, 1)
    )
    data = np.ascontiguousarray(probabilities.transpose(2, 0, 1), np.float32)

    def add_neighbours(totals: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals[:, 1:] += vertical * values[:, :-1]
        totals[:, :-1] += vertical * values[:, 1:]
        totals[:, :, 1:] += horizontal * values[:, :, :-1]
        totals[:, :, :-1] += horizontal * values[:, :, 1:]
        return totals

    normalizers = 1 / add_neighbours(np.ones_like(data[:1]), np.ones_like(data[:1]))
    smoothed = data
    for _ in range(_CONFIG.smoothing_iterations):
        smoothed = add_neighbours(data.copy(), smoothed) * normalizers
    return np.ascontiguousarray(smoothed.transpose(1, 2, 0))
