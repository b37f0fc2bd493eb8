"""Keypoint detection, descriptor matching and optical flow. Pixel (0, 0) spans the corner (0, 0) to (1, 1)."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from skymend_client.geometry.homography import Matrix, Points
from skymend_client.geometry.vectors import normalize_vectors

MIN_MATCH_COUNT = 14
_ORB_DESCRIPTOR_BYTES = 32
_SIFT_DESCRIPTOR_BYTES = 128
_QUERY_BATCH_SIZE = 512


@dataclass(frozen=True)
class MatchingConfig:
    """Thresholds of feature matching.

    `survey_distance_ratio` was tuned on the 18 photos of the Brighton Beach survey. No tuning set is recorded for the
    others, which docs/benchmarks/inspection.md evaluates on that survey and on generated towns.
    """

    frame_distance_ratio: float = 0.82
    """Lowe's ratio for the frames of an inspection."""
    survey_distance_ratio: float = 0.85
    """Lowe's ratio for structure from motion, and for registration to a map."""
    similarity_scale_range: tuple[float, float] = (0.4, 2.5)
    max_flow_error: float = 25
    """The mean absolute difference, in gray levels, between the patches of a tracked point."""


_CONFIG = MatchingConfig()


@dataclass(frozen=True, eq=False)
class Features:
    """Keypoints [n, 2] with their uint8 descriptors [n, d]."""

    points: Points
    descriptors: np.ndarray

    @classmethod
    def detect_orb(cls, gray_image: np.ndarray, count: int, cells_per_side: int = 6) -> Self:
        """Detect up to `count` ORB features, balanced over a grid so that they do not cluster on one texture."""
        orb = cv2.ORB.create(6 * count, nlevels=4, edgeThreshold=16, fastThreshold=7)
        candidates = sorted(orb.detect(gray_image), key=lambda keypoint: -keypoint.response)
        positions = np.reshape([keypoint.pt for keypoint in candidates], (-1, 2))
        cell_indices = (positions * cells_per_side // gray_image.shape[::-1]) @ [1, cells_per_side]
        order = np.argsort(cell_indices, kind="stable")
        rank_in_cell = np.arange(len(order)) - np.searchsorted(cell_indices[order], cell_indices[order])
        selected_indices = order[np.argsort(rank_in_cell, kind="stable")][:count]
        keypoints, descriptors = orb.compute(gray_image, [candidates[index] for index in selected_indices])
        if not keypoints:
            return cls(np.empty((0, 2)), np.empty((0, _ORB_DESCRIPTOR_BYTES), np.uint8))
        return cls(np.array([keypoint.pt for keypoint in keypoints]) + 0.5, descriptors)

    @classmethod
    def detect_sift(cls, gray_image: np.ndarray, count: int) -> Self:
        """Detect up to `count` SIFT features, with Arandjelovic and Zisserman's RootSIFT descriptors."""
        keypoints, descriptors = cv2.SIFT.create(count, enable_precise_upscale=True).detectAndCompute(gray_image, None)
        if not keypoints:
            return cls(np.empty((0, 2)), np.empty((0, _SIFT_DESCRIPTOR_BYTES), np.uint8))
        root_descriptors = 512 * np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True))
        points = np.array([keypoint.pt for keypoint in keypoints]) + 0.5
        return cls(points, root_descriptors.clip(0, 255).astype(np.uint8))

    def select_subset(self, selection: np.ndarray) -> "Features":
        """Return the features at `selection`, a boolean mask or an array of indices."""
        return Features(self.points[selection], self.descriptors[selection])

    def match_points(self, other: "Features") -> tuple[Points, Points]:
        """Return the corresponding points [n, 2] of `self` and of `other`. Each point of `other` is used once."""
        if min(len(self.points), len(other.points)) < MIN_MATCH_COUNT:
            return self.points[:0], other.points[:0]
        query_indices, train_indices, _ = _apply_ratio_test(
            self.descriptors, other.descriptors, _CONFIG.frame_distance_ratio
        )
        query_by_train = dict(zip(train_indices.tolist(), query_indices.tolist(), strict=True))
        return self.points[list(query_by_train.values())], other.points[list(query_by_train)]


def match_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return index pairs [n, 2] into `first` and `second`. Each descriptor of `second` keeps its closest match."""
    if min(len(first), len(second)) < 2:
        return np.empty((0, 2), np.int32)
    query_indices, train_indices, distances = _apply_ratio_test(first, second, _CONFIG.survey_distance_ratio)
    order = np.argsort(distances, kind="stable")
    closest = order[np.unique(train_indices[order], return_index=True)[1]]
    return np.column_stack([query_indices[closest], train_indices[closest]]).astype(np.int32)


def _apply_ratio_test(
    query: np.ndarray, train: np.ndarray, max_ratio: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the query indices, train indices and distances of the nearest neighbours that pass Lowe's ratio test."""
    find_neighbours = _find_hamming_neighbours if query.shape[1] == _ORB_DESCRIPTOR_BYTES else _find_cosine_neighbours
    nearest_indices, distances, second_distances = find_neighbours(query, train)
    query_indices = np.flatnonzero(distances < max_ratio * second_distances)
    return query_indices, nearest_indices[query_indices], distances[query_indices]


def _find_hamming_neighbours(query: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index and the distance of each query's nearest neighbour, and the distance of its second nearest."""
    distances, indices = cv2.batchDistance(query, train, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
    return indices[:, 0], distances[:, 0], distances[:, 1]


def _find_cosine_neighbours(query: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `_find_hamming_neighbours`, by the distance between unit vectors. BLAS is faster than OpenCV's matcher."""
    query = normalize_vectors(query.astype(np.float32))
    train = normalize_vectors(train.astype(np.float32))
    nearest_indices = []
    top_similarities = []
    for start in range(0, len(query), _QUERY_BATCH_SIZE):
        similarities = query[start : start + _QUERY_BATCH_SIZE] @ train.T
        rows = np.arange(len(similarities))
        columns = similarities.argmax(axis=1)
        max_similarities = similarities[rows, columns]
        similarities[rows, columns] = -1
        nearest_indices.append(columns)
        top_similarities.append([max_similarities, similarities.max(axis=1)])
    distances, second_distances = np.sqrt(np.maximum(2 - 2 * np.concatenate(top_similarities, axis=1), 0))
    return np.concatenate(nearest_indices), distances, second_distances


def estimate_similarity(source: Points, target: Points, tolerance: float) -> tuple[Matrix, np.ndarray] | None:
    """Fit a similarity transform from `source` to `target` by RANSAC, with `tolerance` in the units of `target`.

    Return the matrix and the inlier mask, or None if there are too few inliers or the scale is implausible.
    """
    if len(source) < MIN_MATCH_COUNT:
        return None
    affine, inlier_mask = cv2.estimateAffinePartial2D(
        np.ascontiguousarray(source), np.ascontiguousarray(target), ransacReprojThreshold=tolerance
    )
    min_scale, max_scale = _CONFIG.similarity_scale_range
    if affine is None or inlier_mask.sum() < MIN_MATCH_COUNT or not min_scale < np.hypot(*affine[0, :2]) < max_scale:
        return None
    return np.vstack([affine, [0, 0, 1]]), inlier_mask.ravel().astype(bool)


def detect_corners(gray_image: np.ndarray, count: int = 120) -> Points:
    """Return up to `count` Shi-Tomasi corners."""
    corners = cv2.goodFeaturesToTrack(gray_image, count, 0.01, max(gray_image.shape) / 30)
    return np.empty((0, 2)) if corners is None else corners[:, 0].astype(float) + 0.5


def track_points(
    previous_image: np.ndarray, next_image: np.ndarray, points: Points, predicted_points: Points
) -> tuple[Points, Points]:
    """Track `points` between two grayscale images by Lucas-Kanade optical flow, starting from `predicted_points`.

    Return the positions, in both images, of the points that were tracked.
    """
    is_inside = ((predicted_points > 0) & (predicted_points < next_image.shape[::-1])).all(axis=1)
    if not is_inside.any() or previous_image.shape != next_image.shape:
        return points[:0], points[:0]
    start_points = (points[is_inside] - 0.5).astype(np.float32)
    initial_points = (predicted_points[is_inside] - 0.5).astype(np.float32)
    end_points, status, errors = cv2.calcOpticalFlowPyrLK(
        previous_image,
        next_image,
        start_points,
        initial_points,
        winSize=(13, 13),
        maxLevel=3,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = status.ravel().astype(bool) & (errors.ravel() < _CONFIG.max_flow_error)
    return start_points[is_tracked].astype(float) + 0.5, end_points[is_tracked].astype(float) + 0.5
