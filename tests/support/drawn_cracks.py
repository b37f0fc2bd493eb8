"""Cracks of known width and direction, rendered as a camera would see them."""

import math

import cv2
import numpy as np
import shapely

SIDE_PX = 160
_SUPERSAMPLING = 8


def render_crack(width_px, angle_deg, contrast=0.7, blur_px=0.6):
    """Return a gray image of grainy asphalt with one straight crack, and a centre line that is 1 px off it."""
    direction = np.array([math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))])
    coordinates = (np.arange(SIDE_PX * _SUPERSAMPLING, dtype=np.float32) + 0.5) / _SUPERSAMPLING - SIDE_PX / 2
    is_crack = abs(coordinates * direction[1] - coordinates[:, None] * direction[0] - 0.2) < width_px / 2
    coverage = cv2.resize(is_crack.astype(np.float32), (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA)
    grain = np.random.default_rng(0).lognormal(0, 0.3, coverage.shape)
    light = cv2.GaussianBlur(0.25 * grain * (1 - contrast * coverage), (0, 0), blur_px)
    gray = (255 * light.clip(0, 1) ** (1 / 2.2)).round().astype(np.uint8)
    ends = SIDE_PX / 2 + np.outer([-50, 50], direction) + direction[::-1] * [-1, 1]
    return gray, shapely.MultiLineString([ends])
