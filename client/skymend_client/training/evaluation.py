"""Score a model on labelled examples: its classification, and its masks and segmentation where they are labelled."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from skymend_client.datasets.scenes import has_exact_labels, read_scene
from skymend_client.imaging.images import crop_region, read_image
from skymend_client.imaging.mask_files import read_mask
from skymend_client.inference.classification import classify_images
from skymend_client.inference.detector import Detector
from skymend_client.inference.mask_verdicts import apply_mask_verdicts
from skymend_client.inference.prediction import predict_damage_mask
from skymend_client.training.dataset import Example
from skymend_client.utils.parallel import get_cpu_count, map_parallel
from skymend_common.model.head import TilePredictions
from skymend_common.model.labels import UNKNOWN
from skymend_common.model.model import Model
from skymend_common.training import scores
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

log = logging.getLogger(__name__)


def evaluate_examples(
    model: Model, examples: Sequence[Example], progress: ProgressCallback = no_op_progress
) -> dict[str, Any]:
    """Return the JSON scores of `model` on the readable `examples`."""
    detector = Detector(model, threads=1)
    paths = [example.path for example in examples]
    readable_indices, predictions = classify_images(model, paths, progress, [example.region for example in examples])
    readable_examples = [examples[index] for index in readable_indices]
    load_image = lru_cache(get_cpu_count())(read_image)  # The regions of a scene are consecutive.

    def load_example(index: int) -> np.ndarray:
        return crop_region(load_image(readable_examples[index].path), readable_examples[index].region)

    predictions = apply_mask_verdicts(detector, predictions, load_example, progress)
    true_labels = [example.label for example in readable_examples]
    labels = list(dict.fromkeys(true_labels))
    if unseen_objects := sorted({label.object for label in labels} - set(model.objects)):
        log.warning("the model does not know %s, so those images count as errors", ", ".join(unseen_objects))
    outcomes = scores.count_outcomes(predictions, true_labels, labels, model.objects)
    summary = scores.summarize_scores(outcomes, labels, model.objects) | {
        "skipped": len(examples) - len(readable_examples),
        "masks": _score_masks(detector, readable_examples, predictions, progress),
    }
    if scene_scores := _score_scenes(Detector(model), readable_examples, progress):
        summary["scenes"] = scene_scores
    return summary


def _score_scenes(detector: Detector, examples: Sequence[Example], progress: ProgressCallback) -> dict[str, Any] | None:
    """Return the IoU of each labelled object, pooled over the exactly labelled pixels. Unknown counts as an error."""
    scene_paths = dict.fromkeys(
        (example.path, example.scene_labels)
        for example in examples
        if example.scene_labels and has_exact_labels(example.scene_labels)
    )
    if not scene_paths:
        return None
    true_counts: Counter[str] = Counter()
    predicted_counts: Counter[str] = Counter()
    correct_counts: Counter[str] = Counter()
    predicted_names = UNKNOWN, *detector.surface_objects
    for completed_count, paths in enumerate(scene_paths, 1):
        scene = read_scene(*paths)
        predicted_indices = detector.segment_image(scene.image)
        for true_index, true_name in enumerate(scene.objects, 1):
            indices, pixel_counts = np.unique(predicted_indices[scene.indices == true_index], return_counts=True)
            for index, pixel_count in zip(indices.tolist(), pixel_counts.tolist(), strict=True):
                true_counts[true_name] += pixel_count
                predicted_counts[predicted_names[index]] += pixel_count
                correct_counts[true_name] += pixel_count * (predicted_names[index] == true_name)
        progress("Scoring scenes", completed_count, len(scene_paths))
    iou = {
        name: correct_counts[name] / (true_count + predicted_counts[name] - correct_counts[name])
        for name, true_count in sorted(true_counts.items())
    }
    return {
        "count": len({image_path for image_path, _ in scene_paths}),
        "iou": iou,
        "mean_iou": float(np.mean(list(iou.values()))),
        "pixel_accuracy": correct_counts.total() / true_counts.total(),
    }


def _score_masks(
    detector: Detector, examples: Sequence[Example], predictions: TilePredictions, progress: ProgressCallback
) -> dict[str, dict[str, float]]:
    """Return, by object, the pixel F1 and the mean absolute ratio error of the masks that `predict` gives."""

    def compare_masks(index: int) -> list[float]:
        """Return 1, the intersection, the sum of both areas and the ratio error, or [] if the mask is invalid."""
        example = examples[index]
        assert example.mask
        image = read_image(example.path)
        try:
            true_mask = read_mask(example.mask, image.shape)
        except InputError as error:
            log.warning("%s (excluded from the mask scores)", error)
            return []
        mask = predict_damage_mask(detector, image, str(predictions.object[index]), predictions.get_damaged(index))
        predicted_px = int(np.count_nonzero(mask))
        true_px = int(np.count_nonzero(true_mask))
        intersection_px = int(np.count_nonzero(mask & true_mask))
        return [1, intersection_px, predicted_px + true_px, abs(predicted_px - true_px) / mask.size]

    indices = [index for index, example in enumerate(examples) if example.mask]
    sums: dict[str, np.ndarray] = {}
    for index, row in zip(indices, map_parallel(compare_masks, indices, "Scoring masks", progress), strict=True):
        if row:
            sums[examples[index].object] = sums.get(examples[index].object, 0) + np.array(row, float)
    mask_scores = {}
    for name, totals in sums.items():
        image_count, intersection_px, total_px, ratio_error = totals.tolist()
        f1 = 2 * intersection_px / total_px if total_px else 1.0
        mask_scores[name] = {"pictures": int(image_count), "f1": f1, "ratio_error": ratio_error / image_count}
    return mask_scores
