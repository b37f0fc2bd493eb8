"""Thirty actions on unlabelled photos of `road-cracks/train`, scored by the learned model's masks of other photos.

A click, saving, discarding, naming the object, skipping a photo and starting to learn are one action each.
"""

import base64
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.review_loop.client import ReviewClient, copy_photos, open_review
from benchmarks.scenes.scoring import BenchmarkOptions, Figure
from skymend_client.imaging.crops import encode_mask
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import get_mask_path, read_mask
from skymend_client.inference.detector import Detector
from skymend_client.review.web.images import decode_runs, encode_runs
from skymend_common.model.model import Model

ACTION_COUNT = 30
PHOTO_COUNT = 40
MAX_CLICKS_PER_PHOTO = 2
MIN_ERROR_PX = 200
MIN_SAVED_PRECISION = 0.6
"""An outline with less of its area near a crack is visibly wrong."""
_DIRECTORY = DATA_DIRECTORY / "pictures" / "road-cracks"


def score_actions(options: BenchmarkOptions) -> Iterator[Figure]:
    paths = random.Random(options.seed).sample(sorted(_DIRECTORY.glob("train/road/*.jpg")), PHOTO_COUNT)
    scored_paths = options.select_evenly(sorted(set(_DIRECTORY.glob(f"{options.split}/road/*.jpg")) - set(paths)))
    if options.model_path:
        yield Figure("Pixel F1 before", f"{_score_model(options.model_path, scored_paths):.1f}")
    source = copy_photos(paths, options.directory / "photos")
    with open_review(source, options.directory / "labels", options.model_path) as client:
        pairs = _outline_photos(client, ACTION_COUNT - 2)
        model_path = Path(client.run_job("/api/learn")["model"])
    yield Figure(f"Pixel F1 of the {len(pairs)} clicked outlines", f"{_compute_f1(pairs):.1f}")
    yield Figure(f"Pixel F1 after {ACTION_COUNT} actions", f"{_score_model(model_path, scored_paths):.1f}", "55")


def _outline_photos(client: ReviewClient, action_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Click the largest error of each photo in the page's order, and return each saved mask with the true one."""
    pairs = []
    for index in range(PHOTO_COUNT):
        if action_count < 2:
            break
        frame = client.fetch_json(f"/api/frames?index={index}")
        truth = read_mask(_DIRECTORY / "train" / "road" / f"{frame['name']}.mask.png")
        mask = np.zeros_like(truth)
        positive_points: list[list[int]] = []
        for _ in range(min(MAX_CLICKS_PER_PHOTO, action_count - 1)):
            (missed_px, missed_point), (false_px, false_point) = _find_error(truth, mask), _find_error(mask, truth)
            if max(missed_px, false_px) < MIN_ERROR_PX:
                break
            is_removing = false_px > missed_px
            point = false_point if is_removing else missed_point
            request = {
                "frame": index,
                "runs": encode_runs(mask),
                "point": point,
                "remove": is_removing,
                "kept": positive_points,
            }
            mask = decode_runs(client.fetch_json("/api/outlines", request)["runs"], frame["size"])
            positive_points += [] if is_removing else [point]
            action_count -= 1
        if mask.any() and _dilate_mask(truth)[mask].mean() < MIN_SAVED_PRECISION:
            action_count -= 1  # It is discarded.
        elif mask.any():
            encoded_mask = base64.b64encode(encode_mask(mask)).decode()
            client.fetch_json(f"/api/frames/{index}/defects", {"object": "road", "mask": encoded_mask})
            pairs.append((mask, truth))
        action_count -= 1  # Saving shows the next photo, as skipping does.
    return pairs


def _find_error(mask: np.ndarray, other_mask: np.ndarray) -> tuple[int, list[int]]:
    """Return the area and a central point of the largest part of `mask` that is over 4 px from `other_mask`."""
    error = mask & ~_dilate_mask(other_mask)
    count, labels, statistics, centroids = cv2.connectedComponentsWithStats(error.astype(np.uint8))
    if count < 2:
        return 0, []
    label = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
    points = np.argwhere(labels == label)[:, ::-1]
    return len(points), points[np.linalg.norm(points - centroids[label], axis=1).argmin()].tolist()


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((9, 9), np.uint8)) > 0


def _compute_f1(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    return 200 * sum((a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)


def _score_model(model_path: Path, paths: Sequence[Path]) -> float:
    detector = Detector(Model.load(model_path))
    return _compute_f1([(detector.predict_mask(read_image(p), "road"), read_mask(get_mask_path(p))) for p in paths])
