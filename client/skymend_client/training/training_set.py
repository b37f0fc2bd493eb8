"""The readable examples of one client, with what its trainers need to embed them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skymend_client.training.dataset import Example
from skymend_client.training.sample_index import SampleIndex
from skymend_common.model.backbone import Backbone
from skymend_common.training.steps import LabelSettings
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass(frozen=True)
class TrainingSet:
    examples: Sequence[Example]
    digests: Sequence[bytes]
    """The SHA-256 that identifies each example."""
    index: SampleIndex
    backbone: Backbone
    thread_count: int | None = None
    progress: ProgressCallback = no_op_progress

    def select_rows(self, settings: LabelSettings) -> np.ndarray:
        """Return the training rows of the labels in `settings`, in a random order that does not depend on paths."""
        rows = self.index.select_rows(settings).tolist()
        # The first bytes of a digest decide the split, so the order uses the others.
        return np.array(sorted(rows, key=lambda row: self.digests[row][::-1]), int)
