"""Score `skymend bootstrap`, which reads no labels, and measure its cost.

python -m benchmarks.bootstrap NAME WORK [--seed N]
"""

import argparse
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import skymend
from benchmarks.measure import DATA_DIRECTORY, measure_skymend
from benchmarks.scenes.roads import score_distress_boxes
from benchmarks.scenes.scoring import BenchmarkOptions, Figure, format_fraction, run_inspection
from benchmarks.scenes.surfaces import SCENE_DIRECTORY, compute_ious, score_survey_points
from skymend.town import Pose, Town, write_photos
from tests.support.ground_truth import score_inspection


def bootstrap_model(options: BenchmarkOptions, sources: list[Path]) -> None:
    skymend.bootstrap(sources, options.model_path, recipe=skymend.Recipe.preset("fast", seed=options.seed))


def score_surfaces(options: BenchmarkOptions) -> Iterator[Figure]:
    """Bootstrap on the images of the scenes, and score the masks that `segment` writes over their labelled pixels."""
    paths = sorted(SCENE_DIRECTORY.glob("*.jpg"))
    bootstrap_model(options, paths)
    directory = options.create_empty_directory("segmented")
    skymend.segment(options.model_path, paths, directory)
    names, predicted_names = (json.loads((path / "objects.json").read_text()) for path in (SCENE_DIRECTORY, directory))
    true_indices = np.array([0, *(names.index(name) + 1 for name in predicted_names)])
    confusion = np.zeros((len(names) + 1,) * 2, np.int64)
    for path in paths:
        truth, predicted = (
            cv2.imread(str(parent / f"{path.stem}.objects.png"), cv2.IMREAD_GRAYSCALE)
            for parent in (SCENE_DIRECTORY, directory)
        )
        np.add.at(confusion, (truth, true_indices[predicted]), 1)
    ious = 100 * compute_ious(confusion)
    yield Figure("Mean IoU", f"{np.nanmean(ious):.1f}", "70")
    yield Figure("  " + ", ".join(f"{name} {iou:.1f}" for name, iou in zip(names, ious, strict=True)), "")


def score_survey(options: BenchmarkOptions) -> Iterator[Figure]:
    """Time both commands as a user runs them, and then score the points."""
    photos = DATA_DIRECTORY / "survey" / "photos"
    bootstrap_cost = measure_skymend("bootstrap", photos, "--out", options.model_path, "--seed", options.seed)
    yield Figure("bootstrap", str(bootstrap_cost))
    inspect_cost = measure_skymend(
        "inspect", options.model_path, photos, "--out", options.create_empty_directory("flight")
    )
    yield Figure("inspect", str(inspect_cost))
    yield Figure("Both", f"{bootstrap_cost.seconds + inspect_cost.seconds:.0f} s", "120 s")
    yield Figure("Peak memory", f"{max(bootstrap_cost.peak_mb, inspect_cost.peak_mb):.0f} MB", "3000 MB")
    yield from score_survey_points(options)


def score_road_distress(options: BenchmarkOptions) -> Iterator[Figure]:
    bootstrap_model(options, [DATA_DIRECTORY / "whole-scenes" / "road-distress" / "images"])
    for figure, target in zip(score_distress_boxes(options), ("60%", "50%"), strict=False):
        yield replace(figure, target=target)


def score_town(options: BenchmarkOptions) -> Iterator[Figure]:
    """A generated town has what no real set has: holes in roofs, potholes and bare lawn, with their positions."""
    town = Town.generate(options.seed, blocks=(2, 1))
    photos = options.create_empty_directory("photos")
    write_photos(town, [Pose(index, 14 + 12 * index, 24, 42, 90) for index in range(9)], photos)
    bootstrap_model(options, [photos])
    score = score_inspection(run_inspection(options, photos), town.defects)
    yield Figure("Generated defects that are listed", format_fraction(score.detected_count, score.known_count))
    yield Figure("Listings on no defect", str(score.false_positive_count))


BENCHMARKS = {
    "surfaces": score_surfaces,
    "survey": score_survey,
    "road-distress": score_road_distress,
    "town": score_town,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.bootstrap", description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("work", type=Path, help="the directory for the model, its outputs and contact sheets")
    parser.add_argument("--seed", type=int, default=0, help="of training, and of the generated town")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    directory = arguments.work / arguments.name
    directory.mkdir(parents=True, exist_ok=True)
    options = BenchmarkOptions(directory / "site.model", directory, "test", None, arguments.seed)
    for figure in BENCHMARKS[arguments.name](options):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
