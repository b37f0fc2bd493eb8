"""Random lighting, and generated textures and shapes, for composing training views. Images are RGB [h, w, 3]."""

import cv2
import numpy as np


def generate_noise(shape: tuple[int, ...], period_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise of about unit variance and of `shape` [h, w], with features of `period_px`."""
    coarse = rng.standard_normal((shape[0] // period_px + 2, shape[1] // period_px + 2), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def to_uint8(image: np.ndarray) -> np.ndarray:
    return image.clip(0, 255).astype(np.uint8)


def jitter_colours(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Vary the saturation, the gamma, the exposure and the white balance of `image`."""
    saturation = np.exp(rng.normal(0, 0.25))
    saturated = cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)
    gains = np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.035, 3))
    tone_curves = 255 * np.linspace(0, 1, 256)[:, None, None] ** np.exp(rng.normal(0, 0.25)) * gains
    return cv2.LUT(saturated, to_uint8(tone_curves))


def cast_shadows(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Darken parts of `image` with the dappled, bluish shade of trees."""
    shape = image.shape[:2]
    canopy = generate_noise(shape, int(rng.integers(40, 110)), rng)
    canopy += rng.uniform(0, 0.9) * generate_noise(shape, int(rng.integers(6, 16)), rng)
    canopy += rng.uniform(0, 0.6) * generate_noise(shape, 3, rng)
    opacity = np.clip((canopy - rng.uniform(0, 0.9)) * rng.uniform(2, 6), 0, 1)[..., None]
    skylight = rng.uniform(0.25, 0.55) * np.exp(rng.uniform(0, 0.35) * np.array([-0.6, 0, 1]))
    return to_uint8(image * (1 - opacity + opacity * skylight.astype(np.float32)))


def generate_texture(side_px: int, colour: np.ndarray, contrast: float, rng: np.random.Generator) -> np.ndarray:
    """Return a square of `colour`, with multi-scale noise whose amplitude per scale is at most `contrast`."""
    shape = side_px, side_px
    noise = sum(rng.uniform(0, contrast) * generate_noise(shape, period_px, rng) for period_px in (1, 3, 9, 30))
    return to_uint8(np.exp(noise)[..., None] * colour.astype(np.float32))


def generate_ribbon_mask(side_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a square mask of one or two curved strips, shaped like roads."""
    mask = np.zeros((side_px, side_px), np.uint8)
    positions = np.linspace(-1, 1, 24)[:, None]
    for _ in range(rng.integers(1, 3)):
        angle = rng.uniform(0, np.pi)
        along = np.array([np.cos(angle), np.sin(angle)])
        across = np.array([along[1], -along[0]])
        points = rng.uniform(0.2, 0.8, 2) + 1.2 * positions * along + rng.normal(0, 0.6) * positions**2 * across
        width_px = round(side_px * draw_log_uniform(0.065, 0.32, rng))
        cv2.polylines(mask, [(side_px * points).astype(np.int32)], False, 1, width_px)
    return mask > 0


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
