"""Match the features of selected pairs, and verify the matches by a relative pose."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import pycolmap

from skymend_client.geometry.features import match_descriptors
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.imaging.images import read_resized_image
from skymend_client.mapping.core.serialization import serialize_intrinsics
from skymend_client.mapping.core.workspace import Arrays, RecordKey, Workspace, compute_digest, get_file_signature
from skymend_client.mapping.inputs.survey import Shot, Survey, label_components
from skymend_client.mapping.poses.features import DETECTION_SIDE_PX, FeatureType, detect_photo_features
from skymend_client.mapping.poses.pairs import Pair, select_pairs_by_appearance, select_pairs_by_pose
from skymend_common.utils.errors import InputError

MIN_MATCH_COUNT = 20
"""The inliers that verify a pair. The later stages derive their minimum counts from it."""
_CONTRAST_KEY = "detail"
"""The stored key of an image's mean local contrast in gray levels, which is -1 if it cannot be read."""
_STATIC_KEY = "still"
"""The stored key that marks a pair without image motion."""


@dataclass(frozen=True)
class MatchingConfig:
    """Tuned on the Brighton Beach survey."""

    ransac_tolerance_px: float = 2.0
    """At the image size of feature detection."""
    min_inlier_ratio: float = 0.15
    min_moving_ratio: float = 0.2
    """The fraction of a pair's matches that must differ in position."""
    min_contrast: float = 1.5
    """In gray levels. An image with less is textureless."""
    min_neighbour_count: int = 3
    """An image with fewer verified pairs is weakly connected."""
    max_gravity_error_deg: float = 4
    """If a relative pose disagrees more with gravity, the other solution for a planar scene is tried."""
    min_planar_ratio: float = 0.7
    """The fraction of the inliers that a homography must explain for a scene to be planar."""


CONFIG = MatchingConfig()


@dataclass(frozen=True, eq=False)
class TwoViewGeometry:
    """The verified matches and the relative pose of two overlapping images."""

    pair: Pair
    feature_type: FeatureType
    matches: np.ndarray
    """[n, 2] indices into each image's features of `feature_type`."""
    rotation: np.ndarray
    """From the first camera's frame to the second's."""
    translation: np.ndarray
    parallax_deg: float


class SurveyMatcher:
    """Builds the match graph of `survey`. Images are identified by their index in `survey.shots`."""

    def __init__(self, survey: Survey, workspace: Workspace) -> None:
        self.survey = survey
        self.geometries: dict[Pair, TwoViewGeometry] = {}
        self.keypoints: dict[tuple[int, FeatureType], np.ndarray] = {}
        """[n, 2] pixels of the original image."""
        self.read_errors: dict[int, str] = {}
        self.textureless_images: set[int] = set()
        self.static_pairs: set[Pair] = set()
        """Pairs that show the same view."""
        self._workspace = workspace
        self._cache_keys = [_compute_cache_key(shot) for shot in survey.shots]
        self._get_features = lru_cache(256)(self._load_features)

    def match_all(self) -> None:
        """Match the pairs that the poses suggest with ORB. Weakly connected images get more pairs, and then SIFT."""
        image_count = len(self.survey.shots)
        self._detect_features(range(image_count), "orb", "Finding features")
        pairs = select_pairs_by_pose(self.survey)
        self._match_pairs(pairs, "orb", "Matching photos")
        query_indices = np.flatnonzero(self._find_weak_images() | ~self.survey.has_position)
        if len(query_indices) and len(self.textureless_images) + len(self.read_errors) < image_count:
            similar_pairs = select_pairs_by_appearance(
                query_indices, image_count, lambda index: self._get_features(index, "orb")["descriptors"]
            )
            self._match_pairs(similar_pairs - pairs, "orb", "Matching photos by appearance")
            pairs |= similar_pairs
        components = self.label_images()
        is_weak = self._find_weak_images() & (self._count_neighbours() < CONFIG.min_neighbour_count)
        retry_pairs = {
            (first, second)
            for first, second in pairs - set(self.geometries) - self.static_pairs
            if (is_weak[first] or is_weak[second] or components[first] != components[second])
            and not self.read_errors.keys() & {first, second}
        }
        self._detect_features({index for pair in retry_pairs for index in pair}, "sift", "Finding SIFT features")
        self._match_pairs(retry_pairs, "sift", "Matching SIFT features")

    def label_images(self) -> np.ndarray:
        """Return each image's connected component in the match graph."""
        return label_components(len(self.survey.shots), np.array(list(self.geometries), int))

    def _count_neighbours(self) -> np.ndarray:
        return np.bincount(np.array(list(self.geometries), int).ravel(), minlength=len(self.survey.shots))

    def _find_weak_images(self) -> np.ndarray:
        """Return a mask of the images that have too few neighbours or lie outside the largest component."""
        components = self.label_images()
        has_few_neighbours = self._count_neighbours() < min(CONFIG.min_neighbour_count, len(self.survey.shots) - 1)
        return has_few_neighbours | (components != np.bincount(components).argmax())

    def _detect_features(self, indices: Iterable[int], feature_type: FeatureType, stage: str) -> None:
        indices = sorted(indices)
        results = self._workspace.map_parallel(stage, lambda index: self._get_features(index, feature_type), indices)
        for index, features in zip(indices, results, strict=True):
            self.keypoints[index, feature_type] = features["pixels"]
            if features[_CONTRAST_KEY] < 0:
                self.read_errors[index] = "the file is truncated or corrupt"
            elif features[_CONTRAST_KEY] < CONFIG.min_contrast:
                self.textureless_images.add(index)

    def _load_features(self, index: int, feature_type: FeatureType) -> Arrays:
        name = f"{feature_type}-{self._cache_keys[index]}"
        return self._workspace.cache_arrays(name, lambda: _extract_features(self.survey.shots[index], feature_type))

    def _match_pairs(self, pairs: set[Pair], feature_type: FeatureType, stage: str) -> None:
        def load_geometry(pair: Pair) -> Arrays:
            name = f"{feature_type}-{self._cache_keys[pair[0]]}-{self._cache_keys[pair[1]]}"
            return self._workspace.cache_arrays(name, lambda: self._estimate_geometry(pair, feature_type))

        sorted_pairs = sorted(pairs)
        results = self._workspace.map_parallel(stage, load_geometry, sorted_pairs)
        for pair, arrays in zip(sorted_pairs, results, strict=True):
            if _STATIC_KEY in arrays:
                self.static_pairs.add(pair)
            elif arrays:
                pose = arrays["pose"]
                self.geometries[pair] = TwoViewGeometry(
                    pair, feature_type, arrays["matches"], pose[:, :3], pose[:, 3], float(arrays["parallax"])
                )

    def _estimate_geometry(self, pair: Pair, feature_type: FeatureType) -> Arrays:
        """Return the `matches`, `pose` and `parallax` of `pair`; only a flag if it is static; or nothing on failure."""
        features = [self._get_features(index, feature_type) for index in pair]
        shots = [self.survey.shots[index] for index in pair]
        matches = match_descriptors(features[0]["descriptors"], features[1]["descriptors"])
        pixels = [features[side]["pixels"][matches[:, side]] for side in (0, 1)]
        side_px = max(shots[0].size)
        # A caption, a propeller or dust on the lens keeps its position in the image.
        is_moving = np.abs(pixels[0] - pixels[1]).max(axis=1, initial=0) > side_px / DETECTION_SIDE_PX
        if is_moving.sum() < max(MIN_MATCH_COUNT, CONFIG.min_moving_ratio * len(matches)):
            return {_STATIC_KEY: np.array(True)} if len(matches) > 10 * MIN_MATCH_COUNT else {}
        first_rays, second_rays = (shots[side].intrinsics.cast_rays(pixels[side][is_moving]) for side in (0, 1))
        tolerance_px = CONFIG.ransac_tolerance_px * side_px / min(DETECTION_SIDE_PX, side_px)
        tolerance_rad = tolerance_px / shots[0].intrinsics.focal_px
        options = pycolmap.RANSACOptions(
            max_error=tolerance_rad,
            min_inlier_ratio=CONFIG.min_inlier_ratio,
            min_num_trials=30,
            max_num_trials=1000,
            random_seed=0,
        )
        estimate = pycolmap.estimate_relative_pose(first_rays, second_rays, options)
        if not estimate or estimate["num_inliers"] < max(MIN_MATCH_COUNT, CONFIG.min_inlier_ratio * len(first_rays)):
            return {}
        inlier_mask = np.asarray(estimate["inlier_mask"], bool)
        first_rays = first_rays[inlier_mask]
        second_rays = second_rays[inlier_mask]
        pose = estimate["cam2_from_cam1"].matrix()
        pose = _resolve_planar_ambiguity(pose, first_rays, second_rays, shots, tolerance_rad)
        parallax_deg = np.degrees(np.median(np.linalg.norm(first_rays @ pose[:, :3].T - second_rays, axis=1)))
        return {"matches": matches[is_moving][inlier_mask], "pose": pose, "parallax": np.array(parallax_deg)}


def _compute_cache_key(shot: Shot) -> str:
    intrinsics_key = RecordKey("Lens", serialize_intrinsics(shot.intrinsics))
    return compute_digest(get_file_signature(shot.path), intrinsics_key, shot.pitch_deg, shot.roll_deg)


def _extract_features(shot: Shot, feature_type: FeatureType) -> Arrays:
    try:
        gray = read_resized_image(shot.path, shot.intrinsics.fit_size(DETECTION_SIDE_PX), grayscale=True)
    except InputError:
        return {"pixels": np.empty((0, 2)), "descriptors": np.empty((0, 32), np.uint8), _CONTRAST_KEY: np.array(-1)}
    features = detect_photo_features(gray, shot.intrinsics, shot.gravity_direction, feature_type)
    contrast = cv2.absdiff(cv2.blur(gray, (3, 3)), cv2.blur(gray, (15, 15))).mean()
    return {
        "pixels": features.points.astype(np.float32),
        "descriptors": features.descriptors,
        _CONTRAST_KEY: np.array(contrast),
    }


def _resolve_planar_ambiguity(
    pose: np.ndarray, first_rays: np.ndarray, second_rays: np.ndarray, shots: list[Shot], tolerance_rad: float
) -> np.ndarray:
    """Return the [3, 4] `pose`, or the other pose that fits a planar scene if it agrees better with gravity.

    A shot without a gimbal reading is assumed to be nadir.
    """
    first_gravity, second_gravity = (
        np.where(np.isfinite(shot.gravity_direction), shot.gravity_direction, (0, 0, 1)) for shot in shots
    )

    def compute_gravity_cosine(candidate: np.ndarray) -> float:
        return float(second_gravity @ candidate[:, :3] @ first_gravity)

    if compute_gravity_cosine(pose) > np.cos(np.radians(CONFIG.max_gravity_error_deg)):
        return pose
    first_points, second_points = (rays[:, :2] / rays[:, 2:] for rays in (first_rays, second_rays))
    homography, inlier_mask = cv2.findHomography(first_points, second_points, cv2.RANSAC, 2 * tolerance_rad)
    if homography is None or inlier_mask.mean() < CONFIG.min_planar_ratio:
        return pose
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    best_index = max(range(len(rotations)), key=lambda index: compute_gravity_cosine(rotations[index]))
    rotation = rotations[best_index]
    if compute_gravity_cosine(rotation) < compute_gravity_cosine(pose) + 1e-3:
        return pose
    translation = normalize_vectors(translations[best_index].ravel())
    # Choose the sign of the translation that puts the points in front of the cameras.
    depths = np.einsum("ij,ij->i", np.cross(second_rays, translation), np.cross(first_rays @ rotation.T, second_rays))
    return np.column_stack([rotation, translation * np.sign(np.median(depths))])
