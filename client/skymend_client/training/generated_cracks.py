"""A crack decoder that needs no masks: pretrained on generated pavement, and fine-tuned on a site's unlabelled roads.

`python -m skymend_client.training.generated_cracks` repeats the pretraining, which reads no real image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy

from skymend_client.inference.decoder_inputs import compute_crack_inputs
from skymend_client.training import mask_synthesis
from skymend_client.training.mask_crack_crops import CrackAugmentationConfig, simulate_camera
from skymend_client.training.mask_crops import flip_randomly
from skymend_client.training.mask_synthesis import generate_noise, sample_log_uniform
from skymend_client.utils.parallel import map_parallel
from skymend_common.model import mask_network
from skymend_common.model.recipe import MaskRecipe
from skymend_common.model.tensors import Arrays, as_float32
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.progress import ProgressCallback, no_op_progress

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
CROP_PX = 128

_RECIPE = MaskRecipe()
_CAMERA_CONFIG = CrackAugmentationConfig(degraded_fraction=0.3)


@dataclass(frozen=True)
class GeneratedCrackConfig:
    """Each fraction is of crops. Chosen with the odd-indexed images of `road-distress` in view."""

    pretraining_step_count: int = 6000
    pretraining_learning_rate: float = 0.02
    crack_fraction: float = 0.45
    alligator_fraction: float = 0.06
    signal_to_noise_range: tuple[float, float] = (2.5, 16)
    stroke_px: int = 5
    distractor_fraction: float = 0.17
    """For each type of distractor on generated pavement. It is doubled for joints."""
    aggregate_fraction: float = 0.25
    sharpened_fraction: float = 0.3
    real_background_fraction: float = 0.7
    real_distractor_fraction: float = 0.06


_CONFIG = GeneratedCrackConfig()


def load_pretrained_crack_weights() -> Arrays:
    """Return the weights of `MaskRecipe().crack_layers` by name, in serialization order."""
    stored = safetensors.numpy.load_file(PRETRAINED_WEIGHTS_PATH)
    return {key: as_float32(stored[key]) for key in mask_network.get_weight_shapes(_RECIPE.crack_layers, {})}


def generate_crack_crop(background: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Return uint8 [CROP_PX, CROP_PX, 4], RGB and target, drawn over `background`, or over generated pavement."""
    image = _generate_background(rng) if background is None else background.astype(np.float32)
    target = np.zeros((CROP_PX, CROP_PX), np.uint8)
    fraction = _CONFIG.distractor_fraction if background is None else _CONFIG.real_distractor_fraction
    for draw_distractor, weight in ((mask_synthesis.draw_marking, 1.0), (mask_synthesis.draw_joints, 2.0)):
        if rng.random() < weight * fraction:
            draw_distractor(image, target, rng)
    if (sample := rng.random()) < _CONFIG.crack_fraction:
        is_alligator = sample < _CONFIG.alligator_fraction
        draw_cracks = mask_synthesis.draw_alligator_cracks if is_alligator else mask_synthesis.draw_cracks
        draw_cracks(image, target, _CONFIG.stroke_px, sample_log_uniform(*_CONFIG.signal_to_noise_range, rng), rng)
    for draw_distractor, weight in (
        (mask_synthesis.draw_verge, 1),
        (mask_synthesis.draw_objects, 1),
        (mask_synthesis.draw_shadow, 1.5),
        (mask_synthesis.draw_twigs, 0.7),
    ):
        if rng.random() < weight * fraction:
            draw_distractor(image, target, rng)
    if background is None and rng.random() < _CONFIG.sharpened_fraction:
        amount = rng.uniform(0.3, 1.5)
        image = cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (7, 7), rng.uniform(0.8, 1.8)), -amount, 0)
    return flip_randomly(cv2.merge([*cv2.split(simulate_camera(image, rng, _CAMERA_CONFIG)), target]), rng)


def train_crack_weights(
    weights: Arrays,
    backgrounds: Sequence[np.ndarray],
    step_count: int,
    learning_rate: float,
    rng: np.random.Generator,
    progress: ProgressCallback = no_op_progress,
) -> Arrays:
    """Return `weights` after `step_count` steps on generated cracks, with `learning_rate` falling linearly to zero.

    `backgrounds` are real crops, RGB uint8 [CROP_PX, CROP_PX, 3], which are assumed to show no cracks.
    """
    from skymend_client.training.mask_optimizer import TorchDecoder

    def sample_background() -> np.ndarray | None:
        is_real = len(backgrounds) and rng.random() < _CONFIG.real_background_fraction
        return backgrounds[int(rng.integers(len(backgrounds)))] if is_real else None

    def generate_batch(step: int) -> tuple[Arrays, np.ndarray]:
        crops = np.stack([generate_crack_crop(sample_background(), rng) for _ in range(_RECIPE.batch)])
        return compute_crack_inputs(np.ascontiguousarray(crops[..., :3])), as_float32(crops[:, None, ..., 3]) / 255

    # One thread generates the batches in order, so the result is reproducible.
    batches = map_parallel(generate_batch, range(step_count), "Training the crack decoder", progress, thread_count=1)
    decoder = TorchDecoder(_RECIPE.crack_layers, weights, {})
    decoder.train_steps(batches, np.linspace(learning_rate, 0, step_count, endpoint=False))
    segments = np.split(decoder.get_flat_weights(), np.cumsum([value.size for value in weights.values()])[:-1])
    return {key: segment.reshape(weights[key].shape) for key, segment in zip(weights, segments, strict=True)}


def _generate_background(rng: np.random.Generator) -> np.ndarray:
    """Return generated pavement. Some has coarse aggregate, whose gaps form short dark lines."""
    image = mask_synthesis.generate_pavement(CROP_PX, rng)
    if rng.random() < _CONFIG.aggregate_fraction:
        stones = np.minimum(np.abs(generate_noise(CROP_PX, sample_log_uniform(1.8, 5, rng), rng)), 1) - 0.6
        coverage = np.clip(1 + rng.uniform(0, 0.8) * generate_noise(CROP_PX, 30, rng), 0, 2)
        image *= np.exp(sample_log_uniform(0.04, 0.3, rng) * stones * coverage)[..., None]
    return image


def pretrain_crack_weights(progress: ProgressCallback = no_op_progress) -> None:
    """Train a decoder from random weights, and write it to `PRETRAINED_WEIGHTS_PATH`."""
    weights = mask_network.initialize_weights(_RECIPE.crack_layers, {}, damaged_fraction=0.02, seed=0)
    rng = np.random.default_rng(0)
    step_count = _CONFIG.pretraining_step_count
    weights = train_crack_weights(weights, [], step_count, _CONFIG.pretraining_learning_rate, rng, progress)
    stored = {key: value.astype(np.float16) for key, value in weights.items()}
    write_atomic(PRETRAINED_WEIGHTS_PATH, safetensors.numpy.save(stored))


if __name__ == "__main__":
    pretrain_crack_weights()
