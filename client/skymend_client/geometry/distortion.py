"""Brown's lens distortion and its inverse, on normalized image coordinates x + iy.

The polynomial is fitted inside the image, and turns back outside it. Here it continues as a line from the radius at
which it flattens, so that it is invertible everywhere. OpenCV's iterative inverse does not converge in the corners of
a wide lens.
"""

from functools import lru_cache

import numpy as np

_MAX_RADIUS = 3.0
_MIN_SLOPE = 0.15
_TABLE_SIZE = 512
_ITERATION_COUNT = 3


def distort_points(points: np.ndarray, coefficients: tuple[float, ...]) -> np.ndarray:
    """Apply `coefficients` (k1, k2, p1, p2, k3) to the complex `points`."""
    k1, k2, p1, p2, k3 = coefficients
    max_radius = _tabulate_radii(k1, k2, k3)[0][-1]
    extrapolation = np.maximum(1, abs(points) / max_radius)
    points = points * (1 / extrapolation)
    r2 = abs(points) ** 2
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * (p1 * points.imag + p2 * points.real)
    return extrapolation * (points * radial + complex(p2, p1) * r2)


def undistort_points(points: np.ndarray, coefficients: tuple[float, ...]) -> np.ndarray:
    """Invert `distort_points`: the radial part by table, and the tangential part by fixed-point iteration."""
    radii, distorted_radii = _tabulate_radii(*coefficients[:2], coefficients[4])

    def invert_radial(distorted: np.ndarray) -> np.ndarray:
        return distorted * np.interp(abs(distorted), distorted_radii, radii / distorted_radii)

    estimate = target = invert_radial(points)
    for _ in range(_ITERATION_COUNT):
        estimate = estimate + target - invert_radial(distort_points(estimate, coefficients))
    return estimate


@lru_cache(maxsize=64)
def _tabulate_radii(k1: float, k2: float, k3: float) -> tuple[np.ndarray, np.ndarray]:
    """Return radii and their distorted values, as far as the polynomial rises by at least `_MIN_SLOPE`."""
    radii = np.linspace(1e-6, _MAX_RADIUS, _TABLE_SIZE)
    r2 = radii**2
    is_rising = np.logical_and.accumulate(1 + r2 * (3 * k1 + r2 * (5 * k2 + r2 * 7 * k3)) >= _MIN_SLOPE)
    is_rising[0] = True
    return radii[is_rising], (radii * (1 + r2 * (k1 + r2 * (k2 + r2 * k3))))[is_rising]
