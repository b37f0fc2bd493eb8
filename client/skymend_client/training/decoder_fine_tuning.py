"""Fine-tune the mask decoder of one object on a few masks, on one machine."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.decoder_inputs import DecoderInputs, compute_crack_inputs
from skymend_client.inference.segmenter import Segmenter
from skymend_client.training.generated_cracks import load_pretrained_crack_weights
from skymend_client.training.mask_crack_crops import CrackAugmentationConfig, has_crack_mask, sample_crack_crop
from skymend_client.training.mask_crops import Patch, cut_patches, generate_batches
from skymend_common.model import mask_network
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.mask_network import DECODER_FORMAT, MAP_STRIDES, Layer, MaskDecoder
from skymend_common.model.model import Model
from skymend_common.model.recipe import MaskRecipe
from skymend_common.model.tensors import Arrays
from skymend_common.training.mask_rounds import get_decoder_layers
from skymend_common.utils.progress import ProgressCallback

_MAX_STORED_PIXELS = 100_000_000
_THRESHOLDS = np.linspace(-1.5, 1.5, 10, dtype=np.float32)


@dataclass(frozen=True)
class FineTuningConfig:
    """Chosen on outlines that scripted clicks traced in the train split of `road-cracks`."""

    min_mask_count: int = 3
    holdout_stride: int = 4
    steps_per_mask: int = 50
    step_range: tuple[int, int] = (150, 500)
    learning_rate: float = 0.015
    final_step_fraction: float = 0.3
    """Of the steps, which run on all masks once the held-out ones are scored."""
    max_negative_fraction: float = 0.3
    """Intact images per mask."""
    min_f1_gain: float = 0.02
    """On the held-out masks. With less, the model keeps its outlines."""
    min_first_f1_gain: float = -0.2
    """The same for the first real masks of cracks, which nearly always help, though a few score noisily."""
    scored_distance_px: int = 80
    """Only pixels this close to a mask are scored, since damage elsewhere in its image may not be outlined."""
    augmentation: CrackAugmentationConfig = CrackAugmentationConfig(  # noqa: RUF009 - it is immutable
        generated_pavement_fraction=0.08,
        damage_crop_fraction=0.4,
        downscale_fraction=0.2,
        min_zoom=0.5,
        low_contrast_fraction=0.2,
        distractor_fraction=0.05,
        degraded_fraction=0.08,
    )


FINE_TUNING_CONFIG = FineTuningConfig()

MaskedImage = tuple[np.ndarray, np.ndarray]
"""An RGB image and its bool mask."""


@dataclass(frozen=True)
class FineTuningResult:
    decoder: MaskDecoder | None
    """The model's own decoder, unless the F1 improved."""
    held_out_count: int
    f1_before: float
    f1_after: float


def fine_tune_decoder(
    model: Model,
    object_name: str,
    samples: Sequence[MaskedImage],
    intact_images: Sequence[np.ndarray],
    progress: ProgressCallback,
    config: FineTuningConfig = FINE_TUNING_CONFIG,
) -> FineTuningResult | None:
    """Train the decoder of `object_name` on `samples` and `intact_images`, or return None if they are too few.

    A new crack decoder starts from the pretrained one. Any other new decoder needs `MIN_SAMPLE_COUNT` masks.
    """
    rng = np.random.default_rng(0)
    quota_px = _MAX_STORED_PIXELS // max(1, len(samples))
    patches = [cut_patches(image, mask, quota_px, rng) for image, mask in samples]
    negatives = [
        cut_patches(image, np.zeros(image.shape[:2], bool), quota_px, rng)
        for image in intact_images[: int(config.max_negative_fraction * len(samples))]
    ]
    segmenter = Segmenter(model.backbone, model.masks)
    has_decoder = segmenter.has_decoder(object_name)
    is_crack = segmenter.has_crack_decoder(object_name)
    if not has_decoder and get_surface_type(object_name) == "road":
        is_crack = 2 * sum(map(has_crack_mask, patches)) > len(patches)
    if len(samples) < (config.min_mask_count if has_decoder or is_crack else MIN_SAMPLE_COUNT):
        return None
    trainer = _DecoderTrainer(model, object_name, is_crack, patches, rng, config)
    is_held_out = np.arange(len(samples)) % config.holdout_stride == 1
    held_out_samples = [sample for sample, flag in zip(samples, is_held_out, strict=True) if flag]
    training_patches = [item for item, flag in zip(patches, is_held_out, strict=True) if not flag]
    step_count = int(np.clip(config.steps_per_mask * len(samples), *config.step_range))
    final_step_count = round(config.final_step_fraction * step_count)
    rates = np.linspace(config.learning_rate, 0, step_count, endpoint=False)

    def report_progress(step: int) -> None:
        progress(f"Learning the outlines of {object_name}", step, step_count)

    trainer.train_steps(training_patches + negatives, rates[:-final_step_count], report_progress)
    side_px = round(math.sqrt(np.mean([mask.size for _, mask in samples])))
    trial_decoder = trainer.export_decoder(side_px, samples)
    f1_before, f1_after = (
        _score_masks(Segmenter(model.backbone, decoder), object_name, held_out_samples, config)
        for decoder in (model.masks, trial_decoder)
    )
    has_learned_masks = bool(model.masks and model.masks.settings["metrics"].get(object_name))
    if f1_after < f1_before + (config.min_f1_gain if has_learned_masks or not is_crack else config.min_first_f1_gain):
        return FineTuningResult(model.masks, len(held_out_samples), f1_before, f1_after)
    trainer.train_steps(patches + negatives, rates[-final_step_count:], report_progress)
    return FineTuningResult(trainer.export_decoder(side_px, samples), len(held_out_samples), f1_before, f1_after)


def can_fine_tune(model: Model) -> bool:
    """Return whether the decoder of `model` has today's architecture, which one of format 1 has not."""
    return model.masks is None or model.masks.settings["format"] == DECODER_FORMAT


def read_decoder_weights(decoder: MaskDecoder, recipe: MaskRecipe) -> dict[str, tuple[list[Layer], Arrays]]:
    """Invert `export_onnx`: return the layers and the weights of each object of `decoder`."""
    import onnx

    decoders = {}
    branches = [node for node in onnx.load_from_string(decoder.network).graph.node if node.op_type == "If"]
    for name, is_crack, branch in zip(decoder.objects, decoder.settings["cracks"], branches, strict=True):
        nodes = onnx.helper.get_node_attr_value(branch, "then_branch").node
        constants = {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
        layers = get_decoder_layers(recipe, is_crack)
        weights = {
            f"{layer.name}.{suffix}": onnx.numpy_helper.to_array(constants[key])
            for layer, node in zip(layers, (node for node in nodes if node.op_type == "Conv"), strict=True)
            for suffix, key in zip(("weight", "bias"), node.input[1:], strict=True)
        }
        decoders[name] = layers, weights
    return decoders


class _DecoderTrainer:
    def __init__(
        self,
        model: Model,
        object_name: str,
        is_crack: bool,
        images: list[list[Patch]],
        rng: np.random.Generator,
        config: FineTuningConfig,
    ) -> None:
        from skymend_client.training.mask_optimizer import TorchDecoder

        self._model = model
        self._object_name = object_name
        self._is_crack = is_crack
        self._rng = rng
        self._config = config
        self._completed_step_count = 0
        self._recipe = recipe = model.recipe.masks
        self._decoders = read_decoder_weights(model.masks, recipe) if model.masks else {}
        self._layers = get_decoder_layers(recipe, is_crack)
        self._compute_inputs = compute_crack_inputs
        self._scaling: Arrays = {}
        if not is_crack:
            self._compute_inputs = partial(DecoderInputs(model.backbone, 1), shrink=recipe.shrink)
            inputs = self._compute_inputs(next(generate_batches(images, 8 * recipe.batch, recipe.crop_px, rng))[0])
            for key in MAP_STRIDES:
                variance = inputs[key].var(axis=(0, 2, 3))
                scale = (variance + 0.01 * variance.mean() + 1e-8) ** -0.5
                self._scaling[key] = np.stack([inputs[key].mean(axis=(0, 2, 3)), scale])
        self._shapes = mask_network.get_weight_shapes(self._layers, self._count_map_channels())
        self._decoder = TorchDecoder(self._layers, self._get_initial_weights(), self._scaling)

    def train_steps(
        self, images: list[list[Patch]], learning_rates: np.ndarray, on_step: Callable[[int], None]
    ) -> None:
        sample_crop = partial(sample_crack_crop, config=self._config.augmentation) if self._is_crack else None
        generator = generate_batches(images, self._recipe.batch, self._recipe.crop_px, self._rng, sample_crop)

        def iter_batches() -> Iterator[tuple[Arrays, np.ndarray]]:
            for _ in learning_rates:
                self._completed_step_count += 1
                on_step(self._completed_step_count)
                crops, targets = next(generator)
                yield self._compute_inputs(crops), targets

        self._decoder.train_steps(iter_batches(), learning_rates)

    def export_decoder(self, side_px: int, samples: Sequence[MaskedImage]) -> MaskDecoder:
        """Return the model's decoder with these weights, and the threshold that fits `samples` best."""
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        segments = np.split(self._decoder.get_flat_weights(), np.cumsum(sizes)[:-1])
        weights = {key: part.reshape(shape) for (key, shape), part in zip(self._shapes.items(), segments, strict=True)}
        decoders = {
            **self._decoders,
            self._object_name: (self._layers, mask_network.fold_scaling(weights, self._scaling)),
        }
        settings: dict[str, Any] = {
            "format": DECODER_FORMAT,
            "shrink": self._recipe.shrink,
            "views": self._recipe.views,
            "metrics": {},
        }
        settings |= self._model.masks.settings if self._model.masks else {}
        if self._object_name not in self._decoders:
            added = {"objects": self._object_name, "thresholds": 0.0, "sides_px": side_px, "cracks": self._is_crack}
            settings |= {key: [*settings.get(key, ()), value] for key, value in added.items()}
        decoder = MaskDecoder(mask_network.export_onnx(list(decoders.values())), settings)
        thresholds = list(settings["thresholds"])
        thresholds[decoder.objects.index(self._object_name)] += self._fit_threshold(decoder, samples)
        metrics = {**settings["metrics"], self._object_name: {"fine_tuning_masks": len(samples)}}
        return replace(decoder, settings={**settings, "thresholds": thresholds, "metrics": metrics})

    def _fit_threshold(self, decoder: MaskDecoder, samples: Sequence[MaskedImage]) -> float:
        """Return the change of the threshold with the best F1 around the masks of `samples`."""
        segmenter = Segmenter(self._model.backbone, decoder)
        counts = np.zeros((2, len(_THRESHOLDS)))
        for image, mask in samples[:: math.ceil(len(samples) / 16)]:
            logits = segmenter.compute_damage_logits(image, self._object_name)
            is_scored = _find_scored_pixels(mask, self._config)
            for index, threshold in enumerate(_THRESHOLDS):
                predicted = segmenter.extract_damage_mask(logits - threshold, self._object_name)
                counts[:, index] += _count_overlap(predicted, mask, is_scored)
        return float(_THRESHOLDS[(counts[0] / counts[1].clip(min=1)).argmax()])

    def _count_map_channels(self) -> dict[str, int]:
        return {key: value.shape[1] for key, value in self._scaling.items()}

    def _get_initial_weights(self) -> Arrays:
        if self._object_name in self._decoders:
            # The export folded the maps' standardization into the weights, and this is its inverse.
            inverse = {key: (-mean * scale, 1 / scale) for key, (mean, scale) in self._scaling.items()}
            return mask_network.fold_scaling(self._decoders[self._object_name][1], inverse)
        if self._is_crack and self._layers == MaskRecipe().crack_layers:
            return load_pretrained_crack_weights()
        return mask_network.initialize_weights(self._layers, self._count_map_channels(), 0.1, self._recipe.seed)


def _find_scored_pixels(mask: np.ndarray, config: FineTuningConfig) -> np.ndarray:
    return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3) <= config.scored_distance_px


def _count_overlap(predicted: np.ndarray, mask: np.ndarray, is_scored: np.ndarray) -> tuple[int, int]:
    """Return the numerator and the denominator of the F1 score."""
    return 2 * int((predicted & mask).sum()), int((predicted & is_scored).sum() + mask.sum())


def _score_masks(
    segmenter: Segmenter, object_name: str, samples: Sequence[MaskedImage], config: FineTuningConfig
) -> float:
    counts = [
        _count_overlap(segmenter.segment_damage(image, object_name), mask, _find_scored_pixels(mask, config))
        for image, mask in samples
    ]
    numerator, denominator = np.sum(counts, axis=0)
    return float(numerator / max(denominator, 1))
