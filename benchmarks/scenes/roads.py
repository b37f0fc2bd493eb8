"""Road damage in photos, against crack masks and against boxes from other sites.

In the contact sheets the truth is cyan, a true listing is yellow and a false one is red.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import DATA_DIRECTORY
from benchmarks.scenes.contact_sheets import (
    FALSE_COLOUR,
    TRUE_COLOUR,
    TRUTH_COLOUR,
    ContactSheets,
    draw_outline,
    tint_mask,
)
from benchmarks.scenes.scoring import BenchmarkOptions, Figure, Listing, format_fraction, inspect_photos

TOLERANCE_PX = 4
MIN_CRACK_AREA_PX = 200
MIN_OUTLINED_FRACTION = 0.5
MIN_TRUE_PIXEL_FRACTION = 0.25
MIN_BOX_LENGTH_FRACTION = 0.3


def score_cracks(options: BenchmarkOptions) -> Iterator[Figure]:
    """A crack is a connected component of a mask. The area ratio is listed over true pixels, per cracked photo."""
    paths = options.select_evenly(sorted(DATA_DIRECTORY.glob(f"pictures/road-cracks/{options.split}/road/*.jpg")))
    listings = _inspect_copies(options, paths)
    sheets = ContactSheets(options.directory, 4, 16 / 9)
    is_found = []
    is_true = []
    area_ratios = []
    for path in paths:
        image = cv2.imread(str(path))
        truth = cv2.imread(str(path.with_suffix(".mask.png")), cv2.IMREAD_GRAYSCALE) > 0
        listed = _score_listings(image, listings[path.name], _dilate_by_tolerance(truth), is_true)
        is_near_listing = _dilate_by_tolerance(listed)
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(truth.astype(np.uint8))
        is_found += [
            is_near_listing[labels == label].mean() >= MIN_OUTLINED_FRACTION
            for label, area in enumerate(statistics[:, cv2.CC_STAT_AREA])
            if label and area >= MIN_CRACK_AREA_PX
        ]
        if truth.sum() >= MIN_CRACK_AREA_PX:
            area_ratios.append(listed.sum() / truth.sum())
        draw_outline(image, truth, TRUTH_COLOUR)
        sheets.add_image(image, path.name)
    sheets.write_files()
    yield Figure("Cracks that are half outlined", format_fraction(sum(is_found), len(is_found)), "80%")
    yield Figure("Listings that are on a crack", format_fraction(sum(is_true), len(is_true)), "85%")
    yield Figure("Median of listed over true area, per photo", f"{np.median(area_ratios):.2f}", "0.90 to 1.10")


def score_distress_boxes(options: BenchmarkOptions) -> Iterator[Figure]:
    """A box's length is its longer side, and a listing is on a box if a quarter of its pixels are in boxes."""
    directory = DATA_DIRECTORY / "whole-scenes" / "road-distress"
    boxes = json.loads((directory / "boxes.json").read_text())
    paths = options.select_evenly(sorted(directory.glob("images/*.jpg")))
    listings = _inspect_copies(options, paths)
    sheets = ContactSheets(options.directory, 5, 1)
    is_found = []
    is_true = []
    for path in paths:
        image = cv2.imread(str(path))
        windows = [np.s_[top : bottom + 1, left : right + 1] for _, left, top, right, bottom in boxes[path.name]]
        truth = np.zeros(image.shape[:2], bool)
        for window in windows:
            truth[window] = True
        listed = _score_listings(image, listings[path.name], truth, is_true)
        is_found += [
            listed[window].any(axis=np.argmin(listed[window].shape)).mean() >= MIN_BOX_LENGTH_FRACTION
            for window in windows
        ]
        draw_outline(image, truth, TRUTH_COLOUR, 2)
        sheets.add_image(image, path.name)
    sheets.write_files()
    yield Figure("Boxes found along 30% of their length", format_fraction(sum(is_found), len(is_found)), "70%")
    yield Figure("Listings that are on a box", format_fraction(sum(is_true), len(is_true)), "60%")


def _inspect_copies(options: BenchmarkOptions, paths: Sequence[Path]) -> dict[str, list[Listing]]:
    source = options.create_empty_directory("photos")
    for path in paths:
        shutil.copyfile(path, source / path.name)
    return inspect_photos(options, source)


def _score_listings(
    image: np.ndarray, listings: Sequence[Listing], truth: np.ndarray, is_true: list[bool]
) -> np.ndarray:
    """Append to `is_true` whether each of `listings` is on `truth`, draw it on `image`, and return their union."""
    listed = np.zeros(truth.shape, bool)
    for listing in listings:
        mask = listing.render_mask(truth.shape)
        is_true.append(bool(mask.any() and truth[mask].mean() >= MIN_TRUE_PIXEL_FRACTION))
        tint_mask(image, mask, TRUE_COLOUR if is_true[-1] else FALSE_COLOUR)
        listed |= mask
    return listed


def _dilate_by_tolerance(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= TOLERANCE_PX
