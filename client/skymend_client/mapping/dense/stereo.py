"""Dense points from pairs of photos, by Hirschmüller's semi-global matching."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.geometry.camera import View
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.imaging.wallis import normalize_contrast
from skymend_client.mapping.poses.reconstruction import Reconstruction


@dataclass(frozen=True)
class StereoConfig:
    """No tuning set is recorded. Checked on the Brighton Beach survey and on generated towns."""

    max_partner_count: int = 3
    max_candidate_count: int = 24
    """The views with the most common tie points, from which a view's partners are chosen."""
    min_common_point_count: int = 8
    max_forward_motion: float = 0.8
    """The cosine between the baseline and the viewing direction."""
    parallax_knots_deg: tuple[float, ...] = (2, 10, 22, 50, 60)
    parallax_scores: tuple[float, ...] = (0, 1, 1, 0.1, 0)
    """The score of a tie point at each of `parallax_knots_deg`."""
    max_range_ratio: float = 2.0
    """Relative to the pair's median range."""
    max_object_height_ratio: float = 0.6
    """Relative to the pair's median range."""
    coarse_factor: int = 4
    """The downsampling of the second, coarse pass."""
    min_fine_correlation: float = 0.45
    min_coarse_correlation: float = 0.3
    max_fine_speckle_px: int = 150
    max_coarse_speckle_px: int = 120
    min_contrast: float = 0.9
    """In gray levels. Below it a window contains only noise, as on calm water."""
    min_foliage_contrast: int = 3
    """In gray levels. The coarse pass fills only holes with this much texture."""
    output_stride_px: int = 2


CONFIG = StereoConfig()


def select_stereo_pairs(reconstruction: Reconstruction) -> list[tuple[int, int]]:
    """Pair each view greedily with the partners that best cover its tie points at a moderate parallax."""
    pairs = set()
    for index, (view, rows) in enumerate(reconstruction.iter_views()):
        point_indices = reconstruction.point_indices[rows]
        points = reconstruction.points[point_indices]
        common_counts = reconstruction.shared_point_counts[[index]]
        ranked_indices = common_counts.indices[np.argsort(-common_counts.data, kind="stable")]
        candidates = [int(other) for other in ranked_indices[: CONFIG.max_candidate_count] if other != index]
        rays = normalize_vectors(points - view.position)
        scores = np.zeros((len(candidates), len(points)))
        for row, candidate in enumerate(candidates):
            partner = reconstruction.views[candidate]
            is_common = np.isin(point_indices, reconstruction.point_indices[reconstruction.rows_by_view[candidate]])
            parallax_deg = np.degrees(np.linalg.norm(normalize_vectors(points - partner.position) - rays, axis=1))
            baseline_direction = normalize_vectors(partner.position - view.position)
            forward_motion = abs(baseline_direction @ normalize_vectors(rays[is_common].mean(axis=0)))
            if is_common.sum() >= CONFIG.min_common_point_count and forward_motion < CONFIG.max_forward_motion:
                scores[row] = is_common * np.interp(parallax_deg, CONFIG.parallax_knots_deg, CONFIG.parallax_scores)
        point_weights = np.ones(len(points))
        for _ in range(min(CONFIG.max_partner_count, len(candidates))):
            best_row = int((scores @ point_weights).argmax())
            if scores[best_row] @ point_weights > 0.02 * len(points):
                pairs.add((min(index, candidates[best_row]), max(index, candidates[best_row])))
            point_weights *= 1 - 0.65 * scores[best_row]
            scores[best_row] = 0
    return sorted(pairs)


@dataclass(frozen=True, eq=False)
class _Rectification:
    """A camera in which a point lies in the same row of both images, and its disparity further left in the second."""

    rotation: np.ndarray
    """From the site's coordinates to the rectified camera's."""
    focal_px: float
    left_px: float
    top_px: float
    size: tuple[int, int]
    min_disparity: float
    disparity_count: int
    """Covers the tallest possible object, since a tree or a tower often has no tie point."""
    tie_point_disparity_count: int
    """Covers the depths of the tie points."""

    def rectify_image(self, view: View, image: np.ndarray, shift_px: float) -> np.ndarray:
        """Return `image` as rectified RGBA, padded on the left by the `disparity_count` columns that SGBM skips."""
        centre_x = self.disparity_count + shift_px - self.left_px
        target_matrix = np.array([[self.focal_px, 0, centre_x], [0, self.focal_px, -self.top_px], [0, 0, 1]])
        size = (self.size[0] + self.disparity_count, self.size[1])
        rotation = self.rotation @ view.rotation
        source_matrix = view.intrinsics.get_camera_matrix(image.shape[1::-1])
        distortion = np.array(view.intrinsics.distortion)
        columns, rows = cv2.initUndistortRectifyMap(
            source_matrix, distortion, rotation, target_matrix, size, cv2.CV_32FC1
        )
        rectified = cv2.remap(cv2.cvtColor(image, cv2.COLOR_RGB2RGBA), columns, rows, cv2.INTER_LINEAR)
        # Far outside the frame the distortion polynomial folds back into it, so mask with a widened pinhole camera.
        widening = np.array([[0.8, 0, 0], [0, 0.8, 0], [0, 0, 1]])
        homography = source_matrix @ widening @ rotation.T @ np.linalg.inv(target_matrix)
        opaque = np.full(image.shape[:2], 255, np.uint8)
        valid_mask = cv2.warpPerspective(opaque, homography, size, flags=cv2.WARP_INVERSE_MAP)
        rectified[..., 3] = np.minimum(rectified[..., 3], valid_mask)
        return rectified


def compute_dense_points(
    reconstruction: Reconstruction, pair: tuple[int, int], get_image: Callable[[int], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return [n, 3] points and their colours where the two views of `pair` correlate.

    `get_image` returns the RGB image of a view index.
    """
    first, second = (reconstruction.views[index] for index in pair)
    point_indices = [reconstruction.point_indices[reconstruction.rows_by_view[index]] for index in pair]
    common_points = reconstruction.points[np.intersect1d(*point_indices)]
    all_points = reconstruction.points[np.union1d(*point_indices)]
    rectification = _compute_rectification(first, second, common_points, all_points, get_image(pair[0]).shape[1::-1])
    if rectification is None:
        return np.empty((0, 3)), np.empty((0, 3), np.uint8)
    left = rectification.rectify_image(first, get_image(pair[0]), 0)
    right = rectification.rectify_image(second, get_image(pair[1]), rectification.min_disparity)
    disparity = _compute_multiscale_disparity(left, right, rectification)
    stride = CONFIG.output_stride_px
    rows, columns = (stride * indices for indices in np.nonzero(np.isfinite(disparity[::stride, ::stride])))
    x = columns - rectification.disparity_count + rectification.left_px
    points = np.column_stack([x, rows + rectification.top_px, np.full(len(rows), rectification.focal_px)])
    baseline_length = np.linalg.norm(second.position - first.position)
    points *= baseline_length / (disparity[rows, columns, None] + rectification.min_disparity)
    max_range = CONFIG.max_range_ratio * np.median(np.linalg.norm(common_points - first.position, axis=1))
    is_near = np.linalg.norm(points, axis=1) < max_range
    return points[is_near] @ rectification.rotation + first.position, left[rows[is_near], columns[is_near], :3]


def _compute_rectification(
    first: View, second: View, common_points: np.ndarray, all_points: np.ndarray, size: tuple[int, ...]
) -> _Rectification | None:
    """Return the rectified window that both views cover over the depths of the tie points, or None if it is empty.

    Both views observe `common_points`, and at least one observes `all_points`. `size` is that of the first image.
    Disparities and bounds are in normalised image coordinates until they are multiplied by the focal length.
    """
    baseline = second.position - first.position
    x_axis = normalize_vectors(baseline)
    mean_axis = normalize_vectors(first.rotation[:, 2] + second.rotation[:, 2])
    z_axis = normalize_vectors(mean_axis - (mean_axis @ x_axis) * x_axis)
    rotation = np.stack([x_axis, np.cross(z_axis, x_axis), z_axis])
    depths = (all_points - first.position) @ z_axis
    median_depth = np.median((common_points - first.position) @ z_axis)
    min_depth, max_depth = np.clip(
        np.percentile(depths, [0.3, 99.7]) * (0.82, 1.08), median_depth / 3, CONFIG.max_range_ratio * median_depth
    )
    min_object_depth = min(min_depth, (1 - CONFIG.max_object_height_ratio) * median_depth)
    disparities = np.linalg.norm(baseline) / np.array([max_depth, min_depth, min_object_depth])
    min_disparity, max_tie_point_disparity, max_disparity = disparities
    bounds = []
    for view in first, second:
        rays = view.cast_rays(view.intrinsics.sample_border()) @ rotation.T
        border = np.clip(rays[:, :2] / np.maximum(rays[:, 2:], 0.05), -1.9, 1.9)
        bounds.append((border.min(axis=0), border.max(axis=0)))
    lower = np.maximum(bounds[0][0], bounds[1][0] + (min_disparity, 0))
    upper = np.minimum(bounds[0][1], bounds[1][1] + (max_disparity, 0))
    if (upper - lower < 0.05).any() or not 0 < min_disparity < max_tie_point_disparity:
        return None
    # The native resolution, limited by the window's area and by the number of disparities.
    focal_px = min(
        first.intrinsics.focal_px * size[0] / first.intrinsics.size[0] * float(mean_axis @ z_axis),
        np.sqrt(1.5 * size[0] * size[1] / np.prod(upper - lower)),
        0.24 * max(size) / (max_tie_point_disparity - min_disparity),
    )
    factor = CONFIG.coarse_factor
    width, height = (factor * np.ceil((upper - lower) * focal_px / factor)).astype(int).tolist()

    def count_disparities(limit: float, multiple: int) -> int:
        return multiple * int(np.ceil((limit - min_disparity) * focal_px / multiple))

    return _Rectification(
        rotation=rotation,
        focal_px=focal_px,
        left_px=lower[0] * focal_px,
        top_px=lower[1] * focal_px,
        size=(width, height),
        min_disparity=min_disparity * focal_px,
        disparity_count=count_disparities(max_disparity, 16 * factor),
        tie_point_disparity_count=count_disparities(max_tie_point_disparity, 16),
    )


def _compute_multiscale_disparity(left: np.ndarray, right: np.ndarray, rectification: _Rectification) -> np.ndarray:
    """Match at full size, and fill large holes from downsampled images, since foliage correlates only when blurred."""
    factor = CONFIG.coarse_factor
    skipped_count = rectification.disparity_count - rectification.tie_point_disparity_count
    fine = _compute_disparity(
        left[:, skipped_count:],
        right[:, skipped_count:],
        rectification.tie_point_disparity_count,
        CONFIG.min_fine_correlation,
        CONFIG.max_fine_speckle_px,
    )
    fine = np.pad(fine, ((0, 0), (skipped_count, 0)), constant_values=np.nan)
    coarse_left, coarse_right = (
        cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA) for image in (left, right)
    )
    coarse = _compute_disparity(
        coarse_left,
        coarse_right,
        rectification.disparity_count // factor,
        CONFIG.min_coarse_correlation,
        CONFIG.max_coarse_speckle_px,
    )
    holes = cv2.morphologyEx(np.isnan(fine).astype(np.uint8), cv2.MORPH_OPEN, np.ones((25, 25), np.uint8))
    # The coarse windows smear a depth edge far, so they add nothing next to a fine match.
    holes = cv2.erode(holes, np.ones((4 * factor + 1,) * 2, np.uint8))
    gray = cv2.cvtColor(left, cv2.COLOR_RGBA2GRAY)
    is_textured = cv2.blur(cv2.absdiff(gray, cv2.blur(gray, (5, 5))), (9, 9)) >= CONFIG.min_foliage_contrast
    upsampled = factor * cv2.resize(coarse, fine.shape[::-1], interpolation=cv2.INTER_NEAREST)
    return np.where((holes > 0) & is_textured, upsampled, fine)


def _compute_disparity(
    left: np.ndarray, right: np.ndarray, disparity_count: int, min_correlation: float, max_speckle_px: int
) -> np.ndarray:
    """Return the disparity of each pixel of `left`.

    It is NaN where the normalised cross-correlation is below `min_correlation`, and in connected regions of up to
    `max_speckle_px` pixels.
    """
    left_gray, right_gray = (cv2.cvtColor(image, cv2.COLOR_RGBA2GRAY) for image in (left, right))
    matcher = cv2.StereoSGBM.create(
        minDisparity=0,
        numDisparities=disparity_count,
        blockSize=5,
        P1=300,
        P2=2400,
        disp12MaxDiff=1,
        preFilterCap=31,
        uniquenessRatio=8,
        speckleWindowSize=120,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    fixed_point = matcher.compute(normalize_contrast(left_gray, 25), normalize_contrast(right_gray, 25))
    disparity = fixed_point.astype(np.float32) / 16
    columns, rows = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in disparity.shape[::-1]))
    warped = cv2.remap(right, columns - disparity, rows, cv2.INTER_LINEAR)
    alpha = np.minimum(left[..., 3], cv2.dilate(warped[..., 3], np.ones((3, 3), np.uint8)))
    is_inside = cv2.erode(alpha, np.ones((7, 7), np.uint8)) == 255
    left_detail = _subtract_local_mean(left_gray)
    warped_detail = _subtract_local_mean(cv2.cvtColor(warped, cv2.COLOR_RGBA2GRAY))
    covariance = cv2.blur(left_detail * warped_detail, (11, 11))
    left_variance = cv2.blur(left_detail * left_detail, (11, 11))
    warped_variance = cv2.blur(warped_detail * warped_detail, (11, 11))
    is_correlated = covariance > min_correlation * np.sqrt(np.abs(left_variance * warped_variance))
    is_valid = is_inside & is_correlated & (left_variance > CONFIG.min_contrast**2)
    is_valid &= (disparity > 0.5) & (disparity < disparity_count - 1.5)
    filtered = np.where(is_valid, disparity * 16, -16).astype(np.int16)
    cv2.filterSpeckles(filtered, -16, max_speckle_px, 24)
    return np.where(filtered >= 0, disparity, np.float32(np.nan))


def _subtract_local_mean(gray: np.ndarray) -> np.ndarray:
    values = gray.astype(np.float32)
    return values - cv2.blur(values, (9, 9))
