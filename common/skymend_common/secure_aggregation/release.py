"""The rules by which the clients decide which labels enter a batch, and which totals are unmasked.

Each client secret-shares counters, and its peers reconstruct only their sums. The server sees neither.
"""

from collections.abc import Sequence
from typing import NamedTuple

from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE

ADMISSION_STEP = "admit"
"""The query that admits labels to a batch which was sealed for private runs."""
COUNT_BLOCK_PREFIX = "count "
"""With a label, it names the block that holds only the number of that label's training images."""
SUPPORT_COUNTER_COUNT = 4


class Consent(NamedTuple):
    is_given: bool = False
    """Whether the owner accepts a total of fewer than `MIN_COHORT_SIZE` holders, or of few scenes."""
    has_scenes: bool = False


class Support(NamedTuple):
    """What lies behind a total, for one client or summed over clients. The field order is the wire order."""

    capped_sample_count: int
    """Each client caps its file count at the minimum, so that a sum reveals little beyond whether it is met."""
    holder_count: int
    objector_count: int
    """The holders whose owners do not consent."""
    scene_holder_count: int

    @classmethod
    def from_sample_count(cls, sample_count: int, min_sample_count: int, consent: Consent) -> "Support":
        is_holder = sample_count > 0
        flags = is_holder, is_holder and not consent.is_given, is_holder and consent.is_given and consent.has_scenes
        return cls(min(sample_count, min_sample_count), *map(int, flags))

    def is_releasable(self, min_sample_count: int) -> bool:
        """A scene is one file with many samples, so with consent it waives the minimum, except that of a matrix."""
        has_enough_files = self.capped_sample_count >= min_sample_count
        if self.objector_count:
            return has_enough_files and self.holder_count >= MIN_COHORT_SIZE
        return has_enough_files or (self.scene_holder_count > 0 and min_sample_count <= MIN_SAMPLE_COUNT)


class LegacyRelease(NamedTuple):
    """A client's part in the last run before its fleet had batches, whose totals the server may still hold."""

    cohort_size: int = 0
    """0 if none of the client's unsealed images was in such a run."""
    is_intact: bool = False
    """Whether its unsealed images include all of those of that run, and none that only earlier runs covered."""


def select_releasable_blocks(totals: Sequence[int], min_sample_counts: Sequence[int]) -> list[int]:
    """Return the indices of the blocks that may be unmasked. `totals` starts with each block's `Support`."""
    supports = _split_supports(totals, len(min_sample_counts))
    return [index for index, support in enumerate(supports) if support.is_releasable(min_sample_counts[index])]


def encode_admission(group_sizes: Sequence[int], legacy: LegacyRelease, consent: Consent) -> list[int]:
    """Return a client's admission counters.

    `group_sizes` has two training image counts per label: that of its new images, and that of its legacy images.
    """
    supports = [Support.from_sample_count(size, MIN_SAMPLE_COUNT, consent) for size in group_sizes]
    return [*(counter for support in supports for counter in support), legacy.cohort_size, int(legacy.is_intact)]


def admit_groups(totals: Sequence[int]) -> list[bool]:
    """Return whether each group of images enters the batch, given the `totals` of `encode_admission`.

    A label's legacy images enter with its new ones, which then hide any difference from the legacy totals. Without
    those, they enter only if the legacy cohort is complete and unchanged, so that there is no difference.
    """
    *counters, cohort_size_sum, intact_count = totals
    is_legacy_intact = cohort_size_sum == intact_count**2
    supports = _split_supports(counters, len(counters) // SUPPORT_COUNTER_COUNT)
    admitted = []
    for new_support, legacy_support in zip(supports[::2], supports[1::2], strict=True):
        is_new_admitted = new_support.is_releasable(MIN_SAMPLE_COUNT)
        is_repeatable = is_legacy_intact and legacy_support.is_releasable(MIN_SAMPLE_COUNT)
        admitted += [is_new_admitted, is_new_admitted or is_repeatable]
    return admitted


def _split_supports(counters: Sequence[int], support_count: int) -> list[Support]:
    starts = range(0, support_count * SUPPORT_COUNTER_COUNT, SUPPORT_COUNTER_COUNT)
    return [Support(*counters[start : start + SUPPORT_COUNTER_COUNT]) for start in starts]
