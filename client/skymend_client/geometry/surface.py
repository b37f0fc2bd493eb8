"""Ray intersection with the ground. `Surface` is inspection's only model of the terrain."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Surface(Protocol):
    """Terrain, in metres east, north and up from the inspection's origin at take-off height.

    Users can supply their own through `Rig.surface`, so these member names are public.
    """

    @property
    def measured(self) -> bool:
        """Whether the heights are measured. Otherwise each defect's height is estimated from parallax."""

    def intersect(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the first intersections [n, 3] of the unit rays `directions` [n, 3] from `origin`: NaN for none."""

    def heights(self, points: np.ndarray) -> np.ndarray:
        """Return the heights [n] at `points` [n, 2]."""


@dataclass(frozen=True)
class FlatGround:
    """A horizontal plane at `height_m`."""

    height_m: float = 0.0
    measured: bool = False

    def intersect(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        clearance_m = origin[2] - self.height_m
        descent = np.where((directions[:, 2] < 0) & (clearance_m > 0), -directions[:, 2], np.nan)
        return origin + directions * (clearance_m / descent)[:, None]

    def heights(self, points: np.ndarray) -> np.ndarray:
        return np.full(len(points), self.height_m)
