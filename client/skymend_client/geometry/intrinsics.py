"""Camera intrinsics: a pinhole model with Brown's distortion.

The camera frame's axes are right, down and forward. Pixel (0, 0) spans the corner (0, 0) to (1, 1).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skymend_client.geometry.distortion import distort_points, undistort_points
from skymend_client.geometry.homography import Size
from skymend_client.geometry.vectors import normalize_vectors

NO_DISTORTION = (0.0, 0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class CameraIntrinsics:
    """The mapping between directions in the camera frame and the pixels of an image of `size`."""

    name: str
    size: Size
    focal_px: float
    centre_px: tuple[float, float]
    """The principal point."""
    distortion: tuple[float, ...] = NO_DISTORTION
    """Brown's k1, k2, p1, p2, k3, in OpenCV's order."""

    @classmethod
    def from_focal_length(cls, size: Size, focal_px: float, name: str = "") -> Self:
        """Return intrinsics without distortion, with the principal point at the image centre."""
        return cls(name, size, focal_px, (size[0] / 2, size[1] / 2))

    def project_points(self, camera_points: np.ndarray) -> np.ndarray:
        """Return the pixels [..., 2] of `camera_points` [..., 3]: NaN behind the camera and far outside the image."""
        x, y = _divide_by_depth(camera_points)
        k1, k2, p1, p2, k3 = self.distortion
        r2 = x * x + y * y
        # The distortion polynomial is not monotonic far outside the image, and would map such points into it.
        r2 = np.where(r2 < 0.5 * (self.size[0] ** 2 + self.size[1] ** 2) / self.focal_px**2, r2, np.nan)
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        if p1 or p2:
            radial = radial + 2 * (p1 * y + p2 * x)
        return self._to_pixels(x * radial + p2 * r2, y * radial + p1 * r2)

    def project_unbounded(self, camera_points: np.ndarray) -> np.ndarray:
        """Project like `project_points`, but at any distance outside the image, where distortion is extrapolated."""
        x, y = _divide_by_depth(camera_points)
        if any(self.distortion):
            distorted = distort_points(x + 1j * y, self.distortion)
            return self._to_pixels(distorted.real, distorted.imag)
        return self._to_pixels(x, y)

    def cast_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return the unit directions [n, 3] of `pixels` [n, 2], in the camera frame."""
        normalized = (np.asarray(pixels, float) - self.centre_px) / self.focal_px
        if any(self.distortion) and len(normalized):
            undistorted = undistort_points(normalized @ [1, 1j], self.distortion)
            normalized = np.column_stack([undistorted.real, undistorted.imag])
        return normalize_vectors(np.column_stack([normalized, np.ones(len(normalized))]))

    def compute_border_distance_px(self, pixels: np.ndarray) -> np.ndarray:
        """Return the distance from `pixels` [..., 2] to the image border: negative outside, and NaN for NaN."""
        x = pixels[..., 0]
        y = pixels[..., 1]
        return np.minimum(np.minimum(x, self.size[0] - x), np.minimum(y, self.size[1] - y))

    def sample_border(self, steps: int = 8) -> np.ndarray:
        """Return [4 * steps, 2] evenly spaced pixels along the image border, clockwise from the top left."""
        ramp = np.arange(steps) / steps
        zeros = np.zeros(steps)
        x = [*ramp, *zeros + 1, *1 - ramp, *zeros]
        y = [*zeros, *ramp, *zeros + 1, *1 - ramp]
        return np.column_stack([x, y]) * self.size

    def fit_size(self, side_px: int) -> Size:
        """Return the image size, scaled down so that its longer side is at most `side_px`."""
        scale = min(1.0, side_px / max(self.size))
        return round(self.size[0] * scale), round(self.size[1] * scale)

    def get_camera_matrix(self, size: Size) -> np.ndarray:
        """Return OpenCV's camera matrix for the image resized to `size`, with integers at pixel centres."""
        scale_x, scale_y = np.divide(size, self.size)
        centre_x, centre_y = self.centre_px
        return np.array(
            [
                [self.focal_px * scale_x, 0, centre_x * scale_x - 0.5],
                [0, self.focal_px * scale_y, centre_y * scale_y - 0.5],
                [0, 0, 1],
            ]
        )

    def _to_pixels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.stack([x * self.focal_px + self.centre_px[0], y * self.focal_px + self.centre_px[1]], axis=-1)


def _divide_by_depth(camera_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalized image coordinates x and y, which are NaN behind the camera."""
    depth = np.where(camera_points[..., 2] > 0, camera_points[..., 2], np.nan)
    return camera_points[..., 0] / depth, camera_points[..., 1] / depth
