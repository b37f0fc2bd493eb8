"""Active learning: select the samples to label next, by uncertainty and diversity.

The selection is greedy coverage (uncertainty herding): each pick is the sample that adds the most uncertainty-weighted
similarity to the pool, beyond the samples already seen. Without labels the uncertainty is uniform, and the picks are
typical samples that lie far apart. All functions are pure. `embeddings` is always the [n, k] result of
`project_features`, and `labels` has one entry per row, which is None if the row is unlabelled.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_common.model.labels import Label


@dataclass(frozen=True)
class ActiveLearningConfig:
    """The grouping and the order were tuned on the training splits of `objects` and `roof-collapse`."""

    component_count: int = 256
    max_pca_samples: int = 2000
    max_candidates: int = 256
    """The number of most uncertain samples that coreset selection picks from."""
    max_reference_samples: int = 1000
    """The size of the random subsets that estimate the coverage of the pool."""
    similarity_dimensions: int = 64
    """The number of leading components in the coverage kernel."""
    ridge_penalty: float = 0.3
    single_margin_scale: float = 3.0
    """The uncertainty of a sample is exp(-scale * margin)."""
    group_margin_scale: float = 1.0
    """Lower than for single samples, because a group on a decision boundary mixes classes."""
    neighbourhood_size: int = 300
    """The number of samples nearest to a group's seed whose embeddings are smoothed."""
    smoothing_neighbour_count: int = 6
    smoothing_self_weight: float = 0.3
    unconstrained_group_size: int = 40
    """The similarity threshold for a group's members falls linearly with its size, to zero at this size."""


_CONFIG = ActiveLearningConfig()


def project_features(features: np.ndarray) -> np.ndarray:
    """Standardise the [n, d] `features`, and return their randomised PCA as float32 rows of unit length."""
    rng = np.random.default_rng(0)
    sample = features[rng.permutation(len(features))[: _CONFIG.max_pca_samples]].astype(np.float32)
    mean = sample.mean(0)
    deviation = sample.std(0)
    deviation += 0.05 * deviation.mean() + 1e-12
    sample = (sample - mean) / deviation
    test_matrix = rng.standard_normal((len(sample), _CONFIG.component_count + 32), np.float32)
    sketch = np.linalg.qr(sample @ (sample.T @ test_matrix))[0]
    basis = np.linalg.svd(sketch.T @ sample, full_matrices=False)[2][: _CONFIG.component_count].T / deviation[:, None]
    batches = np.array_split(features, len(features) // _CONFIG.max_pca_samples + 1)
    return _normalize_rows(np.concatenate([(batch - mean) @ basis for batch in batches]))


def suggest_group(
    embeddings: np.ndarray, labels: Sequence[Label | None], is_skipped: np.ndarray, max_size: int
) -> list[int]:
    """Return the most informative group of up to `max_size` unlabelled rows that probably have the same label.

    Rows in the boolean mask `is_skipped` are suggested only if no other unlabelled row remains.
    """
    is_labelled = np.fromiter((label is not None for label in labels), bool, len(labels))
    is_unseen = ~is_labelled & ~is_skipped
    pool_indices = np.flatnonzero(is_unseen if is_unseen.any() else ~is_labelled)
    if not len(pool_indices):
        return []
    predictions, margins = _run_linear_probe(embeddings, labels)
    margin_scale = _CONFIG.single_margin_scale if max_size == 1 else _CONFIG.group_margin_scale
    uncertainty = np.exp(-margin_scale * margins, dtype=np.float32)
    [seed_index] = select_coreset(embeddings, uncertainty, pool_indices, np.flatnonzero(~is_unseen), 1)
    return [seed_index, *_find_group_members(embeddings, predictions, seed_index, pool_indices, max_size - 1)]


def find_similar(
    embeddings: np.ndarray, labels: Sequence[Label | None], target_label: Label, is_skipped: np.ndarray, max_count: int
) -> list[int]:
    """Return up to `max_count` unlabelled, unskipped rows that most probably have `target_label`.

    Damage is rare, so the groups of `suggest_group` seldom contain any.
    """
    positive_indices = [index for index, label in enumerate(labels) if label == target_label]
    pool_indices = np.flatnonzero(np.fromiter((label is None for label in labels), bool, len(labels)) & ~is_skipped)
    if not positive_indices or not len(pool_indices):
        return []
    # A tile of the same object without a condition may have either condition, so it is not a negative sample.
    targets = {
        index: int(label == target_label)
        for index, label in enumerate(labels)
        if label and label != Label(target_label.object)
    }
    predictions, margins = _fit_predict_ridge(embeddings, targets)
    signed_margins = np.nan_to_num(np.where(predictions == 1, margins, -margins), neginf=0)
    scores = embeddings @ embeddings[positive_indices].mean(0) + signed_margins
    return pool_indices[np.argsort(-scores[pool_indices], kind="stable")[:max_count]].tolist()


def select_coreset(
    embeddings: np.ndarray, uncertainty: np.ndarray, pool_indices: np.ndarray, seen_indices: np.ndarray, count: int
) -> list[int]:
    """Greedily select `count` of `pool_indices`, by their gain in `uncertainty`-weighted coverage of the pool.

    The rows in `seen_indices` provide the initial coverage.
    """
    rng = np.random.default_rng(len(seen_indices))
    pool_indices = rng.permutation(pool_indices)
    candidate_count = max(_CONFIG.max_candidates, count)
    candidates = pool_indices[np.argsort(-uncertainty[pool_indices], kind="stable")[:candidate_count]]
    references = np.union1d(candidates, pool_indices[: _CONFIG.max_reference_samples])
    seen_sample = rng.permutation(seen_indices)[: _CONFIG.max_reference_samples]
    coverage = _compute_similarity(embeddings, seen_sample, references).max(0, initial=0)
    similarity = _compute_similarity(embeddings, candidates, references)
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = np.maximum(similarity - coverage, 0) @ uncertainty[references] * uncertainty[candidates]
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        coverage = np.maximum(coverage, similarity[selected[-1]])
    return candidates[selected].tolist()


def _find_group_members(
    embeddings: np.ndarray, predictions: np.ndarray, seed_index: int, pool_indices: np.ndarray, max_count: int
) -> list[int]:
    """Return up to `max_count` of `pool_indices` that are most similar to the row `seed_index`.

    Embeddings are first smoothed over their nearest neighbours, which admits fewer outliers.
    """
    if not max_count or len(pool_indices) < 2:
        return []
    order = np.argsort(-(embeddings @ embeddings[seed_index]), kind="stable")
    order = order[order != seed_index]
    nearest_in_pool = order[np.isin(order, pool_indices)][:max_count]
    local_indices = np.array([seed_index, *np.union1d(order[: _CONFIG.neighbourhood_size], nearest_in_pool)])
    local_embeddings = embeddings[local_indices]
    neighbours = np.argsort(-local_embeddings @ local_embeddings.T, axis=1)[:, : _CONFIG.smoothing_neighbour_count]
    smoothed = _normalize_rows(local_embeddings[neighbours].mean(1) + _CONFIG.smoothing_self_weight * local_embeddings)
    is_candidate = np.isin(local_indices, pool_indices) & (local_indices != seed_index)
    candidates = local_indices[is_candidate]
    similarity = smoothed[is_candidate] @ smoothed[0]
    has_same_prediction = predictions[candidates] == predictions[seed_index]
    ranking = np.argsort(-(similarity + has_same_prediction), kind="stable")[:max_count]
    min_similarity = (1 - (max_count + 1) / _CONFIG.unconstrained_group_size) * similarity[ranking[0]]
    return candidates[ranking[similarity[ranking] >= min_similarity]].tolist()


def _run_linear_probe(embeddings: np.ndarray, labels: Sequence[Label | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return an integer code of each row's predicted object and condition, and its smaller margin, from 0 to 2."""
    labels_by_index = {index: label for index, label in enumerate(labels) if label}
    object_names = sorted({label.object for label in labels_by_index.values()})
    object_targets = {index: object_names.index(label.object) for index, label in labels_by_index.items()}
    object_predictions, margins = _fit_predict_ridge(embeddings, object_targets)
    predictions = 2 * object_predictions
    for object_index, object_name in enumerate(object_names):
        condition_targets = {
            index: int(label.damaged)
            for index, label in labels_by_index.items()
            if label.object == object_name and label.damaged is not None
        }
        condition_predictions, condition_margins = _fit_predict_ridge(embeddings, condition_targets)
        is_object = object_predictions == object_index
        predictions += condition_predictions * is_object
        margins = np.where(is_object, np.minimum(margins, condition_margins), margins)
    return predictions, np.minimum(margins, 2)


def _fit_predict_ridge(embeddings: np.ndarray, targets: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Fit a class-balanced ridge classifier to `targets`, the classes of some rows by index.

    Return the predicted class of every row, and its margin over the second class: infinite with under two classes.
    """
    classes, class_indices, counts = np.unique(list(targets.values()), return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return np.zeros(len(embeddings), int), np.full(len(embeddings), np.inf)
    samples = embeddings[list(targets)]
    weights = (counts.mean() / counts)[class_indices].astype(np.float32)
    mean = weights @ samples / weights.sum()
    weighted_samples = (samples - mean) * weights[:, None]
    gram = weighted_samples.T @ (samples - mean) + _CONFIG.ridge_penalty * np.eye(embeddings.shape[1], dtype=np.float32)
    coefficients = np.linalg.solve(gram, weighted_samples.T @ np.eye(len(classes), dtype=np.float32)[class_indices])
    scores = embeddings @ coefficients - mean @ coefficients
    sorted_scores = np.sort(scores, axis=1)
    return classes[scores.argmax(1)], sorted_scores[:, -1] - sorted_scores[:, -2]


def _compute_similarity(embeddings: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return the squared, rectified cosine similarity of the leading components."""
    leading = embeddings[:, : _CONFIG.similarity_dimensions]
    return np.maximum(_normalize_rows(leading[row_indices]) @ _normalize_rows(leading[column_indices]).T, 0) ** 2


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-12))
