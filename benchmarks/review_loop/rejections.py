"""Reject the false listings in half of a flight, learn, apply the model from the page, and count the new list.

The reviewed half is every second photo. A second run also confirms that half's true listings.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import skymend
from benchmarks.measure import DATA_DIRECTORY
from benchmarks.review_loop.client import copy_photos, open_review
from benchmarks.scenes.roads import MIN_TRUE_PIXEL_FRACTION, TOLERANCE_PX
from benchmarks.scenes.scoring import BenchmarkOptions, Figure, format_fraction
from skymend_client.imaging.images import read_image_size
from skymend_client.imaging.mask_files import get_mask_path, read_mask
from skymend_client.inspection.results.storage import load_inspection


class _Listing(NamedTuple):
    id: str
    is_true: bool
    is_in_reviewed_half: bool


def score_road_distress(options: BenchmarkOptions) -> Iterator[Figure]:
    """A listing is true if a quarter of its pixels are in boxes."""
    directory = DATA_DIRECTORY / "whole-scenes" / "road-distress"
    boxes = json.loads((directory / "boxes.json").read_text())

    def draw_boxes(path: Path) -> np.ndarray:
        truth = np.zeros(read_image_size(path)[::-1], bool)
        for _, left, top, right, bottom in boxes[path.name]:
            truth[top : bottom + 1, left : right + 1] = True
        return truth

    return _score_photos(options, sorted(directory.glob("images/*.jpg")), draw_boxes)


def score_road_cracks(options: BenchmarkOptions) -> Iterator[Figure]:
    """A listing is true if a quarter of its pixels are near a crack."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * TOLERANCE_PX + 1,) * 2)
    paths = sorted(DATA_DIRECTORY.glob(f"pictures/road-cracks/{options.split}/road/*.jpg"))
    return _score_photos(
        options, paths, lambda path: cv2.dilate(read_mask(get_mask_path(path)).view(np.uint8), kernel) > 0
    )


def _score_photos(
    options: BenchmarkOptions, paths: list[Path], read_truth: Callable[[Path], np.ndarray]
) -> Iterator[Figure]:
    paths = options.select_evenly(paths)
    truths = {path.name: read_truth(path) for path in paths}
    directory = options.directory / "flight"
    skymend.inspect(options.model_path, copy_photos(paths, options.directory / "photos"), directory)
    before = _classify_listings(directory, truths)
    for title, confirms in (("Rejecting", False), ("Rejecting and confirming", True)):
        reviewed_directory = shutil.copytree(directory, options.directory / title / "flight")
        with open_review(reviewed_directory, options.directory / title / "labels") as client:
            for listing in before:
                if listing.is_in_reviewed_half and (confirms or not listing.is_true):
                    path = f"/api/defects/{listing.id}"
                    verdict = "confirm" if listing.is_true else "reject"
                    client.fetch_json(path, {"revision": client.fetch_json(path)["revision"], "verdict": verdict})
            client.run_job("/api/learn")
            after = _classify_listings(Path(client.run_job("/api/inspect")["applied"]), truths)
        for name, target, is_true, halves in (
            ("rejected listings that return", "0", False, {True}),
            ("false listings left in the other half", "50%", False, {False}),
            ("true listings that stay", "95%", True, {True, False}),
        ):
            counts = (
                sum(listing.is_true == is_true and listing.is_in_reviewed_half in halves for listing in listings)
                for listings in (after, before)
            )
            yield Figure(f"{title}: {name} ", format_fraction(*counts), target)


def _classify_listings(directory: Path, truths: Mapping[str, np.ndarray]) -> list[_Listing]:
    reviewed_names = list(truths)[::2]
    listings = []
    for defect in load_inspection(directory).repair_list():
        left, top, right, bottom = defect.picture.box_px
        truth = truths[defect.picture.frame][top:bottom, left:right]
        mask = read_mask(directory / defect.mask)
        is_on_truth = cv2.resize(truth.astype(np.uint8), mask.shape[::-1], interpolation=cv2.INTER_NEAREST)[mask]
        is_true = bool(mask.any() and is_on_truth.mean() >= MIN_TRUE_PIXEL_FRACTION)
        listings.append(_Listing(defect.id, is_true, defect.picture.frame in reviewed_names))
    return listings
