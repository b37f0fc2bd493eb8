"""A client's responses for the transformer head, over a sample of its images."""

from collections import Counter

import numpy as np

from skymend_client.inference.embedder import Embedder
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.sample_index import divide_budget
from skymend_client.training.training_set import TrainingSet
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.training.exchange import PartialSums, Request
from skymend_common.training.moments import Space
from skymend_common.training.steps import BatchSettings


class TransformerTrainer:
    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        self._cached_client: tuple[list[int], FeatureClient] | None = None

    def handle_request(self, request: Request) -> PartialSums:
        rows = self._sample_rows(request.get_settings(BatchSettings))
        if not self._cached_client or self._cached_client[0] != rows:
            self._cached_client = rows, self._create_client(rows)
        return self._cached_client[1].handle_request(request)

    def _sample_rows(self, settings: BatchSettings) -> list[int]:
        """Divide the budget evenly among this client's labels. Each gets `MIN_SAMPLE_COUNT` files if it has them."""
        index = self._training_set.index
        label_rows = index.group_rows(self._training_set.select_rows(settings), settings["labels"]).values()
        counts = divide_budget(list(map(len, label_rows)), settings["transformer_budget"])
        sampled_rows = []
        for rows, count in zip(label_rows, counts, strict=True):
            # One region of every file comes before a second region of any.
            region_counts: Counter[int] = Counter()
            ranks = []
            for file_id in index.file_ids[rows].tolist():
                ranks.append(region_counts[file_id])
                region_counts[file_id] += 1
            sampled_rows += rows[np.argsort(ranks, kind="stable")[: max(count, MIN_SAMPLE_COUNT)]].tolist()
        return sorted(sampled_rows)

    def _create_client(self, rows: list[int]) -> FeatureClient:
        training_set = self._training_set
        backbone = training_set.backbone.create_pooled_cell_backbone(training_set.backbone.cell_feature_count)

        def report_progress(stage: str, completed_count: int, total_count: int | None) -> None:
            training_set.progress("Embedding images with the transformer", completed_count, total_count)

        examples = [training_set.examples[row] for row in rows]
        embedded = Embedder(backbone, training_set.thread_count).embed_examples(examples, report_progress)
        index = training_set.index.take_rows(np.array(rows, int)[embedded.readable_indices])
        return FeatureClient(embedded.features, index.labels, file_ids=index.file_ids, space=Space.TRANSFORMER)
