"""The selection of a client's samples by label and split, which all of its trainers share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skymend_common.model.labels import Label
from skymend_common.training.steps import LabelSettings


@dataclass(frozen=True)
class SampleIndex:
    """The label, the split and the image file of each sample. A sample is an image, or a region of a scene."""

    labels: Sequence[Label]
    split_values: np.ndarray
    """A number in [0, 1), fixed by the content of the file. Samples below a request's `held_out` are only scored."""
    file_ids: np.ndarray
    """Integers that are equal for the samples of one file."""

    @classmethod
    def from_digests(cls, labels: Sequence[Label], file_digests: Sequence[bytes]) -> "SampleIndex":
        split_values = np.array([int.from_bytes(digest[:4]) / 2**32 for digest in file_digests])
        ids = {digest: index for index, digest in enumerate(file_digests)}
        return cls(labels, split_values, np.array([ids[digest] for digest in file_digests], int))

    @cached_property
    def label_names(self) -> np.ndarray:
        return np.array(list(map(str, self.labels)), str)

    def select_rows(self, settings: LabelSettings, is_held_out: bool = False) -> np.ndarray:
        """Return the training rows of the labels in `settings`, or with `is_held_out` their held-out rows."""
        is_in_split = (self.split_values < settings["held_out"]) == is_held_out
        return np.flatnonzero(is_in_split & np.isin(self.label_names, settings["labels"]))

    def group_rows(self, rows: np.ndarray, label_names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return those of `rows` that have each of `label_names`."""
        row_labels = self.label_names[rows]
        return {name: rows[row_labels == name] for name in label_names}

    def get_files(self, rows: np.ndarray) -> set[int]:
        return set(self.file_ids[rows].tolist())

    def take_rows(self, rows: np.ndarray) -> "SampleIndex":
        return SampleIndex([self.labels[row] for row in rows], self.split_values[rows], self.file_ids[rows])


def divide_budget(counts: Sequence[int], budget: int) -> list[int]:
    """Return how many to take of each of `counts`: as evenly as possible, and about `budget` in all."""
    limit = max(counts, default=0)
    remaining_budget = budget
    for index, count in enumerate(sorted(counts)):
        if count * (len(counts) - index) > remaining_budget:
            limit = -(-remaining_budget // (len(counts) - index))
            break
        remaining_budget -= count
    return [min(count, limit) for count in counts]
