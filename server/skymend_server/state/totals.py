"""The stored form of aggregated totals: a JSON index of counts and shapes, and the values as concatenated float64."""

import json

import numpy as np

from skymend_common.training.exchange import PartialSum, PartialSums
from skymend_common.transport.queries import unflatten_segment


def serialize_totals(totals: PartialSums) -> tuple[str, bytes]:
    index = {
        name: [total.sample_count, {key: array.shape for key, array in total.arrays.items()}]
        for name, total in totals.items()
    }
    content = b"".join(array.astype("<f8").tobytes() for total in totals.values() for array in total.arrays.values())
    return json.dumps(index), content


def deserialize_totals(index_json: str, content: bytes) -> PartialSums:
    values = np.frombuffer(content, "<f8").copy()
    totals = {}
    for name, (sample_count, shapes) in json.loads(index_json).items():
        totals[name] = PartialSum(sample_count, unflatten_segment(values, shapes))
        values = values[sum(array.size for array in totals[name].arrays.values()) :]
    return totals
