"""The Wallis filter, which normalizes the local mean and contrast of an image."""

import cv2
import numpy as np

TARGET_MEAN = 128.0
TARGET_DEVIATION = 50.0


def apply_wallis_filter(
    gray_image: np.ndarray, window_px: int, contrast: float = 0.8, brightness: float = 1.0
) -> np.ndarray:
    """Move the mean and standard deviation of `gray_image` [h, w] in a sliding window towards the targets, as float32.

    `brightness` and `contrast`, from 0 to 1, weight the target mean and the target deviation. A `contrast` below 1
    limits the gain to contrast / (1 - contrast), so that the noise of a uniform surface is not amplified into texture.
    """
    values = gray_image.astype(np.float32)
    window = (window_px, window_px)
    mean = cv2.blur(values, window, borderType=cv2.BORDER_REFLECT)
    values -= mean
    deviation = np.sqrt(np.maximum(cv2.blur(values * values, window, borderType=cv2.BORDER_REFLECT), 0))
    gain = contrast * TARGET_DEVIATION / (contrast * deviation + (1 - contrast) * TARGET_DEVIATION + 1e-6)
    return values * gain + (brightness * TARGET_MEAN + (1 - brightness) * mean)


def normalize_contrast(gray_image: np.ndarray, window_px: int = 41) -> np.ndarray:
    """Apply the Wallis filter to `gray_image`, and saturate the result to uint8."""
    return cv2.convertScaleAbs(np.maximum(apply_wallis_filter(gray_image, window_px), 0))
