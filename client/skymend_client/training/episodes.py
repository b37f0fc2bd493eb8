"""A client's gradient of the meta-learner, from one-shot episodes across images, viewpoints, lighting and sites."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skymend_common.model.config import META_LEARNER_CONFIG
from skymend_common.model.kmeans import softmax
from skymend_common.model.meta_learner import (
    MetricNetwork,
    Prototypes,
    compute_embedding_gradient,
    compute_embeddings,
)
from skymend_common.model.tensors import Arrays, flatten_record, restore_record

RowLoader = Callable[[np.ndarray], np.ndarray]
"""Maps row indices to standardized features."""


@dataclass(frozen=True)
class Episode:
    queries: np.ndarray
    """[n, features]"""
    candidates: np.ndarray
    """[n + prototypes, features]: the support sample of each query, then the federation's prototypes."""
    is_eligible: np.ndarray
    """[n, n + prototypes]: False for the prototypes of a query's own object, which are not negatives."""


def compute_episode_gradients(
    load_rows: RowLoader,
    load_views: RowLoader,
    cluster_rows: list[np.ndarray],
    arrays: Arrays,
    rng: np.random.Generator,
) -> Arrays:
    """Return the mean gradient, loss and accuracy. `cluster_rows` holds the client's rows per shared prototype.

    `load_rows` gives the features of images, and `load_views` those of their augmented views.
    """
    episode_count = META_LEARNER_CONFIG.episodes_per_round
    network = restore_record(MetricNetwork, "network", arrays)
    prototypes = restore_record(Prototypes, "prototypes", arrays)
    keys = [*flatten_record("network", network), "log_gains"]
    means: Arrays = {key: np.zeros(arrays[key].shape) for key in keys} | {"loss": np.zeros(1), "accuracy": np.zeros(1)}
    for _ in range(episode_count if any(map(len, cluster_rows)) else 0):
        episode = _sample_episode(load_rows, load_views, cluster_rows, prototypes, rng)
        results = run_episode(network, arrays["log_gains"], arrays["reference_basis"], episode)
        means = {key: mean + results[key] / episode_count for key, mean in means.items()}
    return means


def _sample_episode(
    load_rows: RowLoader,
    load_views: RowLoader,
    cluster_rows: list[np.ndarray],
    prototypes: Prototypes,
    rng: np.random.Generator,
) -> Episode:
    """Pair each query, an augmented view, with its own image or with another image of its label."""
    config = META_LEARNER_CONFIG
    query_rows = np.concatenate(cluster_rows)
    cluster_indices = np.repeat(np.arange(len(cluster_rows)), list(map(len, cluster_rows)))
    other_rows = np.concatenate([rng.permutation(rows) for rows in cluster_rows])
    support_rows = np.where(rng.random(len(query_rows)) < config.cross_image_fraction, other_rows, query_rows)
    selection = rng.permutation(len(query_rows))[: config.queries_per_episode]
    is_other_object = prototypes.class_indices[cluster_indices[selection], None] != prototypes.class_indices
    return Episode(
        load_views(query_rows[selection]),
        np.vstack([load_rows(support_rows[selection]), prototypes.means]),
        np.hstack([np.ones((len(selection),) * 2, bool), is_other_object]),
    )


def run_episode(network: MetricNetwork, log_gains: np.ndarray, basis: np.ndarray, episode: Episode) -> Arrays:
    """Return the cross-entropy of matching each query to its support sample, its gradient, and the accuracy.

    The components of each embedding in `basis` are multiplied by the exponentials of `log_gains`.
    """
    query_count = len(episode.queries)
    inputs = np.vstack([episode.queries, episode.candidates])
    gains = np.exp(log_gains)
    unit_vectors = compute_embeddings(network, None, basis, inputs)
    components = unit_vectors @ basis
    embeddings = unit_vectors + (components * (gains - 1)) @ basis.T
    norms = np.sqrt((embeddings * embeddings).sum(axis=1, keepdims=True) + 1e-12)
    embeddings /= norms
    queries, candidates = np.split(embeddings, [query_count])

    logit_scale = META_LEARNER_CONFIG.episode_logit_scale
    probabilities = softmax(np.where(episode.is_eligible, logit_scale * queries @ candidates.T, -np.inf))
    targets = np.eye(*probabilities.shape, dtype=probabilities.dtype)
    cosine_gradients = (probabilities - targets) * (logit_scale / query_count)
    upstream = np.vstack([cosine_gradients @ candidates, cosine_gradients.T @ queries])
    upstream = (upstream - embeddings * (upstream * embeddings).sum(axis=1, keepdims=True)) / norms
    component_gradients = upstream @ basis
    upstream += (component_gradients * (gains - 1)) @ basis.T
    return {
        **flatten_record("network", compute_embedding_gradient(network, basis, inputs, upstream)),
        "log_gains": gains * (components * component_gradients).sum(axis=0),
        "loss": -np.mean(np.log(probabilities.diagonal()), keepdims=True),
        "accuracy": np.mean(probabilities.argmax(axis=1) == np.arange(query_count), keepdims=True),
    }
