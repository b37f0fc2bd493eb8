"""Pair selection: a bounded number of pairs per image, so that matching is linear in the size of the survey."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from skymend_client.geometry.camera import angles_to_rotation
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.mapping.inputs.survey import Survey, estimate_flight_height_m

Pair = tuple[int, int]
"""Two image indices, the smaller first."""


@dataclass(frozen=True)
class PairSelectionConfig:
    """Tuned on the Brighton Beach survey, whose photos are all nadir."""

    neighbour_count: int = 6
    quadrant_candidate_count: int = 40
    """The nearest images, among which one per compass quadrant is paired."""
    max_pitch_deg: int = -25
    """A flatter optical axis is clamped to this, so that it meets the ground nearby."""
    min_direction_range: float = 0.25
    """If a component of the optical axes varies by more, images are also paired regardless of their direction."""
    vocabulary_size: int = 4096
    vocabulary_image_count: int = 64


CONFIG = PairSelectionConfig()


def select_pairs_by_pose(survey: Survey) -> set[Pair]:
    """Return the consecutive pairs, and the pairs that face the same ground according to GPS and attitude."""
    pairs = {(index, index + 1) for index in range(len(survey.shots) - 1)}
    indices = np.flatnonzero(survey.has_position)
    if not len(indices):
        return pairs
    shots = [survey.shots[index] for index in indices]
    positions = survey.positions[indices, :2]
    height_m = estimate_flight_height_m(shots)
    yaw_deg, pitch_deg = np.array([(shot.yaw_deg, shot.pitch_deg or np.nan) for shot in shots]).T
    directions = angles_to_rotation(yaw_deg, np.minimum(pitch_deg, CONFIG.max_pitch_deg), 0)[..., 2]
    directions[np.isnan(directions).any(axis=1)] = 0, 0, -1
    ground_points = positions + directions[:, :2] * height_m / -directions[:, 2:]
    pose_vectors = np.column_stack([ground_points, 2 * height_m * directions])
    neighbours = _find_nearest(pose_vectors, CONFIG.neighbour_count) + _find_nearest_by_quadrant(
        pose_vectors, positions
    )
    if np.ptp(directions, axis=0).max() > CONFIG.min_direction_range:
        neighbours += _find_nearest(ground_points, CONFIG.neighbour_count - 2)
    return pairs | {_make_pair(indices[first], indices[second]) for first, second in neighbours}


def select_pairs_by_appearance(
    query_indices: np.ndarray, image_count: int, get_descriptors: Callable[[int], np.ndarray]
) -> set[Pair]:
    """Pair each of `query_indices` with the most similar of all `image_count` images, by a bag of visual words.

    This serves images whose pose is unknown or gave no matches. `get_descriptors` returns an image's ORB descriptors.
    """
    if image_count <= 2 * CONFIG.neighbour_count:
        return {_make_pair(index, other) for index in query_indices for other in range(image_count) if other != index}
    rng = np.random.default_rng(0)
    sample_indices = rng.choice(image_count, min(image_count, CONFIG.vocabulary_image_count), replace=False)
    sample_descriptors = np.concatenate([get_descriptors(index) for index in sample_indices])
    vocabulary = rng.permutation(sample_descriptors)[: CONFIG.vocabulary_size]
    histograms = np.zeros((image_count, CONFIG.vocabulary_size), np.float32)
    for index in range(image_count):
        if len(descriptors := get_descriptors(index)):
            words = cv2.batchDistance(descriptors, vocabulary, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=1)[1]
            histograms[index] = np.sqrt(np.bincount(words.ravel(), minlength=CONFIG.vocabulary_size))
    embeddings = normalize_vectors(histograms - histograms.mean(axis=0))
    neighbours = np.argsort(-embeddings[query_indices] @ embeddings.T, axis=1)[:, : CONFIG.neighbour_count + 1]
    return {
        _make_pair(index, other)
        for index, row in zip(query_indices, neighbours, strict=True)
        for other in row
        if other != index
    }


def _find_nearest(vectors: np.ndarray, neighbour_count: int) -> list[tuple[int, int]]:
    neighbours = KDTree(vectors).query(vectors, min(neighbour_count + 1, len(vectors)))[1]
    return [(index, other) for index, row in enumerate(neighbours) for other in row if other != index]


def _find_nearest_by_quadrant(vectors: np.ndarray, positions: np.ndarray) -> list[tuple[int, int]]:
    """Pair each of `vectors` with the nearest in each quadrant around its position.

    This reaches the adjacent lane even if the image's own lane is densely sampled.
    """
    pairs = []
    for index, row in enumerate(KDTree(vectors).query(vectors, min(CONFIG.quadrant_candidate_count, len(vectors)))[1]):
        row = row[row != index]
        bearings = np.arctan2(*(positions[row] - positions[index]).T)
        quadrants = np.round((bearings - bearings[0]) / (np.pi / 2)) % 4
        pairs += [(index, other) for other in row[np.unique(quadrants, return_index=True)[1]]]
    return pairs


def _make_pair(first: int, second: int) -> Pair:
    return int(min(first, second)), int(max(first, second))
