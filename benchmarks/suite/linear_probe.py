"""A linear probe on a frozen backbone: the fast preset's network in timm, and logistic regression.

It has no segmentation and no `unknown` class. The network's weights are random, which does not change its speed.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.preprocessing import scale


def _extract_features(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised features and the label of each image."""
    torch.manual_seed(0)
    network = timm.create_model("mobilenetv4_conv_small", num_classes=0).eval().to(memory_format=torch.channels_last)
    paths = sorted(directory.rglob("*.jpg"))
    features = []
    with torch.inference_mode():
        for start in range(0, len(paths), 16):
            batch = np.stack([Image.open(path).convert("RGB").resize((160, 160)) for path in paths[start : start + 16]])
            features.append(network(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255).numpy())
    labels = np.array([str(path.parent.relative_to(directory)) for path in paths])
    return scale(np.vstack(features).astype(float)), labels


def train_probe(directory: Path, output_directory: Path) -> None:
    head = LogisticRegression().fit(*_extract_features(directory))
    output_directory.mkdir()
    np.savez(output_directory / "head.npz", weights=head.coef_, bias=head.intercept_, labels=head.classes_)


def predict_labels(model_directory: Path, directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted labels."""
    head = np.load(model_directory / "head.npz")
    features, true_labels = _extract_features(directory)
    return true_labels, head["labels"][(features @ head["weights"].T + head["bias"]).argmax(axis=1)]


def evaluate_probe(model_directory: Path, directory: Path) -> tuple[float, np.ndarray]:
    labels = predict_labels(model_directory, directory)
    return balanced_accuracy_score(*labels), confusion_matrix(*labels)


if __name__ == "__main__":
    {"train": train_probe, "predict": predict_labels}[sys.argv[1]](*map(Path, sys.argv[2:]))
