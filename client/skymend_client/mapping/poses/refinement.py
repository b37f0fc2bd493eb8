"""Refine the tie points to subpixel accuracy, and extend their tracks to every photo that shows them.

ORB locates a corner to a whole pixel of a downsampled image. Here a template around each point is cut from one photo
and aligned in the others by Lucas and Kanade's method, with the affine warp that level ground and the poses predict.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from skymend_client.geometry.camera import View
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.imaging.images import read_resized_image, sample_bilinear
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.poses.matching import MIN_MATCH_COUNT
from skymend_client.mapping.poses.reconstruction import Reconstruction


@dataclass(frozen=True)
class RefinementConfig:
    """Pixel values are at `side_px`. No tuning set is recorded. Checked on the Brighton Beach survey."""

    side_px: int = 2000
    """The longer side at which photos are read."""
    patch_radius_px: int = 6
    iteration_count: int = 5
    max_step_px: float = 1.5
    max_final_step_px: float = 0.1
    min_correlation: float = 0.8
    area_ratio_range: tuple[float, float] = (0.1, 10)
    """The area of a warped patch relative to its template."""
    max_observations_per_view: int = 2500


CONFIG = RefinementConfig()
_PATCH_SIDE_PX = 2 * CONFIG.patch_radius_px + 1
_PATCH_OFFSETS = (np.mgrid[:_PATCH_SIDE_PX, :_PATCH_SIDE_PX][::-1].reshape(2, -1).T - CONFIG.patch_radius_px).astype(
    np.float32
)
_MAX_REMAP_ROWS = 2**15 - 2


def refine_observations(reconstruction: Reconstruction, workspace: Workspace) -> Reconstruction:
    """Return the same poses and points with new observations. A view in which few patches align keeps its old ones."""
    points = reconstruction.points
    # Each point's template comes from the observation with the steepest line of sight.
    offsets = reconstruction.positions[reconstruction.view_indices] - points[reconstruction.point_indices]
    order = np.argsort(-normalize_vectors(offsets)[:, 2], kind="stable")
    reference_rows = order[np.unique(reconstruction.point_indices[order], return_index=True)[1]]
    reference_views = reconstruction.view_indices[reference_rows]
    reference_pixels = reconstruction.pixels[reference_rows]
    # The ground vectors of a step of one template pixel to the right, and of one down.
    patch_axes = np.zeros((len(reference_rows), 2, 3))
    templates = np.zeros((len(reference_rows), len(_PATCH_OFFSETS)), np.uint8)
    tree = KDTree(points)

    def extract_templates(view_index: int) -> None:
        view = reconstruction.views[view_index]
        indices = np.flatnonzero(reference_views == view_index)[:_MAX_REMAP_ROWS]
        if len(indices):
            gray, scale = _read_blurred_gray(view)
            ground_axes = np.broadcast_to(np.eye(3)[:2], (len(indices), 2, 3))
            warps = _compute_warps(view, points[indices], ground_axes * 1e-3) * scale
            patch_axes[indices, :, :2] = np.linalg.pinv(np.nan_to_num(warps)) * 1e-3
            templates[indices] = sample_bilinear(gray, (reference_pixels[indices] * scale)[:, None] + _PATCH_OFFSETS)

    def locate_templates(view_index: int) -> tuple[np.ndarray, np.ndarray]:
        view = reconstruction.views[view_index]
        rows = reconstruction.rows_by_view[view_index]
        indices = np.array(tree.query_ball_point(view.position, 1.5 * np.median(reconstruction.ranges[rows])), int)
        indices = np.union1d(indices, reconstruction.point_indices[rows])
        gray, scale = _read_blurred_gray(view)
        border_distances_px = view.intrinsics.compute_border_distance_px(view.project_points(points[indices])) * scale
        indices = indices[(border_distances_px > 2 * CONFIG.patch_radius_px) & (reference_views[indices] != view_index)]
        # The golden-ratio sequence gives an even subsample that overlapping views agree on.
        indices = indices[np.argsort(indices * 0.618034 % 1)[: CONFIG.max_observations_per_view]]
        if not len(indices):
            return indices, np.empty((0, 2))
        warps = _compute_warps(view, points[indices], patch_axes[indices]) * scale
        initial_pixels = view.project_points(points[indices]) * scale
        pixels, is_aligned = _align_patches(gray, templates[indices], initial_pixels, warps)
        return indices[is_aligned], pixels[is_aligned] / scale

    view_count = len(reconstruction.views)
    list(workspace.map_parallel("Extracting tie point patches", extract_templates, range(view_count)))
    results = list(workspace.map_parallel("Measuring tie points", locate_templates, range(view_count)))
    view_indices = np.concatenate(
        [reference_views, *(np.full(len(indices), view_index) for view_index, (indices, _) in enumerate(results))]
    )
    point_indices = np.concatenate([np.arange(len(reference_rows)), *(indices for indices, _ in results)])
    pixels = np.concatenate([reference_pixels, *(pixels for _, pixels in results)])
    refined = replace(reconstruction, view_indices=view_indices, point_indices=point_indices, pixels=pixels)
    return _restore_weak_views(refined, reconstruction)


def _restore_weak_views(refined: Reconstruction, original: Reconstruction) -> Reconstruction:
    """Add the `original` tracks of the views with too few `refined` observations, and drop single observations."""
    view_count = len(refined.views)
    is_paired = np.bincount(refined.point_indices)[refined.point_indices] > 1
    is_weak = np.bincount(refined.view_indices[is_paired], minlength=view_count) < 2 * MIN_MATCH_COUNT
    is_restored = np.isin(original.point_indices, original.point_indices[is_weak[original.view_indices]])
    is_restored &= ~np.isin(
        original.point_indices * view_count + original.view_indices,
        refined.point_indices * view_count + refined.view_indices,
    )
    combined = replace(
        refined,
        view_indices=np.append(refined.view_indices, original.view_indices[is_restored]),
        point_indices=np.append(refined.point_indices, original.point_indices[is_restored]),
        pixels=np.vstack([refined.pixels, original.pixels[is_restored]]),
    )
    return combined.select_observations(np.ones(len(combined.pixels), bool))


def _read_blurred_gray(view: View) -> tuple[np.ndarray, float]:
    """Return the blurred image of `view`, and its scale relative to the original."""
    gray = read_resized_image(view.path, view.intrinsics.fit_size(CONFIG.side_px), grayscale=True)
    return cv2.GaussianBlur(gray, (5, 5), 0.9), gray.shape[1] / view.intrinsics.size[0]


def _compute_warps(view: View, points: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return [n, 2, 2]: the pixel displacement for a step from each of `points` along its two [n, 2, 3] `axes`."""
    return view.project_points(points[:, None] + axes) - view.project_points(points)[:, None]


def _align_patches(
    gray: np.ndarray, templates: np.ndarray, initial_pixels: np.ndarray, warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n, 2] position in `gray` of each of `templates` near `initial_pixels`, and whether it converged."""
    templates = _normalize_patches(templates.astype(np.float32))
    gray = gray.astype(np.float32)
    gradients = np.gradient(templates.reshape(-1, _PATCH_SIDE_PX, _PATCH_SIDE_PX), axis=(2, 1))
    jacobians = np.stack(gradients, axis=1).reshape(-1, 2, _PATCH_SIDE_PX**2)
    hessians = jacobians @ jacobians.transpose(0, 2, 1) + np.float32(1e-4) * np.eye(2, dtype=np.float32)
    pseudoinverses = np.linalg.solve(hessians, jacobians)
    warps = np.nan_to_num(warps).astype(np.float32)
    warped_offsets = _PATCH_OFFSETS @ warps
    pixels = initial_pixels.astype(np.float32)
    for _ in range(CONFIG.iteration_count):
        patches = _normalize_patches(sample_bilinear(gray, pixels[:, None] + warped_offsets))
        steps = (pseudoinverses @ (templates - patches)[..., None]).transpose(0, 2, 1)
        steps = steps.clip(-CONFIG.max_step_px, CONFIG.max_step_px)
        pixels += (steps @ warps)[:, 0]
    area_ratios = np.abs(np.linalg.det(warps))
    min_area_ratio, max_area_ratio = CONFIG.area_ratio_range
    is_correlated = np.einsum("ij,ij->i", templates, patches) > CONFIG.min_correlation
    has_converged = np.abs(steps).max(axis=(1, 2)) < CONFIG.max_final_step_px
    return pixels, is_correlated & has_converged & (area_ratios > min_area_ratio) & (area_ratios < max_area_ratio)


def _normalize_patches(patches: np.ndarray) -> np.ndarray:
    return normalize_vectors(patches - patches.mean(axis=1, keepdims=True))
