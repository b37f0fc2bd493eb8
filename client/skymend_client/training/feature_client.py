"""A client's responses to the steps that need only the features of its images."""

from collections.abc import Callable, Sequence

import numpy as np

from skymend_client.training.episodes import compute_episode_gradients
from skymend_client.training.sample_index import SampleIndex, divide_budget
from skymend_common.model.config import META_LEARNER_CONFIG
from skymend_common.model.fbls import Expansion
from skymend_common.model.head import restore_head
from skymend_common.model.labels import Label
from skymend_common.model.projection import Projection
from skymend_common.model.tensors import Arrays, restore_record
from skymend_common.training import scores
from skymend_common.training.exchange import PartialSum, PartialSums, Request
from skymend_common.training.fbls_rounds import get_min_file_count, parse_sum_name
from skymend_common.training.head_fit import OBJECT_PROBLEM
from skymend_common.training.moments import Space, get_class_sum_name, sum_moments
from skymend_common.training.steps import (
    EpisodeSettings,
    LabelSettings,
    LeastSquaresSettings,
    ScoreSettings,
    SealSettings,
    Step,
    UnknownStepError,
)

_MAX_CHUNK_ROWS = 2048
"""The number of samples processed at once, which bounds memory use."""


class FeatureClient:
    """A `Client` over `features` [n, features] of `space`, and their `labels`.

    `split_values` and `file_ids` are as in `SampleIndex`. By default nothing is held out, and each row is one file.
    `embed_views` maps rows to the features of their augmented views. Without it, episodes use `features`.
    """

    def __init__(
        self,
        features: np.ndarray,
        labels: Sequence[Label],
        split_values: np.ndarray | None = None,
        embed_views: Callable[[list[int]], np.ndarray] | None = None,
        file_ids: np.ndarray | None = None,
        space: Space = Space.TILES,
    ) -> None:
        self.features = features
        self.labels = labels
        self.split_values = np.ones(len(labels)) if split_values is None else split_values
        self._index = SampleIndex(labels, self.split_values, np.arange(len(labels)) if file_ids is None else file_ids)
        self._space = space
        self._embed_views = embed_views or features.__getitem__
        self._view_cache: dict[int, np.ndarray] = {}

    def handle_request(self, request: Request) -> PartialSums:
        handlers: dict[str, Callable[[Request], PartialSums]] = {
            Step.LABEL_COUNTS: self._count_labels,
            Step.SEAL: self._seal_features,
            Step.EPISODES: self._run_episodes,
            Step.LEAST_SQUARES: self._average_gradients,
            Step.SCORE: self._count_outcomes,
        }
        if request.step not in handlers:
            raise UnknownStepError(request.step)
        return handlers[request.step](request)

    def _group_rows(self, settings: LabelSettings, is_held_out: bool = False) -> dict[str, np.ndarray]:
        return self._index.group_rows(self._index.select_rows(settings, is_held_out), settings["labels"])

    def _count_files(self, rows: np.ndarray) -> int:
        return len(self._index.get_files(rows))

    def _count_labels(self, request: Request) -> PartialSums:
        return {
            name: PartialSum(self._count_files(rows), {"count": np.array([len(rows)], float)})
            for name, rows in self._group_rows(request.get_settings(LabelSettings)).items()
        }

    def _seal_features(self, request: Request) -> PartialSums:
        settings = request.get_settings(SealSettings)
        if not settings["block_size"]:
            return {get_class_sum_name(self._space, name): total for name, total in self._count_labels(request).items()}
        sums = self._sum_moments(self._space, self._group_rows(settings), settings["block_size"])
        if self._space == Space.TILES and settings["held_out"]:
            sums |= self._sum_moments(Space.HELD_OUT, self._group_rows(settings, is_held_out=True), 0)
        return sums

    def _sum_moments(self, space: Space, rows_by_label: dict[str, np.ndarray], max_block_size: int) -> PartialSums:
        weights = np.zeros((len(self.features), len(rows_by_label)), bool)
        for column, rows in enumerate(rows_by_label.values()):
            weights[rows, column] = True
        files = {name: self._index.get_files(rows) for name, rows in rows_by_label.items()}
        return sum_moments(space, self.features, weights, files, max_block_size)

    def _run_episodes(self, request: Request) -> PartialSums:
        """Run episodes on this client's part of the batch's queries, which it divides evenly among its labels."""
        settings = request.get_settings(EpisodeSettings)
        projection = restore_record(Projection, "projection", request.arrays)
        label_rows = list(self._group_rows(settings).values())
        budget = -(-META_LEARNER_CONFIG.max_query_images // settings["client_count"])
        counts = divide_budget(list(map(len, label_rows)), budget)
        query_rows = [
            np.random.default_rng(settings["seed"]).permutation(rows)[:count]
            for rows, count in zip(label_rows, counts, strict=True)
        ]
        all_query_rows = np.concatenate(query_rows)
        if missing_rows := [row for row in all_query_rows.tolist() if row not in self._view_cache]:
            self._view_cache.update(zip(missing_rows, self._embed_views(missing_rows), strict=True))
        gradients = compute_episode_gradients(
            lambda rows: projection.standardize_features(self.features[rows]),
            lambda rows: projection.standardize_features(np.stack([self._view_cache[row] for row in rows.tolist()])),
            query_rows,
            request.arrays,
            np.random.default_rng([settings["seed"], settings["round"], len(all_query_rows)]),
        )
        return {"all": PartialSum(self._count_files(all_query_rows), gradients)}

    def _average_gradients(self, request: Request) -> PartialSums:
        """Return, for each problem of this client's space, the gradient of half the weighted sum of squared scores."""
        settings = request.get_settings(LeastSquaresSettings)
        training_rows = self._index.select_rows(settings)
        means = {}
        for name, label_weights in settings["problems"].items():
            if parse_sum_name(name)[0] == self._space:
                rows_by_label = self._index.group_rows(training_rows, label_weights)
                rows = np.concatenate(list(rows_by_label.values()))
                one_hot = np.eye(len(label_weights)).repeat(list(map(len, rows_by_label.values())), axis=0)
                sums = self._sum_gradient(name, rows, one_hot, np.array(list(label_weights.values())), request.arrays)
                file_count = self._count_files(rows)
                arrays = {key: value / max(file_count, 1) for key, value in sums.items()}
                min_file_count = get_min_file_count(sums["gradient"].shape[1], settings["rounds"])
                means[name] = PartialSum(file_count, arrays, min_file_count)
        return means

    def _sum_gradient(
        self, name: str, rows: np.ndarray, one_hot: np.ndarray, label_weights: np.ndarray, arrays: Arrays
    ) -> Arrays:
        """Return the sums of the problem `name` over `rows`, whose labels are `one_hot` [rows, labels]."""
        projection = restore_record(Projection, f"{self._space}.projection", arrays)
        is_fbls = parse_sum_name(name)[1] != OBJECT_PROBLEM
        expansion = restore_record(Expansion, f"{name}.expansion", arrays) if is_fbls else None
        weights = arrays[f"{name}.weights"].astype(np.float64)

        def sum_chunk(indices: np.ndarray) -> Arrays:
            design = projection.standardize_features(self.features[rows[indices]].astype(np.float64))
            targets = one_hot[indices]
            sums = {"counts": targets.sum(axis=0)}
            if expansion:
                nodes = expansion(design.astype(np.float32))[:, -expansion.node_count :]
                design = np.hstack([design, nodes])
                sums["node_sums"] = targets.T @ nodes
            outputs = design @ weights
            sums["gradient"] = design.T @ ((targets @ label_weights)[:, None] * outputs)
            if expansion and self._space == Space.TILES:
                scale, offset = arrays[f"{name}.calibration"]
                signed_logits = (scale * outputs[:, 0] + offset) * (targets @ [-1, 1])
                sums["loss"] = np.sum(np.logaddexp(0, -signed_logits), keepdims=True)
                sums["accuracy"] = np.sum(signed_logits > 0, keepdims=True)
            return sums

        sums = _sum_in_chunks(np.arange(len(rows)), sum_chunk)
        for key in sums.keys() & {"loss", "accuracy"}:  # They become means over the files, like the other sums.
            sums[key] *= self._count_files(rows) / max(len(rows), 1)
        return sums

    def _count_outcomes(self, request: Request) -> PartialSums:
        settings = request.get_settings(ScoreSettings)
        head = restore_head(settings["head"], request.arrays)
        labels = list(map(Label.parse, settings["labels"]))

        def sum_chunk(rows: np.ndarray) -> Arrays:
            true_labels = [self.labels[row] for row in rows]
            return scores.count_outcomes(head.predict_features(self.features[rows]), true_labels, labels, head.objects)

        rows = self._index.select_rows(settings, is_held_out=settings["held_out"] > 0)
        return {"all": PartialSum(self._count_files(rows), _sum_in_chunks(rows, sum_chunk))}


def _sum_in_chunks(rows: np.ndarray, sum_chunk: Callable[[np.ndarray], Arrays]) -> Arrays:
    """Sum at least one chunk, so that a client with no `rows` responds with zeros of the right shapes."""
    totals: Arrays = {}
    for chunk in np.array_split(rows, 1 + len(rows) // _MAX_CHUNK_ROWS):
        for key, value in sum_chunk(chunk).items():
            totals[key] = totals[key] + value if key in totals else value.astype(np.float64, copy=False)
    return totals
