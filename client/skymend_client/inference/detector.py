"""Segment scenes, classify crops and segment their damage with a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_client.imaging.images import resize_image
from skymend_client.inference.cell_embedder import CellEmbedder
from skymend_client.inference.click_correction import apply_clicks
from skymend_client.inference.embedder import Embedder
from skymend_client.inference.leverage import LeverageEstimator
from skymend_client.inference.patch_embedder import PatchEmbedder
from skymend_client.inference.segmenter import Segmenter
from skymend_client.inference.surfaces import CellSegmenter, choose_still_scales, find_best_classes, segment_tiles
from skymend_common.model.head import BroadHead, TilePredictions
from skymend_common.model.labels import Label
from skymend_common.model.model import Model

_MAX_CHUNK_ROWS = 1024
_COARSE_CELLS_PER_SIDE = 8
"""Along the longer side of an image that a model without a surface head segments."""


@dataclass(frozen=True)
class DamageSupport:
    """What a model has learned about the damage of one object."""

    has_classifier: bool = False
    has_decoder: bool = False
    crop_side_px: float | None = None
    """The typical side of the classifier's training images. A format 1 model does not record it."""
    mask_side_px: float | None = None
    """The same for the decoder."""
    is_crack_decoder: bool = False
    """Whether the decoder was trained for thin damage over a wide range of scales, and filters its own components."""
    has_anomaly_model: bool = False
    """Whether `bootstrap` learned its usual appearance, and no labels of its damage, except cracks, replace that."""


@dataclass(frozen=True)
class CropAssessment:
    """Arrays with one entry per crop, all for the object that the crops were assumed to show."""

    damage_logits: np.ndarray
    """The log odds of damage at equal priors, so that damage is predicted above 0. NaN without a classifier."""
    is_object: np.ndarray
    """Whether the crop alone is also classified as that object."""
    novelty: np.ndarray
    """The out-of-distribution score, as a multiple of the model's limit."""
    leverage: np.ndarray
    """How far the damage classifier extrapolates: about 1 for crops like its training images, and 0 if unknown."""


class Detector:
    """The networks and the heads of one model. It is thread-safe."""

    def __init__(self, model: Model, threads: int | None = None) -> None:
        self.model = model
        self.tile_px = model.backbone.tile_px
        self.embedder = Embedder(model.backbone, threads)
        self.segmenter = Segmenter(model.backbone, model.masks, threads)
        head = apply_clicks(model.surface_head, model.corrections.clicks if model.corrections else ())
        self.surface_objects = head.objects if head else model.objects
        self._cell_segmenter = head and CellSegmenter(head, CellEmbedder(model.backbone, threads))
        self.has_surface_head = head is not None
        self._memory_banks = model.anomalies.banks if model.anomalies else {}
        self._patch_embedder = PatchEmbedder(model.backbone, threads)
        self._leverage_estimators: dict[str, LeverageEstimator] = {}

    def predict(self, tiles: np.ndarray) -> TilePredictions:
        """Classify `tiles`, RGB uint8 [n, tile_px, tile_px, 3]."""
        return self.predict_features(self.embedder.embed_tiles(tiles))

    def predict_features(self, features: np.ndarray) -> TilePredictions:
        chunks = np.array_split(features, 1 + len(features) // _MAX_CHUNK_ROWS)
        results = [vars(self.model.head.predict_features(chunk)) for chunk in chunks]
        return TilePredictions(**{key: np.concatenate([result[key] for result in results]) for key in results[0]})

    def assess_crops(self, crops: np.ndarray, object_name: str) -> CropAssessment:
        """Classify the condition of `crops`, RGB uint8 [n, tile_px, tile_px, 3], given that they show `object_name`."""
        head = self.model.head
        features = self.embedder.embed_tiles(crops)
        prior = 0.5
        leverage = np.zeros(len(crops))
        if isinstance(head, BroadHead):
            object_probabilities, novelty = head.classify_objects(features)
            is_object = object_probabilities.argmax(axis=1) == head.objects.index(object_name)
            novelty = novelty / head.novelty_limit
            probabilities = np.full(len(crops), np.nan)
            if fbls := head.fbls.get(object_name):
                components = head.projection.project_features(features)
                probabilities = fbls.predict_probability(components)
                if object_name not in self._leverage_estimators:
                    self._leverage_estimators[object_name] = LeverageEstimator(fbls)
                leverage = self._leverage_estimators[object_name].compute_relative_leverage(components)
                prior = fbls.readout.threshold.item()
        else:
            predictions = head.predict_features(features)
            is_object = predictions.object == object_name
            novelty = np.zeros(len(crops))
            probabilities = np.where(is_object, predictions.damage_probability, 0)
        probabilities = probabilities.clip(1e-4, 1 - 1e-4)
        logits = np.log(probabilities / (1 - probabilities) * (1 - prior) / prior)
        return CropAssessment(logits, is_object, novelty, leverage)

    def get_damage_support(self, object_name: str) -> DamageSupport:
        sides_px = [self.model.image_sides_px.get(str(Label(object_name, damaged)), 0) for damaged in (False, True)]
        has_damage_labels = object_name in self.model.head.damage_objects or (
            self.segmenter.has_decoder(object_name) and not self.segmenter.has_crack_decoder(object_name)
        )
        return DamageSupport(
            object_name in self.model.head.damage_objects,
            self.segmenter.has_decoder(object_name),
            (sides_px[0] * sides_px[1]) ** 0.5 or None,
            self.segmenter.get_mask_side_px(object_name),
            self.segmenter.has_crack_decoder(object_name),
            object_name in self._memory_banks and not has_damage_labels,
        )

    def compute_anomaly_scores(self, image: np.ndarray, object_name: str) -> np.ndarray:
        """Return scores on the grid of `PatchEmbedder`, which are under 1 on most usual patches of `object_name`."""
        features = self._patch_embedder.embed_image(image)
        distances = self._memory_banks[object_name].compute_distances(features.reshape(-1, features.shape[2]))
        return distances.reshape(features.shape[:2])

    def segment_surfaces(self, image: np.ndarray, scales: Sequence[float]) -> np.ndarray:
        """Return the probabilities of `surface_objects` and of "unknown". See `CellSegmenter.segment_image`."""
        assert self._cell_segmenter
        return self._cell_segmenter.segment_image(image, scales)

    def segment_image(self, image: np.ndarray) -> np.ndarray:
        """Return uint8 [h, w] for the RGB `image`: 0 where unknown, and otherwise 1 + an index of `surface_objects`."""
        size = image.shape[1], image.shape[0]
        if self.has_surface_head:
            probabilities = self.segment_surfaces(image, choose_still_scales(size))
        else:
            columns, rows = (max(1, round(_COARSE_CELLS_PER_SIDE * side / max(size))) for side in size)
            tiled_image = resize_image(image, (columns * self.tile_px, rows * self.tile_px))
            probabilities = segment_tiles(tiled_image, self.tile_px, self.predict, self.surface_objects)
        return (find_best_classes(probabilities, size) + 1) % np.uint8(len(self.surface_objects) + 1)

    def predict_mask(self, image: np.ndarray, object_name: str) -> np.ndarray:
        """Map `image`, RGB uint8 [h, w, 3] of any size, to its damage mask, bool [h, w]."""
        return self.segmenter.segment_damage(image, object_name)

    def compute_damage_logits(self, image: np.ndarray, object_name: str) -> np.ndarray:
        """Return the decoder's logits [h, w] for `image`, which are positive on damage."""
        return self.segmenter.compute_damage_logits(image, object_name)

    def extract_damage_mask(self, logits: np.ndarray, object_name: str) -> np.ndarray:
        return self.segmenter.extract_damage_mask(logits, object_name)
