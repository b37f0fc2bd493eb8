"""Domain randomization for cracks: crops of one road, varied so that the decoder works on other roads."""

from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.training import mask_synthesis
from skymend_client.training.mask_crops import Patch, flip_randomly, sample_window
from skymend_client.training.mask_synthesis import generate_noise, sample_log_uniform

_MAX_CRACK_WIDTH_PX = 14
_MIN_CRACK_ELONGATION = 16
"""The area over the squared stroke width. A disc has about 3."""


@dataclass(frozen=True)
class CrackAugmentationConfig:
    """Each fraction is of crops. Checked on the train split of `road-cracks`, and on half of `road-distress`."""

    generated_pavement_fraction: float = 0.15
    damage_crop_fraction: float = 0.25
    downscale_fraction: float = 0.35
    min_zoom: float = 0.35
    max_zoom: float = 1.25
    low_contrast_fraction: float = 0.4
    min_contrast: float = 0.3
    generated_crack_fraction: float = 0.1
    signal_to_noise_range: tuple[float, float] = (3.5, 16)
    """The depth of a generated crack, relative to the grain around it."""
    distractor_fraction: float = 0.1
    """The fraction for each of the five types of distractor. It is doubled for joints, and on generated pavement."""
    degraded_fraction: float = 0.15
    """The fraction for each of blur, noise and JPEG compression."""
    log_brightness_std: float = 0.22
    log_channel_gain_std: float = 0.05


CRACK_AUGMENTATION_CONFIG = CrackAugmentationConfig()


def has_crack_mask(patches: list[Patch]) -> bool:
    """Return whether the damage in the `patches` of one image is narrow, and many times longer than it is wide."""
    for patch in patches:
        width_px = patch.stroke_width_px
        is_narrow = 0 < width_px <= _MAX_CRACK_WIDTH_PX
        if is_narrow and np.count_nonzero(patch.pixels[..., 3]) >= _MIN_CRACK_ELONGATION * width_px**2:
            return True
    return False


def sample_crack_crop(
    patch: Patch, crop_px: int, rng: np.random.Generator, config: CrackAugmentationConfig = CRACK_AUGMENTATION_CONFIG
) -> np.ndarray:
    """Return uint8 [crop_px, crop_px, 4], RGB and target, from `patch` or from generated pavement."""
    stroke_px = int(np.clip(round(patch.stroke_width_px or 5), 2, 5))
    is_generated = rng.random() < config.generated_pavement_fraction
    if is_generated:
        image = mask_synthesis.generate_pavement(crop_px, rng)
        target = np.zeros((crop_px, crop_px), np.uint8)
    else:
        image, target = _sample_real_crop(patch, crop_px, stroke_px, rng, config)

    distractor_fraction = config.distractor_fraction * (2 if is_generated else 1)
    if rng.random() < distractor_fraction:
        mask_synthesis.draw_marking(image, target, rng)
    if rng.random() < 2 * distractor_fraction:
        mask_synthesis.draw_joints(image, target, rng)
    if rng.random() < (0.5 if is_generated else config.generated_crack_fraction):
        signal_to_noise = sample_log_uniform(*config.signal_to_noise_range, rng)
        mask_synthesis.draw_cracks(image, target, stroke_px, signal_to_noise, rng)
    for draw_distractor in (mask_synthesis.draw_verge, mask_synthesis.draw_objects, mask_synthesis.draw_shadow):
        if rng.random() < distractor_fraction:
            draw_distractor(image, target, rng)
    return flip_randomly(cv2.merge([*cv2.split(simulate_camera(image, rng, config)), target]), rng)


def _sample_real_crop(
    patch: Patch, crop_px: int, stroke_px: int, rng: np.random.Generator, config: CrackAugmentationConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return a float32 image and its uint8 target from `patch`, at a random zoom and contrast."""
    zoom = 1.0
    if rng.random() < config.downscale_fraction:
        zoom = sample_log_uniform(config.min_zoom, 1 / config.max_zoom, rng)
    elif rng.random() < 0.5:
        zoom = config.max_zoom ** rng.uniform(-1, 1)
    side_px = round(crop_px / zoom)
    crop = sample_window(patch, side_px, rng.random() < config.damage_crop_fraction, rng)
    crop = cv2.copyMakeBorder(crop, 0, side_px - crop.shape[0], 0, side_px - crop.shape[1], cv2.BORDER_REFLECT)
    if zoom < 0.6:
        crop = cv2.resize(crop, (2 * crop_px, 2 * crop_px))  # Halving from here avoids aliasing.
    crop = cv2.resize(crop, (crop_px, crop_px))
    target = cv2.extractChannel(crop, 3)
    if patch.stroke_width_px * zoom < stroke_px - 1.5:
        # A stroke is as wide as the labelling brush, which does not shrink with the crack.
        target = cv2.dilate(target, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    image: np.ndarray = cv2.cvtColor(crop, cv2.COLOR_RGBA2RGB).astype(np.float32)
    if rng.random() < config.low_contrast_fraction:
        contrast = sample_log_uniform(config.min_contrast, 1, rng)
        image = cv2.transform(
            image, np.column_stack([contrast * np.eye(3), (1 - contrast) * np.array(cv2.mean(image)[:3])])
        )
    return image, target


def simulate_camera(image: np.ndarray, rng: np.random.Generator, config: CrackAugmentationConfig) -> np.ndarray:
    """Return float32 `image` as uint8, with random exposure, white balance, blur, noise and compression."""
    saturation = np.exp(rng.normal(0, 0.3))
    log_gains = rng.normal(0, config.log_brightness_std) + rng.normal(0, config.log_channel_gain_std, (3, 1))
    gains = np.exp(log_gains)
    gains *= min(1, 225 / max(1, gains.max() * max(cv2.mean(image))))  # Saturation would erase labelled cracks.
    image = cv2.transform(image, gains * (saturation * np.eye(3) + (1 - saturation) / 3))
    if rng.random() < config.degraded_fraction:
        image = cv2.GaussianBlur(image, (5, 5), sigmaX=rng.uniform(0.4, 1.1), sigmaY=rng.uniform(0.4, 1.1))
    if rng.random() < config.degraded_fraction:
        noise = rng.uniform(0.5, 3) * generate_noise(len(image), rng.uniform(1, 2), rng)
        image += cv2.cvtColor(noise, cv2.COLOR_GRAY2RGB)
    pixels = cv2.convertScaleAbs(np.maximum(image, 0))
    if rng.random() < config.degraded_fraction:
        _, encoded = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 92))))
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return pixels
