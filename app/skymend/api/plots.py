"""Plot confusion matrices and training curves."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from skymend_common.model.model import Model
from skymend_common.utils.atomic import atomic_path


@matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def plot_evaluation(model: Model, scores: dict[str, Any], output_directory: Path) -> list[Path]:
    """Plot `scores` and the training curves of `model` as PNG files in `output_directory`, and return their paths."""
    figures = {"confusion.png": _plot_confusion_matrix(scores["confusion"], scores["balanced_accuracy"])}
    if scores["object_confusion"] != scores["confusion"]:
        figures["object-confusion.png"] = _plot_confusion_matrix(
            scores["object_confusion"], scores["object_balanced_accuracy"]
        )
    if curves := model.metrics.get("curves"):
        figures["training.png"] = _plot_training_curves(curves)
    for name, figure in figures.items():
        with atomic_path(output_directory / name) as temporary_path:
            figure.savefig(temporary_path, dpi=120)
    return [output_directory / name for name in figures]


def _plot_confusion_matrix(matrix: dict[str, Any], balanced_accuracy: float) -> Figure:
    counts = np.array(matrix["counts"])
    row_fractions = counts / counts.sum(axis=1, keepdims=True)
    width, height = (min(3 + 0.55 * side, 30) for side in counts.shape[::-1])
    figure = Figure((width + 0.6, height - 0.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if row_fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    axes.set_xticks(range(counts.shape[1]), matrix["predicted"], rotation=40, ha="right")
    axes.set_yticks(range(counts.shape[0]), matrix["truth"])
    axes.set(xlabel="Predicted", ylabel="True")
    figure.suptitle(f"Balanced accuracy {balanced_accuracy:.1%}")
    return figure


def _plot_training_curves(curves: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for index, (title, curve) in enumerate(curves.items()):
            if values := curve.get(metric):
                axes.plot(range(1, len(values) + 1), values, marker=".", color=f"C{index}", label=title)
        axes.set(xlabel="FedAvg round", ylabel=f"Training {metric}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure
