"""Classification metrics from counts that sum over clients. `unknown`, a wrong object and a null verdict are errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from skymend_common.model.head import TilePredictions
from skymend_common.model.labels import UNKNOWN, Label, enumerate_labels
from skymend_common.model.tensors import Arrays

_CALIBRATION_BIN_COUNT = 10


def count_outcomes(
    predictions: TilePredictions, true_labels: Sequence[Label], labels: Sequence[Label], objects: Sequence[str]
) -> Arrays:
    """Return the confusion counts and the calibration histogram of `predictions`.

    "confusion" has one row per entry of `labels`, and one column per label that a model of `objects` can predict.
    "calibration" [3, bins] holds each bin's sample count, sum of damage probabilities and damaged count.
    """
    rows = {label: index for index, label in enumerate(labels)}
    columns = {label: index for index, label in enumerate(_list_output_labels(objects))}
    confusion = np.zeros((len(rows), len(columns)))
    calibration = np.zeros((3, _CALIBRATION_BIN_COUNT))
    for index, (label, name, probability) in enumerate(
        zip(true_labels, predictions.object, predictions.damage_probability, strict=True)
    ):
        damaged = predictions.get_damaged(index)
        confusion[rows[label], columns[Label(name, damaged)]] += 1
        if damaged is not None and label.damaged is not None:
            bin_index = min(int(probability * _CALIBRATION_BIN_COUNT), _CALIBRATION_BIN_COUNT - 1)
            calibration[:, bin_index] += 1, probability, label.damaged
    return {"confusion": confusion, "calibration": calibration}


def _list_output_labels(objects: Sequence[str]) -> list[Label]:
    return [*enumerate_labels(list(objects)), Label(UNKNOWN)]


def find_correct_outputs(labels: Sequence[Label], objects: Sequence[str]) -> np.ndarray:
    """Return which cells of the confusion counts of `labels`, for a model of `objects`, are correct predictions."""
    outputs = _list_output_labels(objects)
    same_object = np.array([[label.object == output.object for output in outputs] for label in labels])
    return same_object & np.array([[label.damaged in (None, output.damaged) for output in outputs] for label in labels])


def summarize_scores(sums: Arrays, labels: Sequence[Label], objects: Sequence[str]) -> dict[str, Any]:
    """Convert `sums` of `count_outcomes` to JSON scores from 0 to 1.

    Balanced accuracy is the mean recall of those `labels` that occur.
    """
    counts = sums["confusion"].round().clip(min=0).astype(int)
    outputs = _list_output_labels(objects)
    present_mask = counts.sum(axis=1) > 0
    counts = counts[present_mask]
    labels = [label for label, is_present in zip(labels, present_mask, strict=True) if is_present]
    if not labels:
        return {"pictures": 0, "balanced_accuracy": None}
    sample_counts = counts.sum(axis=1)
    correct_counts = (counts * find_correct_outputs(labels, objects)).sum(axis=1)
    recalls = correct_counts / sample_counts
    bin_counts, probability_sums, damaged_counts = sums["calibration"]
    calibration_error = None
    if bin_counts.sum() >= 1:
        calibration_error = float(np.abs(probability_sums - damaged_counts).sum() / bin_counts.sum())
    object_confusion = _build_confusion_matrix(counts, [Label(label.object) for label in labels], outputs)
    object_recalls = [row[index] / sum(row) for index, row in enumerate(object_confusion["counts"])]
    return {
        "pictures": int(sample_counts.sum()),
        "balanced_accuracy": float(np.mean(recalls)),
        "accuracy": float(correct_counts.sum() / sample_counts.sum()),
        "object_balanced_accuracy": float(np.mean(object_recalls)),
        "unknown_share": float(counts[:, -1].sum() / sample_counts.sum()),
        "calibration_error": calibration_error,
        "recall": {str(label): float(recall) for label, recall in zip(labels, recalls, strict=True)},
        "confusion": _build_confusion_matrix(counts, labels, outputs),
        "object_confusion": object_confusion,
    }


def _build_confusion_matrix(
    counts: np.ndarray, true_labels: Sequence[Label], outputs: Sequence[Label]
) -> dict[str, Any]:
    """Return a JSON matrix. Its columns repeat the rows' `true_labels`, followed by any other predicted label."""
    rows = list(dict.fromkeys(true_labels))
    cells: dict[tuple[Label, Label], int] = {}
    for row, column in np.argwhere(counts):
        label = true_labels[row]
        predicted = outputs[column]
        if label.damaged is None or predicted.object != label.object:
            predicted = Label(predicted.object)
        cells[label, predicted] = cells.get((label, predicted), 0) + int(counts[row, column])
    columns = list(dict.fromkeys([*rows, *sorted((predicted for _, predicted in cells), key=str)]))
    matrix = [[cells.get((row, column), 0) for column in columns] for row in rows]
    return {"truth": list(map(str, rows)), "predicted": list(map(str, columns)), "counts": matrix}
