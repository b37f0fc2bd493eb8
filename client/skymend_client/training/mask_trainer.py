"""A client's responses to the steps of mask training."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.decoder_inputs import DecoderInputs, compute_crack_inputs
from skymend_client.inference.segmenter import compute_image_logits
from skymend_client.training.dataset import Example
from skymend_client.training.mask_crack_crops import has_crack_mask, sample_crack_crop
from skymend_client.training.mask_crops import Patch, cut_patches, generate_batches
from skymend_client.utils.parallel import get_cpu_count
from skymend_common.model.backbone import Backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.mask_network import MAP_STRIDES
from skymend_common.model.recipe import MaskRecipe
from skymend_common.model.tensors import Arrays
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.mask_rounds import LOGIT_THRESHOLDS, get_decoder_layers, unpack_decoder_arrays
from skymend_common.training.steps import (
    MASK_STEPS,
    MaskCountSettings,
    MaskEvaluateSettings,
    MaskStatisticsSettings,
    MaskTrainSettings,
    Step,
    UnknownStepError,
)
from skymend_common.utils.errors import InputError

if TYPE_CHECKING:
    from skymend_client.training.mask_optimizer import TorchDecoder

log = logging.getLogger(__name__)

MAX_STORED_PIXELS = 250_000_000
"""At four bytes each. Beyond this, a client stores only patches of its larger images."""

_EVALUATION_IMAGE_COUNT = 128
"""The number of images that the whole federation evaluates the thresholds on."""
_MAX_EVALUATION_PX = 1024
_STATISTICS_BATCH_COUNT = 8

_Item = TypeVar("_Item")
_PatchedImages = list[list[Patch]]
"""The patches of each image."""


class MaskTrainer:
    """Unless a `seed` is given, crops are sampled with private randomness, so that no update repeats between runs."""

    def __init__(
        self, examples: Sequence[Example], backbone: Backbone, threads: int | None = None, seed: int | None = None
    ) -> None:
        self._masked_examples = [example for example in examples if example.mask]
        if self._masked_examples and not find_spec("torch"):
            log.warning("this computer's masks train no decoder, since torch is not installed")
            self._masked_examples = []
        self._unmasked_examples = [example for example in examples if not example.mask]
        self._backbone = backbone
        self._thread_count = threads or get_cpu_count()
        self._rng = np.random.default_rng(seed)

    def handle_request(self, request: Request) -> PartialSums:
        if request.step not in MASK_STEPS:
            raise UnknownStepError(request.step)
        objects = request.get_settings(MaskCountSettings)["objects"]
        if request.step == Step.MASK_COUNT:
            return {name: PartialSum(len(self._masked_images.get(name, ()))) for name in objects}
        handlers: Mapping[str, Callable[[_PatchedImages, int, MaskRecipe, Request], PartialSum]] = {
            Step.MASK_STATISTICS: self._compute_statistics,
            Step.MASK_TRAIN: self._train_round,
            Step.MASK_EVALUATE: self._evaluate_thresholds,
        }
        recipe = MaskRecipe(**request.get_settings(MaskStatisticsSettings)["recipe"])
        return {
            name: handlers[request.step](self._masked_images.get(name, []), object_index, recipe, request)
            for object_index, name in enumerate(objects)
        }

    @cached_property
    def _masked_images(self) -> dict[str, _PatchedImages]:
        return self._load_patches(self._masked_examples, MAX_STORED_PIXELS * 3 // 4)

    @cached_property
    def _intact_images(self) -> dict[str, _PatchedImages]:
        """Negative examples by object. They are needed because annotators draw masks only on damaged images."""
        examples = []
        for name, masked_images in self._masked_images.items():
            candidates = [
                example for example in self._unmasked_examples if example.object == name and example.damaged is False
            ]
            examples += [candidates[row] for row in self._rng.permutation(len(candidates))[: len(masked_images)]]
        return self._load_patches(examples, MAX_STORED_PIXELS // 4)

    def _load_patches(self, examples: Sequence[Example], max_pixels: int) -> dict[str, _PatchedImages]:
        images_by_object: dict[str, _PatchedImages] = {}
        for example in examples:
            try:
                image = read_image(example.path)
                mask = read_mask(example.mask, image.shape) if example.mask else np.zeros(image.shape[:2], bool)
            except InputError as error:
                log.warning("%s (excluded from mask training)", error)
                continue
            patches = cut_patches(image, mask, max_pixels // len(examples), self._rng)
            images_by_object.setdefault(example.object, []).append(patches)
        return images_by_object

    @cached_property
    def _decoder_inputs(self) -> DecoderInputs:
        return DecoderInputs(self._backbone, max(1, self._thread_count // 2))

    def _build_decoder(self, object_index: int, recipe: MaskRecipe, request: Request) -> "TorchDecoder":
        from skymend_client.training.mask_optimizer import TorchDecoder

        layers = get_decoder_layers(recipe, _is_crack_object(object_index, request))
        weights, scaling = unpack_decoder_arrays(request.arrays, object_index, layers)
        return TorchDecoder(layers, weights, scaling, max(1, self._thread_count // 2))

    def _compute_inputs(self, crops: np.ndarray, recipe: MaskRecipe, is_crack: bool) -> Arrays:
        return compute_crack_inputs(crops) if is_crack else self._decoder_inputs(crops, recipe.shrink)

    def _compute_statistics(
        self, images: _PatchedImages, object_index: int, recipe: MaskRecipe, request: Request
    ) -> PartialSum:
        """Return the area of `images`, how many show cracks, and the damage and map moments of a sample of crops."""
        if images:
            generator = generate_batches(images, recipe.batch, recipe.crop_px, self._rng)
            batches = [next(generator) for _ in range(_STATISTICS_BATCH_COUNT)]
        else:
            batches = [(np.zeros((1, 64, 64, 3), np.uint8), np.zeros(1))]
        batch_inputs = [self._decoder_inputs(crops, recipe.shrink) for crops, _ in batches]
        means: Arrays = {"damaged": np.array([np.mean([targets.mean() for _, targets in batches])])}
        for key in MAP_STRIDES:
            values = np.concatenate([inputs[key] for inputs in batch_inputs])
            means[key] = np.stack([(values**power).mean((0, 2, 3), np.float64) for power in (1, 2)])
        sums = {key: mean * len(images) for key, mean in means.items()}
        pixel_count = sum(patch.pixels[..., 0].size for patches in images for patch in patches)
        sums["megapixels"] = np.array([pixel_count / 1e6])
        sums["source_megapixels"] = np.array([sum(patches[0].source_area_px for patches in images) / 1e6])
        is_road = get_surface_type(request.get_settings(MaskCountSettings)["objects"][object_index]) == "road"
        damaged_images = [patches for patches in images if any(patch.stroke_width_px for patch in patches)]
        crack_fraction = sum(map(has_crack_mask, damaged_images)) / max(1, len(damaged_images))
        sums["cracks"] = np.array([is_road * crack_fraction * len(images)])
        return PartialSum(len(images), sums)

    def _train_round(
        self, images: _PatchedImages, object_index: int, recipe: MaskRecipe, request: Request
    ) -> PartialSum:
        settings = request.get_settings(MaskTrainSettings)
        initial_weights = request.arrays[f"weights{object_index}"]
        if not images:
            return PartialSum(0, {"update": np.zeros_like(initial_weights), "loss": np.zeros(1)})
        # An update is weighted by its client's fraction of the images, so a client with few needs fewer steps.
        data_fraction = min(1, len(images) / settings["pictures"][object_index])
        min_step_count = math.ceil(MIN_SAMPLE_COUNT / recipe.batch)
        is_crack = _is_crack_object(object_index, request)
        step_factor = recipe.crack_step_factor if is_crack else 1
        max_step_count = min(settings["steps"][object_index], step_factor * recipe.steps)
        step_count = max(min_step_count, math.ceil(max_step_count * math.sqrt(data_fraction)))
        elapsed_fraction = (settings["round"] - 1 + (np.arange(step_count) + 0.5) / step_count) / settings["rounds"]
        # Server momentum amplifies the mean update, so a client that dominates the mean lowers its learning rate.
        learning_rates = (
            recipe.rate * (1 - recipe.server_momentum * data_fraction) * np.clip(1 - elapsed_fraction, 0, 1)
        )
        intact_images = self._intact_images.get(settings["objects"][object_index], [])
        # Nearly all of a cracked image is intact already, so it needs fewer negatives.
        negative_count = len(images) // (10 if is_crack else 3)
        negatives = [intact_images[row] for row in self._rng.permutation(len(intact_images))[:negative_count]]
        sample_crop = sample_crack_crop if is_crack else None
        generator = generate_batches(images + negatives, recipe.batch, recipe.crop_px, self._rng, sample_crop)

        def load_batch() -> tuple[Arrays, np.ndarray]:
            crops, targets = next(generator)
            return self._compute_inputs(crops, recipe, is_crack), targets

        decoder = self._build_decoder(object_index, recipe, request)
        if self._thread_count > 1:
            batches = _prefetch_items(load_batch, step_count)
        else:
            batches = (load_batch() for _ in range(step_count))
        loss = decoder.train_steps(batches, learning_rates)
        update = decoder.get_flat_weights() - initial_weights
        return PartialSum(len(images), {"update": update, "loss": np.array([loss])})

    def _evaluate_thresholds(
        self, images: _PatchedImages, object_index: int, recipe: MaskRecipe, request: Request
    ) -> PartialSum:
        """Sum over a sample of `images`, per threshold, the true positive, predicted and true ratios and the error."""
        total_image_count = request.get_settings(MaskEvaluateSettings)["pictures"][object_index]
        sample_count = min(len(images), math.ceil(_EVALUATION_IMAGE_COUNT * len(images) / total_image_count))
        sums = {key: np.zeros(len(LOGIT_THRESHOLDS)) for key in ("hits", "marked", "truth", "ratio_error")}
        if not sample_count:
            return PartialSum(0, sums)
        decoder = self._build_decoder(object_index, recipe, request)

        def decode_batch(crops: np.ndarray) -> np.ndarray:
            return decoder.compute_logits(self._compute_inputs(crops, recipe, _is_crack_object(object_index, request)))

        for image_index in self._rng.choice(len(images), sample_count, replace=False):
            pixels = images[image_index][0].pixels[:_MAX_EVALUATION_PX, :_MAX_EVALUATION_PX]
            logits = compute_image_logits(decode_batch, pixels[..., :3], recipe.views)
            true_mask = pixels[..., 3] > 0
            predicted_ratios = _count_above_thresholds(logits.ravel()) / true_mask.size
            sums["hits"] += _count_above_thresholds(logits[true_mask]) / true_mask.size
            sums["marked"] += predicted_ratios
            sums["truth"] += true_mask.mean()
            sums["ratio_error"] += np.abs(predicted_ratios - true_mask.mean())
        return PartialSum(sample_count, sums)


def _is_crack_object(object_index: int, request: Request) -> bool:
    return request.get_settings(MaskEvaluateSettings)["cracks"][object_index]


def _prefetch_items(load_item: Callable[[], _Item], item_count: int) -> Iterator[_Item]:
    """Load each item while the previous one is in use. With layers this small, that beats intra-op parallelism."""
    with ThreadPoolExecutor(1) as pool:
        next_future = pool.submit(load_item)
        for _ in range(item_count - 1):
            current_future = next_future
            next_future = pool.submit(load_item)
            yield current_future.result()
        yield next_future.result()


def _count_above_thresholds(logits: np.ndarray) -> np.ndarray:
    """Return the number of `logits` that reach each of `LOGIT_THRESHOLDS`."""
    spacing = LOGIT_THRESHOLDS[1] - LOGIT_THRESHOLDS[0]
    bins = np.clip((logits - LOGIT_THRESHOLDS[0]) / spacing + 1, 0, len(LOGIT_THRESHOLDS))
    return len(logits) - np.bincount(bins.astype(np.uint8), minlength=len(LOGIT_THRESHOLDS) + 1).cumsum()[:-1]
