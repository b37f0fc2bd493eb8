"""Thirty clicks in all on the scenes of `whole-scenes/surfaces`, scored by the learned model's segmentation."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.review_loop.client import ReviewClient, copy_photos, decode_png_uri, open_review
from benchmarks.scenes.scoring import BenchmarkOptions, Figure
from skymend_client.imaging.images import read_image
from skymend_client.inference.detector import Detector
from skymend_common.model.model import Model

CLICK_COUNT = 30
SCENE_DIRECTORY = DATA_DIRECTORY / "whole-scenes" / "surfaces"
_STEP_PX = 8


def score_clicks(options: BenchmarkOptions) -> Iterator[Figure]:
    paths = sorted(SCENE_DIRECTORY.glob("*.jpg"))
    names = json.loads((SCENE_DIRECTORY / "objects.json").read_text())
    truths = {path.stem: cv2.imread(str(path.with_suffix(".objects.png")), cv2.IMREAD_GRAYSCALE) for path in paths}
    source = copy_photos(paths, options.directory / "photos")
    if options.model_path:
        yield Figure("Mean IoU before", f"{_score_model(options.model_path, paths, truths, names):.1f}")
    for title, make_clicks in (("on the largest error", _correct_errors), ("where the page asks", _label_queries)):
        with open_review(source, options.directory / make_clicks.__name__, options.model_path) as client:
            note = make_clicks(client, truths, names)
            model_path = Path(client.run_job("/api/learn")["model"])
        yield Figure(
            f"Mean IoU after clicks {title}{note}", f"{_score_model(model_path, paths, truths, names):.1f}", "80"
        )


def _correct_errors(client: ReviewClient, truths: dict[str, np.ndarray], names: list[str]) -> str:
    """Click the deepest point of the overlay's errors, in each scene in turn, as in interactive segmentation."""
    for count in range(CLICK_COUNT):
        path = f"/api/surfaces/{count % len(truths)}"
        frame = client.fetch_json(path)
        truth = truths[frame["name"]][_STEP_PX // 2 :: _STEP_PX, _STEP_PX // 2 :: _STEP_PX]
        predicted = np.zeros_like(truth)
        if frame["classes"]:
            classes = cv2.resize(decode_png_uri(frame["classes"]), truth.shape[::-1], interpolation=cv2.INTER_NEAREST)
            predicted = _map_objects([*frame["objects"], ""], names)[classes]
        errors = (np.pad((truth == value) & (predicted != value), 1) for value in range(1, len(names) + 1))
        depths = np.stack(
            [cv2.distanceTransform(error.astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1] for error in errors]
        )
        index, row, column = map(int, np.unravel_index(depths.argmax(), depths.shape))
        x, y = (_STEP_PX * value + _STEP_PX // 2 for value in (column, row))
        client.fetch_json(path, {"add": [[names[index], x, y]]})
    return ""


def _label_queries(client: ReviewClient, truths: dict[str, np.ndarray], names: list[str]) -> str:
    """A question on an unlabelled pixel is skipped. A user could answer it, so it does not count as a click."""
    for index in range(len(truths)):
        frame = client.fetch_json(f"/api/surfaces/{index}")
    skipped_count = 0
    for count in itertools.count():
        if count - skipped_count == CLICK_COUNT:
            break
        x, y = frame["question"]
        value = truths[frame["name"]][y, x]
        skipped_count += value == 0
        answer = {"add": [[names[value - 1], x, y]]} if value else {"skip": [x, y]}
        frame = client.fetch_json(f"/api/surfaces/{frame['index']}", {**answer, "follow": True})
    return f" ({skipped_count} skipped)"


def _map_objects(objects: Sequence[str], names: list[str]) -> np.ndarray:
    return np.array([names.index(name) + 1 if name in names else 0 for name in objects], np.uint8)


def _score_model(model_path: Path, paths: Sequence[Path], truths: dict[str, np.ndarray], names: list[str]) -> float:
    detector = Detector(Model.load(model_path))
    values = _map_objects(["", *detector.surface_objects], names)
    predicted = np.concatenate([values[detector.segment_image(read_image(path))].ravel() for path in paths])
    truth = np.concatenate([truths[path.stem].ravel() for path in paths])
    predicted = predicted[truth > 0]
    truth = truth[truth > 0]
    ious = [np.sum((predicted == v) & (truth == v)) / np.sum((predicted == v) | (truth == v)) for v in np.unique(truth)]
    return 100 * float(np.mean(ious))
