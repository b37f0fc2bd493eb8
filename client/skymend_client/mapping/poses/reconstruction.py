"""A sparse reconstruction: registered views, tie points, and the observations that link them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from skymend_client.geometry.camera import View
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.mapping.core.serialization import parse_intrinsics, serialize_intrinsics
from skymend_client.mapping.core.workspace import Arrays

MIN_PARALLAX_DEG = 2.0


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """`view_indices`, `point_indices` and `pixels` have one row for each of the m observations."""

    views: Sequence[View]
    points: np.ndarray
    """[n, 3] tie points."""
    view_indices: np.ndarray
    """[m] indices into `views`."""
    point_indices: np.ndarray
    """[m] indices into `points`."""
    pixels: np.ndarray
    """[m, 2] pixels of the original photos."""

    def iter_views(self) -> Iterator[tuple[View, np.ndarray]]:
        """Yield each view with the rows of its observations."""
        return zip(self.views, self.rows_by_view, strict=True)

    @cached_property
    def observation_counts(self) -> np.ndarray:
        """[views]: the number of observations in each view."""
        return np.bincount(self.view_indices, minlength=len(self.views))

    @cached_property
    def rows_by_view(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.view_indices, kind="stable"), np.cumsum(self.observation_counts)[:-1])

    @cached_property
    def positions(self) -> np.ndarray:
        """[views, 3]: the camera centres."""
        return np.array([view.position for view in self.views])

    @cached_property
    def errors_px(self) -> np.ndarray:
        """[m]: the reprojection errors in pixels of the original photos, infinite where a point does not project."""
        errors = np.empty(len(self.pixels))
        for view, rows in self.iter_views():
            projected = view.project_points(self.points[self.point_indices[rows]])
            errors[rows] = np.linalg.norm(projected - self.pixels[rows], axis=1)
        return np.nan_to_num(errors, nan=np.inf)

    @cached_property
    def ranges(self) -> np.ndarray:
        """[m]: the distance from the camera to the point of each observation."""
        return np.linalg.norm(self.points[self.point_indices] - self.positions[self.view_indices], axis=1)

    @cached_property
    def metres_per_pixel(self) -> float:
        """The median ground sample distance of the original photos."""
        focals_px = self.expand_to_observations([view.intrinsics.focal_px for view in self.views])
        return float(np.median(self.ranges / focals_px))

    @cached_property
    def shared_point_counts(self) -> csr_array:
        """[views, views]: the number of points that both views observe."""
        shape = len(self.views), len(self.points)
        visibility = csr_array((np.ones(len(self.pixels), np.int32), (self.view_indices, self.point_indices)), shape)
        return csr_array(visibility @ visibility.T)

    def expand_to_observations(self, values: Sequence[float]) -> np.ndarray:
        """Return the item of `values`, which has one per view, for each observation."""
        return np.asarray(values)[self.view_indices]

    def select_observations(self, mask: np.ndarray) -> Self:
        """Keep the observations in the boolean [m] `mask`, and drop the points that have fewer than two left."""
        track_lengths = np.bincount(self.point_indices[mask], minlength=len(self.points))
        mask = mask & (track_lengths > 1)[self.point_indices]
        old_indices, point_indices = np.unique(self.point_indices[mask], return_inverse=True)
        return replace(
            self,
            points=self.points[old_indices],
            view_indices=self.view_indices[mask],
            point_indices=point_indices,
            pixels=self.pixels[mask],
        )

    def select_views(self, mask: np.ndarray) -> Self:
        """Keep the views in the boolean [views] `mask`, with their observations."""
        selected = self.select_observations(mask[self.view_indices])
        views = [view for view, is_selected in zip(self.views, mask, strict=True) if is_selected]
        return replace(selected, views=views, view_indices=(np.cumsum(mask) - 1)[selected.view_indices])

    def apply_similarity(self, scale: float, rotation: np.ndarray, translation: np.ndarray) -> Self:
        """Transform the views and points by x -> `scale` * `rotation` @ x + `translation`."""
        views = [
            replace(view, rotation=rotation @ view.rotation, position=scale * rotation @ view.position + translation)
            for view in self.views
        ]
        return replace(self, views=views, points=scale * self.points @ rotation.T + translation)

    def triangulate_points(self, tolerance_deg: float) -> Self:
        """Replace the points by the result of `intersect_rays`, and keep only the inliers."""
        points, inlier_mask = self.intersect_rays(tolerance_deg)
        return replace(self, points=points).select_observations(inlier_mask)

    def intersect_rays(self, tolerance_deg: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the [n, 3] midpoints of each track's rays, by reweighted least squares, and an [m] inlier mask.

        An inlier's ray passes within `tolerance_deg` of its point, and that point has `MIN_PARALLAX_DEG` or more.
        """
        rays = np.empty((len(self.pixels), 3))
        for view, rows in self.iter_views():
            rays[rows] = view.cast_rays(self.pixels[rows])
        origins = self.positions[self.view_indices]
        projectors = np.eye(3) - rays[:, :, None] * rays[:, None]
        terms = np.column_stack([projectors.reshape(-1, 9), np.einsum("nij,nj->ni", projectors, origins)])
        weights = np.ones(len(rays))
        for _ in range(4):
            sums = self._build_sum_matrix(weights) @ terms
            points = np.linalg.solve(sums[:, :9].reshape(-1, 3, 3) + 1e-12 * np.eye(3), sums[:, 9:, None])[..., 0]
            directions = normalize_vectors(points[self.point_indices] - origins)
            residuals = np.linalg.norm(directions - rays, axis=1) / np.radians(tolerance_deg)
            weights = 1 / (1 + 4 * residuals**2)
        inlier_sums = self._build_sum_matrix((residuals < 1).astype(float))
        max_resultants = inlier_sums.sum(axis=1) * np.cos(np.radians(MIN_PARALLAX_DEG / 2))
        has_parallax = np.linalg.norm(inlier_sums @ rays, axis=1) < max_resultants
        return points, (residuals < 1) & has_parallax[self.point_indices]

    def subsample_points(self, cell_count: int) -> Self:
        """Keep the point with the longest track in each of about `cell_count` grid cells of every photo."""
        sizes = np.array([view.intrinsics.size for view in self.views])[self.view_indices]
        side = round(cell_count**0.5)
        cells = (self.pixels / sizes * side).astype(int).clip(0, side - 1) @ [1, side] + self.view_indices * side**2
        order = np.lexsort([self.point_indices, -np.bincount(self.point_indices)[self.point_indices]])
        selected_indices = self.point_indices[order[np.unique(cells[order], return_index=True)[1]]]
        return self.select_observations(np.isin(self.point_indices, selected_indices))

    def _build_sum_matrix(self, weights: np.ndarray) -> csr_array:
        """Return the [n, m] matrix that sums the observations of each point with [m] `weights`."""
        return csr_array((weights, (self.point_indices, np.arange(len(weights)))), (len(self.points), len(weights)))

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which have a common coordinate system and no common view."""
        view_offsets = np.cumsum([0, *(len(part.views) for part in parts)])
        point_offsets = np.cumsum([0, *(len(part.points) for part in parts)])
        return cls(
            [view for part in parts for view in part.views],
            np.concatenate([part.points for part in parts]),
            np.concatenate([part.view_indices + view_offsets[index] for index, part in enumerate(parts)]),
            np.concatenate([part.point_indices + point_offsets[index] for index, part in enumerate(parts)]),
            np.concatenate([part.pixels for part in parts]),
        )

    def to_arrays(self) -> Arrays:
        """Return the fields under the keys that the workspace stores."""
        views = [(view.name, str(view.path), serialize_intrinsics(view.intrinsics)) for view in self.views]
        return {
            "views": np.array(json.dumps(views)),
            "rotations": np.array([view.rotation for view in self.views]),
            "positions": self.positions,
            "points": self.points,
            "view_of": self.view_indices,
            "point_of": self.point_indices,
            "pixels": self.pixels,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `to_arrays`."""
        rows = zip(json.loads(arrays["views"].item()), arrays["rotations"], arrays["positions"], strict=True)
        views = [
            View(name, Path(path), parse_intrinsics(intrinsics), rotation, position)
            for (name, path, intrinsics), rotation, position in rows
        ]
        return cls(views, arrays["points"], arrays["view_of"], arrays["point_of"], arrays["pixels"])
