"""Membership inference on a delivered model: can its holder tell whether an image was in the training set?

python -m benchmarks.membership DATASET[,DATASET...] IMAGE_COUNT... [--no-noise]

The test knows each candidate's label and exact training features, and has every unused image of the data as a
reference. It correlates the candidates with each stored tensor that has an axis of features, and reads the model's
outputs, which depend on the other tensors. It then learns from the true membership of nine tenths of the candidates how
to combine those statistics, and is scored on the rest.
"""

import argparse
from unittest import mock

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import scale as standardize_columns

from benchmarks.measure import DATA_DIRECTORY
from skymend.simulation.dealing import partition_dirichlet
from skymend_client.inference.embedder import Embedder
from skymend_client.training.client import LocalClient
from skymend_client.training.dataset import scan
from skymend_client.training.local_federation import LocalFederation
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.recipe import Recipe
from skymend_common.training import schedule
from skymend_common.training.release_noise import ReleaseNoise

CANDIDATE_COUNT = 300
"""Of the members, and again of the other images."""
MAX_TRANSFORMER_REFERENCE_COUNT = 600
FILTER_PENALTIES = (0.3, 10)
"""Relative to the mean variance of a feature."""
MAX_COLUMN_COUNT = 8
MIN_SUBSPACE_COLUMN_COUNT = 16


class Population:
    """What the test knows of one feature space: `features` of the candidates and then of the reference images."""

    def __init__(self, features, labels):
        self.features = features
        candidate_count = 2 * CANDIDATE_COUNT
        one_hot = np.array(labels[: len(features)])[:, None] == np.unique(labels)
        variances = features[candidate_count:].var(axis=0)
        self.scale = (variances + 0.05 * np.median(variances)) ** -0.5
        scaled = features * self.scale
        self.means = np.linalg.lstsq(one_hot[candidate_count:].astype(float), scaled[candidate_count:])[0].T
        self.offsets, reference = np.split(scaled - one_hot @ self.means.T, [candidate_count])
        self.one_hot = one_hot[:candidate_count]
        _, singular_values, directions = np.linalg.svd(reference, full_matrices=False)
        self._variances = singular_values**2 / len(reference)
        self._directions = directions.T
        self._mean_variance = reference.var(axis=0).mean()
        squares = np.log1p(np.vstack([self.offsets, reference]) ** 2)
        self.squares = (squares - squares[candidate_count:].mean(axis=0))[:candidate_count]
        self.log_variances = np.log(reference.var(axis=0) + 1e-6)
        # A member pulls a regression's weights in proportion to its residual under the population's regression.
        centred = scaled[candidate_count:] - scaled[candidate_count:].mean(axis=0)
        targets = one_hot - one_hot[candidate_count:].mean(axis=0)
        kernel = centred @ centred.T + 3 * len(centred) * self._mean_variance * np.eye(len(centred))
        self.regression = centred.T @ np.linalg.solve(kernel, targets[candidate_count:])
        predictions = (scaled[:candidate_count] - scaled[candidate_count:].mean(axis=0)) @ self.regression
        self.residuals = targets[:candidate_count] - predictions

    def filter_vectors(self, vectors, penalty):
        """Multiply `vectors` [features, n] by the inverse of the reference's covariance plus `penalty`, up to scale."""
        gains = self._variances / (self._variances + penalty * self._mean_variance)
        return vectors - self._directions @ (gains[:, None] * (self._directions.T @ vectors))

    def compute_statistics(self, kind, vectors):
        """Return [candidates, n] statistics of `vectors` [features, columns] in raw units, of the given `kind`."""
        if kind == "variances":
            expected = np.column_stack([np.ones(len(vectors)), self.log_variances, np.log(self.scale)])
            return self.squares @ remove_span(vectors, expected)
        vectors = vectors * self.scale[:, None] if kind == "means" else vectors / self.scale[:, None]
        statistics = []
        if vectors.shape[1] >= MIN_SUBSPACE_COLUMN_COUNT:
            for matrix in (vectors, self.filter_vectors(vectors, FILTER_PENALTIES[0])):
                offsets = self.filter_vectors(self.offsets.T, FILTER_PENALTIES[0]).T
                energies = np.sum((offsets @ np.linalg.qr(matrix).Q) ** 2, axis=1) / np.sum(offsets**2, axis=1)
                statistics.append(energies[:, None])
        for penalty in FILTER_PENALTIES:
            expected = np.hstack([self.means, self.regression])
            filtered = remove_span(self.filter_vectors(vectors, penalty), self.filter_vectors(expected, penalty))
            if filtered.shape[1] > MAX_COLUMN_COUNT:
                filtered = np.linalg.svd(filtered, full_matrices=False).U[:, :MAX_COLUMN_COUNT]
            correlations = self.offsets @ filtered
            factors = [self.one_hot] if kind == "means" else [self.residuals, np.sign(self.residuals)]
            for factor in factors:
                statistics.append((correlations[:, :, None] * factor[:, None]).reshape(len(correlations), -1))
                if correlations.shape == factor.shape:  # One column per label.
                    statistics.append(np.sum(correlations * factor, axis=1, keepdims=True))
        return np.hstack(statistics)


def remove_span(vectors, basis):
    return vectors - basis @ np.linalg.lstsq(basis, vectors, rcond=1e-6)[0]


def list_tensors(arrays):
    """Yield the name, the kind and the columns in raw feature units of each of `arrays` with an axis of features."""
    mean, scale = arrays["projection.mean"][:, None], arrays["projection.gain"][:, None]
    for name, tensor in arrays.items():
        if name.startswith("readout") and name.endswith("weights"):
            tensor = tensor[1 : 1 + len(mean)] * arrays[name.replace("readout", "expansion").replace("weights", "gain")]
        elif name.endswith("consequents"):
            tensor = tensor[1:]
        if len(mean) not in tensor.shape:
            continue
        columns = np.moveaxis(tensor, tensor.shape.index(len(mean)), 0).reshape(len(mean), -1).astype(float)
        if name.endswith(("gain", "emphasis")):
            yield name, "variances", np.log(columns) if name.endswith("gain") else columns
        elif name.endswith(("mean", "means", "centres")):
            yield name, "means", columns if name == "projection.mean" else columns / scale + mean
        else:
            yield name, "weights", columns * scale


def compute_output_statistics(head, population):
    """Return the head's outputs on the candidates, beside the population's residuals that calibrate them."""
    features = population.features[: len(population.one_hot)]
    probabilities, novelty = head.classify_objects(features)
    components = head.projection.project_features(features)
    logits = [fbls.expansion(components) @ fbls.readout.weights for fbls in head.fbls.values()]
    outputs = np.column_stack([np.log(probabilities.clip(min=1e-12)), np.log(novelty), *logits, population.residuals])
    by_label = (outputs[:, :, None] * population.one_hot[:, None]).reshape(len(outputs), -1)
    by_label = remove_span(by_label, population.one_hot.astype(float))
    return np.hstack([by_label, by_label**2])


def score_candidates(statistics, is_member):
    """Return out-of-fold membership scores from `statistics` [candidates, n]."""
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    classifier = LogisticRegression(C=0.03)
    return cross_val_predict(
        classifier, standardize_columns(statistics), is_member, cv=folds, method="decision_function"
    )


def measure_aucs(model, populations):
    """Return the AUC by tensor, and that of all together. `populations` are those of both networks."""
    is_member = np.arange(2 * CANDIDATE_COUNT) < CANDIDATE_COUNT
    parts = [("head", model.head, populations[0]), ("transformer", model.transformer.head, populations[1])]
    statistics = {f"{title} outputs": compute_output_statistics(head, population) for title, head, population in parts}
    for title, head, population in [*parts, ("surfaces", model.surface_head, populations[1])]:
        for name, kind, vectors in list_tensors(head.get_state()[1]):
            statistics[f"{title} {name}"] = population.compute_statistics(kind, vectors)
    scores = {name: score_candidates(values, is_member) for name, values in statistics.items()}
    aucs = {name: roc_auc_score(is_member, values) for name, values in scores.items()}
    combined_scores = score_candidates(np.column_stack(list(scores.values())), is_member)
    return aucs | {"all together": roc_auc_score(is_member, combined_scores)}


def main(datasets, image_counts, has_noise):
    recipe = Recipe.preset("fast")
    backbone = load_backbone(recipe)
    examples = scan([DATA_DIRECTORY / "pictures" / name / split for name in datasets for split in ("train", "test")])
    examples = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
    labels = [str(example.label) for example in examples]
    features = LocalClient(examples, backbone).feature_client.features
    cell_embedder = Embedder(backbone.create_pooled_cell_backbone(backbone.cell_feature_count))
    cell_features = cell_embedder.embed_examples(examples[: 2 * CANDIDATE_COUNT + MAX_TRANSFORMER_REFERENCE_COUNT])
    for image_count in image_counts:
        reference_end = len(examples) - (image_count - CANDIDATE_COUNT)
        members = examples[:CANDIDATE_COUNT] + examples[reference_end:]
        clients = [LocalClient(partition, backbone) for partition in partition_dirichlet(members, 3, 1.0)]
        objects = sorted({example.object for example in members})
        with mock.patch.object(ReleaseNoise, "_draw_normal", ReleaseNoise._draw_normal if has_noise else draw_zeros):
            model = schedule.train_model(LocalFederation(clients, MIN_SAMPLE_COUNT), backbone, recipe, objects)
        populations = [Population(values[:reference_end], labels) for values in (features, cell_features.features)]
        aucs = measure_aucs(model, populations)
        print(f"{image_count} images of {', '.join(datasets)}: AUC {max(aucs.values()):.3f}", flush=True)
        print(*(f"  {auc:.3f} {name}" for name, auc in sorted(aucs.items(), key=lambda item: -item[1])), sep="\n")


def draw_zeros(noise, shape, name):
    return np.zeros(shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=lambda text: text.split(","))
    parser.add_argument("image_counts", type=int, nargs="+")
    parser.add_argument("--no-noise", action="store_true")
    arguments = parser.parse_args()
    main(arguments.datasets, arguments.image_counts, not arguments.no_noise)
