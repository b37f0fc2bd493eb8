"""Checks on the drones' replies that sealings and other aggregations share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

from skymend_common.identity.membership import TrustStore
from skymend_common.secure_aggregation import protocol
from skymend_common.secure_aggregation.aggregator import parse_words
from skymend_common.secure_aggregation.release import COUNT_BLOCK_PREFIX
from skymend_common.stubs.sums_pb2 import SignedPublicKeys, Upload
from skymend_common.training.exchange import PartialSums
from skymend_common.transport import queries
from skymend_common.utils.errors import FleetError

LAYOUT_MISMATCH_REASON = "its response layout differs from the others': install the same Skymend"
_Reply = TypeVar("_Reply")


def check_public_keys(name: str, keys: SignedPublicKeys, aggregation_id: bytes, trust_store: TrustStore) -> None:
    if (signer := protocol.verify_public_keys(keys, aggregation_id, trust_store).name) != name:
        raise FleetError(f"it signed as {signer}", code="aggregation_signer_mismatch")


def extract_words(upload: Upload) -> np.ndarray:
    """Validate the masked input of `upload` against its layout, and remove it from `upload`."""
    words = parse_words(upload.words, queries.get_segment_sizes(queries.parse_layout(upload.layout_json)))
    upload.words = b""
    return words


def select_majority(replies: Mapping[str, _Reply], get_value: Callable[[_Reply], Hashable]) -> dict[str, _Reply]:
    """Return the largest group of `replies` that agree on `get_value`."""
    groups: dict[Hashable, dict[str, _Reply]] = defaultdict(dict)
    for name, reply in replies.items():
        groups[get_value(reply)][name] = reply
    return max(groups.values(), key=len, default={})


def pop_sample_counts(totals: PartialSums) -> dict[str, int]:
    """Remove the labels' count blocks from `totals`, and return their counts by label."""
    names = [name for name in totals if name.startswith(COUNT_BLOCK_PREFIX)]
    return {name.removeprefix(COUNT_BLOCK_PREFIX): totals.pop(name).sample_count for name in names}
