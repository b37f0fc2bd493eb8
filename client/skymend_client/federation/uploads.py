"""Masking a response, for a sealing and for a sealed batch alike."""

from collections.abc import Mapping, Sequence

from skymend_common.identity.certificates import hash_parts
from skymend_common.secure_aggregation.client import AggregationClient
from skymend_common.secure_aggregation.release import COUNT_BLOCK_PREFIX, Consent, Support
from skymend_common.stubs.sums_pb2 import Upload
from skymend_common.training.exchange import PartialSum, PartialSums
from skymend_common.transport import queries


def build_count_blocks(sample_counts: Mapping[str, int]) -> PartialSums:
    """Return one block without arrays for each label of `sample_counts`."""
    return {COUNT_BLOCK_PREFIX + label: PartialSum(sample_count) for label, sample_count in sample_counts.items()}


def mask_blocks(
    client: AggregationClient,
    blocks: PartialSums,
    consent: Consent,
    weighted: bool = False,
    admission_counters: Sequence[int] = (),
) -> Upload:
    """Return the upload of `blocks`. Its shared counters are each block's `Support`, and then `admission_counters`."""
    layout_json = queries.encode_layout(blocks)
    queries.parse_layout(layout_json)  # Enforces the size limits.
    state = client.state
    state.min_sample_counts[:] = [block.min_sample_count for block in blocks.values()]
    counters = [
        counter
        for block in blocks.values()
        for counter in Support.from_sample_count(block.sample_count, block.min_sample_count, consent)
    ]
    rules = repr([list(state.min_sample_counts), list(state.admitted_groups)])
    words, shares = client.mask_input(
        queries.flatten_blocks(blocks, weighted),
        [*counters, *admission_counters],
        hash_parts(layout_json.encode(), rules.encode()),
    )
    return Upload(words=words, layout_json=layout_json, shares=shares)
