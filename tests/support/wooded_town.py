"""A generated town with trees, whose foliage moves between images."""

from dataclasses import dataclass

import cv2
import numpy as np

from skymend.town import Camera, Pose
from skymend.town.houses import ExtrudedTown, compute_projection_matrix
from skymend_client.geometry.vectors import normalize_vectors

_LEAF_RADIUS_M = 0.22
_LEAF_COLOUR = np.array([62, 104, 48])


def generate_tree(
    rng: np.random.Generator, east_m: float, north_m: float, height_m: float, radius_m: float, leaf_count: int
) -> np.ndarray:
    """Return [leaf_count, 5] leaf clusters of an ellipsoidal crown: position, brightness and wind motion in metres."""
    half_height_m = height_m * rng.uniform(0.2, 0.4)
    offsets = normalize_vectors(rng.normal(size=(leaf_count, 3))) * rng.uniform(0.2, 1, (leaf_count, 1)) ** (1 / 3)
    positions = offsets * (radius_m, radius_m, half_height_m) + (east_m, north_m, height_m - half_height_m)
    return np.column_stack([positions, rng.uniform(0.5, 1.4, leaf_count), np.full(leaf_count, rng.uniform(0.05, 0.5))])


@dataclass(frozen=True, eq=False)
class WoodedTown(ExtrudedTown):
    """A town with crowns that have no trunks."""

    leaves: np.ndarray
    """Rows of `generate_tree`."""

    def render_image(self, camera: Camera, pose: Pose) -> np.ndarray:
        image = super().render_image(camera, pose)
        positions = np.random.default_rng(round(pose.time_s)).normal(self.leaves[:, :3], self.leaves[:, 4:])
        projected = np.column_stack([positions, np.ones(len(positions))]) @ compute_projection_matrix(camera, pose).T
        radii = np.full(len(projected), _LEAF_RADIUS_M * camera.focal_px)
        circles = np.column_stack([projected[:, :2], radii]) / projected[:, 2:] * 16
        for index in np.argsort(-projected[:, 2])[: (projected[:, 2] > 3).sum()]:
            x, y, radius = circles[index].astype(int).tolist()
            cv2.circle(image, (x, y), radius, (self.leaves[index, 3] * _LEAF_COLOUR).tolist(), -1, cv2.LINE_8, shift=4)
        return image
