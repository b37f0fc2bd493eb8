"""Compose the views that the surface head trains on, from a client's scenes and its whole-image labels.

A transformer's cell depends on all of its input. A head that saw each object only in images of its own learns to
recognize those images, and fails on a frame that mixes objects. So labelled images are pasted into shared views.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import cv2
import numpy as np

from skymend_client.datasets.scenes import Scene
from skymend_client.imaging.images import read_image, resize_image
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.training import augmentation
from skymend_client.training.augmentation import draw_log_uniform, to_uint8
from skymend_client.training.dataset import Example
from skymend_common.model.surface_head import CELL_PX

VIEW_PX = 20 * CELL_PX
_UNLABELLED = -1


@dataclass(frozen=True)
class ViewConfig:
    """Chosen on `whole-scenes/surfaces` with each scene held out in turn, on houses of the `roof-collapse` train split
    pasted on grass, and on model-labelled points of `survey`."""

    centre_prior_sigma: float = 0.25
    """A whole-image label weights its pixels by a Gaussian with this fraction of the side as its deviation."""
    paste_side_px: tuple[int, int] = (40, 170)
    full_weight_side_px: int = 100
    """The pixels of a larger pasted image weigh less, so that small ones are not outweighed."""
    generated_background_probability: float = 0.35
    plain_image_probability: float = 0.2
    scene_zoom_range: tuple[float, float] = (0.19, 0.72)
    """The side of a view as a fraction of the longer side of its scene."""
    shadow_probability: float = 0.5
    min_background_chroma: float = 0.3
    """Generated textures whose log colour channels span less may resemble asphalt or concrete, so have no label."""


_CONFIG = ViewConfig()


class SceneStyle(Enum):
    """The strength of a scene view's augmentation. Each style alone generalizes worse than their mixture."""

    PLAIN = auto()
    RECOLOURED = auto()
    WITH_GENERATED_ROAD = auto()


_SCENE_STYLES = (*[SceneStyle.PLAIN, SceneStyle.RECOLOURED] * 2, SceneStyle.WITH_GENERATED_ROAD)


@dataclass
class View:
    """A square RGB image with a weighted label per pixel."""

    image: np.ndarray
    class_indices: np.ndarray
    weights: np.ndarray
    is_exact: np.ndarray

    @classmethod
    def create(
        cls, image: np.ndarray, class_indices: np.ndarray | int, weights: np.ndarray | float = 1, is_exact: bool = True
    ) -> "View":
        shape = image.shape[:2]
        return cls(
            image,
            np.full(shape, class_indices, np.int16),
            np.full(shape, weights, np.float32),
            np.full(shape, is_exact),
        )

    def paste_window(self, other: "View", left: int, top: int) -> None:
        for target, source in zip(vars(self).values(), vars(other).values(), strict=True):
            target[top : top + len(source), left : left + len(source)] = source

    def paste_masked(self, other: "View", mask: np.ndarray) -> None:
        for target, source in zip(vars(self).values(), vars(other).values(), strict=True):
            target[mask] = source[mask]

    def compute_cell_labels(self, class_count: int) -> np.ndarray:
        """Return the mean weight [cells, 2, classes] of each class in each cell, by exact and then by weak labels."""
        cells_per_side = len(self.image) // CELL_PX
        positions = np.arange(len(self.image)) // CELL_PX
        cell_indices = positions[:, None] * cells_per_side + positions
        bins = (2 * cell_indices + ~self.is_exact) * class_count + self.class_indices
        is_labelled = self.class_indices != _UNLABELLED
        sums = np.bincount(bins[is_labelled], self.weights[is_labelled], cells_per_side**2 * 2 * class_count)
        return (sums / CELL_PX**2).astype(np.float32).reshape(-1, 2, class_count)


class ViewComposer:
    """Draws views labelled with indices into `objects`. The index after the last object is the background class.

    Whole-image `examples` are drawn in proportion to `sampling_weights`. It is thread-safe.
    """

    def __init__(self, objects: Sequence[str], examples: Sequence[Example], sampling_weights: np.ndarray) -> None:
        self._objects = list(objects)
        self._examples = examples
        self._probabilities = sampling_weights / max(sampling_weights.sum(), 1e-12)
        self._surface_types = np.array([*map(get_surface_type, objects), "other"])

    def compose_image_view(self, rng: np.random.Generator) -> View:
        """Return one labelled image, or a generated background, with other labelled images pasted over it."""
        choice = rng.random()
        if choice < _CONFIG.generated_background_probability:
            view = self._generate_background(rng)
            paste_count = rng.integers(3, 8)
        else:
            view = self._crop_example(self._draw_example(rng), VIEW_PX, rng)
            if choice > 1 - _CONFIG.plain_image_probability:
                return view
            view.weights = 0.25 * view.weights**0.3
            paste_count = rng.integers(1, 6)
        self._paste_examples(view, int(paste_count), _CONFIG.paste_side_px[1], rng)
        return _add_shadows(view, rng)

    def compose_pasted_view(self, paste_count: int, max_side_px: int, rng: np.random.Generator) -> View:
        """Return a generated background with `paste_count` labelled images pasted over it."""
        view = self._generate_background(rng)
        self._paste_examples(view, paste_count, max_side_px, rng)
        return view

    def compose_scene_view(self, scene: Scene, view_index: int, rng: np.random.Generator) -> View:
        """Return a part of `scene`. Consecutive values of `view_index` cycle through the augmentation styles."""
        style = _SCENE_STYLES[view_index % len(_SCENE_STYLES)]
        view = self._crop_scene(scene, style, rng)
        if style is SceneStyle.RECOLOURED:
            other_view = self._crop_scene(scene, style, rng)
            if rng.random() < 0.4:  # ClassMix (Olsson et al. 2021): one object in the surroundings of another view.
                centre_class = other_view.class_indices[VIEW_PX // 2, VIEW_PX // 2]
                view.paste_masked(other_view, other_view.class_indices == centre_class)
        elif style is SceneStyle.WITH_GENERATED_ROAD:
            self._paint_road(view, rng)
        if style is not SceneStyle.PLAIN and len(self._examples) and rng.random() < 0.4:
            self._paste_examples(view, int(rng.integers(1, 3)), _CONFIG.full_weight_side_px, rng)
        return _add_shadows(view, rng)

    def _draw_example(self, rng: np.random.Generator) -> Example:
        return self._examples[rng.choice(len(self._examples), p=self._probabilities)]

    def _crop_example(self, example: Example, side_px: int, rng: np.random.Generator) -> View:
        image = read_image(example.path, 2 * side_px)
        height, width = image.shape[:2]
        crop_px = max(1, round(min(height, width) * rng.uniform(0.75, 1)))
        top, left = rng.integers([height - crop_px + 1, width - crop_px + 1])
        crop = resize_image(image[top : top + crop_px, left : left + crop_px], (side_px, side_px))
        crop = augmentation.jitter_colours(np.ascontiguousarray(np.rot90(crop, int(rng.integers(4)))), rng)
        offsets = (np.arange(side_px) + 0.5) / side_px - 0.5
        profile = np.exp(-0.5 * (offsets / _CONFIG.centre_prior_sigma) ** 2)
        return View.create(crop, self._objects.index(example.object), np.outer(profile, profile), is_exact=False)

    def _paste_examples(self, view: View, count: int, max_side_px: int, rng: np.random.Generator) -> None:
        for index in range(count):
            side_px = round(draw_log_uniform(_CONFIG.paste_side_px[0], max_side_px, rng))
            example = self._draw_example(rng)
            patch = self._crop_example(example, side_px, rng)
            if index == 0 and get_surface_type(example.object) == "road":
                texture = np.pad(patch.image, [(0, VIEW_PX - side_px)] * 2 + [(0, 0)], "symmetric")
                road = View.create(texture, self._objects.index(example.object), 0.5, is_exact=False)
                view.paste_masked(road, augmentation.generate_ribbon_mask(VIEW_PX, rng))
            else:
                patch.weights *= min(1, _CONFIG.full_weight_side_px / side_px)
                view.paste_window(patch, *rng.integers(VIEW_PX - side_px + 1, size=2))

    def _generate_background(self, rng: np.random.Generator) -> View:
        layers = []
        for _ in range(2):
            log_tint = rng.normal(0, 0.2, 3)
            texture = augmentation.generate_texture(VIEW_PX, rng.uniform(50, 190) * np.exp(log_tint), 0.13, rng)
            is_green = log_tint[1] > max(log_tint[2], log_tint[0] - 0.15)
            may_be_object = np.ptp(log_tint) < _CONFIG.min_background_chroma or (
                is_green and "lawn" in self._surface_types
            )
            layers.append(View.create(texture, _UNLABELLED if may_be_object else len(self._objects), is_exact=False))
        view, upper_layer = layers
        view.paste_masked(upper_layer, augmentation.generate_noise((VIEW_PX, VIEW_PX), 120, rng) > rng.normal(0, 0.7))
        return view

    def _crop_scene(self, scene: Scene, style: SceneStyle, rng: np.random.Generator) -> View:
        """Return a view at a random zoom and angle, near a pixel of a random object, so that rare ones are seen."""
        size = np.array(scene.indices.shape[::-1])
        side_px = min(size.max() * draw_log_uniform(*_CONFIG.scene_zoom_range, rng), size.min())
        side_px = max(side_px, min(VIEW_PX / 2, size.min()))
        coarse_indices = scene.indices[::2, ::2]
        present_indices = np.flatnonzero(np.bincount(coarse_indices.ravel())[1:]) + 1
        if style is SceneStyle.PLAIN:
            is_target = coarse_indices > 0
        else:
            is_target = coarse_indices == rng.choice(present_indices if len(present_indices) else [0])
        target_index = rng.choice(np.flatnonzero(is_target)) if is_target.any() else 0
        target = 2 * np.array(np.unravel_index(target_index, is_target.shape))[::-1]
        centre = np.clip(target + rng.uniform(-0.3, 0.3, 2) * side_px, side_px / 2, size - side_px / 2)
        angle_deg = 90 * rng.integers(4) if style is SceneStyle.PLAIN else rng.uniform(0, 360)

        def warp_scene(array: np.ndarray, interpolation: int) -> np.ndarray:
            scale = array.shape[1] / size[0]
            matrix = cv2.getRotationMatrix2D(tuple(centre * scale), float(angle_deg), VIEW_PX / side_px / scale)
            matrix[:, 2] += VIEW_PX / 2 - centre * scale
            return cv2.warpAffine(array, matrix, (VIEW_PX, VIEW_PX), None, interpolation, cv2.BORDER_REFLECT)

        # Downscaling first prevents aliasing.
        width, height = np.maximum(size * min(1, VIEW_PX / side_px), 1).round().astype(int)
        image = warp_scene(cv2.resize(scene.image, (width, height), interpolation=cv2.INTER_AREA), cv2.INTER_CUBIC)
        indices = warp_scene(scene.indices, cv2.INTER_NEAREST)
        if style is not SceneStyle.PLAIN and rng.random() < 0.7:
            class_count = len(scene.objects) + 1
            gains = np.exp(rng.normal(-0.12, 0.25, (class_count, 1)) + rng.normal(0, 0.04, (class_count, 3)))
            image = to_uint8(image * cv2.GaussianBlur(gains.astype(np.float32)[indices], (0, 0), 1.2))
        if style is not SceneStyle.PLAIN or rng.random() < 0.75:
            image = augmentation.jitter_colours(image, rng)
        class_indices = [self._objects.index(name) if name in self._objects else _UNLABELLED for name in scene.objects]
        return View.create(image, np.array([_UNLABELLED, *class_indices])[indices], is_exact=scene.is_exact)

    def _paint_road(self, view: View, rng: np.random.Generator) -> None:
        """Lay a curved strip of generated asphalt across the lawns of `view`, below its trees and roofs."""
        road_indices = np.flatnonzero(self._surface_types == "road")
        if len(road_indices) != 1:  # With several types of road, the label of a generated one is unknown.
            return
        is_ground = np.isin(self._surface_types[view.class_indices], ("lawn", "road"))
        is_ground |= view.class_indices == _UNLABELLED
        colour = rng.uniform(70, 200) * np.exp(rng.normal(0, 0.03, 3))
        road = View.create(augmentation.generate_texture(VIEW_PX, colour, 0.04, rng), int(road_indices[0]))
        view.paste_masked(road, augmentation.generate_ribbon_mask(VIEW_PX, rng) & is_ground)


def _add_shadows(view: View, rng: np.random.Generator) -> View:
    if rng.random() < _CONFIG.shadow_probability:
        view.image = augmentation.cast_shadows(view.image, rng)
    return view
