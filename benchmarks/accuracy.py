"""Balanced accuracy of a preset on the test splits: a real fleet, against one site and against baseline heads.

python -m benchmarks.accuracy fast|accurate [--folds 5]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import skymend
from benchmarks.measure import DATA_DIRECTORY
from skymend.cli.terminal import print_table
from skymend.simulation.dealing import deal_by_class
from skymend_client.inference.embedder import Embedder
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.offline import remove_surface_head
from skymend_common.training.schedule import train_model

DATASETS = {
    "fast": ["objects", "roof-collapse", "road-tiles"],
    "accurate": ["objects", "roof-collapse", "roof-collapse-town2", "road-tiles", "roof-rust"],
}


def embed_split(backbone, split, *datasets):
    """Return the features and the labels of one `split` of `datasets`."""
    examples = scan([DATA_DIRECTORY / "pictures" / name / split for name in datasets])
    features = Embedder(backbone).embed_files([example.path for example in examples]).features
    return features, [example.label for example in examples]


def train_head(client, labels, backbone, recipe):
    """Return `Model.head` for the `labels` of `client` on one site, and train none of the model's other parts."""
    masks = recipe.masks.model_copy(update={"steps": 0})
    recipe = remove_surface_head(recipe).model_copy(update={"transformer_images": 0, "masks": masks})
    return train_model(LocalFederation([client]), backbone, recipe, sorted({label.object for label in labels})).head


def train_small_head(examples, backbone, recipe):
    return train_head(LocalClient(examples, backbone), [example.label for example in examples], backbone, recipe)


def create_ablated_models(model, directories):
    """Return `model` without its episodes, without its transformer head, and without both, by title."""
    head = train_small_head(scan(directories), model.backbone, model.recipe.model_copy(update={"meta_rounds": 0}))
    return {
        "No episodes": replace(model, head=head),
        "No transformer head": replace(model, transformer=None),
        "Neither": replace(model, head=head, transformer=None),
    }


def create_tile_recipe(preset, **overrides):
    """Return `preset` with a token surface head, which is slow to train and does not affect `predict`."""
    return skymend.Recipe.preset(preset, surfaces={"rounds": 1, "views": 1}, **overrides)


def compute_balanced_accuracy(labels, predicted_objects, predicted_damaged):
    """Return the balanced accuracy in per cent. A wrong object is an error."""
    rows = zip(labels, predicted_objects, predicted_damaged, strict=True)
    is_correct = np.array([label.object == name and label.damaged in (None, damaged) for label, name, damaged in rows])
    label_names = np.array(list(map(str, labels)))
    return 100 * np.mean([is_correct[label_names == name].mean() for name in set(label_names)])


def score_head(head, features, labels):
    """Return the balanced accuracy of `head`, which may be an ensemble."""
    predictions = head.predict_features(features)
    damaged = np.where(np.isnan(predictions.damage_probability), None, predictions.damaged)
    return compute_balanced_accuracy(labels, predictions.object, damaged)


def score_baseline_heads(model, datasets):
    """Return table rows for `model.head` with plain prototypes for the meta-learner, and plain ridge for each FBLS."""
    head = model.head
    standardize_features = head.projection.standardize_features
    client = LocalClient(scan([DATA_DIRECTORY / "pictures" / name / "train" for name in datasets]), model.backbone)
    features = client.feature_client.features
    labels = client.feature_client.labels
    objects = np.array([label.object for label in labels])
    centroids = NearestCentroid().fit(normalize(standardize_features(features)), objects)
    ridges = {}
    for name in head.fbls:
        rows = [row for row, label in enumerate(labels) if label.object == name and label.damaged is not None]
        ridge = RidgeClassifierCV(np.geomspace(0.03, 30, 10), class_weight="balanced")
        ridges[name] = ridge.fit(standardize_features(features[rows]), [labels[row].damaged for row in rows])

    prototype_row = ["Plain prototypes for the meta-learner"]
    ridge_row = ["Plain ridge for the FBLS"]
    for dataset in datasets:
        features, labels = embed_split(model.backbone, "test", dataset)
        fbls_damaged = ridge_damaged = [None] * len(labels)
        if fbls := head.fbls.get(labels[0].object):
            fbls_damaged = fbls.predict_probability(head.projection.project_features(features)) > fbls.readout.threshold
            ridge_damaged = ridges[labels[0].object].predict(standardize_features(features))
        centroid_objects = centroids.predict(normalize(standardize_features(features)))
        prototype_row.append(compute_balanced_accuracy(labels, centroid_objects, fbls_damaged))
        ridge_row.append(compute_balanced_accuracy(labels, head.predict_features(features).object, ridge_damaged))
    return [prototype_row, ridge_row]


def cross_validate_rust(model, datasets, fold_count):
    """Hold out one fold of roof-rust's train split at a time from the model of all `datasets`."""
    other_features, other_labels = embed_split(model.backbone, "train", *datasets[:-1])
    features, labels = embed_split(model.backbone, "train", "roof-rust")
    expected = np.array([label.damaged for label in labels])
    predicted = np.zeros(len(labels), bool)
    for train_rows, test_rows in StratifiedKFold(fold_count, shuffle=True, random_state=0).split(features, expected):
        train_labels = other_labels + [labels[row] for row in train_rows]
        client = FeatureClient(np.vstack([other_features, features[train_rows]]), train_labels)
        head = train_head(client, train_labels, model.backbone, model.recipe)
        predictions = head.predict_features(features[test_rows])
        predicted[test_rows] = np.where(predictions.object == "roof", predictions.damaged, ~expected[test_rows])
    print(f"roof-rust by {fold_count}-fold cross-validation: {100 * balanced_accuracy_score(expected, predicted):.1f}")


def main(preset, fold_count, model_path):
    datasets = DATASETS[preset]
    directories = [DATA_DIRECTORY / "pictures" / name / "train" for name in datasets]
    simulation = skymend.simulate(directories, model_path, drones=4, skew=0.1, preset=preset)
    fleet_model = simulation.model
    recipe = create_tile_recipe(preset)
    models = {"Four drones, skew 0.1": fleet_model, "One site": skymend.train(directories, model_path, recipe=recipe)}
    if preset == "fast":
        partitions = deal_by_class(scan(directories))
        models["One class per drone"] = skymend.simulate([], model_path, shares=partitions, recipe=recipe).model
        models |= create_ablated_models(fleet_model, directories)
    scores = {
        title: [skymend.evaluate(model, directory.with_name("test")) for directory in directories]
        for title, model in models.items()
    }
    rows = [[title, *(100 * summary["balanced_accuracy"] for summary in row)] for title, row in scores.items()]
    rows += score_baseline_heads(fleet_model, datasets)
    rows = [[title, *(f"{value:.1f}" for value in values)] for title, *values in rows]
    errors = (summary["calibration_error"] for summary in scores["Four drones, skew 0.1"])
    print_table(["", *datasets], [*rows, ["Calibration error", *(error and f"{error:.3f}" for error in errors)]])
    print(f"{simulation.rounds} rounds, {simulation.bytes_per_drone / 1e6:.1f} MB per drone")
    if fold_count and "roof-rust" in datasets:
        cross_validate_rust(fleet_model, datasets, fold_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=DATASETS)
    parser.add_argument("--folds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.preset, arguments.folds, Path(temporary_directory, "model"))
