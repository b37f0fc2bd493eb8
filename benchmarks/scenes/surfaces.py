"""Semantic segmentation of whole scenes, against index masks and against model-labelled points of the survey."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

import skymend
from benchmarks.measure import DATA_DIRECTORY
from benchmarks.scenes.contact_sheets import FALSE_COLOUR, ContactSheets, tint_mask
from benchmarks.scenes.scoring import BenchmarkOptions, Figure, format_fraction
from skymend_client.inference.detector import Detector
from skymend_common.model.model import Model

SCENE_DIRECTORY = DATA_DIRECTORY / "whole-scenes" / "surfaces"
_COLOURS = {"roof": (0, 0, 255), "road": (255, 80, 0), "lawn": (0, 255, 255), "other": (0, 90, 0)}
_UNKNOWN_COLOUR = 255, 0, 255

LabelledImage = tuple[np.ndarray, np.ndarray]
"""A BGR image and its index mask."""


def score_held_out_scenes(options: BenchmarkOptions) -> Iterator[Figure]:
    """Train on `objects` and a part of the two scenes, and score the rest.

    Neither protocol trains on two whole scenes, as the target assumes. A held-out scene has half of that data, and a
    held-out half shares its scene's lighting with the training data. Only scene 6411 has road, so without it no mask
    teaches road.
    """
    names = json.loads((SCENE_DIRECTORY / "objects.json").read_text())
    scenes = {
        path.stem: (cv2.imread(str(path)), cv2.imread(str(path.with_suffix(".objects.png")), cv2.IMREAD_GRAYSCALE))
        for path in sorted(SCENE_DIRECTORY.glob("*.jpg"))
    }
    left_halves, right_halves = (
        [tuple(np.array_split(array, 2, axis=1)[side] for array in scene) for scene in scenes.values()]
        for side in (0, 1)
    )
    folds = [
        (f"scene {stem}", [other for other in scenes.values() if other is not scene], [scene])
        for stem, scene in scenes.items()
    ]
    folds += [("the right halves", left_halves, right_halves), ("the left halves", right_halves, left_halves)]
    recipe = Model.load(options.model_path).recipe
    sheets = ContactSheets(options.directory, 6, 3 / 4)
    for fold_name, training_scenes, test_scenes in folds[: options.limit]:
        data = [_write_scenes(options, training_scenes), DATA_DIRECTORY / "pictures" / "objects" / "train"]
        detector = Detector(skymend.train(data, options.directory / "fold.model", recipe=recipe))
        confusion = np.zeros((len(names) + 1,) * 2, np.int64)
        for image, truth in test_scenes:
            predicted = _segment_image(detector, image, names)
            np.add.at(confusion, (truth, predicted), 1)
            sheets.add_image(_draw_objects(image, predicted, names), f"{fold_name}: predicted")
            sheets.add_image(_draw_objects(image, truth, names), "truth")
            errors = image.copy()
            tint_mask(errors, (truth > 0) & (truth != predicted), FALSE_COLOUR)
            sheets.add_image(errors, "errors")
        sheets.write_files()
        ious = 100 * compute_ious(confusion)
        yield Figure(f"Mean IoU on {fold_name}, held out", f"{np.nanmean(ious):.1f}", "82")
        yield Figure("  " + ", ".join(f"{name} {iou:.1f}" for name, iou in zip(names, ious, strict=True)), "")


def compute_ious(confusion: np.ndarray) -> np.ndarray:
    """Return each object's IoU from `confusion` [truth, predicted], or NaN if the truth has none of it.

    Unlabelled truth, index 0, is ignored.
    """
    intersections = confusion.diagonal()[1:]
    true_areas = confusion[1:].sum(axis=1)
    return intersections / np.where(true_areas, true_areas + confusion[1:, 1:].sum(axis=0) - intersections, np.nan)


def score_survey_points(options: BenchmarkOptions) -> Iterator[Figure]:
    """Score the model at clear points of four photos, which a language model labelled from the images."""
    labels = json.loads(Path(__file__).with_name("survey_points.json").read_text())
    detector = Detector(Model.load(options.model_path))
    names = list(_COLOURS)
    sheets = ContactSheets(options.directory, 2, 16 / 9)
    is_correct = defaultdict(list)
    for file_name, groups in list(labels["photos"].items())[: options.limit]:
        image = cv2.imread(str(DATA_DIRECTORY / "survey" / "photos" / file_name))
        predicted = _segment_image(detector, image, names)
        predicted = cv2.resize(predicted, labels["size"], interpolation=cv2.INTER_NEAREST_EXACT)
        overlay = _draw_objects(cv2.resize(image, labels["size"], interpolation=cv2.INTER_AREA), predicted, names)
        for group, points in groups.items():
            for x, y in points:
                is_correct[group].append(predicted[y, x] == 1 + names.index(group.partition("/")[0]))
                cv2.circle(overlay, (x, y), 5, (255, 255, 255) if is_correct[group][-1] else FALSE_COLOUR, cv2.FILLED)
        sheets.add_image(overlay, file_name)
    sheets.write_files()
    results = [result for group_results in is_correct.values() for result in group_results]
    yield Figure("Model-labelled points that are right", format_fraction(sum(results), len(results)), "90%")
    for group, results in sorted(is_correct.items()):
        yield Figure(f"  {group}", format_fraction(sum(results), len(results)))


def _write_scenes(options: BenchmarkOptions, scenes: Sequence[LabelledImage]) -> Path:
    directory = options.create_empty_directory("training-scenes")
    shutil.copyfile(SCENE_DIRECTORY / "objects.json", directory / "objects.json")
    for index, (image, mask) in enumerate(scenes):
        cv2.imwrite(str(directory / f"{index}.png"), image)
        cv2.imwrite(str(directory / f"{index}.objects.png"), mask)
    return directory


def _segment_image(detector: Detector, image: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the index mask of the BGR `image`, in which `i` is `names[i - 1]` and 0 is anything else."""
    indices = [0, *(names.index(name) + 1 if name in names else 0 for name in detector.surface_objects)]
    return np.array(indices, np.uint8)[detector.segment_image(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))]


def _draw_objects(image: np.ndarray, mask: np.ndarray, names: Sequence[str]) -> np.ndarray:
    colours = np.array([_UNKNOWN_COLOUR, *(_COLOURS[name] for name in names)], np.uint8)
    return cv2.addWeighted(image, 0.6, colours[mask], 0.4, 0)
