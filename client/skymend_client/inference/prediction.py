"""Classify image files and measure their damage, each as one tile."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skymend_client.imaging.grades import RatioRule, compute_damage_ratio, compute_grade, compute_greening_rate
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import MASK_SUFFIX, write_mask
from skymend_client.imaging.morphology import get_surface_type
from skymend_client.inference.classification import classify_images
from skymend_client.inference.detector import Detector
from skymend_client.inference.mask_verdicts import compute_mask_verdict, uses_mask_verdict
from skymend_client.utils.parallel import map_parallel
from skymend_common.model.labels import UNKNOWN
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass(frozen=True)
class Prediction:
    """The result for one image. A field is None where the model cannot determine it."""

    path: Path
    object: str
    object_probability: float | None
    damaged: bool | None
    damage_probability: float | None
    damage_ratio: float | None
    grade: int | None
    greening_rate: float | None
    """The green fraction of a lawn."""


def predict_files(
    model: Model,
    paths: Sequence[Path],
    mask_directory: Path | None = None,
    rule: RatioRule | None = None,
    progress: ProgressCallback = no_op_progress,
) -> list[Prediction]:
    """Predict each readable image in `paths`, and write its mask into `mask_directory` if that is given.

    With a `rule`, the damage ratio decides the verdict, as in the paper.
    """
    if mask_directory:
        _validate_mask_paths(paths, mask_directory)
    if rule:
        rule.check(model.objects)
    readable_indices, predictions = classify_images(model, paths, progress)
    detector = Detector(model, threads=1)

    def measure_damage(index: int) -> Prediction:
        path = paths[readable_indices[index]]
        name = str(predictions.object[index])
        damaged = predictions.get_damaged(index)
        is_lawn = get_surface_type(name) == "lawn"
        damage_probability = None if damaged is None else float(predictions.damage_probability[index])
        object_probability = None if name == UNKNOWN else float(predictions.object_probability[index])
        # A rule needs the ratio even of an image that the model classifies as intact.
        assumed_damaged = True if rule and damaged is not None else damaged
        ratio = 0.0
        greening_rate = None
        if mask_directory or is_lawn or _needs_segmentation(detector, name, assumed_damaged):
            image = read_image(path)
            mask = predict_damage_mask(detector, image, name, assumed_damaged)
            ratio = compute_damage_ratio(mask)
            if uses_mask_verdict(detector, name):
                classifier_probability = float(predictions.damage_probability[index])
                damaged, damage_probability = compute_mask_verdict(detector, name, mask, classifier_probability)
            greening_rate = compute_greening_rate(image) if is_lawn else None
            if mask_directory:
                write_mask(mask_directory / (path.stem + MASK_SUFFIX), mask)
        if not _is_measurable(detector, name, damaged):
            return Prediction(path, name, object_probability, None, None, 0.0 if mask_directory else None, None, None)
        if rule:
            damaged = rule.damaged(name, ratio)
        grade = compute_grade(ratio)
        return Prediction(path, name, object_probability, damaged, damage_probability, ratio, grade, greening_rate)

    return list(map_parallel(measure_damage, range(len(readable_indices)), "Measuring damage", progress))


def predict_damage_mask(detector: Detector, image: np.ndarray, object_name: str, damaged: bool | None) -> np.ndarray:
    """Return the mask that `predict` reports for `image`, given its predicted `object_name` and `damaged`."""
    if _needs_segmentation(detector, object_name, damaged):
        return detector.predict_mask(image, object_name)
    return np.zeros(image.shape[:2], bool)


def _needs_segmentation(detector: Detector, object_name: str, damaged: bool | None) -> bool:
    """Morphology has false positives in most images, so it does not override a learned verdict of intact."""
    has_decoder = detector.segmenter.has_decoder(object_name)
    return _is_measurable(detector, object_name, damaged) and (damaged is not False or has_decoder)


def _is_measurable(detector: Detector, object_name: str, damaged: bool | None) -> bool:
    """Damage is undefined for an object that is not a roof, road or lawn, and has no verdict and no decoder."""
    has_decoder = detector.segmenter.has_decoder(object_name)
    return damaged is not None or has_decoder or get_surface_type(object_name) != "other"


def _validate_mask_paths(paths: Sequence[Path], mask_directory: Path) -> None:
    stem_counts = Counter(path.stem.casefold() for path in set(paths))
    if clashes := sorted({path for path in paths if stem_counts[path.stem.casefold()] > 1}, key=lambda path: path.stem):
        raise InputError(
            f"{clashes[0]} and {clashes[1]} would share one mask file: run them separately, each with its own --masks",
            code="masks_name_clash",
        )
    for path in paths:
        if path.parent.resolve() == mask_directory.resolve():
            raise InputError(
                f"masks written beside {path} would be taken for labels: give --masks another directory",
                code="masks_beside_images",
            )
