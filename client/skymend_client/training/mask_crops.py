"""A client's masked images, stored in bounded memory and sampled as augmented crops."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

_MAX_PATCH_PX = 512
_MIN_PATCH_PX = 128
_DAMAGE_POSITION_COUNT = 64
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass(frozen=True)
class AugmentationConfig:
    """The data augmentation of crops. Chosen on the train splits of `road-cracks` and `lawn-cover`."""

    damage_crop_fraction: float = 0.25
    """The fraction of crops that are positioned on damage, which may be rare."""
    zoom_fraction: float = 0.5
    max_zoom: float = 1.2
    log_saturation_std: float = 0.2
    log_brightness_std: float = 0.15
    log_channel_gain_std: float = 0.025
    noise_fraction: float = 0.1
    noise_std_range: tuple[int, int] = (2, 14)


AUGMENTATION_CONFIG = AugmentationConfig()


@dataclass(frozen=True)
class Patch:
    """A whole image, or a part of one that is too large to store."""

    pixels: np.ndarray
    """uint8 [h, w, 4]: RGB, then 255 on damage."""
    damage_positions: np.ndarray
    """[k, 2]: the row and column of a sample of damaged pixels."""
    source_area_px: int
    """The area of the whole image."""
    stroke_width_px: float
    """The mean width of the damage, as twice its area over its perimeter. It is 0 without damage."""


def cut_patches(image: np.ndarray, mask: np.ndarray, quota_px: int, rng: np.random.Generator) -> list[Patch]:
    """Return `image` whole if it has at most `quota_px` pixels, or else patches, every second one on damage."""
    whole = _create_patch(cv2.merge([*cv2.split(image), mask.astype(np.uint8) * 255]), mask.size, rng)
    if mask.size <= max(quota_px, _MIN_PATCH_PX**2):
        return [whole]
    side_px = int(np.clip(math.isqrt(quota_px), _MIN_PATCH_PX, _MAX_PATCH_PX))
    damage_flags = (np.arange(max(1, quota_px // side_px**2)) + rng.integers(2)) % 2
    windows = [sample_window(whole, side_px, bool(flag), rng) for flag in damage_flags]
    return [_create_patch(window.copy(), mask.size, rng) for window in windows]


def generate_batches(
    images: Sequence[list[Patch]],
    batch_size: int,
    crop_px: int,
    rng: np.random.Generator,
    sample_crop: Callable[[Patch, int, np.random.Generator], np.ndarray] | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endlessly yield crops, uint8 [n, crop_px, crop_px, 3], and targets, float32 [n, 1, crop_px, crop_px].

    `images` holds the patches of each image. It is sampled without replacement within each epoch. `sample_crop`
    replaces the default augmentation.
    """
    sample_crop = sample_crop or _sample_augmented_crop
    remaining_indices: list[int] = []
    while True:
        crops = np.empty((batch_size, crop_px, crop_px, 3), np.uint8)
        targets = np.empty((batch_size, 1, crop_px, crop_px), np.float32)
        for row in range(batch_size):
            remaining_indices = remaining_indices or rng.permutation(len(images)).tolist()
            patches = images[remaining_indices.pop()]
            crop = sample_crop(patches[rng.integers(len(patches))], crop_px, rng)
            crops[row] = cv2.cvtColor(crop, cv2.COLOR_RGBA2RGB)
            targets[row, 0] = crop[..., 3]
        yield crops, targets / 255


def _create_patch(pixels: np.ndarray, source_area_px: int, rng: np.random.Generator) -> Patch:
    flat_indices = np.flatnonzero(pixels[..., 3])
    stroke_width_px = 0.0
    if flat_indices.size:
        boundary = cv2.morphologyEx(cv2.extractChannel(pixels, 3), cv2.MORPH_GRADIENT, _CROSS_KERNEL)
        stroke_width_px = 4 * flat_indices.size / max(1, cv2.countNonZero(boundary))
        flat_indices = rng.choice(flat_indices, _DAMAGE_POSITION_COUNT)
    damage_positions = np.column_stack(np.divmod(flat_indices, pixels.shape[1]))
    return Patch(pixels, damage_positions, source_area_px, stroke_width_px)


def sample_window(patch: Patch, side_px: int, on_damage: bool, rng: np.random.Generator) -> np.ndarray:
    max_corner = np.maximum(np.array(patch.pixels.shape[:2]) - side_px, 0)
    if on_damage and len(patch.damage_positions):
        corner = patch.damage_positions[rng.integers(len(patch.damage_positions))] - rng.integers(side_px, size=2)
    else:
        # Sampling beyond the valid range and then clipping covers the borders about as often as the center.
        corner = rng.integers(-side_px // 4, max_corner + side_px // 4 + 1)
    top, left = np.clip(corner, 0, max_corner)
    return patch.pixels[top : top + side_px, left : left + side_px]


def flip_randomly(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one of the eight rotations and reflections of the square `crop`."""
    if rng.random() < 0.5:
        crop = cv2.transpose(crop)
    if (flip_code := int(rng.integers(-1, 3))) < 2:
        crop = cv2.flip(crop, flip_code)
    return crop


def _sample_augmented_crop(patch: Patch, crop_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a crop of `patch` with a random position, zoom, orientation, color and noise."""
    config = AUGMENTATION_CONFIG
    side_px = round(crop_px * config.max_zoom ** rng.uniform(-1, 1)) if rng.random() < config.zoom_fraction else crop_px
    crop = sample_window(patch, side_px, rng.random() < config.damage_crop_fraction, rng)
    crop = cv2.copyMakeBorder(crop, 0, side_px - crop.shape[0], 0, side_px - crop.shape[1], cv2.BORDER_REFLECT)
    crop = flip_randomly(cv2.resize(crop, (crop_px, crop_px)), rng)
    saturation = np.exp(rng.normal(0, config.log_saturation_std))
    gains = np.exp(rng.normal(0, config.log_brightness_std) + rng.normal(0, config.log_channel_gain_std, (3, 1)))
    color_matrix = np.eye(4)
    color_matrix[:3, :3] = gains * (saturation * np.eye(3) + (1 - saturation) / 3)
    crop = cv2.transform(crop, color_matrix)
    if rng.random() < config.noise_fraction:
        # In low light a sensor has chromatic noise that is correlated over a few pixels.
        noise_px = crop_px // int(rng.integers(2, 5))
        noise = rng.normal(0, rng.uniform(*config.noise_std_range), (noise_px, noise_px, 4)) * (1, 1, 1, 0)
        crop = cv2.add(crop, cv2.resize(noise.astype(np.int16), (crop_px, crop_px)), dtype=cv2.CV_8U)
    return crop
