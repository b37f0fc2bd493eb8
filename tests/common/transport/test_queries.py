import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from skymend_common.stubs.sums_pb2 import RunConfig
from skymend_common.training.exchange import PartialSum, Request
from skymend_common.transport import queries

ARRAYS = st.dictionaries(
    st.text(max_size=4),
    arrays(np.float32, array_shapes(min_dims=0, min_side=0), elements=st.integers(-9, 9)),
    max_size=3,
)


@given(ARRAYS)
def test_query_round_trip(expected_arrays):
    request = Request("step", {"k": [1]}, expected_arrays)
    decoded = queries.decode_query(*queries.encode_query(request, RunConfig()))
    assert (decoded.step, decoded.settings) == ("step", {"k": [1]})
    assert list(decoded.arrays) == list(expected_arrays)
    for name, expected in expected_arrays.items():
        np.testing.assert_array_equal(decoded.arrays[name], expected, strict=True)


@given(ARRAYS, st.integers(0, 50))
def test_flatten_blocks_weights_by_sample_count(means, sample_count):
    blocks = {"block": PartialSum(sample_count, means)}
    layout = queries.parse_layout(queries.encode_layout(blocks))
    segments = queries.flatten_blocks(blocks, weighted=True)
    assert list(map(len, segments)) == queries.get_segment_sizes(layout)
    block = queries.unflatten_blocks({0: segments[0]}, layout)["block"]
    assert block.sample_count == sample_count
    for name, total in block.arrays.items():
        np.testing.assert_array_equal(total, sample_count * means[name])
